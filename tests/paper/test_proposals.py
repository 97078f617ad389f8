import json
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.batch import Batch
from frcnn.model.head import FeatureMaps
from frcnn.paper.models.proposal_sources import AblatedRpn
from frcnn.paper.specs import paper_head
from frcnn.paper.tables.rows import tables_for
from frcnn.structures.boxes import Size, iou
from layouts import write_voc
from shapes import SMALL_FROZEN_MODEL, SMALL_MODEL, as_options, without_rpn


def line(image, *boxes):
    found = [{"class": "object", "score": 1 - rank / 1e4, "box": list(box)} for rank, box in enumerate(boxes)]
    return json.dumps({"image": str(image), "detections": found}) + "\n"


@pytest.fixture(scope="module")
def photo(shapes):
    return max(frcnn.read_dataset(shapes).split("test").samples, key=lambda sample: len(sample.objects))


@pytest.fixture(scope="module")
def true_boxes(shapes, tmp_path_factory):
    """A file that proposes each image's objects, and a box that is none."""
    path = tmp_path_factory.mktemp("proposals") / "true.jsonl"
    samples = frcnn.read_dataset(shapes).samples
    path.write_text(
        "".join(line(sample.path, *sample.objects["box"].tolist(), (50, 40, 100, 80)) for sample in samples)
    )
    return path


@pytest.mark.parametrize("method", ["rpn", "selective-search"])
def test_proposals_cover_the_objects_and_skip_a_broken_file(method, run, photo, cli, tmp_path):
    (tmp_path / "broken.jpg").write_text("no image")
    model = ["--model", run] if method == "rpn" else []
    done = cli("propose", tmp_path / "broken.jpg", photo.path, "--method", method, "--count", 500, *model)
    boxes = np.array([entry["box"] for entry in json.loads(done.out)["detections"]])
    assert done.status == 1
    assert len(boxes) <= 500
    assert iou(photo.objects["box"], boxes).max(axis=1).min() > 0.6


@pytest.mark.parametrize("method", ["selective-search", "edge-boxes"])
def test_an_opencv_without_its_contrib_modules_is_named(method, monkeypatch):
    monkeypatch.delattr("cv2.ximgproc")
    with pytest.raises(frcnn.FrcnnError, match="install opencv-contrib-python-headless"):
        frcnn.propose([], method)


