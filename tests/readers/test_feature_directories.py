"""Validation of the matrices in a features directory."""

import numpy as np
import pytest
from helpers import get_cli_error, make_shifted_features


@pytest.mark.parametrize(
    ("corrupt_matrix", "expected_message"),
    [
        (
            lambda matrix: np.where(np.arange(240)[:, None] == 17, np.nan, matrix),
            "weak.npy has NaN or infinity in row 17",
        ),
        (lambda matrix: matrix[:-1], "weak.npy has 239 rows, but there are 240"),
        (lambda matrix: matrix[:, 0], "rows × columns"),
        (lambda matrix: matrix.astype(object), "weak.npy is not a whole array of numbers"),
        (lambda _: np.zeros((240, 8193), np.float16), "the limit is 8,192"),
    ],
)
def test_invalid_matrix_error_names_the_file(corrupt_matrix, expected_message, tmp_path):
    data = make_shifted_features()
    data.features["weak"] = corrupt_matrix(data.features["weak"])
    directory = data.write_directory(tmp_path / "data")
    assert expected_message in get_cli_error("fit", directory, "--out", tmp_path / "run")
