import numpy as np
import torch
from helpers import compute_float32_and_int8_features
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from shiftzoo import TorchModel
from shiftzoo.encoders.onnx_conversion import round_weights


def assert_small_quantization_error(int8_features, float32_features):
    error = np.linalg.norm(int8_features - float32_features)
    assert 0 < error < 0.05 * np.linalg.norm(float32_features - float32_features.mean(0))


@given(arrays(np.float32, (6, 3), elements=st.floats(-100, 100, width=32)))
def test_weights_round_to_nearest_and_adjacent_pairs_do_not_overflow_16_bits(weights):
    int8_weights, scales = round_weights(weights)
    assert (np.abs(int8_weights * scales - weights) <= 0.501 * scales).all()
    pairs = int8_weights.astype(int).reshape(3, 2, 3)
    assert 255 * pairs.clip(min=0).sum(1).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(1).min() >= -(2**15)


class AllLayerTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.strided = nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)
        self.shortcut = nn.Conv2d(16, 32, 1, stride=2)
        self.non_square = nn.Conv2d(32, 16, (2, 3), stride=(1, 2), padding=(0, 2), dilation=(3, 2))
        self.pointwise = nn.Conv2d(16, 16, 1)
        self.linear_without_bias = nn.Linear(16, 32, bias=False)
        self.linear_with_bias = nn.Linear(32, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.strided(x) + self.shortcut(x)
        x = self.pointwise(self.non_square(x)).flatten(2).mT
        return self.linear_with_bias(self.linear_without_bias(x).relu())


def test_every_layer_type_matches_pytorch_up_to_rounding(cache):
    torch.manual_seed(0)
    float32_features, int8_features, graph = compute_float32_and_int8_features(
        TorchModel(AllLayerTypes(), "custom", size=32)
    )
    assert [node.op_type for node in graph].count("MatMulIntegerToFloat") == 6
    assert_small_quantization_error(int8_features, float32_features)


def test_only_the_class_token_is_computed_after_the_last_attention(models):
    float32_features, int8_features, graph = compute_float32_and_int8_features(models["vit"])
    op_types = [node.op_type for node in graph]
    assert op_types.count("MatMulIntegerToFloat") == 3
    assert op_types.count("MatMul") == 3
    assert_small_quantization_error(int8_features, float32_features)
