"""Score the tracker on MOT15's training sequences beside its peers, and measure its time and memory.

pip install --no-deps motmetrics 'supervision<0.31' trackers    # and what they import, but no second OpenCV
python benchmarks/tracking.py accuracy TRUTH DETECTIONS [--every 3]
python benchmarks/tracking.py cost

TRUTH holds SEQUENCE/gt/gt.txt and SEQUENCE/seqinfo.ini. DETECTIONS holds SEQUENCE/det/det.txt, as the folder
data/train of SORT's repository does. supervision dropped its ByteTrack in 0.31, for that of `trackers`.
"""

import argparse
import configparser
import resource
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import frcnn

TUNED_ON = ("ADL-Rundle-6", "ETH-Sunnyday", "KITTI-17", "TUD-Campus")
"""The tracker's defaults were chosen on these sequences alone."""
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
    """Frames, ids, x1, y1, x2, y2 and scores."""
    rows = np.loadtxt(path, delimiter=",", usecols=range(7))
    rows[:, 4:6] += rows[:, 2:4]
    return rows


def follow(make, truth_folder, detections_folder, every):
    """py-motmetrics' record of how a tracker's boxes match the truth, at an IoU of 0.5."""
    import motmetrics

    from frcnn.structures.boxes import iou

    info = configparser.ConfigParser()
    info.read(truth_folder / "seqinfo.ini")
    rate, length, *size = (
        info.getint("Sequence", key) for key in ("frameRate", "seqLength", "imWidth", "imHeight")
    )
    truth, detections = read_rows(truth_folder / "gt/gt.txt"), read_rows(detections_folder / "det/det.txt")
    update, record = make(rate / every, size), motmetrics.MOTAccumulator()
    for frame in range(1, length + 1, every):
        found, people = (
            detections[detections[:, 0] == frame],
            truth[(truth[:, 0] == frame) & (truth[:, 6] > 0)],
        )
        boxes, ids = update(frame, found[:, 2:6], found[:, 6])
        overlaps = iou(people[:, 2:6], boxes[ids >= 0].astype(float))  # its own needs NumPy 1
        record.update(people[:, 1], ids[ids >= 0], np.where(overlaps >= 0.5, 1 - overlaps, np.nan), frame)
    return record


def accuracy(options):
    import motmetrics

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
        metrics = ["mota", "idf1", "num_switches", "num_objects", "num_unique_objects"]
        whole, rest = (
            motmetrics.metrics.create()
            .compute_many(
                [records[name] for name in part], metrics=metrics, names=part, generate_overall=True
            )
            .loc["OVERALL"]
            for part in (names, held_out)
        )
        if options.every == 1 and (whole.num_objects, whole.num_unique_objects) != (BOXES, PEOPLE):
            raise SystemExit(f"{options.truth} is not MOT15's truth: it has {whole.num_objects:.0f} boxes")
        print(
            f"| {title} | {100 * whole.mota:.1f} | {100 * whole.idf1:.1f} | {whole.num_switches:.0f} "
            f"| {100 * rest.mota:.1f} | {100 * rest.idf1:.1f} |",
            flush=True,
        )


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
    command = commands.add_parser("cost")
    command.add_argument("--frames", type=int, default=100_000)
    command.set_defaults(run=cost)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
