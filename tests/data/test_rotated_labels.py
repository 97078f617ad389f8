"""Reading, cleaning, converting and drawing rotated boxes."""

import json
import math

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.config.recipe import Augmentation
from frcnn.config.spec import InputSpec
from frcnn.data.cleaning import clean
from frcnn.data.outlines import are_mostly_outlined
from frcnn.data.rotated import has_turned_boxes
from frcnn.structures.corners import rotated_area
from frcnn.training.budget import Budget
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.views import ViewKey, Views
from harbours import corner_gap, write_harbours

# A box of 50 by 25 about (100, 50), turned clockwise by the angle whose cosine is 0.8 and sine 0.6.
CORNERS = [[87.5, 25], [127.5, 55], [112.5, 75], [72.5, 45]]
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
IN_LABEL_STUDIO = {
    "x": 43.75,
    "y": 25,
    "width": 25,
    "height": 25,
    "rotation": DEGREES,
    "rectanglelabels": ["ship"],
}
IN_COCO = {"image_id": 1, "category_id": 1, "bbox": [75, 37.5, 50, 25], "attributes": {"rotation": DEGREES}}
AS_OUTLINE = {"image_id": 1, "category_id": 1, "segmentation": [np.ravel(CORNERS).tolist()]}
FILES = {
    "dota": ("labelTxt/a.txt", "87.5 25 127.5 55 112.5 75 72.5 45 ship 0"),
    "dota, anticlockwise": ("labelTxt/a.txt", "87.5 25 72.5 45 112.5 75 127.5 55 ship 0"),
    "yolo": ("labels/a.txt", "0 0.4375 0.25 0.6375 0.55 0.5625 0.75 0.3625 0.45"),
    "rolabelimg": (
        "a.xml",
        "<annotation><object><type>robndbox</type><name>ship</name><robndbox><cx>100</cx><cy>50</cy>"
        f"<w>50</w><h>25</h><angle>{RADIANS}</angle></robndbox></object></annotation>",
    ),
    "cvat": (
        "annotations.xml",
        '<annotations><image name="a.png"><box label="ship" xtl="75" ytl="37.5" xbr="125" ybr="62.5" '
        f'rotation="{DEGREES}"/></image></annotations>',
    ),
    "cvat's coco": (
        "a.json",
        {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1}], "annotations": [IN_COCO]},
    ),
    "dota's coco": (
        "a.json",
        {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1}], "annotations": [AS_OUTLINE]},
    ),
    "label studio": (
        "tasks.json",
        [{"data": {"image": "a.png"}, "annotations": [{"result": [{"value": IN_LABEL_STUDIO}]}]}],
    ),
    "x-anylabeling": (
        "a.json",
        {"imagePath": "a.png", "shapes": [{"label": "ship", "shape_type": "rotation", "points": CORNERS}]},
    ),
}


def one_image(root, name, content):
    (root / "images").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(root / "images/a.png")
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return frcnn.read_dataset(root)


@pytest.fixture(scope="module")
def harbours(tmp_path_factory):
    return frcnn.read_dataset(write_harbours(tmp_path_factory.mktemp("harbours"), train=3, val=1))


@pytest.mark.parametrize("tool", FILES)
def test_each_tools_rotated_box_is_read_with_its_corners(tool, tmp_path):
    dataset = one_image(tmp_path, *FILES[tool])
    assert dataset[0].corners == pytest.approx(np.array([CORNERS]))
    assert dataset[0].boxes == pytest.approx(np.array([[72.5, 25, 127.5, 75]]))
    assert has_turned_boxes(dataset) and not are_mostly_outlined(dataset)


def test_upright_quadrilaterals_and_yolos_other_polygons_are_not_learned_as_rotated(tmp_path):
    assert not has_turned_boxes(one_image(tmp_path / "a", "labelTxt/a.txt", "10 10 50 10 50 30 10 30 ship 0"))
    rows = FILES["yolo"][1] + "\n0 0.1 0.1 0.2 0.1 0.3 0.2 0.2 0.3 0.1 0.3"
    assert one_image(tmp_path / "b", "labels/a.txt", rows)[0].corners is None


@pytest.mark.parametrize(
    ("tool", "row", "cause"),
    [
        ("dota", "10 10 50 30 50 10 10 30 ship 0", "sides cross"),
        ("dota", "10 10 20 20 30 30 40 40 ship 0", "no area"),
        ("dota", "10 10 50 10 50 30 ship 0", "is not `x1"),
        ("dota", "10 10 5000 10 50 30 10 30 ship 0", "far outside"),
        ("yolo", "0 0.1 0.1 0.5 0.3 0.5 0.1 0.1 0.3", "sides cross"),
        ("yolo", "0 0.1 0.1 0.5 0.3 0.5 0.1", "4 corners, not 3"),
    ],
)
def test_a_faulty_box_costs_only_itself_and_names_its_file(tool, row, cause, tmp_path):
    name, sound = FILES[tool]
    dataset = one_image(tmp_path, name, f"{row}\n{sound}")
    cleaned, problems = clean(dataset, outlines=True)
    (message,) = [*dataset.warnings, *(problem.message for problem in problems)][-1:]
    assert "a.txt" in message and cause in message
    assert cleaned[0].corners == pytest.approx(np.array([CORNERS]))


