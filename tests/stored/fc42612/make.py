"""Write the files of this folder. Run it in the checkout's root, on the source of commit fc42612:

PYTHONPATH=CLONE_AT_FC42612/src python tests/stored/fc42612/make.py
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import msgspec
from frcnn.core import presets, published

import frcnn
import program
import runs

HERE, DATA = Path(__file__).parent, Path("examples/hardware")


def main(scratch):
    learning = {
        "scheme": "unshared",
        "optimiser": "muon",
        "learning_rate": 4e-3,
        "backbone_learning_rate": 2e-3,
    }
    frcnn.train(DATA, scratch / "zf", preset="zf", settings=runs.ZF | learning, epochs=30, **program.EXACT)
    shutil.copy(scratch / "zf/model.safetensors", HERE / "unshared.safetensors")
    frcnn.export_model(HERE / "unshared.safetensors", HERE / "model.onnx")

    updates = {}
    for name, (*_, update) in runs.STOPPED.items():
        with runs.stop_at(update), contextlib.suppress(KeyboardInterrupt):
            runs.train(name, DATA, scratch / name)
        shutil.rmtree(HERE / name, ignore_errors=True)
        shutil.copytree(scratch / name, HERE / name, ignore=shutil.ignore_patterns("scratch-*"))
        updates[name] = runs.next_update(name, DATA, scratch / name)

    settings = [f"--set={key}={json.dumps(value)}" for key, value in runs.FROZEN.items()]
    table = program.command("tables", DATA, "--out", scratch / "tables", *runs.TABLES, *settings)
    shutil.copy(scratch / "tables/study.json", HERE)

    expected = {
        "program": program.results(scratch),
        "surface": runs.surface(),
        "presets": msgspec.to_builtins(presets.PRESETS),
        "published": msgspec.to_builtins(published.TORCHVISION | published.DETECTRON2),
        "updates": updates,
        "table": [line.split(" | ")[1] for line in table.splitlines() if " | " in line],
    }
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
