"""What labels do not say: of photos not yet labelled, of other datasets' classes, and of changed pixels."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.config.recipe import Augmentation, Recipe
from frcnn.data.cleaning import clean
from frcnn.model.network import Network
from frcnn.model.two_stage.rpn_losses import RpnOutputs, rpn_losses
from frcnn.training.data.collation import collate
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.plan.splits import choose_splits
from layouts import contents, write_coco, write_files, write_image, write_voc, write_yolo
from shapes import SMALL_DENSE_MODEL, SMALL_MODEL

CAT = [("cat", 10, 20, 50, 60)]
DOG = [("dog", 60, 20, 90, 60)]
BOX = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
RECTANGLE = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}
CORNERS = [[10, 20], [50, 60]]
BEGUN = {
    # Each gives the files of a project in which only the first names of all have been labelled.
    "csv": lambda done, _: {
        "x.csv": "image,class,x1,y1,x2,y2\n" + "".join(f"{n}.jpg,cat,10,20,50,60\n" for n in done)
    },
    "labelme": lambda done, _: {
        f"{n}.json": {"shapes": [{"label": "cat", "points": CORNERS, "shape_type": "rectangle"}]}
        for n in done
    },
    "yolo": lambda done, _: {"classes.txt": "cat"} | {f"{n}.txt": "0 0.3 0.5 0.4 0.5" for n in done},
    "via": lambda done, names: {
        "via.json": {
            n: {
                "filename": f"{n}.jpg",
                "regions": [{"shape_attributes": RECTANGLE, "region_attributes": {"class": "cat"}}]
                * (n in done),
            }
            for n in names
        }
    },
    "cvat": lambda done, names: {
        "x.xml": "<annotations>"
        + "".join(f'<image name="{n}.jpg">{BOX * (n in done)}</image>' for n in names)
        + "</annotations>"
    },
    "supervisely": lambda done, names: {
        f"{n}.jpg.json": {
            "objects": [{"classTitle": "cat", "points": {"exterior": [[10, 20], [49, 59]]}}] * (n in done)
        }
        for n in names
    },
    "imagefolder": lambda done, names: {
        "metadata.jsonl": "\n".join(
            json.dumps(
                {
                    "file_name": f"{n}.jpg",
                    "objects": [{"bbox": [10, 20, 40, 40], "label": "cat"}] if n in done else None,
                }
            )
            for n in names
        )
    },
}


def project(root, format, done, names):
    return write_files(root, {f"{name}.jpg": None for name in names} | BEGUN[format](done, names))


def write_found(path, found, size=(100, 80)):
    """A file as `frcnn detect --json` writes it, from each image's (name, x1, y1, x2, y2)."""
    lines = (
        {
            "image": f"{stem}.jpg",
            "width": size[0],
            "height": size[1],
            "detections": [{"class": name, "score": 0.9, "box": box} for name, *box in objects],
        }
        for stem, objects in found.items()
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def unlabelled(root):
    return {sample.path.stem for sample in frcnn.read_dataset(root).samples if not sample.labelled}


@pytest.mark.parametrize("format", BEGUN)
def test_a_half_finished_project_is_learned_and_scored_on_its_labelled_half(format, tmp_path):
    data = project(tmp_path / "data", format, "abc", "abcdef")
    train = choose_splits(frcnn.read_dataset(data), None, "none", Recipe())[0]
    assert contents(train) == dict.fromkeys("abc", CAT)
    scores = frcnn.evaluate(data, write_found(tmp_path / "found.jsonl", dict.fromkeys("defabc", CAT)))
    assert (scores.images, scores.summary["AP"]) == (3, pytest.approx(1))
    figures = frcnn.describe_dataset(data)
    assert (figures.empty_images, figures.unlabelled_images, figures.objects_per_image) == (0, 3, 1)


@pytest.mark.parametrize("format", BEGUN)
def test_one_image_without_labels_is_a_background_only_by_its_formats_convention(format, tmp_path):
    is_background = format in ("yolo", "cvat", "supervisely")
    assert unlabelled(project(tmp_path, format, "abcde", "abcdef")) == (set() if is_background else {"f"})


@pytest.mark.parametrize("format", ["yolo", "cvat"])
@pytest.mark.parametrize(("last", "is_to_do"), [("img", True), ("zero", False)])
def test_a_blank_run_at_the_end_of_a_series_is_still_to_do(format, last, is_to_do, tmp_path):
    done, blank = [f"img{n}" for n in range(20)], [f"{last}{n}" for n in range(20, 25)]
    assert unlabelled(project(tmp_path, format, done, done + blank)) == (set(blank) if is_to_do else set())


def test_a_blank_end_of_a_task_is_still_to_do_whatever_the_names(tmp_path):
    names = [f"{n}_{letter}9" for n, letter in enumerate("abcdefg")]
    assert unlabelled(project(tmp_path, "cvat", names[:3], names)) == set(names[3:])


@pytest.mark.parametrize("target", ["cvat", "yolo", "coco"])
def test_images_that_are_known_to_be_empty_stay_backgrounds_when_converted(target, tmp_path):
    write_coco(tmp_path / "in", {"a": CAT, "b": [], "c": []})
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", target)
    assert unlabelled(tmp_path / "in") == unlabelled(tmp_path / "out") == set()


def test_a_list_of_test_images_is_not_scored(tmp_path):
    listing = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "cat"}]}
    write_files(tmp_path, {"info.json": listing})
    with pytest.raises(frcnn.FrcnnError, match=r"none of the 1 images .* has been labelled"):
        frcnn.evaluate(tmp_path / "info.json", write_found(tmp_path / "found.jsonl", {"a": CAT}))


