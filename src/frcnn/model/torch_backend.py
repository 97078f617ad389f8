"""Running a network for a `Detector`, in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import PROPOSALS_PER_OBJECT, TwoStageSpec
from frcnn.data.images import Pixels
from frcnn.inference.backend import Selection
from frcnn.inference.feeder import Feeder
from frcnn.model.batch import Batch
from frcnn.model.card import CardFeeder, FixedShapeDetection
from frcnn.model.graphs import runs_in_fixed_shapes
from frcnn.model.layers import Conv3x3, bake_norms, use_winograd
from frcnn.model.network import HEADS, Network
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.structures.boxes import Floats
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.utils.console import log
from frcnn.utils.errors import SettingError

_MOBILE_BATCH_PIXELS = 750_000
_MAX_MOBILE_BATCH = 4


class TorchBackend:
    """The network is tuned for inference, and can then be neither trained nor saved."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        bake_norms(network)
        if runtime.on_cpu and runtime.dtype == torch.float32:
            use_winograd(network)
        self.network = network.to(runtime.device).requires_grad_(False)
        self.runtime = runtime
        self.feeder = Feeder(network.spec.input)
        self._in_fixed_shapes: FixedShapeDetection | None = None
        self._has_detected = False
        if runtime.is_cuda and type(network.spec.head) in HEADS:
            _cast_once(network, runtime.dtype)
            self.feeder = CardFeeder(network, runtime)
            self._in_fixed_shapes = FixedShapeDetection(network, runtime)
        self.classes = network.classes
        self.input = network.spec.input
        self.gives_masks = network.spec.head.mask_head.enabled
        self.skeleton = network.spec.head.keypoint_head.skeleton
        self.batch_size = _batch_size(network.spec, runtime)
        self.provenance = network.provenance
        self.best_thresholds = network.best_thresholds
        self.threshold = network.calibration.threshold
        head = network.spec.head
        is_capped = isinstance(head, TwoStageSpec) and not (network.spec.has_rpn and head.rpn.grows_in_crowds)
        self._proposal_cap = network.spec.two_stage.rpn.post_nms_top_k if is_capped else None

    def detect(
        self, pixels: Pixels | Batch, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]:
        results = list(map(to_arrays, self._predict(self.batch(pixels, proposals), selection)))
        self._warn_of_cap(max((found.scores >= self.threshold).sum() for found in results))
        return results

    def _predict(self, batch: Batch, selection: Selection) -> list[Instances[Tensor]]:
        batches = [batch]
        # Building the kernel of NMS takes seconds, which a single photo should not wait for.
        if self._in_fixed_shapes and self._has_detected and runs_in_fixed_shapes(self.runtime.device):
            if (found := self._in_fixed_shapes(batch, selection)) is not None:
                return found
            batches = [batch[image : image + 1] for image in range(len(batch))]  # each gets the room it needs
        self._has_detected = True
        with torch.inference_mode(), self.runtime.autocast():
            return [found for part in batches for found in self.network.predict(part, selection)]

    def _warn_of_cap(self, objects: int) -> None:
        """A published design keeps its fixed number of proposals, of which each object takes several."""
        if self._proposal_cap and objects * PROPOSALS_PER_OBJECT >= self._proposal_cap:
            log.warning(
                "an image has more objects than %d proposals are sure to cover; for crowds, "
                "raise that with --set head.rpn.post_nms_top_k=N",
                self._proposal_cap,
            )
            self._proposal_cap = None

    def propose(self, pixels: Pixels | Batch, proposals: Sequence[Floats]) -> list[ArrayInstances]:
        with torch.inference_mode(), self.runtime.autocast():
            maps = self.network.feature_maps(self.batch(pixels, proposals))
            return list(map(to_arrays, two_stage_head(self.network).proposal_source(maps)))

    def batch(self, pixels: Pixels | Batch, proposals: Sequence[Floats] = ()) -> Batch:
        if isinstance(pixels, Batch):
            return pixels
        device = self.runtime.device
        given = [torch.from_numpy(boxes).to(device) for boxes in proposals]
        return Batch.of_pixels(torch.from_numpy(pixels).to(device), given)


def _batch_size(spec: ModelSpec, runtime: Runtime) -> int:
    """A mobile network's layers are too short to keep a CPU's cores busy with one small image.

    In fours, `builtin-fast` takes 0.75 of the time on two cores.
    """
    if runtime.on_cpu and spec.backbone.architecture.startswith("mobilenet"):
        return min(max(_MOBILE_BATCH_PIXELS // spec.input.long_side**2, 1), _MAX_MOBILE_BATCH)
    return runtime.inference_batch_size


def _cast_once(network: Network, dtype: torch.dtype) -> None:
    """Autocast would convert these weights again at every call."""
    for module in network.modules():
        if type(module) in (nn.Linear, nn.Conv2d, Conv3x3) and getattr(module, "groups", 1) == 1:
            module.to(dtype)


def to_arrays(instances: Instances[Tensor]) -> ArrayInstances:
    return instances.converted(lambda column: column.cpu().numpy())


def two_stage_head(network: Network) -> TwoStageHead:
    if not isinstance(network.head, TwoStageHead):
        raise SettingError("only a two-stage detector has proposals")
    return network.head
