import html
import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import frcnn
from frcnn.evaluation.protocols import PROTOCOLS
from layouts import write_voc, write_yolo
from scenes import few_resamples, random_detections, random_truth


def square(place, shift=0):
    return [20 * place + shift, 0, 20 * place + shift + 10, 10]


def diagnosis(truth, found, protocol="voc2010", **options):
    """Of one image. Objects are (name, box), and detections (name, box, score)."""
    objects = dict(zip(("labels", "boxes"), zip(*truth, strict=True), strict=True))
    detections = dict(zip(("labels", "boxes", "scores"), zip(*found, strict=True), strict=True))
    return frcnn.evaluate_arrays(
        [objects], [detections], protocol=protocol, diagnose=True, **options
    ).diagnosis


CATS = [("cat", square(0)), ("cat", square(1))]
FIRST, SECOND = ("cat", square(0), 0.9), ("cat", square(1), 0.7)


@pytest.mark.parametrize(
    ("kind", "truth", "found", "cost"),
    [
        # Hit, false, hit has an AP of (1 + 2/3) / 2.
        ("duplicate", CATS, [FIRST, ("cat", square(0, 1), 0.8), SECOND], 1 / 6),
        ("background", CATS, [FIRST, ("cat", square(5), 0.8), SECOND], 1 / 6),
        ("loose box", CATS, [FIRST, ("cat", square(1, 6), 0.8)], 1 / 2),
        ("missed", CATS, [FIRST], 1 / 2),
        # The cats' AP rises from a half to 1, and the dog's stays 1.
        (
            "wrong class",
            [*CATS, ("dog", square(2))],
            [FIRST, ("dog", square(2), 0.9), ("dog", square(1), 0.8)],
            1 / 4,
        ),
    ],
)
def test_each_kind_of_error_is_told_apart_and_costed(kind, truth, found, cost):
    errors = diagnosis(truth, found, threshold=0.5).errors
    assert errors.pop(kind) == (1, pytest.approx(cost))
    assert set(errors.values()) == {(0, 0)}


def test_the_confusion_matrix_by_hand():
    truth = [*CATS, ("dog", square(2)), ("dog", square(3))]
    found = [
        FIRST,
        ("dog", square(1), 0.8),
        ("cat", square(7), 0.8),
        ("dog", square(2), 0.6),
        ("dog", square(3), 0.1),
    ]
    expected = {("cat", "cat"): 1, ("cat", "dog"): 1, (None, "cat"): 1, ("dog", "dog"): 1, ("dog", None): 1}
    assert diagnosis(truth, found, threshold=0.5).confusion == expected


def test_the_best_threshold_and_the_sizes_by_hand():
    large = ("cat", [200, 0, 300, 100])
    result = diagnosis([*CATS, large], [FIRST, SECOND, ("cat", square(5), 0.3)])
    assert result.overall == pytest.approx((0.7, 1, 2 / 3, 4 / 5))
    assert result.by_size == {"small": (2, 1), "large": (1, 0)}
    assert [miss.box for miss in result.misses] == [tuple(large[1])]
    assert [example.score for example in result.false_positives] == [0.3]


