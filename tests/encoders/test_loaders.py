import argparse
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import assert_relatively_close, encode_items, get_cli_error, load_cpu_encoder, run_cli
from PIL import Image
from safetensors.torch import load_file, save_file

import shiftzoo
from shiftzoo.encoders.catalogue import load_catalogue, resolve_model
from shiftzoo.encoders.encoder import load_encoder
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.runtime.device import CPU
from shiftzoo.runtime.errors import ModelError

CHECKPOINT_NAMES = [name for name, spec in load_catalogue().items() if spec.loader == "checkpoint"]
TINY_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION_CONFIG = TINY_CONFIG | {"image_size": 32, "patch_size": 8}
SQUARE_RESIZE = {"size": {"height": 32, "width": 32}}
CENTER_CROP = {"size": {"shortest_edge": 37}, "crop_size": 32}


@pytest.fixture
def photos(rng):
    return [Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize(size) for size in ((301, 250), (90, 133))]


def rewrite_weights(directory, rename_key, **extra_tensors):
    """Rename the keys of a saved model, and delete those for which `rename_key` returns None."""
    path = directory / "model.safetensors"
    state = {rename_key(key): value for key, value in load_file(path).items()}
    state.pop(None, None)
    save_file(state | extra_tensors, path, {"format": "pt"})


@torch.no_grad()
def test_timm_features_match_the_library(models, photos):
    network = timm.create_model(f"local-dir:{models['conv']}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    encoder = load_cpu_encoder(models["conv"])
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in encoder.network.modules())
    assert_relatively_close(encode_items(encoder, photos), network(torch.stack([transform(photo) for photo in photos])))


TRANSFORMERS_MODELS = {
    "vit": lambda: (
        transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG)),
        transformers.ViTImageProcessor(**SQUARE_RESIZE),
    ),
    "dinov2": lambda: (
        transformers.Dinov2Model(transformers.Dinov2Config(**VISION_CONFIG)),
        transformers.BitImageProcessor(**CENTER_CROP),
    ),
    "resnet": lambda: (
        transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "clip": lambda: (
        transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY_CONFIG, vision_config=VISION_CONFIG)),
        transformers.CLIPImageProcessor(**CENTER_CROP),
    ),
    "siglip": lambda: (
        transformers.SiglipModel(transformers.SiglipConfig(text_config=TINY_CONFIG, vision_config=VISION_CONFIG)),
        transformers.SiglipImageProcessor(**SQUARE_RESIZE),
    ),
}


@torch.no_grad()
@pytest.mark.parametrize("architecture", TRANSFORMERS_MODELS)
def test_transformers_features_match_the_library(architecture, photos, tmp_path):
    model, processor = TRANSFORMERS_MODELS[architecture]()
    model.eval().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    inputs = processor(photos, return_tensors="pt")
    if architecture == "vit":
        expected = model.vit(**inputs).last_hidden_state[:, 0]
    else:
        encode_images = getattr(model, "get_image_features", model)
        expected = encode_images(**inputs).pooler_output.flatten(1)
    assert_relatively_close(encode_items(load_cpu_encoder(str(tmp_path)), photos), expected, 0.02)


def test_unsupported_preprocessing_is_rejected(models, tmp_path):
    directory = shutil.copytree(models["vit"], tmp_path / "model")
    transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(directory)
    with pytest.raises(ModelError, match="preprocessing"):
        load_cpu_encoder(str(directory))


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["googlenet", "mobilenet_v2", "efficientnet_b2"])
def test_torchvision_features_match_the_library(architecture, photos, tmp_path):
    options = {"transform_input": True, "init_weights": False} if architecture == "googlenet" else {}
    network = torchvision.models.get_model(architecture, **options)
    transform = torchvision.models.get_model_weights(architecture).IMAGENET1K_V1.transforms()
    batch = torch.stack([transform(photo) for photo in photos])
    for module in network.modules():
        module.momentum = 1.0
    network(batch)  # random weights need fitted batch norms, or every image gives the same features
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    network.fc = torch.nn.Identity()
    network.classifier = torch.nn.Identity()
    encoder = load_cpu_encoder(f"{architecture}.tv_v1={tmp_path / 'weights.pth'}")
    # Deep random networks amplify the rounding errors of resizing, so the two stages are compared separately.
    assert_relatively_close(encoder.collate([encoder.prepare(photo) for photo in photos], CPU), batch)
    assert_relatively_close(encoder.network(batch), network.eval()(batch))


