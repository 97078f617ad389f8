from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS, preset_named
from frcnn.config.recipe import Augmentation, Caching, Recipe
from frcnn.config.spec import InputSpec
from frcnn.data.cleaning import clean
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.fitting import audited_input, fit_to_objects, wanted_input
from frcnn.data.objects import make_objects
from frcnn.structures.boxes import Size
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.epochs import epoch_order, repeat_factors
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.optimiser import orthogonalise, rate_at
from frcnn.training.plan.planner import mirroring
from frcnn.training.plan.splits import choose_splits
from layouts import write_image, write_voc
from networks import plan_for

CAT, DOG = ("cat", 10, 10, 50, 50), ("dog", 10, 10, 50, 50)


def dataset_of(root, images):
    write_voc(root, images)
    return clean(frcnn.read_dataset(root))[0]


@pytest.fixture(scope="module")
def white_box(tmp_path_factory):
    path, box = tmp_path_factory.mktemp("view") / "box.png", (70, 40, 110, 90)
    image = Image.new("RGB", (200, 130))
    image.paste("white", box)
    image.save(path)
    return Sample("box", path, path, make_objects([box], [0]), Size(200, 130))


def view_of(sample, spec, number=0, seed=0, **augmentation):
    return Views({0: sample}, ["a"], spec, Augmentation(**augmentation), seed)[ViewKey(0, number)]


@given(seed=st.integers(0, 2**31), number=st.integers(0, 4), scales=st.sampled_from([(), (0.5, 0.8)]))
def test_a_box_follows_its_pixels_through_augmentation(seed, number, scales, white_box):
    view = view_of(white_box, InputSpec(160, 16), number, seed, scales=scales)
    white = Image.fromarray(view.pixels[..., 0] > 128).getbbox()
    assert view.target.objects.boxes[0].tolist() == pytest.approx(white, abs=1)
    assert view.pixels.shape == (view.size.height, view.size.width, 3)


def test_augmented_views_take_the_scales_in_turn_and_the_plain_one_none(white_box):
    views = [view_of(white_box, InputSpec(200, 10), number, zoom=1, scales=(0.5, 0.8)) for number in range(4)]
    assert [view.size.width for view in views] == [200, 160, 100, 160]


def test_a_batch_holds_one_scale(white_box):
    samples, scales = dict.fromkeys(range(24), white_box), {image: 1 / (1 + image % 3) for image in range(24)}
    order = epoch_order(samples, np.ones(24), 4, np.random.default_rng(0), scales)
    assert [len({scales[image] for image in batch}) for batch in order] == [1] * 6


def test_a_difficult_object_is_neither_object_nor_background(tmp_path):
    (sample,) = dataset_of(tmp_path, {"a": [CAT, ("cat", 60, 0, 80, 20, "difficult")]}).samples
    target = view_of(sample, InputSpec(200, 20)).target
    assert (target.objects.boxes.tolist(), target.ignored.tolist()) == (
        [[20, 20, 100, 100]],
        [[120, 0, 160, 40]],
    )


