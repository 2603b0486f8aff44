import numpy as np
import pytest
import torch
from helpers import load_trainable_encoder, make_textured_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from shiftzoo.finetune.augmentation import Augmentation, Transform, list_cautious_transforms, select_augmentation

GEOMETRIC = {Transform.HORIZONTAL_FLIP, Transform.ROTATION}


def to_batch(images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2)


def draw_letter(is_mirrored, rng):
    """Draw a b or a d."""
    image = Image.new("RGB", (32, 32), "white")
    stem = (21 if is_mirrored else 7) + rng.integers(-1, 2)
    ImageDraw.Draw(image).rectangle((stem, 3, stem + 3, 28), tuple(rng.integers(0, 90, 3)))
    ImageDraw.Draw(image).ellipse((8, 16, 23, 28), outline="black", width=3)
    return image


def draw_color_patch(is_red, rng):
    color = np.array([150, 110, 60] if is_red else [130, 125, 60])
    return Image.fromarray((color + rng.normal(0, 20, (32, 32, 1))).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("draw_image", "harmful", "harmless"),
    [
        (draw_letter, GEOMETRIC, {Transform.COLOR_JITTER}),
        (draw_color_patch, {Transform.INSTANCE_NORMALIZATION, Transform.COLOR_JITTER}, GEOMETRIC),
    ],
    ids=["shape", "color"],
)
def test_transform_that_changes_the_label_is_left_out(draw_image, harmful, harmless, models, rng):
    labels = np.arange(240) % 2
    encoder, data = load_trainable_encoder(models["conv"], [draw_image(label, rng) for label in labels], labels)
    assert harmless <= set(select_augmentation(encoder, data).transforms) <= set(Transform) - harmful


@pytest.mark.parametrize(
    ("mark_rare_class", "harmful"),
    [
        (lambda pixels: pixels + np.array([14, -6, -8]), {Transform.INSTANCE_NORMALIZATION}),
        (lambda pixels: pixels * 0.8, {Transform.INSTANCE_NORMALIZATION, Transform.BRIGHTNESS_CONTRAST}),
    ],
    ids=["color cast", "underexposed"],
)
def test_transform_that_loses_one_rare_class_is_left_out(mark_rare_class, harmful, models, rng):
    labels = np.where(np.arange(240) % 20 == 0, 2, np.arange(240) // 2 % 2)
    images = []
    for label in labels:
        pixels = np.asarray(make_textured_image(rng, (32, 32))) * 0.05 + (110, 170, 110)[label]
        if label == 1:
            pixels[::4] -= 100
        if label == 2:
            pixels = mark_rare_class(pixels)
        images.append(Image.fromarray(pixels.astype(np.uint8)))
    encoder, data = load_trainable_encoder(models["conv"], images, labels)
    assert not harmful & set(select_augmentation(encoder, data).transforms)


@pytest.mark.parametrize(("draw_image", "has_orientation"), [(draw_letter, True), (draw_color_patch, False)])
def test_without_labels_only_images_with_no_orientation_are_flipped_and_rotated(
    draw_image, has_orientation, models, rng
):
    labels = np.arange(120) % 2
    encoder, data = load_trainable_encoder(models["conv"], [draw_image(label, rng) for label in labels], labels)
    transforms = set(list_cautious_transforms(encoder, data.row_ids))
    assert transforms & GEOMETRIC == (set() if has_orientation else GEOMETRIC)
    assert Transform.COLOR_JITTER not in transforms


@given(st.sets(st.sampled_from(Transform)), st.integers(0, 99), st.sampled_from(["black", "white", "teal"]))
def test_uniform_image_stays_uniform_and_a_seed_repeats(transforms, seed, color):
    images = to_batch([Image.new("RGB", (48, 48), color)] * 4)
    first, second = (Augmentation(transforms)(images, 32, (seed,)) for _ in range(2))
    assert first.shape == (4, 3, 32, 32)
    assert torch.equal(first, second)
    assert (first.amax((2, 3)) - first.amin((2, 3))).max() < 0.01
    assert 0 <= first.min() <= first.max() <= 255


def test_without_any_random_change_it_equals_pillows_resize(monkeypatch, rng):
    for name in ("_MILD_ROTATION_DEGREES", "_MILD_SHIFT_FRACTION", "_SHEAR_DEGREES"):
        monkeypatch.setattr(f"shiftzoo.finetune.augmentation.{name}", 0)
    monkeypatch.setattr("shiftzoo.finetune.augmentation._MILD_SCALE_RANGE", (1, 1))
    image = make_textured_image(rng, (48, 48))
    expected = to_batch([image.resize((32, 32), Image.Resampling.BILINEAR)]).float()
    torch.testing.assert_close(Augmentation()(to_batch([image]), 32, (0,)), expected, atol=1.01, rtol=0)


@pytest.mark.parametrize(
    ("transform", "changed_fraction"),
    [
        (Transform.HORIZONTAL_FLIP, 0.5),
        (Transform.VERTICAL_FLIP, 0.5),
        (Transform.RANDOM_INVERT, 0.1),
        (Transform.BLUR, 0.4),
        (Transform.ROTATION, 1),
        (Transform.RANDOM_SCALE, 1),
        (Transform.COLOR_JITTER, 1),
        (Transform.BRIGHTNESS_CONTRAST, 1),
    ],
)
def test_each_image_of_a_batch_has_its_own_draw(transform, changed_fraction, rng):
    images = to_batch([make_textured_image(rng, (24, 24))] * 400)
    mild = Augmentation()(images, 16, (0,))
    is_changed = (Augmentation([transform])(images, 16, (0,)) - mild).abs().amax((1, 2, 3)) > 0.01
    assert is_changed.float().mean() == pytest.approx(changed_fraction, abs=0.07)


def test_color_jitter_keeps_the_luma_and_lighting_is_affine_in_the_pixels(rng):
    images = torch.tensor(rng.integers(110, 140, (8, 3, 24, 24), dtype=np.uint8))
    mild = Augmentation()(images, 16, (0,))
    jittered = Augmentation([Transform.COLOR_JITTER])(images, 16, (0,))
    luma_weights = torch.tensor([0.299, 0.587, 0.114])
    torch.testing.assert_close(jittered.movedim(1, 3) @ luma_weights, mild.movedim(1, 3) @ luma_weights)
    for before, after in zip(mild, Augmentation([Transform.BRIGHTNESS_CONTRAST])(images, 16, (0,)), strict=True):
        assert np.corrcoef(before.flatten(), after.flatten())[0, 1] > 0.9999