@torch.no_grad()
@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_published_checkpoint_layouts_load_strictly(name, photos, tmp_path):
    network = torchvision.models.resnet18().eval()
    prefix = load_catalogue()[name].key_prefix
    state = {prefix + key: value for key, value in network.state_dict().items()}
    state[f"{prefix}projection_head.0.weight"] = torch.zeros(1)
    state["module.head.0.weight" if prefix else "head.w"] = torch.zeros(1)
    state_key = "model" if "robust" in name else "state_dict"
    checkpoint_path = tmp_path / "checkpoint.pth"
    torch.save({state_key: state, "epoch": 3, "opt": argparse.Namespace(lr=1)}, checkpoint_path)
    spec = replace(resolve_model(f"{name}={checkpoint_path}"), network="resnet18")
    network.fc = torch.nn.Identity()
    transform = torchvision.models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    assert_relatively_close(encode_items(load_cpu_encoder(spec), photos[:1]), network(transform(photos[0])[None]))

    del state[f"{prefix}layer1.0.conv1.weight"]
    torch.save(state, checkpoint_path)
    with pytest.raises(ModelError, match=r"lacks .*layer1"):
        load_cpu_encoder(spec)


def test_checkpoint_that_contains_code_is_rejected(tmp_path, models):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    checkpoint_path = tmp_path / "checkpoint.pth"
    torch.save({"state_dict": Payload()}, checkpoint_path)
    with pytest.raises(ModelError, match="could run code"):
        load_cpu_encoder(f"resnet50.swav={checkpoint_path}")
    for name, directory in models.items():
        shutil.copytree(directory, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        shutil.copy(checkpoint_path, tmp_path / name / "pytorch_model.bin")
        with pytest.raises(ModelError, match="did not load"):
            load_cpu_encoder(str(tmp_path / name))
    assert not marker_path.exists()


def test_sentence_encoders_support_the_whole_workflow(tmp_path, rng):
    from sentence_transformers import SentenceTransformer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefgh"]
    transformers.BertModel(transformers.BertConfig(vocab_size=15, **TINY_CONFIG)).save_pretrained(tmp_path / "bert")
    token_ids = {token: index for index, token in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=token_ids).save_pretrained(tmp_path / "bert")
    SentenceTransformer(str(tmp_path / "bert")).save(str(tmp_path / "text"))
    labels = rng.choice(["good", "bad"], 90)
    texts = [f"{label} {label} {' '.join(rng.choice(vocabulary[7:], 5))}" for label in labels]
    expected = SentenceTransformer(str(tmp_path / "text")).encode(texts, convert_to_tensor=True)
    assert_relatively_close(encode_items(load_cpu_encoder(str(tmp_path / "text"), text=True), texts), expected)

    prompted = SentenceTransformer(str(tmp_path / "bert"), prompts={"query": "a b c "}, default_prompt_name="query")
    prompted.save(str(tmp_path / "prompted"))
    expected = prompted.encode(texts, convert_to_tensor=True)
    assert_relatively_close(encode_items(load_cpu_encoder(str(tmp_path / "prompted"), text=True), texts), expected)
    rewrite_weights(tmp_path / "prompted", lambda key: None if "layer.0.output" in key else key)
    with pytest.raises(ModelError, match=r"lacks 4 weights, such as encoder\.layer\.0\.output"):
        load_cpu_encoder(str(tmp_path / "prompted"), text=True)

    table = pd.DataFrame({"text": texts, "label": labels, "domain": np.arange(90) % 3})
    table.to_csv(tmp_path / "texts.csv", index=False)
    run_cli("fit", tmp_path / "texts.csv", "--zoo", tmp_path / "text", "--out", tmp_path / "run")
    run_cli("export", tmp_path / "run", "--out", tmp_path / "bundle")
    site_texts = [
        f"{word} {word} {word} {word} {' '.join(rng.choice(vocabulary[8:], 2))}" for word in ["a", "bad"] * 12
    ]
    adapted = shiftzoo.load(tmp_path / "bundle").adapt(site_texts, ["slang", "bad"] * 12, classes=["slang", "bad"])
    assert adapted.predict(["a a a a h g", "bad bad bad bad h g"]).label.tolist() == ["slang", "bad"]

    stages = json.loads((tmp_path / "text/modules.json").read_text())
    (tmp_path / "text/modules.json").write_text(json.dumps([{**stages[0], "type": "os.system"}]))
    assert run_cli("predict", tmp_path / "bundle", "good good a b", "bad bad c").parse_csv().label.tolist() == [
        "good",
        "bad",
    ]
    with pytest.raises(ModelError, match="asks for code"):
        load_cpu_encoder(str(tmp_path / "text"), text=True)


def test_user_module_is_used_without_being_modified(images, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.AdaptiveAvgPool2d(1))
    torch_model = shiftzoo.TorchModel(module, "custom", size=16)
    predictor = shiftzoo.fit(images, zoo=[torch_model], out=tmp_path / "run")
    assert module.training
    assert isinstance(module[1], torch.nn.BatchNorm2d)
    assert "modules=" in get_cli_error("predict", tmp_path / "run", images)
    loaded_predictor = shiftzoo.load(tmp_path / "run", modules=[torch_model])
    np.testing.assert_allclose(loaded_predictor.predict_proba(images), predictor.predict_proba(images))
    assert shiftzoo.fit(images, zoo=module).results.expected > 0.9


def test_config_file_cannot_request_code(models, photos, tmp_path):
    directory = shutil.copytree(models["vit"], tmp_path / "vit")
    marker_path = tmp_path / "executed"
    (directory / "payload.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config = json.loads((directory / "config.json").read_text())
    config |= dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "no_such_kernel")
    (directory / "config.json").write_text(json.dumps(config))
    assert_relatively_close(
        encode_items(load_cpu_encoder(str(directory)), photos), encode_items(load_cpu_encoder(models["vit"]), photos)
    )
    (directory / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "payload.Model"}}))
    with pytest.raises(ModelError, match=r"auto_map in config\.json has AutoModel"):
        load_cpu_encoder(str(directory))
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("name", "rename_key", "extra_keys", "message"),
    [
        ("conv", lambda key: None if key.startswith("layer4") else key, [], r"lacks .* layer4\."),
        ("conv", lambda key: f"backbone.{key}", [], r"lacks .* no parameters for .* backbone\."),
        ("vit", lambda key: None if "layernorm_after" in key else key, [], r"lacks .*layernorm_after"),
        ("vit", str, ["vit.embeddings.register_tokens"], r"no parameters for .*register_tokens"),
        ("vit", str, ["adapter.weight"], r"no parameters for .*adapter\.weight"),
    ],
    ids=["missing block", "prefixed keys", "missing layer", "unexpected token", "unexpected layer"],
)
def test_mismatched_checkpoint_is_rejected_with_its_keys(name, rename_key, extra_keys, message, models, tmp_path):
    directory = shutil.copytree(models[name], tmp_path / name)
    rewrite_weights(directory, rename_key, **{key: torch.zeros(2) for key in extra_keys})
    with pytest.raises(ModelError, match=message):
        load_cpu_encoder(str(directory))


