"""The extraction time that `fit` logs."""

import re

from helpers import CountingFeatureStore, make_shifted_features

import shiftzoo

SECONDS_PER_ROW = 0.1


class SlowFeatureStore(CountingFeatureStore):
    """Reports `SECONDS_PER_ROW` for each pair of a model name and a row id that is not in `cached_pairs`."""

    def measure_speed(self, names, row_ids):
        return [name for name in names if self.estimate_seconds(name, row_ids)]

    def estimate_seconds(self, name, row_ids):
        requested_pairs = {(name, row_id) for row_id in row_ids.tolist()}
        return SECONDS_PER_ROW * len(requested_pairs - self.cached_pairs)

    def _read_features(self, name, row_ids):
        self.cached_pairs.update((name, row_id) for row_id in row_ids.tolist())
        return super()._read_features(name, row_ids)


def test_time_estimate_includes_successive_halving_early_stopping_and_test_rows(monkeypatch, caplog):
    caplog.set_level("INFO", "shiftzoo")
    monkeypatch.setattr("shiftzoo.api.options.StoredFeatures", SlowFeatureStore)
    monkeypatch.setattr(SlowFeatureStore, "cached_pairs", set(), raising=False)
    data = make_shifted_features(rows_per_domain=2000, domains="abcd", feature_count=64)
    shiftzoo.fit(**data.fit_kwargs, test_domain="d")
    estimated_seconds = 60 * int(re.search(r"takes about (\d+) min", caplog.text)[1])
    actual_seconds = SECONDS_PER_ROW * len(SlowFeatureStore.cached_pairs)
    assert abs(estimated_seconds - actual_seconds) < 0.15 * estimated_seconds
    caplog.clear()
    shiftzoo.fit(**data.fit_kwargs, test_domain="d")
    assert "Extracting" not in caplog.text
