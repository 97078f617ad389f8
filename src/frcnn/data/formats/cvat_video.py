"""The frames of CVAT's video tasks: their numbers, their shapes, and the image files that hold them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from frcnn.data.attributes import is_true
from frcnn.data.builder import DatasetBuilder
from frcnn.data.files import folded, splits_named_in, written_path
from frcnn.data.folder import Folder
from frcnn.utils.errors import DatasetError

_OWN_NAME = re.compile(r"frame_(\d{6,9})(\.\w+)?")
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,9})(\D*)")
_MAX_FRAMES = 10**6


class Series(NamedTuple):
    """The images in one folder whose names differ only in their last number, in its order."""

    folder: Path
    prefix: str
    files: dict[int, Path]


@dataclass(eq=False)
class _Video:
    subset: str
    names: list[str]
    """Of the task and of its video, after which a folder of frames may be called."""
    numbers: range
    """Those of the video's frames that the task holds. It is empty if the file does not say."""
    size: dict[str, str]
    offset: int = 0
    """What a project's export adds to the numbers."""
    frames: dict[int, Element] = field(default_factory=dict)
    """As <image> elements, by the number that the file gives them."""
    gaps: set[int] = field(default_factory=set)
    """Frames that a track passes without a shape. They were deleted, and are no backgrounds."""

    def frame(self, number: int) -> Element:
        return self.frames.setdefault(number, Element("image", self.size, subset=self.subset))


def numbered_series(folder: Folder, files: Sequence[Path]) -> dict[Path | None, list[Series]]:
    """By the folder of the nearest annotation file above them."""
    members: dict[tuple[Path, str, str], dict[int, Path]] = defaultdict(dict)
    for image in folder.images:
        if match := _LAST_NUMBER.fullmatch(image.stem):
            members[image.parent, match[1], match[3]][int(match[2])] = image
    homes = {path.parent for path in files}
    series = defaultdict(list)
    for (parent, prefix, _), images in members.items():
        home = next((above for above in (parent, *parent.parents) if above in homes), None)
        series[home].append(Series(parent, prefix, dict(sorted(images.items()))))
    return series


def images_and_frames(
    builder: DatasetBuilder, path: Path, root: Element, series: Sequence[Series]
) -> Iterator[tuple[Element, Path | None]]:
    """A file's <image> elements, and one for each frame of its videos, with the frame's file."""
    videos = _videos(path, root)
    for image in root.findall("image"):
        video = videos.get(image.get("task_id", "")) or videos.get("")
        if video and video.numbers and (match := _OWN_NAME.fullmatch(image.get("name", "").strip())):
            video.frames[int(match[1])] = image
        else:
            yield image, None
    for track in root.findall("track"):
        key = track.get("task_id", "")
        if key not in videos and "" in videos:
            key = ""
        elif key not in videos:
            videos[key] = _Video(track.get("subset", ""), [key], range(0), {})
        _add_track(videos[key], track, path, builder.warnings)
    distinct = list(dict.fromkeys(videos.values()))
    # CVAT numbers a subset's frames on from one task to the next, but other programs start again.
    restarts = any(min(v.frames, default=v.offset) < v.offset for v in distinct)
    has_tracks = root.find("track") is not None
    if not series and any(video.frames for video in distinct):
        builder.warnings.append(
            f"{path} labels a video, whose frames are not there as images; export them with the labels, "
            "or cut it into frames with `ffmpeg -i VIDEO -start_number 0 frame_%06d.png`"
        )
    for video in distinct:
        if restarts:
            video.offset = 0
        if video.frames or has_tracks:
            yield from _located(builder, path, video, series, distinct, restarts=restarts)


def _videos(path: Path, root: Element) -> dict[str, _Video]:
    """By their tasks' ids. The only one is also there under no id."""
    tasks = [*root.iterfind("meta/task"), *root.iterfind("meta/job"), *root.iterfind("meta/*/tasks/task")]
    has_tracks = root.find("track") is not None
    videos = {}
    ends: dict[str, int] = defaultdict(int)
    for task in tasks:
        step = max(_whole(task.findtext("frame_filter", "").rpartition("=")[2]) or 1, 1)
        start = _whole(task.findtext("start_frame")) or 0
        count = _whole(task.findtext("size")) or 0
        subset = task.findtext("subset", "").strip()
        if has_tracks or task.findtext("mode") == "interpolation":
            if count > _MAX_FRAMES:
                raise DatasetError(f"{path} has a task of more than the limit of {_MAX_FRAMES:,} frames")
            source = task.findtext("source") or root.findtext("meta/source", "")
            names = [name for name in (task.findtext("name", "").strip(), source) if name.strip()]
            sides = [*root.iterfind("meta/original_size/*"), *task.iterfind("original_size/*")]
            size = {side.tag: side.text or "" for side in sides}
            numbers = range(start, start + step * count, step)
            videos[task.findtext("id", "").strip()] = _Video(subset, names, numbers, size, ends[subset])
        ends[subset] += start + step * count
    return videos | {"": next(iter(videos.values()))} if len(videos) == len(tasks) == 1 else videos


