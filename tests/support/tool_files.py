"""One cat at 10, 20 to 50, 60 of the 100x80 image `a.jpg`, as each tool writes it."""

import base64
import math
import zlib
from io import BytesIO

from PIL import Image

# A box of 20 by 40 sqrt(2) - 20 that is turned by 45 degrees has an envelope of 40 by 40.
LONG = 40 * math.sqrt(2) - 20
VIA_HEADER = (
    "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes\n"
)


def packed_mask():
    mask, data = Image.new("P", (45, 42)), BytesIO()
    mask.putpalette([0, 0, 0, 255, 255, 255])
    mask.paste(1, (5, 2, 45, 42))
    mask.save(data, "PNG", transparency=0)
    return base64.b64encode(zlib.compress(data.getvalue())).decode()


def voc(shape, name="cat"):
    return f"<annotation><object><name>{name}</name>{shape}</object></annotation>"


def bndbox(*corners):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)


def coco(*annotations):
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, **entry} for entry in annotations],
    }


def createml(image):
    box = {"x": 30, "y": 40, "width": 40, "height": 40}
    return [{"image": image, "annotations": [{"label": "cat", "coordinates": box}]}]


def via(shape, **attributes):
    return {
        "a.jpg1": {
            "filename": "a.jpg",
            "regions": [{"shape_attributes": shape, "region_attributes": attributes}],
        }
    }


def via3(xy, z=()):
    return {
        "attribute": {"1": {"aname": "kind", "type": 3, "options": {"0": "dog", "1": "cat"}}},
        "file": {"1": {"fid": "1", "fname": "a.jpg", "type": 2, "loc": 1, "src": ""}},
        "metadata": {"1_x": {"vid": "1", "flg": 0, "z": z, "xy": xy, "av": {"1": "1"}}},
        "view": {"1": {"fid_list": ["1"]}},
    }


def vott(name, tags=("cat",), state=2):
    box = {"left": 10, "top": 20, "width": 40, "height": 40}
    return {
        "asset": {"name": name, "path": f"file:C:/photos/{name}", "state": state, "type": 1},
        "regions": [{"type": "RECTANGLE", "tags": tags, "boundingBox": box}] if tags else [],
    }


def supervisely(**shape):
    return {"size": {"width": 100, "height": 80}, "objects": [{"classTitle": "cat", **shape}]}


def job(name, left, date, label="cat"):
    box = {"class_id": 3, "left": left, "top": 20, "width": 40, "height": 40}
    return {
        name: {"annotations": [box]},
        f"{name}-metadata": {"class-map": {"3": label}, "creation-date": date},
    }


RECT = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}
TRIANGLE = [10, 20, 50, 30, 30, 60]
PERCENT = {"x": 10, "y": 25, "width": 40, "height": 50, "original_width": 100, "original_height": 80}
ROTATION = "<attributes><attribute><name>rotation</name><value>45.0</value></attribute></attributes>"

