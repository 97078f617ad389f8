"""Scoring keypoints, against pycocotools."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn


def write_case(folder, seed, count, *, with_boxes=False):
    """Random truth with crowds and objects without points, and noisy results of which some tie in score."""
    rng = np.random.default_rng(seed)
    objects = []
    results = []
    for image in rng.integers(6, size=40).tolist():
        corner, sides = rng.uniform(0, 150, 2), rng.uniform(20, 160, 2)
        points = corner + rng.random((count, 2)) * sides
        flags = rng.integers(3, size=count) * (rng.random() < 0.85)
        entry = {"image_id": image, "category_id": int(rng.integers(1, 3))}
        objects.append(
            entry | {"id": len(objects) + 1, "bbox": [*corner, *sides], "area": 0.6 * sides.prod()}
        )
        objects[-1] |= {"iscrowd": int(rng.random() < 0.1), "num_keypoints": int((flags > 0).sum())}
        objects[-1]["keypoints"] = np.column_stack([points * (flags > 0)[:, None], flags]).ravel().tolist()
        for _ in range(rng.choice([0, 1, 2, 12])):
            found = np.column_stack(
                [points + rng.normal(0, rng.uniform(1, 9), (count, 2)), rng.random(count)]
            )
            results.append(entry | {"score": round(rng.random(), 2), "keypoints": found.ravel().tolist()})
            results[-1] |= {"bbox": [*corner, *sides * 1.2]} if with_boxes else {}
    categories = [{"id": n, "name": f"class {n}", "keypoints": list(map(str, range(count)))} for n in (1, 2)]
    images = [{"id": n, "file_name": f"{n}.png", "width": 320, "height": 320} for n in range(6)]
    truth = {"info": {}, "images": images, "categories": categories, "annotations": objects}
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(json.dumps(results))
    return folder / "truth.json", folder / "found.json"


@pytest.mark.parametrize(
    ("seed", "count", "given", "meant"),
    [(0, 17, None, None), (1, 17, None, None), (2, 12, None, [1 / 12] * 12), (3, 3, [0.03, 0.1, 0.05], None)],
)
def test_all_ten_figures_equal_those_of_pycocotools(seed, count, given, meant, tmp_path):
    truth, found = write_case(tmp_path, seed, count, with_boxes=seed % 2)
    oracle = COCOeval(labels := COCO(str(truth)), labels.loadRes(str(found)), "keypoints")
    oracle.params.kpt_oks_sigmas = np.array(given or meant or oracle.params.kpt_oks_sigmas)
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    scores = frcnn.evaluate(truth, found, iou_type="keypoints", sigmas=given)
    assert 0.05 < oracle.stats[0] < 0.95
    assert list(scores.summary.values()) == pytest.approx(oracle.stats.tolist(), abs=1e-9)


def test_without_a_stated_area_oks_takes_a_part_of_the_box_and_detect_lines_can_be_compared(tmp_path):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (200, 100)).save(data / "a.png")
    (data / "data.yaml").write_text("names: [cat]\nkpt_shape: [1, 3]\nkpt_oks_sigmas: [0.1]")
    (data / "a.txt").write_text("0 0.5 0.5 0.5 1 0.5 0.5 2")
    # exp(-10^2 / (2 * 0.53 * 100 * 100 * 0.2^2)) is 0.79, which passes six of the ten thresholds.
    found = {"class": "cat", "score": 0.9, "box": [50, 0, 150, 100], "keypoints": [[106, 58, 1]]}
    (lines := tmp_path / "found.jsonl").write_text(json.dumps({"image": "a.png", "detections": [found]}))
    page = tmp_path / "report.html"
    comparison = frcnn.compare(data, [lines, frcnn.read_dataset(data)], iou_type="keypoints", report=page)
    assert [scores.summary["AP"] for scores in comparison.scores.values()] == pytest.approx([0.6, 1])
    frcnn.evaluate(data, lines, iou_type="keypoints", report=page)
    assert "their similarity (OKS)" in page.read_text()


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"iou_type": "keypoints", "sigmas": [0.1, 0.1]}, "one for each of the 3 keypoints"),
        ({"iou_type": "keypoints", "protocol": "voc2007"}, "no rules for keypoints"),
        ({"sigmas": 0.1}, "add --iou-type keypoints"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, fault, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=fault):
        frcnn.evaluate(*write_case(tmp_path, 0, 3), **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("found/a.txt", "0 0.5 0.5 0.5 1 0.53 0.58 0.7 0.33 0.28 0.6 0.9"),
        ("found/a.txt", "0 0.5 0.5 0.5 1 0.53 0.58 0.7 0.33 0.28 0.6 0.9 7"),
        ("found/a.txt", "0 0.5 0.5 0.5 1 0.53 0.58 0.33 0.28 0.9"),
        (
            "found.csv",
            "filename,class,xmin,ymin,xmax,ymax,score,"
            "keypoint_tail_x,keypoint_tail_y,keypoint_nose_x,keypoint_nose_y\n"
            "a.png,cat,50,0,150,100,0.9,66,28,106,58",
        ),
    ],
)
def test_ultralytics_rows_and_our_table_give_their_boxes_and_points(name, content, tmp_path, cli):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (200, 100)).save(data / "a.png")
    config = "names: [cat]\nkpt_shape: [2, 3]\nkpt_names: {0: [nose, tail]}\nkpt_oks_sigmas: [0.1, 0.1]"
    (data / "data.yaml").write_text(config)
    (data / "a.txt").write_text("0 0.5 0.5 0.5 1 0.5 0.5 2 0.3 0.2 2")
    (tmp_path / "found").mkdir()
    (tmp_path / name).write_text(content)
    found = tmp_path / name.partition("/")[0]
    assert frcnn.evaluate(data, found).summary["AP"] == pytest.approx(1)
    # Both points are 10 pixels off, as above.
    assert frcnn.evaluate(data, found, iou_type="keypoints").summary["AP"] == pytest.approx(0.6)
    assert "give --iou-type keypoints" in " ".join(cli("evaluate", data, "--detections", found).err.split())
