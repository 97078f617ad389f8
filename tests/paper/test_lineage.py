"""The detectors that came before and after Faster R-CNN."""

import json
import signal
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn.svm import LinearSVC
from torchvision.models.detection import ssd300_vgg16

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.inference.backend import Selection
from frcnn.model.batch import Batch
from frcnn.model.head import FeatureMaps
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.paper.models.multibox import bipartite_matching
from frcnn.paper.specs import SvmSpec
from frcnn.paper.training import svms
from frcnn.paper.training.procedure import clustered
from frcnn.structures.boxes import Size
from frcnn.weights.importing.convert import _convert
from frcnn.weights.importing.layouts import PixelFormat
from networks import noise, target
from shapes import NARROW, SMALL_FROZEN_MODEL, as_options, without_rpn

SMALL = {"batch_size": 4, "trained_stages": 9, "backbone.layers": [3]}
TWO_STAGES = without_rpn(NARROW) | SMALL | {"input": {"long_side": 80, "size_divisor": 1}}
WITH_SVMS = TWO_STAGES | {"head.svm.ridge": 100}
ONE_STAGE = {name: value for name, value in NARROW.items() if not name.startswith("head.")} | SMALL
ONE_STAGE |= {"input": {"long_side": 64, "square": True}, "augmentation": {"zoom": 1.2, "colour": 0}}
NARROWED = {
    "rcnn": WITH_SVMS | {"head.crop_size": 32},
    "sppnet": WITH_SVMS | {"head.pooler.image_scales": [1, 2], "trained_stages": 0},
    "multibox": TWO_STAGES | {"head.multibox": {"priors": 60, "channels": 8, "width": 64}},
    "ssd300": ONE_STAGE | {"head.channels": 32, "backbone.layers": [2, 3]},
    "yolo": ONE_STAGE | {"head": {"type": "yolo", "grid": 2, "channels": 32, "hidden_width": 128}},
}
NARROWED["yolo"] |= {"head.hidden_dropout": 0}
del NARROWED["sppnet"]["backbone_learning_rate"]
EPOCHS = {"rcnn": 1, "sppnet": 2, "multibox": 7, "ssd300": 8, "yolo": 18}


def narrow(preset, **changes):
    torch.manual_seed(0)
    return Network(with_changes(preset_named(preset), NARROWED[preset] | changes).model, ["a", "b"])


def facts(cli, preset, *options):
    return json.loads(cli("info", "--preset", preset, "--json", *options).out)


def test_multibox_has_6_million_output_weights_where_the_rpn_has_27_648():
    with torch.device("meta"):
        multibox, rpn = (
            Network(preset_named(name).model, "a").head.proposal_source for name in ("multibox", "vgg16")
        )
    assert multibox.output.weight.numel() == 1536 * (4 + 1) * 800 == 6_144_000
    assert rpn.objectness.weight.numel() + rpn.regressor.weight.numel() == 27_648
    assert round(sum(layer.weight.numel() for layer in (multibox.hidden, multibox.output)), -6) == 28e6


def test_ssd300_has_8732_default_boxes_on_six_maps(cli):
    said = facts(cli, "ssd300")
    assert (said["input"], said["anchors"]) == ([300, 300], 8732)
    assert said["feature_maps"] == [[side, side] for side in (38, 19, 10, 5, 3, 1)]
    assert sum(facts(cli, "ssd300", "--classes", 90)["parameters"].values()) == 35_641_826  # torchvision's


def test_yolo_gives_7_by_7_by_30(cli):
    assert facts(cli, "yolo")["output"] == [7, 7, 30]
    assert "7x7x30" in cli("info", "--preset", "yolo").out


@pytest.mark.parametrize(("method", "moves"), [("rpn", True), ("multibox", False)])
def test_an_rpns_proposals_move_with_the_image_and_those_of_multibox_do_not(method, moves):
    changes = {"head.proposals.method": method, "head.rpn.post_nms_top_k": 6000, "head.rpn.nms_iou": 1}
    network = narrow("multibox", **changes, **{"backbone.layers": [5], "head.multibox": {"width": 64}})
    for layer in network.head.proposal_source.output_layers():
        torch.nn.init.normal_(layer.weight, std=0.02)
    image = torch.zeros(1, 512, 512, 3)
    image[:, 208:272, 208:272] = 255 * torch.rand(64, 64, 3)

    def proposals(pixels):
        with torch.no_grad():
            return network.head.proposal_source(network.feature_maps(Batch.of_pixels(pixels)))[0].boxes

    before, after = proposals(image), proposals(image.roll(16, dims=2))
    near = before[((before > 120) & (before < 376)).all(dim=1)]  # where the image's border cannot be seen
    moved = near + torch.tensor([16, 0, 16, 0])
    found = (moved[:, None] - after).abs().amax(dim=2).amin(dim=1) < 0.01
    assert len(near) >= 5
    assert found.tolist() == [moves] * len(near)
    assert not ((near[:, None] - after).abs().amax(dim=2).amin(dim=1) < 1e-4).all()  # both see the change


