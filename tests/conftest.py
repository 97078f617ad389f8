import compileall
import gc
import logging
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright

import frcnn
from firefox import firefox_page
from frcnn.cli import main
from shapes import SMALL_DENSE_MODEL, SMALL_MODEL, write_shapes

# A shell starts a background job with Ctrl-C ignored, and the tests that press it would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_FIXTURES = {"run", "student_run", "browser", "each_browser"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Sets the environment of the test processes, which have not started yet."""
    if config.getoption("numprocesses", None):
        # Where Python may not write bytecode, each process that a test starts would compile frcnn again.
        compileall.compile_dir(Path(frcnn.__file__).parent, quiet=2)
        os.environ["OMP_NUM_THREADS"] = "1"  # their threads would only fight for the cores
        # glibc then keeps the memory that a training step frees, and the next step has no page faults.
        os.environ["MALLOC_TRIM_THRESHOLD_"] = os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**30)


@pytest.hookimpl(tryfirst=True)  # before `-m` picks among the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")
    # One process trains the shared model at once, so that no other waits for it later.
    if first := next((item for item in items if "run" in item.fixturenames), None):
        items.sort(key=lambda item: item is not first)


def pytest_collection_finish():
    # pytest listens to each logger that does not propagate, and PyTorch then describes all that it traces.
    logging.getLogger("torch.__trace").propagate = True
    logging.getLogger("torch.__trace").setLevel(logging.WARNING)
    gc.freeze()  # what has been imported stays, and need not be searched for garbage again and again


@pytest.fixture(scope="session")
def shared():
    """The reference cases that may lie beside the checkout."""
    path = Path(__file__).parents[2] / "shared"
    if not (path / "conformance").is_dir():
        pytest.skip("the reference cases in ../shared are not here")
    return path


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives the path that `make(path)` wrote. Test processes share it, since making it is slow."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    def made(name, make):
        path, marker = folder / name, folder / f"{name}.made"
        with FileLock(folder / f"{name}.lock"):
            if not marker.exists():
                make(path)
                marker.touch()
        return path

    return made


@pytest.fixture(scope="session")
def shapes(made_once):
    return made_once("shapes", lambda root: write_shapes(root, train=96, val=12, test=24))


@pytest.fixture(scope="session")
def few_shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("few"), train=8, val=3, test=2)


@pytest.fixture(scope="session")
def few_outlined(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("outlined"), outlined=True, train=8, val=3)


@pytest.fixture(scope="session")
def run(shapes, made_once):
    """The folder of a small model that was trained on the shapes from random weights."""
    options = {"preset": "resnet18-fpn", "epochs": 14, "settings": SMALL_MODEL, "precision": "float32"}
    return made_once("run", lambda out: frcnn.train(shapes, out, **options))


@pytest.fixture(scope="session")
def student_run(few_shapes, shapes, run, made_once):
    """A dense detector that learned from eight labelled images, and from the others by way of a teacher."""
    options = {"preset": "fast", "epochs": 10, "settings": SMALL_DENSE_MODEL, "precision": "float32"}
    options |= {"teacher": run, "unlabelled": shapes / "train", "val_split": "none"}
    return made_once("student-run", lambda out: frcnn.train(few_shapes, out, **options))


@pytest.fixture(scope="session")
def detector(run):
    return frcnn.load(run, device="cpu", precision="float32")


@pytest.fixture(scope="session")
def word_model(made_once):
    """The folder of a tiny zero-shot detector with random weights."""
    from word_models import write_word_model  # transformers takes a while to import

    return made_once("word-model", write_word_model)


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium, which is slow to start and so is shared."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


@pytest.fixture(params=[(1280, 800), (390, 844)], ids=["desktop", "phone"])
def sized_page(browser, request):
    """Runs a test once on a desktop's screen and once on a phone's."""
    width, height = request.param
    with browser.new_page(viewport={"width": width, "height": height}) as page:
        yield page


@pytest.fixture(scope="session")
def chromium_tab(browser):
    with browser.new_page() as page:
        yield page


@pytest.fixture(scope="session")
def firefox_tab(tmp_path_factory):
    if not (firefox := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on the PATH")
    with firefox_page(firefox, tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.fixture(params=["chromium", "firefox"])
def each_browser(request):
    """Runs a test on a page of each browser. It may use only what `FirefoxPage` has."""
    page = request.getfixturevalue(f"{request.param}_tab")
    page.set_viewport_size({"width": 1280, "height": 720})
    return page


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process. An exception that would be a traceback fails the test."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["frcnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return call
