"""The container of instances and the geometric transform, with a polygon standing for any shape."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import frcnn
from frcnn.config.recipe import Augmentation
from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import NO_SHAPE, make_objects
from frcnn.inference.backend import Backend
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances, concatenate, per_instance, transformed
from frcnn.structures.provenance import Provenance
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap, Polygons, SoftMask
from frcnn.structures.transform import Transform
from frcnn.training.budget import Budget
from frcnn.training.data.collation import collate
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.views import ViewKey, Views


@dataclass
class Polygon:
    points: np.ndarray

    @classmethod
    def inside(cls, box):
        x1, y1, x2, y2 = map(float, box)
        return cls(np.array([[x1, y2], [x2, y2], [x1, y1]]))

    def transformed(self, transform):
        return Polygon(transform.points(self.points))

    @property
    def envelope(self):
        return [*self.points.min(axis=0), *self.points.max(axis=0)]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A crowd, an object with a shape, and one without."""
    Image.new("RGB", (400, 300)).save(path := tmp_path_factory.mktemp("shapes") / "a.png")
    boxes = [[0, 0, 50, 50], [180, 130, 210, 170], [170, 140, 200, 160]]
    objects = make_objects(boxes, [0, 0, 0], crowd=[True, False, False], shape=[0, 1, NO_SHAPE])
    return Sample("a", path, path, objects, Size(400, 300), shapes=[Polygon.inside(box) for box in boxes[:2]])


def test_a_transform_by_hand():
    transform = Transform((100, 50, 300, 150), Size(100, 200), mirrored=True)
    assert transform.boxes(np.array([[120.0, 60, 160, 100]])).tolist() == [[70, 20, 90, 100]]


def test_an_unturned_transform_keeps_the_name_under_which_features_are_cached():
    expected = "Transform(window=(0, 0, 4, 3), size=Size(width=4, height=3), mirrored=True)"
    assert repr(Transform.mirror(Size(4, 3))) == expected
    assert repr(replace(Transform.mirror(Size(4, 3)), turns=2)) != expected


def test_two_turns_and_a_mirroring_flip_vertically_and_one_turn_is_clockwise():
    point = np.array([10.0, 5])
    assert Transform((0, 0, 40, 30), Size(40, 30), True, 2).points(point).tolist() == [10, 25]
    assert Transform((0, 0, 40, 30), Size(30, 40), False, 1).points(point).tolist() == [25, 10]


def test_boxes_and_masks_follow_the_pixels_of_top_down_views(tmp_path):
    mask = np.zeros((96, 128), bool)
    mask[30:60, 40:50] = mask[50:60, 40:80] = True  # an L, which no flip or turn leaves as it is
    Image.fromarray(mask).save(path := tmp_path / "a.png")
    outline = Polygons.of([40, 30, 50, 30, 50, 50, 80, 50, 80, 60, 40, 60])
    soft = SoftMask(np.where(mask[25:65, 40:80], 1, -1).astype(np.float16), (40, 25, 80, 65))
    objects = make_objects([[40, 30, 80, 60]] * 3, 0, shape=range(3))
    shapes = [outline, Bitmap.of(Patch(0, 0, mask)), soft]
    sample = Sample("a", path, path, objects, Size(128, 96), shapes=shapes)
    views = Views([sample], ["a"], InputSpec(128), Augmentation(top_down=True, zoom=1, colour=0))
    seen = set()
    for number in range(40):
        view = views[ViewKey(0, number)]
        bright = view.pixels[..., 0] > 127
        assert view.target.objects.boxes[0].tolist() == list(Image.fromarray(bright).getbbox())
        assert all((shape.mask(view.size) == bright).all() for shape in view.target.objects.shapes)
        seen.add(bright.tobytes())
    assert len(seen) == 8