@given(st.integers(0, 1000), st.integers(0, 3))
def test_bipartite_matching_has_the_least_cost_of_all(seed, count):
    generator = torch.Generator().manual_seed(seed)
    objects, priors = torch.rand(count, 4, generator=generator), torch.rand(5, 4, generator=generator)
    rows, columns = bipartite_matching(objects, priors)
    costs = [(objects - priors[list(chosen)]).square().sum() for chosen in permutations(range(5), count)]
    assert (objects[rows] - priors[columns]).square().sum().item() == pytest.approx(min(costs).item())


def test_priors_gather_at_the_boxes_and_their_mirror_images():
    priors = clustered(np.array([[0.1, 0.2, 0.3, 0.6]]), 2, np.random.default_rng(1))
    assert np.sort(priors, axis=0) == pytest.approx(
        np.array([[0.1, 0.2, 0.3, 0.6], [0.7, 0.2, 0.9, 0.6]]), abs=0.03
    )


@pytest.mark.slow
def test_ssds_losses_are_torchvisions():
    torch.manual_seed(0)
    peer = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=3)
    head = _convert(peer.state_dict(), "", None, None, {}, PixelFormat())[0].head
    maps = [torch.rand(2, 512, side, side) for side in (38, 19)]
    boxes = [[[20, 30, 120, 200], [25, 30, 120, 190], [200, 200, 210, 215]], [[0, 0, 300, 280]]]
    batch = Batch([Size(300, 300)] * 2, targets=[target(rows) for rows in boxes])
    with torch.no_grad():
        ours = head.losses(FeatureMaps(batch, maps, maps[-1:]), torch.Generator())
        own = head.own_maps(FeatureMaps(batch, maps, maps[-1:]))
        peer.backbone.forward = lambda _: dict(enumerate(own))
        truth = [{"boxes": one.objects.boxes, "labels": one.objects.labels + 1} for one in batch.targets]
        theirs = peer([torch.zeros(3, 300, 300)] * 2, truth)
    assert ours["ssd_class"].item() == pytest.approx(theirs["classification"].item(), rel=1e-4)
    assert ours["ssd_box"].item() == pytest.approx(theirs["bbox_regression"].item(), rel=1e-4)


def test_yolos_losses_by_hand():
    network = narrow("yolo", **{"head.grid": 3, "input.long_side": 96})  # 3 by 3 cells of 32 pixels
    torch.nn.init.zeros_(network.head.output.weight)
    # In every cell, a box of 24 pixels with a confidence of 0.2, and one of 54 with 0.4.
    network.head.output.bias.data = torch.tensor(
        [0.5, 0.5, 0.5, 0.5, 0.2, 0.5, 0.5, 0.75, 0.75, 0.4, 0.7, 0.1] * 9
    )
    # The second object shares the middle cell with the first, and is lost.
    truth = target([[28, 36, 52, 60], [30, 30, 66, 66]], ignored=[[0, 0, 32, 32]])
    losses = network.losses(noise(96, 96, truth), torch.Generator())
    overlap = 16 * 24 / (2 * 24 * 24 - 16 * 24)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "yolo_box": 5 * 0.25**2,
            "yolo_confidence": (0.2 - overlap) ** 2 + 0.5 * (7 * 0.2**2 + 8 * 0.4**2),
            "yolo_class": 0.3**2 + 0.1**2,
        }
    )


def test_rcnn_runs_the_backbone_on_each_box_with_its_context():
    network, batch = narrow("rcnn", **{"head.pooler.context": 32 / 24}), noise(80, 80)
    with torch.no_grad():
        grids, _ = network.head.pooled(
            network.feature_maps(batch), Rois.of([torch.tensor([[14.0, 24, 38, 48]])])
        )
        expected = F.max_pool2d(network.backbone(batch.pixels[:, 20:52, 10:42])[-1], 2)
    torch.testing.assert_close(grids, expected.permute(0, 2, 3, 1), atol=1e-3, rtol=1e-3)


