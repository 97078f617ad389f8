"""Scoring rotated boxes."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.structures.corners import envelopes, rotated_iou
from harbours import rectangle, write_dota_case, write_harbours

# The APs of plane and ship by `dota_evaluation_task1.py` of DOTA's devkit, for each seed.
BY_THE_DEVKIT = [
    (0.5606060606060606, 0.5974650349650348),
    (0.5477272727272727, 0.6848484848484847),
    (0.3969696969696969, 0.5896103896103897),
]
SQUARE = rectangle(0, 0, 2, 2, 0)


@pytest.mark.parametrize("seed", range(3))
def test_the_dota_protocol_gives_the_devkits_figures(seed, tmp_path):
    write_dota_case(tmp_path, seed)
    scores = frcnn.evaluate(tmp_path / "labelTxt", tmp_path / "results", protocol="dota")
    figures = [scores.per_class[name]["mAP"] for name in ("plane", "ship")]
    assert figures == pytest.approx(BY_THE_DEVKIT[seed], abs=1e-9)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (rectangle(0, 0, 2, 2, 45), 2**-0.5),  # they share a regular octagon
        (SQUARE[::-1], 1),
        (rectangle(2, 0, 2, 2, 0), 0),
        (np.array([[-1, -1], [1, -1], [1, 1], [1, 1]]), 0.5),
        (rectangle(0, 0, 2, 0, 30), 0),
        (np.zeros((4, 2)), 0),
        (SQUARE[[0, 2, 1, 3]], 0),
    ],
)
def test_overlaps_by_hand_with_degenerate_boxes(other, expected):
    assert rotated_iou(SQUARE[None], other[None]) == pytest.approx([expected])


def detections(corners, path):
    count = len(corners)
    columns = envelopes(corners), np.linspace(0.9, 0.5, count), np.zeros(count, int)
    return frcnn.Detections(*columns, ("ship",), 160, 120, path, corners=corners)


def test_dota_needs_more_than_half_and_a_crossed_box_is_right_only_when_upright(tmp_path):
    Image.new("RGB", (160, 120)).save(photo := tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0 40 0 40 20 0 20 ship 0")
    half = [detections(rectangle(10, 10, 20, 20, 0)[None], photo)]
    assert frcnn.evaluate(tmp_path, half, protocol="dota").summary["mAP"] == 0
    assert frcnn.evaluate(tmp_path, half, iou_type="rotated").summary["AP50"] == 1
    (tmp_path / "a.txt").write_text(" ".join(map(str, rectangle(60, 60, 80, 8, 45).ravel())) + " ship 0")
    crossed = [detections(rectangle(60, 60, 80, 8, -45)[None], photo)]
    assert frcnn.evaluate(tmp_path, crossed).summary["AP"] == pytest.approx(1)
    assert frcnn.evaluate(tmp_path, crossed, iou_type="rotated").summary["AP50"] == 0


def test_stored_results_keep_their_corners_and_can_be_compared_in_a_report(tmp_path):
    frcnn.write_dataset(write_harbours(tmp_path / "harbours", val=6), tmp_path / "data", "coco")
    data = frcnn.read_dataset(tmp_path / "data")
    found = [detections(image.corners[:2] + np.array([2, 0]), image.path) for image in data]
    (lines := tmp_path / "found.jsonl").write_text("".join(json.dumps(one.to_dict()) + "\n" for one in found))
    frcnn.write_detections(found, tmp_path / "dota", "dota-results")
    frcnn.write_detections(found, tmp_path / "coco", "coco-results", benchmark=data)
    with (table := tmp_path / "found.csv").open("w", newline="") as file:
        records = [record for one in found for record in one.to_records()]
        csv.writer(file).writerows([records[0].keys(), *(record.values() for record in records)])
    sources = [found, lines, table, tmp_path / "dota", tmp_path / "coco"]
    page = tmp_path / "report.html"
    comparison = frcnn.compare(data, sources, iou_type="rotated", report=page)
    (ap,) = {scores.per_class["ship"]["AP"] for scores in comparison.scores.values()}
    assert 0.2 < ap < 0.9
    assert "Rotated boxes are scored" in page.read_text()
    upright = [frcnn.Detections(one.boxes, one.scores, one.labels, one.classes, 160, 120) for one in found]
    with pytest.raises(frcnn.FrcnnError, match="without rotated boxes"):
        frcnn.evaluate(data, upright, protocol="dota")


def test_scoring_rotated_boxes_against_upright_labels_gets_a_warning(tmp_path, caplog):
    Image.new("RGB", (160, 120)).save(photo := tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "classes.txt").write_text("ship")
    frcnn.evaluate(tmp_path, [detections(rectangle(80, 60, 32, 24, 30)[None], photo)], iou_type="rotated")
    assert "has only upright boxes" in caplog.text
