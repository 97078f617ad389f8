"""The files of annotation tools and public datasets, and what they declare."""

import csv
import json
import math

import pytest

import frcnn
from layouts import contents, write_files
from tool_files import ONE_CAT, PERCENT, RECT, VIA_HEADER, bndbox, coco, job, via, via3, voc, vott

CAT = {"a": [("cat", 10, 20, 50, 60)]}
ROW = "0 0.3 0.5 0.4 0.5"


@pytest.fixture
def read(tmp_path):
    """Writes files beside the image `a.jpg`, and reads the folder."""
    return lambda files, **options: frcnn.read_dataset(
        write_files(tmp_path, {"a.jpg": None} | files), **options
    )


@pytest.mark.parametrize("case", ONE_CAT)
def test_each_tool_gives_the_same_cat(case, read):
    format, files = ONE_CAT[case]
    dataset = read(files)
    assert (dataset.format, dataset.classes, contents(dataset), dataset.warnings) == (
        format,
        ("cat",),
        CAT,
        (),
    )


@pytest.mark.parametrize("case", ONE_CAT)
def test_each_tool_as_windows_saves_it(case, read, tmp_path):
    read(files := ONE_CAT[case][1])
    for path in (tmp_path / name for name in files):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert contents(frcnn.read_dataset(tmp_path)) == CAT


@pytest.mark.parametrize(
    ("encoding", "name"), [("GBK", "猫"), ("Shift_JIS", "ねこ"), ("latin-1", "é"), ("utf-16", "猫")]
)
def test_xml_in_the_encoding_that_it_declares(encoding, name, read):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc(bndbox(11, 21, 50, 60), name)
    assert read({"a.xml": text.encode(encoding)}).classes == (name,)


def test_kitti_and_dota_mark_what_is_not_scored(read, tmp_path):
    (sample,) = read(
        {"a.txt": "Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0\nDontCare -1 -1 -10 5 6 7 8 0 0 0 0 0 0 0"}
    ).samples
    assert (len(sample.objects), sample.regions["box"].tolist()) == (1, [[5, 6, 7, 8]])
    (sample,) = read({"a.txt": "1 1 9 1 9 9 1 9 ship 1\n1 1 9 1 9 9 1 9 small vehicle 0"}).samples
    assert sample.objects["difficult"].tolist() == [True, False]


def test_kitti_takes_its_splits_from_lists_and_not_its_cameras_or_test_images(tmp_path):
    files = dict.fromkeys(
        f"{folder}/{n}.png"
        for n in "01"
        for folder in ("training/image_2", "training/image_3", "testing/image_2")
    )
    files |= {f"training/label_2/{n}.txt": "Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0" for n in "01"}
    files |= {
        "training/calib/0.txt": "P0: 7 0 6 0 0 7 1 0 0 0 1 0",
        "ImageSets/val.txt": "1",
        "ImageSets/test.txt": "0",
    }
    dataset = frcnn.read_dataset(write_files(tmp_path, files))
    assert {s.path.relative_to(tmp_path).as_posix(): s.splits for s in dataset.samples} == {
        "training/image_2/0.png": {"train"},
        "training/image_2/1.png": {"val"},
    }
    assert not dataset.warnings


def test_a_row_of_yolo_is_not_taken_for_pixels(read):
    dataset = read({"a.txt": "cat 10 20 50 60", "b.jpg": None, "b.txt": ROW}, format="text")
    assert contents(dataset) == CAT
    assert "is a row of YOLO" in dataset.warnings[0]