MODELS_WITHOUT_CLASS_TOKEN = {
    "ijepa": lambda: transformers.IJepaModel(transformers.IJepaConfig(**VISION_CONFIG)),
    "aimv2": lambda: transformers.Aimv2VisionModel(transformers.Aimv2VisionConfig(**VISION_CONFIG, use_head=False)),
    "headless siglip": lambda: transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(**VISION_CONFIG, vision_use_head=False)
    ),
}


@torch.no_grad()
@pytest.mark.parametrize("architecture", MODELS_WITHOUT_CLASS_TOKEN)
def test_tokens_are_averaged_without_a_class_token_or_a_pooler(architecture, photos, tmp_path):
    model = MODELS_WITHOUT_CLASS_TOKEN[architecture]().eval()
    processor = transformers.ViTImageProcessor(**SQUARE_RESIZE)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    tokens = model(**processor(photos, return_tensors="pt")).last_hidden_state
    encoder = load_cpu_encoder(str(tmp_path))
    assert_relatively_close(encode_items(encoder, photos), tokens.mean(1), 0.02)
    assert encoder.measure_metadata().pooling == "mean of the tokens"
    version_1_weights = locate_weights(resolve_model(str(tmp_path)), preprocessing_version=1)
    assert_relatively_close(encode_items(load_encoder(version_1_weights, CPU, "float32"), photos), tokens[:, 0], 0.02)