@pytest.fixture
def joined(tmp_path):
    write_voc(tmp_path / "cats", {"a": CAT})
    write_yolo(tmp_path / "dogs", {"b": DOG})
    write_voc(tmp_path / "nothing", {"c": []})
    return frcnn.read_dataset(tmp_path / "cats", tmp_path / "dogs", tmp_path / "nothing")


def test_a_class_is_not_scored_in_a_dataset_that_does_not_list_it(joined, tmp_path):
    found = write_found(tmp_path / "found.jsonl", {"a": CAT + DOG, "b": DOG, "c": []})
    assert frcnn.evaluate(joined, found).summary["AP"] == pytest.approx(1)
    frcnn.write_dataset(joined, tmp_path / "copy", "coco")
    assert frcnn.evaluate(tmp_path / "copy", found).summary["AP"] == pytest.approx(1)
    assert joined.samples[2].verified is None


def test_two_files_that_label_one_image_each_give_their_own_classes(tmp_path):
    write_image(tmp_path / "a.jpg")
    for name, left in (("cat", 10), ("dog", 60)):
        annotation = {"image_id": 1, "category_id": 1, "bbox": [left, 20, 30, 40], "attributes": {"x": left}}
        content = {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "categories": [{"id": 1, "name": name}],
            "annotations": [annotation | {"segmentation": [[left, 20, left + 30, 20, left, 60]]}],
        }
        write_files(tmp_path, {f"{name}s.json": content})
    dataset = frcnn.read_dataset(tmp_path / "cats.json", tmp_path / "dogs.json")
    assert contents(dataset) == {"a": [("cat", 10, 20, 40, 60), *DOG]}
    assert (dataset.samples[0].verified, dataset.warnings) == (None, ())
    frcnn.write_dataset(dataset, tmp_path / "both.json", "coco")
    written = json.loads((tmp_path / "both.json").read_text())["annotations"]
    assert [(entry["segmentation"][0][0], entry["attributes"]["x"]) for entry in written] == [
        (10, 10),
        (60, 60),
    ]


def batch_of_cat(joined, spec):
    views = Views(clean(joined)[0].samples, joined.classes, spec.input, Augmentation())
    return collate([views[ViewKey(0)]], torch.device("cpu"))


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("fast", SMALL_DENSE_MODEL), ("resnet18-fpn", SMALL_MODEL)],
    ids=["dense", "two stages"],
)
@pytest.mark.parametrize("has_label", [True, False])
def test_another_datasets_class_is_punished_only_on_a_labelled_object(has_label, preset, settings, joined):
    network = Network(with_changes(preset_named(preset), settings).model, joined.classes)
    batch = batch_of_cat(joined, network.spec)
    if not has_label:
        batch = replace(batch, targets=[replace(one, objects=one.objects[:0]) for one in batch.targets])
    sum(network.losses(batch, torch.Generator()).values()).backward()
    assert (network.head.class_layers()[0].bias.grad[-1] > 0) == has_label


