"""Compare int8 with float32: ridge's accuracy on each held-out domain, and the agreement of a fitted run's labels.

python benchmarks/precision.py IMAGES... [--zoo A,B] [--onnx]

The labels are predicted for the first domain, by a run that was fitted in int8 without it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import shiftzoo
from shiftzoo.encoders.encoder import open_session
from shiftzoo.readers import read_dataset
from shiftzoo.stats.regression import predict_ridge_out_of_fold
from shiftzoo.stats.scaling import scale_feature_block


def measure_ridge_accuracy(image_directory, model_name, precision):
    """Return ridge's mean leave-one-domain-out accuracy, in percent."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        features_directory = shiftzoo.extract(
            image_directory, zoo=model_name, out=temporary_directory, precision=precision
        )
        dataset = read_dataset(features_directory)
        matrix = next(iter(dataset.inputs.features.values()))
        features = scale_feature_block(torch.tensor(np.array(matrix)))
    scores = predict_ridge_out_of_fold(features, dataset.labels, len(dataset.classes), dataset.domains)
    is_correct = scores.argmax(1).numpy() == dataset.labels
    return 100 * np.mean([is_correct[dataset.domains == domain].mean() for domain in np.unique(dataset.domains)])


def predict_with_onnx(predictor, image_paths, onnx_path):
    """Export the predictor to `onnx_path`, and return the exported model's label for each image."""
    session = open_session(predictor.export(onnx_path), torch.get_num_threads())
    labels = []
    for path in image_paths:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        probabilities = session.run(None, {"image": pixels})[0]
        labels.append(predictor.classes[probabilities.argmax()])
    return labels


def measure_agreement(image_directory, model_name, use_onnx):
    """Return the fraction of int8 labels that equal float32's, and of ONNX labels that equal those of `predict`."""
    site_directory = min(path for path in Path(image_directory).iterdir() if path.is_dir())
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory) / "run"
        predictor = shiftzoo.fit(
            image_directory, zoo=model_name, test_domain=site_directory.name, precision="int8", out=run_directory
        )
        float32_predictions = shiftzoo.load(run_directory, precision="float32").predict(site_directory)
        # Given features, `predict` cannot recompute low-margin rows in float32.
        labels_from_features = predictor.predict(predictor.embed(site_directory)).label
        labels_from_images = predictor.predict(site_directory).label
        agreement = {
            "int8 alone": np.mean(float32_predictions.label == labels_from_features),
            "predict": np.mean(float32_predictions.label == labels_from_images),
        }
        if use_onnx:
            onnx_labels = predict_with_onnx(predictor, float32_predictions.id, Path(temporary_directory) / "run.onnx")
            agreement["ONNX and predict"] = np.mean(labels_from_images == onnx_labels)
    return agreement


def main():
    """Print one line for each dataset and model."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--zoo", default="resnet50.a1_in1k,facebook/dinov2-small,google/siglip-base-patch16-224")
    parser.add_argument("--onnx", action="store_true")
    arguments = parser.parse_args()
    for image_directory in arguments.images:
        for model_name in arguments.zoo.split(","):
            float32_accuracy = measure_ridge_accuracy(image_directory, model_name, "float32")
            int8_accuracy = measure_ridge_accuracy(image_directory, model_name, "int8")
            agreement = measure_agreement(image_directory, model_name, arguments.onnx)
            accuracy_text = f"ridge {float32_accuracy:.1f} -> {int8_accuracy:.1f}"
            agreement_text = "".join(f"  {name} {fraction:.1%}" for name, fraction in agreement.items())
            print(f"{Path(image_directory).name:14}{model_name:32}{accuracy_text}{agreement_text}", flush=True)


if __name__ == "__main__":
    main()
