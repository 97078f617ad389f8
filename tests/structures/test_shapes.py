"""RLE, the kinds of shape, and tracing."""

import time
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.path import Path
from torchvision.models.detection.roi_heads import paste_masks_in_image

import frcnn
from blobs import blob, decoded, encoded, mask_iou, star
from frcnn.structures import rle
from frcnn.structures.boxes import Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap, Polygons, SoftMask, soft_masks
from frcnn.structures.tracing import joined, traced
from frcnn.structures.transform import Transform

SIZE = Size(90, 70)


def masks():
    rng, full = np.random.default_rng(0), np.ones(SIZE[::-1], bool)
    return [full, ~full, rng.random(full.shape) < 0.5, *(blob(rng, *SIZE) for _ in range(40))]


def test_encoding_and_decoding_agree_with_pycocotools():
    for mask in masks():
        assert Bitmap.of(Patch(0, 0, mask)).encoded(SIZE) == encoded(mask)
        assert np.array_equal(Bitmap.of_image(encoded(mask)).mask(SIZE), mask)
    assert rle.areas(list(map(encoded, masks())) * 7).tolist() == [mask.sum() for mask in masks()] * 7


@pytest.mark.parametrize(
    "counts", ["", "5", "a", "5 3", "é", "oooooooooo0", "1O", encoded(masks()[5])["counts"][:-2]]
)
def test_counts_on_which_pycocotools_would_hang_are_refused(counts):
    with pytest.raises(ValueError, match=r"runs do not add up|not COCO's"):
        rle.areas([encoded(masks()[3]), {"size": [70, 90], "counts": counts}])


def test_a_bitmap_is_cropped_enlarged_and_mirrored_as_its_pixels_would_be():
    for mask in masks():
        moved = Bitmap.of(Patch(0, 0, mask)).transformed(Transform((10, 5, 70, 45), Size(120, 120), True))
        assert np.array_equal(
            moved.mask(Size(120, 120)), mask[5:45, 10:70].repeat(3, 0).repeat(2, 1)[:, ::-1]
        )


def test_traced_polygons_cover_the_mask_with_its_holes_and_parts():
    for mask in masks():
        parts = traced(Bitmap.of_image(encoded(mask)), SIZE)
        for polygons in [parts, [joined(parts)]] if parts else []:
            assert mask_iou(decoded([part.ravel().tolist() for part in polygons], *SIZE), mask) >= 0.99
        assert bool(parts) == mask.any()


def test_a_polygon_too_long_for_pycocotools_covers_the_pixels_whose_centres_it_encloses(monkeypatch):
    monkeypatch.setattr(rle, "_MAX_WALK", 200)
    rng = np.random.default_rng(0)
    centres = np.dstack(np.meshgrid(np.arange(SIZE.width), np.arange(SIZE.height))).reshape(-1, 2) + 0.5
    for _ in range(30):
        points = rng.uniform(-150, 250, (rng.integers(3, 12), 2))
        inside = Path([*points, points[0]], closed=True).contains_points(centres)
        assert np.array_equal(Polygons.of(points).mask(SIZE).ravel(), inside)


def test_a_zigzag_far_beyond_the_image_costs_only_what_lies_inside():
    # Its teeth are 2 pixels apart, so half way along each covers the rows from 2k + 0.5 to 2k + 1.5.
    zigzag = [(60_000 * (-1) ** (y + 1), y) for y in range(2001)]
    started = time.process_time()
    mask = Polygons.of(zigzag).mask(Size(100, 2000))
    assert time.process_time() - started < 1
    assert not mask.any()  # right of the middle, they have shrunk past the pixels' centres
    assert Polygons.of(np.add(zigzag, (1000, 0))).mask(Size(100, 2000)).all()


@pytest.mark.slow
@pytest.mark.parametrize("is_sieve", [True, False], ids=["holes", "parts"])
def test_tracing_takes_a_time_in_line_with_the_number_of_rings(is_sieve):
    def seconds(side):
        mask = np.full((3 * side, 3 * side), is_sieve)
        mask[1::3, 1::3] = not is_sieve
        started = time.process_time()
        polygon = joined(traced(Bitmap.of(Patch(0, 0, mask)), Size(*mask.shape)))
        spent = time.process_time() - started
        assert mask_iou(decoded([polygon.ravel().tolist()], *mask.shape), mask) >= 0.99
        return spent

    # There are 16 times as many rings, so comparing each with every other would take 256 times as long.
    assert min(seconds(80) for _ in range(2)) < 64 * min(seconds(20) for _ in range(2))


