"""Near-duplicate detection from a grayscale and a color thumbnail of each image.

A near duplicate may be mirrored, rotated by multiples of 90°, resized, slightly cropped, brightened or re-encoded.
An approximate nearest-neighbor search on low-frequency DCT coefficients proposes candidate pairs. Each pair is then
aligned and must pass two tests:

1. The band-pass detail of the two images correlates. Another object of the same kind fails this test.
2. One tone curve maps the colors of one image to those of the other. A second photograph of the same object fails.

A crop window is a vector (x_scale, x_offset, y_scale, y_offset), in coordinates where the image spans -1 to 1.
Batches of images have shape (image_count, channel_count, height, width), with intensities from 0 to 255.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from shiftzoo.data.inputs import split_into_chunks
from shiftzoo.runtime.parallel import map_in_order

# The side lengths of the two thumbnails, in pixels.
_GRAY_SIZE = 32
_COLOR_SIZE = 16
SIGNATURE_BYTES = _GRAY_SIZE**2 + 3 * _COLOR_SIZE**2

# The candidate search.
_CENTERED_WINDOWS = [(scale, 0.0, scale, 0.0) for scale in (1, 0.94, 0.88)]
_OFFSET_WINDOWS = [(0.92, x_offset, 0.92, y_offset) for x_offset in (-0.05, 0.05) for y_offset in (-0.05, 0.05)]
# Each view is a window, and whether the image is transposed first. A transposition and a flip make a 90° rotation.
_VIEWS = [*((window, False) for window in _CENTERED_WINDOWS + _OFFSET_WINDOWS), (_CENTERED_WINDOWS[0], True)]
# Factors on a window for no flip, a horizontal flip, a vertical flip and both.
_FLIPS = torch.tensor([(1.0, 1, 1, 1), (-1, 1, 1, 1), (1, 1, -1, 1), (-1, 1, -1, 1)])
_FREQUENCY_COUNT = 12  # DCT coefficients per axis
_NEIGHBOR_COUNT = 3
_MIN_CANDIDATE_SIMILARITY = 0.75  # cosine similarity of the DCT coefficients
_BATCH_SIZE = 512

# The verification of a candidate pair.
_ALIGNMENT_SCHEDULE = ((1.5, 2), (0.7, 3))  # (blur sigma, Gauss-Newton step count), from coarse to fine
_MIN_DETAIL_CORRELATION = 0.9
_MIN_TEXTURE_CORRELATION = 0.6
_IDENTICAL_DETAIL_CORRELATION = 0.98
# The limit on (1 − detail correlation) × (color error)². benchmarks/copies.py measures the resulting error rates.
_MAX_MISMATCH = 1.25e-5
_TONE_CURVE_KNOT_COUNT = 12
_HIGHLIGHT_INTENSITY = 235
_CLIPPED_INTENSITY = 245
_BACKGROUND_TOLERANCE = 2  # gray levels
_MIN_FOREGROUND_FRACTION = 0.1


class _CandidatePairs(NamedTuple):
    """Pairs of images in which a window on the first resembles the second.

    Attributes:
        indices: The indices of the two images, of shape (pair_count, 2).
        windows: The window on the first image, of shape (pair_count, 4).
        is_transposed: Whether the first image is transposed before it is cropped.
        similarities: The cosine similarity of the DCT coefficients.
    """

    indices: Tensor
    windows: Tensor
    is_transposed: Tensor
    similarities: Tensor


def compute_thumbnail_signature(image: Image.Image) -> bytes:
    """Concatenate a grayscale and a color thumbnail of an RGB image. The result is viewable, unlike a hash."""
    gray = image.resize((_GRAY_SIZE, _GRAY_SIZE), Image.Resampling.LANCZOS).convert("L")
    color = image.resize((_COLOR_SIZE, _COLOR_SIZE), Image.Resampling.LANCZOS)
    return gray.tobytes() + color.tobytes()


def find_near_duplicates(signatures: np.ndarray, reference_count: int = 0) -> np.ndarray:
    """Find the pairs of near duplicates, as indices of shape (pair_count, 2).

    Args:
        signatures: Thumbnail signatures, as bytes of shape (image_count, SIGNATURE_BYTES).
        reference_count: The number of leading images that are not compared with each other.
    """
    candidates = _find_candidates(signatures)
    pairs = candidates.indices.numpy()
    has_new_image = pairs.max(1) >= reference_count
    batches = split_into_chunks(np.flatnonzero(has_new_image), _BATCH_SIZE)

    def verify_batch(batch: np.ndarray) -> np.ndarray:
        first, second = signatures[pairs[batch].T]
        is_duplicate = _verify_pairs(first, second, candidates.windows[batch], candidates.is_transposed[batch])
        return pairs[batch][is_duplicate]

    verified_pairs = map_in_order(verify_batch, batches, thread_count=torch.get_num_threads())
    empty_pairs = pairs[:0]
    return np.concatenate([empty_pairs, *verified_pairs])


def _find_candidates(signatures: np.ndarray) -> _CandidatePairs:
    """Search for the nearest neighbors of every view of every image, and keep the best view of each similar pair."""
    from usearch.index import Index

    def extract_batch_detail(start: int) -> Tensor:
        gray, _ = _unpack_signatures(signatures[start : start + _BATCH_SIZE])
        return _extract_detail(gray, fine_sigma=1, coarse_sigma=3, contrast_floor=1)

    batch_starts = range(0, len(signatures), _BATCH_SIZE)
    spectra = torch.cat([_compute_spectra(extract_batch_detail(start)) for start in batch_starts])
    # A flip changes only the signs of a spectrum, so the index holds magnitudes. `threads=1` makes it deterministic.
    search_index = Index(ndim=_FREQUENCY_COUNT**2, metric="ip", dtype="f16", expansion_add=32, expansion_search=16)
    search_index.add(np.arange(len(spectra)), spectra.abs().numpy(), threads=1)
    flip_signs = _compute_flip_signs()

    def search_view(detail: Tensor, start: int, window: Tensor, is_transposed: bool) -> _CandidatePairs:
        image_count = len(detail)
        view = _crop_windows(detail.mT if is_transposed else detail, window.expand(image_count, 4))
        view_spectra = _compute_spectra(view)
        matches = search_index.search(view_spectra.abs().numpy(), _NEIGHBOR_COUNT, threads=torch.get_num_threads())
        neighbors = torch.tensor(matches.keys.astype(np.int64)).reshape(image_count, -1).clamp(0, len(spectra) - 1)
        queries = torch.arange(start, start + image_count)[:, None].expand_as(neighbors)
        similarities_by_flip = (view_spectra[:, None] * spectra[neighbors]) @ flip_signs.T
        similarities, best_flips = similarities_by_flip.max(2)
        is_candidate = (similarities > _MIN_CANDIDATE_SIMILARITY) & (queries != neighbors)
        pairs = torch.stack([queries, neighbors], 2)[is_candidate]
        return _CandidatePairs(
            indices=pairs,
            windows=window * _FLIPS[best_flips[is_candidate]],
            is_transposed=torch.full((len(pairs),), is_transposed),
            similarities=similarities[is_candidate],
        )

    view_candidates = []
    for start in batch_starts:
        detail = extract_batch_detail(start)
        for window, is_transposed in _VIEWS:
            view_candidates.append(search_view(detail, start, torch.tensor(window), is_transposed))
    return _merge_candidates(view_candidates)


def _merge_candidates(view_candidates: list[_CandidatePairs]) -> _CandidatePairs:
    """Concatenate the candidates of all views, and keep only the most similar view of each ordered pair."""
    pairs, windows, is_transposed, similarities = map(torch.cat, zip(*view_candidates, strict=True))
    order = similarities.argsort(descending=True, stable=True)
    _, first_occurrences = np.unique(pairs[order].numpy(), axis=0, return_index=True)
    best = order[torch.from_numpy(first_occurrences)]
    return _CandidatePairs(pairs[best], windows[best], is_transposed[best], similarities[best])


def _compute_flip_signs() -> Tensor:
    """Compute the sign that each of `_FLIPS` gives each DCT coefficient, of shape (4, _FREQUENCY_COUNT²)."""
    frequencies = torch.arange(_FREQUENCY_COUNT)
    vertical_signs = _FLIPS[:, 2, None, None] ** frequencies[:, None]
    horizontal_signs = _FLIPS[:, 0, None, None] ** frequencies
    return (vertical_signs * horizontal_signs).flatten(1)


def _compute_spectra(detail: Tensor) -> Tensor:
    """Compute each image's low-frequency DCT coefficients, as unit vectors of length `_FREQUENCY_COUNT`²."""
    # The taper reduces the weight of the edges, which a crop changes most.
    taper = torch.hann_window(_GRAY_SIZE + 2, periodic=False)[1:-1].sqrt()
    tapered_detail = detail * taper * taper[:, None]
    coefficients = dctn(tapered_detail.numpy(), axes=(2, 3))[..., :_FREQUENCY_COUNT, :_FREQUENCY_COUNT]
    return normalize(torch.tensor(coefficients).flatten(1))


