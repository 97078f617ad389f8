"""Calibrate a built-in model on labelled photos that it has not seen. Its weights stay as they are.

python scripts/calibrate_model.py builtin-fast DATA --threshold 0.33
"""

import argparse
from pathlib import Path

import msgspec
from safetensors.torch import load_file, save_file

import frcnn
from frcnn.api.models import as_detector
from frcnn.data.cleaning import clean
from frcnn.evaluation.calibrating import THRESHOLDS, count_errors, fitted_calibration, match_at_iou50
from frcnn.evaluation.inputs import evaluation_input
from frcnn.evaluation.results import NameResolver, collect
from frcnn.model.runtime import Runtime
from frcnn.structures.calibration import Calibration
from frcnn.weights.model_file import FORMAT_VERSION, load_model, read_header
from frcnn.weights.sources import BUILT_IN, BUILT_IN_FAST, model_path

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("name", choices=(BUILT_IN, BUILT_IN_FAST))
parser.add_argument("data", type=Path, help="a dataset, of whose validation split the first images are used")
parser.add_argument("--images", type=int, default=1000)
parser.add_argument("--threshold", type=float, help="in place of the one that counts best in these photos")
options = parser.parse_args()

path = model_path(options.name)
network = load_model(path)
network.calibration = Calibration()
dataset, _ = clean(frcnn.read_dataset(options.data).split("val")[: options.images])
detector = as_detector(network, Runtime.choose("auto", "float32"))
found = detector.detect_many([sample.path for sample in dataset.samples], THRESHOLDS[0])
inputs = evaluation_input(dataset, collect(NameResolver(dataset), found))

calibration = fitted_calibration(inputs)
calibration = msgspec.structs.replace(calibration, threshold=options.threshold or calibration.threshold)
header = msgspec.structs.replace(read_header(path), format_version=FORMAT_VERSION, calibration=calibration)
save_file(load_file(path), path, {"frcnn": msgspec.json.encode(header).decode()})

errors = count_errors(match_at_iou50(inputs), THRESHOLDS)
chosen = errors[abs(calibration(THRESHOLDS) - calibration.threshold).argmin()]
print(f"{calibration}: the count error is {chosen:.3f}, and at the best threshold {errors.min():.3f}")
