"""The keypoint heads, from their losses to a trained model's outputs."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import KEYPOINTS, PRESETS, ROTATED
from frcnn.inference.backend import Selection
from frcnn.model.batch import Batch
from frcnn.model.head import FeatureMaps, Positives
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.server.app import Limits, create_app
from frcnn.structures.boxes import Size
from frcnn.structures.calibration import Calibration
from frcnn.weights.model_file import save_model
from harbours import corner_gap, draw_ships
from manual import run_examples
from networks import noise, target
from shapes import SMALL_DENSE_MODEL, SMALL_MODEL

SMALL_HEAD = {
    "head.keypoint_head.channels": 16,
    "head.keypoint_head.output_size": 8,
    "head.keypoint_head.convolutions": 2,
}
TWO_POINTS = SMALL_HEAD | {KEYPOINTS: True, "head.keypoint_head.names": ["red", "blue"]}


def network_with(changes, preset="resnet18-fpn"):
    torch.manual_seed(0)
    small = SMALL_DENSE_MODEL if preset == "fast" else SMALL_MODEL
    return Network(with_changes(PRESETS[preset], small | TWO_POINTS | changes).model, ["a"])


def with_points(truth, keypoints):
    return replace(truth, objects=replace(truth.objects, keypoints=keypoints))


@pytest.mark.parametrize(("preset", "kind"), [("resnet18-fpn", "deconvolution"), ("fast", "offsets")])
def test_each_head_has_finite_gradients_with_and_without_points(preset, kind):
    network = network_with({"head.keypoint_head.kind": kind}, preset)
    bare = target([[10, 10, 60, 50]])
    for truth in (target(), bare, with_points(bare, torch.tensor([[[20.0, 20, 2], [0, 0, 0]]]))):
        losses = network.losses(noise(96, 64, truth), torch.Generator())
        sum(losses.values()).backward()
        assert (losses["head_keypoints"] > 0) == (truth.objects.keypoints is not None)
    assert all(weight.grad.isfinite().all() for weight in network.head.keypoint_head.parameters())
    assert network.predict(noise(96, 64), Selection(2))[0].keypoints.shape == (0, 2, 3)


def test_the_head_learns_where_points_are_more_finely_than_its_bins_and_which_are_absent():
    head = network_with({}).head.keypoint_head
    rng = np.random.default_rng(0)
    boxes = torch.tensor([[8.0, 8, 72, 56]])

    def scenes():  # whose features are blank, so that the head must go by the pixels
        images = [Image.new("RGB", (80, 64)) for _ in range(4)]
        points = np.dstack([rng.integers((14, 14), (66, 50), (4, 2, 2)), [[2, 2], [2, 2], [2, 2], [2, 0]]])
        for image, pair in zip(images, points.tolist(), strict=True):
            for (x, y, flag), colour in zip(pair, ("red", "blue"), strict=True):
                image.paste(colour, (x - 4, y - 4, x + 4, y + 4)) if flag else None
        targets = [with_points(target(boxes), pair[None]) for pair in torch.tensor(points).float()]
        batch = Batch([(80, 64)] * 4, torch.tensor(np.array(images)), targets=targets)
        backbone = torch.zeros(4, head.network.from_maps[1][0].in_channels, 4, 5)
        return FeatureMaps(batch, [backbone], [torch.zeros(4, 32, 8, 10)]), points

    optimiser = torch.optim.Adam(head.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps := 120)
    generator = torch.Generator()
    for _ in range(steps):
        optimiser.zero_grad()
        head.losses(scenes()[0], Positives(Rois.of([boxes] * 4), torch.arange(4)), generator)[
            "head_keypoints"
        ].backward()
        optimiser.step()
        schedule.step()
    maps, points = scenes()
    with torch.no_grad():
        found = np.concatenate(
            [one.keypoints for one in head.predict(maps, [target(boxes).objects] * 4, Selection(0))]
        )
    is_there = points[..., 2] > 0
    assert np.median(abs(found - points)[is_there, :2]) < 1.5  # a bin measures 10 by 7.5 pixels
    assert found[~is_there, 2].max() < 0.5 < np.median(found[is_there, 2])


@pytest.mark.slow
def test_labels_with_keypoints_give_a_model_whose_every_output_has_them(cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "data.yaml").write_text("names: [a]\nkpt_shape: [2, 2]\nflip_idx: [0, 1]\nskeleton: [[0, 1]]")
    for number, split in enumerate(["train"] * 3 + ["val"]):
        (data / split).mkdir(exist_ok=True)
        draw_ships(np.random.default_rng(number))[0].save(photo := data / split / f"{number}.png")
        photo.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4 0.4 0.4 0.6 0.6")
    settings = SMALL_MODEL | SMALL_HEAD
    model = frcnn.train(data, run := tmp_path / "run", preset="resnet18-fpn", epochs=1, settings=settings)
    assert "keypoint_AP" in (run / "metrics.jsonl").read_text()
    assert json.loads((run / "settings.json").read_text())["recipe"]["augmentation"]["mirror"] is False

    detect = "detect", photo, "--model", run, "--threshold", 0, "--max-detections", 3
    assert cli(*detect, "--format", "csv").out.split("\n")[0].endswith("keypoint_1_y,keypoint_1_score")
    assert cli(*detect, "--format", "coco", "--out", tmp_path / "labels").status == 0
    assert frcnn.read_dataset(tmp_path / "labels").skeleton.links == ((0, 1),)
    with TestClient(create_app(model, Limits(2, 10**6, 10**6))) as client:
        assert client.get("/model").json()["skeleton"] == {"names": ["0", "1"], "links": [[0, 1]]}
        answer = client.post("/detect?threshold=0&max_detections=3", content=photo.read_bytes()).json()
    assert answer["detections"] == json.loads(cli(*detect, "--json").out)["detections"]
    assert np.shape([one["keypoints"] for one in answer["detections"]]) == (3, 2, 3)
    assert (
        "The keypoints in 1 images"
        in cli("evaluate", data, "--model", run, "--iou-type", "keypoints", "--sigmas", 0.1).out
    )


@pytest.mark.slow
def test_an_onnx_file_gives_the_models_corners_and_keypoints_also_where_there_are_none(tmp_path):
    from frcnn.inference.onnx_backend import FixedShape
    from frcnn.weights.onnx.export import write_onnx

    network = network_with({ROTATED: True, "head.rotated_head.channels": 8, "head.pre_nms_top_k": 30}, "fast")
    torch.nn.init.normal_(network.head.classifier.weight, std=1)
    network.calibration = Calibration(threshold=0.001)
    save_model(network, tmp_path / "model.safetensors")
    write_onnx(network, tmp_path / "model.onnx")
    model, exported = (
        frcnn.load(tmp_path / f"model.{kind}", precision="float32") for kind in ("safetensors", "onnx")
    )
    photo = draw_ships(np.random.default_rng(0))[0].resize((256, 192))
    ours, theirs = (one.detect(photo, 0, max_detections=3) for one in (model, exported))
    assert len(ours) == 3 and theirs.skeleton == ours.skeleton
    assert corner_gap(theirs.corners, ours.corners) < 0.5
    assert theirs.keypoints == pytest.approx(ours.keypoints, abs=0.5)
    nothing = exported.detect(photo, 1)
    assert (nothing.corners.shape, nothing.keypoints.shape) == ((0, 4, 2), (0, 2, 3))

    photo.save(tmp_path / "photo.png")
    wanted = exported.detect(photo)
    shown = partial(run_examples, tmp_path / "model.onnx", tmp_path / "photo.png", tmp_path, "onnxruntime")
    assert (np.asarray(shown('"corners"')["image"]) == (255, 0, 0)).all(axis=2).any()
    named = shown('"keypoints"')["objects"]
    assert list(named[0]) == list(wanted.skeleton.names)
    assert np.array(list(named[0].values())) == pytest.approx(wanted.keypoints[0], abs=0.01)

    size = network.spec.input.size_for(Size(*photo.size))
    write_onnx(network, tmp_path / "fixed.onnx", FixedShape(1, size.height, size.width))
    fixed = frcnn.load(tmp_path / "fixed.onnx").detect(photo, 0, max_detections=3)
    assert corner_gap(fixed.corners, ours.corners) < 0.5
    assert fixed.keypoints == pytest.approx(ours.keypoints, abs=0.5)