def test_mot_scores_pedestrians_and_ignores_their_like(tmp_path):
    rows = "1,1,11,21,40,40,1,1,0.5\n3,1,2,2,5,5,0,1,1\n3,2,3,3,5,5,0,7,1\n3,3,4,4,5,5,0,3,1\n"
    files = {f"train/{video}/img1/00000{n}.jpg": None for video in "xy" for n in (1, 2, 3)}
    files |= {"train/x/gt/gt.txt": rows, "train/y/gt/gt.txt": "2,1,6,6,4,4,1,-4.5,7.25,0\n"}
    dataset = frcnn.read_dataset(write_files(tmp_path, files))
    assert (dataset.format, dataset.classes, dataset.splits, len(dataset)) == (
        "mot",
        ("pedestrian",),
        ("train",),
        6,
    )
    assert {s.id: s.objects["box"].tolist() for s in dataset.samples if len(s.objects)} == {
        "x_000001": [[10, 20, 50, 60]],
        "x_000003": [[1, 1, 6, 6]],
        "y_000002": [[5, 5, 9, 9]],
    }
    assert dataset.all_objects()["difficult"].tolist() == [False, True, False]
    assert dataset.samples[2].regions["box"].tolist() == [[2, 2, 7, 7]]
    assert ["1 vehicles and occluders" in warning for warning in dataset.warnings] == [True]


def test_mot_from_cvat_names_its_classes_and_counts_pixels_from_zero(tmp_path):
    files = {"img1/000001.jpg": None, "gt/labels.txt": "dog\ncat\n", "gt/gt.txt": "1,1,10,20,40,40,1,2,1.0\n"}
    assert contents(frcnn.read_dataset(write_files(tmp_path, files))) == {"000001": CAT["a"]}


def test_sagemaker_takes_the_latest_job_and_no_unlabelled_image(read):
    lines = [
        {"source-ref": "s3://b/a.jpg", **job("mended", 10, "2021"), **job("first", 15, "2020")},
        {"source-ref": "s3://b/b.jpg", "first-metadata": {"failure-reason": "x"}},
    ]
    dataset = read({"b.jpg": None, "output.manifest": "\n".join(map(json.dumps, lines))})
    assert contents(dataset) == CAT
    assert "b.jpg has not been labelled" in dataset.warnings[0]
    assert "not those of first" in dataset.warnings[1]


def manifest(**jobs_by_stem):
    return "\n".join(
        json.dumps({"source-ref": f"s3://b/{stem}.jpg", **jobs}) for stem, jobs in jobs_by_stem.items()
    )


def test_sagemaker_takes_an_adjustment_from_a_later_jobs_own_manifest(read):
    first = job("first", 15, "2020")
    files = {
        "1/output.manifest": manifest(a=first),
        "2/output.manifest": manifest(a=first | job("mended", 10, "2021")),
    }
    assert contents(read(files)) == CAT


def test_sagemaker_adds_the_boxes_of_a_job_with_other_classes(read):
    cats = job("cats", 10, "2020")
    dataset = read(
        {"b.jpg": None, "output.manifest": manifest(a=cats | job("dogs", 50, "2021", "dog"), b=cats)}
    )
    assert contents(dataset) == {"a": [*CAT["a"], ("dog", 50, 20, 90, 60)], "b": CAT["a"]}
    assert ([sample.verified for sample in dataset.samples], dataset.warnings) == ([None, {"cat"}], ())


@pytest.mark.parametrize(
    ("word", "date", "is_kept", "is_said"),
    [
        ("bad", "2021", False, True),
        ("Label Incorrect", "2021", False, True),
        ("not correct", "2021", False, True),
        ("Label Correct", "2021", True, False),
        ("bad", "2019", True, False),
        ("B", "2021", True, True),
    ],
)
def test_sagemaker_leaves_out_boxes_that_were_last_called_bad(word, date, is_kept, is_said, read):
    cats = job("cats", 10, "2020")
    verdict = {"class-name": word, "type": "groundtruth/label-verification", "creation-date": date}
    checked = cats | {"check": "1", "check-metadata": verdict}
    dataset = read({"b.jpg": None, "output.manifest": manifest(a=cats, b=checked)})
    assert ("b" in contents(dataset), bool(dataset.warnings)) == (is_kept, is_said)


