"""The mask head, from training to deployment."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import frcnn
from blobs import decoded, mask_iou
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.inference.backend import Selection
from frcnn.inference.sinks.drawings import Keyframe, interpolate
from frcnn.model.branches.mask_head import mask_target
from frcnn.model.network import Network
from frcnn.server.app import Limits, create_app
from frcnn.structures.shapes import Polygons
from frcnn.weights.model_file import read_header, read_tensors
from manual import names_from_the_manuals_example, run_examples
from networks import noise, target
from serving import serving
from shapes import SMALL_FROZEN_MODEL, SMALL_MASK_HEAD, SMALL_MODEL, write_shapes


@pytest.fixture(scope="session")
def outlined(made_once):
    return made_once("outlined", lambda root: write_shapes(root, outlined=True, train=96, val=12, test=24))


@pytest.fixture(scope="session")
def mask_run(outlined, run, made_once):
    """The small detector of shapes, trained a little further on their outlines, with an edge head too."""
    settings = SMALL_MODEL | SMALL_MASK_HEAD | {"learning_rate": 3e-3, "backbone_learning_rate": 5e-4}
    settings |= {"head.edge_head": {"enabled": True, "channels": 8, "count": 6}, "head.passes": 1}
    options = {"preset": "resnet18-fpn", "weights": run, "epochs": 4, "precision": "float32"}
    return made_once("mask-run", lambda out: frcnn.train(outlined, out, settings=settings, **options))


@pytest.fixture(scope="module")
def segmenter(mask_run):
    return frcnn.load(mask_run, device="cpu", precision="float32")


@pytest.fixture(scope="module")
def photo(outlined):
    return max(frcnn.read_dataset(outlined).split("test"), key=len).path


def test_a_target_is_the_part_of_the_mask_that_lies_in_the_box():
    square = Polygons.of([10, 10, 30, 10, 30, 30, 10, 30])
    assert mask_target(square, (20, 0, 40, 40), 4).tolist() == [[0] * 4, [1, 1, 0, 0], [1, 1, 0, 0], [0] * 4]


@pytest.mark.parametrize("class_specific", [False, True])
@pytest.mark.parametrize(("kind", "side"), [("refining", 48), ("deconvolution", 12)])
@pytest.mark.parametrize("preset", ["dinov2-small", "resnet18-fpn"])
def test_every_mask_head_learns_from_outlines_alone(preset, kind, side, class_specific):
    design = {"enabled": True, "kind": kind, "class_specific": class_specific}
    small = SMALL_FROZEN_MODEL if "dino" in preset else SMALL_MODEL
    changes = small | SMALL_MASK_HEAD | {f"head.mask_head.{name}": value for name, value in design.items()}
    network = Network(with_changes(preset_named(preset), changes).model, ["a", "b"])
    # A probability of a half everywhere has a cross-entropy of log 2, and on a wedge a Dice loss of a half.
    undecided = np.log(2) + 0.5 * (kind == "refining")
    bare, wedge = target([[8, 8, 56, 56]]), target([[8, 8, 56, 56]])
    object.__setattr__(wedge.objects, "shapes", [Polygons.of([8, 56, 56, 56, 32, 8])])
    for targets, expected in (((bare, target()), 0), ((bare, wedge), undecided)):
        losses = network.losses(noise(64, 64, *targets), torch.Generator().manual_seed(0))
        sum(losses.values()).backward()
        assert losses["head_mask"].item() == pytest.approx(expected, rel=0.2)
    for selection, count in ((Selection(0, 5, max_masks=3), 3), (Selection(2), 0)):
        (found,) = network.predict(noise(64, 64), selection)
        assert [shape.levels.shape for shape in found.shapes if shape] == [(side, side)] * count
        assert len(found.shapes) == len(found)


def test_training_learns_masks_by_itself_and_reports_both_scores(outlined, mask_run, segmenter):
    boxes, masks = (frcnn.evaluate(outlined, segmenter, iou_type=kind).summary for kind in ("bbox", "segm"))
    # A filled box would overlap a wedge by a half, and a disc by 0.79.
    assert masks["AP75"] > 0.75
    assert masks["AP"] > 0.9 * boxes["AP"]
    last = json.loads((mask_run / "metrics.jsonl").read_text().splitlines()[-1])
    assert min(last["AP50"], last["mask_AP50"]) > 0.75


@pytest.mark.slow
def test_the_labels_or_a_flag_decide_whether_masks_are_learned(few_shapes, few_outlined, tmp_path):
    options = {"epochs": 1, "settings": SMALL_FROZEN_MODEL | {"input.tile": 100}}
    assert frcnn.train(few_outlined, tmp_path / "a", **options).gives_masks
    assert not frcnn.train(few_outlined, tmp_path / "b", masks=False, **options).gives_masks
    with pytest.raises(frcnn.FrcnnError, match="has no outlines to learn masks from"):
        frcnn.train(few_shapes, tmp_path / "c", masks=True, **options)
    with pytest.raises(frcnn.FrcnnError, match="has no mask head"):
        frcnn.load(tmp_path / "b", masks=True)


def test_masks_can_be_added_to_a_detector_without_changing_it(run, few_outlined, tmp_path):
    frcnn.train(
        few_outlined, tmp_path / "out", weights=run, epochs=1, settings=SMALL_MASK_HEAD | {"scheme": "masks"}
    )
    before, after = (read_tensors(folder / "model.safetensors") for folder in (run, tmp_path / "out"))
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items())
    assert read_header(tmp_path / "out").spec.head.mask_head.enabled


def test_the_json_holds_the_masks_unless_they_are_declined(mask_run, segmenter, photo, cli):
    command, found = (
        ("detect", photo, "--model", mask_run, "--json", "--precision", "float32"),
        segmenter.detect(photo),
    )
    masked, plain = (json.loads(cli(*command, *flags).out)["detections"] for flags in ([], ["--no-masks"]))
    assert len(found) == 3
    assert np.array_equal(
        [decoded(entry.pop("mask"), found.width, found.height) for entry in masked], found.masks
    )
    assert masked == plain


@pytest.mark.parametrize("format", ["coco", "yolo", "labelme", "cvat", "labelstudio"])
def test_prelabels_keep_the_masks(format, segmenter, photo, tmp_path):
    frcnn.write_detections([found := segmenter.detect(photo)], tmp_path / "out", format)
    ious = list(map(mask_iou, frcnn.read_dataset(tmp_path / "out")[0].masks, found.masks))
    assert ious == pytest.approx([1, 1, 1], abs=0.02)


def test_a_submission_scores_as_the_model_does(outlined, segmenter, tmp_path):
    test = frcnn.read_dataset(outlined).split("test")[:6]
    found = list(segmenter.detect_many([image.path for image in test], 0.3))
    frcnn.write_detections(found, tmp_path, "coco-results", benchmark=test)
    from_file, direct = (frcnn.evaluate(test, results, iou_type="segm") for results in (tmp_path, found))
    assert from_file.summary == direct.summary


def test_a_mask_is_whole_across_a_tiles_seam(mask_run):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 70, (160, 320, 3), np.uint8))
    ImageDraw.Draw(image).polygon([(138, 100), (182, 100), (160, 56)], "white")
    found = frcnn.load(mask_run, tile=160).detect(image)
    assert mask_iou(found[0].mask, np.asarray(image)[..., 0] > 200) > 0.8


def test_tracks_keep_their_masks(segmenter, photo):
    found = segmenter.detect(photo)
    assert np.array_equal(frcnn.Tracker().update(found).masks, found.masks)


def test_a_mask_follows_its_box_through_the_frames_that_are_skipped(segmenter, photo):
    found = segmenter.detect(photo)[:1]
    moved = interpolate(Keyframe(0, found, np.array([1]), np.array([[1.0, 0]])), None, 2)
    assert mask_iou(moved[0].mask[:, 2:], found[0].mask[:, :-2]) > 0.99


def test_the_server_gives_masks_and_the_page_their_rings(segmenter, photo):
    client = TestClient(create_app(segmenter, Limits(2, 10**6, 10**6)))
    plain, previewed = (
        client.post(f"/detect{query}", content=photo.read_bytes()).json() for query in ("", "?preview=true")
    )
    assert plain["detections"] == segmenter.detect(photo).to_dict()["detections"]
    size = plain["width"], plain["height"]
    for entry in previewed["detections"]:
        polygons = [(np.reshape(ring, (-1, 2)) * size / 10_000).ravel().tolist() for ring in entry["rings"]]
        assert mask_iou(decoded(polygons, *size), decoded(entry["mask"], *size)) > 0.98


def test_the_page_lays_each_outline_over_its_box(segmenter, photo, page):
    with serving(segmenter) as client:
        page.goto(str(client.base_url))
        page.set_input_files("#file", photo)
        expect(page.locator("#outlines path")).to_have_count(3)
        outlines, boxes = (
            [one.bounding_box() for one in page.locator(kind).all()] for kind in ("#outlines path", ".box")
        )
    # The best box comes first, for the keyboard, and the best outline last, so that it lies on top.
    for outline, box in zip(reversed(outlines), boxes, strict=True):
        assert outline == pytest.approx(box, abs=0.15 * box["width"])


def test_an_onnx_file_gives_the_same_masks(mask_run, segmenter, photo, few_outlined, tmp_path, cli):
    path = tmp_path / "model.onnx"
    said = " ".join(cli("export", "--model", mask_run, "--data", few_outlined, "--out", path).err.split())
    for kind, iou_type in (("box", "bbox"), ("mask", "segm")):
        wanted = frcnn.evaluate(few_outlined, segmenter, iou_type=iou_type).summary["AP"]
        of_model, of_file = re.search(rf"a {kind} AP of (\S+) and the file of (\S+),", said).groups()
        assert of_model == f"{wanted:.3f}"
        assert float(of_file) == pytest.approx(wanted, abs=0.01)
    ious = list(map(mask_iou, frcnn.load(path).detect(photo).masks, segmenter.detect(photo).masks))
    assert ious == pytest.approx([1, 1, 1], abs=0.02)
    assert frcnn.load(path, masks=False).detect(photo).masks is None
    assert frcnn.load(path).detect(Image.new("RGB", (90, 60)), 0.99).masks.shape == (0, 60, 90)
    *_, masks = onnxruntime.InferenceSession(path).run(None, {"image": np.asarray(Image.open(photo))})
    assert masks.shape == (3, 48, 48)
    assert names_from_the_manuals_example(path, photo, tmp_path) == segmenter.detect(photo).names
    pasted = run_examples(path, photo, tmp_path, "onnxruntime", '"masks"')["masks"]
    assert list(map(mask_iou, pasted, segmenter.detect(photo).masks)) == pytest.approx([1, 1, 1], abs=0.1)


def test_near_misses_get_no_masks(segmenter, photo):
    scores = segmenter.detect(photo).scores
    found = segmenter.detect(photo, float(scores[1]))
    assert [shape is not None for shape in found.shapes] == [True, True]
    assert len(found.weak) and not any(found.weak.shapes)
