"""Trace a network into an ONNX graph, optimize the graph, and quantize it to int8."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from shiftzoo.encoders.encoder import ONNX_INPUT_NAME, ImageEncoder, open_session
from shiftzoo.images.synthetic import generate_calibration_image
from shiftzoo.runtime.device import CPU
from shiftzoo.runtime.errors import ModelError, summarize_error

_OPSET = 23  # the first that has attention as a single operator
_CONTRIB_DOMAIN = "com.microsoft"  # of the operators that only ONNX Runtime has
_TOKENWISE_OPERATORS = {"Add", "Mul", "Div", "Gelu", "Sigmoid", "Relu", "MatMul", "LayerNormalization"}
_MIN_QUANTIZED_DIMENSION = 16  # of a layer's input as a matrix of rows × channels. Smaller products cost very little

_CALIBRATION_IMAGE_COUNT = 6  # to set the scales. As many other images validate the result
_FLOAT32_TOLERANCE = 1e-3  # relative to the norm of the features
# Relative to the mean distance of the images' features from their centroid. Models that quantize well have about 0.1.
_MAX_RELATIVE_NOISE = 0.3


# Conversion of an encoder


@torch.no_grad()
def write_float32(encoder: ImageEncoder, graph_path: Path) -> None:
    """Write an encoder's float32 graph, and raise `ModelError` unless it reproduces PyTorch's features."""
    example_pixels = _generate_pixels(encoder, seed=0)
    validation_pixels = _generate_pixels(encoder, seed=1)
    model = trace_network(encoder.network, {ONNX_INPUT_NAME: torch.from_numpy(example_pixels)}, ["features"], _OPSET)
    _prune_unused_tokens(model)
    _save_model(model, graph_path)
    expected = encoder.network(torch.from_numpy(validation_pixels)).numpy()
    error = np.linalg.norm(_run_graph(graph_path, [validation_pixels]) - expected)
    if not error <= _FLOAT32_TOLERANCE * np.linalg.norm(expected):  # negated, so that NaN fails too
        raise ModelError("its converted form gives other features")


def write_int8(encoder: ImageEncoder, float32_graph_path: Path, int8_graph_path: Path) -> np.ndarray:
    """Write the quantized form of a float32 graph, and raise `ModelError` if its error is too large.

    Returns:
        The error that quantization adds to the features of the validation images, of shape (image_count, width).
    """
    model = ir.load(float32_graph_path)
    images = [_generate_pixels(encoder, seed) for seed in range(2 * _CALIBRATION_IMAGE_COUNT)]
    layers_by_input = _find_quantizable_layers(model.graph)
    if not layers_by_input:
        raise ModelError("it has no layers that int8 would speed up")
    float32_features, statistics = _calibrate_layers(model, layers_by_input, images, scratch_path=int8_graph_path)
    _quantize_layers(model, layers_by_input, statistics)
    _save_model(model, int8_graph_path)

    int8_features = _run_graph(int8_graph_path, images[_CALIBRATION_IMAGE_COUNT:])
    noise = int8_features - float32_features[_CALIBRATION_IMAGE_COUNT:]
    mean_distance = np.linalg.norm(float32_features - float32_features.mean(0), axis=1).mean()
    is_accurate = (
        np.isfinite(noise).all() and np.median(np.linalg.norm(noise, axis=1)) <= _MAX_RELATIVE_NOISE * mean_distance
    )
    if not is_accurate:
        raise ModelError("int8 changes its features too much")
    return noise


def trace_network(network: nn.Module, inputs: dict[str, Tensor], output_names: Sequence[str], opset: int) -> ir.Model:
    """Export `network` to a graph that accepts only the shapes of `inputs`, which are keyed by their names."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    original_levels = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # they concern the exporter's internals
            program = torch.onnx.export(
                network,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=output_names,
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot export this encoder: {summarize_error(error)}") from error
    finally:
        for logger, level in original_levels.items():
            logger.setLevel(level)
    assert program is not None
    return program.model


def _generate_pixels(encoder: ImageEncoder, seed: int) -> np.ndarray:
    """Generate a synthetic image as the network's input, of shape (1, 3, height, width)."""
    return encoder.collate([encoder.prepare(generate_calibration_image(seed))], CPU).contiguous().numpy()


def _save_model(model: ir.Model, graph_path: Path) -> None:
    """Save a graph, with its weights in a separate file."""
    ir.save(model, graph_path, external_data=graph_path.with_suffix(".weights").name)


def _run_graph(graph_path: Path, images: list[np.ndarray]) -> np.ndarray:
    """Compute a saved graph's features, of shape (image_count, width)."""
    session = open_session(graph_path, torch.get_num_threads())
    return np.concatenate([session.run(None, {ONNX_INPUT_NAME: pixels})[0] for pixels in images])


# Graph editing


class _GraphBuilder(ir.tape.Tape):
    """A tape that accepts arrays and lists as a node's inputs, and adds them to the graph as constants."""

    def add_node(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """Add a node that has one output, and return that output."""
        return self.op(op_type, [self._convert_input(value) for value in inputs], attributes, domain=domain)

    def _convert_input(self, value: Any) -> ir.Value | None:
        """Return `value` if it is a graph value or None, and otherwise a new initializer that holds it."""
        if value is None or isinstance(value, ir.Value):
            return value
        return self.initializer(ir.tensor(np.asarray(value)), name=f"added{len(self.graph_like.initializers)}")


def _replace_value(old_value: ir.Value, new_value: ir.Value) -> None:
    """Make every consumer of `old_value` use `new_value`, which takes its shape and type."""
    new_value.shape = old_value.shape
    new_value.type = old_value.type
    old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)


def _normalize_graph(model: ir.Model) -> None:
    """Sort the nodes topologically, remove the unused ones, and make all names unique."""
    ir.passes.Sequential(passes.TopologicalSortPass(), passes.RemoveUnusedNodesPass(), passes.NameFixPass())(model)


def _prune_unused_tokens(model: ir.Model) -> None:
    """Where only the class token is read, compute only that token after the last attention layer."""
    first_token_readers = [node for node in model.graph if _is_first_token_reader(node)]
    fully_used_values = set(model.graph.outputs)
    for node in reversed(model.graph):
        uses_all_tokens = not _is_tokenwise(node) or node.outputs[0] in fully_used_values
        if node not in first_token_readers and uses_all_tokens:
            fully_used_values.update(node.inputs)

    builder = _GraphBuilder(model.graph)
    first_token_by_value: dict[ir.Value, ir.Value] = {}

    def select_first_token(value: ir.Value | None) -> ir.Value | None:
        """Return the first token of a value of shape (batch_size, token_count, width), and any other value as it is."""
        if value is None or value.shape is None or len(value.shape) != 3 or value.shape[1] == 1:
            return value
        if value not in first_token_by_value:
            producer = value.producer()
            if producer is not None and _is_tokenwise(producer) and value not in fully_used_values:
                inputs = [select_first_token(input_value) for input_value in producer.inputs]
                first_token_by_value[value] = builder.op(producer.op_type, inputs, producer.attributes)
            else:
                first_token_by_value[value] = builder.add_node("Slice", value, [0], [1], [1])  # start, end, axis
        return first_token_by_value[value]

    for reader in first_token_readers:
        reader.replace_input_with(0, select_first_token(reader.inputs[0]))
    _normalize_graph(model)


def _is_tokenwise(node: ir.Node) -> bool:
    """Return whether each token of the node's output depends only on the same token of its inputs."""
    if node.op_type == "MatMul":
        return node.inputs[1].const_value is not None
    return node.op_type in _TOKENWISE_OPERATORS


def _is_first_token_reader(node: ir.Node) -> bool:
    """Return whether the node computes `tokens[:, 0]`."""
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 1 or len(node.inputs[0].shape or ()) != 3:
        return False
    index = node.inputs[1].const_value
    return index is not None and not index.numpy().any()


# Quantization

_LayersByInput = Mapping[ir.Value, list[ir.Node]]


@dataclass(frozen=True)
class _ActivationStatistics:
    """The statistics of a layer's input on the calibration images. Each has shape (channel_count,)."""

    mean: np.ndarray
    max_magnitude: np.ndarray

    @classmethod
    def from_activations(cls, activations: np.ndarray, layer: ir.Node) -> _ActivationStatistics:
        """Compute the statistics of one input of `layer`."""
        if _is_convolution(layer):
            activations = np.moveaxis(activations, 1, -1)
        rows = activations.reshape(-1, activations.shape[-1])
        return cls(mean=rows.mean(0), max_magnitude=np.abs(rows).max(0))

    @classmethod
    def merge(cls, statistics: Sequence[_ActivationStatistics]) -> _ActivationStatistics:
        """Combine the statistics of several inputs of equal size."""
        return cls(
            mean=np.mean([entry.mean for entry in statistics], 0),
            max_magnitude=np.max([entry.max_magnitude for entry in statistics], 0),
        )


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize a matrix of shape (input_count, output_count) to int8, and return it with each output's scale.

    A CPU without VNNI adds adjacent products in 16 bits, which overflow unless the two weights sum to at most 128.
    """
    pair_sums = weights[::2] + weights[1::2]
    max_magnitudes = np.maximum(abs(weights).max(0), abs(pair_sums).max(0))
    scales = np.maximum(max_magnitudes / 127, np.float32(1e-30))
    return np.rint(weights / scales).astype(np.int8), scales


def _find_quantizable_layers(graph: ir.Graph) -> _LayersByInput:
    """Find the layers that int8 speeds up, grouped by their input. All layers of a group have the same operator."""
    # Between grouped convolutions, which stay in float32, changing the memory layout costs more than int8 saves.
    has_grouped_convolutions = any(node.attributes.get_int("group", 1) > 1 for node in graph)
    op_types = {"MatMul"} if has_grouped_convolutions else {"MatMul", "Conv"}
    layers_by_input: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        if node.op_type in op_types and _is_quantizable(node):
            layers_by_input.setdefault(node.inputs[0], []).append(node)
    return {
        layer_input: layers
        for layer_input, layers in layers_by_input.items()
        if len({layer.op_type for layer in layers}) == 1
    }


def _is_convolution(layer: ir.Node) -> bool:
    """Return whether a layer is a convolution rather than a matrix product."""
    return layer.op_type == "Conv"


def _is_quantizable(layer: ir.Node) -> bool:
    """Return whether a layer has constant weights, and a static input that is large enough to quantize."""
    layer_input, weight, *bias = layer.inputs
    if any(value.const_value is None for value in (weight, *bias)):
        return False
    if layer_input.shape is None or not layer_input.shape.is_static():
        return False
    if len(weight.shape) != (4 if _is_convolution(layer) else 2):
        return False
    channel_count = _get_layer_weights(layer).shape[1]
    if channel_count % 2:  # `round_weights` pairs adjacent channels
        return False
    row_count = np.prod(layer_input.shape.numpy()) // channel_count
    return min(channel_count, row_count) >= _MIN_QUANTIZED_DIMENSION


def _get_layer_weights(layer: ir.Node) -> np.ndarray:
    """Return a layer's weights with shape (kernel_position_count, input_channel_count, output_channel_count)."""
    weights = layer.inputs[1].const_value.numpy()
    if not _is_convolution(layer):
        return weights[None]
    output_channel_count, input_channel_count = weights.shape[:2]
    return weights.transpose(2, 3, 1, 0).reshape(-1, input_channel_count, output_channel_count)


def _calibrate_layers(
    model: ir.Model, layers_by_input: _LayersByInput, images: list[np.ndarray], scratch_path: Path
) -> tuple[np.ndarray, dict[ir.Value, _ActivationStatistics]]:
    """Run the float32 `model` on `images`, of which the first `_CALIBRATION_IMAGE_COUNT` are for calibration.

    `scratch_path` must be in the directory of the float32 graph, whose weights file the saved graph refers to.

    Returns:
        The features of all images, of shape (image_count, width), and the statistics of each layer input.
    """
    model.graph.outputs.extend(layers_by_input)
    ir.save(model, scratch_path)
    del model.graph.outputs[1:]
    session = open_session(scratch_path, torch.get_num_threads())

    feature_rows = []
    image_statistics: dict[ir.Value, list[_ActivationStatistics]] = {layer_input: [] for layer_input in layers_by_input}
    for image_index, pixels in enumerate(images):
        features, *activations_by_input = session.run(None, {ONNX_INPUT_NAME: pixels})
        feature_rows.append(features[0])
        if image_index < _CALIBRATION_IMAGE_COUNT:
            for (layer_input, layers), activations in zip(layers_by_input.items(), activations_by_input, strict=True):
                image_statistics[layer_input].append(_ActivationStatistics.from_activations(activations, layers[0]))
    statistics = {
        layer_input: _ActivationStatistics.merge(entries) for layer_input, entries in image_statistics.items()
    }
    return np.stack(feature_rows), statistics


def _quantize_layers(
    model: ir.Model, layers_by_input: _LayersByInput, statistics: Mapping[ir.Value, _ActivationStatistics]
) -> None:
    """Replace the layers in `model` with int8 products, whose inputs are quantized dynamically."""
    model.graph.opset_imports[_CONTRIB_DOMAIN] = 1
    for layer_input, layers in layers_by_input.items():
        quantize_group = _quantize_convolutions if _is_convolution(layers[0]) else _quantize_matrix_products
        quantize_group(_GraphBuilder(model.graph), layers, statistics[layer_input])
    _normalize_graph(model)


def _compute_smoothing_factors(layers: list[ir.Node], statistics: _ActivationStatistics) -> np.ndarray:
    """Compute a divisor for each input channel, which moves part of its range into the weights.

    See Xiao et al. (2023), "SmoothQuant: Accurate and Efficient Post-Training Quantization for Large Language Models".
    """
    mean_squares = []
    for layer in layers:
        weights = _get_layer_weights(layer)
        relative_weights = weights / (np.abs(weights).max((0, 1)) + 1e-30)
        mean_squares.append(np.square(relative_weights).mean((0, 2)))
    weight_magnitudes = _apply_relative_floor(np.sqrt(np.mean(mean_squares, 0)))
    input_magnitudes = _apply_relative_floor(statistics.max_magnitude)
    # A convolution's input has a single scale for the whole image, so more of its range moves into the weights.
    migration_strength = 0.7 if _is_convolution(layers[0]) else 0.5
    return input_magnitudes**migration_strength / weight_magnitudes ** (1 - migration_strength)


def _apply_relative_floor(magnitudes: np.ndarray) -> np.ndarray:
    """Raise `magnitudes` to at least a tenth of their mean.

    Otherwise a channel that is inactive on every calibration image would be amplified on an image that activates it.
    """
    return np.maximum(magnitudes, magnitudes.mean() / 10 + 1e-12)


def _quantize_layer_weights(
    layer: ir.Node, smoothing_factors: np.ndarray, statistics: _ActivationStatistics
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply `round_weights` to a layer's smoothed weights.

    Returns:
        The int8 weights, each output's scale, and the bias that cancels each output's mean rounding error.
    """
    weights = _get_layer_weights(layer) * smoothing_factors[:, None]
    kernel_position_count, _, output_channel_count = weights.shape
    weight_matrix = weights.reshape(-1, output_channel_count)
    int8_weights, scales = round_weights(weight_matrix)
    mean_input = np.tile(statistics.mean / smoothing_factors, kernel_position_count)
    return int8_weights, scales, mean_input @ (weight_matrix - int8_weights * scales)


def _quantize_matrix_products(builder: _GraphBuilder, layers: list[ir.Node], statistics: _ActivationStatistics) -> None:
    """Replace MatMul layers that share an input with int8 products."""
    smoothing_factors = _compute_smoothing_factors(layers, statistics)
    smoothed_input = builder.add_node("Mul", layers[0].inputs[0], 1 / smoothing_factors)
    # A few tokens are far larger than the rest, so each token is divided by its largest magnitude.
    token_scales = builder.add_node("ReduceMax", builder.add_node("Abs", smoothed_input), [-1])
    token_scales = builder.add_node("Max", token_scales, np.float32(1e-30))
    scaled_input = builder.add_node("Div", smoothed_input, token_scales)
    quantized_input, input_scale, zero_point = builder.op_multi_out(
        "DynamicQuantizeLinear", [scaled_input], num_outputs=3
    )
    for layer in layers:
        int8_weights, weight_scales, bias = _quantize_layer_weights(layer, smoothing_factors, statistics)
        replaced_output, bias = _fuse_following_bias(layer.outputs[0], bias)
        operands = (quantized_input, int8_weights, input_scale, weight_scales, zero_point)
        product = builder.add_node("MatMulIntegerToFloat", *operands, domain=_CONTRIB_DOMAIN)
        rescaled_product = builder.add_node("Mul", product, token_scales)
        _replace_value(replaced_output, builder.add_node("Add", rescaled_product, bias))


def _fuse_following_bias(output: ir.Value, bias: np.ndarray) -> tuple[ir.Value, np.ndarray]:
    """If the only consumer of `output` adds a constant bias, return that node's output and the sum of both biases.

    Otherwise, return the arguments unchanged.
    """
    consumers = output.consumers()
    if len(consumers) != 1 or consumers[0].op_type != "Add":
        return output, bias
    layer_bias = next(value for value in consumers[0].inputs if value is not output).const_value
    if layer_bias is None or layer_bias.shape.numpy() != bias.shape:
        return output, bias
    return consumers[0].outputs[0], bias + layer_bias.numpy()


def _quantize_convolutions(builder: _GraphBuilder, layers: list[ir.Node], statistics: _ActivationStatistics) -> None:
    """Replace Conv layers that share an input with int8 products over their patches."""
    smoothing_factors = _compute_smoothing_factors(layers, statistics)
    # ONNX Runtime cancels the transposes between consecutive layers.
    channels_last_input = builder.add_node("Transpose", layers[0].inputs[0], perm=[0, 2, 3, 1])
    smoothed_input = builder.add_node("Mul", channels_last_input, 1 / smoothing_factors)
    quantized_input, input_scale, zero_point = builder.op_multi_out(
        "DynamicQuantizeLinear", [smoothed_input], num_outputs=3
    )
    for layer in layers:
        int8_weights, weight_scales, bias = _quantize_layer_weights(layer, smoothing_factors, statistics)
        bias += sum(layer_bias.const_value.numpy() for layer_bias in layer.inputs[2:])
        patches = _extract_patches(builder, quantized_input, zero_point, layer)
        operands = (patches, int8_weights, input_scale, weight_scales, zero_point, None, bias)
        product = builder.add_node("MatMulIntegerToFloat", *operands, domain=_CONTRIB_DOMAIN)
        _replace_value(layer.outputs[0], builder.add_node("Transpose", product, perm=[0, 3, 1, 2]))


def _extract_patches(
    builder: _GraphBuilder, quantized_input: ir.Value, zero_point: ir.Value, layer: ir.Node
) -> ir.Value:
    """Add nodes that flatten each receptive field of a convolution into a row (im2col).

    `quantized_input` has shape (image_count, height, width, channel_count), and the result has shape
    (image_count, output_height, output_width, kernel_position_count * channel_count).
    """
    image_count, channel_count, height, width = layer.inputs[0].shape.numpy()
    kernel_shape = layer.inputs[1].shape.numpy()[2:]
    pads = layer.attributes.get_ints("pads", [0] * 4)
    strides = layer.attributes.get_ints("strides", [1, 1])
    dilations = layer.attributes.get_ints("dilations", [1, 1])
    if max(*kernel_shape, *strides) == 1 and not any(pads):
        return quantized_input

    # Every padded position gets the index `pixel_count`, which selects the extra row that "Pad" appends below.
    pixel_count = image_count * height * width
    top, left, bottom, right = pads
    pixel_indices = np.arange(pixel_count).reshape(image_count, height, width)
    pixel_indices = np.pad(pixel_indices, [(0, 0), (top, bottom), (left, right)], constant_values=pixel_count)
    window_shape = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True))
    windows = np.lib.stride_tricks.sliding_window_view(pixel_indices, window_shape, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]].copy()

    pixel_rows = builder.add_node("Reshape", quantized_input, [-1, channel_count])
    padded_rows = builder.add_node("Pad", pixel_rows, [0, 0, 1, 0], zero_point)
    patches = builder.add_node("Gather", padded_rows, windows)
    return builder.add_node("Reshape", patches, [*windows.shape[:3], -1])