@pytest.mark.parametrize(
    ("visibilities", "more", "difficult"),
    [
        ((0, 0.2), {}, [True, False]),
        ((0, 0), {}, [False, False]),
        ((0, 1), {"gt/labels.txt": "cat"}, [False, False]),
    ],
    ids=["hidden", "never measured", "occluded in CVAT"],
)
def test_mot_neither_teaches_nor_demands_a_person_who_cannot_be_seen(visibilities, more, difficult, tmp_path):
    rows = "".join(f"1,{n},11,21,40,40,1,1,{visible}\n" for n, visible in enumerate(visibilities, 1))
    write_files(tmp_path, {"img1/000001.jpg": None, "gt/gt.txt": rows} | more)
    assert frcnn.read_dataset(tmp_path).all_objects()["difficult"].tolist() == difficult


@pytest.mark.parametrize("spelling", ["dontcare", "DONTCARE"])
def test_kittis_ignored_regions_may_be_in_any_letter_case(spelling, read):
    dataset = read({"a.txt": f"car 0 0 0 1 2 3 4 0 0 0 0 0 0 0\n{spelling} -1 -1 -10 5 6 7 8 0 0 0 0 0 0 0"})
    assert (dataset.classes, dataset.samples[0].regions["box"].tolist()) == (("car",), [[5, 6, 7, 8]])


def test_via_turns_an_ellipse_and_asks_which_attribute_is_the_class(read):
    ellipse = {"name": "ellipse", "cx": 30, "cy": 40, "rx": 20, "ry": 5, "theta": math.pi / 2}
    assert contents(read({"via.json": via(ellipse)})) == {"a": [("object", 25, 20, 35, 60)]}
    with pytest.raises(frcnn.FrcnnError, match="`animal`, `colour` may be the class"):
        read({"via.json": via(RECT, animal="cat", colour="red")})


def test_a_long_field_leaves_the_limit_of_the_csv_module_alone(read):
    before = csv.field_size_limit(1000)
    try:
        read({"x.csv": f"image,class,x1,y1,x2,y2,note\na.jpg,cat,10,20,50,60,{'x' * 200_000}"})
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(before)


def test_a_row_of_via_without_a_shape_is_a_background(read):
    assert contents(read({"via.csv": VIA_HEADER + 'a.jpg,1,"{}",0,0,"{}","{}"'})) == {"a": []}


def test_text_that_cannot_be_corners_is_said_to_be_sizes(read):
    dataset = read({"a.txt": "traffic light 60 50 10 20"})
    assert contents(dataset) == {"a": [("traffic light", 60, 50, 70, 70)]}
    assert "its corner and size" in dataset.warnings[0]


def test_cvat_masks_are_learned_from_and_other_crowds_are_not(read, tmp_path):
    mask, crowd = (
        {"bbox": [1, 2, 3, 4], "iscrowd": 1, "attributes": {"occluded": False}},
        {"bbox": [5, 6, 7, 8], "iscrowd": 1},
    )
    read({"x.json": coco(mask, crowd, {"bbox": [10, 20, 40, 40]})})
    figures = frcnn.describe_dataset(tmp_path)
    assert (figures.objects, figures.ignored) == (2, 1)
    assert read({"x.json": coco(mask)}).all_objects()["crowd"].tolist() == [False]


def test_label_studio_leaves_out_a_task_that_nobody_did(read):
    tasks = [
        {"image": "a.jpg", "annotation_id": 1, "label": [PERCENT | {"rectanglelabels": ["cat"]}]},
        {"image": "empty.jpg", "annotation_id": 2},
        {"image": "todo.jpg", "annotation_id": None},
    ]
    dataset = read({"x.json": tasks, "empty.jpg": None, "todo.jpg": None})
    assert contents(dataset) == CAT | {"empty": []}
    assert "todo.jpg" in dataset.warnings[0]


