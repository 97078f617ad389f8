"""Telling which pictures in a folder are masks, and which image each belongs to."""

import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path

from frcnn.data.files import folded
from frcnn.data.folder import Folder, Place
from frcnn.utils.iteration import grouped

_SUFFIXES = (".png", ".tif", ".tiff")
MASK_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)?[_ -]?masks?")
_LABELS_FOLDER = re.compile(r"(?i)labels?")  # beside other labels, its pictures would be previews
OTHER_PICTURES = re.compile(r"(?i)segmentation(class|object)\w*")
_ENDING = re.compile(r"(?i)[_-]masks?$")
_OBJECTS = "SegmentationObject"
_CLASSES = "SegmentationClass"
CLASS_FOLDER = re.compile(f"(?i){_CLASSES}")
INSTANCE_FOLDER = re.compile(r"(?i)segmentationobject|(ped|instance|object)[_ -]?masks?")
_ANY_FOLDER = re.compile(f"{MASK_FOLDER.pattern}|{_CLASSES}")


def masks_by_image(folder: Folder) -> dict[Path, list[Path]]:
    """Each image's mask, or the masks of each of its objects, supposing that there are no other labels."""
    named = named_like_masks(folder, MASK_FOLDER, _LABELS_FOLDER)
    homes = {_home(folder, path) for path in named}
    of_classes = named_like_masks(folder, CLASS_FOLDER)
    named |= {path: name for path, name in of_classes.items() if _home(folder, path) not in homes}
    if not named:
        return {}
    photos = [path for path in folder.images if path not in named and not is_in(folder, path, OTHER_PICTURES)]
    masks = {image: [mask] for image, mask in paired_masks(folder, photos, named).items()}
    # As in the Data Science Bowl: ID/images/ID.png, and a file in ID/masks for each object.
    by_case = grouped((path.parent.parent, path) for path in named)
    cases = {image: case for image in photos for case in image.parents[:2] if case.name == image.stem}
    return {image: by_case[case] for image, case in cases.items() if case in by_case} | masks


def is_in(folder: Folder, path: Path, name: re.Pattern[str]) -> bool:
    return any(map(name.fullmatch, folder.folders_above(path)[-2:]))


def named_like_masks(folder: Folder, *folder_names: re.Pattern[str]) -> dict[Path, Path]:
    """The files in a folder of masks or with a name that ends in `_mask`, each with its image's stem."""
    return {
        path: path.with_name(f"{_ENDING.sub('', path.stem)}.png")
        for suffix in _SUFFIXES
        for path in folder.with_suffix(suffix)
        if _ENDING.search(path.stem) or any(is_in(folder, path, name) for name in folder_names)
    }


def _home(folder: Folder, path: Path) -> Place:
    """The place that the images and the masks of one export share."""
    return tuple(part for part in folder.place(path.parent) if not _ANY_FOLDER.fullmatch(part))


def paired_masks(folder: Folder, images: Iterable[Path], named: Mapping[Path, Path]) -> dict[Path, Path]:
    """Exports number their files alike and previews take their photos' names, so a stem does not suffice."""
    if not named:
        return {}
    home = cache(partial(_home, folder))
    at_home = grouped(((home(path), folded(name.stem)), path) for path, name in named.items())
    by_name = {name: path for path, name in named.items()}
    namesakes = Folder(folder.root, by_name)
    found = {}
    for image in (image for image in images if image not in named):
        if len(own := at_home.get((home(image), folded(image.stem)), [])) == 1:
            found[image] = own[0]
        elif name := namesakes.find_image(f"{image.stem}.png", image.parent, folder.splits_of(image)):
            found[image] = by_name[name]
    exports = {home(mask) for image, mask in found.items() if home(mask) == home(image)}
    found = {
        image: mask
        for image, mask in found.items()
        if home(mask) not in exports or home(image)[: len(home(mask))] == home(mask)
    }
    nearness = {
        image: (home(image) == home(mask), len(set(home(image)) & set(home(mask))))
        for image, mask in found.items()
    }
    rivals = grouped((mask, nearness[image]) for image, mask in found.items())
    return {image: mask for image, mask in found.items() if nearness[image] == max(rivals[mask])}


def warnings_of_shared(pairs: Iterable[tuple[Path, Path]]) -> list[str]:
    """A warning for each mask that is paired with several images."""
    return [
        f"{mask} lies as near to {images[0]} as to {images[1]}, and was taken for the mask of both; "
        "if one is a preview, move it out of the dataset"
        for mask, images in grouped((mask, image) for image, mask in pairs).items()
        if len(images) > 1
    ]


def class_mask_of(mask: Path, legend: Path | None) -> Path | None:
    """The mask of classes that belongs to a mask of objects, if a list names them."""
    for folder in mask.parents if legend else ():
        if folder.name == _OBJECTS and (folder.parent / _CLASSES).is_dir():
            return folder.parent / _CLASSES / mask.relative_to(folder)
    return None
