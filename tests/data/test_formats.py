"""The annotation tools' own formats, and CSV."""

import json
import math

import pytest

import frcnn
from layouts import contents, write_files, write_image, write_voc

CAT = {"a": [("cat", 10, 20, 50, 60)]}


@pytest.fixture
def read(tmp_path):
    """Reads one label file that lies beside the image `a.jpg`."""

    def call(name, content):
        write_image(tmp_path / "a.jpg")
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return frcnn.read_dataset(tmp_path)

    return call


@pytest.mark.parametrize(
    "text",
    [
        "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,10,20,50,60",
        "\ufeffImage Name;Label;X Min;Y Min;X Max;Y Max\r\n\r\n;;;;;\r\nA.JPG; cat ;10,0;20;50,0;60\r\n",
        "My labels,,,,,\n\nfile,class,x (px),y (px),w (px),h (px)\na.jpg,cat,10,20,40,40\n",
        "image\tlabel\tx_center\ty_center\twidth\theight\na\tcat\t0.3\t0.5\t0.4\t0.5\n",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,10,50,20,60\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,20,40,40,a.jpg,100,80",
        ',image_id,bbox,category\n0,a,"[10, 20, 40, 40]",cat\n',
        "path,name,x1,y1,x2,y2\nC:\\photos\\a.jpg,cat,10,20,50,60\npath,name,x1,y1,x2,y2\n",
        "a.jpg,10,20,50,60,cat\n",
    ],
)
def test_csv_as_people_save_it(text, read):
    dataset = read("labels.csv", text)
    assert (contents(dataset), dataset.warnings) == (CAT, ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('image,class,x1,y1,x2,y2\na.jpg,cat,10,20,"1,050",60', "line 2: the comma in '1,050' may mark"),
        ("image,class,class,x1,y1,x2,y2\na.jpg,cat,dog,10,20,50,60", "several columns called class"),
        ("image,class,x1,y1,x2,y2\na.jpg,cat,10,5,20,5,50,60", "line 2 has 8 fields"),
        ("image,a,b,c,d,class\na.jpg,10,20,50,60,cat", "no header that names an image and a box"),
        ("image,class,a,b,c,d\na.jpg,cat,10,20,50,60", "no header that names an image and a box"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(text, cause, read):
    with pytest.raises(frcnn.FrcnnError, match=rf"labels\.csv.*{cause}"):
        read("labels.csv", text)


def test_a_bad_csv_row_costs_only_itself_and_an_empty_one_is_background(read, tmp_path):
    write_image(tmp_path / "b.jpg")
    dataset = read(
        "x.csv", "image,class,x1,y1,x2,y2\na.jpg,cat,10,20,50,60\na.jpg,cat,1,2,oops,4\nb.jpg,,,,,\n"
    )
    assert contents(dataset) == CAT | {"b": []}
    assert ["x.csv, line 3" in warning for warning in dataset.warnings] == [True]


def test_a_row_of_totals_is_no_image(read):
    dataset = read("x.csv", "image,class,x1,y1,x2,y2\na.jpg,cat,10,20,50,60\nTotal,,10,20,50,60\n")
    assert contents(dataset) == CAT
    assert "line 3 names no image" in dataset.warnings[0]


def test_one_of_two_csv_files_does_not_make_the_other_images_background(read, tmp_path):
    write_image(tmp_path / "b.jpg")
    (tmp_path / "train.csv").write_text("b.jpg,1,2,3,4,dog")
    assert read("val.csv", "a.jpg,10,20,50,60,cat").splits == ("train", "val")
    assert contents(frcnn.read_dataset(tmp_path / "val.csv")) == CAT


@pytest.mark.parametrize(
    "shape",
    [
        '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>',
        '<polygon label="cat" points="10,20;50,30;30,60"/>',
        '<mask label="cat" rle="0, 1600" left="10" top="20" width="40" height="40"/>',
        '<ellipse label="cat" cx="30" cy="40" rx="20" ry="20" rotation="33"/><tag label="indoors"/>',
        # A square on its corner is as wide as its diagonal.
        '<box label="cat" xtl="{}" ytl="{}" xbr="{}" ybr="{}" rotation="45"/>'.format(
            *(middle + sign * 10 * math.sqrt(2) for sign in (-1, 1) for middle in (30, 40))
        ),
    ],
)
def test_cvat_shapes(shape, read):
    dataset = read("annotations.xml", f'<annotations><image name="a.jpg">{shape}</image></annotations>')
    assert (contents(dataset), dataset.warnings) == (CAT, ())


def test_cvat_tracks_give_frames(read):
    boxes = "".join(
        f'<box frame="{n}" outside="{n // 8}" xtl="{n}" ytl="2" xbr="30" ybr="40"/>' for n in (7, 8)
    )
    dataset = read("annotations.xml", f'<annotations><track label="car">{boxes}</track></annotations>')
    assert contents(dataset) == {"frame_000007": [("car", 7, 2, 30, 40)]}


def test_labelme_skips_lines_and_takes_a_circle_by_its_rim(read):
    shapes = [
        {"label": "cat", "shape_type": "circle", "points": [[30, 40], [42, 56]]},
        {"label": "tail", "shape_type": "line", "points": [[1, 2], [3, 4]]},
    ]
    dataset = read("a.json", {"shapes": shapes, "imagePath": "..\\old.jpg"})
    assert contents(dataset) == CAT
    assert "a.json, shape 2: a line" in dataset.warnings[0]


BOX = {"x": 10, "y": 25, "width": 40, "height": 50}


def task(*values, image="/data/upload/1/0a1b2c3d-a.jpg"):
    return {
        "data": {"photo": image},
        "annotations": [{"result": [{"id": "r", "value": value} for value in values]}],
    }


@pytest.mark.parametrize(
    "one",
    [
        task(BOX | {"rectanglelabels": ["cat"]}, {"choices": ["indoors"]}),
        task(BOX, BOX | {"labels": ["cat"]}, image="/data/local-files/?d=photos%5Ca.jpg"),
        task(BOX | {"x": 50, "rotation": 90, "rectanglelabels": ["cat"]}),
        task(
            {"points": [[10, 25], [50, 30], [20, 75]], "polygonlabels": ["cat"]}, image="s3://b/a.jpg?sign=1"
        ),
        task({"x": 30, "y": 50, "radiusX": 20, "radiusY": 25, "ellipselabels": ["cat"]}),
        {
            "image": "a.jpg",
            "label": [BOX | {"rectanglelabels": ["cat"], "original_width": 200, "original_height": 160}],
        },
    ],
)
def test_label_studio_tasks(one, read):
    dataset = read("project.json", [one])
    assert (contents(dataset), dataset.warnings) == (CAT, ())


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[10, 20, "40", 40]], "category": ["cat"], "id": [7], "iscrowd": [0]},
        [{"bbox": [10, 20, 40, 40], "label": "cat"}],
    ],
)
def test_imagefolder_objects_by_column_or_by_row(objects, read):
    assert contents(read("metadata.jsonl", {"file_name": "a.jpg", "objects": objects})) == CAT


