"""Cameras and streams. Every stream here is served on the loopback interface."""

import io
import json
import math
import signal
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count, islice
from pathlib import Path

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import frcnn
from clips import RED, ColourBackend, colour_detector, frames_of, picture_of, write_clip
from frcnn.cli.options import ModelOptions
from frcnn.video import connections, live, stream_errors
from frcnn.video.streams import as_source

PATIENCE = 60  # seconds, after which a test fails where it would hang


class Camera(HTTPServer):
    """Serves Motion JPEG, as a network camera does. The red square's place says which frame it is."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Feed)
        self.address = f"http://admin:s3cret@127.0.0.1:{self.server_port}/k3y/video?token=t0ken"
        self.state, self.position, self.recording = "on", 20, None
        self.status, self.refusals_left = 503, math.inf  # for when it is off
        self.refused, self.logins = threading.Event(), set()


class Feed(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.logins.add((self.headers["Authorization"], self.path))
        if camera.state == "off" or not self.headers["Authorization"]:
            self.send_response(camera.status if camera.state == "off" else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.end_headers()
            if camera.state == "off":
                self.wfile.write(b"<html>Please log in</html>")
                camera.refused.set()
                camera.refusals_left -= 1
                if not camera.refusals_left:
                    camera.position, camera.state = 150, "on"
            return
        self.send_response(200)
        if camera.recording:
            self.send_header("Content-Length", len(camera.recording))
            self.end_headers()
            self.wfile.write(camera.recording)
            return
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        while camera.state == "on":
            Image.fromarray(picture_of((RED, camera.position, 60))).save(jpeg := io.BytesIO(), "JPEG")
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
            threading.Event().wait(0.01)
        if camera.state == "silent":
            camera.state = "on"
            self.rfile.read()  # until the reader gives up

    def log_message(self, *_):
        pass


@pytest.fixture
def camera(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())
    monkeypatch.setattr(Camera, "handle_error", lambda *_: None)  # a reader that leaves breaks the pipe
    monkeypatch.chdir(tmp_path)
    with Camera() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.state = "off"
        server.shutdown()


def position_of(found):
    return round(found.boxes[0, [0, 2]].mean() / 10) * 10


def hurry(monkeypatch):
    monkeypatch.setattr(live, "_FIRST_PAUSE", 0.02)
    monkeypatch.setattr(live, "_MAX_PAUSE", 0.02)
    monkeypatch.setattr(stream_errors, "DENIAL_SECONDS", 0.1)
    monkeypatch.setattr(stream_errors, "REFUSAL_SECONDS", 0.1)


def before_each_detection(monkeypatch, action):
    detect = ColourBackend.detect
    monkeypatch.setattr(ColourBackend, "detect", lambda *given: (action(), detect(*given))[1])


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("off", ""), ("silent", "nothing came")])
def test_a_stream_is_taken_up_again_after_a_break(fault, cause, camera, caplog, monkeypatch):
    def restore():
        camera.refused.wait(PATIENCE)
        camera.position, camera.state = 150, "on"

    results = colour_detector().detect_video(camera.address, out="copy.mp4")
    if fault == "silent":
        monkeypatch.setattr("frcnn.video.web.TIMEOUT", 0.5)
    seen = [next(results)]
    camera.state = fault
    if fault == "off":
        threading.Thread(target=restore, daemon=True).start()
    while "reconnected" not in caplog.text or (fault == "off" and position_of(seen[-1]) != 150):
        seen.append(next(results))
    results.close()
    assert f"lost http://***@127.0.0.1:{camera.server_port}/*** ({cause}" in caplog.text
    assert [found.frame for found in seen] == sorted({found.frame for found in seen})
    assert len(frames_of("copy.mp4")) == len(seen)


def test_a_slow_detector_is_always_given_the_newest_frame(camera, monkeypatch):
    arrived, newest, keep = threading.Semaphore(0), [0], live.LiveVideo._keep

    def note_arrival(video, *given):
        keep(video, *given)
        newest[0] = video._newest.number
        arrived.release()

    def take_ten_frames_time():
        target = newest[0] + 10
        while newest[0] < target:
            assert arrived.acquire(timeout=PATIENCE)

    monkeypatch.setattr(live.LiveVideo, "_keep", note_arrival)
    before_each_detection(monkeypatch, take_ten_frames_time)
    results = colour_detector().detect_video(camera.address)
    for _ in range(5):
        at_the_time_of_asking = newest[0]
        assert next(results).frame >= at_the_time_of_asking
    results.close()
    assert newest[0] >= 50


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_ctrl_c_leaves_a_playable_file_a_total_and_no_password(number, camera, cli, monkeypatch):
    calls, handler = count(1), signal.getsignal(number)
    if number == signal.SIGHUP and handler == signal.SIG_IGN:
        pytest.skip("under nohup a hang-up is ignored")
    before_each_detection(monkeypatch, lambda: next(calls) == 4 and signal.raise_signal(number))
    done = cli("detect", camera.address, "--track", "--json", "--out", "out", "--crops", "crops")
    lines = list(map(json.loads, done.out.splitlines()))
    assert (done.status, len(lines), len(frames_of("out/stream.mp4"))) == (0, 4, 4)
    assert lines[0]["image"] == f"http://***@127.0.0.1:{camera.server_port}/***"
    assert "/***: 1 red" in done.err
    assert ("Basic YWRtaW46czNjcmV0", "/k3y/video?token=t0ken") in camera.logins
    everything = done.out + done.err + str(list(Path().rglob("*")))
    assert not any(secret in everything for secret in ("s3cret", "k3y", "t0ken"))
    assert signal.getsignal(number) == handler


def test_ctrl_c_ends_the_wait_for_a_stream_that_is_down(camera, cli, monkeypatch):
    def interrupt():
        if camera.refused.wait(PATIENCE):
            signal.raise_signal(signal.SIGINT)

    before_each_detection(monkeypatch, lambda: setattr(camera, "state", "off"))
    threading.Thread(target=interrupt, daemon=True).start()
    done = cli("detect", camera.address, "--format", "csv", "--out", "table.csv")
    assert (done.status, "reconnecting" in done.err) == (0, True)
    assert Path("table.csv").read_text().splitlines()[1].startswith("http://***@")


def test_an_interrupted_program_keeps_its_recording(camera, monkeypatch):
    calls = count(1)
    before_each_detection(monkeypatch, lambda: next(calls) == 3 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        list(colour_detector().detect_video(camera.address, out="copy.mp4"))
    assert len(frames_of("copy.mp4")) == 2


def test_a_recording_at_an_address_is_read_whole_and_once(camera):
    camera.recording = write_clip(Path("a.mkv"), [picture_of((RED, 20, 60))] * 12).read_bytes()
    assert [found.frame for found in colour_detector().detect_video(camera.address)] == list(range(12))


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 401, 403, 404, 410, 200])
def test_a_lasting_refusal_ends_the_command_and_keeps_its_recording(status, camera, cli, monkeypatch):
    def refuse():
        camera.state, camera.status = "off", status

    hurry(monkeypatch)
    before_each_detection(monkeypatch, refuse)
    give_up = threading.Timer(PATIENCE, signal.raise_signal, [signal.SIGINT])
    give_up.start()
    done = cli("detect", camera.address, "--track", "--out", "copy.mp4")
    give_up.cancel()
    assert (done.status, "keeps refusing" in done.err, "/***: 1 red" in done.out) == (1, True, True)
    assert len(frames_of("copy.mp4")) == done.out.count(" s: ")


@pytest.mark.parametrize(("status", "times"), [(503, 8), (429, 8), (404, 1)])
def test_an_outage_or_a_passing_refusal_is_outlasted(status, times, camera, monkeypatch):
    hurry(monkeypatch)
    results = colour_detector().detect_video(camera.address)
    next(results)
    camera.refusals_left, camera.status, camera.state = times, status, "off"
    while position_of(next(results)) != 150:
        pass
    results.close()
    assert camera.refusals_left == 0


def test_a_new_recording_keeps_the_earlier_one(camera):
    for length in (2, 3):
        results = colour_detector().detect_video(camera.address, out="copy.mp4")
        list(islice(results, length))
        results.close()
    assert {path.name: len(frames_of(path)) for path in Path().iterdir()} == {
        "copy.mp4": 3,
        "copy.mp4.~1~": 2,
    }


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("rtmp://relay/live/k3y", "rtmp://relay/***"),
        ("https://[::1]:8443/k3y/index.m3u8", "https://[::1]:8443/***"),
        ("rtsp://cam:554/", "rtsp://cam:554"),
        ("http://cam?k3y", "http://cam/***"),
        ("rtmp://relay/live/a@k3y", "rtmp://***"),
        ("rtmp://relay playpath=k3y", "rtmp://***"),
    ],
)
def test_only_the_host_of_an_address_is_shown(typed, shown):
    assert str(as_source(typed)) == shown


@pytest.mark.parametrize("typed", ["rtmp//relay/k3y", "rtmp:relay/k3y", "relay:1935/k3y", "srt://relay/k3y"])
def test_an_address_that_is_refused_keeps_its_key(typed, cli):
    done = cli("detect", typed)
    assert ("/*** is no file" in done.err, "k3y" in done.err) == (True, False)


@pytest.mark.parametrize("typed", ["rtsp//me:s3cret@cam/a", "rtsp:me:s3cret@cam/a", "me:s3cret@cam/a"])
def test_a_mistyped_address_keeps_its_password(typed, cli):
    assert cli("detect", typed).err.startswith("error: ***@cam/*** is no file")


def test_a_stream_that_cannot_be_opened_is_an_error_without_its_password(camera, cli):
    camera.state = "off"
    done = cli("detect", camera.address, "--out", "copy.mp4")
    assert (done.status, list(Path().iterdir())) == (1, [])
    assert "/*** cannot be opened" in done.err
    with pytest.raises(frcnn.FrcnnError) as error:
        next(colour_detector().detect_video(camera.address))
    messages = [done.err, *traceback.format_exception(error.value)]
    for command in (["detect", camera.address, "b.jpg"], ["propose", camera.address]):
        messages.append(cli(*command).err)
        assert "***@127.0.0.1" in messages[-1]
    assert "s3cret" not in "".join(messages)


@given(st.lists(st.sampled_from("Ö@:/?#=&% ")).map(lambda middle: f"Ä{''.join(middle)}Ü"))
def test_no_password_shows_whatever_it_holds_and_wherever_it_stands(password):
    for form in ("rtsp://me:{}@cam/a", "http://cam/a?pwd={}&x=1", "rtsp://cam/user=me_password={}_channel=1"):
        stream = as_source(form.format(password))
        assert not set("ÄÖÜ") & set(f"{stream} {stream!r}")
        assert password in stream.address


def test_a_number_is_a_camera_unless_a_file_has_that_name(camera, cli, monkeypatch):
    clip, opened, open_file = write_clip(Path("a.mp4"), [picture_of((RED, 20, 60))] * 3), [], av.open

    def open_device(name, format, **_):
        opened.append((name, format))
        return open_file(str(clip))

    monkeypatch.setattr(av, "open", open_device)
    monkeypatch.setattr(connections.sys, "platform", "linux")
    results = colour_detector().detect_video(2)
    assert (next(results).to_dict()["image"], opened[0]) == ("camera 2", ("/dev/video2", "v4l2"))
    results.close()
    Image.fromarray(picture_of((RED, 20, 60))).save("2", "PNG")
    assert cli("detect", "2").out.startswith("2: 1 red")
