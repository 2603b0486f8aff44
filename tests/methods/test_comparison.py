import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import write_striped_images
from torch.nn.functional import cross_entropy

import shiftzoo
from shiftzoo.heads.head import Network, compute_layer_shapes, initialize_parameters
from shiftzoo.heads.method import Checkpoint, Step
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.comparison import IRM, find_loss_valley
from shiftzoo.methods.registry import METHODS

WIDTHS = [6, 12, 3]
ROW_DOMAINS = torch.arange(3).repeat_interleave(16)


def make_method_and_step(method_name, **overrides):
    """Create a method, and a step with one head and 16 rows from each of 3 domains. `overrides` replace defaults."""
    method = METHODS[method_name]()
    shapes = compute_layer_shapes(WIDTHS) | method.extra_layers(WIDTHS)
    parameters = {name: (3 * value)[None].requires_grad_() for name, value in initialize_parameters(shapes, 0).items()}
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 48, 6, generator=generator) + ROW_DOMAINS[:, None]
    y = torch.randint(3, (1, 48), generator=generator)
    setting = {**method.defaults, **overrides}
    step = Step(
        network=Network(parameters, depth=2, is_linear=False),
        inputs=x,
        y=y,
        domains=3,
        setting={name: torch.tensor([float(value)]) for name, value in setting.items()},
        state={},
        index=0,
        seed=0,
        schedule=Schedule(),
    )
    return method, step


def get_first_head(tensors):
    """Index the head dimension of each tensor."""
    return {name: value[0] for name, value in tensors.items()}


def compute_risks(step):
    """Compute the mean cross-entropy of each domain."""
    row_losses = cross_entropy(step.network(step.x)[0], step.y[0], reduction="none")
    return row_losses.view(3, 16).mean(1)


def assert_loss(method, step, expected):
    torch.testing.assert_close(method.loss(step)[0], expected, rtol=1e-3, atol=1e-5)


def test_vrex_adds_the_variance_of_the_risks():
    method, step = make_method_and_step("vrex")
    risks = compute_risks(step)
    variance = (risks - risks.mean()).square().mean()
    assert_loss(method, step, risks.mean() + 10 * variance)


def compute_scale_gradient(logits, y):
    """Differentiate the cross-entropy with respect to a scale of 1 on `logits`."""
    scale = torch.tensor(1.0, requires_grad=True)
    (gradient,) = torch.autograd.grad(cross_entropy(logits * scale, y), scale)
    return gradient


def test_irm_adds_the_squared_gradient_of_a_logit_scale():
    method, step = make_method_and_step("irm")
    penalty = 0
    for logits, y in zip(step.network(step.x)[0].split(16), step.y[0].split(16), strict=True):
        even_gradient = compute_scale_gradient(logits[::2], y[::2])
        odd_gradient = compute_scale_gradient(logits[1::2], y[1::2])
        penalty += even_gradient * odd_gradient / 3
    assert_loss(method, step, compute_risks(step).mean() + 100 * penalty)


def test_irm_learns_the_invariant_feature_where_erm_learns_the_spurious_one(rng):
    # As in Colored MNIST, the spurious feature is the better predictor in the training domains, and is reversed in "c".
    domains = np.repeat(["a", "b", "c"], 600)
    spurious_accuracies = np.repeat([1.0, 0.7, 0.0], 600)
    invariant = rng.integers(2, size=1800)
    y = np.where(rng.random(1800) < 0.2, 1 - invariant, invariant)
    spurious = np.where(rng.random(1800) < spurious_accuracies, y, 1 - y)
    x = 2 * np.stack([invariant, spurious], axis=1) - 1 + rng.normal(scale=0.1, size=(1800, 2))

    class DefaultIRM(IRM):
        quick = (IRM.defaults,)

    class UnpenalizedIRM(IRM):
        quick = ({"penalty": 0},)

    # With one setting, the oracle rule has nothing to choose, and scores the last step.
    benchmark = shiftzoo.benchmark(
        {"model": x},
        labels=y,
        domains=domains,
        methods=[DefaultIRM, UnpenalizedIRM],
        head="linear",
        trials=1,
        selection="oracle",
        test_domain="c",
    )
    accuracies = benchmark.to_frame().accuracy
    assert accuracies[DefaultIRM.name] > 0.7  # the invariant feature alone gives 0.8
    assert accuracies[UnpenalizedIRM.name] < 0.3


