"""CVAT's skeletons: what a file declares of them, and the keypoints of each."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from frcnn.data.attributes import is_true
from frcnn.data.builder import NamedPoints, class_name
from frcnn.data.geometry import Box, NoAreaError, envelope
from frcnn.data.tables import required_number
from frcnn.structures.keypoints import Skeleton

_MIN_ASPECT = 0.1
_TAG = re.compile(r"<(?:circle|line)\b[^<>]*")
_DATA = re.compile(r"""data-([a-z-]{1,20})=["']([^"']*)""")


def declared_skeletons(root: Element) -> Iterator[Skeleton]:
    """A point is a label whose parent is the skeleton's. The links are lines in a drawing of that."""
    labels = root.findall("meta/*/labels/label")
    for label in labels:
        names = [
            one.findtext("name", "").strip()
            for one in labels
            if one.findtext("parent") == label.findtext("name")
        ]
        if label.findtext("type") != "skeleton" or not names:
            continue
        tags = [dict(_DATA.findall(tag)) for tag in _TAG.findall(label.findtext("svg", ""))]
        nodes = [tag for tag in tags if "node-id" in tag]
        index_of = {
            node["node-id"]: names.index(node["label-name"]) if node.get("label-name") in names else index
            for index, node in enumerate(nodes)
        }
        links = [[index_of.get(tag.get(end, ""), -1) for end in ("node-from", "node-to")] for tag in tags]
        yield Skeleton.of(names, links)


def keypoints_of(skeleton: Element) -> NamedPoints:
    by_name = {}
    for point in skeleton.findall("points"):
        x, _, y = point.get("points", "").partition(",")
        visibility = 0 if is_true(point.get("outside")) else 1 if is_true(point.get("occluded")) else 2
        by_name[class_name(point.get("label"))] = (
            required_number(x, "a point"),
            required_number(y, "a point"),
            visibility,
        )
    return NamedPoints.of(by_name)


def box_around(keypoints: NamedPoints) -> Box:
    """A skeleton has no box of its own. One whose points lie in a line still gets some width."""
    labelled = keypoints.points[keypoints.points[:, 2] > 0, :2].tolist()
    if len(labelled) < 2:
        raise NoAreaError("a skeleton with under two points encloses no area")
    x1, y1, x2, y2 = envelope(labelled)
    min_side = _MIN_ASPECT * max(x2 - x1, y2 - y1)
    across, down = (max(min_side - side, 0) / 2 for side in (x2 - x1, y2 - y1))
    return x1 - across, y1 - down, x2 + across, y2 + down
