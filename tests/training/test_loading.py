"""Loading views, and the cache of features around it."""

import json

import pytest
import torch
from PIL import Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.config.recipe import Augmentation, Caching, Recipe
from frcnn.data.cleaning import clean
from frcnn.data.dataset import Sample
from frcnn.data.objects import make_objects
from frcnn.model.backbones.base import Backbone
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.training.budget import Budget
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader, workers_for
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.data.warming import CacheWarmer
from shapes import SMALL_FROZEN_MODEL, SMALL_MODEL

CPU = Runtime.choose("cpu", "float32")


@pytest.fixture(scope="module")
def white_box(tmp_path_factory):
    path, box = tmp_path_factory.mktemp("view") / "box.png", (32, 32, 64, 64)
    image = Image.new("RGB", (160, 96))
    image.paste("white", box)
    image.save(path)
    return Sample("box", path, path, make_objects([box], [0]), Size(160, 96))


def cached_views(samples, changes, folder, augmentation=None):
    torch.manual_seed(0)
    network = Network(with_changes(PRESETS["resnet18-fpn"], SMALL_MODEL | changes).model, ["a"])
    views = Views(dict(enumerate(samples)), ["a"], network.spec.input, augmentation or Augmentation())
    return CachedViews(views, FeatureCache(Caching(), folder), network, CPU), network


@pytest.mark.parametrize("padding", [1, 64, 256])
def test_mirrored_features_come_with_mirrored_boxes_whatever_the_padding(
    padding, white_box, tmp_path, monkeypatch
):
    # A backbone whose maps are the image itself shows where each box should be.
    monkeypatch.setattr(Backbone, "forward", lambda backbone, pixels: maps_of(backbone, pixels))

    def maps_of(backbone, pixels):
        x = torch.nn.functional.pad(pixels.permute(0, 3, 1, 2).float(), (0, -pixels.shape[2] % padding))
        return [torch.nn.functional.avg_pool2d(x, stride) for stride in backbone.strides]

    changes = {"input.long_side": 160, "input.pad_size_divisor": padding}
    cached, network = cached_views([white_box], changes, tmp_path, Augmentation(mirror_features=True))
    CacheWarmer(cached, Loader(cached.views, network, CPU)).cache([0], 0, Budget(), "")
    boxes = []
    for batch in Loader(cached, network, CPU).batches([[cached.key(0, visits)] for visits in (0, 1)]):
        boxes.append(batch.targets[0].objects.boxes[0].tolist())
        for level, stride in zip(batch.features, network.backbone.strides, strict=True):
            assert [stride * side for side in Image.fromarray(level[0, 0].numpy() > 127).getbbox()] == boxes[
                -1
            ]
    assert boxes[0] != boxes[1]


@pytest.mark.parametrize(
    "change",
    [
        {"backbone.stride_in_1x1": True},
        {"backbone.norm_epsilon": 0.1},
        {"backbone.pixel_mean": [1, 2, 3]},
        {"input.pad_size_divisor": 64},
        {"input.long_side": 96},
    ],
)
def test_whatever_changes_the_features_changes_their_name_in_the_cache(change, white_box, tmp_path):
    def name(changes):
        return cached_views([white_box], changes, tmp_path)[0].name(ViewKey(0))

    assert name({}) == name({"head.box_head.width": 8}) != name(change)


@pytest.mark.slow
def test_a_gpus_batches_give_the_scores_of_single_images(few_shapes, tmp_path, monkeypatch):
    def train(out):
        options = {"epochs": 2, "device": "cpu", "precision": "float32"}
        frcnn.train(
            few_shapes, tmp_path / out, settings=SMALL_FROZEN_MODEL | {"augmentation.zoom": 1}, **options
        )
        return [
            json.loads(line)["AP"] for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()
        ]

    one_by_one, sizes, forward = train("single"), [], Backbone.forward
    monkeypatch.setattr(Runtime, "inference_batch_size", 8)
    monkeypatch.setattr(Backbone, "forward", lambda *given: (sizes.append(len(given[1])), forward(*given))[1])
    assert train("batched") == pytest.approx(one_by_one, abs=0.01)
    assert sum(sizes) == 8 + 3 + 8  # the last are upside down, to calibrate the scores
    assert len(sizes) <= 4 + 8  # two shapes in each of the two splits


def test_workers_give_the_same_batches_in_the_same_order(few_shapes, tmp_path):
    cached, network = cached_views(clean(frcnn.read_dataset(few_shapes))[0].samples, {}, tmp_path)
    alone, helped = (Loader(cached.views, network, CPU, workers) for workers in (0, 2))
    for plan in ([[ViewKey(3, 1), ViewKey(0, 2)], [ViewKey(5, 7)]], [[ViewKey(image)] for image in range(9)]):
        for first, second in zip(alone.batches(plan), helped.batches(plan), strict=True):
            assert torch.equal(first.pixels, second.pixels)
            assert torch.equal(first.targets[0].objects.boxes, second.targets[0].objects.boxes)
    helped.close()


@pytest.mark.parametrize(
    ("platform", "device", "cores", "workers"),
    [("linux", "cpu", 2, 0), ("linux", "cpu", 16, 4), ("linux", "cuda", 8, 7), ("darwin", "mps", 8, 0)],
)
def test_workers_are_started_where_they_pay(platform, device, cores, workers, monkeypatch):
    monkeypatch.setattr("sys.platform", platform)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    assert workers_for(Recipe(), Runtime(torch.device(device), torch.float32)) == workers
