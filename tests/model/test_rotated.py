"""The rotated head, from its geometry to a trained model's output."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
from fastapi.testclient import TestClient

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS, ROTATED
from frcnn.inference.backend import Selection
from frcnn.model import corners as tensors
from frcnn.model.batch import Batch, Target
from frcnn.model.branches.rotated_head import fitted_rectangles
from frcnn.model.head import FeatureMaps, Positives
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.model.suppression import select_detections
from frcnn.server.app import Limits, create_app
from frcnn.structures.boxes import Size, iou, nms
from frcnn.structures.corners import envelopes, rotated_area, rotated_iou, squared
from frcnn.structures.instances import Instances
from frcnn.structures.tiles import merge, tiles_of
from harbours import corner_gap, draw_ships, rectangle, write_harbours
from networks import noise, target
from shapes import SMALL_DENSE_MODEL, SMALL_MODEL


def random_rectangles(count, seed):
    values = np.random.default_rng(seed).uniform([0, 0, 1, 1, -180], [60, 60, 80, 30, 180], (count, 5))
    return np.array([rectangle(*row) for row in values])


def test_the_networks_iou_equals_shapelys_also_where_sides_coincide():
    upright = rectangle(0, 0, 20, 10, 0)
    a = np.array([*random_rectangles(300, 0), *random_rectangles(50, 2), upright, upright, upright])
    b = np.array(
        [
            *random_rectangles(300, 1),
            *random_rectangles(50, 2),
            upright,
            upright + 10,
            rectangle(10, 0, 20, 10, 0),
        ]
    )
    first, second = shapely.polygons(a), shapely.polygons(b)
    expected = shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))
    assert expected[-3:] == pytest.approx([1, 0, 1 / 3])
    found = tensors.rotated_iou(torch.tensor(a).float(), torch.tensor(b).float())
    assert found.numpy() == pytest.approx(expected, abs=1e-4)


def test_nms_in_rounds_keeps_what_the_greedy_loop_keeps():
    corners = random_rectangles(200, 3)
    labels = np.arange(200) % 2
    greedy = nms(
        corners, -np.arange(200.0), 0.3, groups=labels, overlap=lambda a, b: rotated_iou(a[:, None], b)
    )
    is_kept = tensors.rotated_nms(torch.tensor(corners), torch.tensor(labels), 0.3)
    assert is_kept.nonzero()[:, 0].tolist() == greedy.tolist()


@pytest.mark.parametrize("sides", [(60, 3), (30, 29), (30, 30)])
@pytest.mark.parametrize("degrees", [0, 20, 44.9, 45, 45.1, 90, 135])
def test_moments_give_a_rectangle_back_at_any_angle_even_a_square(sides, degrees):
    corners = torch.tensor(rectangle(50, 40, *sides, degrees))[None]
    steps = (torch.arange(40) + 0.5) / 20 - 1
    points = tensors.from_frames(torch.cartesian_prod(steps, steps)[None], corners)
    assert corner_gap(fitted_rectangles(points, torch.ones(1, 1600)).numpy(), corners.numpy()) < 0.05


def test_a_sheared_box_becomes_a_rectangle_again():
    (corners,) = squared(rectangle(50, 40, 60, 10, 40)[None] * (1.05, 1))
    assert np.dot(corners[1] - corners[0], corners[3] - corners[0]) == pytest.approx(0, abs=1e-3)


def test_tiles_merge_the_copies_of_a_ship_but_not_its_neighbour():
    ships = draw_ships(np.random.default_rng(0), 45)[1][:2] + 100
    found = Instances(envelopes(ships), np.array([0.9, 0.8]), np.zeros(2, int), corners=ships)
    tiles = tiles_of(Size(600, 400), 400)
    assert len(merge(tiles, [found] * len(tiles), 0.5)) == 2


@pytest.mark.parametrize(("preset", "small"), [("resnet18-fpn", SMALL_MODEL), ("fast", SMALL_DENSE_MODEL)])
def test_each_head_has_finite_gradients_with_and_without_objects(preset, small):
    network = Network(with_changes(PRESETS[preset], small | {ROTATED: True}).model, ["a"])
    for boxes in ([], [[10, 10, 60, 14]]):
        truth = target(boxes)
        objects = replace(truth.objects, corners=tensors.upright_corners(truth.objects.boxes))
        batch = noise(96, 64, replace(truth, objects=objects), truth)
        sum(network.losses(batch, torch.Generator()).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in network.head.rotated_head.parameters())
    assert network.predict(noise(96, 64), Selection(2))[0].corners.shape == (0, 4, 2)
    assert len(network.predict(noise(96, 64), Selection(0, max_detections=3))[0]) == 3


@pytest.mark.slow
def test_the_head_learns_thin_ships_and_squares_and_neighbours_at_45_degrees_both_survive():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    changes = SMALL_MODEL | {ROTATED: True, "head.rotated_head.channels": 16}
    head = Network(with_changes(PRESETS["resnet18-fpn"], changes).model, ["ship"]).head

    def scene(degrees=None):  # whose features are blank, so that the head must go by the pixels
        image, ships = draw_ships(rng, degrees)
        corners = torch.tensor(ships).float()
        objects = Instances(tensors.envelopes(corners), torch.ones(3), torch.zeros(3).long(), corners=corners)
        batch = Batch(
            [Size(*image.size)], torch.tensor(np.array(image))[None], targets=[Target(objects, None)]
        )
        return FeatureMaps(batch, [], [torch.zeros(1, 32, 15, 20)]), objects

    optimiser = torch.optim.Adam(head.rotated_head.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps := 200)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        maps, objects = scene()
        optimiser.zero_grad()
        sum(
            head.branch_losses(maps, Positives(Rois.of([objects.boxes]), torch.arange(3)), generator).values()
        ).backward()
        optimiser.step()
        schedule.step()

    maps, objects = scene(45)
    assert iou(objects.boxes.numpy(), objects.boxes.numpy())[0, 1] > 0.5
    candidates = torch.cat([objects.boxes, objects.boxes + torch.tensor([2, 2, -2, -2])])[:, None]
    scores = torch.linspace(0.9, 0.6, 6)[:, None]
    boxes = select_detections(
        candidates, scores, Selection(0), *head.spec.nms_and_voting(head.spec.nms_iou, 1)
    )
    with torch.no_grad():
        (found,) = head.with_branches(maps, [boxes], Selection(0))
    assert len(boxes) > len(found) == 3
    assert rotated_iou(found.corners.numpy(), objects.corners.numpy()).min() > 0.5


@pytest.mark.slow
def test_turned_labels_give_a_model_whose_every_output_has_corners(cli, tmp_path):
    data = write_harbours(tmp_path / "data", train=4, val=2)
    photo = data / "val/images/val0.png"
    model = frcnn.train(data, run := tmp_path / "run", preset="resnet18-fpn", epochs=1, settings=SMALL_MODEL)
    assert "rotated_AP50" in (run / "metrics.jsonl").read_text()
    found = model.detect(photo, 0, max_detections=5)
    assert (rotated_area(found.corners) > 0).all()
    assert found.boxes == pytest.approx(envelopes(found.corners).clip(0, [160, 120] * 2))

    detect = "detect", photo, "--model", run, "--threshold", 0, "--max-detections", 5
    assert cli(*detect, "--format", "csv").out.split("\n")[0].endswith("corner4_x,corner4_y")
    assert cli(*detect, "--format", "yolo", "--out", tmp_path / "labels").status == 0
    assert corner_gap(frcnn.read_dataset(tmp_path / "labels")[0].corners, found.corners) < 0.01
    with TestClient(create_app(model, Limits(2, 10**6, 10**6))) as client:
        answer = client.post("/detect?threshold=0&max_detections=5", content=photo.read_bytes()).json()
    assert answer["detections"] == json.loads(cli(*detect, "--json").out)["detections"]
    assert (
        json.loads(cli("evaluate", data, "--model", run, "--protocol", "dota", "--json").out)["iou_type"]
        == "rotated"
    )
    assert frcnn.load(run, settings={ROTATED: False}).detect(photo, 0).corners is None
