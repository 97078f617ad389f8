"""What was seen in one image or frame, with all that the outputs of a run need."""

from typing import NamedTuple

from PIL import Image

from frcnn.data.detections import Detections
from frcnn.tracking.tracked import TrackedDetections
from frcnn.video.streams import Source


class Sighting(NamedTuple):
    source: Source
    """The image, the video, or the folder whose images are tracked."""
    found: Detections
    """As it is reported, which is with ids only if they were asked for."""
    tracked: TrackedDetections | None = None
    frame: int | None = None
    picture: Image.Image | None = None
    """A video's frame, which cannot be read again as an image can."""