def _whole(text: str | None) -> int | None:
    match = re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", text or "")
    return int(match[1]) if match else None


def _add_track(video: _Video, track: Element, path: Path, warnings: list[str]) -> None:
    is_visible = {}
    for shape in track:
        if shape.tag == "attribute":
            continue
        if (number := _whole(shape.get("frame"))) is None:
            warnings.append(f"{path}: a shape of track {track.get('id')} has no frame; it was left out")
            continue
        is_visible[number] = not is_true(shape.get("outside"))
        if is_visible[number]:
            shape.attrib |= {name: track.get(name, "") for name in ("label", "group_id")}
            video.frame(number).append(shape)
    for number, following in pairwise(sorted(is_visible)):
        if is_visible[number]:
            video.gaps.update(range(number, following, video.numbers.step)[1 : len(video.numbers)])


def _located(
    builder: DatasetBuilder,
    path: Path,
    video: _Video,
    series: Sequence[Series],
    videos: Sequence[_Video],
    *,
    restarts: bool,
) -> Iterator[tuple[Element, Path | None]]:
    """`videos` are all those of its file."""
    peers = [other for other in videos if other.subset == video.subset]
    splits = splits_named_in(video.subset)
    fitting = []
    for one in series:
        named = builder.folder.splits_of(one.folder / "_")
        words = {
            folded(word).strip("_-. ")
            for word in (*builder.folder.folders_above(one.folder / "_"), one.prefix)
        }
        names = [*video.names, path.name] if len(videos) == 1 else video.names
        is_named = any(words & {folded(name), folded(written_path(name).stem)} for name in names)
        is_in_subset = folded(video.subset or "default") in words or bool(named & splits)
        if (named and splits and not named & splits) or not (
            is_named or is_in_subset or len(peers) == len(videos)
        ):
            continue
        is_shared = _has_own_names(one) and not restarts and not is_named
        if not (is_named or is_shared or len(peers) == 1):
            continue
        if files := _frame_files(one, video, is_shared=is_shared and len(peers) > 1):
            rank = is_named, is_in_subset, _has_own_names(one)
            fitting.append((rank, files))
    fitting.sort(key=lambda pair: pair[0], reverse=True)
    is_clear = len(fitting) == 1 or (len(fitting) > 1 and fitting[0][0] > fitting[1][0])
    files = fitting[0][1] if is_clear else {}
    title = video.names[0] if video.names else "its video"
    if moved := [n for n, file in files.items() if file.stem.lower() != _own_name(n)]:
        builder.warnings.append(
            f"{path}: the frames of {title} lack CVAT's names, so {files[moved[0]]} was taken for frame "
            f"{moved[0]}, and so on; see with `frcnn data show` whether the boxes fit"
        )
    elif series and not files:
        builder.warnings.append(
            f"{path}: it is not clear which images are the {len(video.numbers) or 'numbered'} frames "
            f"of {title}; export them with the labels, or cut every frame into a folder with the task's name"
        )
    for number in (number + video.offset for number in video.numbers):
        if number not in video.gaps and (number in files or not files):
            video.frame(number)
    # Frames that are absent get the names that CVAT would give them, kept apart by subset and task.
    home = next(iter(files.values())).parent if files else path.parent / written_path(video.subset).name
    if not files and restarts and len(peers) > 1:
        home /= f"task_{peers.index(video) + 1}"
    for number, image in sorted(video.frames.items()):
        image.set("name", _own_name(number))
        yield image, files.get(number) or home / f"{_own_name(number)}.png"


def _own_name(number: int) -> str:
    return f"frame_{number:06d}"


def _has_own_names(series: Series) -> bool:
    number, file = next(iter(series.files.items()))
    return file.stem.lower() == _own_name(number)


def _frame_files(series: Series, video: _Video, *, is_shared: bool) -> Mapping[int, Path]:
    """The file of each frame that has one, or none at all if the series does not fit the video."""
    files = series.files
    first = next(iter(files))
    last = next(reversed(files))
    wanted = video.numbers or sorted(video.frames)
    has_no_gaps = len(files) == last - first + 1
    # ffmpeg counts from 1, also where it is told to use CVAT's names.
    is_whole_video = has_no_gaps and first <= 1 and bool(wanted) and last - first >= wanted[-1]
    if is_shared:
        shift = video.offset
    elif len(files) == len(video.numbers):
        return {n + video.offset: file for n, file in zip(video.numbers, files.values(), strict=True)}
    elif is_whole_video and (video.numbers or not _has_own_names(series)):
        shift = first
    elif _has_own_names(series) or (not has_no_gaps and files.keys() <= set(wanted)):
        shift = 0
    else:
        return {}  # a part of the video, or frames cut at another rate
    return {number + video.offset: files[number + shift] for number in wanted if number + shift in files}
