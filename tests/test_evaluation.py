import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from layouts import write_voc


def random_coco(rng):
    """Truth and detections on a coarse grid, so that overlaps and scores often tie."""

    def entry():
        box = (rng.integers([0, 0, 1, 1], [5, 5, 8, 8]) * 16).tolist()
        return {"image_id": int(rng.choice(ids)), "category_id": int(rng.choice([3, 7, 8])), "bbox": box}

    ids = rng.permutation(50)[: rng.integers(1, 7)].tolist()
    objects = [
        entry() | {"id": n + 1, "iscrowd": int(rng.random() < 0.15)} for n in range(rng.integers(1, 40))
    ]
    for found in objects:
        found["area"] = found["bbox"][2] * found["bbox"][3] * rng.choice([1, 0.5])
    truth = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in ids],
        "categories": [{"id": number, "name": f"class {number}"} for number in (8, 3, 7, 9)],
        "annotations": objects,
    }
    detections = [entry() for _ in range(rng.choice([1, 20, 500]))]
    for found in objects[::2] + objects[::3]:
        box = (found["bbox"] + 4 * rng.integers(-1, 2, 4)).tolist()
        detections.append({"image_id": found["image_id"], "category_id": found["category_id"], "bbox": box})
    return truth, [found | {"score": round(rng.random(), 1)} for found in detections]


@given(seed=st.integers(0, 2**31))
def test_coco_agrees_with_pycocotools(seed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    paths = folder / "truth.json", folder / "detections.json"
    for path, content in zip(paths, random_coco(np.random.default_rng(seed)), strict=True):
        path.write_text(json.dumps(content))
    truth = COCO(paths[0])
    oracle = COCOeval(truth, truth.loadRes(str(paths[1])), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert list(frcnn.evaluate(*paths).summary.values()) == pytest.approx(oracle.stats, abs=1e-12)


@pytest.fixture
def three_cats(tmp_path):
    cats = [("cat", left, 0, left + 10, 10) for left in (0, 20, 40)]
    write_voc(tmp_path / "data", {"a": [*cats, ("cat", 60, 0, 70, 10, "difficult")]})
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("protocol", "expected"),
    # Hit, duplicate, hit: precision is 1 up to a recall of 1/3, and 2/3 up to a recall of 2/3.
    [("voc2007", (4 * 1 + 3 * 2 / 3) / 11), ("voc2010", 1 / 3 + 1 / 3 * 2 / 3)],
)
def test_voc_by_hand(protocol, expected, three_cats, tmp_path):
    on_the_difficult_one = "a 0.95 61 1 70 10\na 0.85 61 1 70 10\n"
    results = tmp_path / "comp4_det_test_cat.txt"
    results.write_text(f"{on_the_difficult_one}a 0.9 1 1 10 10\na 0.8 2 1 10 10\na 0.7 21 1 30 10\n")
    assert frcnn.evaluate(three_cats, results, protocol=protocol).summary["mAP"] == pytest.approx(expected)


def test_no_detections_score_zero(few_shapes, tmp_path):
    (tmp_path / "none.json").write_text("[]")
    assert frcnn.evaluate(few_shapes, tmp_path / "none.json", split="train").summary["AP"] == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b 0.9 1 1 10 10", "'b' is not among"),
        ("a nan 1 1 10 10", "is not `image"),
        ("a 0.9 1 1", "is not `image"),
    ],
)
def test_a_bad_result_is_refused_with_its_file_and_line(line, cause, three_cats, tmp_path):
    (tmp_path / "cat.txt").write_text(f"a 0.9 1 1 10 10\n{line}\n")
    with pytest.raises(frcnn.FrcnnError, match=rf"cat\.txt, line 2: .*{cause}"):
        frcnn.evaluate(three_cats, tmp_path / "cat.txt", protocol="voc2007")


@pytest.mark.parametrize("case", [".", "edge"])
@pytest.mark.parametrize("protocol", ["coco", "voc2007", "voc2010"])
def test_the_cases_that_the_official_tools_scored(protocol, case, shared, cli, monkeypatch):
    is_coco = protocol == "coco"
    folder = shared / "conformance" / ("coco" if is_coco else "voc") / case
    monkeypatch.chdir(folder)
    truth, detections = ("instances.json", "detections.json") if is_coco else (".", "results")
    printed = json.loads(
        cli("evaluate", truth, "--detections", detections, "--protocol", protocol, "--json").out
    )
    expected = json.loads((folder / "expected.json").read_text())["results"]
    assert_holds(printed, expected if is_coco else expected[protocol])


def assert_holds(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value)
    else:
        assert actual == pytest.approx(expected, abs=1e-9)
