"""The one-stage head."""

import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.inference.backend import Selection
from frcnn.model import suppression
from frcnn.model.dense import assigner
from frcnn.model.dense.assigner import Cells, assign
from frcnn.model.matcher import BACKGROUND
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.model.suppression import select_best_pairs, select_detections
from networks import noise, target
from shapes import SMALL_DENSE_MODEL, SMALL_FROZEN_MODEL, SMALL_MASK_HEAD

ROW = Cells(torch.tensor([[x, 4.0] for x in range(4, 80, 8)]), torch.full((10,), 8.0))


def batch_matches(boxes, objects):
    """Both hold an entry for each image."""
    truth = Rois.of([target(of_image).objects.boxes for of_image in objects])
    logits, labels = torch.zeros(len(boxes), 10, 1), torch.zeros_like(truth.images)
    return assign(ROW, torch.stack(list(map(torch.as_tensor, boxes))), logits, truth, labels)


def matches(boxes, objects):
    return batch_matches([boxes], [objects])[0].tolist()


def random_boxes(generator, count):
    corners = 60 * torch.rand(count, 2, generator=generator) * torch.tensor([1, 0.05])
    return torch.cat([corners, corners + 2 + 20 * torch.rand(count, 2, generator=generator)], dim=1)


def test_an_object_gets_as_many_cells_as_their_ious_add_up_to():
    # The five cells inside have IoUs of 0.2, 0.9, 0.5, 0.8 and 0.1. The perfect boxes outside do not count.
    boxes = [[0.0, 0, width, 8] for width in (8, 36, 20, 32, 4, 40, 40, 40, 40, 40)]
    assert matches(boxes, [[0, 0, 40, 8]]) == [BACKGROUND, 0, BACKGROUND, 0, *[BACKGROUND] * 6]


def test_an_object_between_the_centres_of_cells_still_gets_the_nearest():
    assert matches(torch.zeros(10, 4), [[21, 1, 23, 3]]) == [BACKGROUND] * 2 + [0] + [BACKGROUND] * 7


@given(st.integers(0, 1000))
def test_objects_in_parts_get_the_same_cells_as_all_at_once(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes, objects = random_boxes(generator, 10), random_boxes(generator, 5)
    whole = matches(boxes, objects)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assigner, "pairs_at_once", lambda _: 20)
        assert matches(boxes, objects) == whole


def test_a_cell_that_two_objects_want_goes_to_the_one_whose_box_it_gives():
    boxes = torch.tensor([[16.0, 0, 24, 8]] * 10)
    assert matches(boxes, [[18, 2, 22, 6], [16, 0, 24, 8]]) == [BACKGROUND] * 2 + [1] + [BACKGROUND] * 7


