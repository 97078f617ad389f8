"""Which of these heads a specification asks for."""

from frcnn.config.spec import HeadSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.model.head import Head
from frcnn.paper.models.image_pyramid import ImagePyramidHead
from frcnn.paper.models.regions import RcnnHead, SppHead
from frcnn.paper.models.ssd import SsdHead
from frcnn.paper.models.yolo import YoloHead
from frcnn.paper.specs.regions import RcnnSpec, SppSpec
from frcnn.paper.specs.single_shot import SsdSpec, YoloSpec

_HEADS: dict[type, type[Head]] = {RcnnSpec: RcnnHead, SppSpec: SppHead, SsdSpec: SsdHead, YoloSpec: YoloHead}


def lineage_head(spec: HeadSpec) -> type[Head] | None:
    if type(spec) is TwoStageSpec and spec.pooler.image_scales:
        return ImagePyramidHead
    return _HEADS.get(type(spec))
