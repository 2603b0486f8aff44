"""Label issues and within-domain accuracy."""

import numpy as np
import pandas as pd
from helpers import get_cli_error, make_shifted_features, run_cli

import shiftzoo


def test_flipped_labels_rank_first_and_edited_table_is_not_overwritten(tmp_path):
    data = make_shifted_features(rows_per_domain=150)
    true_labels = data.labels.copy()
    flipped_indices = np.arange(0, 450, 15)
    data.labels[flipped_indices] = np.where(true_labels[flipped_indices] == "k0", "k1", "k0")
    command = ["fit", data.write_directory(tmp_path / "data"), "--test-domain", "c", "--out", tmp_path / "run"]
    assert "suspects.csv" in run_cli(*command).stdout

    issues_path = tmp_path / "run/suspects.csv"
    issues = pd.read_csv(issues_path)
    assert list(issues) == ["id", "label", "suggested", "score"]
    assert issues.score.is_monotonic_decreasing
    assert len(issues) < 30
    flipped_training_indices = flipped_indices[flipped_indices < 300]
    top_issues = issues.head(len(flipped_training_indices))
    top_issues = top_issues.assign(row_index=top_issues.id.str[1:].astype(int)).sort_values("row_index")
    assert top_issues.row_index.tolist() == flipped_training_indices.tolist()
    assert top_issues.suggested.tolist() == true_labels[flipped_training_indices].tolist()

    run_cli(*command)  # an unedited table may be overwritten
    issues.assign(checked="yes").to_csv(issues_path, index=False)
    assert "suspects.csv has changed" in get_cli_error(*command)


def test_within_domain_accuracy_attributes_errors_to_shift_or_encoder(tmp_path, rng):
    data = make_shifted_features(rows_per_domain=150)
    cell_ids, _ = pd.factorize(data.labels + data.domains)
    shifted_x = 1.5 * rng.normal(size=(9, 24))[cell_ids] + rng.normal(size=(450, 24))
    results = shiftzoo.fit(shifted_x, labels=data.labels, domains=data.domains, out=tmp_path / "shifted").results
    assert results.within_domain > 0.9
    assert results.expected < 0.7
    learning_curve = results.label_worth
    assert [point.labels for point in learning_curve] == [10, 25, 100]
    assert all(point.after > point.before + 0.2 for point in learning_curve)
    assert "come from the shift" in (tmp_path / "shifted/report.html").read_text()

    noise = rng.normal(size=shifted_x.shape)
    shiftzoo.fit(noise, labels=data.labels, domains=data.domains, out=tmp_path / "noise")
    assert "come from the encoder" in (tmp_path / "noise/report.html").read_text()
