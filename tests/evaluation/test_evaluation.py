import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from frcnn.evaluation.protocols import PROTOCOLS
from layouts import write_coco, write_voc
from scenes import write_results, write_truth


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


@pytest.mark.slow
@given(seed=st.integers(0, 2**31), cap=st.sampled_from([100, 100, 15, 300]))
def test_coco_agrees_with_pycocotools(seed, cap, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    paths = folder / "truth.json", folder / "detections.json"
    for path, content in zip(paths, random_coco(np.random.default_rng(seed)), strict=True):
        path.write_text(json.dumps(content))
    truth = COCO(paths[0])
    oracle = COCOeval(truth, truth.loadRes(str(paths[1])), "bbox")
    oracle.params.maxDets = [1, 10, cap]
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    precision = oracle.eval["precision"][:, :, :, 0, 2]  # its own summary looks only for a cap of 100
    oracle.stats[0] = precision[precision >= 0].mean() if (precision >= 0).any() else -1
    assert list(frcnn.evaluate(*paths, max_detections=cap).summary.values()) == pytest.approx(
        oracle.stats, abs=1e-12
    )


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
        ("a nan 1 1 10 10", "score is 'nan', not a finite"),
        ("a 0.9 1 1", "is not `image"),
    ],
)
def test_a_bad_result_is_refused_with_its_file_and_line(line, cause, three_cats, tmp_path):
    (tmp_path / "cat.txt").write_text(f"a 0.9 1 1 10 10\n{line}\n")
    with pytest.raises(frcnn.FrcnnError, match=rf"cat\.txt, line 2: .*{cause}"):
        frcnn.evaluate(three_cats, tmp_path / "cat.txt", protocol="voc2007")


@pytest.mark.parametrize("name", ["cat.txt", "found.json"])
def test_a_file_of_something_else_does_not_score_zero(name, three_cats, tmp_path):
    (tmp_path / name).write_text('// made today\n[{"image_id":"a","score":0.95}]')
    with pytest.raises(frcnn.FrcnnError, match=name):
        frcnn.evaluate(three_cats, tmp_path / name)


@pytest.fixture
def pets(tmp_path):
    """A COCO file with string image ids, category ids from 0, and no `area`, `iscrowd` or annotation id."""
    write_coco(tmp_path, {"a": [("cat", 10, 10, 35, 70), ("dog", 50, 10, 75, 70)], "b": []})
    return tmp_path / "labels.json"


def results_file(folder, content):
    (folder / "found.json").write_text(json.dumps(content))
    return folder / "found.json"


def entries(cat=0, dog=1, **changes):
    return [
        {"image_id": "a", "category_id": number, "bbox": [left, 10, 25, 60], "score": 0.9, **changes}
        for number, left in ((cat, 10), (dog, 50))
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_protocol_scores_any_dataset(protocol, pets, tmp_path):
    for found, ap in ((entries(), 1), ([], 0)):
        scores = frcnn.evaluate(pets, results_file(tmp_path, found), protocol=protocol, iou_type="bbox")
        assert next(iter(scores.summary.values())) == (1 - ap if scores.subsets else ap)


def test_an_annotation_with_the_id_zero_can_be_found(pets, tmp_path):
    truth = json.loads(pets.read_text())
    truth["annotations"] = [entry | {"id": number} for number, entry in enumerate(truth["annotations"])]
    pets.write_text(json.dumps(truth))
    assert frcnn.evaluate(pets, results_file(tmp_path, entries())).summary["AP"] == 1


def test_class_names_are_trusted_over_numbers(pets, tmp_path):
    categories = [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]
    assert frcnn.evaluate(pets, results_file(tmp_path, entries(1, 0))).summary["AP"] == 0
    named = results_file(tmp_path, {"annotations": entries(1, 0), "categories": categories})
    assert frcnn.evaluate(pets, named).summary["AP"] == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.csv", "old;new\r\nKitten;CAT\r\n"),
        ("map.json", '{"kitten": "cat"}'),
        ("map.yaml", "kitten: cat"),
    ],
)
def test_a_class_map_renames_the_detectors_classes(name, text, three_cats, cli, tmp_path):
    (tmp_path / name).write_text(text)
    (tmp_path / "kitten.txt").write_text("a 0.9 1 1 10 10\n")
    command = (
        "evaluate",
        three_cats,
        "--detections",
        tmp_path / "kitten.txt",
        "--protocol",
        "voc2010",
        "--json",
    )
    assert "classes that the dataset lacks; they were not scored: kitten" in cli(*command).err
    assert json.loads(cli(*command, "--class-map", tmp_path / name).out)["mAP"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": "z"}, "entry 2: the image 'z' is not among"),
        ({"score": float("nan")}, "entry 2 holds a number that is not finite"),
        ({"bbox": [1, 2, float("inf"), 4]}, "entry 2 holds a number that is not finite"),
        ({"bbox": [1, 2, 3]}, r"\[2\]\.bbox"),
    ],
)
def test_a_bad_coco_result_is_refused_with_its_entry(change, cause, pets, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=rf"found\.json.*{cause}"):
        frcnn.evaluate(pets, results_file(tmp_path, entries() + entries(**change)))


