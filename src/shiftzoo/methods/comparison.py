"""The methods that the paper compares with. Each trains a head on frozen features, or a whole network.

In the formulas, CE is the cross-entropy, R_d is the risk (mean CE) of domain d in the batch, and h is the last hidden
layer. Names such as `penalty` are hyperparameters.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from scipy.special import betaincinv
from torch import Tensor
from torch.nn.functional import cross_entropy

from shiftzoo.heads.head import Head, Layer
from shiftzoo.heads.method import Checkpoint, Method, Step, build_grid
from shiftzoo.heads.penalties import compute_squared_distances
from shiftzoo.heads.search import ROWS_PER_DOMAIN

_MMD_GAMMAS = (1e-3, 1e-2, 1e-1, 1, 10, 100, 1000)
_ARM_CONTEXT_WIDTH = 32


def _compute_domain_risks(step: Step) -> Tensor:
    """Compute the mean cross-entropy of each domain, with shape (head_count, domain_count)."""
    row_losses = step.cross_entropy(step.network(step.x))
    return step.by_domain(row_losses).mean(-1)


class _AnnealedPenaltyMethod(Method):
    """A method whose `penalty` is 1 until the step `anneal`.

    As in DomainBed, Adam is reset at that step, because the gradient's magnitude jumps.
    """

    delays: Mapping[str, tuple[str, float]] = {"penalty": ("anneal", 1)}
    restarts_adam = True


class IRM(_AnnealedPenaltyMethod):
    """IRMv1 (Arjovsky et al., 2019, "Invariant Risk Minimization").

    loss = mean_d R_d + penalty · mean_d (∂R_d(s · logits) / ∂s at s = 1)²
    """

    defaults: Mapping[str, float] = {"penalty": 100, "anneal": 500}
    quick = build_grid(penalty=[0.1, 1, 10, 100])

    def loss(self, step: Step) -> Tensor:
        """Compute the risk plus the gradient penalty."""
        logits = step.network(step.x)
        # A row's ∂CE/∂s is its expected logit under the softmax, minus the logit of its class.
        expected_logits = (logits.softmax(-1) * logits).sum(-1)
        target_logits = logits.gather(-1, step.y[..., None])[..., 0]
        gradients = step.by_domain(expected_logits - target_logits)
        # The product of the means of two independent halves is an unbiased estimate of the squared gradient.
        squared_gradients = gradients[..., ::2].mean(-1) * gradients[..., 1::2].mean(-1)
        gradient_penalty = squared_gradients.mean(1)
        return step.cross_entropy(logits).mean(1) + step.setting["penalty"] * gradient_penalty


class VREx(_AnnealedPenaltyMethod):
    """V-REx (Krueger et al., 2021, "Out-of-Distribution Generalization via Risk Extrapolation (REx)").

    loss = mean_d R_d + penalty · var_d R_d
    """

    defaults: Mapping[str, float] = {"penalty": 10, "anneal": 500}
    quick = build_grid(penalty=[0.1, 1, 10, 100])

    def loss(self, step: Step) -> Tensor:
        """Compute the mean of the domain risks plus the penalty on their variance."""
        risks = _compute_domain_risks(step)
        return risks.mean(1) + step.setting["penalty"] * risks.var(1, correction=0)


class GroupDRO(Method):
    """Group DRO (Sagawa et al., 2020, "Distributionally Robust Neural Networks for Group Shifts").

    loss = Σ_d q_d R_d, where each step first multiplies q_d by exp(eta · R_d) and normalizes q to sum to 1
    """

    defaults: Mapping[str, float] = {"eta": 0.01}
    quick = build_grid(eta=[0.001, 0.01, 0.1, 1])

    def loss(self, step: Step) -> Tensor:
        """Update the domain weights in `step.state`, and compute the weighted risk."""
        risks = _compute_domain_risks(step)
        log_weights = step.state.get("log_weights", 0) + step.setting["eta"][:, None] * risks.detach()
        step.state["log_weights"] = log_weights
        return (log_weights.softmax(1) * risks).sum(1)


class Mixup(Method):
    """Mixup between domains (Zhang et al., 2018, "mixup: Beyond Empirical Risk Minimization").

    loss = mean of λ CE(f(x̃), y₁) + (1 − λ) CE(f(x̃), y₂), where x̃ = λ x₁ + (1 − λ) x₂

    Rows 1 and 2 are from different domains, if there are several. Each pair of domains draws λ ~ Beta(alpha, alpha).
    """

    defaults: Mapping[str, float] = {"alpha": 0.2}
    quick = build_grid(alpha=[0.1, 0.2, 1, 4])

    def loss(self, step: Step) -> Tensor:
        """Compute the loss on interpolated inputs."""
        rows_per_domain = step.y.shape[1] // step.domains
        # With inverse transform sampling, heads with different `alpha` share the same random draws.
        alpha = step.setting["alpha"].cpu().numpy()[:, None]
        quantiles = step.random.random(step.domains)
        domain_lambdas = step.inputs.new_tensor(betaincinv(alpha, alpha, quantiles))
        lambdas = domain_lambdas.repeat_interleave(rows_per_domain, dim=1)

        # Rolling the batch by whole domains pairs each row with a row of another domain.
        domain_offset = int(step.random.integers(1, max(step.domains, 2)))
        row_offset = rows_per_domain * domain_offset
        paired_inputs = step.inputs.roll(row_offset, dims=1)
        paired_y = step.y.roll(row_offset, dims=1)

        mixed_inputs = torch.lerp(paired_inputs, step.inputs, lambdas[..., None])
        logits = step.network(step.encode(mixed_inputs))
        return torch.lerp(step.cross_entropy(logits, paired_y), step.cross_entropy(logits), lambdas).mean(1)


class MMD(Method):
    """DomainBed's MMD matching (after Li et al., 2018, "Domain Generalization with Adversarial Feature Learning").

    loss = mean_d R_d + penalty · mean over domain pairs (d, e) of MMD²(h_d, h_e)

    The kernel is the sum of exp(−γ‖a − b‖²) over γ in `_MMD_GAMMAS`.
    """

    defaults: Mapping[str, float] = {"penalty": 1}
    quick = build_grid(penalty=[0.01, 0.1, 1, 10])

    def compute_inner_products(self, hidden: Tensor, step: Step) -> Tensor:
        """Compute the inner products of the statistics to match, which are the domains' kernel mean embeddings.

        `hidden` has shape (head_count, row_count, width), and the result (head_count, domain_count, domain_count).
        """
        distances = compute_squared_distances(hidden)
        # The largest γ would amplify the rounding error in a row's distance to itself.
        off_diagonal = 1 - torch.eye(distances.shape[1], device=distances.device)
        distances = distances * off_diagonal
        gammas = hidden.new_tensor(_MMD_GAMMAS)[:, None, None, None]
        # The clamp avoids subnormal numbers, which are slow on CPUs.
        exponents = (gammas * distances).clamp(max=30)
        kernel = (-exponents).exp().sum(0)
        return _average_domain_blocks(kernel, step.domains)

    def loss(self, step: Step) -> Tensor:
        """Compute the risk plus the penalty on the mean squared distance between the domains' statistics."""
        hidden = step.network.hidden(step.x)
        products = self.compute_inner_products(hidden, step)
        # For D vectors u, the sum of ‖u_d − u_e‖² over pairs is D · Σ_d ⟨u_d, u_d⟩ − Σ_d Σ_e ⟨u_d, u_e⟩.
        total_distance = step.domains * products.diagonal(dim1=1, dim2=2).sum(1) - products.sum((1, 2))
        pair_count = max(math.comb(step.domains, 2), 1)
        mean_distance = total_distance / pair_count
        logits = step.network.classify(hidden)
        return step.cross_entropy(logits).mean(1) + step.setting["penalty"] * mean_distance