@pytest.mark.parametrize("preset", ["resnet18-fpn", "vgg16"])
def test_the_rpn_does_not_punish_what_may_be_another_datasets_object(preset, joined):
    spec = with_changes(preset_named(preset), {"input.long_side": 128}).model
    batch = batch_of_cat(joined, spec)
    anchors = torch.tensor([[80.0, 30, 110, 70]] + [[0.0, 0, 8, 8]] * 20)

    def is_punished(targets):
        logits = torch.tensor([[3.0] + [-2.0] * 20], requires_grad=True)
        outputs = RpnOutputs(anchors, logits, torch.zeros(1, 21, 4), [21], 1)
        rpn_losses(outputs, replace(batch, targets=targets), spec.head.rpn, torch.Generator())[
            "rpn_score"
        ].backward()
        return (logits.grad[0] > 0).tolist()

    assert is_punished(batch.targets) == [False] + [True] * 20
    assert is_punished([replace(batch.targets[0], unverified=None)]) == [True] * 21


def write_labelled(root, recorded, size, boxes=((40, 20, 120, 60),), orientation=1):
    """A COCO file that records one size, and in a folder of its own an image that is stored at another."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    annotations = [
        {
            "image_id": 1,
            "category_id": 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1) / 2,
            "segmentation": [[x1, y1, x2, y1, x1, y2]],
        }
        for x1, y1, x2, y2 in boxes
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": recorded[0], "height": recorded[1]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": annotations,
    }
    write_files(root, {"labels.json": content})
    write_image(root / "images/a.jpg")
    Image.new("RGB", size).save(root / "images/a.jpg", exif=exif)
    return root / "labels.json"


CHANGED = {
    # The size of the stored pixels, their orientation, and where the box 40, 20, 120, 60 of 200x100 then is.
    "halved": ((100, 50), 1, [20, 10, 60, 30]),
    "stretched": ((400, 400), 1, [80, 80, 240, 240]),
    "sideways": ((200, 100), 6, [40, 40, 80, 120]),
    "sideways and halved": ((100, 50), 6, [20, 20, 40, 60]),
}


@pytest.mark.parametrize(("size", "orientation", "box"), CHANGED.values(), ids=CHANGED)
def test_boxes_outlines_and_areas_follow_the_pixels(size, orientation, box, tmp_path):
    dataset = frcnn.read_dataset(write_labelled(tmp_path, (200, 100), size, orientation=orientation))
    (sample,) = clean(dataset, outlines=True)[0].samples
    assert sample.objects["box"].tolist() == dataset[0].boxes.tolist() == [box]
    assert list(sample.shapes[0].envelope) == box
    assert sample.objects["area"].tolist() == [(box[2] - box[0]) * (box[3] - box[1]) / 2]


@pytest.mark.parametrize(("size", "orientation", "box"), CHANGED.values(), ids=CHANGED)
def test_stored_detections_are_scored_in_the_upright_images_pixels(size, orientation, box, tmp_path, cli):
    truth = write_labelled(tmp_path / "data", (200, 100), size, orientation=orientation)
    found = write_found(tmp_path / "found.jsonl", {"a": [("cat", *box)]})
    printed = json.loads(cli("evaluate", truth, "--detections", found, "--json").out)
    assert printed["summary"]["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("recorded", "size", "boxes"),
    [
        ((100, 200), (200, 100), [[40, 20, 90, 60]]),
        ((100, 50), (200, 100), [[40, 20, 180, 90]]),
        ((400, 200), (200, 100), [[x, 10, x + 10, 30] for x in range(0, 200, 10)]),
    ],
    ids=["width and height confused", "boxes beyond the recorded size", "boxes scaled already"],
)
def test_boxes_stay_where_the_recorded_size_is_plainly_wrong(recorded, size, boxes, tmp_path):
    (sample,) = clean(frcnn.read_dataset(write_labelled(tmp_path, recorded, size, boxes)))[0].samples
    np.testing.assert_array_equal(sample.objects["box"], boxes)


def test_a_small_split_shares_the_verdict_on_the_recorded_sizes(tmp_path):
    write_labelled(
        tmp_path / "train", (400, 200), (200, 100), [[x, 10, x + 10, 30] for x in range(0, 200, 10)]
    )
    write_labelled(tmp_path / "val", (400, 200), (200, 100))
    val = choose_splits(frcnn.read_dataset(tmp_path), "train", "val", Recipe()).val
    assert val.all_objects()["box"].tolist() == [[40, 20, 120, 60]]
