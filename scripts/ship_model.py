"""Make a run's model a built-in one, in half precision.

python scripts/ship_model.py runs/masks builtin --threshold 0.5
python scripts/ship_model.py runs/coco-fast builtin-fast
"""

import argparse
from pathlib import Path

from msgspec.structs import replace

from frcnn.config.changes import with_changes
from frcnn.config.presets import MASKS
from frcnn.weights.hub import fetch, sha256_of
from frcnn.weights.model_file import load_model, save_model
from frcnn.weights.sources import BUILT_IN, BUILT_IN_FAST, BUILT_IN_PATH

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run", type=Path)
parser.add_argument("name", nargs="?", choices=(BUILT_IN, BUILT_IN_FAST), default=BUILT_IN)
parser.add_argument("--threshold", type=float, help="the default threshold, in place of the run's")
options = parser.parse_args()

network, path = load_model(options.run), BUILT_IN_PATH.with_stem(options.name)
# A mask head stays in the file, and is turned off until it is asked for.
network.spec = with_changes(network.spec, {MASKS: False})
if options.threshold:
    network.calibration = replace(network.calibration, threshold=options.threshold)
network.best_thresholds = {}  # those of a few held-out photos are too rough
if options.name == BUILT_IN:  # whose frozen backbone is left out
    save_model(network, path, sha256_of(fetch(network.spec.backbone.weights)))
else:
    for parameter in network.parameters():  # a norm's variances would not fit half precision's range
        parameter.data = parameter.data.half()
    save_model(network, path)
print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