def test_the_interval_of_a_coin_toss_is_the_binomial_one():
    count = 400  # every other image's object is found, so the AP is the share of those in the sample
    truth = [{"boxes": [square(0)], "labels": [0]}] * count
    found = [truth[0] | {"scores": [0.9]}, {"boxes": [], "labels": [], "scores": []}] * (count // 2)
    interval = frcnn.evaluate_arrays(truth, found, protocol="voc2010", diagnose=True).diagnosis.interval
    assert interval == pytest.approx(0.5 + np.array([-1, 1]) * 1.96 * math.sqrt(0.25 / count), abs=0.012)


@pytest.mark.parametrize("protocol", ["coco", "caltech"])
@pytest.mark.parametrize(("objects", "detections"), [(0, 0), (0, 1), (1, 0)])
def test_a_report_needs_neither_objects_nor_detections(objects, detections, protocol, tmp_path):
    truth = {"boxes": [[10, 10, 40, 90]] * objects, "labels": [0] * objects}
    found = {"boxes": [[10, 10, 40, 90]] * detections, "labels": [0] * detections, "scores": [1] * detections}
    frcnn.evaluate_arrays([truth], [found], protocol=protocol, report=tmp_path / "report.html")
    assert "nan" not in (tmp_path / "report.html").read_text("utf-8").split()


@few_resamples
@pytest.mark.parametrize(
    ("name", "row", "options", "advice"),
    [
        ("kitten", "a 0.9 1 1 10 10", {}, "not the dataset's: kitten. Rename them with <code>--class-map"),
        ("cat", "a 0.9 1 1 10 10", {"threshold": 0.95}, "None reaches <code>--threshold 0.95"),
        ("cat", "a 0.9 50 50 70 70", {}, "No detection is right, so there is no best threshold"),
    ],
)
def test_a_score_of_zero_is_explained(name, row, options, advice, tmp_path):
    write_voc(tmp_path / "data", {"a": [("cat", *square(0))]})
    (found := tmp_path / f"{name}.txt").write_text(row)
    frcnn.evaluate(tmp_path / "data", found, report=tmp_path / "report.html", **options)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert advice in page
    assert "At a score" not in page


def test_the_report_repeats_the_warnings(tmp_path, caplog):
    truth = {"boxes": [square(0), square(1)], "labels": [0, 0]}
    _, page = report(tmp_path, [truth], [truth | {"scores": [1, 1]}], max_detections=1)
    assert "an image holds 2 objects" in caplog.messages[0]
    assert caplog.messages[0] in page


@few_resamples
@pytest.mark.parametrize("detectors", [1, 2])
def test_the_page_tells_of_labels_that_were_dropped(detectors, cli, tmp_path):
    write_yolo(tmp_path / "data", {"a": [("cat", *square(0))]})
    with (tmp_path / "data/a.txt").open("a") as labels:
        labels.write("0 0.5 0.5\n")
    (found := tmp_path / "cat.txt").write_text("a 0.9 1 1 10 10")
    page = tmp_path / "report.html"
    done = cli("evaluate", tmp_path / "data", *["--detections", found] * detectors, "--report", page)
    warning = re.search("warning: (.*line 2.*)", done.err)[1]
    assert warning in html.unescape(page.read_text("utf-8"))


def test_a_wrong_class_on_an_object_that_was_also_found_is_a_confusion():
    truth, found = [CATS[0], ("dog", square(2))], [FIRST, ("dog", square(0), 0.8), ("dog", square(2), 0.7)]
    result = diagnosis(truth, found, threshold=0.5)
    assert result.errors["wrong class"].number == 1
    assert result.confusion == {("cat", "cat"): 1, ("cat", "dog"): 1, ("dog", "dog"): 1}


def test_boxes_that_pass_only_the_lower_ious_cost_as_loose_boxes():
    # An IoU of 0.72 passes five of the ten thresholds.
    result = diagnosis(CATS[:1], [("cat", [0, 0, 10, 7.2], 0.9)], "coco")
    assert result.errors["loose box"] == (0, pytest.approx(0.5))
    assert result.imprecise == (1, pytest.approx(0.5))


def test_only_a_right_detection_under_the_threshold_would_mend_a_miss():
    truth = [("cat", square(place)) for place in range(3)]
    false = [("cat", square(place), 0.5) for place in range(5, 15)]
    result = diagnosis(truth, [FIRST, *false, ("cat", square(1), 0.2), ("cat", square(2, 6), 0.1)])
    assert (result.overall.threshold, result.errors["missed"].number, result.found_below) == (0.9, 2, 1)


def test_two_kinds_share_what_only_mending_both_gains():
    # False, hit, and a miss has an AP of 1/4. Mending either alone gives 1/2, and mending both gives 1.
    errors = diagnosis(CATS, [("cat", square(5), 0.95), FIRST]).errors
    assert (errors["background"].cost, errors["missed"].cost) == pytest.approx((3 / 8, 3 / 8))


def scene(seed, classes):
    rng = np.random.default_rng(seed)
    truth = random_truth(rng, classes, images=8)
    for objects in truth:
        objects["crowd"], objects["difficult"] = rng.random((2, len(objects["labels"]))) < 0.08
    return truth, random_detections(rng, truth, classes)


def rows(page, table):
    """The texts of a table's cells, without its header."""
    body = re.search(rf'id="{table}">.*?</thead>(.*?)</table>', page, re.DOTALL)[1]
    return [
        [cell.strip() for cell in re.findall(r"<t[hd][^>]*>(?:<a[^>]*>)?([^<]*)", row)]
        for row in re.findall(r"<tr.*?</tr>", body, re.DOTALL)
    ]


def report(folder, truth, found, **options):
    scores = frcnn.evaluate_arrays(truth, found, report=folder / "report.html", **options)
    return scores, (folder / "report.html").read_text("utf-8")


SEEDS = st.integers(0, 2**31)


@pytest.mark.parametrize("protocol", [name for name, rules in PROTOCOLS.items() if rules.iou_type == "bbox"])
@few_resamples
@settings(max_examples=2)
@given(seed=SEEDS)
def test_the_costs_add_up_to_the_headlines_gap_and_the_costliest_kind_has_a_crop(protocol, seed):
    scores = frcnn.evaluate_arrays(*scene(seed, 3), protocol=protocol, diagnose=True)
    headline, result = next(iter(scores.summary.values())), scores.diagnosis
    gap = headline if scores.subsets else 1 - headline
    assert sum(errors.cost for errors in result.errors.values()) == pytest.approx(gap)
    for kind, errors in result.errors.items():
        assert errors.cost > -1e-9
        assert (
            errors.cost < 1e-9 or result.examples[kind] or (kind == "loose box" and result.imprecise_examples)
        )


@few_resamples
@settings(max_examples=8)
@given(
    seed=SEEDS, protocol=st.sampled_from(["coco", "voc2007", "openimages"]), spread=st.sampled_from([1, 1e-4])
)
def test_every_printed_threshold_reproduces_its_row(seed, protocol, spread, tmp_path_factory):
    truth, found = scene(seed, 4)
    found = [image | {"scores": 1 - spread * image["scores"]} for image in found]
    _, page = report(tmp_path_factory.mktemp("report"), truth, found, protocol=protocol)
    printed = [row for row in rows(page, "class-scores") if row[-5] != "\N{EN DASH}"]
    assert printed
    for name, *_, threshold, precision, recall, f1, _ in printed:
        again = frcnn.evaluate_arrays(truth, found, protocol=protocol, threshold=float(threshold))
        _, *figures = again.to_dict()["at_threshold"][name].values()
        assert [f"{figure:.3f}" for figure in figures] == [precision, recall, f1]
        assert figures[2] == again.curves[name].best().f1
    threshold, *figures = re.findall(
        r"\d\.\d+(?:e-\d+)?", re.search('id="overall">(.*?)</p>', page, re.DOTALL)[1]
    )
    again = frcnn.evaluate_arrays(truth, found, protocol=protocol, threshold=float(threshold), diagnose=True)
    assert [f"{figure:.3f}" for figure in again.diagnosis.overall[1:]] == figures


@few_resamples
@settings(max_examples=9)
@given(
    seed=SEEDS, classes=st.sampled_from([2, 9, 60]), protocol=st.sampled_from(["coco", "voc2010", "ilsvrc"])
)
def test_the_table_the_matrix_and_the_crops_agree(seed, classes, protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    scores, page = report(folder, *scene(seed, classes), protocol=protocol, threshold=0.3)
    table = Counter({kind: int(count) for kind, _, _, count, _ in rows(page, "errors")})
    cells = Counter()
    for kind, count in re.findall(r'<td data-kind="([^"]*)"[^>]*>(\d+)', page):
        cells[kind] += int(count)
    assert cells.pop("right", 0) == sum(curve.right[-1:].sum() for curve in scores.curves.values())
    assert cells == table
    if 'id="confused"' in page:
        assert sum(int(row[-1]) for row in rows(page, "confused")) == table["wrong class"]
    result = scores.diagnosis
    for kind, examples in result.examples.items():
        assert min(table[kind], 2) <= len(examples) <= table[kind]
        assert Counter(example.name for example in examples) <= Counter(result.by_class[kind])
    shown = Counter((example.true_name, example.name) for example in result.examples["wrong class"])
    assert shown <= Counter(result.confusion)
