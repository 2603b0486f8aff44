"""Export a run as one ONNX file, from an image of any size to class probabilities and an adapted run's flags."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import torch
from torch import Tensor, nn

from shiftzoo.encoders.encoder import load_encoder, open_session
from shiftzoo.encoders.licences import describe_terms
from shiftzoo.encoders.onnx_conversion import trace_network
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.features.embedder import Embedder
from shiftzoo.images.synthetic import generate_calibration_image
from shiftzoo.model.ensemble import FeaturesByModel
from shiftzoo.model.run import Run
from shiftzoo.readers import read_inputs
from shiftzoo.runtime import limits
from shiftzoo.runtime.device import CPU
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.files import require_replaceable_file, write_atomically
from shiftzoo.runtime.progress import log

_OPSET = 20
_PRODUCER_NAME = "shiftzoo"
_HEADER_BYTES = 24  # the producer's name is within this prefix of a serialized model
_BUNDLE_HINT = "Export a bundle: give `out=` a directory."
_VERIFICATION_SIZES = [(224, 224), (320, 240), (240, 320), (150, 150), (480, 300), (90, 120), (200, 500), (33, 40)]
_PROBABILITY_TOLERANCE = 0.02  # Pillow resizes in fixed point, and so rounds a few pixels differently


class _ExportedModel(nn.Module):
    """The graph from each network's pixels to the outputs of one image. Only an adapted run has flags."""

    def __init__(self, networks: dict[str, nn.Module], run: Run) -> None:
        super().__init__()
        self.model_names = list(networks)
        self.networks = nn.ModuleList(networks.values())
        self.run = run
        self.output_names = ["probabilities"]
        if run.site:
            self.output_names.append("unfamiliar")
        if run.confidence_threshold:
            self.output_names.append("accepted")

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        """Compute the outputs from one batch of shape (1, 3, height, width) per network."""
        features = [network(batch) for network, batch in zip(self.networks, batches, strict=True)]
        features_by_model = dict(zip(self.model_names, features, strict=True))
        return tuple(values[0] for values in _compute_outputs(self.run, features_by_model))


def _compute_outputs(run: Run, features: FeaturesByModel) -> list[Tensor]:
    """Compute the probabilities, and then any flags, in the order of `_ExportedModel.output_names`."""
    if run.site is None:
        return [run.classifier.compute_logits(features).softmax(1)]
    predictions = run.predict_from_features(features, torch.float32)
    outputs = [predictions.probabilities, predictions.is_ood]
    if run.confidence_threshold:
        outputs.append(predictions.is_accepted(run.confidence_threshold))
    return outputs


def list_exported_models(run: Run) -> list[str]:
    """List the encoders that the outputs read: those of members with a weight, and for flags the OOD detector's."""
    required_models = set(run.classifier.required_models)
    if run.site:
        required_models.update(run.ood_detector.required_models)
    return [name for name in run.models if name in required_models]


def export_onnx(run: Run, embedder: Embedder, output_path: Path) -> Path:
    """Write `run` to `output_path` if the file passes verification. `embedder` has `list_exported_models(run)`."""
    require_replaceable_file(output_path, _is_shiftzoo_export)
    if embedder.takes_text:
        raise ShiftzooError(f"ONNX export is for image runs. {_BUNDLE_HINT}")
    preprocessings = [key.preprocessing for key in embedder.feature_keys if key.preprocessing]
    preprocessing_by_input = {f"pixels{index}": preprocessing for index, preprocessing in enumerate(preprocessings)}
    model = _trace_run(run, embedder, preprocessing_by_input)
    _prepend_preprocessing(model.graph, preprocessing_by_input)
    _set_metadata(model, run, embedder, preprocessings)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        _verify_outputs(temporary_path, run, embedder)
    return output_path


def _is_shiftzoo_export(path: Path) -> bool:
    """Return whether the file at `path` names shiftzoo as its producer."""
    with path.open("rb") as file:
        return _PRODUCER_NAME.encode() in file.read(_HEADER_BYTES)


def _trace_run(run: Run, embedder: Embedder, preprocessing_by_input: dict[str, Preprocessing]) -> onnx.ModelProto:
    """Trace the encoders and the heads in float32, with one input of preprocessed pixels per encoder."""
    networks = [load_encoder(weights, CPU, "float32").network for weights in embedder.weights]
    megabytes = sum(tensor.nbytes for network in networks for tensor in network.state_dict().values()) // 10**6
    limits.require_within_limit("The size of the ONNX file in MB", megabytes, limits.MAX_ONNX_MEGABYTES, _BUNDLE_HINT)
    networks_by_name = dict(zip(embedder.models, networks, strict=True))
    module = _ExportedModel(networks_by_name, run).eval()
    example_inputs = {
        name: torch.zeros(1, 3, *preprocessing.size) for name, preprocessing in preprocessing_by_input.items()
    }
    try:
        return onnx_ir.to_proto(trace_network(module, example_inputs, module.output_names, _OPSET))
    except ModelError as error:
        raise ShiftzooError(f"{error} {_BUNDLE_HINT}") from error


