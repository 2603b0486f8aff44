"""The methods of the paper that shiftzoo implements, and the ZooD baselines that it builds on.

The paper is Chen et al. (2023), "Explore and Exploit the Diverse Knowledge in Model Zoo for Domain Generalization".
In the formulas, CEᵢ is the cross-entropy of row i. The formulas are for heads that are trained by gradient steps;
`shiftzoo.heads.closed_form` defines the hyperparameters of the `closed_form` settings.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from shiftzoo.heads.method import Method, Step, build_grid
from shiftzoo.heads.penalties import HSICPenalty, compute_reweighted_mean
from shiftzoo.heads.search import Schedule, Setting


class ERM(Method):
    """Empirical risk minimization (Vapnik, 1998, "Statistical Learning Theory"). Its linear head is ridge regression.

    loss = meanᵢ CEᵢ
    """

    closed_form: Sequence[Setting] = build_grid(strength=[1, 0.3, 0.1, 0.01])


class Both(Method):
    """Sample reweighting and the HSIC penalty together (Chen et al., 2023, sections 4.1 and 4.2).

    loss = Σᵢ wᵢ CEᵢ + penalty · HSIC(logits, diversity auxiliary's features)
    w = softmax(p(y) / p_c(y | x) / temperature)

    p_c is a classifier on the correlation auxiliary's features. The penalty starts at the step `warmup`, and the
    weights are uniform until the step `anneal`.
    """

    auxiliaries: tuple[str, ...] = ("diversity", "correlation")
    defaults: Mapping[str, float] = {"penalty": 1, "warmup": 100, "temperature": 1, "anneal": 1000}
    delays: Mapping[str, tuple[str, float]] = {"penalty": ("warmup", 0), "temperature": ("anneal", math.inf)}
    quick: Sequence[Setting] = [
        {"penalty": 1, "temperature": 8},
        {"penalty": 5, "temperature": 4},
        {"penalty": 10, "temperature": 2},
        {"penalty": 50, "temperature": 1},
    ]
    closed_form: Sequence[Setting] = build_grid(strength=[1, 0.3], power=[0.5], conditional_penalty=[1, 10])

    def loss(self, step: Step) -> Tensor:
        """Compute the loss of each head. Reweighting and the penalty each apply only if `step` has their auxiliary."""
        logits = step.network(step.x)
        row_losses = step.cross_entropy(logits)
        if step.ratios is None:
            risk = row_losses.mean(1)
        else:
            risk = compute_reweighted_mean(row_losses, step.ratios, step.setting["temperature"][:, None])
        if step.diversity is None:
            return risk
        gammas = step.schedule.hyperparameters.gammas if step.schedule.search == "paper" else (None, None)
        hsic = HSICPenalty(*gammas)(logits, step.diversity)
        return risk + step.setting["penalty"] * hsic

    def paper_grid(self, schedule: Schedule) -> Sequence[Setting]:
        """Build the grid of Table 7 over the hyperparameters in `defaults`."""
        hyperparameters = schedule.hyperparameters
        values_by_name = {
            "warmup": hyperparameters.warmups,
            "anneal": hyperparameters.anneals,
            "penalty": hyperparameters.penalties,
            "temperature": hyperparameters.temperatures,
        }
        return build_grid(**{name: values for name, values in values_by_name.items() if name in self.defaults})


class Rew(Both):
    """Sample reweighting by the correlation auxiliary (Chen et al., 2023, section 4.2).

    loss = Σᵢ wᵢ CEᵢ, where w = softmax(p(y) / p_c(y | x) / temperature)
    """

    auxiliaries = ("correlation",)
    defaults: Mapping[str, float] = {"temperature": 1, "anneal": 1000}
    delays: Mapping[str, tuple[str, float]] = {"temperature": ("anneal", math.inf)}
    quick = build_grid(temperature=[8, 4, 2, 1])
    closed_form = build_grid(strength=[1, 0.3], power=[0.5, 1])


class HSIC(Both):
    """The HSIC penalty against the diversity auxiliary (Chen et al., 2023, section 4.1).

    loss = meanᵢ CEᵢ + penalty · HSIC(logits, diversity auxiliary's features)
    """

    auxiliaries = ("diversity",)
    defaults: Mapping[str, float] = {"penalty": 1, "warmup": 100}
    delays: Mapping[str, tuple[str, float]] = {"penalty": ("warmup", 0)}
    quick = build_grid(penalty=[1, 5, 10, 50])
    closed_form = build_grid(strength=[1, 0.3], conditional_penalty=[1, 10])


def create_ensemble_class(method_class: type[Method]) -> type[Method]:
    """Create a subclass of `method_class` that uses the concatenated features of the top three models (Table 3)."""
    attributes = {"name": f"ensemble-{method_class.name}", "main_models": 3}
    return type(f"Ensemble{method_class.__name__}", (method_class,), attributes)


class ZoodSingle(ERM):
    """ERM on the model with the highest ZooD score.

    The ZooD methods are reconstructions of Dong et al. (2022), "ZooD: Exploiting Model Zoo for Out-of-Distribution
    Generalization". Their loss is that of `ERM`.
    """

    name = "zood-single"
    ranking = "zood"
    heads: tuple[str, ...] = ("linear", "mlp")


class ZoodEnsemble(ZoodSingle):
    """ERM on the concatenated features of the three models with the highest ZooD scores (Dong et al., 2022)."""

    name = "zood-ensemble"
    main_models = 3


class ZoodSelect(ZoodEnsemble):
    """`ZoodEnsemble` with spike-and-slab feature selection (Dong et al., 2022). See `select_features`."""

    name = "zood-select"
    heads = ("linear",)
    closed_form = build_grid(strength=[1, 0.3, 0.1, 0.01], select=[1])
