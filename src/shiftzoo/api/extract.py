"""`extract`: write a features directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shiftzoo.api.options import ZooOptions, log_extraction_summary, log_time_estimate
from shiftzoo.data.framing import drop_out_of_range_images
from shiftzoo.encoders.catalogue import Zoo
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import OutputDirectory, PathLike
from shiftzoo.storage.feature_directories import FeatureDirectoryWriter


def extract(
    data: Any,
    *,
    out: PathLike,
    labels: Any = None,
    domains: Any = None,
    units: Any = None,
    zoo: Zoo = None,
    columns: Mapping[str, str] | None = None,
    one_domain: bool = False,
    layout: str | None = None,
    test_split: str | None = None,
    encoding: str | None = None,
    image_directory: PathLike | None = None,
    resize: str = "auto",
    pixel_range: tuple[float, float] | None = None,
    commercial: bool = False,
    precision: str = "auto",
    device: str = "auto",
    ray: str | None = None,
) -> Path:
    """Write every model's features to a features directory, and return its path.

    Args:
        data: Images or texts, as for `fit`.
        out: A new or empty directory, or a features directory, whose models and any columns that you added are kept.
        labels: As for `fit`.
        domains: As for `fit`.
        units: As for `fit`.
        zoo: As for `fit`.
        columns: As for `fit`.
        one_domain: As for `fit`.
        layout: As for `fit`.
        test_split: As for `fit`.
        encoding: As for `fit`.
        image_directory: As for `fit`.
        resize: As for `fit`.
        pixel_range: As for `fit`.
        commercial: As for `fit`.
        precision: As for `fit`.
        device: As for `fit`.
        ray: As for `fit`.
    """
    output_directory = OutputDirectory(out, "features")
    options = ZooOptions(
        zoo=zoo,
        resize=resize,
        commercial=commercial,
        device=device,
        ray=ray,
        pixel_range=pixel_range,
        precision=precision,
    )
    # No rows are split here, so `unit_scope` has no effect until `fit`, which asks for it if necessary.
    data = read_dataset(
        data,
        labels,
        domains,
        units,
        columns=columns,
        one_domain=one_domain,
        unit_scope="all",
        layout=layout,
        test_split=test_split,
        encoding=encoding,
        image_directory=image_directory,
    )
    if data.inputs.modality == "features":
        raise ShiftzooError(f"{data.inputs.origin} already holds features. Give images or texts.")
    data = options.screen_dataset(data)
    training = data if data.in_test_split.all() else data.filter_rows(~data.in_test_split)
    framing = options.infer_framing(training)
    data = drop_out_of_range_images(data, framing)

    writer = FeatureDirectoryWriter(output_directory, data)
    outdated_specs = [record.spec for record in writer.outdated_models.values()]
    store = options.create_feature_store(data, framing, training_row_count=len(data), extra_specs=outdated_specs)
    log_time_estimate(store, data.row_ids)
    model_names = store.prepare_rows(list(store.models), data.row_ids)
    log_extraction_summary(store)
    writer.write_features(store, model_names)
    return output_directory.path
