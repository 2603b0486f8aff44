"""Sample a site's rows: those that `adapt` encodes, those that `pick` lists, and those to apply corruptions to."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from shiftzoo.data import Inputs, RowIds
from shiftzoo.data.screening import can_identify_rows
from shiftzoo.features.embedder import Embedder, find_readable_rows
from shiftzoo.images.decoding import decode_image
from shiftzoo.images.intensity import PixelRange
from shiftzoo.images.synthetic import CORRUPTIONS, generate_calibration_image
from shiftzoo.model.ood import CorruptionDetector
from shiftzoo.model.run import Run
from shiftzoo.model.training_index import encode_units
from shiftzoo.readers import read_inputs
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.progress import log
from shiftzoo.stats.sampling import find_first_indices
from shiftzoo.stats.whitening import SourceStatistics

_SITE_SAMPLE_SIZE = 2000  # more rows would hardly improve the site's statistics, and each costs a forward pass
_POWER_ITERATION_COUNT = 8
_CORRUPTED_IMAGE_COUNT = 24
_CORRUPTED_IMAGE_SIZE = 256  # of the shorter side, in pixels


@dataclass(frozen=True)
class SiteSample:
    """The readable rows of a random sample of a site's inputs.

    Attributes:
        row_ids: Their indices among the inputs, in ascending order.
        features_by_model: Their raw features.
        digests: Their content digests.
        unit_names: An empty string for a row that has no unit.
        site_row_count: The size of the population that they were drawn from.
    """

    row_ids: RowIds
    features_by_model: dict[str, Tensor]
    digests: list[str]
    unit_names: list[str]
    site_row_count: int

    @property
    def features(self) -> Tensor:
        """The raw features of all models, concatenated to shape (row_count, width)."""
        return torch.cat(list(self.features_by_model.values()), 1)

    @property
    def unit_ids(self) -> np.ndarray:
        """A code per row, shared by the rows of a unit."""
        return encode_units(self.unit_names)


def sample_site(embedder: Embedder, inputs: Inputs, min_row_count: int = 0) -> SiteSample:
    """Draw and encode a random sample of `inputs`. The seed is fixed, so that all commands share cached features."""
    sample_size = max(_SITE_SAMPLE_SIZE, min_row_count)
    row_ids = np.sort(np.random.default_rng(0).permutation(len(inputs))[:sample_size])
    batch = embedder.embed_rows(inputs, row_ids)
    is_readable = find_readable_rows(inputs, row_ids, batch.errors)
    if not is_readable.all():
        first_index = is_readable.argmin()
        first_name = inputs.names[row_ids[first_index]]
        log.warning(f"Skipped {(~is_readable).sum():,} inputs, such as {first_name}: {batch.errors[first_index]}.")
    features = batch.features
    return SiteSample(
        row_ids=row_ids[is_readable],
        features_by_model={name: block[torch.as_tensor(is_readable)] for name, block in features.items()},
        digests=np.array(batch.digests)[is_readable].tolist(),
        unit_names=inputs.get_unit_names(row_ids[is_readable]),
        site_row_count=len(inputs),
    )


def pick_rows(run: Run, embedder: Embedder, inputs: Inputs, count: int, seed: int) -> RowIds:
    """Select up to `count` rows of `inputs` to label, excluding duplicates and the rows whose label `run` stores."""
    if count < 1:
        raise ShiftzooError(f"`count={count}` must be at least 1.")
    if seed < 0:
        raise ShiftzooError(f"`seed={seed}` must not be negative.")
    sample = sample_site(embedder, inputs, min_row_count=count)
    raw = sample.features
    is_eligible = np.ones(len(raw), dtype=bool)
    if can_identify_rows(raw.numpy()):
        _, content_ids = raw.unique(dim=0, return_inverse=True)
        is_eligible = find_first_indices(content_ids.numpy()) == np.arange(len(raw))
    if run.site and run.site.labels:
        label_indices, _ = run.site.labels.match(raw, sample.digests)
        is_eligible &= label_indices < 0
    if not is_eligible.any():
        raise ShiftzooError("This run has the label of every one of these rows.")
    features = {name: block[torch.from_numpy(is_eligible)] for name, block in sample.features_by_model.items()}
    scaled = run.feature_space.transform(features)
    indices = draw_stratified_sample(scaled, run.classifier.compute_logits(features), count, seed)
    return sample.row_ids[is_eligible][indices]


def draw_stratified_sample(features: Tensor, logits: Tensor, count: int, seed: int) -> np.ndarray:
    """Draw the indices of up to `count` rows, one from each of as many strata of equal size, in random order.

    The strata come from recursive bisection along the first principal component of `features` and `logits`. The sample
    therefore covers the site, and every row has the same inclusion probability, so its accuracy is unbiased.
    """
    rng = np.random.default_rng(seed)
    centered_logits = logits - logits.mean(1, keepdim=True)
    points = torch.cat([_center_and_normalize(features), _center_and_normalize(centered_logits)], 1)

    def draw_indices(indices: np.ndarray, draw_count: int) -> list[int]:
        if draw_count == 1:
            return [rng.choice(indices)]
        component_scores = _compute_first_component_scores(points[indices], rng)
        sorted_indices = indices[component_scores.argsort(stable=True).numpy()]
        left_count = draw_count // 2
        split_index = round(len(sorted_indices) * left_count / draw_count)
        left_draws = draw_indices(sorted_indices[:split_index], left_count)
        right_draws = draw_indices(sorted_indices[split_index:], draw_count - left_count)
        return left_draws + right_draws

    row_count = len(features)
    return rng.permutation(draw_indices(np.arange(row_count), min(count, row_count)))


def _center_and_normalize(matrix: Tensor) -> Tensor:
    """Center the columns of `matrix`, and scale it to a Frobenius norm of 1."""
    centered = matrix - matrix.mean(0)
    return centered / centered.norm().clamp(min=1e-30)


def _compute_first_component_scores(points: Tensor, rng: np.random.Generator) -> Tensor:
    """Approximate each row's coordinate on the first principal component, up to a factor, by power iteration."""
    centered = points - points.mean(0)
    scores = torch.as_tensor(rng.normal(size=len(centered)), dtype=centered.dtype)
    for _ in range(_POWER_ITERATION_COUNT):
        scores = torch.nn.functional.normalize(centered @ (scores @ centered), dim=0, eps=1e-30)
    return scores


