"""The cases that each benchmark's official tool scored: our own, and those in ../shared if it is there.

`official_figures.json` has the figures for the files that `benchmark_files` writes with the seeds 0, 1 and 2.
They come from these tools. The MATLAB ones ran under GNU Octave 10.3.0, with stand-ins for their paths and
look-up tables, and with their matching and scoring unchanged.

voc2007      VOCevaldet.m of VOCdevkit 2007 (rlan/VOCdevkit at ffe2c5b)
voc2010      VOCevaldet.m of VOCdevkit 2012 (weiliu89/VOCdevkit at 6c12648)
coco, inat   COCOeval of pycocotools 2.0.11; iNaturalist has no tool of its own, and applies this one
openimages   oid_hierarchical_labels_expansion.py and oid_challenge_evaluation.py of TensorFlow's Object
             Detection API (its copy in bienbharat/can_detection at 166abd9)
ilsvrc       eval_detection.m of the ILSVRC2014 devkit (wk910930/ILSVRC2014_devkit at 08eff67)
caltech      dbEval.m 3.2.1 (lihaojia24/caltech_pedestrian_ssd_test at dd36bdb), with bbGt.m
             (pdollar/toolbox at e873326)
citypersons  eval_MR_multisetup.py (cvgroup-njust/CityPersons at 839c22f)
visdrone     calcAccuracy.m (VisDrone/VisDrone2018-DET-toolkit at 0054457), with its percentages as fractions
"""

import json
from pathlib import Path

import numpy as np
import pytest

import frcnn
from benchmark_files import WRITERS
from frcnn.evaluation.protocols import PROTOCOLS
from frcnn.evaluation.results import NameResolver
from frcnn.evaluation.submissions import SUBMISSIONS, read_results
from frcnn.utils.files import write_folder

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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "protocol", [name for name in PROTOCOLS if name != "dota"]
)  # see test_rotated_scores
def test_generated_files_get_the_official_figures(protocol, seed, tmp_path):
    WRITERS[protocol](tmp_path, seed)
    _, truth, detections, _ = CALLS[protocol]
    scores = frcnn.evaluate(tmp_path / truth, tmp_path / detections, protocol=protocol)
    figures = json.loads(Path(__file__).with_name("official_figures.json").read_text())
    assert_holds(scores.to_dict(), figures[protocol][seed])


@pytest.mark.slow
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


@pytest.mark.slow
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