class CORAL(MMD):
    """CORAL (Sun and Saenko, 2016, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation").

    loss = mean_d R_d + penalty · mean over domain pairs (d, e) of (‖μ_d − μ_e‖² / width + ‖C_d − C_e‖² / width²)

    μ_d and C_d are the mean and the covariance of h in domain d. As in DomainBed, the means are matched too.
    """

    def compute_inner_products(self, hidden: Tensor, step: Step) -> Tensor:
        """Compute ⟨μ_d, μ_e⟩ / width + ⟨C_d, C_e⟩ / width², with shape (head_count, domain_count, domain_count)."""
        hidden_by_domain = step.by_domain(hidden)
        rows_per_domain, width = hidden_by_domain.shape[2:]
        means = hidden_by_domain.mean(2)
        centered = (hidden_by_domain - means[:, :, None]).flatten(1, 2)
        # ⟨C_d, C_e⟩ is the mean squared inner product of centered rows, so no width × width matrix is needed.
        squared_products = (centered @ centered.mT).square()
        bessel_correction = rows_per_domain / (rows_per_domain - 1)
        covariance_products = _average_domain_blocks(squared_products, step.domains) * bessel_correction**2
        return means @ means.mT / width + covariance_products / width**2


def _average_domain_blocks(pairwise: Tensor, domain_count: int) -> Tensor:
    """Average `pairwise`, of shape (head_count, row_count, row_count), over the rows of each pair of domains."""
    blocks = pairwise.unflatten(2, (domain_count, -1)).unflatten(1, (domain_count, -1))
    return blocks.mean((2, 4))