def test_an_image_that_lost_every_object_is_no_background(read):
    dataset = read({"a.xml": voc(bndbox(11, 21, 50, 60)), "b.jpg": None, "b.xml": voc("<blob/>")})
    assert contents(dataset) == CAT
    assert "no object of b.jpg" in dataset.warnings[-1]


def test_two_images_with_one_stem_need_the_file_to_say_which(read):
    named = voc(bndbox(11, 21, 50, 60)).replace("<object>", "<filename>a.png</filename><object>")
    dataset = read({"a.png": None, "a.xml": named})
    assert {s.path.name: s.labelled for s in dataset.samples} == {"a.png": True, "a.jpg": False}
    with pytest.raises(frcnn.FrcnnError, match=r"a\.xml may describe a\.jpg or a\.png"):
        read({"a.xml": voc(bndbox(11, 21, 50, 60))})


def test_a_label_file_whose_image_is_gone_does_not_take_another_folders(tmp_path):
    files = {"labels/day1/a.txt": "0 0.5 0.5 0.1 0.1", "labels/day2/a.txt": ROW, "images/day2/a.jpg": None}
    dataset = frcnn.read_dataset(write_files(tmp_path, files | {"classes.txt": "cat"}))
    assert (contents(dataset), len(dataset)) == (CAT, 1)
    assert "day1" in dataset.warnings[0]


@pytest.mark.parametrize("folder", ["images", "raccoons"])
def test_the_images_of_a_table_may_lie_in_a_sibling_folder(folder, tmp_path):
    write_files(
        tmp_path, {f"{folder}/a.jpg": None, "data/x.csv": "image,class,x1,y1,x2,y2\na.jpg,cat,1,2,3,4"}
    )
    for source in ("data", "data/x.csv"):
        assert [s.path for s in frcnn.read_dataset(tmp_path / source).samples] == [
            tmp_path / folder / "a.jpg"
        ]


def yolo_set(root, stem):
    return {f"{root}/images/train/{stem}.jpg": None, f"{root}/labels/train/{stem}.txt": ROW}


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ("pets.yaml", "path: datasets/pets\ntrain: images/train"),
        ("pets.yaml", "path: C:\\Users\\me\\datasets\\pets\ntrain: images/train"),
        ("pets.yaml", "train: datasets/pets/images/train"),
        ("project/cfg/pets.yaml", "path: pets\ntrain: images/train"),
        ("project/pets.yaml", "path: ../datasets/pets\ntrain: images/train"),
        ("project/pets.yaml", "train: [{root}/datasets/pets/images/train]"),
        ("project/pets.yaml", "train: train.txt"),
    ],
)
def test_a_yaml_file_leads_to_its_dataset_and_not_to_the_neighbour(config, text, tmp_path):
    files = yolo_set("datasets/pets", "a") | yolo_set("datasets/cars", "b")
    files["project/train.txt"] = f"{tmp_path}/datasets/pets/images/train/a.jpg"
    write_files(tmp_path, files | {config: text.format(root=tmp_path) + "\nnames: [cat]"})
    dataset = frcnn.read_dataset(tmp_path / config)
    assert (contents(dataset), dataset.splits, dataset.warnings) == (CAT, ("train",), ())


def test_yolo_datasets_side_by_side_keep_their_own_names(tmp_path):
    files = yolo_set("x", "a") | yolo_set("y", "b") | yolo_set("z", "c")
    files |= {
        f"{root}/data.yaml": f"train: images/train\nnames: [{name}]"
        for root, name in (("x", "cat"), ("y", "dog"))
    }
    dataset = frcnn.read_dataset(write_files(tmp_path, files))
    assert contents(dataset) == CAT | {"b": [("dog", 10, 20, 50, 60)]}
    assert ["c.txt was not read" in warning for warning in dataset.warnings] == [True]


