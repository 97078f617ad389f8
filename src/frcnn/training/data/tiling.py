"""Training on tiles: they are cut into files once, and from then on are images like any others."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.image_files import save_image
from frcnn.data.images import read_image, resampled
from frcnn.data.objects import Objects, is_ordinary, make_objects
from frcnn.data.outlines import with_shapes
from frcnn.structures.boxes import Size, area, clip, ratio, sides
from frcnn.structures.tiles import Tile, tiles_of
from frcnn.structures.transform import Transform
from frcnn.training.budget import MIN_IMAGES, Budget
from frcnn.training.data.views import MIN_VISIBLE
from frcnn.training.run_folder import image_name, root_of
from frcnn.utils.console import log, track
from frcnn.utils.errors import ImageError

_OVERLAP = 0.25  # less than detection's, since pixels that come again teach little
_EMPTY_PER_FULL = 0.25  # most of a large image is background, and a little of that teaches enough
_SPARE_DETAIL = 1.35  # for the views that are zoomed in


class Tiler:
    def __init__(self, spec: InputSpec, folder: Path) -> None:
        self._spec = spec
        self._folder = folder
        self._origins: dict[Sample, tuple[Path, Transform, Tile]] = {}

    @property
    def all_tiles(self) -> list[Sample]:
        """Every tile of the datasets so far, also those that were not chosen."""
        return list(self._origins)

    def source_of(self, tile: Sample) -> Path:
        return self._origins[tile][0]

    def place_of(self, tile: Sample) -> Tile:
        return self._origins[tile][2]

    def tiled(self, dataset: Dataset) -> Dataset:
        """The tiles that hold objects, and some of the others. Their files are not written yet."""
        full: list[Sample] = []
        empty: list[Sample] = []
        root = root_of(dataset)
        for sample in dataset.samples:
            assert sample.size is not None
            for tile in tiles_of(sample.size, self._spec.tile, _OVERLAP):
                part = self._part(sample, tile, image_name(sample, root))
                (full if is_ordinary(part.objects).any() else empty).append(part)
        background = dataset.with_samples(empty).shuffled(0).samples[: round(_EMPTY_PER_FULL * len(full))]
        return dataset.with_samples([*full, *background]).shuffled(0)

    def cut(self, tiles: Sequence[Sample], budget: Budget) -> set[Sample]:
        """Write the tiles' files, and return those for which there was time."""
        by_image = defaultdict(list)
        for tile in tiles:
            by_image[self.source_of(tile)].append(tile)
        done: set[Sample] = set()
        for path, parts in track(by_image.items(), "Cutting tiles"):
            if budget.is_spent and len(done) >= MIN_IMAGES:
                break
            try:
                self._write(path, [part for part in parts if not part.path.exists()])
                done.update(parts)
            except ImageError as error:
                log.warning("%s; it is skipped", error)
        return done

    def _write(self, path: Path, parts: list[Sample]) -> None:
        if not parts:
            return
        image = read_image(path, pixel_range=self._spec.pixel_range)
        for part in parts:
            tile = Image.fromarray(resampled(image, self._origins[part][1]))
            save_image(tile, part.path, quality=95, subsampling=0)

    def _part(self, sample: Sample, tile: Tile, source_name: str) -> Sample:
        """A tile as an image with ground truth of its own."""
        scale = min(_SPARE_DETAIL * self._spec.long_side / max(tile.size), 1)
        transform = Transform(tile.window, Size(*(max(round(side * scale), 1) for side in tile.size)))
        digest = hashlib.sha256(ascii((source_name, tile.window)).encode()).hexdigest()[:12]
        name = f"{sample.path.stem[:40]}-at-{tile.window[0]}-{tile.window[1]}-{digest}"
        part = replace(
            sample,
            id=name,
            path=self._folder / f"{name}.jpg",
            size=transform.size,
            objects=_in_tile(sample.objects, tile, transform),
            regions=_in_tile(sample.regions, tile, transform),
        )
        part = part.moved_keypoints(transform)
        if shapes := part.instances().shapes:
            part = with_shapes(part, [shape and shape.transformed(transform) for shape in shapes])
        self._origins[part] = sample.path, transform, tile
        return part


def _in_tile(objects: Objects, tile: Tile, transform: Transform) -> Objects:
    """Slivers, and objects that are too small for the tile's level, are marked as crowds and so ignored."""
    whole = transform.boxes(objects["box"])
    inside = clip(whole, transform.size)
    visible = ratio(area(inside), area(whole))
    ignored = (
        ~is_ordinary(objects) | (visible < MIN_VISIBLE) | (sides(objects["box"]).max(axis=1) < tile.min_side)
    )
    corners = transform.points(objects["corners"])
    return make_objects(
        inside,
        objects["label"],
        crowd=ignored,
        shape=objects["shape"],
        corners=corners,
        keypoints=objects["keypoints"],
    )[visible > 0]
