"""Where the `frcnn` command and `python -m frcnn` begin."""

import atexit
import gc
import signal
import sys

_YOUNG_COLLECTIONS_PER_FULL = 1000


def main() -> None:
    # PyTorch's imports leave many objects that last. Searching them for garbage, as they are made and
    # once more at the end, would take a fifth of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    atexit.register(_skip_last_collection)
    # While the libraries load, Ctrl-C simply ends the process. Python's own handler would print a traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    import frcnn.cli

    app = frcnn.cli.app_for(*sys.argv[1:2])
    signal.signal(signal.SIGINT, handler)
    frcnn.cli.main(app)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list each of its uncollected objects as a leak
        gc.freeze()


if __name__ == "__main__":
    main()