def test_a_split_that_the_yaml_file_omits_is_still_read(tmp_path):
    files = yolo_set(".", "a") | {"images/test/b.jpg": None, "labels/test/b.txt": ROW}
    write_files(tmp_path, files | {"data.yaml": "train: images/train\nnames: [cat]"})
    assert frcnn.read_dataset(tmp_path / "data.yaml").splits == ("test", "train")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": ROW, "pets.names": "cat", "cars.names": "bus"}, r"cars\.names and .*pets\.names"),
        (
            {"a.txt": ROW, "pets.yaml": "names: [cat]", "cars.yaml": "names: [bus]"},
            r"cars\.yaml and .*pets\.yaml",
        ),
        ({"a.txt": "0 0.7 0.7 0.2 0.2 0.65 0.7 0.75 0.72"}, r"keypoints, or polygons.*kpt_shape: \[2, 2\]"),
    ],
)
def test_two_readings_of_yolo_are_both_named(files, cause, read):
    with pytest.raises(frcnn.FrcnnError, match=cause):
        read(files)


def test_visibility_flags_show_keypoints_that_nothing_declares(read):
    dataset = read({"classes.txt": "cat", "a.txt": f"{ROW} 0.2 0.3 2 0 0 0"})
    assert contents(dataset) == CAT
    assert "a box and keypoints" in dataset.warnings[0]


def test_keypoints_are_seen_among_boxes_that_have_none(read):
    dataset = read({"classes.txt": "cat", "a.txt": f"{ROW} 0.2 0.3 2 0.4 0.6 2", "b.jpg": None, "b.txt": ROW})
    assert contents(dataset) == CAT | {"b": CAT["a"]}


@pytest.mark.parametrize(
    ("name", "row", "format"),
    [
        ("x.csv", "a.jpg,3,{}", None),
        ("x.csv", "a.jpg,{},3", None),
        ("a.txt", "3,{}", "text"),
        ("a.txt", "{},3", "text"),
    ],
)
def test_a_class_that_is_a_number_may_come_before_or_after_the_corners(name, row, format, read):
    dataset = read({name: "\n".join(map(row.format, ["10,20,50,60", "15,25,55,65"]))}, format=format)
    assert (contents(dataset), dataset.warnings) == (
        {"a": [("3", 10, 20, 50, 60), ("3", 15, 25, 55, 65)]},
        (),
    )


def test_via_3_leaves_out_the_regions_of_a_video(read):
    project = via3([2, 10, 20, 40, 40])
    project["metadata"]["later"] = via3([2, 1, 2, 3, 4], z=[1.5])["metadata"]["1_x"]
    dataset = read({"p.json": project})
    assert (contents(dataset), "1 regions that are in a video" in dataset.warnings[0]) == (CAT, True)


def test_vott_escapes_names_and_gives_an_object_for_each_tag(read):
    assets = {"1": vott("b%20c.jpg", ["cat", "pet"]), "2": vott("a.jpg", [], state=0)}
    dataset = read({"b c.jpg": None, "p-export.json": {"assets": assets}})
    assert contents(dataset.only_labelled()) == {"b c": [("cat", 10, 20, 50, 60), ("pet", 10, 20, 50, 60)]}


def test_keras_text_has_backgrounds_and_names_with_spaces(read):
    text = "a.jpg\n/old/b c.jpg 10,20,50,60,1 1,2,3,0 1,2,3,4,0\n"
    dataset = read({"b c.jpg": None, "train.txt": text, "classes.txt": "ant\ncat"})
    assert contents(dataset) == {"a": [], "b c": [("cat", 10, 20, 50, 60), ("ant", 1, 2, 3, 4)]}
    assert ["line 2, box 2" in warning for warning in dataset.warnings] == [True]


POLYGON_ROW = "0 0.1 0.25 0.5 0.3 0.2 0.75"


