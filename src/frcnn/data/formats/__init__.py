"""One module a format. Each has `find`, which lists the files that mark the format, and `read`."""

import os
from pathlib import Path

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import Folder
from frcnn.data.formats import coco, voc, yolo

_FORMATS = {"VOC": voc, "COCO": coco, "YOLO": yolo}


def read_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Read a folder in any known layout, a COCO file or a YOLO `data.yaml`, as it is written."""
    path = Path(source)
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    if path.is_file():
        return _read_file(path)
    folder = Folder(path)
    found = {name: files for name, module in _FORMATS.items() if (files := module.find(folder))}
    if not found:
        raise DatasetError(
            f"{path} holds no labels in a known layout: VOC (an XML file for each image), COCO (JSON files) "
            "or YOLO (a text file for each image)"
        )
    if len(found) > 1:
        kinds = " and ".join(f"{name} ({files[0]})" for name, files in found.items())
        raise DatasetError(
            f"{path} holds labels in more than one format: {kinds}; "
            "name the COCO file or the data.yaml itself, or move one kind away"
        )
    ((name, files),) = found.items()
    return _FORMATS[name].read(folder, files)


def _read_file(path: Path) -> Dataset:
    if path.suffix.lower() == ".json":
        return coco.read_alone(path)
    if path.suffix.lower() in yolo.CONFIG_SUFFIXES:
        folder = Folder(path.parent)
        return yolo.read(folder, yolo.find(folder), path)
    raise DatasetError(f"{path} is neither a COCO file nor a data.yaml; give the dataset's folder")
