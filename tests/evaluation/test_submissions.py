"""`frcnn detect --format`."""

import json

import numpy as np
import pytest

import frcnn
from layouts import contents, write_image


@pytest.mark.parametrize("target", ["coco", "voc", "yolo", "csv"])
def test_prelabels_read_back_as_the_detections(target, cli, few_shapes, run, tmp_path):
    command = (
        "detect",
        few_shapes / "train",
        "--model",
        run,
        "--format",
        target,
        "--out",
        tmp_path,
        "--json",
    )
    lines = list(map(json.loads, cli(*command).out.splitlines()))
    labels = contents(frcnn.read_dataset(tmp_path))
    assert sum(map(len, labels.values())) > 3
    for line, stem in zip(lines, sorted(labels), strict=True):
        assert labels[stem] == [
            pytest.approx((found["class"], *found["box"]), abs=1e-3) for found in line["detections"]
        ]
    again = cli(*command)
    assert (again.status, again.out) == (1, "")
    assert "holds such files already" in again.err


@pytest.mark.parametrize("target", ["coco-results", "voc-results", "openimages-results"])
def test_a_submission_scores_as_the_model_does(target, cli, shapes, run, tmp_path):
    truth = shapes / "test/labels.json"
    cli(
        "detect", shapes / "test", "--model", run, "--format", target, "--benchmark", truth, "--out", tmp_path
    )
    expected = json.loads(cli("evaluate", truth, "--model", run, "--json").out)["summary"]
    assert frcnn.evaluate(truth, tmp_path).summary == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("target", "file", "text"),
    [
        ("voc", "comp4_det_test_pedestrian.txt", "set06_V001_I00029 0.5 11.000 21.000 50.000 60.000\n"),
        ("visdrone", "set06_V001_I00029.txt", "10.000,20.000,40.000,40.000,0.5,1,-1,-1\n"),
        ("caltech", "set06/V001.txt", "30,10.000,20.000,40.000,40.000,0.5\n"),
        (
            "openimages",
            "detections.csv",
            "ImageID,LabelName,Score,XMin,XMax,YMin,YMax\nset06_V001_I00029,pedestrian,0.5,0.1,0.5,0.25,0.75\n",
        ),
    ],
)
def test_each_server_gets_its_own_lines(target, file, text, tmp_path):
    write_image(image := tmp_path / "set06_V001_I00029.jpg")
    boxes, classes = np.array([[10, 20, 50, 60], [1, 2, 3, 4]]), ("kite", "man")
    found = frcnn.Detections(boxes, np.array([0.5, 0.4]), np.array([1, 0]), classes, 100, 80, image)
    frcnn.write_detections(
        [found], tmp_path / "out", f"{target}-results", class_map={"man": "pedestrian", "kite": ""}
    )
    assert (tmp_path / "out" / file).read_text() == text