def test_a_drones_ignored_regions_are_neither_objects_nor_background(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/a.txt").write_text("10,10,20,20,1,4,0,0\n50,40,30,30,0,0,0,0\n")
    (sample,) = clean(frcnn.read_dataset(tmp_path))[0].samples
    target = view_of(sample, InputSpec(100, 20)).target
    assert (target.objects.boxes.tolist(), target.ignored.tolist()) == (
        [[10, 10, 30, 30]],
        [[50, 40, 80, 70]],
    )


def test_the_cache_declines_past_its_budgets_and_outlives_its_process(tmp_path, caplog):
    # Each entry takes 1 kB.
    entries = {
        str(n): [torch.randn(10, 5, 8).half().numpy(), torch.randn(10, 5, 2).half().numpy()] for n in range(5)
    }
    budgets = Caching(memory_gb=2.5e-6, disk_gb=4.5e-6)
    cache = FeatureCache(budgets, tmp_path)
    assert [cache.put(*entry) for entry in entries.items()] == [True] * 4 + [False]
    for name in "3021":
        torch.testing.assert_close(cache.get(name), entries[name], atol=0, rtol=0)
    (tmp_path / "1").write_bytes((tmp_path / "1").read_bytes()[:-3] + b"odd")
    (tmp_path / "2").write_bytes(b"")
    later = FeatureCache(budgets, tmp_path)
    torch.testing.assert_close(later.get("0"), entries["0"], atol=0, rtol=0)
    assert [later.get(name) for name in "124"] == [None] * 3
    assert caplog.text.count("is damaged") == 2


def test_rare_classes_come_up_more_often_and_empty_images_stay(tmp_path):
    images = {f"cat{number}": [CAT] for number in range(14)} | {"dog": [CAT, DOG], "empty": []}
    samples = dataset_of(tmp_path, images).samples
    repeats = repeat_factors(samples, threshold=0.25)  # the dog's is sqrt(0.25 / (1 / 16))
    drawn = [
        samples[image].id
        for batch in epoch_order(dict(enumerate(samples)), repeats, 4, np.random.default_rng(0))
        for image in batch
    ]
    assert sorted(drawn) == sorted([*images, "dog"])
    assert repeat_factors(samples, threshold=0).tolist() == [1] * 16


def test_images_in_no_split_are_not_left_out_in_silence(tmp_path, caplog):
    write_voc(tmp_path / "train", {"a": [CAT], "b": [CAT]})
    write_voc(tmp_path / "later", {"c": [CAT]})
    choose_splits(frcnn.read_dataset(tmp_path), None, None, Recipe())
    assert "c.jpg, are in no split" in caplog.text


def test_a_dataset_without_objects_is_refused(tmp_path):
    with pytest.raises(frcnn.FrcnnError, match="no objects to learn from"):
        choose_splits(dataset_of(tmp_path, {"a": [], "b": []}), None, None, Recipe())


def test_small_objects_get_a_larger_input_and_crowds_more_proposals(tmp_path):
    crowd = dataset_of(tmp_path / "crowd", {"a": [("ant", x, 0, x + 2, 2) for x in range(90)]})
    sparse = dataset_of(tmp_path / "sparse", {"a": [CAT]})
    preset = InputSpec(100, size_divisor=10)
    assert (wanted_input(preset, sparse).long_side, wanted_input(preset, crowd).long_side) == (80, 200)
    spec = PRESETS["dinov2-small"].model
    assert fit_to_objects(spec, sparse).head.rpn == spec.head.rpn
    assert fit_to_objects(spec, crowd).head.rpn.post_nms_top_k == 3 * 90


@pytest.mark.parametrize(
    ("preset", "platelets", "side"),
    [
        ("fast", 30, 480),  # which brings 32 pixels of 640 to 24
        ("fast", 2, 288),  # too few to count, so it is 0.8 of 352, rounded to a multiple of 32
        ("resnet18-fpn", 30, 288),  # for which they are under a tenth of the objects
    ],
)
def test_the_fast_preset_fits_its_input_to_a_rare_class_of_small_objects(preset, platelets, side, tmp_path):
    boxes, labels = [(0, 0, 200, 200)] * 400 + [(0, 0, 32, 32)] * platelets, [0] * 400 + [1] * platelets
    sample = Sample("smear", tmp_path, tmp_path, make_objects(boxes, labels), Size(640, 480))
    dataset = Dataset(tmp_path, ("cell", "platelet"), (sample,))
    preset = with_changes(preset_named(preset), {"input.long_side": 352})
    assert audited_input(preset, dataset).long_side == side


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_an_orthogonalised_update_is_near_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - left @ right, 2) < 0.35


def test_the_learning_rate_rises_and_then_falls_to_nothing():
    assert [rate_at(progress, 0.2) for progress in (0, 0.2, 0.6, 1)] == pytest.approx([0.1, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"long_side": 640}, "did you mean input.long_side"),
        ({"learning_rat": 1}, "did you mean learning_rate"),
        ({"batch_size": 0}, "batch_size must be .* at least 1 "),
        ({"head.anchors.sizes": [[32]]}, "one for each level"),
    ],
)
def test_a_wrong_setting_is_named(changes, message):
    with pytest.raises(frcnn.FrcnnError, match=message):
        with_changes(PRESETS["dinov2-small"], changes)


def test_proposals_follow_the_objects_through_augmentation(white_box):
    view = view_of(replace(white_box, proposals=white_box.objects["box"]), InputSpec(160, 16), number=1)
    assert np.array_equal(view.proposals, view.target.objects.boxes)


@pytest.mark.parametrize(
    ("classes", "changes", "mirrors"),
    [
        (["LeftDoor", "wheel", "rightdoor"], {}, False),
        (["left_door", "right_door"], {"augmentation.mirror": True}, True),
        (["do_not_turn_l", "do_not_turn_r"], {}, False),
        (["L eye", "R eye"], {}, False),
        (["lamp", "ramp", "L", "R"], {}, True),
        (["leftovers", "bright lamp"], {}, True),
    ],
)
def test_classes_that_differ_in_left_and_right_are_not_mirrored(classes, changes, mirrors):
    plan = plan_for(Dataset(Path(), tuple(classes), ()), changes=changes)
    assert plan.after(mirroring).recipe.augmentation.mirror == mirrors
