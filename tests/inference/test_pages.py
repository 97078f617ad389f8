"""Detecting in a TIFF of several pages."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

import frcnn
from clips import RED, ColourBackend, colour_detector, picture_of
from frcnn.cli.options import ModelOptions
from frcnn.config.spec import InputSpec

ZONE = "0,0,192,0,192,128,0,128"


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def write_stack(*centres):
    tifffile.imwrite("in/stack.tif", [picture_of((RED, x, 60)) for x in centres], photometric="rgb")


def test_every_page_in_a_folder_of_photos_is_reported_drawn_and_cropped(cli):
    write_stack(20, 160, 90)
    Image.fromarray(picture_of((RED, 50, 60))).save("in/z.tif")
    for _ in range(2):  # the second run may replace the files of the first
        done = cli("detect", "in", "--json", "--out", "drawn", "--crops", "crops")
        assert done.status == 0
    lines = map(json.loads, done.out.splitlines())
    assert [
        (Path(line["image"]).name, line.get("frame"), line["detections"][0]["box"][0]) for line in lines
    ] == [
        ("z.tif", None, 42),
        ("stack.tif", 0, 12),
        ("stack.tif", 1, 152),
        ("stack.tif", 2, 82),
    ]
    assert len(list(Path("crops/red").iterdir())) == 4
    with Image.open("drawn/stack.tif") as drawn:
        for page, x in zip(ImageSequence.Iterator(drawn), (20, 160, 90), strict=True):
            changed = (np.asarray(page) != picture_of((RED, x, 60))).any(axis=2)
            assert np.flatnonzero(changed[62]).mean() == pytest.approx(x, abs=2)  # the box's two sides


def test_pages_are_stills_unless_they_are_tracked(cli):
    write_stack(20, 160, 90)
    said = cli("detect", "in", "--zone", ZONE).out
    assert (said.count("zone 1: 1 red"), "stack.tif, page 3: 1 red" in said, "Distinct" in said) == (
        3,
        True,
        False,
    )
    write_stack(20, 24, 28)
    done = cli("detect", "in", "--track", "--format", "csv")
    rows = [(row["frame"], row["time"], row["id"]) for row in csv.DictReader(done.out.splitlines())]
    assert rows == [("0", "", "1"), ("1", "", "1"), ("2", "", "1")]
    assert "stack.tif: 1 red" in done.err


def test_labels_and_a_copy_of_one_picture_are_refused(cli):
    write_stack(20, 24)
    assert "has several frames or pages" in cli("detect", "in", "--format", "coco", "--out", "labels").err
    assert "is drawn as .tif" in cli("detect", "in", "--out", "a.jpg").err
    assert "is an input" in cli("detect", "in", "--out", "in").err
    for out, cause in [("a.mp4", "is drawn as .tif"), ("in/stack.tif", "is an input")]:
        with pytest.raises(frcnn.FrcnnError, match=cause):
            next(colour_detector().detect_video("in/stack.tif", out=out))


@pytest.mark.parametrize(("pixel_range", "scores"), [(None, [1, 0.8]), ((7500, 7750), [0.8, 0.64])])
def test_deep_pages_share_one_scale_which_is_the_models_if_it_has_one(pixel_range, scores, monkeypatch):
    monkeypatch.setattr(ColourBackend, "input", InputSpec(long_side=192, pixel_range=pixel_range))
    pages = [7500 + picture_of((RED, 20, 60, warmth)).astype(np.uint16) for warmth in (200, 9, 160)]
    tifffile.imwrite("deep.tif", pages, photometric="rgb")
    results = list(colour_detector().detect_video("deep.tif", every=2))
    assert [found.frame for found in results] == [0, 2]
    assert [found.scores[0] for found in results] == pytest.approx(scores, abs=0.01)
