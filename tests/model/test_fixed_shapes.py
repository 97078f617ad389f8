"""What a GPU runs, proved without one: the shapes are fixed, and the results are those of the CPU's path."""

import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.api.models import as_detector, open_network
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.config.published import TORCHVISION
from frcnn.data.images import read_image
from frcnn.inference.backend import Selection
from frcnn.model import graphs, suppression, torch_backend
from frcnn.model.batch import Batch
from frcnn.model.card import CardFeeder, FixedShapeDetection
from frcnn.model.fixed_shapes import fixed_shapes
from frcnn.model.network import Network
from frcnn.model.ops import winograd
from frcnn.model.ops.padded_nms import padded_nms
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.training import card_trainer
from networks import noise, target
from shapes import SMALL_DENSE_MODEL, SMALL_FROZEN_MODEL, SMALL_MODEL

CPU = Runtime.choose("cpu", "float32")
DESIGNS = {
    "default": preset_named("dinov2-small").model,
    "fast": preset_named("fast").model,
    "resnet50-fpn": TORCHVISION["fasterrcnn_resnet50_fpn"],
}
SMALL = {
    "default": with_changes(preset_named("dinov2-small"), SMALL_FROZEN_MODEL).model,
    "fast": with_changes(preset_named("fast"), SMALL_DENSE_MODEL).model,
    "resnet50-fpn": with_changes(
        DESIGNS["resnet50-fpn"],
        {
            "backbone.architecture": "test_resnet",
            "neck.channels": 8,
            "head.box_head.width": 16,
            "head.rpn.post_nms_top_k": 60,
            "head.rpn.post_nms_top_k_train": 60,
            "head.rpn.ignore_border_anchors": True,
            "head.roi_sampler.matcher.min_negative_iou": 0.1,
        },
    ),
}


def labelled(width=112, height=84):
    """Two objects and an ignored region, an image without objects, and one in which a class is unverified."""
    crowd = target([[10, 10, 50, 60], [40, 20, 100, 70]], ignored=[[60, 0, 112, 20]])
    partly = replace(target([[30, 30, 70, 62]]), unverified=torch.tensor([False, True]))
    return replace(noise(width, height, crowd, target(), partly))