def test_groupdro_weights_converge_to_the_worst_domain():
    method, step = make_method_and_step("groupdro", eta=1)
    risks = compute_risks(step)
    assert_loss(method, step, risks.softmax(0) @ risks)
    for _ in range(200):
        method.loss(step)
    assert_loss(method, step, risks.max())


def compute_gaussian_mmd(a, b):
    """Compute the squared MMD between the rows of `a` and those of `b`."""

    def compute_mean_kernel(p, q):
        squared_distances = (p[:, None] - q).square().sum(-1)
        return sum((-gamma * squared_distances).exp() for gamma in 10.0 ** np.arange(-3, 4)).mean()

    return compute_mean_kernel(a, a) + compute_mean_kernel(b, b) - 2 * compute_mean_kernel(a, b)


def compute_coral_distance(a, b):
    """Compute the mean squared difference of the means of `a` and `b`, plus that of their covariances."""
    mean_distance = (a.mean(0) - b.mean(0)).square().mean()
    covariance_distance = (a.T.cov() - b.T.cov()).square().mean()
    return mean_distance + covariance_distance


@pytest.mark.parametrize(
    ("method_name", "compute_distance"), [("mmd", compute_gaussian_mmd), ("coral", compute_coral_distance)]
)
def test_matching_methods_add_the_mean_distance_between_domains(method_name, compute_distance):
    method, step = make_method_and_step(method_name)
    hidden_by_domain = step.network.hidden(step.x)[0].split(16)
    distances = [compute_distance(a, b) for a, b in itertools.combinations(hidden_by_domain, 2)]
    assert_loss(method, step, compute_risks(step).mean() + sum(distances) / 3)


def test_mixup_interpolates_inputs_and_labels_across_domains_with_the_same_weight():
    method, step = make_method_and_step("mixup", alpha=4)
    recorded_inputs = []

    def predict_inputs_as_probabilities(x):
        recorded_inputs.append(x)
        return (x + 1e-9).log()

    # Each input is its one-hot label, so the loss is the entropy of the mixed input if the labels mix equally.
    y = ROW_DOMAINS[None]
    step = replace(step, inputs=torch.eye(3)[y], y=y, network=predict_inputs_as_probabilities)
    loss = method.loss(step)[0]
    mixed_inputs = recorded_inputs[0][0]
    assert ((mixed_inputs > 0).sum(1) == 2).all()
    torch.testing.assert_close(loss, -torch.xlogy(mixed_inputs, mixed_inputs).sum(1).mean())


def test_rsc_masks_the_features_with_the_largest_weights_for_the_true_class():
    method, step = make_method_and_step("rsc", features=0.25, rows=1)
    hidden = step.network.hidden(step.x).clone()
    output_weight = step.network.parameters["1.weight"][0]
    for row_index, label in enumerate(step.y[0]):
        top_feature_indices = output_weight[:, label].topk(3).indices
        hidden[0, row_index, top_feature_indices] = 0
    assert_loss(method, step, cross_entropy(step.network.classify(hidden)[0], step.y[0]))


def test_rsc_without_masked_rows_is_erm():
    method, step = make_method_and_step("rsc", rows=0)
    assert_loss(method, step, compute_risks(step).mean())


def test_sagnet_adversarial_loss_trains_only_the_hidden_layer():
    def compute_gradients(adversary):
        method, step = make_method_and_step("sagnet", adversary=adversary)
        method.loss(step).backward()
        return {name: value.grad for name, value in step.network.parameters.items()}

    baseline_gradients = compute_gradients(adversary=0)
    adversarial_gradients = compute_gradients(adversary=5)
    changed_names = {
        name for name in baseline_gradients if not torch.allclose(baseline_gradients[name], adversarial_gradients[name])
    }
    assert changed_names == {"0.weight", "0.bias"}
    assert baseline_gradients["style.weight"].abs().sum() > 0