def test_sppnet_pools_every_grid_at_the_scale_that_brings_a_box_nearest_to_224_pixels():
    network, batch = narrow("sppnet", **{"head.pooler.image_scales": [1, 2]}), noise(240, 240)
    boxes = torch.tensor([[8.0, 8, 103, 103], [0, 0, 189, 189], [16, 8, 111, 103]])
    with torch.no_grad():
        grids, coarser = network.head.pooled(
            network.head.pyramid(network.feature_maps(batch)), Rois.of([boxes])
        )
        doubled = F.interpolate(batch.pixels.permute(0, 3, 1, 2).float(), scale_factor=2, mode="bilinear")
        small, large = (
            network.backbone(pixels)[-1][0] for pixels in (batch.pixels, doubled.permute(0, 2, 3, 1))
        )
    windows = [large[:, 4:52, 4:52], small[:, :48, :48], large[:, 4:52, 8:56]]
    for row, window in enumerate(windows):
        levels = [F.adaptive_max_pool2d(window, bins).permute(1, 2, 0).flatten() for bins in (4, 3, 2, 1)]
        torch.testing.assert_close(torch.cat([grids[row].flatten(), coarser[row]]), torch.cat(levels))


def test_mining_hard_negatives_gives_the_svm_of_all_the_negatives(monkeypatch):
    monkeypatch.setattr(svms, "_NEGATIVES_BEFORE_REFITTING", 100)
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(4, 5, (100, 16)), rng.normal(-2, 5, (5000, 16))
    mined = svms.MinedSvm(positives, SvmSpec())
    for part in np.split(negatives, 100):
        mined.offer(part)
    mined.fit()
    whole = LinearSVC(loss="hinge", C=0.001, class_weight={1: 2}, intercept_scaling=10, max_iter=10**5)
    whole.fit(np.concatenate([positives, negatives]), [1] * 100 + [0] * 5000)
    assert mined.margins(positives) == pytest.approx(whole.decision_function(positives), abs=0.1)
    assert len(mined.negatives[0]) < 500
    weight, bias = mined.calibrated()  # whose probabilities add up to the number of positives
    seen = np.concatenate([positives, *mined.negatives])
    assert (1 / (1 + np.exp(-seen @ weight - bias))).sum() == pytest.approx(100, abs=1)


@pytest.mark.parametrize("preset", NARROWED)
def test_an_image_without_objects_or_proposals_gives_finite_losses(preset):
    network = narrow(preset)
    for proposals in (torch.zeros(0, 4), torch.tensor([[0.0, 0, 40, 40]])):
        for truth in (target(), replace(target([[5, 5, 50, 50]]), unverified=torch.tensor([False, True]))):
            batch = replace(noise(96, 96, truth), proposals=[proposals])
            assert all(loss.isfinite() for loss in network.losses(batch, torch.Generator()).values())
            assert network.predict(batch, Selection(0))[0].boxes.isfinite().all()


@pytest.fixture(scope="session")
def near_misses(shapes, made_once):
    """A file of proposals that stands in for Selective Search, which takes a second for each image."""

    def write(path):
        rng, lines = np.random.default_rng(0), []
        for sample in frcnn.read_dataset(shapes).samples:
            corners = rng.uniform(0, 100, (22, 2))
            anywhere = np.hstack([corners, corners + rng.uniform(15, 60, (22, 2))])
            near = sample.objects["box"].repeat(6, axis=0)
            boxes = np.concatenate([near + rng.normal(0, 4, near.shape), anywhere])
            found = [{"class": "object", "score": 1, "box": box} for box in boxes.tolist()]
            width, height = Image.open(sample.path).size
            lines.append({"image": str(sample.path), "width": width, "height": height, "detections": found})
        path.write_text("\n".join(map(json.dumps, lines)))

    return made_once("near-misses.jsonl", write)