ONE_CAT = {
    "createml": ("createml", {"_annotations.createml.json": createml("a.jpg")}),
    "createml from labelImg": ("createml", {"a.json": createml("a.jpg")}),
    "via rectangle": ("via", {"via.json": via(RECT, animal="cat")}),
    "via ellipse": (
        "via",
        {"via.json": via({"name": "ellipse", "cx": 30, "cy": 40, "rx": 20, "ry": 20}, k="cat")},
    ),
    "via project": ("via", {"p.json": {"_via_img_metadata": via(RECT, Label={"cat": True}, colour="red")}}),
    "via table": (
        "via",
        {
            "via.csv": VIA_HEADER + 'a.jpg,1,"{}",1,0,"{""name"":""polygon"",""all_points_x"":[10,50,30],'
            '""all_points_y"":[20,30,60]}","{""kind"":""cat"",""note"":undefined}"\n'
        },
    ),
    "via 3 rectangle": ("via", {"p.json": via3([2, 10, 20, 40, 40])}),
    "via 3 ellipse": ("via", {"p.json": via3([4, 30, 40, 20, 20])}),
    "via 3 polygon": ("via", {"p.json": via3([7, 10, 20, 50, 30, 30, 60])}),
    "via 3 extreme points": ("via", {"p.json": via3([8, 10, 30, 20, 20, 50, 40, 30, 60])}),
    "via 3 circle through points": ("via", {"p.json": via3([9, 10, 40, 30, 20, 42, 56])}),
    "via 3 table": (
        "via",
        {
            "p.csv": '# ATTRIBUTE = {"1":{"aname":"kind","type":2,"options":{"0":"dog","1":"cat"}}}\n'
            "# CSV_HEADER = metadata_id,file_list,flags,temporal_coordinates,spatial_coordinates,metadata\n"
            '"1_x","[""a.jpg""]",0,"[]","[2,10,20,40,40]","{""1"":""1""}"\n'
        },
    ),
    "via 3 table from a spreadsheet": (
        "via",
        {
            "p.csv": '"# ATTRIBUTE = {""1"":{""aname"":""kind""";"options:{""0"":""dog""";"1:""cat""}}}";;;\n'
            "# CSV_HEADER = metadata_id;file_list;flags;temporal_coordinates;spatial_coordinates;metadata\n"
            '1_x;"[""a.jpg""]";0;[];[2,10,20,40,40];"{""1"":""1""}"\n'
        },
    ),
    "vott export": ("vott", {"p-export.json": {"tags": [{"name": "cat"}], "assets": {"f0": vott("a.jpg")}}}),
    "vott working file": ("vott", {"target/f0-asset.json": vott("a.jpg")}),
    "keras": ("keras", {"_annotations.txt": "a.jpg 10,20,50,60,0\n", "_classes.txt": "cat"}),
    "coco polygon without a box": ("coco", {"x.json": coco({"segmentation": [TRIANGLE]})}),
    "coco polygon with an empty box": ("coco", {"x.json": coco({"segmentation": [TRIANGLE], "bbox": []})}),
    "coco polygon with a box of zeros": (
        "coco",
        {"x.json": coco({"segmentation": [TRIANGLE], "bbox": [0, 0, 0, 0], "area": 0})},
    ),
    "coco mask without a box": (
        "coco",
        {"x.json": coco({"segmentation": {"size": [80, 100], "counts": [820, *[40] * 79, 4020]}})},
    ),
    "supervisely rectangle": (
        "supervisely",
        {"ann/a.jpg.json": supervisely(points={"exterior": [[10, 20], [49, 59]]})},
    ),
    "supervisely bitmap": (
        "supervisely",
        {"ann/a.jpg.json": supervisely(bitmap={"data": packed_mask(), "origin": [5, 18]})},
    ),
    "sagemaker": (
        "sagemaker",
        {"output.manifest": {"source-ref": "s3://b/in/a.jpg", **job("pets", 10, "2020")}},
    ),
    "dota": ("dota", {"labelTxt/a.txt": "imagesource:x\ngsd:null\n30 20 50 40 30 60 10 40 cat 0\n"}),
    "kitti": ("kitti", {"label_2/a.txt": "cat 0.00 0 -1.5 10 20 50 60 1 1 1 2 2 2 0.1\n"}),
    "pascal-text": (
        "pascal-text",
        {
            "a.txt": b'# PASCAL Annotation Version 1.00\nDatabase : "Rh\xf4ne"\n'
            b'Bounding box for object 1 "cat" (Xmin, Ymin) - (Xmax, Ymax) : (11, 21) - (50, 60)\n'
        },
    ),
    "text": ("text", {"ground-truth/a.txt": "cat 10 20 50 60\n"}),
    "text with the name last": ("text", {"a.txt": "10,20,50,60,cat"}),
    "cvat's coco": (
        "coco",
        {"x.json": coco({"bbox": [20, 40 - LONG / 2, 20, LONG], "attributes": {"rotation": 45}})},
    ),
    "cvat's voc": ("voc", {"a.xml": voc(bndbox(21, 41 - LONG / 2, 40, 40 + LONG / 2) + ROTATION)}),
    "roLabelImg": (
        "voc",
        {
            "a.xml": voc(
                f"<robndbox><cx>30</cx><cy>40</cy><w>20</w><h>{LONG}</h>"
                f"<angle>{math.pi / 4}</angle></robndbox>"
            )
        },
    ),
    "labelme xml": (
        "voc",
        {"a.xml": voc("<polygon><pt><x>10</x><y>20</y></pt><pt><x>50</x><y>60</y></pt></polygon>")},
    ),
    "labelme group": (
        "labelme",
        {
            "a.json": {
                "imageData": "A" * 70_000,
                "shapes": [
                    {"label": "cat", "group_id": 0, "points": [[10, 20], [20, 30], [15, 60]]},
                    {"label": "cat", "group_id": 0, "points": [[40, 30], [50, 30], [45, 40]]},
                    {"label": "__ignore__", "points": [[0, 0], [5, 5]]},
                ],
            }
        },
    ),
    "label studio's two tags": (
        "labelstudio",
        {"x.json": [{"image": "a.jpg", "box": [PERCENT], "kind": [PERCENT | {"labels": ["cat"]}]}]},
    ),
    "label studio's choices": (
        "labelstudio",
        {
            "x.json": [
                {
                    "data": {"image": "a.jpg"},
                    "annotations": [
                        {
                            "result": [
                                {"id": "q", "value": PERCENT},
                                {"id": "q", "value": PERCENT | {"choices": ["cat"]}},
                            ]
                        }
                    ],
                }
            ]
        },
    ),
    "makesense": ("csv", {"labels_pets.csv": "cat,10,20,40,40,a.jpg,100,80"}),
    "a table with the class first": ("csv", {"x.csv": "a.jpg,cat,10,20,50,60"}),
    "a column known by its values": ("csv", {"x.csv": "id,scan,class,x1,y1,x2,y2\n7,a,cat,10,20,50,60"}),
    "yolo pose": (
        "yolo",
        {"data.yaml": "names: [cat]\nkpt_shape: [2, 2]\n", "a.txt": "0 0.3 0.5 0.4 0.5 0.2 0.3 0.4 0.6"},
    ),
    "darknet": (
        "yolo",
        {
            "cfg/obj.data": "classes = 1\nnames = data/obj.names\n",
            "cfg/obj.names": "cat",
            "coco.names": "person\nbicycle",
            "a.txt": "0 0.3 0.5 0.4 0.5",
        },
    ),
}
"""By case, the format and the files. The one that is most particular to the case comes first."""
