"""Running a network for a `Detector`, in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.config.two_stage_spec import PROPOSALS_PER_OBJECT, TwoStageSpec
from frcnn.data.images import Pixels
from frcnn.inference.backend import Selection
from frcnn.model.batch import Batch
from frcnn.model.layers import bake_norms, use_winograd
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.structures.boxes import Floats
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.utils.console import log
from frcnn.utils.errors import SettingError


class TorchBackend:
    """The network is tuned for inference, and can then be neither trained nor saved."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        bake_norms(network)
        if runtime.on_cpu and runtime.dtype == torch.float32:
            use_winograd(network)
        self.network = network.to(runtime.device)
        self.runtime = runtime
        self.classes = network.classes
        self.input = network.spec.input
        self.gives_masks = network.spec.head.mask_head.enabled
        self.batch_size = runtime.inference_batch_size
        self.provenance = network.provenance
        self.best_thresholds = network.best_thresholds
        self.threshold = network.calibration.threshold
        head = network.spec.head
        is_capped = isinstance(head, TwoStageSpec) and not (network.spec.has_rpn and head.rpn.grows_in_crowds)
        self._proposal_cap = network.spec.two_stage.rpn.post_nms_top_k if is_capped else None

    def detect(
        self, pixels: Pixels, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]:
        with torch.inference_mode(), self.runtime.autocast():
            results = list(map(to_arrays, self.network.predict(self.batch(pixels, proposals), selection)))
        self._warn_of_cap(max((found.scores >= self.threshold).sum() for found in results))
        return results

    def _warn_of_cap(self, objects: int) -> None:
        """A published design keeps its fixed number of proposals, of which each object takes several."""
        if self._proposal_cap and objects * PROPOSALS_PER_OBJECT >= self._proposal_cap:
            log.warning(
                "an image has more objects than %d proposals are sure to cover; for crowds, "
                "raise that with --set head.rpn.post_nms_top_k=N",
                self._proposal_cap,
            )
            self._proposal_cap = None

    def propose(self, pixels: Pixels, proposals: Sequence[Floats]) -> list[ArrayInstances]:
        with torch.inference_mode(), self.runtime.autocast():
            maps = self.network.feature_maps(self.batch(pixels, proposals))
            return list(map(to_arrays, two_stage_head(self.network).proposal_source(maps)))

    def batch(self, pixels: Pixels, proposals: Sequence[Floats] = ()) -> Batch:
        device = self.runtime.device
        given = [torch.from_numpy(boxes).to(device) for boxes in proposals]
        return Batch.of_pixels(torch.from_numpy(pixels).to(device), given)


def to_arrays(instances: Instances[Tensor]) -> ArrayInstances:
    return instances.converted(lambda column: column.cpu().numpy())


def two_stage_head(network: Network) -> TwoStageHead:
    if not isinstance(network.head, TwoStageHead):
        raise SettingError("only a two-stage detector has proposals")
    return network.head
