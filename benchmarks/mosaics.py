"""Score tiled detection on a mosaic of a dataset's test photos, beside the photos one by one.

python benchmarks/mosaics.py DATA MODEL
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import frcnn
from frcnn.data.images import read_image
from processes import in_own_process, measure

VAST = 10_000  # pixels a side


def mosaic_of(samples):
    """The photos at their own size, packed in rows, and their boxes."""
    photos = [read_image(sample.path) for sample in samples]
    width = max(4000, round(math.sqrt(sum(photo.width * photo.height for photo in photos))))
    places, x, y, row_height = {}, 0, 0, 0
    for index in sorted(range(len(photos)), key=lambda index: photos[index].height):
        if x + photos[index].width > width:
            x, y = 0, y + row_height
        places[index], x, row_height = (x, y), x + photos[index].width, photos[index].height
    mosaic = Image.new("RGB", (width, max(y + row_height, 4000)))
    for index, place in places.items():
        mosaic.paste(photos[index], place)
    return mosaic, np.concatenate([sample.objects["box"] + places[n] * 2 for n, sample in enumerate(samples)])


def write_vast(data, path):
    mosaic_of(frcnn.read_dataset(data).split("test").samples)[0].resize((VAST, VAST)).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(write_vast, options.data, path := Path(folder, "vast.jpg"))
        command = ("-m", "frcnn", "detect", path, "--model", options.model, "--tile", 1400, "--json")
        seconds, megabytes, _ = measure(*command, "--out", Path(folder, "drawn"))
    print(f"100 megapixels, detected and drawn: {seconds:.0f} s, {megabytes:,.0f} MB")

    test = frcnn.read_dataset(options.data).split("test")
    separate = frcnn.evaluate(test, frcnn.load(options.model), protocol="voc2010").summary["mAP"]
    print(f"{len(test)} separate photos: AP50 {separate:.3f}")
    mosaic, boxes = mosaic_of(test.samples)
    truth = {"boxes": boxes, "labels": test.all_objects()["label"]}
    for tile in (max(max(sample.size) for sample in test.samples), 0):
        found = frcnn.load(options.model, tile=tile).detect(mosaic, 0.001)
        detections = {"boxes": found.boxes, "labels": found.names, "scores": found.scores}
        scores = frcnn.evaluate_arrays([truth], [detections], classes=test.classes, protocol="voc2010")
        print(f"{mosaic.width}x{mosaic.height} mosaic, --tile {tile}: AP50 {scores.summary['mAP']:.3f}")


if __name__ == "__main__":
    main()
