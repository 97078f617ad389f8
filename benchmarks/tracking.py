"""Score the tracker on MOT15's training sequences beside its peers, and measure its time and memory.

pip install --no-deps motmetrics 'supervision<0.31' trackers    # and what they import, but no second OpenCV
python benchmarks/tracking.py accuracy TRUTH DETECTIONS [--every 3]
python benchmarks/tracking.py footage SEQUENCES [--model builtin-fast] [--max-rate 30]
python benchmarks/tracking.py cost

TRUTH holds SEQUENCE/gt/gt.txt and SEQUENCE/seqinfo.ini. DETECTIONS holds SEQUENCE/det/det.txt, as the folder
data/train of SORT's repository does. supervision dropped its ByteTrack in 0.31, for that of `trackers`.
SEQUENCES is like TRUTH, and also holds each sequence's frames in SEQUENCE/img1.
"""

import argparse
import configparser
import math
import resource
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

import frcnn
from frcnn.structures.boxes import iou

TUNED_ON = ("ADL-Rundle-6", "ETH-Sunnyday", "KITTI-17", "TUD-Campus")
"""The tracker's defaults were chosen on these sequences alone."""
COLOURS_TUNED_ON = ("KITTI-17", "MOT16-09", "TUD-Campus")
"""The use of colours was chosen on these alone."""
DISTRACTORS = (2, 7, 8, 12)
"""MOT16's classes, such as reflections, whose detections count neither way."""
BOXES, PEOPLE = 39_905, 500
"""What MOTChallenge's development kit counts in the eleven sequences, by which a faulty copy is known."""


def ours(rate, size, **options):
    tracker = frcnn.Tracker(**options)

    def update(frame, boxes, scores):
        found = frcnn.Detections(boxes, scores, np.zeros(len(boxes), int), ("person",), *size, frame=frame)
        tracked = tracker.update(found)
        return tracked.boxes, tracked.track_ids

    return update


def peer(step):
    import supervision

    def update(frame, boxes, scores):
        tracked = step(supervision.Detections(boxes, confidence=scores, class_id=np.zeros(len(boxes), int)))
        return tracked.xyxy, tracked.tracker_id if len(tracked) else np.zeros(0, int)

    return update


def of_supervision(**options):
    import supervision

    return lambda rate, _: peer(supervision.ByteTrack(frame_rate=rate, **options).update_with_detections)


def of_trackers():
    import trackers

    return lambda rate, _: peer(trackers.ByteTrackTracker(frame_rate=rate).update)


def read_rows(path):
    """Frames, ids, x1, y1, x2, y2, scores and, from MOT16 on, classes."""
    rows = np.loadtxt(path, delimiter=",", usecols=range(8))
    rows[:, 4:6] += rows[:, 2:4]
    return rows


def read_info(folder):
    """A sequence's frame rate, length, width and height."""
    info = configparser.ConfigParser()
    info.read(folder / "seqinfo.ini")
    return [info.getint("Sequence", key) for key in ("frameRate", "seqLength", "imWidth", "imHeight")]


def compare(record, frame, truth, boxes, ids):
    """Add to py-motmetrics' record how a frame's tracked boxes match its truth, at an IoU of 0.5."""
    people = truth[truth[:, 6] > 0]
    overlaps = iou(people[:, 2:6], boxes[ids >= 0].astype(float))  # its own needs NumPy 1
    record.update(people[:, 1], ids[ids >= 0], np.where(overlaps >= 0.5, 1 - overlaps, np.nan), frame)


def overall(records):
    import motmetrics

    metrics = ["mota", "idf1", "num_switches", "num_objects", "num_unique_objects"]
    table = motmetrics.metrics.create().compute_many(records, metrics=metrics, generate_overall=True)
    return table.loc["OVERALL"]


def follow(make, truth_folder, detections_folder, every):
    import motmetrics

    rate, length, *size = read_info(truth_folder)
    truth = read_rows(truth_folder / "gt/gt.txt")
    detections = read_rows(detections_folder / "det/det.txt")
    update = make(rate / every, size)
    record = motmetrics.MOTAccumulator()
    for frame in range(1, length + 1, every):
        found = detections[detections[:, 0] == frame]
        compare(record, frame, truth[truth[:, 0] == frame], *update(frame, found[:, 2:6], found[:, 6]))
    return record


def accuracy(options):
    warnings.simplefilter("ignore", FutureWarning)
    names = sorted(path.name for path in options.truth.iterdir() if path.is_dir())
    contenders = {
        "frcnn": ours,
        "supervision's ByteTrack": of_supervision(),
        "ByteTrack of `trackers`": of_trackers(),
        "frcnn, starting tracks at 0.9": partial(ours, threshold=0.9),
        # It adds 0.1 to this threshold.
        "supervision's, starting tracks at 0.9": of_supervision(track_activation_threshold=0.8),
    }
    held_out = [name for name in names if name not in TUNED_ON]
    print("| Tracker | MOTA | IDF1 | Id switches | MOTA, held out | IDF1, held out |\n" + "| --- " * 6 + "|")
    for title, make in contenders.items():
        records = {
            name: follow(make, options.truth / name, options.detections / name, options.every)
            for name in names
        }
        whole = overall(list(records.values()))
        rest = overall([records[name] for name in held_out])
        if options.every == 1 and (whole.num_objects, whole.num_unique_objects) != (BOXES, PEOPLE):
            raise SystemExit(f"{options.truth} is not MOT15's truth: it has {whole.num_objects:.0f} boxes")
        print(
            f"| {title} | {100 * whole.mota:.1f} | {100 * whole.idf1:.1f} | {whole.num_switches:.0f} "
            f"| {100 * rest.mota:.1f} | {100 * rest.idf1:.1f} |",
            flush=True,
        )


