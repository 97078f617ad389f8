"""Scoring masks, with pycocotools as the oracle."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from blobs import bbox_of, blob, decoded, encoded, star, uncompressed

WIDTH, HEIGHT = 200, 150


def random_case(rng):
    """Truth with crowds, holes, several parts and empty masks, and detections of every quality."""
    size, truth, found = (WIDTH, HEIGHT), [], []
    for image in rng.integers(6, size=24).tolist():
        kind, where = rng.integers(8), {"image_id": image, "category_id": int(rng.integers(1, 3))}
        mask = blob(rng, *size) & (kind != 0)
        segmentation = uncompressed(mask) if kind < 3 else encoded(mask)
        if kind > 4:
            mask = decoded(segmentation := [star(rng, *size) for _ in range(kind - 4)], *size)
        marks = {"area": float(mask.sum() * rng.uniform(0.8, 1.2)), "iscrowd": int(kind in (1, 3))}
        truth.append(
            {"id": len(truth) + 1, "segmentation": segmentation, "bbox": bbox_of(mask), **marks, **where}
        )
        for _ in range(rng.integers(4)):
            guess = np.roll(mask, rng.integers(-2, 3, 2), (0, 1)) & ~(blob(rng, *size) & (rng.random() < 0.5))
            guess = [guess, guess, guess, blob(rng, *size), guess & False][rng.integers(5)]
            found.append({"segmentation": encoded(guess), "score": int(rng.integers(1, 20)) / 20, **where})
    images = [{"id": n, "file_name": f"{n}.png", "width": WIDTH, "height": HEIGHT} for n in range(7)]
    categories = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    return {"info": {}, "images": images, "categories": categories, "annotations": truth}, found


def write(folder, truth, found):
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(json.dumps(found))
    return folder / "truth.json", folder / "found.json"


def as_lines(found):
    for image in range(7):
        detections = [
            {
                "class": "ab"[e["category_id"] - 1],
                "score": e["score"],
                "box": [0, 0, 9, 9],
                "mask": e["segmentation"],
            }
            for e in found
            if e["image_id"] == image
        ]
        yield json.dumps(
            {"image": f"{image}.png", "width": WIDTH, "height": HEIGHT, "detections": detections}
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_figures_are_those_of_pycocotools(seed, tmp_path):
    content, entries = random_case(np.random.default_rng(seed))
    truth, found = write(tmp_path, content, entries)
    oracle = COCOeval(coco := COCO(truth), coco.loadRes(str(found)), "segm")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    (lines := tmp_path / "found.jsonl").write_text("\n".join(as_lines(entries)))
    for results in (found, lines):
        figures = frcnn.evaluate(truth, results, iou_type="segm").summary
        assert list(figures.values()) == pytest.approx(oracle.stats, abs=1e-9)


@pytest.fixture
def case():
    return random_case(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "12"}}, "runs do not add up"),
        ({"segmentation": encoded(np.ones((WIDTH, HEIGHT)))}, "entry 0 does not have the size of"),
        ({"segmentation": None}, "results file with masks"),
    ],
)
def test_a_mask_that_cannot_be_scored_is_refused(change, message, case, cli, tmp_path):
    case[1][0] |= change
    truth, found = write(tmp_path, *case)
    result = cli("evaluate", truth, "--detections", found, "--iou-type", "segm")
    assert (result.status, message in result.err, "found.json" in result.err) == (1, True, True)


def test_boxes_are_never_scored_in_place_of_masks(case, few_shapes, detector, cli, tmp_path):
    truth, found = write(tmp_path, *case)
    line = {"image": "0.png", "detections": [{"class": "a", "score": 1, "box": [0, 0, 9, 9]}]}
    (lines := tmp_path / "boxes.jsonl").write_text(json.dumps(line))
    for arguments, options, message in [
        ((truth, lines), {}, "without masks"),
        ((few_shapes, detector), {}, "has no outlines"),
        ((truth, found), {"protocol": "caltech"}, "rules are about boxes"),
        ((truth, found), {"iou_type": "mask"}, "must be bbox"),
    ]:
        with pytest.raises(frcnn.FrcnnError, match=message):
            frcnn.evaluate(*arguments, **{"iou_type": "segm"} | options)


def test_what_has_only_a_box_is_neither_missed_nor_makes_a_false_positive(case, tmp_path, caplog):
    square, other = np.zeros((2, HEIGHT, WIDTH), bool)
    square[10:50, 10:50] = other[80:100, 80:120] = True
    case[0]["annotations"] = [
        {"image_id": 0, "category_id": 1, "bbox": bbox_of(square), "segmentation": encoded(square)},
        {"image_id": 0, "category_id": 1, "bbox": [70, 70, 60, 60]},
        {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]},
    ]
    found = [
        {"image_id": image, "category_id": 1, "segmentation": encoded(mask), "score": score}
        for image, mask, score in [(0, other, 0.9), (1, other, 0.8), (0, square, 0.7)]
    ]
    scores = frcnn.evaluate(*write(tmp_path, case[0], found), iou_type="segm", report=tmp_path / "r.html")
    assert "Left out: 1 image with boxes but no outlines." in (tmp_path / "r.html").read_text("utf-8")
    assert (scores.images, scores.summary["AP"]) == (6, pytest.approx(1))
    assert "1 objects have no outline" in caplog.text


def test_masks_get_a_report_and_a_comparison(case, cli, tmp_path):
    truth, found = write(tmp_path, *case)
    for number in range(7):
        Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / f"{number}.png")
    command = "evaluate", truth, "--detections", found, "--iou-type", "segm", "--report"
    assert json.loads(cli(*command, tmp_path / "one.html", "--json").out)["iou_type"] == "segm"
    assert "The masks in 7 images" in cli(*command, tmp_path / "two.html", "--detections", found).out
    assert all("Masks are scored" in (tmp_path / name).read_text() for name in ("one.html", "two.html"))


def test_each_false_positive_is_drawn_with_its_own_mask(case, tmp_path):
    """Two detectors give one box and one score to different masks: the box's left third, and its right."""
    left, right, true = np.zeros((3, HEIGHT, WIDTH), bool)
    left[40:100, 40:60] = right[40:100, 80:100] = true[120:, 170:] = True
    where = {"image_id": 0, "category_id": 1}
    case[0]["annotations"] = [where | {"bbox": bbox_of(true), "segmentation": encoded(true)}]
    truth, _ = write(tmp_path, *case)
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "0.png")
    for name, mask in (("a", left), ("b", right)):
        entry = where | {"bbox": [40, 40, 60, 60], "segmentation": encoded(mask), "score": 0.9}
        (tmp_path / f"{name}.json").write_text(json.dumps([entry]))
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    frcnn.compare(truth, files, iou_type="segm", report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")

    def red_columns(letter):
        jpeg = re.search(f'"false in {letter}">.*?base64,([^"]*)', page, re.DOTALL)[1]
        crop = np.asarray(Image.open(io.BytesIO(base64.b64decode(jpeg))))
        return np.flatnonzero((crop[..., 0] > 100).any(axis=0)) / crop.shape[1]

    assert red_columns("A").max() < 0.5 < red_columns("B").min()
