"""A trained classification head, and the stack of heads that is trained as one batch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

HEAD_TYPES = ("linear", "mlp")
TUNED_HEAD = "tuned"  # the head type that results report for a method that trains the whole network

Layer = tuple[Tensor, Tensor]  # a weight of shape (input_count, output_count) and a bias of shape (output_count,)


@dataclass(frozen=True)
class Head:
    """A sequence of affine layers with a ReLU between consecutive layers.

    Attributes:
        layers: The layers, from the features to the logits.
        bypass: The weight of an optional skip connection, of shape (feature_count, class_count).
    """

    layers: list[Layer]
    bypass: Tensor | None = field(default=None, kw_only=True)

    def compute_logits(self, x: Tensor) -> Tensor:
        """Compute logits of shape (row_count, class_count) from `x` of shape (row_count, feature_count)."""
        outputs = x
        for index, (weight, bias) in enumerate(self.layers):
            inputs = outputs.relu() if index > 0 else outputs
            outputs = torch.addmm(bias, inputs, weight)
        if self.bypass is None:
            return outputs
        return torch.addmm(outputs, x, self.bypass)

    def compute_domain_logits(self, x: Tensor) -> Tensor:
        """Compute the logits of rows that are all from one domain. A subclass may adapt to that domain."""
        return self.compute_logits(x)

    def add_linear_layer(self, logit_scale: float, added_layer: Layer) -> Head:
        """Build the head whose logits are these times `logit_scale`, plus `added_layer` of the same features."""
        *hidden_layers, (weight, bias) = self.layers
        added_weight, added_bias = added_layer
        combined_bias = logit_scale * bias + added_bias
        if not hidden_layers:
            return Head([(logit_scale * weight + added_weight, combined_bias)])
        bypass = added_weight if self.bypass is None else logit_scale * self.bypass + added_weight
        return Head([*hidden_layers, (logit_scale * weight, combined_bias)], bypass=bypass)

    def select_classes(self, codes: Tensor, new_logit: float) -> Head:
        """Build the head that outputs the logits of the classes `codes`, minus the mean logit of all classes.

        A code of -1 denotes a class that this head lacks. Its logit is the constant `new_logit`.
        """

        def select_columns(values: Tensor, fill_value: float = 0.0) -> Tensor:
            centered = values - values.mean(-1, keepdim=True)
            return torch.where(codes >= 0, centered[..., codes], fill_value)

        *hidden_layers, (weight, bias) = self.layers
        output_layer = (select_columns(weight), select_columns(bias, new_logit))
        bypass = None if self.bypass is None else select_columns(self.bypass)
        return Head([*hidden_layers, output_layer], bypass=bypass)

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Head:
        """Convert the weights to `device` and `dtype`.

        The result is a plain `Head` even for a subclass, so its logits for a row do not depend on the other rows.
        """
        layers = [(weight.to(device, dtype).contiguous(), bias.to(device, dtype)) for weight, bias in self.layers]
        bypass = None if self.bypass is None else self.bypass.to(device, dtype)
        return Head(layers, bypass=bypass)


def compute_layer_widths(width: int, class_count: int, head: str) -> list[int]:
    """Compute the layer widths of a head, from the features to the logits.

    Args:
        width: The number of input features.
        class_count: The number of classes.
        head: "mlp" for the paper's MLP (appendix B.1), "one layer" for no hidden layer, or "linear". A linear head has
            one hidden layer without a ReLU, so that feature penalties have a trainable representation to act on.
    """
    last_hidden_width = 512 if width >= 2048 else 256
    hidden_widths = {
        "one layer": [],
        "linear": [last_hidden_width],
        "mlp": [max(width // 2, 32), last_hidden_width],
    }
    return [width, *hidden_widths[head], class_count]


def compute_layer_shapes(widths: Sequence[int]) -> dict[str, tuple[int, int]]:
    """Compute (input_count, output_count) of each layer, by its name: "0", "1" and so on."""
    return {str(index): shape for index, shape in enumerate(itertools.pairwise(widths))}


def initialize_parameters(shapes: dict[str, tuple[int, int]], seed: int) -> dict[str, Tensor]:
    """Draw parameters from the default distribution of `nn.Linear`, without using PyTorch's global generator.

    For each name in `shapes`, the result has "NAME.weight" of that shape and "NAME.bias" of shape (1, output_count).
    """
    generator = torch.Generator().manual_seed(seed)
    parameters = {}
    for name, (input_count, output_count) in shapes.items():
        for suffix, row_count in (("weight", input_count), ("bias", 1)):
            uniform = 2 * torch.rand(row_count, output_count, generator=generator) - 1
            parameters[f"{name}.{suffix}"] = uniform / input_count**0.5
    return parameters


@dataclass(frozen=True)
class Network:
    """A stack of heads with the same architecture. Inputs and outputs have shape (head_count, row_count, width).

    Attributes:
        parameters: The weights and biases by name, with a leading head dimension. The network of a `Checkpoint` is a
            single head without that dimension, which `get_layer` and `as_head` require.
        depth: The number of layers from the features to the logits.
        is_linear: Whether the hidden layers have no ReLU.
    """

    parameters: dict[str, Tensor]
    depth: int
    is_linear: bool

    def layer(self, name: str, x: Tensor) -> Tensor:
        """Apply the affine layer `name` of each head to `x`."""
        return torch.baddbmm(self.parameters[f"{name}.bias"], x, self.parameters[f"{name}.weight"])

    def hidden(self, x: Tensor) -> Tensor:
        """Compute the activations of the last hidden layer, which are `x` itself if `depth` is 1."""
        for index in range(self.depth - 1):
            x = self.layer(str(index), x)
            if not self.is_linear:
                x = x.relu_()
        return x

    def classify(self, hidden: Tensor) -> Tensor:
        """Compute logits from the activations of the last hidden layer."""
        return self.layer(str(self.depth - 1), hidden)

    def __call__(self, x: Tensor) -> Tensor:
        """Compute logits from features."""
        return self.classify(self.hidden(x))

    def get_layer(self, name: str) -> Layer:
        """Get the weight and the bias of the layer `name` of a single head."""
        return self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"][0]

    def as_head(self) -> Head:
        """Convert a single head to a `Head`. The layers of a linear network are multiplied into one."""
        layers = [self.get_layer(str(index)) for index in range(self.depth)]
        while self.is_linear and len(layers) > 1:
            second_weight, second_bias = layers.pop()
            first_weight, first_bias = layers.pop()
            layers.append((first_weight @ second_weight, first_bias @ second_weight + second_bias))
        return Head(layers)