def test_a_traced_polygon_has_few_enough_points_to_edit():
    size = Size(900, 700)
    polygon = star(np.random.default_rng(1), *size)
    (part,) = traced(Bitmap.of_image(Polygons.of(polygon).encoded(size)), size)
    assert len(part) < 20


@pytest.mark.parametrize("seed", range(5))
def test_a_soft_mask_is_pasted_as_torchvision_and_as_detectron2_do(seed):
    rng = np.random.default_rng(seed)
    probabilities = torch.from_numpy(rng.integers(0, 257, (1, 1, 28, 28)) / 256).float()
    levels = (probabilities[0, 0] - 0.5).numpy().astype(np.float16)
    x1, y1, x2, y2 = box = (*rng.uniform(0, 30, 2), *rng.uniform(40, 70, 2))
    theirs = paste_masks_in_image(probabilities, torch.tensor([box]), SIZE[::-1])[0, 0] > 0.5
    assert mask_iou(SoftMask(levels, box, snaps_to_pixels=True).mask(SIZE), theirs.numpy()) > 0.995
    x, y = (torch.arange(90) + 0.5 - x1) / (x2 - x1), (torch.arange(70) + 0.5 - y1) / (y2 - y1)
    grid = torch.stack(torch.meshgrid(2 * x - 1, 2 * y - 1, indexing="xy"), dim=-1)
    theirs = F.grid_sample(probabilities, grid[None], align_corners=False)[0, 0] > 0.5
    assert mask_iou(SoftMask(levels, box).mask(SIZE), theirs.numpy()) > 0.995


def discs(count, width, height):
    """Detections whose masks are discs with a radius of 80."""
    cells = (np.arange(112) + 0.5) / 56 - 1
    levels = np.tile(0.8 - np.hypot(cells, cells[:, None]), (count, 1, 1))
    corners = np.random.default_rng(0).uniform(0, (width - 200, height - 200), (count, 2))
    boxes = np.hstack([corners, corners + 200])
    shapes = soft_masks(levels, boxes, False)
    return frcnn.Detections(
        boxes, np.ones(count), np.zeros(count, int), ("disc",), width, height, shapes=shapes
    )


def test_detections_give_their_masks_in_every_form():
    found = discs(3, 500, 400)
    assert (found.masks.shape, found.masks.dtype, found[:0].masks.shape) == (
        (3, 400, 500),
        bool,
        (0, 400, 500),
    )
    assert found.masks.sum(axis=(1, 2)) == pytest.approx(np.pi * 80**2, rel=0.002)
    assert np.array_equal(found[1].mask, found[[2, 1]].masks[1])
    for mask, entry, (polygon,) in zip(
        found.masks, found.to_dict()["detections"], found.polygons, strict=True
    ):
        assert entry["mask"] == encoded(mask)
        assert mask_iou(decoded([polygon.ravel().tolist()], 500, 400), mask) >= 0.99


def test_many_masks_in_a_vast_photo_cost_megabytes():
    found = discs(300, 6000, 4000)
    tracemalloc.start()
    record, peak = found.to_dict(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(record["detections"]) == 300
    assert peak + sum(shape.levels.nbytes for shape in found.shapes) < 12e6


def test_a_drawing_tints_the_mask_and_leaves_the_rest_of_its_box():
    found, black = discs(1, 500, 400), np.zeros((400, 500, 3), np.uint8)
    drawn = np.asarray(frcnn.draw(black, found, captions=False)).any(axis=2)
    x1, y1, x2, y2 = found.boxes[0].astype(int) + np.array([5, 5, -5, -5])
    assert np.array_equal(drawn[y1:y2, x1:x2], found.masks[0, y1:y2, x1:x2])


def test_envelopes_are_those_of_the_pixels():
    rng = np.random.default_rng(0)
    pixels = [rng.random(rng.integers(1, 9, 2)) < rng.choice([0, 0.1, 0.5, 1]) for _ in range(300)]
    wanted = []
    for mask in pixels:
        rows, columns = np.nonzero(mask)
        wanted.append(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if mask.any() else [0] * 4
        )
    assert rle.areas_and_envelopes(list(map(encoded, pixels)))[1].tolist() == wanted
    assert rle.areas_and_envelopes([encoded(np.zeros((3, 4), bool))])[1].tolist() == [[0] * 4]
