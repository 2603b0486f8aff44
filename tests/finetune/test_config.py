from shiftzoo.finetune.config import CandidateModel, FineTuningConfig, rank_configs


def test_budget_selects_the_model_and_its_image_size():
    candidates = [CandidateModel("best", 224, 36), CandidateModel("fast", 224, 1)]
    selected = [rank_configs(candidates, 30_000 * gflops)[0] for gflops in (40, 10, 2, 0.5, 0.01)]
    expected = [("best", 224), ("best", 112), ("fast", 224), ("fast", 112), ("fast", 112)]
    assert [(config.model, config.image_size) for config in selected] == expected
    assert rank_configs(candidates, 1e9, max_gflops=0.5) == [FineTuningConfig("fast", 112)]


def test_config_round_trips_through_its_string_form():
    assert str(FineTuningConfig.parse(" a,b/c , 112, 3 / 4")) == "a,b/c,112,3/4"
