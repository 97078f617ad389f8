"""A detector as a PyTorch module, in a loop of the user's own."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torchvision.transforms.v2.functional import to_image
from torchvision.tv_tensors import BoundingBoxes

import frcnn
from shapes import NARROW, SMALL_DENSE_MODEL, SMALL_FROZEN_MODEL, SMALL_MASK_HEAD, SMALL_MODEL

OF_TRAINING = ("optimiser", "learning_rate", "backbone_learning_rate", "warmup_fraction", "max_grad_norm")
DESIGNS = {
    "resnet18-fpn": SMALL_MODEL,
    "dinov2-small": SMALL_FROZEN_MODEL,
    "fast": SMALL_DENSE_MODEL,
    "vgg16": {name: value for name, value in NARROW.items() if name not in OF_TRAINING},
}
TARGETS = [
    {"boxes": torch.tensor([[10.0, 5, 40, 35]]), "labels": torch.tensor([1])},
    {"boxes": [], "labels": []},
]


def small(preset="resnet18-fpn"):
    torch.manual_seed(0)
    return frcnn.torch_module(preset=preset, classes=["cat", "dog"], settings=DESIGNS[preset])


def images():
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(3, 48, 64, generator=generator), torch.rand(3, 70, 50, generator=generator)]


@pytest.mark.parametrize("preset", DESIGNS)
def test_every_design_learns_detects_and_saves(preset, tmp_path):
    module = small(preset).train()
    statistics = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.autocast("cpu", torch.bfloat16, enabled=preset != "vgg16"):
        losses = module.losses(images(), TARGETS)
    assert all(loss.ndim == 0 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    learns = [weight.grad is not None for weight in module.network.backbone.parameters()]
    assert any(learns) == (preset != "dinov2-small")
    assert all(torch.equal(buffer, statistics[name]) for name, buffer in module.named_buffers())

    module.score_threshold = 0
    results = module(images())
    assert [set(one) for one in results] == [{"boxes", "scores", "labels"}] * 2
    assert (results[1]["boxes"] <= torch.tensor([50, 70, 50, 70])).all()
    module.save(tmp_path / "model.safetensors")
    again = frcnn.torch_module(tmp_path / "model.safetensors")
    again.score_threshold = 0
    torch.testing.assert_close(again(images()), results)


def test_it_finds_what_the_detector_finds(shapes, detector):
    photo = max(frcnn.read_dataset(shapes).split("test"), key=len).path
    expected = detector.detect(photo, 0.5)
    module = frcnn.torch_module(detector)
    module.score_threshold = 0.5
    (found,) = module([to_image(Image.open(photo)) / 255])
    assert found["labels"].tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(found["boxes"], expected.boxes, atol=0.3)


def test_the_true_boxes_give_a_trained_model_the_lowest_loss_at_any_size(shapes, run):
    photo = max(frcnn.read_dataset(shapes).split("test"), key=len)
    image = to_image(Image.open(photo.path)) / 255
    doubled = image.repeat_interleave(2, 1).repeat_interleave(2, 2)
    module = frcnn.torch_module(run)

    def loss(image, boxes):
        torch.manual_seed(0)
        return sum(module.losses([image], [{"boxes": boxes, "labels": photo.labels}]).values()).item()

    sides = np.hstack([photo.boxes[:, :2], photo.boxes[:, 2:] - photo.boxes[:, :2]])
    assert loss(image, BoundingBoxes(sides, format="XYWH", canvas_size=image.shape[1:])) == pytest.approx(
        loss(image, photo.boxes), rel=1e-3
    )
    assert loss(doubled, 2 * photo.boxes) < 0.5 * loss(doubled, photo.boxes)


def test_rotated_boxes_are_learned_and_given():
    module = frcnn.torch_module(preset="resnet18-fpn", classes=["a", "b"], rotated=True, settings=SMALL_MODEL)

    def losses(target):
        torch.manual_seed(0)
        return module.losses(images(), [target, TARGETS[1]])

    upright, turned = (
        losses(TARGETS[0]),
        losses(TARGETS[0] | {"corners": [[[25, 5], [40, 20], [25, 35], [10, 20]]]}),
    )
    assert upright["rpn_box"] == turned["rpn_box"]
    assert sum(upright.values()) != sum(turned.values())
    module.max_detections = 3
    assert module(images())[0]["corners"].shape[1:] == (4, 2)


def test_it_learns_under_ddp():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        module = DistributedDataParallel(small(), find_unused_parameters=True)
        for _ in range(2):  # a weight that DDP has missed fails the second step
            sum(module(images(), TARGETS).values()).backward()
        assert module.module.network.head.box_head.classifier.weight.grad.any()
    finally:
        dist.destroy_process_group()


def test_mistakes_are_refused_in_words(tmp_path):
    module = small()
    (tmp_path / "other.safetensors").write_text("mine")
    for call, words in (
        (lambda: frcnn.torch_module(preset="fast"), "names of its classes"),
        (lambda: frcnn.torch_module(preset="fast", classes="cat"), "list of names"),
        (lambda: module(images()[0]), r"write \[image\]"),
        (lambda: module([255 * images()[0]]), "floats from 0 to 1"),
        (lambda: module.losses(images(), TARGETS[:1]), "one for each of the 2"),
        (lambda: module.losses(images()[:1], [TARGETS[0] | {"labels": [2]}]), "count from 0"),
        (lambda: module.save(tmp_path / "model.pt"), "ends in .safetensors"),
        (lambda: module.save(tmp_path / "other.safetensors"), "will not be overwritten"),
    ):
        with pytest.raises(frcnn.FrcnnError, match=words):
            call()


@pytest.mark.slow
def test_the_penn_fudan_example_trains_scores_and_saves(cli, tmp_path, capsys):
    for folder in ("PNGImages", "PedMasks"):
        (tmp_path / folder).mkdir()
    for number in range(8):
        painted = np.zeros((64, 80), np.uint8)
        painted[8:56, 4 + number : 24 + number] = 1
        painted[16 + number : 60, 50:70] = 2
        Image.fromarray(painted).save(tmp_path / f"PedMasks/{number}_mask.png")
        Image.fromarray(120 * painted).convert("RGB").save(tmp_path / f"PNGImages/{number}.png")
    example = runpy.run_path(Path(__file__).parents[2] / "examples/penn_fudan.py")
    out = tmp_path / "people.safetensors"
    example["main"](tmp_path, out, epochs=1, preset="resnet18-fpn", settings=SMALL_MODEL | SMALL_MASK_HEAD)
    assert "epoch 1: segm AP" in capsys.readouterr().out
    result = cli("detect", tmp_path / "PNGImages/0.png", "--model", out, "--threshold=0", "--json")
    assert {(one["class"], "mask" in one) for one in json.loads(result.out)["detections"]} == {
        ("person", True)
    }
