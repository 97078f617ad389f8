"""Faster R-CNN. The names here are the public interface; the modules beneath them may change."""

import importlib
import os
from typing import TYPE_CHECKING

# ONNX Runtime reports to Microsoft unless this is set before its import. Its own switch comes too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from frcnn.public import *  # noqa: F403
else:
    # The names are imported on first use, so that the command can take charge of Ctrl-C before that.
    def __getattr__(name: str) -> object:
        import random

        state = random.getstate()
        public = importlib.import_module("frcnn.public")

        random.setstate(state)  # Rich draws from the caller's generator as it is imported
        globals().update({key: getattr(public, key) for key in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'frcnn' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return list(globals())
