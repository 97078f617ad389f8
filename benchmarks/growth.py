"""Time reading each format at one and ten times the size, where every folder repeats the same file names.

python benchmarks/growth.py
"""

import json
import tempfile
import time
from io import BytesIO
from pathlib import Path

from PIL import Image

import frcnn

FOLDERS, FRAMES = 100, 4
SIZE = {"width": 100, "height": 80}
XML_BOX = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
VOC = f"<annotation><object><name>cat</name>{XML_BOX}</object></annotation>"
PERCENT = {"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}
SIDES = {"width": 40, "height": 40}


def per_image(suffix, content, beside=None):
    """A label file for each image, in a tree of its own, and other files `beside` those of each folder."""

    def files(names):
        labels = {Path("truth", name).with_suffix(suffix): content for name in names}
        others = {path.with_name(name): text for path in labels for name, text in (beside or {}).items()}
        return labels | others

    return files


def one_file(name, content):
    """One file that calls each image by its path on another machine."""
    return lambda names: {name: content([f"/home/someone/frames/{name}" for name in names])}


def coco(paths, **extra):
    return {
        "images": [{"id": path, "file_name": path} for path in paths],
        "annotations": [
            {"image_id": path, "category_id": 1, "bbox": [10, 20, 40, 40], **extra} for path in paths
        ],
        "categories": [{"id": 1, "name": "cat"}],
    }


def cvat(paths):
    box = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    return (
        "<annotations>" + "".join(f'<image name="{path}">{box}</image>' for path in paths) + "</annotations>"
    )


def lines(line, header=""):
    return lambda paths: header + "".join(f"{line(path)}\n" for path in paths)


def entries(entry):
    return lambda paths: list(map(entry, paths))


def mot(names):
    rows = "".join(f"{frame},1,11,21,40,40,1,1,1\n" for frame in range(1, FRAMES + 1))
    return {Path("frames", name).with_name("gt.txt"): rows for name in names}


def devkits(names):
    ids = "".join(f"{frame}\n" for frame in range(1, FRAMES + 1))
    return per_image(".xml", VOC)(names) | {
        Path("truth", name).parent / "ImageSets/Main/val.txt": ids for name in names
    }


def yolo_with_configs(names):
    rows = {Path("frames", name).with_suffix(".txt"): "0 0.3 0.5 0.4 0.5" for name in names}
    return rows | {path.with_name("data.yaml"): "train: .\nnames: [cat]" for path in rows}


def manifest_line(path):
    job = {"annotations": [{"class_id": 0, "left": 10, "top": 20, **SIDES}]}
    return json.dumps({"source-ref": f"s3://bucket{path}", "job": job})


def via_entry(path):
    return {"filename": path, "regions": [{"shape_attributes": {"name": "rect", "x": 10, "y": 20, **SIDES}}]}


def createml_entry(path):
    return {"image": path, "annotations": [{"label": "cat", "coordinates": {"x": 30, "y": 40, **SIDES}}]}


def imagefolder_line(path):
    return json.dumps({"file_name": path, "objects": {"bbox": [[10, 20, 40, 40]], "category": [0]}})


def ilsvrc(names):
    stems = [name.replace("/", "_").removesuffix(".jpg") for name in names]
    listing = "".join(f"{stem} {number}\n" for number, stem in enumerate(stems, 1))
    return {f"{stem}.xml": VOC for stem in stems} | {"map_det.txt": "cat 1 cat", "val.txt": listing}


def caltech(names):
    text = "% bbGt version=3\nperson 10 20 40 40 0 0 0 0 0 0 0"
    return {f"set06_V{number:05}_I00029.txt": text for number in range(len(names))}


def visdrone(names):
    return {
        Path("truth", n).parent / "annotations" / f"{Path(n).stem}.txt": "10,20,40,40,1,1,0,0" for n in names
    }


PASCAL = '# PASCAL Annotation Version 1.00\nBounding box for object 1 "cat" : (11, 21) - (50, 60)'
OPEN_IMAGES = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
LAYOUTS = {
    "voc": devkits,
    "coco": one_file("labels.json", coco),
    "yolo": per_image(".txt", "0 0.3 0.5 0.4 0.5", {"classes.txt": "cat"}),
    "yolo, with a data.yaml in each folder": yolo_with_configs,
    "cvat": one_file("labels.xml", cvat),
    "labelme": per_image(".json", {"shapes": [{"label": "cat", "points": [[10, 20], [50, 60]]}]}),
    "labelstudio": one_file(
        "tasks.json", entries(lambda path: {"image": path, "annotation_id": 1, "label": [PERCENT]})
    ),
    "csv": one_file("labels.csv", lines("{},cat,10,20,50,60".format, "image,class,x1,y1,x2,y2\n")),
    "imagefolder": one_file("metadata.jsonl", lines(imagefolder_line)),
    "createml": one_file("labels.json", entries(createml_entry)),
    "via": one_file("labels.json", entries(via_entry)),
    "keras": one_file("_annotations.txt", lines("{} 10,20,50,60,0".format)),
    "supervisely": per_image(
        ".json", {"objects": [{"classTitle": "cat", "points": {"exterior": [[1, 2], [3, 4]]}}]}
    ),
    "sagemaker": one_file("output.manifest", lines(manifest_line)),
    "dota": per_image(".txt", "10 20 50 20 50 60 10 60 cat 0"),
    "kitti": per_image(".txt", "cat 0 0 0 10 20 50 60 0 0 0 0 0 0 0"),
    "pascal-text": per_image(".txt", PASCAL),
    "mot": mot,
    "text": per_image(".txt", "cat 10 20 50 60"),
    "caltech": caltech,
    "citypersons": one_file("labels.json", lambda paths: {"im_name": ""} | coco(paths, vis_ratio=1)),
    "ilsvrc": ilsvrc,
    "openimages": one_file("boxes.csv", lines("{},cat,0.1,0.5,0.25,0.75,0".format, OPEN_IMAGES)),
    "visdrone": visdrone,
}


def write(root, layout, folders):
    photo = BytesIO()
    Image.new("RGB", tuple(SIZE.values())).save(photo, "JPEG")
    names = [f"video{folder}/{frame}.jpg" for folder in range(folders) for frame in range(1, FRAMES + 1)]
    for name, content in (
        {f"frames/{name}": photo.getvalue() for name in names} | LAYOUTS[layout](names)
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def seconds_to_read(root, layout, folders):
    started = time.process_time()
    dataset = frcnn.read_dataset(root)
    seconds = time.process_time() - started
    assert dataset.format == layout.partition(",")[0]
    assert len({sample.path for sample in dataset.samples if len(sample.objects)}) == folders * FRAMES
    return seconds


def best_times(layout):
    """The processor's time for the quickest of a few readings of each size, taken in turns."""
    with tempfile.TemporaryDirectory() as root:
        sizes = {Path(root, str(folders)): folders for folders in (FOLDERS, 10 * FOLDERS)}
        for path, folders in sizes.items():
            write(path, layout, folders)
        turns = [
            [seconds_to_read(path, layout, folders) for path, folders in sizes.items()] for _ in range(4)
        ]
    return [min(times) for times in zip(*turns, strict=True)]


def main():
    images = FOLDERS * FRAMES
    print(f"| Format | {images:,} images | {10 * images:,} images | Ratio |\n| --- | --- | --- | --- |")
    for layout in LAYOUTS:
        small, large = best_times(layout)
        print(f"| {layout} | {small:.3f} s | {large:.2f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
