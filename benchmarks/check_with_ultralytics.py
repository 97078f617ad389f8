"""Have Ultralytics' own checker and loader read the YOLO folder that frcnn writes, with and without splits.

python benchmarks/check_with_ultralytics.py DATA

Ultralytics is under the AGPL and is no dependency of frcnn; install it yourself for this check.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset

import frcnn


def check(dataset, folder):
    frcnn.write_dataset(dataset, folder, "yolo")
    with patch("ultralytics.data.utils.check_font"):  # which would download a font
        config = check_det_dataset(str(folder / "data.yaml"), autodownload=False)
    assert tuple(config["names"].values()) == dataset.classes
    boxes = {}
    for split in ("train", "val", "test"):
        if config.get(split):
            loaded = YOLODataset(img_path=config[split], data=config, augment=False)
            boxes |= {labels["im_file"]: len(labels["cls"]) for labels in loaded.labels}
    written = frcnn.read_dataset(folder)
    assert boxes == {str(sample.path.resolve()): len(sample.objects) for sample in written.samples}
    print(f"Ultralytics read {len(boxes)} images and {sum(boxes.values())} boxes; splits: {written.splits}")


def main():
    dataset = frcnn.read_dataset(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        check(dataset, Path(folder, "with splits"))
        unsplit = dataset.with_samples(replace(sample, splits=frozenset()) for sample in dataset.samples)
        check(unsplit, Path(folder, "without"))


if __name__ == "__main__":
    main()