def on_distractors(truth, boxes):
    overlaps = iou(truth[:, 2:6], boxes.astype(float))
    overlaps[overlaps < 0.5] = 0
    rows, columns = linear_sum_assignment(overlaps, maximize=True)
    return columns[(overlaps[rows, columns] > 0) & np.isin(truth[rows, 7], DISTRACTORS)]


def detected(detector, folder, max_rate):
    """The picture, the detections and the truth of each frame that is looked at."""
    truth = read_rows(folder / "gt/gt.txt")
    truth[:, 2:6] -= 1  # its pixels count from 1
    if not folder.name.startswith("MOT"):  # MOT15 has no classes, and keeps other numbers there
        truth[:, 7] = 1
    every = math.ceil(read_info(folder)[0] / max_rate)
    for frame, path in list(enumerate(sorted(folder.glob("img1/*.jpg"))))[::every]:
        picture = Image.open(path)
        found = replace(detector.detect(picture, classes=["person"]), frame=frame)
        yield picture, found, truth[truth[:, 0] == frame + 1]


def footage(options):
    """Track a model's detections as `frcnn detect --track` does, with and without the frames."""
    import motmetrics

    detector = frcnn.load(options.model)
    contenders = {
        "Boxes alone": (40, lambda picture: None),
        "Boxes alone, with a longer memory": (120, lambda picture: None),
        "Colours": (40, lambda picture: picture),
        "Colours, with a longer memory": (120, lambda picture: picture),
        "Colours, of frames made grey": (40, lambda picture: picture.convert("L").convert("RGB")),
    }
    records = defaultdict(motmetrics.MOTAccumulator)
    seen = {}
    seconds = Counter()
    frames = 0
    folders = sorted(path for path in options.sequences.iterdir() if path.is_dir())
    for folder in folders:
        trackers = {
            title: frcnn.Tracker(threshold=0, patience=patience)
            for title, (patience, _) in contenders.items()
        }
        for picture, found, truth in detected(detector, folder, options.max_rate):
            frames += 1
            for title, (_, shown) in contenders.items():
                image = shown(picture)
                start = time.process_time()
                tracked = trackers[title].update(found, image=image)
                seconds[title] += time.process_time() - start
                seen[title, folder.name] = tracked.seen.get("person", 0)
                ids = tracked.track_ids
                ids[on_distractors(truth, found.boxes)] = -1
                compare(records[title, folder.name], found.frame, truth, found.boxes, ids)

    held_out = [folder.name for folder in folders if folder.name not in COLOURS_TUNED_ON]
    parts = {folder.name: [folder.name] for folder in folders} | {"Held out": held_out}
    print("| Sequences | Tracker | MOTA | IDF1 | Id switches | Ids | People |\n" + "| --- " * 7 + "|")
    for part, names in parts.items():
        for title in contenders:
            scores = overall([records[title, name] for name in names])
            print(
                f"| {part} | {title} | {100 * scores.mota:.1f} | {100 * scores.idf1:.1f} "
                f"| {scores.num_switches:.0f} | {sum(seen[title, name] for name in names)} "
                f"| {scores.num_unique_objects:.0f} |"
            )
    for title in contenders:
        print(f"{title}: {1000 * seconds[title] / frames:.2f} ms of CPU time a frame")


def traffic(frames, objects=50):
    """Boxes that drive across a Full HD frame, and are replaced. They jitter, and 5% are missed."""
    rng = np.random.default_rng(0)
    lanes, speeds = np.linspace(0, 1040, objects), rng.uniform(4, 12, objects)
    starts, labels = rng.uniform(0, 1860, objects), rng.integers(3, size=objects)
    for frame in range(frames):
        corners = np.stack([(starts + frame * speeds) % 1860, lanes], axis=1)
        boxes = np.hstack([corners, corners + np.array([60, 40])]) + rng.normal(size=(objects, 4))
        scores = rng.uniform(0.5, 1, objects)
        found = frcnn.Detections(boxes, scores, labels, ("car", "bus", "bicycle"), 1920, 1080, frame=frame)
        yield found[rng.random(objects) > 0.05]


def cost(options):
    tracker = frcnn.Tracker(
        lines=[(600, 0, 600, 1080), (1200, 0, 1300, 1080)], zones=[(200, 200, 900, 100, 1000, 900, 100, 800)]
    )
    seconds = 0
    print("| Frames | Objects seen | CPU time a frame | Peak memory |\n" + "| --- " * 4 + "|")
    for count, found in enumerate(traffic(options.frames), 1):
        start = time.process_time()
        tracked = tracker.update(found)
        seconds += time.process_time() - start
        if count in (options.frames // 10, options.frames // 2, options.frames):
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            seen = sum(tracked.seen.values())
            print(
                f"| {count:,} | {seen:,} | {1000 * seconds / count:.2f} ms | {megabytes:.1f} MB |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("accuracy")
    command.add_argument("truth", type=Path)
    command.add_argument("detections", type=Path)
    command.add_argument("--every", type=int, default=1, help="track and score only every n-th frame")
    command.set_defaults(run=accuracy)
    command = commands.add_parser("footage")
    command.add_argument("sequences", type=Path)
    command.add_argument("--model", default="builtin")
    command.add_argument("--max-rate", type=int, default=25, help="skip frames of a faster sequence")
    command.set_defaults(run=footage)
    command = commands.add_parser("cost")
    command.add_argument("--frames", type=int, default=100_000)
    command.set_defaults(run=cost)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
