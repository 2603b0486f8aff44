from unittest import mock

import pytest
import timm
from helpers import get_cli_error, run_cli

from shiftzoo.encoders.catalogue import load_catalogue, load_presets, resolve_model


def test_catalogue_contains_the_models_of_table_5():
    paper_specs = [load_catalogue()[name] for name in load_presets()["paper"]]
    assert [spec.group for spec in paper_specs] == [1] * 12 + [2] * 10 + [3] * 13
    timm_specs = [spec for spec in paper_specs if spec.loader == "timm"]
    assert all(timm.get_pretrained_cfg(spec.network).hf_hub_id == spec.source for spec in timm_specs)
    assert all(name in load_catalogue() for members in load_presets().values() for name in members)
    assert "resnet50.swav" in run_cli("zoo").stdout


@pytest.mark.parametrize(
    ("name", "hint"), [("resnet18.a1_in1", "resnet18.a1_in1k"), ("resnet18", "Name its weights too")]
)
def test_mistyped_model_is_rejected_with_close_matches(name, hint, images):
    assert hint in get_cli_error("profile", images, "--zoo", name)


def test_mistyped_hub_id_aborts_the_command(images, zoo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=FileNotFoundError))
    assert "facebook/dinov2-small" in get_cli_error("profile", images, "--zoo", f"{zoo},facebook/dinov2-smal")


def test_timm_name_outside_the_catalogue_selects_the_network_and_no_revision():
    name = "convnext_tiny.fb_in22k"
    assert name not in load_catalogue()
    spec = resolve_model(name)
    assert (spec.source, spec.network, spec.revision) == (f"timm/{name}", name, "")