class SagNet(Method):
    """Style-agnostic networks (Nam et al., 2021, "Reducing Domain Gap by Reducing Style Bias").

    loss = CE(f(h with a random style), y) + CE(g(h with random content), y)
           + adversary · CE(g(h with random content), uniform distribution)

    A row's style is the mean and the standard deviation of h, and its content is h standardized by them. f is the
    output layer and g is the style classifier. The second term trains only g, and the third trains only h.
    """

    defaults: Mapping[str, float] = {"adversary": 0.1}
    quick = build_grid(adversary=[0.01, 0.1, 1, 10])

    def extra_layers(self, widths: Sequence[int]) -> dict[str, tuple[int, int]]:
        """Declare the style classifier, which has the shape of the output layer."""
        return {"style": (widths[-2], widths[-1])}

    def loss(self, step: Step) -> Tensor:
        """Compute the sum of the content, style and adversarial losses."""
        network = step.network
        hidden = network.hidden(step.x)
        row_count = hidden.shape[1]
        permutation = torch.from_numpy(step.random.permutation(row_count))
        mixing_weights = hidden.new_tensor(step.random.random((row_count, 1)))

        mean = hidden.mean(-1, keepdim=True)
        variance = (hidden - mean).square().mean(-1, keepdim=True)
        std = (variance + 1e-5).sqrt()
        content = (hidden - mean) / std
        rescaled_content = content * torch.lerp(std[:, permutation], std, mixing_weights)
        with_random_style = rescaled_content + torch.lerp(mean[:, permutation], mean, mixing_weights)
        with_random_content = content[:, permutation].detach() * std + mean

        style_parameters = {
            name: value.detach() for name, value in network.parameters.items() if name.startswith("style")
        }
        frozen_network = replace(network, parameters=style_parameters)
        adversarial_logits = frozen_network.layer("style", with_random_content)
        adversarial_loss = -adversarial_logits.log_softmax(-1).mean((1, 2))
        content_losses = step.cross_entropy(network.classify(with_random_style))
        style_losses = step.cross_entropy(network.layer("style", with_random_content.detach()))
        return (content_losses + style_losses).mean(1) + step.setting["adversary"] * adversarial_loss


