import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import frcnn
from frcnn.structures.provenance import Provenance
from scenes import few_resamples, random_detections, random_truth, write_results, write_truth

CAT = {"boxes": [[10, 10, 40, 90]], "labels": [0]}
HIT, NOTHING = CAT | {"scores": [0.9]}, {"boxes": [], "labels": [], "scores": []}


def cats(folder, **detectors):
    """A cat in each image. A detector is a list that says in which images it finds the cat."""
    truth = write_truth(folder / "truth.json", [CAT] * len(next(iter(detectors.values()))), ["cat"])
    return truth, [
        write_results(folder / f"{name}.json", [HIT if found else NOTHING for found in finds])
        for name, finds in detectors.items()
    ]


@few_resamples
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31), protocol=st.sampled_from(["coco", "voc2007", "openimages", "citypersons"]))
def test_a_detector_differs_from_itself_by_exactly_zero(seed, protocol, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("same"), np.random.default_rng(seed)
    truth = random_truth(rng, 3, images=8)
    data = write_truth(folder / "truth.json", truth, "abc")
    found = write_results(folder / "found.json", random_detections(rng, truth, 3))
    comparison = frcnn.compare(data, [found, found], protocol=protocol, report=folder / "report.html")
    for differences in (comparison.differences, comparison.per_class):
        assert set(differences[f"{found} (2)"].values()) == {(0, 0, 0, "same")}
    assert "<figure>" not in (folder / "report.html").read_text("utf-8")


def test_the_interval_is_paired(tmp_path):
    # Both find the same 200 cats of 400, and the second 20 more, so only the share of those 20 varies.
    truth, files = cats(tmp_path, a=np.arange(400) < 200, b=np.arange(400) < 220)
    [differences] = frcnn.compare(truth, files, protocol="voc2010").differences.values()
    margin = 1.96 * math.sqrt(0.05 * 0.95 / 400)
    assert differences["mAP"][:3] == pytest.approx((0.05, 0.05 - margin, 0.05 + margin), abs=0.006)


@pytest.mark.parametrize(
    ("first", "second", "protocol", "verdict"),
    [
        ([0] * 10, [1] * 10, "voc2010", "better"),
        ([1] * 10, [0] * 10, "voc2010", "worse"),
        ([0] * 10, [1] * 10, "citypersons", "better"),  # its miss rate falls
        ([0, 1] * 5, [1, 0] * 5, "voc2010", "unclear"),
        ([0] * 4, [1] * 4, "voc2010", "few images"),
    ],
)
def test_verdicts(first, second, protocol, verdict, tmp_path):
    [differences] = frcnn.compare(*cats(tmp_path, a=first, b=second), protocol=protocol).differences.values()
    assert next(iter(differences.values())).verdict == verdict


@few_resamples
def test_a_file_that_covers_half_the_images_is_named_and_gets_no_verdict(cli, tmp_path):
    three = {"boxes": [[left, 10, left + 20, 90] for left in (0, 30, 60)], "labels": [0] * 3}
    truth = write_truth(tmp_path / "truth.json", [three] * 20, ["cat"])
    whole = write_results(tmp_path / "whole.json", [three | {"scores": [0.9] * 3}] * 20)
    half = write_results(tmp_path / "half.json", [three | {"scores": [0.9] * 3}] * 10)
    command = "evaluate", truth, "--report", tmp_path / "report.html", "--detections", half
    for more, figures in (((), f"1.000 for {half}"), (("--detections", whole), f"1.000 for {whole}")):
        done = cli(*command, *more)
        for text in (done.err, (tmp_path / "report.html").read_text("utf-8")):
            assert f"{half} has no detection in 10 of the 20 images" in text
            assert figures in text
    assert "incomplete" in done.out and "better" not in done.out


def test_a_detector_that_just_misses_many_lone_objects_is_worse(tmp_path, caplog):
    comparison = frcnn.compare(*cats(tmp_path, a=[1] * 30, b=[1, 0] * 15), protocol="voc2010")
    assert [differences["mAP"].verdict for differences in comparison.differences.values()] == ["worse"]
    assert "no detection in 15 of the 30 images" in caplog.text


def test_the_command_prints_every_detector_and_keeps_ones_json(cli, tmp_path):
    truth, files = cats(tmp_path, a=[1] * 10 + [0] * 10, b=[1] * 20, c=[0] * 20)
    command = ("evaluate", truth, "--protocol", "voc2010")
    given = [word for file in files for word in ("--detections", file)]
    lines = [" ".join(line.split()) for line in cli(*command, *given).out.splitlines()]
    assert f"C: {files[2]}" in lines
    assert "mAP 0.500 1.000 0.000" in lines
    assert [line.split()[3] for line in lines if line.startswith("cat")] == ["+0.500", "-0.500"]
    several = json.loads(cli(*command, *given, "--json").out)
    assert several["scores"][several["baseline"]] == json.loads(cli(*command, *given[:2], "--json").out)
    assert several["differences"][str(files[2])]["summary"]["mAP"]["value"] == -0.5


def test_the_page_shows_what_each_alone_finds_and_invents(tmp_path):
    truth, files = cats(tmp_path, a=[1, 1, 0, 0, 0], b=[0, 1, 1, 1, 0])
    stray = {"image_id": 4, "category_id": 1, "bbox": [60, 60, 10, 10], "score": 0.95}
    for file, strays in zip(files, ([stray], [stray, stray | {"image_id": 3}]), strict=True):
        file.write_text(json.dumps(json.loads(file.read_text()) + strays))
    frcnn.compare(truth, files, protocol="voc2010", report=tmp_path / "report.html")
    for heading in ("only A finds: 1<", "only B finds: 2<", "only A has: 0<", "only B has: 1<"):
        assert heading in (tmp_path / "report.html").read_text("utf-8")


def test_a_model_and_its_own_file_are_the_same_and_the_first_typed_is_the_baseline(
    cli, few_shapes, run, tmp_path
):
    found = tmp_path / "found.jsonl"
    found.write_text(cli("detect", few_shapes / "test", "--model", run, "--threshold", 0.001, "--json").out)
    command = ("evaluate", few_shapes, "--protocol", "voc2010", "--json")
    for first, second in (
        (("--model", run), ("--detections", found)),
        (("--detections", found), ("--model", run)),
    ):
        result = json.loads(cli(*command, *first, *second).out)
        assert result["baseline"] == str(first[1])
        assert result["differences"][str(second[1])]["summary"]["mAP"]["verdict"] == "same"
    twice = json.loads(cli(*command, "--model", run, "--model", run).out)
    assert list(twice["scores"]) == [str(run), f"{run} (2)"]


def test_all_are_scored_on_the_images_that_a_model_held_out(
    few_shapes, detector, tmp_path, monkeypatch, caplog
):
    data = frcnn.read_dataset(shutil.copytree(few_shapes / "train", tmp_path / "photos"))
    paths = [sample.path for sample in data.samples]
    provenance = Provenance().with_run(paths[:5], paths[5:])
    monkeypatch.setattr("frcnn.api.entries.provenance_of", lambda _: provenance)
    stored = list(detector.detect_many(paths, threshold=0.001))
    detectors = {"model": detector, "all": stored, "held out": stored[5:]}
    comparison = frcnn.compare(data, detectors, protocol="voc2010")
    assert [scores.images for scores in comparison.scores.values()] == [3, 3, 3]
    assert comparison.scores["model"].summary["mAP"] > 0.5
    assert [differences["mAP"].verdict for differences in comparison.differences.values()] == ["same"] * 2
    assert "leaves out" not in caplog.text


@few_resamples
@pytest.mark.parametrize("protocol", ["inat", "citypersons"])
@pytest.mark.parametrize("objects", [CAT, {"boxes": [], "labels": []}])
def test_a_comparison_needs_neither_objects_nor_detections(objects, protocol, tmp_path):
    truth = write_truth(tmp_path / "truth.json", [objects], ["cat"])
    files = [
        write_results(tmp_path / f"{n}.json", [found]) for n, found in enumerate([NOTHING, HIT, NOTHING])
    ]
    comparison = frcnn.compare(truth, files, protocol=protocol, report=tmp_path / "report.html")
    assert "NaN" not in json.dumps(comparison.to_dict())
    assert "nan" not in (tmp_path / "report.html").read_text("utf-8").split()


def test_the_wrong_function_points_to_the_right_one(tmp_path):
    truth, files = cats(tmp_path, a=[1], b=[1])
    for one in (files[0], str(files[0]), files[:1]):
        with pytest.raises(frcnn.FrcnnError, match="use evaluate"):
            frcnn.compare(truth, one)
    with pytest.raises(frcnn.FrcnnError, match=r"use frcnn\.compare"):
        frcnn.evaluate(truth, files)