@pytest.mark.parametrize("extra", [{}, {"mask": {"size": [1, 2]}, "note": "},{"}])
def test_a_long_results_file_reads_the_same_wherever_it_is_cut(extra, pets, tmp_path, monkeypatch):
    found = [entry | {"score": n / 50} | (extra if n > 20 else {}) for n in range(40) for entry in entries()]
    for size in (0, 333, 10**6):
        monkeypatch.setattr("frcnn.data.files._PIECE_BYTES", size)
        curve = frcnn.evaluate(pets, results_file(tmp_path, found)).curves["dog"]
        assert curve.scores.tolist() == [n / 50 for n in reversed(range(40))]


def test_the_iou_and_the_threshold_can_be_chosen():
    truth = [{"boxes": [[0, 0, 10, 10], [20, 0, 30, 10]], "labels": ["cat", "cat"]}]
    found = [{"boxes": [[0, 0, 10, 6], [20, 0, 30, 10]], "labels": ["cat", "cat"], "scores": [0.4, 0.8]}]
    for options, ap in (
        ({"iou": 0.6}, 1),
        ({"iou": 0.61}, 0.5),
        ({"threshold": 0.4}, 1),
        ({"threshold": 0.5}, 0.5),
    ):
        assert frcnn.evaluate_arrays(truth, found, protocol="voc2010", **options).summary["mAP"] == ap


CROWD = {"boxes": np.arange(300)[:, None] * [9, 0, 9, 0] + [0, 0, 6, 6], "labels": np.zeros(300, int)}
ALL_FOUND = CROWD | {"scores": np.linspace(0.9, 0.5, 300)}


def test_the_cap_makes_room_for_a_crowded_image(cli, tmp_path):
    summary = frcnn.evaluate_arrays([CROWD], [ALL_FOUND]).summary
    assert (summary["AP"], summary["AR600"], summary["AR100"]) == pytest.approx((1, 1, 1 / 3))
    truth = write_truth(tmp_path / "truth.json", [CROWD], ["cat"])
    found = write_results(tmp_path / "found.json", [ALL_FOUND])
    done = cli("evaluate", truth, "--detections", found, "--json", "--report", tmp_path / "report.html")
    assert json.loads(done.out)["summary"] == summary
    assert "up to 600 detections count" in done.err
    assert "--max-detections 600" in (tmp_path / "report.html").read_text("utf-8")
    assert [scores.summary for scores in frcnn.compare(truth, [found, found]).scores.values()] == [
        summary
    ] * 2


@pytest.mark.parametrize("options", [{"protocol": "coco"}, {"max_detections": 100}])
def test_a_cap_that_is_asked_for_stays(options, caplog):
    # A recall of a third reaches 34 of the 101 points.
    assert frcnn.evaluate_arrays([CROWD], [ALL_FOUND], **options).summary["AP"] == pytest.approx(34 / 101)
    assert "300 objects of one class" in caplog.text


def test_cocos_cap_stays_where_the_truth_is_within_it():
    truth = {key: values[:100] for key, values in CROWD.items()}
    found = CROWD | {"scores": ALL_FOUND["scores"][::-1]}  # so the 100 best are all false
    assert frcnn.evaluate_arrays([truth], [found]).summary["AP"] == 0


def test_windows_by_hand(cli, tmp_path):
    rows = [(1, 9), (1, 7), (1, 5), (1, 1), (0, 7), (0, 3), *[(0, 0)] * 8]
    (tmp_path / "windows.csv").write_text("label,score\n" + "".join(f"{a},{b}\n" for a, b in rows))
    printed = json.loads(cli("evaluate", tmp_path / "windows.csv", "--protocol", "fppw", "--json").out)
    assert (printed["miss_rate_at_fppw"]["1e-04"], printed["miss_rate_at_fppw"]["1e-01"]) == (3 / 4, 1 / 4)
    assert printed["curve"]["false_positives_per_window"] == [0, 0.1, 0.1, 0.2, 0.2, 1]