@pytest.mark.slow
@pytest.mark.parametrize("preset", NARROWED)
def test_each_learns_shapes_and_runs_through_every_command(preset, shapes, near_misses, cli, tmp_path):
    settings, searching = NARROWED[preset], []
    if preset_named(preset).model.head.needs_proposals:
        settings = settings | {"head.proposals": {"method": "file", "path": str(near_misses)}}
        searching = ["--set", "head.proposals.method=selective-search"]
    options = [
        "--preset",
        preset,
        "--epochs",
        EPOCHS[preset],
        "--val-split",
        "none",
        "--precision",
        "float32",
    ]
    assert cli("train", shapes, "--out", tmp_path, *options, *as_options(settings)).status == 0
    model, photo = ["--model", tmp_path], shapes / "val/val0.png"
    scores = json.loads(cli("evaluate", shapes, *model, "--json").out)
    assert scores["summary"]["AP50"] > 0.3
    assert json.loads(cli("detect", photo, *model, "--threshold", 0.05, "--json").out)["detections"]
    assert "has none" in cli("steps", photo, *model, *searching, "--out", tmp_path / "steps.png").err
    assert json.loads(cli("info", *model, "--json").out)["classes"] == 3
    times = json.loads(cli("bench", *model, *searching, "--repeats", 1, "--json").out)["milliseconds"]
    assert ("proposals" in times) == (preset not in ("ssd300", "yolo"))
    if preset in ("ssd300", "yolo"):
        assert cli("export", *model, "--out", tmp_path / "model.onnx").status == 0
        exported = json.loads(cli("evaluate", shapes, "--model", tmp_path / "model.onnx", "--json").out)
        assert exported["summary"]["AP50"] == pytest.approx(scores["summary"]["AP50"], abs=0.02)
    if preset == "multibox":
        (tmp_path / "proposals.jsonl").write_text(cli("propose", shapes / "test", *model).out)
        recalls = json.loads(cli("recall", shapes, tmp_path / "proposals.jsonl", "--json").out)["recall"]
        assert recalls["proposals"]["300"][0] > 0.6
        assert "they would be untrained" in " ".join(
            cli("propose", photo, *model, "--method", "rpn").err.split()
        )


@pytest.mark.slow
def test_a_run_that_is_stopped_among_the_svms_keeps_its_fine_tuning(
    shapes, near_misses, tmp_path, monkeypatch
):
    settings = NARROWED["rcnn"] | {"head.proposals": {"method": "file", "path": str(near_misses)}}
    options = {"preset": "rcnn", "epochs": 1, "train_split": "val", "val_split": "test", "settings": settings}
    frcnn.train(shapes, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(svms.MinedSvm, "fit", lambda _: signal.raise_signal(signal.SIGTERM))
        frcnn.train(shapes, tmp_path / "stopped", **options)
    records = []
    frcnn.train(shapes, tmp_path / "stopped", resume=True, on_epoch=records.append, **options)
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "stopped"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert len(records) == 1  # that of the SVMs


def test_a_file_of_proposals_that_would_not_be_read_is_refused(few_shapes, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=r"only with head\.proposals\.method=file"):
        frcnn.train(few_shapes, tmp_path, preset="fast-rcnn", settings={"head.proposals.path": "mine.jsonl"})


@pytest.mark.slow
def test_the_lineage_table_has_all_seven_beside_their_published_figures(few_shapes, cli, tmp_path):
    small = SMALL_FROZEN_MODEL | {"head.rpn.post_nms_top_k": 20}
    options = [
        "--preset",
        "dinov2-small",
        "--epochs",
        1,
        "--images",
        2,
        "--test-images",
        1,
        *as_options(small),
    ]
    result = cli("tables", few_shapes, "--out", tmp_path, "--only", "lineage", *options)
    rows = [line.split(" | ") for line in result.out.splitlines() if line.startswith("| ")][2:]
    assert [(row[0][2:], row[3], "+" in row[2]) for row in rows] == [
        ("R-CNN", "66.0", True),
        ("SPPnet", "63.1", True),
        ("Fast R-CNN", "66.9", True),
        ("MultiBox", "29.0", False),
        ("Faster R-CNN", "69.9", False),
        ("YOLO", "66.4", False),
        ("SSD", "74.3", False),
    ], result.err
    last_epochs = [
        json.loads((tmp_path / "runs" / name / "metrics.jsonl").read_text().splitlines()[-1])["epoch"]
        for name in ("fast-rcnn", "yolo", "ssd")
    ]
    assert last_epochs == [1, 5, 5]
    assert Image.open(tmp_path / "lineage.png").width > 500
