"""Seeded truth and detections in each benchmark's own files, crowded with the cases where its rules differ.

Coordinates are whole and scores are short, so that overlaps and scores tie, and overlaps meet thresholds
exactly. `evaluation/official_figures.json` holds what the official tools made of these very files: after any
change here, they must score them again.
"""

import json
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.io import savemat

SIZE = (640, 480)
NAMES = ("bird", "cat", "dog")
_SIDES = [(width, height) for width in (8, 32, 48, 96, 128) for height in (8, 32, 64, 96)]
_PEOPLE = [
    (round(height * aspect), height)
    for height in (20, 26, 30, 40, 50, 60, 75, 80, 100, 130)
    for aspect in (0.3, 0.41, 0.45, 0.6)
]


class Object(NamedTuple):
    image: int
    label: int
    box: tuple  # x, y, width, height
    is_marked: bool  # as a crowd, as difficult, or to be ignored
    visible: float


class Detection(NamedTuple):
    image: int
    label: int
    box: tuple
    score: float


def scene(seed, images=24, classes=3, sizes=_SIDES):
    """Images count from 1, and labels from 0."""
    rng = random.Random(seed)

    def pick(options):  # only `random()` is promised to stay the same in every Python
        return options[int(rng.random() * len(options))]

    def any_box():
        width, height = pick(sizes)
        return pick(range(0, 560, 4)), pick(range(0, 360, 4)), width, height

    objects = []
    detections = []
    for image in range(1, images + 1):
        for _ in range(pick((1, 2, 4))):
            label = pick(range(classes))
            box = x, y, w, h = any_box()
            step = max(w // 8, 1)
            for place in pick([[box], [box], [box, (x + 2 * step, y, w, h)]]):
                objects.append(
                    Object(image, label, place, rng.random() < 0.2, pick((0, 0, 1, 0.65, 0.5, 0.1)))
                )
            tries = [
                box,
                (x + step, y, w, h),  # as near to the object as to its neighbour
                (x - 2 * step, y, w, h),
                (x, y, w, h // 2),
                (x + 1, y + 1, w // 2, h // 2),
                (x + pick(range(4)), y - pick(range(4)), w + pick(range(6)), h + pick(range(6))),
            ]
            for _ in range(pick((0, 1, 2, 3))):
                guess = label if rng.random() < 0.85 else pick(range(classes))
                detections.append(Detection(image, guess, pick(tries), pick(range(4, 20)) / 20))
        for _ in range(pick((1, 1, 12)) if classes > 1 else 1):
            detections.append(Detection(image, pick(range(classes)), any_box(), pick(range(1, 14)) / 20))
    return objects, sorted(detections, key=lambda _: rng.random())


def _write(folder, lines_by_name):
    for name, lines in lines_by_name.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


def _row(*values, separator=" "):
    return separator.join(map(str, values))


def _inclusive(box):
    x, y, width, height = box
    return x + 1, y + 1, x + width, y + height


def _annotation_files(objects, names):
    elements = defaultdict(str)
    for image, label, box, is_difficult, _ in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), _inclusive(box), strict=True)
        bndbox = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
        difficult = f"<difficult>{is_difficult:d}</difficult>"
        elements[image] += f"<object><name>{names[label]}</name>{difficult}<bndbox>{bndbox}</bndbox></object>"
    header = (
        "<folder>made</folder><source><database>a</database><annotation>b</annotation><image>c</image></source>"
        "<size><width>640</width><height>480</height><depth>3</depth></size><segmented>0</segmented>"
    )
    return {
        f"Annotations/2010_{image:06}.xml": [
            f"<annotation><filename>2010_{image:06}.jpg</filename>{header}{text}</annotation>"
        ]
        for image, text in elements.items()
    }


def write_voc(folder, seed):
    objects, detections = scene(seed)
    files = defaultdict(list, _annotation_files(objects, NAMES))
    files["ImageSets/Main/test.txt"] = [f"2010_{image:06}" for image in range(1, objects[-1].image + 1)]
    for image, label, box, score in detections:
        files[f"results/comp4_det_test_{NAMES[label]}.txt"].append(
            _row(f"2010_{image:06}", score, *_inclusive(box))
        )
    _write(folder, files)


def write_ilsvrc(folder, seed):
    objects, detections = scene(seed)
    codes = ("n00000011", "n00000022", "n00000033")
    files = _annotation_files([o._replace(is_marked=False) for o in objects], codes) | {
        "val.txt": [f"2010_{image:06} {image}" for image in range(1, objects[-1].image + 1)],
        "map_det.txt": [_row(codes[label], label + 1, name) for label, name in enumerate(NAMES)],
        "blacklist.txt": sorted({_row(o.image, codes[o.label]) for o in objects[::9]}),
        "detections.txt": [_row(d.image, d.label + 1, d.score, *_inclusive(d.box)) for d in detections],
    }
    _write(folder, files)


def _write_json(folder, name, images, categories, objects, details, detections):
    annotations = [
        {"id": number, "image_id": o.image, "category_id": o.label + 1, "bbox": o.box, **details(o)}
        for number, o in enumerate(objects, 1)
    ]
    results = [
        {"image_id": d.image, "category_id": d.label + 1, "bbox": d.box, "score": d.score} for d in detections
    ]
    truth = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    _write(folder, {name: [json.dumps(truth)], "detections.json": [json.dumps(results)]})


def write_coco(folder, seed, name="instances.json", has_crowds=True):
    objects, detections = scene(seed)
    images = [{"id": image, "file_name": f"{image}.jpg"} for image in range(objects[-1].image + 1, 0, -1)]
    categories = [
        {"id": label + 1, "name": name, "supercategory": "Aves" if name == "bird" else "Mammalia"}
        for label, name in enumerate(NAMES)
    ]

    def details(o):
        return {"area": o.box[2] * o.box[3] * (o.visible or 1), "iscrowd": int(o.is_marked and has_crowds)}

    _write_json(folder, name, images, categories, objects, details, detections)


def write_inat(folder, seed):
    write_coco(folder, seed, "val_2017_bboxes.json", has_crowds=False)


def write_citypersons(folder, seed):
    # With under 100 images, the official tool slips at the lowest rate of false positives.
    objects, detections = scene(seed, images=100, classes=1, sizes=_PEOPLE)
    images = [{"id": image, "im_name": f"{image}.png"} for image in range(1, objects[-1].image + 1)]

    def details(o):
        return {"height": o.box[3], "vis_ratio": o.visible or 1, "ignore": int(o.is_marked), "iscrowd": 0}

    _write_json(
        folder, "val_gt.json", images, [{"id": 1, "name": "pedestrian"}], objects, details, detections
    )


def write_caltech(folder, seed):
    objects, detections = scene(seed, images=60, classes=1, sizes=_PEOPLE)
    entries = defaultdict(list)
    for o in objects:
        x, y, width, height = o.box
        visible_part = (x, y, width, height * o.visible) if o.visible else (0, 0, 0, 0)
        entries[30 * o.image].append(
            (1.0 + o.is_marked, np.array(o.box, float), np.array(visible_part, float))
        )
    frames = np.empty(max(entries), object)
    for index in range(len(frames)):
        frames[index] = np.array(entries[index + 1], [("id", object), ("pos", object), ("posv", object)])
    labels = np.array(["person", "people"], object)
    unused = dict.fromkeys(
        ["maxObj", "objInit", "objStr", "objEnd", "objHide", "altered", "log", "logLen"], 0
    )
    video = {"nFrame": float(len(frames)), "objLists": frames, "objLbl": labels, **unused}
    (folder / "annotations/set06").mkdir(parents=True)
    savemat(folder / "annotations/set06/V000.vbb", {"A": video, "vers": 1.4}, appendmat=False)
    rows = [_row(30 * d.image, *d.box, d.score, separator=",") for d in detections]
    _write(folder, {"res/set06/V000.txt": [*rows, "31,10,10,40,100,1"]})  # on a frame that is not scored


def write_openimages(folder, seed):
    objects, detections = scene(seed)
    codes = ("/m/bird", "/m/animal", "/m/dog")
    tree = {"LabelName": codes[1], "Subcategory": [{"LabelName": codes[0]}, {"LabelName": codes[2]}]}

    def row(entry, before, after=()):
        x, y, width, height = (value / 1024 for value in entry.box)
        corners = x, x + width, y, y + height
        return _row(f"im{entry.image}", codes[entry.label], before, *corners, *after, separator=",")

    present = {(o.image, o.label) for o in objects}
    absent = {(d.image, d.label) for d in detections[::3] if d.label != 1} - present
    files = {
        "annotations-bbox.csv": [
            "ImageID,LabelName,Source,XMin,XMax,YMin,YMax,IsGroupOf",
            *(row(o, "made", [int(o.is_marked)]) for o in objects),
        ],
        "annotations-imagelabels.csv": [
            "ImageID,LabelName,Confidence",
            *(f"im{i},{codes[label]},{(i, label) in present:d}" for i, label in sorted(present | absent)),
        ],
        "hierarchy.json": [json.dumps({"LabelName": "/m/entity", "Subcategory": [tree]})],
        # The official tool leaves equal scores in no fixed order, so here there are none.
        "detections.csv": [
            "ImageID,LabelName,Score,XMin,XMax,YMin,YMax",
            *(row(d, round(d.score + number / 10**5, 5)) for number, d in enumerate(detections)),
        ],
    }
    _write(folder, files)


def write_visdrone(folder, seed):
    objects, detections = scene(seed)
    files = defaultdict(list)
    for o in objects:
        row = _row(*o.box, int(not o.is_marked), o.label + 1, 0, 0, separator=",")
        files[f"annotations/{o.image:02}.txt"].append(row)
    for name in list(files)[::2]:
        files[name].append("100,100,150,120,0,0,0,0")  # an ignored region
    for d in detections:
        files[f"results/{d.image:02}.txt"].append(_row(*d.box, d.score, d.label + 1, -1, -1, separator=","))
    _write(folder, files)
    (folder / "images").mkdir()
    for image in range(1, objects[-1].image + 1):
        Image.new("L", SIZE).save(folder / f"images/{image:02}.jpg")


WRITERS = {
    "voc2007": write_voc,
    "voc2010": write_voc,
    "coco": write_coco,
    "inat": write_inat,
    "openimages": write_openimages,
    "ilsvrc": write_ilsvrc,
    "caltech": write_caltech,
    "citypersons": write_citypersons,
    "visdrone": write_visdrone,
}