def test_arm_adapts_to_the_batch_only_in_domain_logits():
    method, step = make_method_and_step("arm")
    network = replace(step.network, parameters=get_first_head(step.network.parameters))
    x = step.x[0]
    training_batch = x[:16]
    other_batch = torch.cat([x[:1], x[32:47]])  # the same first row, among rows of another domain
    head = method.head(Checkpoint(network, setting={}, state={}, trail=[], x=training_batch, y=step.y[0]))
    logits_in_training_batch = head.compute_domain_logits(training_batch)[0]
    assert not torch.allclose(logits_in_training_batch, head.compute_domain_logits(other_batch)[0], atol=1e-3)
    torch.testing.assert_close(head.compute_logits(other_batch)[0], logits_in_training_batch)


def test_loss_valley_starts_at_a_minimum_and_stops_above_the_tolerance():
    assert find_loss_valley([5, 4, 3, 2], tolerance=0.3) is None
    assert find_loss_valley([5, 1, 1.1, 1.2, 1.3, *[2] * 6], tolerance=0.3) == slice(1, 5)


def test_swad_averages_every_step_in_the_valley():
    method, step = make_method_and_step("swad")
    start_parameters = {name: value.detach().clone() for name, value in step.network.parameters.items()}
    network = replace(step.network, parameters=get_first_head(start_parameters))
    trail = []
    for segment_offsets in ((0, 1), (2, 3), (4, 5)):
        step.state = {}
        for offset in segment_offsets:
            # An offset on all logits does not change the loss.
            step.network.parameters["1.bias"] = start_parameters["1.bias"] + offset
            method.loss(step)
        state = get_first_head(step.state)
        checkpoint = Checkpoint(network, setting={"tolerance": 0.3}, state=state, trail=trail, x=step.x[0], y=step.y[0])
        head = checkpoint.build_final_head(method)
    _, output_bias = head.layers[1]
    torch.testing.assert_close(output_bias, start_parameters["1.bias"][0, 0] + 2.5)


def make_zero_initialized_method(method_class, **overrides):
    """Subclass `method_class` to start fine-tuning from a zero head. `overrides` replace defaults."""

    class ZeroInitializedMethod(method_class):
        name = method_class.name
        defaults = method_class.defaults | overrides

        def loss(self, step):
            if step.index == 0:
                step.network.parameters["0.weight"].data.zero_()
                step.network.parameters["0.bias"].data.zero_()
            return super().loss(step)

    return ZeroInitializedMethod


class ZeroLoss(shiftzoo.Method):
    """A control that does not train."""

    def loss(self, step):
        return 0 * super().loss(step)


def test_every_comparison_method_finetunes_a_network_from_a_zero_head(models, tmp_path):
    # Fine-tuning normally starts from a ridge head, which classifies these images even if the method does not train.
    method_names = ["groupdro", "mixup", "mmd", "coral", "sagnet", "arm", "vrex", "rsc", "swad"]
    method_classes = [ZeroLoss, *(METHODS[name] for name in method_names)]
    methods = [make_zero_initialized_method(method_class) for method_class in method_classes]
    # The default `anneal=500` would apply `penalty=100` from step 2 of 25, which slows learning. 2500 is step 12.
    methods.append(make_zero_initialized_method(IRM, anneal=2500))
    benchmark = shiftzoo.benchmark(
        write_striped_images(tmp_path / "stripes"),
        zoo=models["vit"],
        methods=methods,
        trials=1,
        search="none",
        selection="training-domain",
        test_domain="c",
        tune="on",
        tune_plan=f"{models['conv']},32,25",
    )
    accuracies = benchmark.to_frame().accuracy
    assert accuracies[ZeroLoss.name] < 0.75
    assert accuracies[[*method_names, "irm"]].min() > 0.75, accuracies