@pytest.mark.parametrize("format", ["dota", "yolo", "voc", "coco", "cvat", "labelstudio", "labelme"])
def test_corners_survive_a_conversion(format, harbours, tmp_path, caplog):
    frcnn.write_dataset(harbours, tmp_path / "copy", format)
    copies = {image.path.name: image for image in frcnn.read_dataset(tmp_path / "copy")}
    for image in harbours:
        assert copies[image.path.name].names == image.names
        assert corner_gap(copies[image.path.name].corners, image.corners) < 0.01
    assert "cannot hold" not in caplog.text


def test_outlines_become_their_smallest_rectangles_and_losses_are_said(tmp_path, caplog):
    notched = [*CORNERS, [100, 50]]
    dataset = one_image(
        tmp_path / "a", "a.json", {"imagePath": "a.png", "shapes": [{"label": "ship", "points": notched}]}
    )
    frcnn.write_dataset(dataset, tmp_path / "b", "yolo", rotated=True)
    turned = frcnn.read_dataset(tmp_path / "b")
    assert corner_gap(turned[0].corners, np.array([CORNERS])) < 1e-4
    frcnn.write_dataset(turned, tmp_path / "c", "yolo", rotated=False)
    assert frcnn.read_dataset(tmp_path / "c")[0].corners is None
    frcnn.write_dataset(turned, tmp_path / "d", "csv")
    assert "1 rotated boxes were written as the upright boxes" in caplog.text


def test_corners_follow_the_pixels_through_tiles_and_views_and_stay_clockwise(harbours, tmp_path):
    tiler = Tiler(spec := InputSpec(128, tile=100), tmp_path)
    tiles = tiler.tiled(clean(harbours[:1])[0]).samples
    tiler.cut(tiles, Budget())
    views = Views(dict(enumerate(tiles)), harbours.classes, spec, Augmentation(top_down=True, colour=0))
    brightness = []
    for key in (ViewKey(tile, number) for tile in range(len(tiles)) for number in range(6)):
        view = views[key]
        corners = view.target.objects.corners
        assert (rotated_area(corners) > 0).all()
        points = (0.6 * corners + 0.4 * corners.mean(axis=1, keepdims=True)).reshape(-1, 2)
        x, y = points[((points >= 0) & (points < view.size)).all(axis=1)].astype(int).T
        brightness += view.pixels[y, x].mean(axis=1).tolist()
    assert len(brightness) > 50 and min(brightness) > 100


def test_a_rotated_box_is_drawn_measured_cropped_and_tabled_as_itself(tmp_path):
    labels = one_image(tmp_path, *FILES["dota"])[0]
    drawn = np.array(frcnn.draw(labels.path, labels, captions=False, line_width=3)).any(axis=2)
    assert drawn[40, 107] and not drawn[25, 127]  # the middle of a side, and a corner of the envelope
    assert labels.areas == pytest.approx([50 * 25])
    assert labels.to_dict()["detections"][0]["corners"] == CORNERS
    assert [labels.to_records()[0][name] for name in ("corner2_x", "corner2_y")] == [127.5, 55]
    x, y = np.meshgrid(np.arange(200) - 99.5, np.arange(100) - 49.5)
    along = (128 + 4 * (0.8 * x + 0.6 * y)).clip(0, 255).astype(np.uint8)
    (crop,) = labels.crops(Image.fromarray(along))
    assert np.array(crop)[..., 0] == pytest.approx(np.tile(30 + 4 * np.arange(50), (25, 1)), abs=2)


def test_an_angle_after_a_yolo_box_is_never_dropped_in_silence(tmp_path):
    dataset = one_image(tmp_path, "labels/a.txt", "0 0.5 0.5 0.3 0.1 0.78")
    assert any("the sixth number" in warning for warning in dataset.warnings)
    (tmp_path / "data.yaml").write_text("names: [ship]\ntask: obb")
    (tmp_path / "labels/a.txt").write_text("0 0.5 0.5 0.3 0.1 0.78\n0 0.5 0.1 0.6 0.3 0.5 0.5 0.4 0.3")
    dataset = frcnn.read_dataset(tmp_path)
    assert len(dataset[0]) == 1
    (warning,) = dataset.warnings
    assert "a.txt, line 1: a rotated box needs four corners" in warning


def test_rotated_boxes_are_not_called_outlines_or_masks(tmp_path, caplog):
    dataset = one_image(tmp_path / "a", "labels/a.txt", "0 0.5 0.1 0.6 0.3 0.5 0.5 0.4 0.3")
    statistics = frcnn.describe_dataset(dataset)
    assert (statistics.rotated, statistics.outlined) == (1, 0)
    frcnn.write_dataset(dataset, tmp_path / "b", "dota")
    frcnn.write_dataset(tmp_path / "b", tmp_path / "c", "voc")
    assert "masks" not in caplog.text