def _prepend_preprocessing(graph: onnx.GraphProto, preprocessing_by_input: dict[str, Preprocessing]) -> None:
    """Replace the inputs of `graph` by the one input "image", and by the nodes that preprocess it."""
    nodes = []
    for name, preprocessing in preprocessing_by_input.items():
        nodes += _build_preprocessing_nodes(preprocessing, name)
    nodes += graph.node
    for node in nodes:
        del node.metadata_props[:]  # the exporter's stack traces contain local paths
    del graph.node[:]
    graph.node.extend(nodes)

    first_preprocessing = next(iter(preprocessing_by_input.values()))
    if first_preprocessing.pixel_range:
        image_input = onnx.helper.make_tensor_value_info(
            "image", onnx.TensorProto.FLOAT, ["height", "width", "channels"]
        )
    else:
        image_input = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, ["height", "width", 3])
    del graph.input[:]
    graph.input.append(image_input)


def _set_metadata(
    model: onnx.ModelProto, run: Run, embedder: Embedder, preprocessings: Sequence[Preprocessing]
) -> None:
    """Set the producer of `model` and its metadata, in which each value is JSON."""
    pixel_range = preprocessings[0].pixel_range
    metadata = {
        "classes": run.classifier.classes,
        "licences": {weights.spec.name: describe_terms(weights.spec) for weights in embedder.weights},
        "preprocessing": [asdict(preprocessing) for preprocessing in preprocessings],
        "pixel_range": [pixel_range.black, pixel_range.white] if pixel_range else None,
    }
    model.producer_name = _PRODUCER_NAME
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})


def _verify_outputs(path: Path, run: Run, embedder: Embedder) -> None:
    """Raise unless the file at `path` agrees with `run` on synthetic images, since a bundle has no real ones."""
    images = [generate_calibration_image(seed).resize(size) for seed, size in enumerate(_VERIFICATION_SIZES)]
    arrays = [np.asarray(image) for image in images]
    pixel_range = next(key.preprocessing.pixel_range for key in embedder.feature_keys if key.preprocessing)
    if pixel_range:
        span = pixel_range.white - pixel_range.black
        arrays = [(pixel_range.black + array / 255 * span).astype(np.float32) for array in arrays]
    inputs = read_inputs(images)
    embedded = embedder.float32_embedder.embed_rows(inputs, np.arange(len(inputs)), write_cache=False)
    features = embedded.features
    expected_probabilities, *expected_flags = _compute_outputs(run, features)

    session = open_session(path, torch.get_num_threads())
    outputs_by_image = [session.run(None, {"image": array}) for array in arrays]
    actual_probabilities, *actual_flags = map(np.array, zip(*outputs_by_image, strict=True))

    max_difference = np.abs(actual_probabilities - expected_probabilities.numpy()).max()
    is_equivalent = max_difference <= _PROBABILITY_TOLERANCE  # false for NaN
    description = f"its probabilities differ by up to {max_difference:.1g}"
    if expected_flags:
        has_changed_flag = np.zeros(len(images), dtype=bool)
        for actual, expected in zip(actual_flags, expected_flags, strict=True):
            has_changed_flag |= actual != expected.numpy()
        # Rounding may change a flag that is within the tolerance of its threshold.
        margins = run.compute_flag_margins(run.predict_from_features(features))
        is_borderline = (margins.abs() < _PROBABILITY_TOLERANCE).any(1).numpy()
        is_equivalent = is_equivalent and not (has_changed_flag & ~is_borderline).any()
        description += f", and {has_changed_flag.sum()} images get other flags"
    if not is_equivalent:
        raise ShiftzooError(f"The ONNX file would not give this run's labels: {description}. {_BUNDLE_HINT}")
    log.info(f"Checked the file against the run on {len(images)} synthetic images: {description}.")


