"""Loading one of transformers' zero-shot detectors, from a folder or by its name on the hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from frcnn.model.runtime import Runtime
from frcnn.model.word_backend import WordBackend
from frcnn.utils.errors import ModelError, needing_extra
from frcnn.utils.files import PathLike
from frcnn.weights.hub import fetch_folder

DEFAULT_MODEL = "google/owlvit-base-patch32"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_word_backend(
    source: PathLike | None, words: Sequence[str], runtime: Runtime, *, damps_runners_up: bool = True
) -> WordBackend:
    with needing_extra("finding objects by words"):
        from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

    folder = _folder_of(Path(source or DEFAULT_MODEL))
    try:
        with _without_progress_bars(), torch.random.fork_rng(devices=[]):
            # Its kernels are code that it would download from the hub.
            model = AutoModelForZeroShotObjectDetection.from_pretrained(
                folder, dtype=torch.float32, use_kernels=False, use_safetensors=True, trust_remote_code=False
            )
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"{source or folder} is damaged, or is no zero-shot detector that transformers knows: "
            f"{' '.join(str(error).split())[:200]}"
        ) from error
    return WordBackend(model, processor, words, runtime, damps_runners_up)


def _folder_of(source: Path) -> Path:
    if (source / "config.json").is_file():
        return source
    if source.exists() or not _HUB_NAME.fullmatch(source.as_posix()):
        raise ModelError(
            f"{source} cannot find objects by words; that takes the folder or the hub name of a zero-shot "
            f"detector, such as {DEFAULT_MODEL}. To pick among a trained model's classes, give --classes"
        )
    return fetch_folder(source.as_posix())


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
