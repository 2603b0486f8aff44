import copy
import itertools
import threading
import time

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from shiftzoo.finetune.loop import (
    Budget,
    ClassifierNetwork,
    OptimizerConfig,
    TrainingState,
    estimate_learning_rate,
    finetune_network,
    train_networks,
)
from shiftzoo.runtime.errors import ModelError

CONFIG = OptimizerConfig(encoder_learning_rate=0.05)


@pytest.fixture
def network():
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh())
    return ClassifierNetwork(encoder, {"weight": torch.randn(4, 2), "bias": torch.zeros(2)})


@pytest.fixture
def batches():
    generator = torch.Generator().manual_seed(0)
    return [(9 * torch.randn(8, 5, generator=generator), torch.arange(8) % 2) for _ in range(30)]


def compute_loss(network, batch):
    inputs, labels = batch
    head = network.get_head_parameters()
    return cross_entropy(network.encoder(inputs) @ head["weight"] + head["bias"], labels)


def test_loop_equals_plain_adamw_with_warmup_clipping_and_averaging(network, batches):
    reference = copy.deepcopy(network)
    state = finetune_network(network, batches, compute_loss, Budget(25), TrainingState(network, CONFIG))

    linear = reference.encoder[0]
    groups = [{"params": [linear.weight], "weight_decay": 0.05}, {"params": [linear.bias]}, {"params": reference.head}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    average = 0
    for step, batch in enumerate(batches[:25]):
        for group, rate in zip(optimizer.param_groups, [0.05, 0.05, 2e-3], strict=True):
            group["lr"] = rate * min(1, (step + 1) / 20)
        optimizer.zero_grad()
        compute_loss(reference, batch).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        optimizer.step()
        average += (linear.weight.detach() - average) / (1 + 0.2 * step)
    torch.testing.assert_close(network.get_parameters(), reference.get_parameters())
    torch.testing.assert_close(state.averaged_network.encoder[0].weight, average)
    assert not torch.allclose(average, linear.weight)


def test_training_resumes_exactly_from_its_tensors(network, batches):
    interrupted = copy.deepcopy(network)
    resumed = copy.deepcopy(network)
    expected = finetune_network(network, batches, compute_loss, Budget(30), TrainingState(network, CONFIG))
    first_state = finetune_network(interrupted, batches, compute_loss, Budget(7), TrainingState(interrupted, CONFIG))
    state = TrainingState(resumed, CONFIG)
    state.restore(first_state.to_tensors())
    finetune_network(resumed, batches[7:], compute_loss, Budget(30), state)
    torch.testing.assert_close(state.to_tensors(), expected.to_tensors(), atol=0, rtol=0)


def test_loop_stops_at_the_deadline_and_takes_no_extra_batch(network, batches, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    iterator = iter(batches)
    assert finetune_network(network, iterator, compute_loss, Budget(30, deadline=4)).step_count == 4
    assert next(iterator) is batches[4]


def test_loop_stops_when_the_batches_run_out(network, batches):
    assert finetune_network(network, batches[:3], compute_loss, Budget(30)).step_count == 3


def test_infinite_gradient_raises(network, batches):
    with pytest.raises(ModelError, match="NaN or infinite"):
        finetune_network(network, batches, lambda *arguments: np.inf * compute_loss(*arguments), Budget(1))


def test_networks_share_the_time_in_turn_on_one_core(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def train(job):
        now[0] += 10
        return job.deadline

    assert train_networks(train, 3, Budget(3, deadline=90), torch.device("cpu"), "") == [30, 50, 90]


@pytest.mark.parametrize("failing_index", [0, 2])
def test_networks_train_concurrently_on_two_cores_and_one_failure_stops_all(failing_index, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    all_started = threading.Barrier(3, timeout=30)

    def train(job):
        all_started.wait()
        if job.index == failing_index:
            raise ModelError("broken")
        for _ in range(3000):
            time.sleep(0.01)
            job.report_step()
        finished_indices.append(job.index)

    finished_indices = []
    with pytest.raises(ModelError, match="broken"):
        train_networks(train, 3, Budget(3), torch.device("cpu"), "")
    assert not finished_indices


def test_learning_rate_is_proportional_to_the_weights():
    convolution = torch.nn.Conv2d(3, 4, 3)
    linear = torch.nn.Linear(3, 4)
    torch.nn.init.constant_(convolution.weight, 0.5)
    torch.nn.init.constant_(linear.weight, 0.5)
    assert estimate_learning_rate(convolution) == pytest.approx(0.5 * 8e-3)
    assert estimate_learning_rate(linear) == pytest.approx(0.5 * 2e-3)
