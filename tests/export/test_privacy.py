"""An export reveals no training row, file name or path, and respects the licenses of its models."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import STORED_DIRECTORY, get_cli_error, make_color_image, run_cli, save_image, write_images
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import shiftzoo
from shiftzoo.encoders.encoder import open_session
from shiftzoo.export.privacy import remove_private_data
from shiftzoo.stats.regression import Ridge


def read_all_bytes(directory):
    """Concatenate the contents of all files under `directory`."""
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_bundle_contains_no_image_file_name_or_path(models, tmp_path, rng):
    data_directory = write_images(tmp_path / "secret-ward")
    for path in list(data_directory.rglob("*.png")):
        path.rename(path.with_name(f"secret-patient-{path.name}"))
    shutil.copy(data_directory / "a/red/secret-patient-0.png", data_directory / "b/green/secret-duplicate.png")
    (data_directory / "a/red/secret-broken.png").touch()
    save_image(make_color_image(2, rng), data_directory / "a/rde/secret-typo.png")
    model_directory = shutil.copytree(models["conv"], tmp_path / "secret-models/conv")
    empty_directory = tmp_path / "secret-models/empty"
    empty_directory.mkdir()
    predictor = shiftzoo.fit(
        data_directory, zoo=[model_directory, models["vit"], empty_directory], out=tmp_path / "run"
    )
    run_cli("export", tmp_path / "run", "--out", tmp_path / "bundle")

    content_digest = predictor.run.fingerprints.identities.list_digests()[0]
    private_values = [b"secret", b"image/jpeg", str(tmp_path.parent).encode(), content_digest, b"seen."]
    run_bytes = read_all_bytes(tmp_path / "run")
    bundle_bytes = read_all_bytes(tmp_path / "bundle")
    assert [value for value in private_values if value not in run_bytes] == []
    assert [value for value in private_values if value in bundle_bytes] == []
    bundle = shiftzoo.load(tmp_path / "bundle")
    assert bundle.results.expected == predictor.results.expected
    # The export removes the weights of the single-row class, which slightly changes the other probabilities.
    np.testing.assert_allclose(
        bundle.predict_proba(data_directory / "c"), predictor.predict_proba(data_directory / "c"), atol=0.02
    )
    assert "keeps no trace" in run_cli("evaluate", tmp_path / "bundle", data_directory / "c").stderr
    assert "is a run" in get_cli_error("export", tmp_path / "run", "--out", tmp_path / "run")


def test_reexporting_format_1_bundle_removes_file_names(tmp_path):
    reexported = shiftzoo.load(STORED_DIRECTORY / "1/bundle").export(tmp_path / "bundle")
    assert "green/2.png" not in (reexported / "results.json").read_text()
    assert shiftzoo.load(reexported).predict(STORED_DIRECTORY / "1/images/a/red/0.png").label[0] == "red"


def make_features(row_count, rng, width=256):
    """Draw rows with a decaying spectrum and varying norms, as an encoder's features have."""
    labels = np.arange(row_count) % 3
    spectrum = np.arange(1, width + 1) ** -0.5
    noise = rng.normal(size=(row_count, width)) * spectrum * rng.lognormal(0, 0.25, (row_count, 1))
    features = noise + 0.4 * np.eye(width)[labels] + 0.2
    return features.astype(np.float32), labels