class RSC(Method):
    """Representation self-challenging (Huang et al., 2020, "Self-Challenging Improves Cross-Domain Generalization").

    loss = mean CE(f(m ⊙ h), y)

    f is the output layer. The mask m zeroes the fraction `features` of h on which the logit of y has the largest
    gradient. It applies to the fraction `rows` of the batch in which it lowers the probability of y the most.
    """

    defaults: Mapping[str, float] = {"features": 1 / 3, "rows": 1 / 3}
    quick = build_grid(features=[0.1, 1 / 3], rows=[0.1, 1 / 3])

    def loss(self, step: Step) -> Tensor:
        """Compute the risk with the most predictive hidden features masked."""
        network = step.network
        hidden = network.hidden(step.x)

        def compute_target_probabilities(activations: Tensor) -> Tensor:
            return (-step.cross_entropy(network.classify(activations))).exp()

        with torch.no_grad():
            # The gradient of a class's logit with respect to `hidden` is that class's output weights.
            gradients = network.parameters[f"{network.depth - 1}.weight"].mT
            is_top_feature_by_class = _mark_top_fraction(gradients, step.setting["features"][:, None, None])
            is_top_feature = is_top_feature_by_class.gather(1, step.y[..., None].expand_as(hidden))
            probabilities = compute_target_probabilities(hidden)
            masked_probabilities = compute_target_probabilities(hidden * ~is_top_feature)
            is_top_row = _mark_top_fraction(probabilities - masked_probabilities, step.setting["rows"][:, None])
            is_masked = is_top_feature & is_top_row[..., None]
        logits = network.classify(hidden * ~is_masked)
        return step.cross_entropy(logits).mean(1)


def _mark_top_fraction(values: Tensor, fraction: Tensor) -> Tensor:
    """Compute a boolean mask of the largest `fraction` of `values` along the last dimension."""
    ranks = values.argsort(dim=-1, descending=True).argsort(dim=-1)
    return ranks < (fraction * values.shape[-1]).round()


@dataclass(frozen=True)
class _ContextHead(Head):
    """The head of `ARM`.

    Attributes:
        layers: The layers of `base_head`, with the context of the training rows folded into the first bias. A saved
            predictor uses only these, so its prediction for a row does not depend on the other rows.
        base_head: The head without any context.
        read_layer: The layer from a row's features to its context vector.
        write_layer: The layer from the mean context vector to an offset of the features.
    """

    base_head: Head
    read_layer: Layer
    write_layer: Layer

    def compute_domain_logits(self, x: Tensor) -> Tensor:
        """Compute logits with the context of random batches of `ROWS_PER_DOMAIN` rows of `x`."""
        # Rows arrive sorted by class, so unshuffled batches would leak labels through the context.
        generator = torch.Generator().manual_seed(0)
        shuffled_indices = torch.randperm(len(x), generator=generator)
        adapted = x.clone()
        for indices in shuffled_indices.split(ROWS_PER_DOMAIN):
            adapted[indices] += _compute_context_offset(x[indices], self.read_layer, self.write_layer)
        return self.base_head.compute_logits(adapted)


def _compute_context_offset(x: Tensor, read_layer: Layer, write_layer: Layer) -> Tensor:
    """Compute the offset, of shape (feature_count,), that `ARM` adds to each row of the batch `x`."""
    read_weight, read_bias = read_layer
    write_weight, write_bias = write_layer
    context = (x @ read_weight + read_bias).relu().mean(0)
    return context @ write_weight + write_bias