def _verify_pairs(
    first_signatures: np.ndarray, second_signatures: np.ndarray, windows: Tensor, is_transposed: Tensor
) -> np.ndarray:
    """Align each first image to its second image, and return a mask of the pairs that are near duplicates."""
    first_gray, first_color = _unpack_signatures(first_signatures)
    second_gray, second_color = _unpack_signatures(second_signatures)
    transpose_mask = is_transposed[:, None, None, None]
    first_gray = torch.where(transpose_mask, first_gray.mT, first_gray)
    first_color = torch.where(transpose_mask, first_color.mT, first_color)
    windows = _align_windows(first_gray, second_gray, windows)
    first_gray = _crop_windows(first_gray, windows)
    first_color = _crop_windows(first_color, windows)

    detail_correlation = _correlate_detail(first_gray, second_gray, contrast_floor=8)
    # A low `contrast_floor` amplifies the faint texture of uniform areas, where images from one template differ.
    texture_correlation = _correlate_detail(first_gray, second_gray, contrast_floor=0.5)

    color_error = torch.minimum(
        _compute_color_error(source=first_color, target=second_color),
        _compute_color_error(source=second_color, target=first_color),
    )
    # If one image has far more highlights, brightening has clipped detail that no tone curve can restore.
    highlight_difference = (first_color > _HIGHLIGHT_INTENSITY).float() - (second_color > _HIGHLIGHT_INTENSITY).float()
    color_error /= 1 + 8 * highlight_difference.mean((1, 2, 3)).abs()
    # A uniform background matches in any two images, so the error is normalized by the foreground area.
    has_identical_detail = detail_correlation > _IDENTICAL_DETAIL_CORRELATION
    color_error /= torch.where(has_identical_detail, 1, _measure_foreground_fraction(second_gray).sqrt())

    mismatch = (1 - detail_correlation) * color_error**2
    is_correlated = (detail_correlation > _MIN_DETAIL_CORRELATION) & (texture_correlation > _MIN_TEXTURE_CORRELATION)
    return (is_correlated & (mismatch < _MAX_MISMATCH)).numpy()


