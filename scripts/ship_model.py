"""Make a run's model the built-in one: without its frozen backbone, and in half precision.

python scripts/ship_model.py runs/voc
"""

import sys
from pathlib import Path

from frcnn.core.changes import with_changes
from frcnn.core.presets import MASKS
from frcnn.core.provenance import Provenance
from frcnn.weights.hub import fetch, sha256_of
from frcnn.weights.model_file import load_model, save_model
from frcnn.weights.sources import BUILT_IN_PATH

network = load_model(Path(sys.argv[1]))
# A mask head stays in the file, and is turned off until it is asked for.
network.spec = with_changes(network.spec, {MASKS: False})
# A run that only added masks knows a tenth of the photos, and a partial list of them would mislead.
network.provenance = Provenance()
save_model(network, BUILT_IN_PATH, sha256_of(fetch(network.spec.backbone.weights)))
print(f"{BUILT_IN_PATH}: {BUILT_IN_PATH.stat().st_size / 1e6:.1f} MB")