def _build_preprocessing_nodes(preprocessing: Preprocessing, output_name: str) -> list[onnx.NodeProto]:
    """Build the nodes from "image" to `output_name`, a normalized batch of shape (1, 3, height, width).

    They reproduce `PixelRange.scale`, `Preprocessing.resize_and_crop` and `Preprocessing.normalize_batch`, with
    Pillow's filters. Pillow resizes the height first if that shrinks by over twice as many pixels as the width, and
    otherwise the width first.
    """
    interpolation = preprocessing.interpolation
    first_resize = _format_resize(interpolation, source="batch", sizes="first_pass_shape", target="first_pass")
    second_resize = _format_resize(interpolation, source="first_pass", sizes="resized_shape", target="resized")
    rounding_operator = "Round" if preprocessing.round_crop else "Floor"
    mean = ", ".join(f"{255 * value:f}" for value in preprocessing.mean)
    std = ", ".join(f"{255 * value:f}" for value in preprocessing.std)
    graph = onnx.parser.parse_graph(
        f"""preprocess (uint8[height, width, 3] image) => (float[1, 3, ?, ?] pixels) {{
            min_level = Constant<value_float=0.0>()
            max_level = Constant<value_float=255.0>()
            input_size = Shape<end=2>(image)
            {_format_resized_size(preprocessing)}
            batch_and_channels = Constant<value_ints=[1, 3]>()
            resized_shape = Concat<axis=0>(batch_and_channels, resized_size)
            {_format_intensity_scaling(preprocessing)}
            channels_first = Transpose<perm=[2, 0, 1]>(levels)
            zero = Constant<value_ints=[0]>()
            batch = Unsqueeze(channels_first, zero)
            half = Constant<value_float=0.5>()
            input_height, input_width = Split<num_outputs=2>(input_size)
            resized_height, resized_width = Split<num_outputs=2>(resized_size)
            crop_size = Constant<value_ints={list(preprocessing.size)}>()
            reductions = Sub(input_size, crop_size)
            height_reduction, width_reduction = Split<num_outputs=2>(reductions)
            twice_width_reduction = Add(width_reduction, width_reduction)
            reduction_threshold = Max(twice_width_reduction, zero)
            is_vertical_first = Greater(height_reduction, reduction_threshold)
            first_pass_height = Where(is_vertical_first, resized_height, input_height)
            first_pass_width = Where(is_vertical_first, input_width, resized_width)
            first_pass_shape = Concat<axis=0>(batch_and_channels, first_pass_height, first_pass_width)
            {first_resize}
            {second_resize}
            excess_size = Sub(resized_size, crop_size)
            excess_size_float = Cast<to=1>(excess_size)
            crop_offset = Mul(excess_size_float, half)
            crop_offset_rounded = {rounding_operator}(crop_offset)
            crop_starts = Cast<to=7>(crop_offset_rounded)
            crop_ends = Add(crop_starts, crop_size)
            spatial_axes = Constant<value_ints=[2, 3]>()
            cropped = Slice(resized, crop_starts, crop_ends, spatial_axes)
            mean = Constant<value=float[3, 1, 1] {{{mean}}}>()
            std = Constant<value=float[3, 1, 1] {{{std}}}>()
            centered = Sub(cropped, mean)
            pixels = Div(centered, std)
        }}"""
    )
    # The prefix keeps the values of several encoders distinct. An empty name is an omitted optional input.
    external_names = {"": "", "image": "image", "pixels": output_name}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [external_names.get(name, f"{output_name}_{name}") for name in names]
    return list(graph.node)


def _format_resized_size(preprocessing: Preprocessing) -> str:
    """Format the ONNX statements that compute "resized_size" from "input_size", both as (height, width)."""
    if not isinstance(preprocessing.resize, int):
        return f"resized_size = Constant<value_ints={list(preprocessing.resize)}>()"
    return f"""resized_short_side = Constant<value_ints=[{preprocessing.resize}]>()
        input_short_side = ReduceMin(input_size)
        size_numerator = Mul(input_size, resized_short_side)
        resized_size = Div(size_numerator, input_short_side)"""


def _format_intensity_scaling(preprocessing: Preprocessing) -> str:
    """Format the ONNX statements that convert "image" to "levels": three channels of floats from 0 to 255."""
    pixel_range = preprocessing.pixel_range
    if not pixel_range:
        return "levels = Cast<to=1>(image)"
    return f"""min_intensity = Constant<value_float={pixel_range.black:.9e}>()
        intensity_per_level = Constant<value_float={(pixel_range.white - pixel_range.black) / 255:.9e}>()
        shifted = Sub(image, min_intensity)
        scaled = Div(shifted, intensity_per_level)
        is_nan = IsNaN(scaled)
        imputed = Where(is_nan, min_level, scaled)
        clipped = Clip(imputed, min_level, max_level)
        rounded = Round(clipped)
        rgb_shape = Constant<value_ints=[1, 1, 3]>()
        levels = Expand(rounded, rgb_shape)"""


def _format_resize(interpolation: str, source: str, sizes: str, target: str) -> str:
    """Format the ONNX statements of one of Pillow's passes, each of which resizes one axis and rounds to bytes.

    `source`, `sizes` and `target` are names of ONNX values.
    """
    mode = {"nearest": "nearest", "bilinear": "linear"}.get(interpolation, "cubic")
    filter_attributes = "" if mode == "nearest" else ", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5"
    return f"""{target}_float = Resize<mode="{mode}"{filter_attributes}>({source}, , , {sizes})
        {target}_plus_half = Add({target}_float, half)
        {target}_rounded = Floor({target}_plus_half)
        {target} = Clip({target}_rounded, min_level, max_level)"""