def test_the_same_boxes_in_another_order_are_the_same_labels(tmp_path):
    header, rows = "image,class,x1,y1,x2,y2", ["a.jpg,cat,1,2,30,40", "a.jpg,dog,5,6,70,60"]
    write_image(tmp_path / "a.jpg")
    tables = {"one.csv": rows, "two.csv": rows[::-1]}
    write_files(tmp_path, {name: "\n".join([header, *lines]) for name, lines in tables.items()})
    assert not frcnn.read_dataset(tmp_path).warnings
    assert not frcnn.read_dataset(tmp_path / "one.csv", tmp_path / "two.csv").warnings
    write_files(tmp_path, {"two.csv": "\n".join([header, rows[0], rows[0]])})
    assert "differently" in frcnn.read_dataset(tmp_path).warnings[0]


def test_xml_in_an_encoding_that_it_does_not_declare_is_told_what_to_do(tmp_path):
    write_voc(tmp_path, {name: [("cat", 1, 2, 30, 40)] for name in "ab"})
    (tmp_path / "a.xml").write_bytes((tmp_path / "a.xml").read_text().replace("cat", "桌面").encode("gbk"))
    (warning,) = frcnn.read_dataset(tmp_path).warnings
    assert "a.xml cannot be read as XML" in warning
    assert "if it is not UTF-8" in warning


@pytest.mark.parametrize("part", ["images", "labels"])
def test_half_of_a_dataset_is_told_to_name_the_whole(part, tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_files(tmp_path, {"labels/a.txt": "0 0.3 0.5 0.4 0.5"})
    with pytest.raises(frcnn.FrcnnError, match="holds both the images and the labels"):
        frcnn.read_dataset(tmp_path / part)


@pytest.mark.parametrize(("area", "share"), [(80, "5%"), (6400, "400%"), (800, None)])
def test_areas_that_do_not_fit_their_boxes_are_doubted(area, share, read):
    annotations = [
        {"image_id": 1, "category_id": 1, "bbox": [n, 20, 40, 40], "area": area} for n in range(20)
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": annotations,
    }
    warnings = read("labels.json", json.dumps(content)).warnings
    assert [f"typically {share} of its box" in warning for warning in warnings] == [True] * bool(share)


@pytest.mark.parametrize("rows", ["40 20 50 30 3\n30 25 60 45 2", "3 40 20 50 30\n2 30 25 60 45"])
def test_a_numbered_class_is_found_at_either_end_although_none_repeats(rows, tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": rows})
    dataset = frcnn.read_dataset(tmp_path, format="text")
    assert (sorted(dataset.classes), dataset.warnings) == (["2", "3"], ())
    assert dataset.samples[0].objects["box"].tolist() == [[40, 20, 50, 30], [30, 25, 60, 45]]