class FromTheHost(TorchDispatchMode):
    """Notes each tensor that is made of Python's values, whose transfer a CUDA graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function is torch.ops.aten.lift_fresh.default
        return function(*arguments, **options or {})


@pytest.mark.parametrize("design", DESIGNS)
def test_no_shape_in_detection_or_in_a_training_step_depends_on_the_data(design, monkeypatch):
    monkeypatch.setattr(winograd, "suits", lambda _: False)  # which only a CPU uses
    network = Network(DESIGNS[design], "ab")
    network.set_trainable_stages(1)
    tensors = card_trainer.padded(labelled(), network.backbone.strides, 2)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, FromTheHost() as transfers:
        fake = {name: mode.from_tensor(tensor) for name, tensor in tensors.items()}
        with torch.no_grad():
            inputs = fake["pixels"], fake["limits"], torch.zeros(2)
            (table,) = FixedShapeDetection(network, CPU)._boxes(inputs, 100, False)
        with fixed_shapes():
            losses = network.losses(card_trainer.as_batch(fake), torch.Generator())
        gradients = torch.autograd.grad(sum(losses.values()), weights, materialize_grads=True)
        assert transfers.count == 0
        with pytest.raises(RuntimeError, match="nonzero"):  # which shows that this mode can tell
            network.predict(card_trainer.as_batch(fake), Selection(0.1))
    assert table.shape == (3, 100, 7)
    assert [gradient.shape for gradient in gradients] == [weight.shape for weight in weights]


@pytest.mark.parametrize("design", SMALL)
@pytest.mark.parametrize(
    "selection", [Selection(0), Selection(0, 7), Selection(0.005, by_class=(0.005, np.inf))]
)
def test_fixed_shapes_give_the_same_detections(design, selection):
    torch.manual_seed(0)
    network = Network(SMALL[design], "ab")
    batch = Batch([Size(128, 96), Size(100, 96), Size(128, 70)], noise(128, 96, *[target()] * 3).pixels)
    expected = network.predict(batch, selection)
    found = FixedShapeDetection(network, CPU)(batch, selection)
    assert min(map(len, expected)) > 1
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.labels.tolist() == theirs.labels.tolist()
        torch.testing.assert_close(ours.boxes, theirs.boxes, atol=1e-2, rtol=0)
        torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-5, rtol=0)


@pytest.mark.parametrize("design", SMALL)
def test_fixed_shapes_give_the_same_losses_and_gradients_for_the_same_samples(design, monkeypatch):
    # With room for every RoI in the samples, and no jitter, both paths draw the same.
    everything = {"head.roi_sampler.sampler.count": 2000, "head.edge_head.count": 500}
    changes = {} if design == "fast" else everything
    changes |= {"head.rpn.objectness_loss.count": 10_000} if design == "resnet50-fpn" else {}
    monkeypatch.setattr(torch, "randn", lambda *shape, **_: torch.zeros(*shape))
    torch.manual_seed(0)
    network = Network(with_changes(SMALL[design], changes), "ab")
    side = 128 if design == "resnet50-fpn" else 112  # which needs no more canvas
    batch = labelled(side, side)

    def outcome(batch):
        losses = network.losses(batch, torch.Generator())
        weights = list(network.neck.parameters()) + list(network.head.parameters())
        return losses, torch.autograd.grad(sum(losses.values()), weights, materialize_grads=True)

    expected = outcome(batch)
    with fixed_shapes():
        found = outcome(card_trainer.as_batch(card_trainer.padded(batch, network.backbone.strides, 2)))
    assert all(loss > 0 for loss in expected[0].values())
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.fixture
def as_on_a_card(monkeypatch):
    """Takes a GPU's paths on the CPU. In place of a graph, the function runs again on the graph's inputs."""

    def captured(self, tensors, constants):
        inputs = [tensor.clone() for tensor in tensors]
        outputs = self._function(inputs, *constants)
        return graphs._Graph(
            lambda: torch._foreach_copy_(outputs, self._function(inputs, *constants)), inputs, outputs
        )

    monkeypatch.setattr(graphs.Graphs, "_captured", captured)
    monkeypatch.setattr(Runtime, "is_cuda", True)
    monkeypatch.setattr(Runtime, "inference_batch_size", 8)
    for module in (torch_backend, card_trainer):
        monkeypatch.setattr(module, "runs_in_fixed_shapes", lambda _: True)


def assert_alike(found, expected, pixels):
    assert found.names == expected.names
    assert found.boxes == pytest.approx(expected.boxes, abs=pixels)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "masks"), [("builtin", True), ("builtin-fast", False)])
def test_a_cards_path_finds_what_the_cpu_finds_whatever_a_photos_neighbours(
    model, masks, request, monkeypatch
):
    photo = read_image(SAMPLE_PHOTO)
    photos = [photo.resize(size) for size in [(300, 300), (320, 240), (200, 200), (1500, 1500), (640, 480)]]
    network = open_network(model, 168 if masks else 192, {"head.mask_head.enabled": masks})
    expected = list(as_detector(deepcopy(network), CPU).detect_many(photos))
    request.getfixturevalue("as_on_a_card")
    detector = as_detector(network, CPU)
    detector.detect(photo)
    monkeypatch.setattr(Network, "predict", lambda *_: pytest.fail("the shapes were not fixed"))
    batches = []
    stacked = CardFeeder.stacked
    monkeypatch.setattr(
        CardFeeder, "stacked", lambda *given: batches.append(len(given[1])) or stacked(*given)
    )
    tensor = torch.from_numpy(np.array(photos[1])).permute(2, 0, 1)
    found = list(detector.detect_many([photos[0], tensor, *photos[2:]]))
    assert batches == [3, 2]
    for ours, theirs, image in zip(found, expected, photos, strict=True):
        assert len(theirs) > 0
        assert_alike(ours, theirs, pixels=image.width / 100)  # Pillow rounds between its two passes
        assert_alike(detector.detect(image), ours, pixels=0.02)
        if masks:
            assert (ours.masks ^ theirs.masks).mean() < 0.01 < theirs.masks.mean()


def test_an_image_that_needs_more_room_is_detected_in_again(as_on_a_card, monkeypatch):
    torch.manual_seed(0)
    network = Network(SMALL["default"], "ab")
    batch = noise(128, 96, target(), target())
    expected = network.predict(batch, Selection(0))
    backend = torch_backend.TorchBackend(network, CPU)
    backend.detect(batch, Selection(0), ())
    for capacity in ("_MAX_FIXED_PAIRS", "_MAX_FIXED_DETECTIONS"):
        with monkeypatch.context() as patch:
            patch.setattr(suppression, capacity, 5)
            assert FixedShapeDetection(network, CPU)(batch, Selection(0)) is None
            assert list(map(len, backend.detect(batch, Selection(0), ()))) == list(map(len, expected))


@pytest.mark.parametrize(
    ("design", "changes"),
    [("default", {"head.rpn.pre_nms_top_k": 9999}), ("fast", {"head.pre_nms_top_k": 5})],
)
def test_a_crowd_of_likely_boxes_is_noticed(design, changes):
    network = Network(with_changes(SMALL[design], changes), "ab")
    scorer = network.head.classifier if design == "fast" else network.head.proposal_source.objectness
    assert FixedShapeDetection(network, CPU)(noise(128, 96), Selection(0)) is not None
    torch.nn.init.constant_(scorer.bias, 5)
    assert FixedShapeDetection(network, CPU)(noise(128, 96), Selection(0)) is None


@pytest.mark.slow
def test_a_cards_trainer_learns_and_goes_on_after_a_stop(shapes, as_on_a_card, tmp_path, caplog):
    def stop(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    options = {"preset": "resnet18-fpn", "epochs": 6, "settings": SMALL_MODEL, "precision": "float32"}
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(shapes, tmp_path, on_epoch=stop, **options)
    detector = frcnn.train(shapes, tmp_path, resume=True, **options)
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.5
    assert "CUDA graph" not in caplog.text


def test_a_cards_trainer_keeps_finite_weights_and_stops_if_the_loss_is_not(
    few_shapes, as_on_a_card, tmp_path, monkeypatch
):
    networks = []
    losses = Network.losses

    def spoiled(network, *given):
        networks.append(network)
        return {name: loss * torch.nan for name, loss in losses(network, *given).items()}

    monkeypatch.setattr(Network, "losses", spoiled)
    with pytest.raises(frcnn.FrcnnError, match="not finite for 10 steps in a row"):
        frcnn.train(few_shapes, tmp_path, epochs=9, settings=SMALL_FROZEN_MODEL, precision="float32")
    assert all(weight.isfinite().all() for weight in networks[0].parameters())


@pytest.mark.parametrize("fault", ["none", "ignores its inputs", "cannot be captured"])
def test_a_graph_is_used_only_if_it_gives_the_functions_results(fault, monkeypatch, caplog):
    calls = []

    def doubled(tensors):
        calls.append(tensors)
        return [2 * tensors[0]]

    def captured(self, tensors, constants):
        if fault == "cannot be captured":
            raise RuntimeError("operation not permitted")
        inputs = [tensors[0].clone()]
        outputs = [2 * inputs[0]]
        return graphs._Graph(lambda: fault == "none" and outputs[0].copy_(2 * inputs[0]), inputs, outputs)

    monkeypatch.setattr(graphs.Graphs, "_captured", captured)
    function = graphs.Graphs(doubled)
    assert [function([torch.tensor([float(n)])])[0].item() for n in range(9)] == list(range(0, 18, 2))
    assert len(calls) == (4 if fault == "none" else 9)  # twice before the capture, and twice to check it
    assert ("CUDA graph" in caplog.text) == (fault != "none")


def random_case(seed, images, count):
    generator = torch.Generator().manual_seed(seed)
    boxes = (
        torch.randint(40, (images, count, 2, 2), generator=generator).sort(dim=2).values.flatten(2).float()
    )
    return (
        boxes,
        torch.rand(images, count, generator=generator),
        torch.randint(2, (images, count), generator=generator),
    )


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 80), st.integers(1, 60))
def test_padded_nms_keeps_what_torchvision_keeps_of_the_boxes_that_are_not_empty(seed, images, count, limit):
    boxes, scores, groups = random_case(seed, images, count)
    for image, kept in enumerate(padded_nms(boxes, scores, groups, 0.5, limit).tolist()):
        real = torchvision.ops.box_area(boxes[image]).nonzero()[:, 0]
        survivors = real[
            torchvision.ops.batched_nms(boxes[image, real], scores[image, real], groups[image, real], 0.5)
        ]
        assert kept == (survivors.tolist() + [-1] * limit)[:limit]


IN_THE_INTERPRETER = """
import sys, torch
from frcnn.model.ops import nms_kernel

nms_kernel.BLOCK = 32
boxes, groups, expected = torch.load(sys.argv[1])
for limit in (expected.shape[1], 9, 1):
    kept = torch.full((len(boxes), limit), -1)
    nms_kernel.suppress(boxes, groups, kept, 0.5)
    assert kept.equal(expected[:, :limit]), kept
"""


@pytest.mark.slow
def test_the_triton_kernel_matches_its_reference_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    boxes, _, groups = random_case(0, 2, 75)
    expected = padded_nms(boxes, -torch.arange(75.0).expand(2, -1), groups, 0.5, 75)
    assert 32 < (expected[0] >= 0).sum() < 70
    torch.save((boxes, groups.int(), expected), tmp_path / "case.pt")
    command = [sys.executable, "-c", IN_THE_INTERPRETER, tmp_path / "case.pt"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
def test_the_triton_kernel_compiles_for_an_h100(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from frcnn.model.ops import nms_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*fp32", "*i32", "*i64", "i32", "i32", "fp32", "constexpr"]
    signature = dict(zip(nms_kernel.greedy_nms.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(nms_kernel.greedy_nms, signature, {"block": nms_kernel.BLOCK})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    assert "sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
