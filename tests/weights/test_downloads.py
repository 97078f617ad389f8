"""Downloading weights, from a server of the test's own."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from torchvision.models import get_model_weights

import frcnn
from frcnn.weights import hub
from frcnn.weights.importing import convert as importing

torch.save({"weight": torch.arange(9999)}, _file := io.BytesIO())
CONTENT = _file.getvalue()
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Cutting(BaseHTTPRequestHandler):
    """Serves one file under any name but `absent`, and hangs up halfway through the first few downloads."""

    def do_HEAD(self):
        self.begin(length=len(CONTENT))

    def do_GET(self):
        is_cut = self.server.cuts > 0
        self.server.cuts -= 1
        start = int(self.headers.get("Range", "0").strip("bytes=-"))
        rest = CONTENT[start:]
        self.begin(length=len(rest) if self.server.states_length else None, status=206 if start else 200)
        self.wfile.write(rest[: len(rest) // 2] if is_cut else rest)

    def begin(self, length, status=200):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        self.send_response(404 if "absent" in self.path else status)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", DIGEST)
        if length:
            self.send_header("Content-Length", length)
        self.end_headers()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Cutting) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.cuts = 0
        server.states_length = True
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("states_length", [True, False])
def test_a_cut_download_of_a_backbone_is_tried_again(states_length, server):
    server.cuts = 2
    server.states_length = states_length
    assert hub.fetch("someone/backbone").read_bytes() == CONTENT


def test_a_cut_download_of_a_released_model_is_tried_again(server, monkeypatch):
    server.cuts = 2
    name = "fasterrcnn_resnet50_fpn"
    monkeypatch.setattr(get_model_weights(name).COCO_V1.value, "url", f"{server.address}/a-{DIGEST[:8]}.pth")
    with pytest.raises(frcnn.FrcnnError) as refusal:  # since the file holds no detector
        importing.import_released(name)
    assert "could not be downloaded" not in str(refusal.value)
    assert len(server.requests) == 3


def test_a_download_that_is_always_cut_ends_with_the_remedy(server):
    server.cuts = 99
    server.states_length = False
    with pytest.raises(frcnn.FrcnnError, match=r"Fetch .* and save it as"):
        hub.fetch("someone/backbone")


def test_a_file_that_is_not_there_is_asked_for_once(server):
    with pytest.raises(frcnn.FrcnnError, match="could not be downloaded"):
        hub.fetch("someone/absent")
    assert len(server.requests) == 1


def test_a_download_asks_for_the_file_alone_and_tells_nothing_of_the_program(server):
    hub.fetch("someone/backbone")
    hub.fetch("someone/backbone")
    methods, paths, agents = zip(*server.requests, strict=True)
    assert methods == ("HEAD", "GET")
    assert set(paths) == {"/someone/backbone/resolve/main/model.safetensors"}
    assert not any("torch" in agent for agent in agents)
    assert constants.HF_HUB_DISABLE_TELEMETRY is False
