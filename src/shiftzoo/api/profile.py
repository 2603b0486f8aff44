"""`profile`: rank every model and measure its shift, without training a head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shiftzoo.api.options import ZooOptions, log_time_estimate
from shiftzoo.data import Dataset
from shiftzoo.data.folds import prepare_training_set
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.data.screening import describe_data
from shiftzoo.encoders.catalogue import Zoo
from shiftzoo.features.store import FeatureStore
from shiftzoo.model.results import Profile
from shiftzoo.ranking.profiles import Ranking, rank_zoo
from shiftzoo.ranking.roles import Roles, assign_roles
from shiftzoo.ranking.successive_halving import MAX_SELECTION_ROW_COUNT
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.files import OutputDirectory, PathLike, write_json
from shiftzoo.shift.scores import PROFILE_ROWS_PER_DOMAIN, sample_per_domain


def profile(
    data: Any,
    *,
    labels: Any = None,
    domains: Any = None,
    units: Any = None,
    zoo: Zoo = None,
    out: PathLike | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    one_domain: bool = False,
    layout: str | None = None,
    test_split: str | None = None,
    encoding: str | None = None,
    image_directory: PathLike | None = None,
    unit_scope: str | None = None,
    resize: str = "auto",
    pixel_range: tuple[float, float] | None = None,
    commercial: bool = False,
    precision: str = "auto",
    device: str = "auto",
    ray: str | None = None,
) -> Profile:
    """Rank the zoo, with every model on the same rows, and measure the shift in each model's features.

    Args:
        data: As for `fit`.
        labels: As for `fit`.
        domains: As for `fit`.
        units: As for `fit`.
        zoo: As for `fit`.
        out: A directory for report.html, its figures and results.json.
        seed: As for `fit`.
        columns: As for `fit`.
        one_domain: As for `fit`.
        layout: As for `fit`.
        test_split: As for `fit`.
        encoding: As for `fit`.
        image_directory: As for `fit`.
        unit_scope: As for `fit`.
        resize: As for `fit`.
        pixel_range: As for `fit`.
        commercial: As for `fit`.
        precision: As for `fit`.
        device: As for `fit`.
        ray: As for `fit`.
    """
    output_directory = None if out is None else OutputDirectory(out, "profile")
    options = ZooOptions(
        zoo=zoo,
        resize=resize,
        commercial=commercial,
        device=device,
        ray=ray,
        pixel_range=pixel_range,
        precision=precision,
    )
    read_arguments: dict[str, Any] = {
        "one_domain": one_domain,
        "unit_scope": unit_scope,
        "layout": layout,
        "test_split": test_split,
        "encoding": encoding,
        "image_directory": image_directory,
    }
    data = read_dataset(data, labels, domains, units, columns=columns, **read_arguments)
    data, store = options.screen_and_create_store(data)
    training = prepare_training_set(data.filter_rows(~data.in_test_split), seed)
    log_time_estimate(store, training.sample(MAX_SELECTION_ROW_COUNT).row_ids)
    shift_sample = sample_per_domain(training, PROFILE_ROWS_PER_DOMAIN)
    ranking = rank_zoo(training, store, shift_sample, race=False, zood=True)
    provenance = options.build_provenance(store, columns, command="profile", seed=seed, **read_arguments)
    result = build_profile(data, store, ranking, assign_roles(ranking), provenance)
    if output_directory:
        from shiftzoo.report.page import write_report  # matplotlib is slow to import

        with output_directory.publish({}) as staging_directory:
            write_json(staging_directory / "results.json", result.to_json())
            write_report(result, staging_directory)
    return result


def build_profile(
    data: Dataset, store: FeatureStore, ranking: Ranking, roles: Roles, provenance: dict[str, Any]
) -> Profile:
    """Build the profile of `data` and of the ranked models, each with its roles and its measured throughput."""
    models = [
        replace(model, roles=roles.list_roles(model.name), rows_per_second=store.rows_per_second.get(model.name))
        for model in ranking.models
    ]
    framing = store.framing
    main_key = store.models[roles.main[0]].key
    if framing is None and main_key and main_key.preprocessing and main_key.preprocessing.pixel_range:
        # Stored features record the pixel range that `extract` used.
        framing = ImageInputConfig("crop", main_key.preprocessing.pixel_range)
    return Profile(describe_data(data), models, dict(store.failures), provenance, framing)
