"""Reading, cleaning, joining, converting, mirroring and drawing keypoints."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.config.recipe import Augmentation
from frcnn.config.spec import InputSpec
from frcnn.data.cleaning import clean
from frcnn.structures.keypoints import COCO_PERSON, Skeleton
from frcnn.training.budget import Budget
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.views import ViewKey, Views

NAMES = ["nose", "left_ear", "right_ear", "tail"]
POINTS = [[100, 70, 2], [120, 30, 2], [80, 30, 1], [0, 0, 0]]
YAML = f"names: [cat]\nkpt_shape: [4, 3]\nkpt_names: {{0: {NAMES}}}\nskeleton: [[0, 1], [0, 2]]"
ROW = "0 0.5 0.5 0.2 0.4 0.5 0.7 2 0.6 0.3 2 0.4 0.3 1 0 0 0"
SVG = (
    '&lt;line data-node-from="7" data-node-to="8"&gt;&lt;line data-node-from="7" data-node-to="9"&gt;'
    '&lt;circle data-node-id="8" data-label-name="left_ear"&gt;&lt;circle data-node-id="7" '
    'data-label-name="nose"&gt;&lt;circle data-node-id="9" data-label-name="right_ear"&gt;'
)
SUBLABELS = "".join(
    f"<label><name>{name}</name><type>points</type><parent>cat</parent></label>" for name in NAMES
)
CVAT = (
    f"<annotations><meta><task><labels><label><name>cat</name><type>skeleton</type><svg>{SVG}</svg></label>"
    f'{SUBLABELS}</labels></task></meta><image name="a.png"><skeleton label="cat" group_id="3">'
    '<points label="right_ear" points="80,30" occluded="1"/><points label="nose" points="100,70"/>'
    '<points label="left_ear" points="120,30"/><points label="tail" points="0,0" outside="1"/></skeleton>'
    "{}</image></annotations>"
)


def coco(*keypoints):
    category = {"id": 1, "name": "cat", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    objects = [
        {"image_id": 1, "category_id": 1, "bbox": [80, 30, 40, 40], "keypoints": one} for one in keypoints
    ]
    return {
        "a.json": {
            "images": [{"id": 1, "file_name": "a.png"}],
            "categories": [category],
            "annotations": objects,
        }
    }


FLAT = np.ravel(POINTS).tolist()
FILES = {
    "coco": coco(FLAT),
    "yolo": {"data.yaml": YAML, "a.txt": ROW},
    "cvat": {"a.xml": CVAT.format("")},
    "cvat with a box": {
        "a.xml": CVAT.format('<box label="cat" group_id="3" xtl="80" ytl="30" xbr="120" ybr="70"/>')
    },
}


def read(root, files):
    root.mkdir(exist_ok=True)
    Image.new("RGB", (200, 100)).save(root / "a.png")
    for name, content in files.items():
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return frcnn.read_dataset(root)


def assert_is_the_cat(dataset):
    assert dataset.classes == ("cat",)
    assert dataset[0].keypoints == pytest.approx(np.array([POINTS]))
    assert dataset[0].boxes == pytest.approx(np.array([[80, 30, 120, 70]]))
    assert dataset.skeleton == Skeleton(tuple(NAMES), ((0, 1), (0, 2)), (0, 2, 1, 3))


@pytest.mark.parametrize("tool", FILES)
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_each_tools_keypoints_are_read_and_survive_a_conversion(tool, format, tmp_path):
    assert_is_the_cat(dataset := read(tmp_path / "a", FILES[tool]))
    frcnn.write_dataset(dataset, tmp_path / "b", format)
    assert_is_the_cat(frcnn.read_dataset(tmp_path / "b"))


def test_labelmes_points_belong_to_the_shape_of_their_group(tmp_path, caplog):
    def point(label, x, group):
        return {"label": label, "points": [[x, 40]], "shape_type": "point", "group_id": group}

    boxes = [
        {"label": "cat", "points": [[0, 0], [99, 99]], "shape_type": "rectangle", "group_id": n}
        for n in (0, 1)
    ]
    shapes = [point("tail", 5, 1), *boxes, point("nose", 10, 0), point("tail", 20, 0), point("stray", 1, 7)]
    dataset = read(tmp_path / "a", {"a.json": {"imagePath": "a.png", "shapes": shapes}})
    assert dataset.skeleton.names == ("nose", "tail")
    assert dataset[0].keypoints.tolist() == [[[10, 40, 2], [20, 40, 2]], [[0, 0, 0], [5, 40, 2]]]
    assert "shape 6: a point encloses no area" in dataset.warnings[0]
    frcnn.write_dataset(dataset, tmp_path / "b", "voc")
    assert "2 objects' keypoints were left out" in caplog.text


@pytest.mark.parametrize(
    ("flip", "known"), [("[1, 0]", (1, 0)), ("[0, 1]", None), ("[1, 1]", None), ("[]", None)]
)
def test_yolos_pairs_are_unknown_unless_they_swap_something(flip, known, tmp_path):
    files = {
        "data.yaml": f"names: [cat]\nkpt_shape: [2, 2]\nflip_idx: {flip}",
        "a.txt": "0 .5 .5 .2 .4 .5 .7 0 0",
    }
    dataset = read(tmp_path, files)
    assert dataset.skeleton.flip == known
    assert dataset[0].keypoints.tolist() == [[[100, 70, 2], [0, 0, 0]]]


def test_names_show_the_pairs_only_if_each_side_has_its_twin():
    assert COCO_PERSON.flip == (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)
    assert Skeleton.of(["R_eye", "nose", "L_eye"]).flip == (2, 1, 0)
    assert Skeleton.of(["left_eye", "right_eye", "left_paw"]).flip is None


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (coco(FLAT[:9], FLAT), "12 numbers for its 4 keypoints"),
        (coco([9000, *FLAT[1:]], FLAT), "far outside"),
        ({"data.yaml": YAML, "a.txt": f"{ROW[:-6]}\n{ROW}"}, "12 numbers for its keypoints"),
    ],
)
def test_faulty_keypoints_cost_only_their_object_and_name_the_file(files, cause, tmp_path):
    dataset = read(tmp_path, files)
    cleaned, problems = clean(dataset)
    (message,) = [*dataset.warnings, *(problem.message for problem in problems)]
    assert list(files)[-1] in message and cause in message
    assert_is_the_cat(cleaned)


def test_joined_datasets_share_the_points_that_have_one_name(tmp_path):
    read(tmp_path / "a", FILES["coco"])
    yaml = "names: [dog]\nkpt_shape: [2, 2]\nkpt_names: {0: [paw, nose]}"
    read(tmp_path / "b", {"data.yaml": yaml, "a.txt": "0 .5 .5 .2 .4 .1 .1 .2 .2"})
    both = frcnn.read_dataset(tmp_path / "a", tmp_path / "b")
    assert (both.skeleton.names, both.skeleton.flip) == ((*NAMES, "paw"), (0, 2, 1, 3, 4))
    assert both[1].keypoints.tolist() == [[[40, 20, 2], *[[0, 0, 0]] * 3, [20, 10, 2]]]


def test_points_follow_tiles_and_views_and_the_ears_swap_only_in_a_reflection(tmp_path):
    dataset = read(tmp_path / "a", FILES["coco"])
    picture = Image.new("RGB", (200, 100))
    for (x, y, _), colour in zip(POINTS, ("red", "lime", "blue"), strict=False):
        picture.paste(colour, (x - 6, y - 6, x + 6, y + 6))
    picture.save(dataset[0].path)
    tiler = Tiler(spec := InputSpec(128, tile=150), tmp_path)
    tiles = [
        tile for tile in tiler.tiled(clean(dataset)[0]).samples if tile.size.width < 2 * tile.size.height
    ]
    tiler.cut(tiles, Budget())
    views = Views(dict(enumerate(tiles)), ["cat"], spec, Augmentation(top_down=True, zoom=1))
    for key in (ViewKey(tile, number) for tile in (0, 1) for number in range(8)):
        view = views[key]
        x, y, visibility = view.target.objects.keypoints[0, :3].astype(int).T
        colours = view.pixels[y, x].argmax(axis=1).tolist()
        assert (colours, visibility.tolist()) == (
            ([0, 2, 1], [2, 1, 2]) if key.number % 2 else ([0, 1, 2], [2, 2, 1])
        )


def test_labelled_points_and_their_links_are_drawn_tabled_and_counted(tmp_path):
    dataset = read(tmp_path, FILES["coco"])
    drawn = np.array(frcnn.draw(dataset[0].path, dataset[0], captions=False, line_width=2)).any(axis=2)
    assert drawn[50, 110] and drawn[50, 90] and not drawn[50, 100] and not drawn[:5, :5].any()
    assert dataset[0].to_dict()["detections"][0]["keypoints"] == POINTS
    assert dataset[0].to_records()[0]["keypoint_left_ear_x"] == 120
    assert frcnn.describe_dataset(dataset).keypoints == {"nose": 1, "left_ear": 1, "right_ear": 1, "tail": 0}


def test_points_of_one_name_are_all_kept_and_numbered(tmp_path):
    box = {"label": "door", "points": [[0, 0], [99, 99]], "shape_type": "rectangle", "group_id": 1}
    points = [box | {"label": "corner", "points": [[x, 9]], "shape_type": "point"} for x in (30, 10, 20)]
    dataset = read(tmp_path, {"a.json": {"imagePath": "a.png", "shapes": [box, *points]}})
    assert dataset.skeleton.names == ("corner", "corner_2", "corner_3")
    assert dataset[0].keypoints[0, :, 0].tolist() == [30, 10, 20]
    (warning,) = dataset.warnings
    assert "several points called corner" in warning


def test_a_level_skeleton_gets_a_tenth_of_its_length_as_its_height(tmp_path):
    dataset = read(tmp_path, {"a.xml": CVAT.format("").replace("100,70", "100,30")})
    assert dataset[0].boxes.tolist() == [[80, 28, 120, 32]]


@pytest.mark.parametrize(("centre", "is_wrong"), [("0.5 0.5", False), ("0.4 0.3", True)])
def test_check_names_a_box_that_most_of_its_points_lie_outside(centre, is_wrong, tmp_path):
    dataset = read(tmp_path, {"data.yaml": YAML, "a.txt": ROW.replace("0.5 0.5", centre, 1)})
    messages = [problem.message for problem in frcnn.check_dataset(dataset)]
    assert any("a.txt: most keypoints of the cat" in message for message in messages) == is_wrong


def test_show_names_the_points_and_prefers_images_that_exist(tmp_path):
    dataset = read(tmp_path / "data", {"data.yaml": YAML, "a.txt": ROW})
    lost = [replace(dataset.samples[0], path=tmp_path / f"{number}.png") for number in range(9)]
    (path,) = frcnn.draw_dataset(dataset.with_samples([*lost, *dataset.samples]), tmp_path / "out", count=1)
    # The photo is black, and the picture five times as large. Only lettering is white.
    is_white = np.asarray(Image.open(path)).min(axis=2) > 150
    assert is_white[350:370, 503:550].sum() > 20
    assert not is_white[:, :380].any()