def _align_windows(first: Tensor, second: Tensor, windows: Tensor) -> Tensor:
    """Refine `windows` by Gauss-Newton steps, so that the cropped `first` images match the `second` images."""
    coordinates = _compute_pixel_centers(_GRAY_SIZE)
    windows = windows.clone()
    scales = windows[:, ::2]  # views, through which the steps update `windows`
    offsets = windows[:, 1::2]
    for sigma, step_count in _ALIGNMENT_SCHEDULE:
        source, target = (
            _extract_detail(images, fine_sigma=sigma, coarse_sigma=2.5 * sigma, contrast_floor=3, keep_lines=True)
            for images in (first, second)
        )
        for _ in range(step_count):
            warped = _crop_windows(source, windows, interpolation="bilinear")
            dy, dx = torch.gradient((warped + target) / 2, spacing=2 / _GRAY_SIZE, dim=(2, 3))
            derivatives = torch.cat([dx * coordinates, dx, dy * coordinates[:, None], dy], 1)
            jacobian = _trim_border(derivatives).flatten(2).mT
            residuals = _trim_border(target - warped).flatten(1)
            step = _solve_least_squares(jacobian, residuals)
            offsets += scales * step[:, 1::2]
            scales *= 1 + step[:, ::2]
    return windows


def _correlate_detail(first: Tensor, second: Tensor, contrast_floor: float) -> Tensor:
    """Compute the Pearson correlation between the band-pass detail of each pair of aligned images."""

    def extract_centered_detail(images: Tensor) -> Tensor:
        detail = _extract_detail(images, fine_sigma=0.8, coarse_sigma=2, contrast_floor=contrast_floor, margin=2)
        detail = detail.flatten(1)
        return detail - detail.mean(1, keepdim=True)

    return torch.cosine_similarity(extract_centered_detail(first), extract_centered_detail(second))


def _compute_color_error(source: Tensor, target: Tensor) -> Tensor:
    """Fit a tone curve from each `source` image to its `target`, and return the residual relative to its contrast.

    The curve is piecewise linear, and the same for all channels. Clipped pixels have a reduced weight.
    """
    is_saturated = (source > _CLIPPED_INTENSITY) | (target > _CLIPPED_INTENSITY)
    is_clipped = _trim_border(_blur_images(is_saturated.float(), sigma=0.7)) > 0.05
    weights = torch.where(is_clipped, 0.2, 1).flatten(1)
    source_values = _trim_border(_blur_images(source, sigma=0.6)).flatten(1)
    target_values = _trim_border(_blur_images(target, sigma=0.6)).flatten(1)

    minimum, maximum = source_values.aminmax(dim=1, keepdim=True)
    knot_coordinates = (source_values - minimum) / (maximum - minimum + 1e-3) * (_TONE_CURVE_KNOT_COUNT - 1)
    knot_distances = (knot_coordinates[..., None] - torch.arange(_TONE_CURVE_KNOT_COUNT)).abs()
    weighted_basis = (1 - knot_distances).clamp(min=0) * weights[..., None]
    weighted_target = weights * target_values
    knot_values = _solve_least_squares(weighted_basis, weighted_target)
    residuals = weighted_target - (weighted_basis @ knot_values[..., None])[..., 0]

    smoothed_residuals = _blur_images(residuals.reshape(is_clipped.shape), sigma=0.8).flatten(1)
    contrast = target_values.std(1) + 20
    return smoothed_residuals.norm(dim=1) / weights.norm(dim=1) / contrast


