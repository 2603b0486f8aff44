"""Tiny random models, saved in the layouts of field-specific encoders, match their publishers' reference code."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from helpers import (
    assert_relatively_close,
    encode_items,
    load_cpu_encoder,
    make_textured_image,
    normalize_whitespace,
    run_cli,
)
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked
from torchvision import transforms

import shiftzoo
from shiftzoo.encoders.catalogue import load_catalogue, resolve_model
from shiftzoo.encoders.weights import locate_weights, needs_download
from shiftzoo.runtime.errors import ModelError

IMAGENET_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TINY_TIMM_ARGUMENTS = {"depth": 1, "embed_dim": 24, "num_heads": 2}
GATED_MLP = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}


@pytest.fixture
def image(rng):
    return make_textured_image(rng, (300, 240))


def perturb_weights(network):
    """Add noise to the parameters, since the initial layer scales and norms would hide a wrong architecture."""
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network.eval().requires_grad_(False)


def compute_features(name, directory, image):
    spec = resolve_model(f"{name}={directory}")
    if spec.loader == "timm":
        spec = replace(spec, arguments=spec.arguments | TINY_TIMM_ARGUMENTS)
    return encode_items(load_cpu_encoder(spec), [image])


UNI_2 = {"img_size": 224, "patch_size": 14, "init_values": 1e-5, "mlp_ratio": 2.66667 * 2, "no_embed_class": True}
UNI_2 |= GATED_MLP | {"reg_tokens": 8, "dynamic_img_size": True}
VIRCHOW = {"img_size": 224, "init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True}
OPTIMUS = ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, {"init_values": 1e-5, "dynamic_img_size": False}, None)
# The architecture, the arguments in its config file, those that the publisher adds, and its first patch token's index.
TIMM_MODELS = {
    "MahmoodLab/UNI": ("vit_large_patch16_224", {}, {"init_values": 1e-5, "dynamic_img_size": True}, None),
    "MahmoodLab/UNI2-h": ("vit_giant_patch14_224", {}, UNI_2, None),
    "paige-ai/Virchow": ("vit_huge_patch14_224", VIRCHOW, GATED_MLP, 1),
    "paige-ai/Virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, GATED_MLP, 5),
    "bioptimus/H-optimus-0": OPTIMUS,
    "bioptimus/H-optimus-1": OPTIMUS,
}


def save_timm_model(name, directory):
    architecture, config_arguments, extra_arguments, _ = TIMM_MODELS[name]
    arguments = config_arguments | extra_arguments | TINY_TIMM_ARGUMENTS
    network = perturb_weights(timm.create_model(architecture, num_classes=0, **arguments))
    torch.save(network.state_dict(), directory / "pytorch_model.bin")
    pretrained_config = {"input_size": [3, 224, 224], "custom_load": True, "num_classes": 0}
    if "optimus" not in name:
        pretrained_config |= IMAGENET_NORMALIZATION | {"crop_pct": 1.0, "interpolation": "bilinear"}
    config = {"architecture": architecture, "model_args": config_arguments, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    return network


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_timm_models_with_custom_arguments_and_pooling(name, image, tmp_path):
    network = save_timm_model(name, tmp_path)
    if "optimus" in name:  # its publisher does not resize the tiles
        image = image.resize((224, 224))
        resize_steps = []
        normalization = {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}
    else:
        resize_steps = [transforms.Resize(224), transforms.CenterCrop(224)]
        normalization = IMAGENET_NORMALIZATION
    transform = transforms.Compose([*resize_steps, transforms.ToTensor(), transforms.Normalize(**normalization)])
    output = network(transform(image)[None])
    first_patch_index = TIMM_MODELS[name][3]
    expected = torch.cat([output[:, 0], output[:, first_patch_index:].mean(1)], 1) if first_patch_index else output
    assert_relatively_close(compute_features(name, tmp_path, image), expected)


@pytest.mark.parametrize("name", ["MahmoodLab/UNI", "MahmoodLab/UNI2-h"])
def test_uni_loads_without_a_config_file(name, image, tmp_path):
    save_timm_model(name, tmp_path)
    expected = compute_features(name, tmp_path, image)
    (tmp_path / "config.json").unlink()
    assert_relatively_close(compute_features(name, tmp_path, image), expected, 1e-6)


def test_timm_dinov3_returns_the_class_token_like_the_original(image, tmp_path):
    name = "vit_large_patch16_dinov3_qkvb.sat493m"
    network = perturb_weights(timm.create_model(name, global_pool="token", **TINY_TIMM_ARGUMENTS))
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    transform = timm.data.create_transform(
        256, crop_pct=1, interpolation="bicubic", mean=(0.430, 0.411, 0.296), std=(0.213, 0.156, 0.143)
    )
    assert_relatively_close(compute_features(name, tmp_path, image), network(transform(image)[None]))


TINY_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PROCESSOR_NORMALIZATION = {"image_mean": IMAGENET_NORMALIZATION["mean"], "image_std": IMAGENET_NORMALIZATION["std"]}


def make_crop_processor(image_size, **options):
    sizes = {"size": {"shortest_edge": image_size}, "crop_size": {"height": image_size, "width": image_size}}
    return transformers.BitImageProcessor(**sizes, **options)


# The model, its processor, and the publisher's function for the features.
TRANSFORMERS_MODELS = {
    "owkin/phikon": lambda: (
        transformers.ViTModel(transformers.ViTConfig(**TINY_CONFIG)),
        transformers.ViTImageProcessor(**PROCESSOR_NORMALIZATION),
        lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    ),
    "owkin/phikon-v2": lambda: (
        transformers.Dinov2Model(transformers.Dinov2Config(**TINY_CONFIG, patch_size=16)),
        make_crop_processor(224, **PROCESSOR_NORMALIZATION),
        lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    ),
    "microsoft/rad-dino": lambda: (
        transformers.Dinov2Model(transformers.Dinov2Config(**TINY_CONFIG, image_size=518)),
        make_crop_processor(518, image_mean=[0.5307] * 3, image_std=[0.2583] * 3),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
    "facebook/dinov3-vits16-pretrain-lvd1689m": lambda: (
        transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**TINY_CONFIG, num_register_tokens=4)),
        transformers.DINOv3ViTImageProcessor(),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
    "facebook/ijepa_vith14_1k": lambda: (
        transformers.IJepaModel(transformers.IJepaConfig(**TINY_CONFIG, patch_size=14)),
        transformers.ViTImageProcessor(),
        lambda model, inputs: model(**inputs).last_hidden_state.mean(1),
    ),
    "google/siglip2-base-patch16-224": lambda: (
        transformers.SiglipModel(transformers.SiglipConfig(text_config=TINY_CONFIG, vision_config=TINY_CONFIG)),
        transformers.SiglipImageProcessor(resample=2),
        lambda model, inputs: model.get_image_features(**inputs).pooler_output,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS_MODELS)
def test_transformers_models_match_their_reference_code(name, image, tmp_path):
    model, processor, compute_reference = TRANSFORMERS_MODELS[name]()
    perturb_weights(model).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = compute_reference(model, processor(image, return_tensors="pt"))
    assert_relatively_close(compute_features(name, tmp_path, image), expected)


def test_model_with_variable_input_size_is_rejected(tmp_path):
    transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TINY_CONFIG)).save_pretrained(tmp_path)
    transformers.Siglip2ImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="fixed size"):
        load_cpu_encoder(str(tmp_path))


NATIVE_TOWER = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}
TIMM_TOWER = {"timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear", "image_size": 160}
TEXT_TOWER = {"vocab_size": 9, "width": 8, "heads": 1, "layers": 1}


def save_open_clip_model(
    directory, vision_config=NATIVE_TOWER, preprocess_config=None, file_name="open_clip_pytorch_model.bin", **options
):
    model_config = {"embed_dim": 16, "vision_cfg": vision_config, "text_cfg": TEXT_TOWER, **options}
    directory.mkdir(parents=True, exist_ok=True)
    model = perturb_weights(open_clip.CLIP(**model_config))
    save_state = torch.save if file_name.endswith(".bin") else save_file
    save_state(model.state_dict(), directory / file_name)
    config = {"model_cfg": model_config, "preprocess_cfg": preprocess_config or {}}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("imageomics/bioclip", {}),
        (
            "imageomics/bioclip-2",
            {
                "file_name": "open_clip_model.safetensors",
                "preprocess_config": IMAGENET_NORMALIZATION,
                "quick_gelu": True,
            },
        ),
        ("microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224", {"vision_config": TIMM_TOWER}),
        ("imageomics/bioclip", {"preprocess_config": {"resize_mode": "squash", "interpolation": "bilinear"}}),
    ],
)
def test_open_clip_models_match_their_reference_code(name, options, image, tmp_path):
    save_open_clip_model(tmp_path, **options)
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}")
    expected = model.eval().encode_image(transform(image)[None]).detach()
    # BiomedCLIP's text tower refers to another repository, which must not be needed.
    config = json.loads((tmp_path / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"] = {"hf_model_name": "no-one/nothing"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    assert_relatively_close(compute_features(name, tmp_path, image), expected)
    assert_relatively_close(encode_items(load_cpu_encoder(str(tmp_path)), [image]), expected)


def test_field_encoders_can_be_finetuned_and_exported(images, tmp_path, monkeypatch):
    virchow_name = "paige-ai/Virchow2"
    virchow_directory = tmp_path / "virchow"
    virchow_directory.mkdir()
    save_timm_model(virchow_name, virchow_directory)
    clip_directory = save_open_clip_model(tmp_path / "clip")
    virchow_spec = load_catalogue()[virchow_name]
    tiny_spec = replace(virchow_spec, arguments=virchow_spec.arguments | TINY_TIMM_ARGUMENTS)
    monkeypatch.setattr(f"shiftzoo.encoders.catalogue.{load_catalogue.__name__}", lambda: {virchow_name: tiny_spec})
    cases = [
        (f"{virchow_name}={virchow_directory}", f"{virchow_name},56,1", virchow_directory),
        (clip_directory, "clip,32,1", clip_directory),
    ]
    for zoo, tune_plan, model_directory in cases:
        predictor = shiftzoo.fit(images, zoo=zoo, tune_plan=tune_plan)
        assert predictor.results.tuning.steps
        bundle = predictor.export(tmp_path / f"{model_directory.name}-bundle", may_redistribute=True)
        expected = predictor.predict_proba(images / "a")
        shutil.rmtree(model_directory)
        np.testing.assert_allclose(shiftzoo.load(bundle).predict_proba(images / "a"), expected, atol=1e-4)


def test_hub_ids_are_resolved_with_their_revisions():
    assert resolve_model("hf-hub:mahmoodlab/uni") == load_catalogue()["MahmoodLab/UNI"]
    spec = resolve_model("hf-hub:paige-ai/Virchow@refs/pr/3")
    assert (spec.source, spec.revision, spec.tokens) == ("paige-ai/Virchow", "refs/pr/3", "class and mean")
    spec = resolve_model("someone/model@v1.0")
    assert (spec.name, spec.source, spec.revision) == ("someone/model@v1.0", "someone/model", "v1.0")


def test_revision_is_found_in_the_hub_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--clip"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in {"main": "a" * 40, "v1": "b" * 40}.items():
        save_open_clip_model(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    specs = [resolve_model(name) for name in ("hf-hub:someone/clip", "someone/clip@v1", "someone/clip@v2")]
    assert [needs_download(spec) for spec in specs] == [False, False, True]
    assert [locate_weights(spec).revision for spec in specs[:2]] == ["a" * 40, "b" * 40]


def test_gated_model_is_dropped_with_access_instructions(images, models, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=OSError("503 Service Unavailable")))
    summary = normalize_whitespace(shiftzoo.fit(images, zoo=[models["conv"], "MahmoodLab/UNI"]).summary())
    assert "UNI did not download: 503" in summary
    gated_error = GatedRepoError("401", response=mock.Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=gated_error))
    summary = normalize_whitespace(shiftzoo.fit(images, zoo=[models["conv"], "MahmoodLab/UNI"]).summary())
    assert "page for MahmoodLab/UNI, then run `hf auth login`" in summary
    assert "cc-by-nc-nd-4.0 gated" in normalize_whitespace(run_cli("zoo").stdout)