class ARM(Method):
    """ARM-CML (Zhang et al., 2021, "Adaptive Risk Minimization: Learning to Adapt to Domain Shift").

    loss = mean CE(f(x + write(c_d)), y), where c_d is the mean of relu(read(x)) over the batch's rows of domain d

    f is the head, and `read` and `write` are affine layers.
    """

    def extra_layers(self, widths: Sequence[int]) -> dict[str, tuple[int, int]]:
        """Declare the two layers of the context network."""
        feature_count = widths[0]
        return {"read": (feature_count, _ARM_CONTEXT_WIDTH), "write": (_ARM_CONTEXT_WIDTH, feature_count)}

    def loss(self, step: Step) -> Tensor:
        """Compute the risk on features that are offset by their domain's context."""
        row_contexts = step.network.layer("read", step.x).relu()
        domain_contexts = step.by_domain(row_contexts).mean(2)
        adapted = step.by_domain(step.x) + step.network.layer("write", domain_contexts)[:, :, None]
        logits = step.network(adapted.flatten(1, 2))
        return step.cross_entropy(logits).mean(1)

    def head(self, checkpoint: Checkpoint) -> Head:
        """Build a head whose default context is that of `checkpoint.x`."""
        base_head = checkpoint.network.as_head()
        read_layer = checkpoint.network.get_layer("read")
        write_layer = checkpoint.network.get_layer("write")
        offset = _compute_context_offset(checkpoint.x, read_layer, write_layer)
        (weight, bias), *other_layers = base_head.layers
        layers = [(weight, bias + offset @ weight), *other_layers]
        return _ContextHead(layers, base_head=base_head, read_layer=read_layer, write_layer=write_layer)


class SWAD(Method):
    """Dense stochastic weight averaging (Cha et al., 2021, "SWAD: Domain Generalization by Seeking Flat Minima").

    loss = mean CE, and the final parameters are the mean of θ_t over all steps t in the valley of the holdout loss

    `find_loss_valley` defines the valley.
    """

    defaults: Mapping[str, float] = {"tolerance": 0.3}
    quick = build_grid(tolerance=[0.1, 0.2, 0.3, 0.5])
    withheld = 0.1

    def loss(self, step: Step) -> Tensor:
        """Add the parameters to their running sums in `step.state`, and compute the risk."""
        for name, value in step.network.parameters.items():
            if name in step.state:
                step.state[name].add_(value.detach())
            else:
                step.state[name] = value.detach().clone()
        step.state["steps"] = step.state.get("steps", 0) + step.x.new_ones(len(step.x))
        return super().loss(step)

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Move the running sums to `checkpoint.trail`, and average the parameters over the valley if it has started."""
        holdout_logits = checkpoint.network.as_head().compute_logits(checkpoint.x)
        holdout_loss = float(cross_entropy(holdout_logits, checkpoint.y))
        checkpoint.trail.append((holdout_loss, dict(checkpoint.state)))
        checkpoint.state.clear()

        losses = [loss for loss, _ in checkpoint.trail]
        valley = find_loss_valley(losses, checkpoint.setting["tolerance"])
        if valley is None:
            return checkpoint.network.parameters
        segment_sums = [sums for _, sums in checkpoint.trail[valley]]
        step_count = sum(sums["steps"] for sums in segment_sums)
        return {
            name: torch.stack([sums[name] for sums in segment_sums]).sum(0) / step_count
            for name in checkpoint.network.parameters
        }


def find_loss_valley(
    losses: Sequence[float], tolerance: float, start_window: int = 3, end_window: int = 6
) -> slice | None:
    """Find the checkpoints that SWAD averages, or None if the valley has not started.

    The valley starts at the first loss that is the minimum of the `start_window` losses from it on. It stops before
    the first `end_window` consecutive losses that all exceed (1 + `tolerance`) times the mean of that first window.
    """
    for start in range(len(losses) - start_window + 1):
        first_window = losses[start : start + start_window]
        if losses[start] <= min(first_window):
            break
    else:
        return None
    threshold = (1 + tolerance) * sum(first_window) / start_window
    for stop in range(start + 1, len(losses) - end_window + 1):
        if min(losses[stop : stop + end_window]) > threshold:
            return slice(start, stop)
    return slice(start, len(losses))
