"""Data augmentation, and the selection of those of its transforms that preserve the label."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample, layer_norm, normalize

from shiftzoo.data import Dataset, RowIds, split_into_chunks
from shiftzoo.finetune.network import ImageTransform, TrainableEncoder
from shiftzoo.runtime.device import copy_to_device
from shiftzoo.stats.regression import Moments, Ridge, predict_ridge_out_of_fold
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.scaling import scale_feature_block
from shiftzoo.stats.uncertainty import compute_paired_difference, compute_row_weights, has_class_recall_collapse


class Transform(StrEnum):
    """The transforms that can each be left out. The values are keys of `results.tuning.families`."""

    INSTANCE_NORMALIZATION = "standardising"  # applied by the network, in prediction too
    COLOR_JITTER = "colour"
    BRIGHTNESS_CONTRAST = "lighting"
    BLUR = "blurring"
    HORIZONTAL_FLIP = "mirroring"
    VERTICAL_FLIP = "upending"
    ROTATION = "turning"
    RANDOM_SCALE = "zooming"
    RANDOM_INVERT = "inverting"


SELECTION_PASS_COUNT = len(Transform) + 2  # of the encoder over the sample, in `select_augmentation`

# Every image gets a mild affine transform. ROTATION and RANDOM_SCALE widen it.
_MILD_ROTATION_DEGREES = 10
_MILD_SCALE_RANGE = (0.9, 1.15)
_WIDE_SCALE_RANGE = (0.55, 2.0)
_MILD_SHIFT_FRACTION = 0.03
_WIDE_SHIFT_FRACTION = 0.08
_SHEAR_DEGREES = 5
_INVERT_PROBABILITY = 0.1
_BLUR_PROBABILITY = 0.4
_BLUR_RESOLUTION_RANGE = (0.35, 0.8)  # of a blurred image, relative to a sharp one
_MAX_LOG_CONTRAST = 0.4
_MAX_LOG_BRIGHTNESS = 0.25
_MAX_LOG_SATURATION = 0.7
_MAX_HUE_DEGREES = 36
# Luma and two chroma axes (NTSC, 1953). Saturation scales the chroma plane, and hue rotates it.
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])

_RANDOM_FOLD_COUNT = 5
_STANDARD_ERRORS = 2
_ACCURACY_TOLERANCE = 0.05  # a frozen network can lose this much to a transform that fine-tuning would soon learn
_MAX_ORIENTATION_ACCURACY = 0.65  # where chance is 0.5
_THUMBNAIL_SIZE = 12
_THUMBNAIL_BATCH_SIZE = 64
_PHOTOMETRIC_TRANSFORMS = (Transform.COLOR_JITTER, Transform.BRIGHTNESS_CONTRAST, Transform.BLUR)


class Augmentation(nn.Module):
    """An `ImageTransform` that applies a mild random affine transform, and `transforms`.

    Each image has its own parameters. They are drawn on the host, so every device gives the same result and none is
    waited for. Every draw is made whether or not it is used, so that leaving out one transform changes no other.
    """

    uses_source_images = True

    def __init__(self, transforms: Iterable[Transform] = ()) -> None:
        super().__init__()
        self.transforms = tuple(transforms)

    def forward(self, images: Tensor, image_size: int, seed: tuple[int, ...]) -> Tensor:
        """Map bytes of shape (image_count, 3, side, side) to float32 values up to 255 with the side `image_size`."""
        rng = np.random.default_rng(seed)
        pixels = self._apply_affine(images.float(), rng)
        pixels = self._resize_and_blur(pixels, image_size, rng)
        return self._apply_color_transforms(pixels, rng)

    def _draw_mask(self, transform: Transform, probability: float, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw which of `count` images get `transform`."""
        return (rng.random(count) < probability) & (transform in self.transforms)

    def _apply_affine(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """Flip, rotate, shear, scale and shift each image, and fill what that uncovers with its median edge color."""
        count = len(pixels)
        is_wide = Transform.RANDOM_SCALE in self.transforms
        max_degrees = 180 if Transform.ROTATION in self.transforms else _MILD_ROTATION_DEGREES
        flips = [
            self._draw_mask(flip, 0.5, count, rng) for flip in (Transform.HORIZONTAL_FLIP, Transform.VERTICAL_FLIP)
        ]
        signs = np.where(np.stack(flips, 1), -1, 1)
        rotations = _build_rotation_matrices(max_degrees * rng.uniform(-1, 1, count))
        shear_slopes = np.tan(np.radians(_SHEAR_DEGREES * rng.uniform(-1, 1, (count, 2, 1))))
        shears = np.eye(2) + shear_slopes * (1 - np.eye(2))
        min_log_scale, max_log_scale = np.log(_WIDE_SCALE_RANGE if is_wide else _MILD_SCALE_RANGE)
        scales = np.exp(rng.uniform(min_log_scale, max_log_scale, (count, 1, 1)))
        shifts = (_WIDE_SHIFT_FRACTION if is_wide else _MILD_SHIFT_FRACTION) * rng.uniform(-1, 1, (count, 2, 1))

        # The matrices map output to input coordinates, in which an image is 2 wide.
        linear = signs[..., None] * (shears @ rotations) / scales
        matrices = _copy_as_float32(np.concatenate([linear, 2 * linear @ shifts], 2), pixels.device)
        grid = affine_grid(matrices, list(pixels.shape), align_corners=False)
        edges = torch.cat([pixels[..., 0, :], pixels[..., -1, :], pixels[..., 0], pixels[..., -1]], 2)
        fill = edges.median(2).values[..., None, None]
        return grid_sample(pixels - fill, grid, align_corners=False) + fill

    def _resize_and_blur(self, pixels: Tensor, image_size: int, rng: np.random.Generator) -> Tensor:
        """Downscale with a triangle filter, which is wider for the images that are blurred."""
        count = len(pixels)
        source_size = pixels.shape[-1]
        is_blurred = self._draw_mask(Transform.BLUR, _BLUR_PROBABILITY, count, rng)
        # Reducing the resolution and restoring it applies the filter twice, which doubles its variance.
        blur_radii = math.sqrt(2) / rng.uniform(*_BLUR_RESOLUTION_RANGE, count)
        radii = _copy_as_float32(np.where(is_blurred, blur_radii, 1), pixels.device)
        output_centers = torch.arange(image_size, device=pixels.device) + 0.5
        source_centers = (torch.arange(source_size, device=pixels.device) + 0.5) * (image_size / source_size)
        distances = (output_centers[:, None] - source_centers).abs()
        filters = normalize((1 - distances / radii[:, None, None, None]).relu(), p=1, dim=-1)
        return filters @ pixels @ filters.mT

    def _apply_color_transforms(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """Change the saturation, hue, contrast and brightness of each image, and invert some."""
        count = len(pixels)
        color_draws = rng.uniform(-1, 1, (2, count)) * (Transform.COLOR_JITTER in self.transforms)
        lighting_draws = rng.uniform(-1, 1, (2, count, 1, 1)) * (Transform.BRIGHTNESS_CONTRAST in self.transforms)
        is_inverted = self._draw_mask(Transform.RANDOM_INVERT, _INVERT_PROBABILITY, count, rng)
        saturations = np.exp(_MAX_LOG_SATURATION * color_draws[0])
        contrasts = np.exp(_MAX_LOG_CONTRAST * lighting_draws[0])
        brightnesses = np.exp(_MAX_LOG_BRIGHTNESS * lighting_draws[1])

        yiq_matrices = np.tile(np.eye(3), (count, 1, 1))
        yiq_matrices[:, 1:, 1:] = saturations[:, None, None] * _build_rotation_matrices(
            _MAX_HUE_DEGREES * color_draws[1]
        )
        color_matrices = brightnesses * contrasts * (np.linalg.inv(_RGB_TO_YIQ) @ yiq_matrices @ _RGB_TO_YIQ)
        # Contrast is relative to the image's mean luma.
        luma_weights = brightnesses * (1 - contrasts) * _RGB_TO_YIQ[0]

        colors = pixels.flatten(2)
        offsets = _copy_as_float32(luma_weights, pixels.device) @ colors.mean(2, keepdim=True)
        colors = torch.baddbmm(offsets, _copy_as_float32(color_matrices, pixels.device), colors).clamp(0, 255)
        inversion_offsets = _copy_as_float32(255 * is_inverted[:, None, None], pixels.device)
        return (colors - inversion_offsets).abs().view_as(pixels)


def _build_rotation_matrices(degrees: np.ndarray) -> np.ndarray:
    """Build one matrix of shape (2, 2) for each angle."""
    cosines = np.cos(np.radians(degrees))
    sines = np.sin(np.radians(degrees))
    return np.stack([cosines, -sines, sines, cosines], 1).reshape(-1, 2, 2)


def _copy_as_float32(array: np.ndarray, device: torch.device) -> Tensor:
    """Convert `array` to a float32 tensor on `device`."""
    return copy_to_device(array.astype(np.float32), device)


@dataclass(frozen=True)
class _PixelPermutation:
    """An `ImageTransform` that leaves no interpolation artifacts, to which a classifier could react."""

    permute: Callable[[Tensor], Tensor]
    uses_source_images: bool = False

    def __call__(self, images: Tensor, image_size: int, seed: tuple[int, ...]) -> Tensor:
        return self.permute(images)


_LOSSLESS_VERSIONS = {
    Transform.HORIZONTAL_FLIP: _PixelPermutation(lambda images: images.flip(-1)),
    Transform.VERTICAL_FLIP: _PixelPermutation(lambda images: images.flip(-2)),
    Transform.ROTATION: _PixelPermutation(lambda images: images.rot90(dims=(-2, -1))),
}


@dataclass(frozen=True)
class _ProbeFeatures:
    """Two versions of a sample's features: a linear probe is fitted to `train` and scored on `test`."""

    train: Tensor
    test: Tensor


def select_augmentation(
    encoder: TrainableEncoder, sample: Dataset, candidates: Iterable[Transform] = Transform
) -> Augmentation:
    """Keep each of `candidates` unless it lowers the accuracy of a linear probe on the frozen features of `sample`."""

    def extract(transform: ImageTransform | None, normalizes: bool = False) -> Tensor:
        variant = encoder.with_instance_normalization(normalizes)
        return scale_feature_block(variant.extract_features(sample.row_ids, transform, sample.seed))

    plain = extract(None)
    mild = extract(Augmentation())
    plain_probe = _ProbeFeatures(plain, plain)
    thumbnails = _compute_thumbnails(encoder, sample.row_ids)

    def is_harmful(transform: Transform) -> bool:
        if transform is Transform.INSTANCE_NORMALIZATION:
            normalized = extract(None, normalizes=True)
            return _reduces_accuracy(sample, plain_probe, _ProbeFeatures(normalized, normalized))
        if transform in _PHOTOMETRIC_TRANSFORMS:
            # It is scored on transformed images too: a probe can separate plain images whose transforms overlap.
            transformed = extract(Augmentation((transform,)))
            return _reduces_accuracy(sample, _ProbeFeatures(mild, mild), _ProbeFeatures(transformed, transformed))
        if transform not in _LOSSLESS_VERSIONS:
            transformed = extract(Augmentation((transform,)))
            return _reduces_accuracy(sample, _ProbeFeatures(mild, plain), _ProbeFeatures(transformed, plain))
        # A flip or a rotation is harmless if a probe that was fitted to plain images still classifies the results.
        # Pretrained features are nearly invariant to horizontal flips, so a probe on the pixels is tested first.
        permutation = _LOSSLESS_VERSIONS[transform]
        pixels = thumbnails.flatten(1)
        permuted_pixels = permutation.permute(thumbnails).flatten(1)
        if _reduces_accuracy(sample, _ProbeFeatures(pixels, pixels), _ProbeFeatures(pixels, permuted_pixels)):
            return True
        permuted = extract(permutation)
        return _reduces_accuracy(sample, plain_probe, _ProbeFeatures(plain, permuted))

    return Augmentation(transform for transform in candidates if not is_harmful(transform))


def list_cautious_transforms(encoder: TrainableEncoder, row_ids: RowIds) -> list[Transform]:
    """List the transforms that seldom change a label, judging by the images `row_ids` alone.

    They include flips and rotations only if the images have no orientation, as cells under a microscope have none: a
    linear probe cannot tell them from their quarter turns.
    """
    turned_features = encoder.extract_features(row_ids, _LOSSLESS_VERSIONS[Transform.ROTATION])
    features = torch.cat([encoder.extract_features(row_ids), turned_features])
    is_turned = np.repeat([0, 1], len(row_ids))
    fold_ids = np.tile(np.arange(len(row_ids)) % _RANDOM_FOLD_COUNT, 2)
    predictions = predict_ridge_out_of_fold(features, is_turned, 2, fold_ids).argmax(1).numpy()
    has_orientation = (predictions == is_turned).mean() > _MAX_ORIENTATION_ACCURACY
    return [Transform.BRIGHTNESS_CONTRAST, Transform.BLUR, *([] if has_orientation else _LOSSLESS_VERSIONS)]


def _compute_thumbnails(encoder: TrainableEncoder, row_ids: RowIds) -> Tensor:
    """Compute standardized grayscale thumbnails, of shape (row_count, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)."""
    thumbnails = []
    for chunk in split_into_chunks(row_ids, _THUMBNAIL_BATCH_SIZE):
        gray = torch.from_numpy(encoder.image_cache.load_eval_images(chunk).mean(3, dtype=np.float32))
        thumbnails.append(adaptive_avg_pool2d(gray, _THUMBNAIL_SIZE))
    return layer_norm(torch.cat(thumbnails), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))


def _reduces_accuracy(sample: Dataset, before: _ProbeFeatures, after: _ProbeFeatures) -> bool:
    """Return whether the probe on `after` is significantly less accurate, or loses most of any class's recall."""
    correct_before = _cross_validate_ridge(sample, before, "accuracy")
    correct_after = _cross_validate_ridge(sample, after, "accuracy")
    weights = compute_row_weights(sample.groups, sample.labels)
    accuracy_drop, standard_error = compute_paired_difference(correct_before, correct_after, weights, sample.units)
    if accuracy_drop > _ACCURACY_TOLERANCE + _STANDARD_ERRORS * standard_error:
        return True
    if has_class_recall_collapse(correct_before, correct_after, sample.labels, sample.units):
        return True
    # Unweighted ridge may never predict a rare class, so a class-balanced probe is tested too.
    balanced_before = _cross_validate_ridge(sample, before, "balanced")
    balanced_after = _cross_validate_ridge(sample, after, "balanced")
    return has_class_recall_collapse(balanced_before, balanced_after, sample.labels, sample.units)


def _cross_validate_ridge(sample: Dataset, features: _ProbeFeatures, metric: str) -> np.ndarray:
    """Score each row as 0, 0.5 or 1: the mean of two schemes, with its group held out and in random folds."""
    correct = np.zeros(len(sample))
    labels = torch.tensor(sample.labels)
    weights = torch.as_tensor(compute_row_weights(np.zeros_like(sample.labels), sample.labels, metric))
    random_fold_ids = assign_stratified_group_folds(sample.labels, sample.units, _RANDOM_FOLD_COUNT, sample.seed)
    for fold_ids in (sample.groups, random_fold_ids):
        for fold_id in np.unique(fold_ids):
            is_test = torch.tensor(fold_ids == fold_id)
            if is_test.all():
                continue
            moments = Moments.from_features(
                features.train[~is_test], labels[~is_test], len(sample.classes), weights[~is_test]
            )
            weight, bias = Ridge(moments).solve()
            predictions = torch.addmm(bias, features.test[is_test], weight).argmax(1)
            correct[is_test.numpy()] += (predictions == labels[is_test]).numpy() / 2
    return correct
