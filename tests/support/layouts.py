"""Writers of small datasets. Each takes the objects of 100x80 images by stem: (name, x1, y1, x2, y2)."""

import json

from PIL import Image

WIDTH, HEIGHT = 100, 80


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (WIDTH, HEIGHT), "grey").save(path)


def class_names(images):
    return sorted({name for objects in images.values() for name, *_ in objects})


def write_voc(root, images):
    for stem, objects in images.items():
        write_image(root / f"{stem}.jpg")
        elements = "".join(
            f"<object><name>{name}</name><difficult>{len(flags)}</difficult><bndbox><xmin>{x1 + 1}</xmin>"
            f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for name, x1, y1, x2, y2, *flags in objects
        )
        (root / f"{stem}.xml").write_text(f"<annotation>{elements}</annotation>", "utf-8")


def write_coco(root, images):
    names = class_names(images)
    for stem in images:
        write_image(root / f"{stem}.jpg")
    content = {
        "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in images],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": stem, "category_id": names.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for stem, objects in images.items()
            for name, x1, y1, x2, y2 in objects
        ],
    }
    (root / "labels.json").write_text(json.dumps(content))


def write_yolo(root, images):
    names = class_names(images)
    for stem, objects in images.items():
        write_image(root / f"{stem}.jpg")
        rows = (
            f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, x1, y1, x2, y2 in objects
        )
        (root / f"{stem}.txt").write_text("".join(rows))
    (root / "classes.txt").write_text("\n".join(names), "utf-8")


def objects_in(dataset, sample, digits=6):
    rows = zip(sample.objects["label"], sample.objects["box"].round(digits).tolist(), strict=True)
    return [(dataset.classes[label], *box) for label, box in rows]


def contents(dataset, digits=6):
    """A dataset as the writers above take it."""
    return {sample.path.stem: objects_in(dataset, sample, digits) for sample in dataset.samples}


def write_files(root, files):
    """Write texts, bytes and JSON by name. A file whose content is None is an image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(root / name)
        elif isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            (root / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root
