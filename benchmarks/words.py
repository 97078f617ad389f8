"""Train on a dataset's training photos without their labels, and compare the model with its teacher.

python benchmarks/words.py DATA OUT [--words RBC="red blood cell" ...] [--minutes 10]

The words are the classes' names, unless --words gives others. Both are scored and timed on the test split.
"""

import argparse
import shutil
import time
from pathlib import Path

import frcnn

TIMED_PHOTOS = 8


def report(name: str, detector: frcnn.Detector, test: frcnn.Dataset) -> None:
    paths = [image.path for image in test]
    found = list(detector.detect_many(paths, threshold=0.001))
    summary = frcnn.evaluate(test, found).summary
    counted = sum((image.scores >= detector.threshold).sum() for image in found)
    started, used = time.perf_counter(), time.process_time()
    count = len(list(detector.detect_many(paths[:TIMED_PHOTOS])))
    seconds, processor = time.perf_counter() - started, time.process_time() - used
    print(
        f"{name}: AP {summary['AP']:.3f}, AP50 {summary['AP50']:.3f} on {len(test)} photos; "
        f"counts {counted} of {sum(map(len, test))} objects; "
        f"{seconds / count:.2f} s a photo, or {processor / count:.2f} s of the processor's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--words", nargs="*", default=[], metavar="CLASS=WORDS")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--photos", type=int, help="train on only so many")
    parser.add_argument("--scored", type=int, help="score only so many")
    options = parser.parse_args()

    data = frcnn.edit_dataset(options.data, class_map=dict(pair.split("=") for pair in options.words))
    photos = options.out / "photos"
    photos.mkdir(parents=True)
    for image in frcnn.edit_dataset(data.split("train"), sample=options.photos):
        shutil.copy(image.path, photos)
    length = {"minutes": options.minutes, "epochs": options.epochs}
    student = frcnn.train(photos, options.out / "run", words=data.classes, **length)

    test = frcnn.edit_dataset(data.split("test"), sample=options.scored)
    for name, detector in (("teacher", frcnn.load(words=data.classes)), ("student", student)):
        report(name, detector, test)


if __name__ == "__main__":
    main()