@given(st.integers(0, 1000), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_an_image_gets_the_same_cells_in_a_batch_as_alone(seed, counts):
    generator = torch.Generator().manual_seed(seed)
    boxes = [random_boxes(generator, 10) for _ in counts]
    objects = [random_boxes(generator, count) for count in counts]
    for image, found in enumerate(batch_matches(boxes, objects)):
        renumbered = found.where(found == BACKGROUND, found - sum(counts[:image]))
        assert renumbered.tolist() == matches(boxes[image], objects[image])


@given(st.integers(0, 1000), st.sampled_from([Selection(0.3), Selection.of([0.2, float("inf"), 0.6], 7)]))
def test_choosing_the_best_pairs_first_changes_no_detection(seed, selection):
    generator = torch.Generator().manual_seed(seed)
    boxes, scores = random_boxes(generator, 30), torch.rand(30, 3, generator=generator)
    ours = select_best_pairs(boxes, scores, selection, 90, 0.5)
    plain = select_detections(boxes[:, None].expand(-1, 3, -1), scores, selection, 0.5)
    assert (ours.boxes.tolist(), ours.labels.tolist()) == (plain.boxes.tolist(), plain.labels.tolist())


def test_a_crowd_of_likely_boxes_passes_the_cap_before_nms():
    boxes = torch.tensor([[10.0 * x, 0, 10 * x + 8, 8] for x in range(60)])
    scores = torch.tensor([[0.6]] * 40 + [[0.05]] * 20)
    assert len(select_best_pairs(boxes, scores, Selection(0), 10, 0.5)) == 40


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_boxes_that_overlap_enough_vote_with_their_scores_at_any_threshold(threshold):
    # The second overlaps the first by 96 / 104, and the third by only 80 / 120.
    boxes = torch.tensor([[1001.0, 0, 1101, 10], [1005, 0, 1105, 10], [1021, 0, 1121, 10]])
    scores = torch.tensor([[0.6, 0], [0.2, 0.05], [0.3, 0]])
    with torch.autocast("cpu", torch.bfloat16):  # which has no number between 1000 and 1004
        found = select_best_pairs(boxes, scores, Selection(threshold), 10, nms_iou=0.5, voting_iou=0.75)
    assert found.boxes.tolist() == [pytest.approx([1002, 0, 1102, 10])]
    assert (found.scores.tolist(), found.labels.tolist()) == ([pytest.approx(0.6)], [0])


@given(st.integers(0, 1000))
def test_of_boxes_with_equal_scores_the_same_one_wins_at_any_threshold(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes = random_boxes(generator, 60)
    scores = torch.randint(10, (60, 2), generator=generator) / 10  # as coarse as in half precision
    strict, lenient = (select_best_pairs(boxes, scores, Selection(t), 120, 0.3) for t in (0.55, 0.05))
    assert strict.boxes.tolist() == lenient.boxes[lenient.scores >= 0.55].tolist()


@given(st.integers(0, 1000))
def test_voting_takes_no_box_over_the_images_border(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes = (torch.tensor([0, 0, 96, 96]) + 3 * torch.randn(20, 4, generator=generator)).clamp(0, 93)
    found = select_best_pairs(boxes, torch.rand(20, 5, generator=generator), Selection(0), 100, 0.6, 0.75)
    assert 0 <= found.boxes.min() <= found.boxes.max() <= 93


def test_a_box_without_voters_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(suppression, "_MAX_VOTERS", 1)
    boxes, scores = torch.tensor([[0.0, 0, 8, 8], [20, 0, 28, 8]]), torch.tensor([[0.5], [0.25]])
    assert select_best_pairs(boxes, scores, Selection(0.1), 10, 0.5, 0.75).boxes.tolist() == boxes.tolist()


def test_ignored_regions_and_classes_that_nobody_looked_for_are_no_background():
    network = Network(with_changes(PRESETS["fast"], SMALL_DENSE_MODEL).model, ["a", "b"])
    torch.nn.init.zeros_(network.head.classifier.weight)

    def loss(truth):
        return network.losses(noise(64, 64, truth), torch.Generator())["dense_score"].item()

    whole = loss(target())
    assert whole > 0
    assert loss(target(ignored=[[0, 0, 32, 64]])) == pytest.approx(whole / 2)
    assert loss(replace(target(), unverified=torch.tensor([True, False]))) == pytest.approx(whole / 2)


def test_its_onnx_file_is_timed_and_scores_the_same(shapes, student_run, tmp_path, cli):
    result = cli("export", "--model", student_run, "--out", tmp_path / "dense.onnx", "--data", shapes)
    assert result.err.index("Converting") < result.err.index("Comparing") < result.err.index("Scoring both")
    said = " ".join(result.err.split())
    before, after = map(float, re.search(r"AP of ([\d.]+) and the file of ([\d.]+),", said).groups())
    assert (before > 0.3, after) == (True, pytest.approx(before, abs=0.02))
    assert re.search(r"takes \d+ ms", said)
    assert (said.count("Scoring the test split"), f"or {after - before:+.3f}" in said) == (1, True)


def test_it_is_a_setting_on_a_frozen_transformer_with_tiles_and_masks(few_outlined, tmp_path):
    below_head = {name: value for name, value in SMALL_FROZEN_MODEL.items() if not name.startswith("head.")}
    settings = below_head | {"head": "dense", "input.tile": 100} | SMALL_MASK_HEAD
    detector = frcnn.train(few_outlined, tmp_path, epochs=1, settings=settings)
    found = detector.detect(few_outlined / "val/val0.png", 0, max_detections=3)
    assert found.masks.shape == (3, found.height, found.width)
    assert {"dense_score", "head_mask"} <= json.loads((tmp_path / "metrics.jsonl").read_text()).keys()


def test_it_is_described_and_timed(student_run, cli):
    facts = json.loads(cli("info", "--preset", "fast", "--size", "320x320", "--json").out)
    assert (facts["feature_maps"], facts["anchors"]) == ([[40, 40], [20, 20], [10, 10]], 0)
    # Two 3 by 3 convolutions of 96 channels, and outputs for 20 classes and 4 deltas.
    assert facts["parameters"]["head"] == 2 * (9 * 96 + 1) * 96 + 97 * (20 + 4)
    times = json.loads(cli("bench", "--model", student_run, "--json").out)["milliseconds"]
    assert list(times) == ["convolutions", "head", "total"]


def test_what_needs_two_stages_is_refused_in_words(shapes, run, student_run, tmp_path, cli):
    photo, train = shapes / "val/val0.png", ("train", shapes, "--preset", "fast", "--out", tmp_path / "run")
    for arguments, words in (
        (("propose", photo, "--model", student_run), "makes no proposals of its own"),
        (
            ("steps", photo, "--model", student_run, "--out", tmp_path / "a.png"),
            "this model has none",
        ),
        (("detect", photo, "--model", run, "--set", "head=dense"), "only training can"),
        ((*train, "--set", "scheme=alternating"), "is for two stages"),
    ):
        result = cli(*arguments)
        assert (result.status, words in " ".join(result.err.split())) == (1, True), result.err