def _measure_foreground_fraction(gray: Tensor) -> Tensor:
    """Measure the fraction of each image's pixels that differ from its modal intensity."""
    intensities = gray.flatten(1)
    background = intensities.mode(1, keepdim=True).values
    is_foreground = (intensities - background).abs() > _BACKGROUND_TOLERANCE
    return is_foreground.float().mean(1).clamp(min=_MIN_FOREGROUND_FRACTION)


def _unpack_signatures(signatures: np.ndarray) -> tuple[Tensor, Tensor]:
    """Unpack `signatures` into a batch of grayscale thumbnails and a batch of color thumbnails."""
    gray, color = torch.tensor(signatures).float().split([_GRAY_SIZE**2, 3 * _COLOR_SIZE**2], 1)
    gray = gray.reshape(-1, 1, _GRAY_SIZE, _GRAY_SIZE)
    color = color.reshape(-1, _COLOR_SIZE, _COLOR_SIZE, 3).permute(0, 3, 1, 2)
    return gray, color


def _extract_detail(
    images: Tensor,
    *,
    fine_sigma: float,
    coarse_sigma: float,
    contrast_floor: float,
    margin: int = 0,
    keep_lines: bool = False,
) -> Tensor:
    """Apply a difference-of-Gaussians band-pass filter, followed by local contrast normalization.

    Args:
        images: A batch of square images.
        fine_sigma: The standard deviation of the narrow Gaussian, in pixels.
        coarse_sigma: The standard deviation of the wide Gaussian, in pixels.
        contrast_floor: The local contrast, in gray levels, below which detail is not amplified further.
        margin: The number of pixels to discard at each edge.
        keep_lines: Whether to keep horizontal and vertical lines that cross the whole image. Those mostly come from
            the imaging setup: borders, grids and bus bars.
    """
    interior = slice(margin, images.shape[-1] - margin)
    band = _blur_images(images, fine_sigma) - _blur_images(images, coarse_sigma)
    band = band[..., interior, interior]
    if not keep_lines:
        band = band - band.median(-1, keepdim=True).values
        band = band - band.median(-2, keepdim=True).values
    local_variance = _blur_images(band.square(), 2 * coarse_sigma)
    return band / (local_variance + contrast_floor**2).sqrt()


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur with a standard deviation of `sigma` pixels to square images."""
    matrix = _build_blur_matrix(images.shape[-1], sigma)
    return matrix @ images @ matrix.T


@functools.cache
def _build_blur_matrix(size: int, sigma: float) -> Tensor:
    """Build the (size, size) matrix that applies a Gaussian blur along one axis."""
    identity = np.eye(size, dtype=np.float32)
    return torch.tensor(gaussian_filter1d(identity, sigma, axis=0, mode="nearest"))


def _trim_border(images: Tensor) -> Tensor:
    """Remove one pixel at each edge."""
    return images[..., 1:-1, 1:-1]


def _crop_windows(images: Tensor, windows: Tensor, interpolation: str = "bicubic") -> Tensor:
    """Crop each square image to its window, and resample it to its original size."""
    coordinates = _compute_pixel_centers(images.shape[-1])
    x_scale, x_offset, y_scale, y_offset = windows.split(1, dim=1)
    x = x_scale * coordinates + x_offset
    y = y_scale * coordinates + y_offset
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    return grid_sample(images, grid, mode=interpolation, padding_mode="border", align_corners=False)


def _compute_pixel_centers(size: int) -> Tensor:
    """Compute the coordinates of the centers of `size` pixels, on an axis from -1 to 1."""
    return (2 * torch.arange(size) + 1) / size - 1


def _solve_least_squares(design: Tensor, targets: Tensor) -> Tensor:
    """Solve a batch of least-squares problems in float64, with a ridge penalty of 1e-4.

    `design` has shape (batch_size, observation_count, parameter_count), `targets` has shape
    (batch_size, observation_count), and the result has shape (batch_size, parameter_count).
    """
    design = design.double()
    gram = design.mT @ design + 1e-4 * torch.eye(design.shape[-1])
    projected_targets = (design.mT @ targets[..., None].double())[..., 0]
    return torch.linalg.solve(gram, projected_targets).float()
