"""Model profiles and the assignment of roles."""

import json

import numpy as np
from helpers import make_shift_dataset, make_shifted_features, run_cli

import shiftzoo


def test_profile_ranks_by_every_score_and_prints_json(tmp_path):
    directory = make_shifted_features().write_directory(tmp_path / "data")
    output = run_cli("profile", directory, "--json", "--out", tmp_path / "out").stdout
    strong, weak = json.loads(output)["models"]
    assert strong["name"] == "strong"
    assert strong["rank"] == 1
    assert strong["roles"] == ["main"]
    assert weak["roles"] == ["diversity", "correlation"]
    assert all(strong[key] > weak[key] for key in ("score", "logme", "zood_discriminability"))
    assert strong["diversity_shift"] > strong["diversity_floor"]
    assert "zood" not in strong
    assert "strong suits this data best" in (tmp_path / "out" / "report.html").read_text()


def test_auxiliary_roles_go_to_models_with_matching_shift():
    unshifted_x, y, domains = make_shift_dataset("none")
    features = {shift_kind: make_shift_dataset(shift_kind)[0] for shift_kind in ("diversity", "correlation")}
    features["main"] = unshifted_x + 9 * np.eye(8)[y + 4]
    profile = shiftzoo.profile(features, labels=y, domains=domains)
    assert {model.name: model.roles for model in profile.models} == {name: [name] for name in features}