def compute_subspace_auc(matrix, members, nonmembers):
    """Compute the AUC of membership inference by the fraction of a row's norm in the leading subspace of `matrix`."""
    left_vectors, singular_values, _ = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    is_nonzero = singular_values > 1e-6 * singular_values.max(initial=0)
    max_rank = min(len(members), len(left_vectors) // 2)
    basis = left_vectors[:, is_nonzero][:, :max_rank]
    features = np.concatenate([members, nonmembers])
    scores = np.linalg.norm(features @ basis, axis=1) / np.linalg.norm(features, axis=1)
    is_member = np.arange(len(features)) < len(members)
    return roc_auc_score(is_member, scores)


@pytest.mark.parametrize("row_count", [30, 150, 1000])
def test_exported_statistics_do_not_span_training_rows(row_count, rng):
    features, labels = make_features(row_count + 2000, rng)
    members = features[:row_count]
    nonmembers = features[row_count:]
    run = shiftzoo.fit(members, labels=labels[:row_count], domains=np.arange(row_count) // 3 % 2).run
    assert compute_subspace_auc(run.moments.gram, members, nonmembers) > (0.9 if row_count < 1000 else 0.6)
    exported = remove_private_data(run)
    bases = [domain.gaussian.basis for domain in exported.ood_detector.domains]
    for matrix in (exported.moments.gram, *bases):
        assert compute_subspace_auc(matrix, members, nonmembers) < 0.6
    actual_weight = Ridge(exported.moments).solve()[0]
    expected_weight = Ridge(run.moments).solve()[0]
    torch.testing.assert_close(actual_weight.diff(), expected_weight.diff(), atol=1e-4, rtol=1e-2)


def test_adapted_export_contains_no_basis_of_site_rows(run, tmp_path):
    site = write_images(tmp_path, ["site"], images_per_class=50, seed=3) / "site"
    adapted = shiftzoo.load(run).adapt(site, site, target_accuracy=0.8)
    (weights_path,) = adapted.export(tmp_path / "bundle").glob("weights-*")
    tensors = load_file(weights_path)
    assert [tensors[f"domain.{index}.basis"].shape[1] for index in range(3)] == [0, 0, 1]
    assert "taught" not in tensors
    assert shiftzoo.load(tmp_path / "bundle").predict(site).equals(adapted.predict(site))


@pytest.mark.parametrize("version", ["1", "2"])
def test_old_format_exports_low_rank_statistics_and_keeps_predictions(version, tmp_path):
    original = shiftzoo.load(STORED_DIRECTORY / version / "bundle")
    images = STORED_DIRECTORY / "1/images"
    assert original.run.ood_detector.domains[0].gaussian.basis.shape[1] > 0
    bundle = shiftzoo.load(original.export(tmp_path / "bundle"))
    assert bundle.run.ood_detector.domains[0].gaussian.basis.shape[1] == 0
    np.testing.assert_array_equal(bundle.predict_proba(images), original.predict_proba(images))
    assert bundle.predict(images).unfamiliar.mean() < 0.2
    assert bundle.adapt(images, images).predict(images).label.equals(original.predict(images).label)


def test_export_hides_features_of_single_row_class(rng):
    features, labels = make_features(90, rng)
    labels[0] = 3
    predictor = shiftzoo.fit(features, labels=labels)
    (model_name,) = predictor.run.models
    scaled_features = predictor.run.feature_space.transform({model_name: torch.tensor(features)})
    centered_row = scaled_features[0] - scaled_features.mean(0)

    def measure_similarity(run):
        (member,) = run.classifier.members
        head_weight, _ = member.head.layers[0]
        matrices = [
            head_weight,
            head_weight.sum(1, keepdim=True),
            run.ood_detector.combined_score.weight,
            run.moments.compute_label_covariance().float(),
        ]
        similarities = torch.cosine_similarity(torch.cat(matrices, 1), centered_row[:, None], dim=0, eps=1e-4)
        return float(similarities.abs().max())

    exported = remove_private_data(predictor.run)
    assert measure_similarity(predictor.run) > 0.99
    assert measure_similarity(exported) < 0.5
    assert shiftzoo.Predictor(exported).predict(features[1:]).label.equals(predictor.predict(features[1:]).label)
    site_features, site_labels = make_features(60, rng)
    labels_by_row = dict(enumerate([9, *site_labels[1:30]]))
    adapted = predictor.adapt(site_features, labels_by_row, classes=[0, 1, 2, 9])
    with pytest.raises(shiftzoo.ShiftzooError, match="'9' was learned from one row"):
        remove_private_data(adapted.run)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_class_scores_and_moments_of_an_export_do_not_combine_to_a_hidden_row(is_adapted, rng):
    """Ridge weights sum to 0 over classes, so uncentered and centered copies of the others give the hidden one."""
    features, labels = make_features(90, rng)
    labels[0] = 3
    predictor = shiftzoo.fit(features, labels=labels)
    if is_adapted:
        predictor = predictor.adapt(make_features(60, rng)[0], classes=[0, 1, 2])
    hidden_weight = Ridge(predictor.run.moments).solve()[0][:, 3:].double()

    exported = remove_private_data(predictor.run)
    detectors = [exported.base_ood_detector, exported.ood_detector]
    matrices = [Ridge(exported.moments).solve()[0], *(detector.combined_score.weight for detector in detectors)]
    columns = torch.cat([matrix.double() / matrix.norm() for matrix in matrices], 1)
    projection = columns @ torch.linalg.pinv(columns, rtol=1e-4) @ hidden_weight
    assert projection.norm() / hidden_weight.norm() < 0.5


def copy_model(models, directory, license_id):
    """Copy a model to `directory`, and give it a model card with `license_id` and a license file."""
    shutil.copytree(models["conv"], directory)
    (directory / "README.md").write_text(f"---\nlicense: {license_id}\n---\n")
    (directory / "LICENSE").write_text("The terms in full.")
    return directory


def test_export_requires_redistribution_right_and_includes_license(models, images, tmp_path):
    shiftzoo.fit(images, zoo=copy_model(models, tmp_path / "model", "cc-by-nc-nd-4.0"), out=tmp_path / "run")
    for name in ("bundle", "model.onnx"):
        assert "--may-redistribute" in get_cli_error("export", tmp_path / "run", "--out", tmp_path / name)
        assert not (tmp_path / name).exists()
        run_cli("export", tmp_path / "run", "--out", tmp_path / name, "--may-redistribute")
    assert "model. Licence: cc-by-nc-nd-4.0" in (tmp_path / "bundle/LICENSES.md").read_text()
    assert [path.read_text() for path in tmp_path.glob("bundle/encoders/*/LICENSE")] == ["The terms in full."]
    metadata = open_session(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["licences"]) == {"model": "cc-by-nc-nd-4.0"}
    assert "--may-redistribute" in get_cli_error("export", tmp_path / "bundle", "--out", tmp_path / "again")


def test_every_command_enforces_commercial_from_model_card(models, images, tmp_path):
    model = copy_model(models, tmp_path / "model", "cc-by-nc-4.0")
    out_option = ["--out", tmp_path / "out"]
    run = shiftzoo.fit(images, zoo=model).save(tmp_path / "run")
    commands = [[name, images, "--zoo", model, *out_option] for name in ("fit", "extract", "profile", "benchmark")]
    commands += [[name, run, images] for name in ("predict", "evaluate", "check", "pick")]
    commands += [["adapt", run, images, *out_option], ["export", run, *out_option]]
    permissive_model = copy_model(models, tmp_path / "allowed", "mit")
    commands += [["fit", images, "--zoo", permissive_model, "--tune-plan", f"{model},32,1", *out_option]]
    for command in commands:
        assert "not known to allow commercial use" in get_cli_error(*command, "--commercial")
    catalog = json.loads(run_cli("zoo", "--json", "--commercial").stdout)
    model_names = [entry["name"] for entry in catalog["models"]]
    assert "facebook/dinov2-small" in model_names
    noncommercial_prefixes = ("microsoft/rad-dino", "microsoft/Biomed", "MahmoodLab")
    assert [name for name in model_names if name.startswith(noncommercial_prefixes)] == []