@pytest.mark.parametrize("ending", ["0", "1", "2", "17", "0.9 1", "0.9 2", "0.9 17"])
@pytest.mark.parametrize(
    ("row", "config"),
    [
        (ROW, ""),
        (POLYGON_ROW, ""),
        ("0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75", ""),
        (f"{ROW} 0.2 0.4 2 0.3 0.6 1", ""),
        (f"{ROW} 0.2 0.4 2 0.3 0.6 1", "kpt_shape: [2, 3]"),
        (f"{ROW} 0.2 0.4 0.3 0.6", "kpt_shape: [2, 2]"),
    ],
)
def test_a_yolo_row_of_any_kind_may_end_in_a_track(row, config, ending, read):
    dataset = read({"a.txt": f"{row} {ending}\n" * 2, "data.yaml": f"names: [cat]\n{config}"})
    assert contents(dataset) == {"a": CAT["a"] * 2}


def test_polygons_that_end_on_the_last_line_have_no_track(read):
    dataset = read({"a.txt": "0 0.3 0.25 0.1 1 0.5 1\n" * 2, "classes.txt": "road"})
    assert contents(dataset) == {"a": [("road", 10, 20, 50, 80)] * 2}


def shape_on(tag, **more):
    return {"from_name": "x", "to_name": tag, "value": PERCENT | {"rectanglelabels": ["cat"]}, **more}


@pytest.mark.parametrize(
    ("data", "result"),
    [
        ({"left": "b.jpg", "right": "a.jpg"}, shape_on("right")),
        ({"image1": "b.jpg", "image2": "a.jpg"}, shape_on("img-2")),
        ({"thumbnail": "b.jpg", "image": "a.jpg"}, shape_on("img")),
        ({"before": "b.jpg", "after": "a.jpg"}, shape_on("configured")),
        ({"pages": ["b.jpg", "a.jpg"]}, shape_on("pdf", item_index=1)),
        ({"pages": [{"url": "b.jpg"}, {"url": "a.jpg"}]}, shape_on("page_1")),
    ],
)
def test_a_label_studio_shape_lands_on_its_own_image(data, result, read):
    form = '<View><Image name="configured" value="$after"/></View>'
    tasks = [{"data": data, "annotations": [{"result": [result]}]}]
    dataset = read({"b.jpg": None, "label_config.xml": form, "x.json": tasks})
    assert contents(dataset) == CAT | ({"b": []} if "pages" in data else {})


def test_label_studios_short_export_names_the_tag_or_is_left_out(read):
    shapes = [PERCENT | {"rectanglelabels": ["cat"]}]
    tasks = [
        {"left": "b.jpg", "right": "a.jpg", "label_right": shapes},
        {"pages": ["b.jpg", "c.jpg"], "label": shapes},
    ]
    dataset = read({"b.jpg": None, "x.json": tasks})
    assert contents(dataset) == CAT
    assert ["which of its 2 images the tag 'label' is on" in warning for warning in dataset.warnings] == [
        True
    ]


@pytest.mark.parametrize("on_disk", ["b c.jpg", "b\xa0c.jpg", " b c.jpg", None])
def test_spaces_in_a_name_make_no_other_image(on_disk, read):
    rows = "".join(f"x/{name}.jpg,1,2,3,4,cat\n" for name in ("b c", "b\xa0c", " b c"))
    (image,) = read({"x.csv": rows} | ({f"x/{on_disk}": None} if on_disk else {}))
    assert (image.path.name, len(image)) == (on_disk or "b c.jpg", 3)


def test_two_files_whose_names_differ_only_in_a_space_stay_two(read):
    dataset = read({" a.jpg": None, "a.txt": ROW, " a.txt": "1" + ROW[1:], "classes.txt": "cat\ndog"})
    assert {image.path.name: image.names for image in dataset} == {"a.jpg": ["cat"], " a.jpg": ["dog"]}


def test_class_names_that_look_the_same_are_one(read):
    rows = "".join(f"a.jpg,1,2,3,4,{name}\n" for name in ("caf\xe9 cup", "cafe\u0301\xa0cup"))
    dataset = read({"x.csv": rows})
    assert (len(dataset.classes), len(dataset[0]), dataset.warnings) == (1, 2, ())
