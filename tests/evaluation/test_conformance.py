"""The cases that each benchmark's official tool scored."""

import json

import numpy as np
import pytest

import frcnn
from frcnn.evaluation.results import NameResolver
from frcnn.evaluation.submissions import SUBMISSIONS, read_results
from frcnn.utils.folders import write_folder

# Each protocol's folders, truth, detections and format of results.
CALLS = {
    "voc2007": ("voc voc/edge", ".", "results", "voc"),
    "voc2010": ("voc voc/edge", ".", "results", "voc"),
    "coco": ("coco coco/edge", "instances.json", "detections.json", "coco"),
    "inat": ("inat", "val_2017_bboxes.json", "detections.json", "coco"),
    "openimages": ("openimages openimages/edge", ".", "detections.csv", "openimages"),
    "ilsvrc": ("ilsvrc ilsvrc/edge", ".", "detections.txt", "ilsvrc"),
    "caltech": ("caltech caltech/edge", "annotations", "res", "caltech"),
    "citypersons": ("caltech/citypersons", "val_gt.json", "detections.json", "coco"),
    "visdrone": ("visdrone visdrone/edge", ".", "results", "visdrone"),
}
every_case = pytest.mark.parametrize(
    ("protocol", "folder"), [(name, folder) for name, call in CALLS.items() for folder in call[0].split()]
)


def assert_holds(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value)
    else:
        assert actual == pytest.approx(expected, abs=1e-9)


def official(folder, protocol):
    results = json.loads((folder / "expected.json").read_text())["results"]
    return results.get(protocol, results)


@every_case
def test_the_command_gives_the_official_figures(protocol, folder, shared, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(folder := shared / "conformance" / folder)
    command = ("evaluate", CALLS[protocol][1], "--detections", CALLS[protocol][2], "--protocol", protocol)
    printed = json.loads(cli(*command, "--json").out)
    assert_holds(printed, official(folder, protocol))
    headline = f"{next(iter(printed['summary'].values())):.3f}"
    assert headline in cli(*command, "--report", tmp_path / "report.html").out
    assert f"<strong>{headline}</strong>" in (tmp_path / "report.html").read_text("utf-8")


def test_caltech_as_text_files_scores_as_its_videos_do(shared):
    folder = shared / "conformance/caltech/edge"
    scores = frcnn.evaluate(folder / "annotations_txt", folder / "res", protocol="caltech")
    assert_holds(scores.to_dict(), official(folder, "caltech"))


@every_case
def test_results_come_back_from_their_submission_files(protocol, folder, shared, tmp_path):
    _, truth, detections, kind = CALLS[protocol]
    dataset = frcnn.read_dataset(shared / "conformance" / folder / truth)

    def read(path):
        results = read_results(path, NameResolver(dataset, drops_unknown_images=True))
        results = results[results["label"] >= 0]
        return results[np.lexsort((results["score"], results["label"], results["image"]))]

    given = read(shared / "conformance" / folder / detections)
    write_folder(tmp_path, SUBMISSIONS[f"{kind}-results"].write(dataset, given))
    again = read(tmp_path)
    assert len(given) > 10
    for field in ("image", "label", "score", "box"):
        np.testing.assert_allclose(again[field], given[field], atol=2e-3 if field == "box" else 0)
