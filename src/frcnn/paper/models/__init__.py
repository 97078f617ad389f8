"""The paper's ablations, and the heads of the detectors that came before and after it."""

from frcnn.model.head import Head
from frcnn.paper.models.regions import RcnnHead, SppHead
from frcnn.paper.models.ssd import SsdHead
from frcnn.paper.models.two_stage import PaperHead
from frcnn.paper.models.yolo import YoloHead
from frcnn.paper.specs import PaperHeadSpec, RcnnSpec, SppSpec, SsdSpec, YoloSpec

HEADS: dict[type, type[Head]] = {
    PaperHeadSpec: PaperHead,
    RcnnSpec: RcnnHead,
    SppSpec: SppHead,
    SsdSpec: SsdHead,
    YoloSpec: YoloHead,
}
"""The head that each of the paper's specifications stands for."""
