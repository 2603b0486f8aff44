import pytest
import torch
from helpers import assert_relatively_close, encode_items, load_cpu_encoder, make_color_image

import shiftzoo
from shiftzoo.encoders.catalogue import resolve_model


@pytest.mark.parametrize("name", ["conv", "vit"])
def test_bfloat16_is_close_to_float32_and_batching_has_no_effect(name, models, rng):
    items = [make_color_image(color_index, rng) for color_index in range(7)]
    float32_features = encode_items(load_cpu_encoder(models[name]), items)
    bfloat16_features = encode_items(load_cpu_encoder(models[name], "bfloat16"), items)
    assert torch.cosine_similarity(bfloat16_features, float32_features).min() > 0.998
    assert_relatively_close(encode_items(load_cpu_encoder(models[name]), items[3:4]), float32_features[3:4], 1e-5)


def test_nan_is_recomputed_in_float32_and_out_of_memory_shrinks_the_batch(rng):
    class FailingNetwork(torch.nn.Module):
        def forward(self, x):
            if len(x) > 2:
                raise torch.OutOfMemoryError
            return x.mean((2, 3)) * (1 if x.dtype == torch.float32 else torch.nan)

    spec = resolve_model(shiftzoo.TorchModel(FailingNetwork(), "failing", size=8))
    items = [make_color_image(color_index, rng) for color_index in range(9)]
    bfloat16_encoder = load_cpu_encoder(spec, "bfloat16")
    torch.testing.assert_close(encode_items(bfloat16_encoder, items), encode_items(load_cpu_encoder(spec), items))
    assert bfloat16_encoder.backend.batch_size == 2
