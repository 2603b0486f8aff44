"""The rows that a `Pipeline` selects on, trains on, and can access."""

import numpy as np
import pytest
from helpers import make_shifted_features

import shiftzoo
from shiftzoo.features.store import StoredFeatures
from shiftzoo.pipeline import stages
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU


def get_normalized_weight(predictor):
    """Return the weight matrix of the only head of `predictor`, scaled to unit norm."""
    (member,) = predictor.run.classifier.members
    weight, _ = member.head.layers[0]
    return weight / weight.norm()


def test_head_selected_on_sample_is_trained_on_every_row(monkeypatch):
    data = make_shifted_features(rows_per_domain=400, domains="abcd")
    unlimited = shiftzoo.fit(**data.fit_kwargs, search="none")
    monkeypatch.setattr(stages, "MAX_SELECTION_ROW_COUNT", 300)
    monkeypatch.setattr("shiftzoo.features.store.MAX_ROWS_IN_MEMORY", 300)
    limited = shiftzoo.fit(**data.fit_kwargs, search="none")
    assert limited.results.validation.rows == 300
    np.testing.assert_allclose(get_normalized_weight(limited), get_normalized_weight(unlimited), atol=1e-4)
    assert shiftzoo.fit(**data.fit_kwargs, method="both").results.expected > 0.9


def test_pipeline_cannot_access_labels_or_features_of_held_out_rows():
    data = make_shifted_features()
    dataset = read_dataset(data.features, data.labels, data.domains)
    held_out_row_ids = dataset.row_ids[dataset.domains == 2][:1]
    training = dataset.filter_rows(dataset.domains != 2)
    pipeline = stages.Pipeline(training, StoredFeatures(dataset.inputs, CPU), seed=0)
    assert pipeline.data.domain_names == ("a", "b")
    with pytest.raises(LookupError):
        pipeline.data.take(held_out_row_ids)
    with pytest.raises(LookupError):
        pipeline.store.get("strong", held_out_row_ids)
    with pytest.raises(LookupError):
        pipeline.store.restrict_to_rows(held_out_row_ids)
