"""What was written against a release, or by one, still works.

Each folder of `tests/stored` is named for the commit that wrote it, with the commands in `runs.py` and
`program.py`. The script that called them is `tests/stored/fc42612/make.py` in commit 2354ecf.
"""

import json
import os
import shutil
from copy import deepcopy
from hashlib import sha256
from pathlib import Path

import msgspec
import numpy as np
import pytest

import frcnn
import program
import runs
from frcnn.config import upgrade
from frcnn.config.changes import from_tree, with_changes
from frcnn.config.presets import PRESETS, Preset, without_edge_head
from frcnn.config.published import DETECTRON2, TORCHVISION
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.config.upgrade import upgraded_tree
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.structures.boxes import iou
from layouts import write_voc
from shapes import as_options

STORED = Path(__file__).parents[1] / "stored/fc42612"
EXPECTED = json.loads((STORED / "expected.json").read_text())
# The default preset may improve, and this takes back all that it has gained.
AS_RELEASED = without_edge_head(PRESETS["dinov2-small"]) | {
    "backbone.layers": [3, 6, 9],
    "neck.inner_channels": 192,
    "neck.dilations": [],
    "head.anchors.sizes": [[20, 40], [90, 220]],
    "head.box_head.width": 256,
    "min_validation_images": 0,
    "patience": 0,
}
RELEASED_PRESETS = (
    PRESETS | PAPER_PRESETS | {"dinov2-small": with_changes(PRESETS["dinov2-small"], AS_RELEASED)}
)
# These defaults have become None, which chooses them for the model or the data, as the changelog says.
NOW_CHOSEN = ("threshold=0.5", "threshold=0.25", "protocol='coco'")


def assert_close(found, expected, where=""):
    if isinstance(expected, dict):
        for key in expected:  # keys may be added
            assert_close(found[key], expected[key], f"{where} {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, where)
    else:
        assert found == (
            pytest.approx(expected, abs=2e-3, rel=1e-4) if isinstance(expected, float) else expected
        ), where


def test_every_public_name_argument_and_flag_is_still_there():
    surface = runs.surface()
    surface["Dataset.holding"] = surface["Dataset.with_samples"]  # which the manual never showed
    surface["Dataset"].append("holding")
    gone = [
        f"{name}: {part}"
        for name, parts in EXPECTED["surface"].items()
        for part in parts
        if part not in surface[name] and part not in NOW_CHOSEN
    ]
    assert gone == []


@pytest.mark.slow
def test_a_program_gets_the_same_results_from_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "dinov2-small", RELEASED_PRESETS["dinov2-small"])
    results, expected = program.results(tmp_path), deepcopy(EXPECTED["program"])
    # The built-in model may improve, so it need only find the same person.
    found, released = results["detections"]["builtin"], expected["detections"].pop("builtin")
    assert found["names"][0] == released["names"][0]
    assert iou(np.array(found["boxes"][:1]), np.array(released["boxes"][:1])) > 0.85
    assert_close(results, expected)


@pytest.mark.parametrize("name", EXPECTED["presets"])
def test_a_preset_means_what_it_did(name):
    stored = EXPECTED["presets"][name]
    model = from_tree(upgraded_tree(stored["model"]), ModelSpec)
    assert Preset(model, from_tree(upgraded_tree(stored["recipe"]), Recipe)) == RELEASED_PRESETS[name]


@pytest.mark.parametrize("name", EXPECTED["published"])
def test_an_imported_design_means_what_it_did(name):
    migrated = upgraded_tree(EXPECTED["published"][name])
    today = (TORCHVISION | DETECTRON2)[name]
    assert not today.head.mask_head.enabled  # its other settings wait for a checkpoint that has masks
    assert from_tree(migrated, ModelSpec) == with_changes(today, {"head.mask_head": {}})


def test_an_earlier_name_is_refused_with_todays():
    with pytest.raises(frcnn.FrcnnError, match=r"it is now called head\.rpn\.post_nms_top_k"):
        with_changes(PRESETS["dinov2-small"], {"rpn.proposals": 20})
    with pytest.raises(frcnn.FrcnnError, match="it has been removed"):
        with_changes(PRESETS["fast"], {"head.assigner.top_k": 3})


def test_the_changelog_has_every_earlier_name():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
    assert [old for old, new in upgrade._RENAMED.items() if f"| `{old}` | `{new}` |" not in changelog] == []


def test_a_part_of_the_head_changes_nothing_else():
    default = PRESETS["dinov2-small"]
    changed = with_changes(default, {"head": {"nms_iou": 0.6}})
    assert changed.model.head == msgspec.structs.replace(default.model.head, nms_iou=0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", sorted(STORED.parent.glob("*/stopped-*")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_a_stopped_run_goes_on_with_its_momentum(stored, tmp_path, capsys):
    name = stored.name
    out = shutil.copytree(stored, tmp_path / name)
    update = json.loads(stored.with_name("expected.json").read_text())["updates"][name]
    assert runs.next_update(name, program.DATA, out) == pytest.approx(update, rel=1e-3)
    with runs.stop_at(1), pytest.raises(KeyboardInterrupt):  # which leaves a checkpoint of today's format
        runs.train(name, program.DATA, out)
    detector = runs.train(name, program.DATA, out)
    assert capsys.readouterr().err.count("Going on from step") == 3
    assert json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["epoch"] == 2
    assert len(detector.detect(program.PHOTO, 0, max_detections=1)) == 1


def test_a_stopped_run_still_leaves_out_the_joined_dataset_that_it_left_out(tmp_path, caplog):
    name = next(iter(runs.STOPPED))
    out, more = shutil.copytree(STORED / name, tmp_path / name), tmp_path / "more"
    write_voc(more, {"bare": []})
    # That version recorded such an image as having no split, and did not learn from it.
    facts = [], [[], [], []], [], (more / "bare.jpg").stat().st_size
    prints = json.loads((listing := out / "frcnn-resume/data.json").read_text())
    prints[os.path.relpath(more / "bare.jpg", program.DATA)] = sha256(repr(facts).encode()).hexdigest()[:16]
    listing.write_text(json.dumps(prints))
    assert runs.next_update(name, [program.DATA, more], out) == pytest.approx(
        EXPECTED["updates"][name], rel=1e-3
    )
    assert "in no split and were left out" in caplog.text


def test_a_refused_command_leaves_an_earlier_run_as_it_was(tmp_path):
    out = shutil.copytree(STORED / "stopped-frozen", tmp_path / "run")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    write_voc(tmp_path / "more", {"new": []})
    with pytest.raises(frcnn.FrcnnError, match=r"new\.jpg is new"):
        runs.train("stopped-frozen", [program.DATA, tmp_path / "more"], out)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_an_onnx_file_of_format_2_gives_the_boxes_that_it_gave():
    stored = STORED.with_name("2354ecf")
    found = frcnn.load(stored / "model.onnx", device="cpu").detect(program.PHOTO, 0.01)[:3]
    expected = json.loads((stored / "expected.json").read_text())["onnx"]
    assert_close({"boxes": found.boxes.tolist(), "scores": found.scores.tolist()}, expected)


def test_a_folder_of_tables_keeps_its_results(tmp_path, cli):
    shutil.copy(STORED / "study.json", tmp_path)
    done = cli("tables", program.DATA, "--out", tmp_path, *runs.TABLES, *as_options(runs.FROZEN))
    assert [line.split(" | ")[1] for line in done.out.splitlines() if " | " in line] == EXPECTED["table"]
    assert "Measuring" not in done.err