def test_opencv_has_an_extra_of_its_own_and_the_message_names_it(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    assert [name for name, packages in extras.items() if "opencv" in str(packages)] == ["opencv", "test"]
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(frcnn.FrcnnError, match=r"pip install '.\[opencv\]'"):
        frcnn.propose([], "selective-search")


def test_edge_boxes_names_the_file_that_it_needs(tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=r"model\.yml\.gz"):
        frcnn.propose([], "edge-boxes")
    (tmp_path / "notes.yml").write_text("no model")
    with pytest.raises(frcnn.FrcnnError, match=r"notes\.yml is not an edge model"):
        frcnn.propose([], "edge-boxes", edge_model=tmp_path / "notes.yml")


def test_recall_by_hand(cli, tmp_path):
    write_voc(
        tmp_path / "data",
        {"a": [("cat", 0, 0, 40, 40), ("dog", 50, 50, 70, 70), ("dog", 0, 50, 9, 59, "difficult")]},
    )
    # The cat is covered at once, at an IoU of 0.625, and the dog exactly, but only by the 501st.
    boxes = [(0, 0, 40, 25), *[(80, 0, 90, 10)] * 499, (50, 50, 70, 70)]
    (tmp_path / "$mine$.jsonl").write_text(line("elsewhere/a.jpg", *boxes))
    done = cli(
        "recall", tmp_path / "data", tmp_path / "$mine$.jsonl", "--json", "--plot", tmp_path / "recall.png"
    )
    assert json.loads(done.out)["recall"]["$mine$"] == {
        "300": [0.5] * 3 + [0] * 8,
        "1000": [1] * 3 + [0.5] * 8,
        "2000": [1] * 3 + [0.5] * 8,
    }
    assert Image.open(tmp_path / "recall.png").width > 1000


def test_a_head_is_given_a_files_proposals_and_no_others(run, photo, tmp_path):
    first = photo.objects["box"][:1]
    (tmp_path / "one.jsonl").write_text(line(photo.path, *first.tolist()))
    detector = frcnn.load(
        run, settings={"head.proposals": {"method": "file", "path": tmp_path / "one.jsonl"}}
    )
    assert detector.propose(photo.path).boxes == pytest.approx(first, abs=1e-3)
    assert iou(detector.detect(photo.path, 0).boxes, first).min() > 0.7
    with pytest.raises(frcnn.FrcnnError, match=r"must have exactly one line for .*train0\.png"):
        detector.detect(photo.path.parents[1] / "train/train0.png")


def test_proposals_of_a_resized_copy_are_scaled_to_the_image(run, photo, tmp_path):
    width, height = Image.open(photo.path).size
    doubled = json.loads(line(photo.path, (20, 40, 60, 100))) | {"width": 2.0 * width, "height": 2 * height}
    (path := tmp_path / "doubled.jsonl").write_text(json.dumps(doubled))
    detector = frcnn.load(run, settings={"head.proposals": {"method": "file", "path": path}})
    assert detector.propose(photo.path).boxes[0] == pytest.approx([10, 20, 30, 50], abs=1e-3)


@pytest.mark.parametrize(
    ("proposals", "message"),
    [
        ({"path": "a.jsonl"}, "proposals.method=file"),
        ({"method": "file", "path": "a.jsonl"}, "a.jsonl is no file"),
    ],
)
def test_a_file_of_proposals_is_never_passed_over(proposals, message, run):
    with pytest.raises(frcnn.FrcnnError, match=message):
        frcnn.load(run, settings={"head.proposals": proposals})


@pytest.mark.slow
def test_fast_rcnn_learns_from_a_files_proposals(shapes, true_boxes, tmp_path):
    settings = without_rpn(SMALL_MODEL) | {
        "head.proposals.method": "file",
        "head.proposals.path": str(true_boxes),
    }
    detector = frcnn.train(
        shapes, tmp_path, preset="resnet18-fpn", settings=settings, epochs=5, precision="float32"
    )
    assert "rpn_score" not in (tmp_path / "metrics.jsonl").read_text()
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.7
    with pytest.raises(frcnn.FrcnnError, match="untrained"):
        frcnn.load(tmp_path, settings={"head.proposals.method": "rpn", "head.anchors.sizes": [[20], [36]]})


def test_a_setting_that_needs_training_is_refused(run):
    with pytest.raises(frcnn.FrcnnError, match="only training can do"):
        frcnn.load(run, settings={"head.box_head.width": 7})


def test_the_inner_steps_are_drawn(shapes, run, photo, cli, tmp_path):
    assert (
        cli("steps", photo.path, "--model", run, "--truth", shapes, "--out", tmp_path / "steps.png").status
        == 0
    )
    picture = Image.open(tmp_path / "steps.png")
    anchors = picture.crop((0, 0, picture.width // 2, picture.height // 2))
    assert {(0x3D, 0xFF, 0x7A), (0xFF, 0x5C, 0x5C)} <= {colour for _, colour in anchors.getcolors(1 << 24)}


@pytest.mark.slow
def test_tables_stand_beside_the_published_figures_and_are_kept(few_shapes, shapes, cli, tmp_path):
    options = [
        "--preset",
        "dinov2-small",
        *as_options(SMALL_FROZEN_MODEL),
        "--epochs",
        1,
        "--only",
        "x,recall",
    ]
    command = ["tables", few_shapes, "--out", tmp_path, "--images", 4, "--test-images", 1, *options]
    first, again = cli(*command), cli(*command)
    rows = [
        row.split(" | ")
        for row in (tmp_path / "tables.md").read_text().splitlines()
        if "stage" in row and "|" in row
    ]
    assert [paper for _, _, paper in rows] == ["58.7 |", "53.8 |", "53.9 |"]
    assert (tmp_path / "recall.png").exists()
    assert (again.out, "Measuring" in again.err) == (first.out, False)
    assert "was started with epochs = 1" in cli(*command, "--epochs", 2).err
    assert "other images or labels" in cli("tables", shapes, *command[2:]).err
    assert "gone.gz does not exist" in cli(*command, "--edge-model", "gone.gz").err
    page = (tmp_path / "tables.md").read_text()
    assert cli(*command, "--only", "recall").status == 0
    assert (tmp_path / "tables.md").read_text() == page


@pytest.mark.slow
def test_a_tables_score_is_that_of_its_model_by_voc_2007s_protocol(shapes, cli, tmp_path):
    options = ["--preset", "resnet18-fpn", *as_options(SMALL_MODEL), "--epochs", 3, "--precision", "float32"]
    assert cli("tables", shapes, "--out", tmp_path, "--only", "noise", "--images", 48, *options).status == 0
    (row,) = (row for row in (tmp_path / "tables.md").read_text().splitlines() if "Seed 1" in row)
    detector = frcnn.load(tmp_path / "runs/seed-1", precision="float32")
    expected = 100 * frcnn.evaluate(shapes, detector, protocol="voc2007").summary["mAP"]
    assert expected > 1
    assert float(row.split(" | ")[1]) == pytest.approx(expected, abs=0.051)


def test_a_tables_row_gets_as_many_proposals_as_its_label_says():
    spec = with_changes(PRESETS["dinov2-voc"].model, {"head.rpn.pre_nms_top_k": 50})
    levels = [torch.zeros(1, 8, 72 // step, 72 // step) for step in (1, 2)]
    maps, anchors = (
        FeatureMaps(Batch([Size(504, 504)]), [], levels),
        AnchorGenerator(spec.head.anchors, [7, 14]),
    )
    for row in (row for row in tables_for(spec)["II"][1] if row.proposer):
        head = paper_head(with_changes(spec, row.changes))
        (proposals,) = AblatedRpn(head.rpn, head.ablation, anchors, None, SimpleNamespace(channels=8))(maps)
        assert row.label.endswith(f" {len(proposals):,}")