def fit_corruption_detector(
    run: Run, source: SourceStatistics, embedder: Embedder, inputs: Inputs, sample: SiteSample
) -> CorruptionDetector | None:
    """Fit a detector to the mean feature shift of each of `CORRUPTIONS`. Return None if `run` cannot encode images."""
    preprocessings = [record.key.preprocessing if record.key else None for record in run.models.values()]
    if preprocessings[0] is None or not all(preprocessings):
        return None
    images = _load_clean_images(inputs, sample, preprocessings[0].pixel_range)
    corrupted_images = [corrupt(image) for corrupt in CORRUPTIONS.values() for image in images]
    image_inputs = read_inputs(images + corrupted_images)
    try:
        batch = embedder.embed_rows(image_inputs, np.arange(len(image_inputs)))
    except ModelError as error:  # without an encoder, the adapted run only receives features too
        log.info(f"Blurred or faded images will not be detected, since the encoder cannot run here. {error}")
        return None
    scaled = run.feature_space.transform(batch.features)
    # Row 0 is the mean of the clean images, and each other row is that of one corruption.
    means = scaled.unflatten(0, (-1, len(images))).mean(1)
    site_features = run.feature_space.transform(sample.features_by_model)
    return CorruptionDetector.fit(source, site_features, feature_shifts=means[1:] - means[0])


def _load_clean_images(inputs: Inputs, sample: SiteSample, pixel_range: PixelRange | None) -> list[Image.Image]:
    """Decode some of the images of `sample`, or generate synthetic ones if `inputs` are features."""
    if inputs.modality != "image":
        return [generate_calibration_image(index) for index in range(_CORRUPTED_IMAGE_COUNT)]
    row_ids = np.random.default_rng(0).permutation(sample.row_ids)[:_CORRUPTED_IMAGE_COUNT]
    return [_limit_size(decode_image(inputs.items[row_id], _CORRUPTED_IMAGE_SIZE, pixel_range)) for row_id in row_ids]


def _limit_size(image: Image.Image) -> Image.Image:
    """Downscale `image`, if its shorter side exceeds `_CORRUPTED_IMAGE_SIZE`."""
    if min(image.size) <= _CORRUPTED_IMAGE_SIZE:
        return image
    return ImageOps.cover(image, (_CORRUPTED_IMAGE_SIZE, _CORRUPTED_IMAGE_SIZE))