@given(st.integers(0, 2**31), st.booleans(), st.integers(0, 3))
def test_a_transforms_inverse_brings_boxes_back(seed, mirrored, turns):
    rng = np.random.default_rng(seed)
    window, *boxes = np.sort(rng.uniform(0, 500, (4, 2, 2)), axis=1).reshape(-1, 4) + np.array([0, 0, 1, 1])
    transform = Transform(tuple(window), Size(*rng.integers(1, 900, 2)), mirrored, turns)
    assert transform.inverse(Size(640, 520)).boxes(transform.boxes(np.array(boxes))) == pytest.approx(
        np.array(boxes)
    )


@pytest.mark.parametrize(
    "which", [slice(1, None), [1, 2], np.array([False, True, True]), torch.tensor([1, 2])]
)
def test_indexing_keeps_each_shape_beside_its_box(which, sample):
    instances = sample.instances()
    picked = (instances.converted(torch.from_numpy) if isinstance(which, torch.Tensor) else instances)[which]
    assert (picked.shapes[0].envelope, picked.shapes[1]) == (picked.boxes[0].tolist(), None)


def test_instances_without_shapes_join_those_that_have_them(sample):
    plain = Instances(np.zeros((1, 4)), np.ones(1), np.zeros(1, int))
    assert concatenate([plain, plain]).shapes is None
    assert concatenate([plain, sample.instances()]).shapes == (None, *sample.shapes, None)


@dataclass(frozen=True, eq=False)
class WithCentres(Instances):
    centres: np.ndarray | None = field(default=None, metadata=per_instance(Transform.points))


def test_a_new_field_is_indexed_joined_moved_and_collated_with_no_other_change(sample):
    boxes = np.array([[0.0, 0, 20, 10], [40, 20, 60, 40]])
    two = WithCentres(boxes, np.ones(2), np.arange(2), np.array([[10.0, 5], [50, 30]]))
    moved = transformed(concatenate([two[1:], two]), Transform.mirror(Size(100, 50)))
    view = Views([sample], ["a"], InputSpec(128), Augmentation())[ViewKey(0)]
    view = replace(view, target=replace(view.target, objects=moved))
    (target,) = collate([view], torch.device("cpu")).targets
    assert torch.equal(target.objects.centres, torch.tensor([[50.0, 30], [90, 5], [50, 30]]))
    assert (target.objects.labels.tolist(), target.objects.labels.dtype) == ([1, 0, 1], torch.long)
    assert concatenate([two, replace(two, centres=None)]).centres is None


@pytest.mark.parametrize("number", range(4))
def test_a_shape_travels_from_the_dataset_through_tiles_and_views_to_the_batch(number, sample, tmp_path):
    tiler = Tiler(spec := InputSpec(128, tile=300), tmp_path)
    tiles = [
        tile for tile in tiler.tiled(Dataset(tmp_path, ("a",), (sample,))).samples if "-at-100-0" in tile.id
    ]
    tiler.cut(tiles, Budget())
    view = Views(tiles, ["a"], spec, Augmentation())[ViewKey(0, number)]
    (target,) = collate([view], torch.device("cpu")).targets
    assert target.objects.shapes[0].envelope == pytest.approx(target.objects.boxes[0].tolist(), abs=1e-4)
    assert target.objects.shapes[1:] == (None,)


class OutlinesBrightThings(Backend):
    classes, input, batch_size, provenance = ("thing",), InputSpec(100, 1, tile=200), 1, Provenance()
    threshold = 0.5

    def detect(self, pixels, selection, proposals):
        boxes = [box for box in [Image.fromarray(pixels[0, ..., 0] > 127).getbbox()] if box]
        columns = np.array(boxes, float).reshape(-1, 4), np.ones(len(boxes)), np.zeros(len(boxes), int)
        return [Instances(*columns, shapes=tuple(map(Polygon.inside, boxes)))]


def test_a_shape_travels_from_the_network_through_tiles_to_the_detections():
    image = Image.new("RGB", (600, 400))
    image.paste("white", (420, 240, 460, 300))
    (shape,) = frcnn.Detector(OutlinesBrightThings()).detect(image).shapes
    assert shape.envelope == pytest.approx([420, 240, 460, 300], abs=2)
