from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_shifted_features, make_shortcut_features
from torch.nn.functional import cross_entropy

import shiftzoo
from shiftzoo.data import Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.features.store import FeatureView, StoredFeatures
from shiftzoo.heads.head import Network, compute_layer_shapes, compute_layer_widths, initialize_parameters
from shiftzoo.heads.search import Candidate, HeadFeatures, Hyperparameters, Schedule
from shiftzoo.heads.sweep import Sweep
from shiftzoo.heads.training import HeadTrainer, draw_batches
from shiftzoo.methods.registry import METHODS
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU

SHORT_HYPERPARAMETERS = Hyperparameters(
    steps=40,
    auxiliary_steps=10,
    learning_rate=1e-3,
    temperatures=(1, 4),
    anneals=(6, 15),
    penalties=(1, 50),
    warmups=(3, 20),
)

DATA = make_shifted_features()
DATASET = prepare_training_set(read_dataset(*DATA.fit_kwargs.values()), 0)
MAIN_FEATURES = FeatureView(StoredFeatures(DATASET.inputs, CPU), ("strong",))
AUXILIARY_FEATURES = FeatureView(StoredFeatures(DATASET.inputs, CPU), ("weak",))
LAST_FOLD = build_leave_one_group_out_folds(DATASET)[2]
VALIDATION = Validation.from_folds(DATASET, [LAST_FOLD], DATASET.classes, "accuracy")


def make_sweep(method_name, schedule, dataset=DATASET):
    """Create a sweep of MLP heads, with the weak model in both auxiliary roles."""
    main_features = MAIN_FEATURES.load_rows(DATASET.row_ids)
    features = HeadFeatures(main_features, diversity=AUXILIARY_FEATURES, correlation=AUXILIARY_FEATURES)
    return Sweep(dataset, features, METHODS[method_name](), schedule, "mlp")


def run_search(method_name, schedule):
    """Search the method's grid on `LAST_FOLD`."""
    sweep = make_sweep(method_name, schedule)
    return sweep.search(sweep.method.settings(schedule), VALIDATION)


def test_stacked_training_matches_torch_adam():
    x = torch.tensor(DATA.features["strong"])
    y = torch.tensor(DATASET.labels)
    shapes = compute_layer_shapes(compute_layer_widths(24, 3, "mlp"))
    parameters = {name: value.requires_grad_() for name, value in initialize_parameters(shapes, 0).items()}
    network = Network(parameters, depth=3, is_linear=False)
    optimizer = torch.optim.Adam(parameters.values(), lr=1e-3)
    batches, _ = draw_batches(DATASET, step_count=40)
    for row_ids in batches:
        optimizer.zero_grad()
        cross_entropy(network.as_head().compute_logits(x[row_ids]), y[row_ids]).backward()
        optimizer.step()

    sweep = make_sweep("erm", Schedule("none", hyperparameters=SHORT_HYPERPARAMETERS))
    head = sweep.fit(Candidate(setting={}, step=40, correct=None, logits=None)).head
    torch.testing.assert_close(head.compute_logits(x), network.as_head().compute_logits(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("method_name", "candidate_count"), [("both", 16), ("groupdro", 4), ("mixup", 4)])
def test_shared_steps_and_stacking_match_separate_training(method_name, candidate_count):
    schedule = Schedule("paper", exhaustive=True, hyperparameters=SHORT_HYPERPARAMETERS, last_step_only=True)
    candidates = run_search(method_name, schedule)
    assert len(candidates) == candidate_count
    for candidate in candidates:
        head = make_sweep(method_name, schedule, DATASET.take(LAST_FOLD.train_row_ids)).fit(candidate).head
        expected_logits = head.compute_logits(MAIN_FEATURES.get(LAST_FOLD.validation_row_ids))
        is_correct = expected_logits.argmax(1).numpy() == VALIDATION.labels
        assert candidate.correct.tolist() == is_correct.tolist()
        actual_logits = make_sweep(method_name, schedule).compute_validation_logits(candidate, VALIDATION)
        torch.testing.assert_close(actual_logits, expected_logits, atol=5e-3, rtol=0)


def test_pruning_stops_the_worst_settings_and_does_not_change_scores():
    hyperparameters = replace(SHORT_HYPERPARAMETERS, steps=400, learning_rate=1e-5)
    settings = [{"learning_rate": learning_rate} for learning_rate in (1e-8, 1e-4, 1e-7, 1e-5)]

    def compute_scores(exhaustive):
        candidates = make_sweep("erm", Schedule("quick", exhaustive, hyperparameters)).search(settings, VALIDATION)
        return {
            (candidate.setting["learning_rate"], candidate.step): VALIDATION.score(candidate.correct)
            for candidate in candidates
        }

    pruned_scores = compute_scores(exhaustive=False)
    exhaustive_scores = compute_scores(exhaustive=True)
    assert len(exhaustive_scores) == 4 * 10
    assert pruned_scores.items() <= exhaustive_scores.items()
    # Sorting puts each learning rate's last step last. Two continue after 30% of the 40 steps, and one after 60%.
    last_steps = dict(sorted(pruned_scores))
    assert last_steps == {1e-8: 12, 1e-7: 12, 1e-5: 24, 1e-4: 40}


def test_pruning_keeps_settings_whose_penalty_has_not_started():
    hyperparameters = replace(SHORT_HYPERPARAMETERS, penalties=tuple(range(1, 13)), warmups=(2, 30))
    candidates = run_search("hsic", Schedule("paper", exhaustive=False, hyperparameters=hyperparameters))
    assert any(candidate.setting["warmup"] == 30 and candidate.step > 30 for candidate in candidates)


def test_reported_upweighted_examples_match_the_ratios_used_in_training(monkeypatch):
    recorded_ratios = []
    run_steps = HeadTrainer.run_steps

    def record_ratios_and_run_steps(trainer, *args, **kwargs):
        recorded_ratios.append(trainer.ratios)
        return run_steps(trainer, *args, **kwargs)

    monkeypatch.setattr(HeadTrainer, "run_steps", record_ratios_and_run_steps)
    monkeypatch.setattr(Schedule, "checkpoints", [500])
    data = make_shortcut_features(rows_per_domain=60)
    examples = shiftzoo.fit(**data.fit_kwargs, method="rew", test_domain="new").results.raised
    # Only the final fit has a single training set.
    (final_ratios,) = next(ratios for ratios in recorded_ratios if ratios and len(ratios) == 1)
    ratios = final_ratios.values.numpy()
    assert [int(example.id) for example in examples] == np.argsort(-ratios, kind="stable")[:12].tolist()
    assert examples[0].value == pytest.approx(ratios.max() / np.median(ratios))

    monkeypatch.setattr(Schedule, "checkpoints", [50])  # reweighting starts at step 100
    assert shiftzoo.fit(**data.fit_kwargs, method="rew", test_domain="new").results.raised == []
