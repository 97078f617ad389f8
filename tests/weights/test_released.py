"""What was written against commit fc42612, or by it, still works. See `stored/fc42612/make.py`."""

import contextlib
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
from frcnn.config.changes import in_current_names, with_changes
from frcnn.config.presets import PRESETS, Preset, without_edge_head
from frcnn.config.published import DETECTRON2, TORCHVISION
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.structures.boxes import iou
from layouts import write_voc
from shapes import as_options

STORED = Path(__file__).parents[1] / "stored/fc42612"
EXPECTED = json.loads((STORED / "expected.json").read_text())
# The default preset may improve, and this takes back all that it has gained.
AS_RELEASED = without_edge_head(PRESETS["dinov2-small"]) | {"min_validation_images": 0, "patience": 0}
RELEASED_PRESETS = PRESETS | {"dinov2-small": with_changes(PRESETS["dinov2-small"], AS_RELEASED)}
# These defaults have become None, which chooses them for the model or the data, as the changelog says.
NOW_CHOSEN = ("threshold=0.5", "threshold=0.25", "protocol='coco'")
# Another value for each setting that is neither a flag nor a number.
OTHER_VALUES = {
    "input.rounding": "down",
    "backbone.architecture": "resnet34",
    "backbone.weights": "mine.safetensors",
    "backbone.layers": [4],
    "neck.kind": "pyramid",
    "neck.dilations": [3],
    "anchors.sizes": [[8]],
    "anchors.ratios": [1],
    "anchors.rounding": "corners",
    "rpn.box_loss.kind": "giou",
    "rpn.box_loss.per": "sample",
    "rpn.own": "neck",
    "pooler.kind": "align",
    "head.kind": "normed",
    "head.box_loss.kind": "giou",
    "head.box_loss.per": "positive",
    "proposals.method": "windows",
    "proposals.path": "boxes.jsonl",
    "cache.folder": "features",
    "scheme": "joint",
    "optimiser": "adamw",
}


def leaves(tree, prefix=""):
    """Each value in nested dictionaries, by its dotted name."""
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        name: leaf for key, value in tree.items() for name, leaf in leaves(value, f"{prefix}{key}.").items()
    }


def plain(settings):
    return json.loads(msgspec.json.encode(settings))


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
    gone = [
        f"{name}: {part}"
        for name, parts in EXPECTED["surface"].items()
        for part in parts
        if part not in surface[name] and part not in NOW_CHOSEN
    ]
    assert gone == []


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
    migrated = {
        "model": in_current_names(stored["model"], ModelSpec),
        "recipe": in_current_names(stored["recipe"], Recipe),
    }
    assert msgspec.convert(migrated, Preset) == RELEASED_PRESETS[name]


@pytest.mark.parametrize("name", EXPECTED["published"])
def test_an_imported_design_means_what_it_did(name):
    migrated = in_current_names(EXPECTED["published"][name], ModelSpec)
    today = (TORCHVISION | DETECTRON2)[name]
    assert not today.head.mask_head.enabled  # its other settings wait for a checkpoint that has masks
    assert msgspec.convert(migrated, ModelSpec) == with_changes(today, {"head.mask_head": {}})


def fields_changed(changes):
    before, after = (
        leaves(plain(preset)) for preset in (PRESETS["vgg16"], with_changes(PRESETS["vgg16"], changes))
    )
    return {name: value for name, value in after.items() if before.get(name) != value}


def test_every_setting_still_changes_one_field_of_its_own():
    stored, fields = EXPECTED["presets"]["vgg16"], []
    for name, value in leaves(stored["model"] | stored["recipe"]).items():
        if name == "neck.extra_level":  # which needs anchors for that level
            assert fields_changed({name: True, "anchors.sizes": [[8], [16]]})["model.neck.extra_level"]
            continue
        if name in OTHER_VALUES or isinstance(value, bool):
            others = [OTHER_VALUES.get(name, not value)]
        else:  # the first that is in the setting's range
            others = [other for other in (64, 2, 3, 0.375) if other != value]
        for other in others:
            with contextlib.suppress(frcnn.FrcnnError):
                ((field, given),) = fields_changed({name: other}).items()
                assert given == {"pyramid": "fpn", "normed": "mlp_norm"}.get(str(other), other)
                fields.append(field)
                break
        else:
            pytest.fail(f"{name} takes none of {others}")
    assert len(set(fields)) == len(fields) > 80


def test_a_whole_group_still_takes_the_place_of_the_old_one():
    paper, default = EXPECTED["presets"]["vgg16"], EXPECTED["presets"]["dinov2-small"]
    small = RELEASED_PRESETS["dinov2-small"]
    assert with_changes(small, paper["model"] | paper["recipe"]) == PRESETS["vgg16"]
    assert with_changes(PRESETS["vgg16"], default["model"] | default["recipe"]) == small
    # What a group leaves out goes back to its default, also where it has since moved to another group.
    changed = with_changes(
        PRESETS["vgg16"], {"rpn.uses_scores": False, "rpn": {}, "head": {"width": 256}}
    ).model.head
    usual = small.model.head
    assert msgspec.structs.replace(changed, anchors=usual.anchors, pooler=usual.pooler) == usual


@pytest.mark.parametrize("name", runs.STOPPED)
def test_a_stopped_run_goes_on_with_its_momentum(name, tmp_path, capsys):
    out = shutil.copytree(STORED / name, tmp_path / name)
    assert runs.next_update(name, program.DATA, out) == pytest.approx(EXPECTED["updates"][name], rel=1e-3)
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


def test_a_folder_of_tables_keeps_its_results(tmp_path, cli):
    shutil.copy(STORED / "study.json", tmp_path)
    done = cli("tables", program.DATA, "--out", tmp_path, *runs.TABLES, *as_options(runs.FROZEN))
    assert [line.split(" | ")[1] for line in done.out.splitlines() if " | " in line] == EXPECTED["table"]
    assert "Measuring" not in done.err
