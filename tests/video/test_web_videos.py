"""Recordings, HLS and certificates. Every server here is on the loopback interface."""

import hashlib
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest

import frcnn
from clips import RED, WIDTH, ColourBackend, colour_detector, frames_of, picture_of, write_clip
from frcnn.cli.options import ModelOptions
from frcnn.video import live
from frcnn.video.streams import as_source

COUNT = 50
MAX_RANGE = 100_000
PICTURES = [picture_of((RED, 20 + 3 * n, 60)) for n in range(COUNT)]
LOGIN, BASIC_LOGIN = "admin:s3cret@", "Basic YWRtaW46czNjcmV0"


class Site(ThreadingHTTPServer):
    """Serves the working folder."""

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), Page)
        self.tls = tls_of(certificate) if certificate else None
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.url_with_login = self.url.replace("//", f"//{LOGIN}")
        self.requests = []
        self.redirects = {}
        self.needs_login = False
        self.framing = "chunks"
        self.cuts = 0  # how many answers break off halfway
        self.seconds = 0  # how long an answer takes

    def get_request(self):
        connection, address = super().get_request()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def handle_error(self, *_):
        pass  # a reader that leaves breaks the pipe


class Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        site, file = self.server, Path(self.path[1:])
        site.requests.append((self.path, self.headers["Authorization"]))
        if site.needs_login and self.headers["Authorization"] != BASIC_LOGIN:
            self.begin(401, {"WWW-Authenticate": 'Basic realm="site"', "Content-Length": 0})
        elif self.path in site.redirects:
            self.begin(302, {"Location": site.redirects[self.path], "Content-Length": 0})
        elif not file.is_file():
            self.begin(404, {"Content-Length": 0})
        else:
            self.send_file(file.read_bytes())

    def send_file(self, content):
        framing, size = self.server.framing, len(content)
        if framing == "ranges" and self.headers["Range"]:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            content = content[int(first) : int(last or size) + 1][:MAX_RANGE]
            part = f"bytes {first}-{int(first) + len(content) - 1}/{size}"
            self.begin(206, {"Content-Range": part, "Content-Length": len(content)})
        elif framing in ("ranges", "length"):
            self.begin(200, {"Content-Length": size})
        else:
            self.begin(200, {"Transfer-Encoding": "chunked"} if framing == "chunks" else {})
        self.send_in_pieces(content)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def send_in_pieces(self, content):
        site, size = self.server, len(content) // 20 + 1
        is_cut, site.cuts = site.cuts > 0, site.cuts - 1
        for start in range(0, len(content) * 3 // 4 if is_cut else len(content), size):
            chunk = content[start : start + size]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk) if site.framing == "chunks" else chunk)
            time.sleep(site.seconds / 20)
        if not is_cut and site.framing == "chunks":
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def tls_of(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())
    monkeypatch.setattr("frcnn.video.web._RETRY_PAUSES", [0])
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(certificate=None):
            site = stack.enter_context(Site(certificate))
            threading.Thread(target=site.serve_forever, args=[0.005], daemon=True).start()
            stack.callback(site.shutdown)
            return site

        yield start


def positions_at(address, certificate=None):
    """Where the red square is in each frame that is given to a reader who is slow to begin."""
    with live.open_stream(as_source(address, certificate)) as video:
        time.sleep(0.02)
        frames = islice(video.frames(1), 1 if isinstance(video, live.LiveVideo) else None)
        return [int((np.asarray(frame.picture)[60, :, 0] > 128).argmax()) + 8 for frame in frames]


def positions(count=COUNT):
    return [20 + 3 * n for n in range(count)]


def with_noise(pictures):
    """Makes a clip too large for FFmpeg's buffers, and leaves the row of the square as it is."""
    pictures = np.array(pictures)
    pictures[:, :16] = np.random.default_rng(0).integers(0, 255, (len(pictures), 16, WIDTH, 1))
    return pictures


FORMS = {
    "index first": ("a.mp4", {"movflags": "faststart"}),
    "index last": ("a.mp4", {}),
    "fragments": ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "transport stream": ("a.ts", {}),
    "live matroska": ("a.mkv", {"live": "1"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_recording_gives_every_frame_however_it_is_sent_and_despite_a_break(form, serve):
    name, options = FORMS[form]
    write_clip(name, with_noise(PICTURES), **options)
    site = serve()
    for framing, cuts in [("until closed", 0), *product(("chunks", "length", "ranges"), (0, 1))]:
        site.framing, site.cuts = framing, cuts
        assert positions_at(f"{site.url}/{name}") == positions(), framing


def test_a_recording_that_states_its_duration_is_whole_however_slowly_it_comes(serve, monkeypatch):
    monkeypatch.setattr("frcnn.video.connections._STEADY_SECONDS", 0)
    write_clip("a.mp4", with_noise(PICTURES[:5]), movflags="faststart")
    site = serve()
    site.seconds = 0.4
    assert positions_at(f"{site.url}/a.mp4") == positions(5)


@pytest.mark.parametrize("form", ["index first", "transport stream"])
def test_a_recording_that_always_breaks_off_is_left_partial(form, serve, cli):
    name, options = FORMS[form]
    write_clip(name, with_noise(PICTURES), **options)
    site = serve()
    site.cuts = 100
    done = cli("detect", f"{site.url}/{name}", "--format", "csv", "--out", "out/table.csv")
    assert (done.status, "cannot be read to its end" in done.err) == (1, True)
    assert [path.name for path in Path("out").iterdir()] == ["table.partial.csv"]


def test_ctrl_c_does_not_pass_a_part_of_a_recording_off_as_the_whole(serve, cli, monkeypatch):
    def detect(backend, *given):
        calls.append(len(calls) == 3 and signal.raise_signal(signal.SIGINT))
        return [backend._find(given[0][0], given[1])]

    calls = []
    monkeypatch.setattr(ColourBackend, "detect", detect)
    write_clip("a.ts", PICTURES)
    done = cli("detect", f"{serve().url}/a.ts", "--out", "copy.mp4")
    assert (done.status, Path("copy.mp4").exists(), len(frames_of("copy.partial.mp4"))) == (130, False, 3)


@pytest.mark.slow
def test_what_comes_as_fast_as_it_plays_is_live_and_is_not_replayed_for_ever(serve, monkeypatch):
    monkeypatch.setattr("frcnn.video.connections._STEADY_SECONDS", 0.05)
    monkeypatch.setattr("frcnn.video.connections._OPTIONS", {"analyzeduration": "1"})
    write_clip("a.ts", with_noise(PICTURES[:15]))
    site = serve()
    site.seconds = 0.6
    with live.open_stream(as_source(f"{site.url}/a.ts")) as video:
        assert isinstance(video, live.LiveVideo)
        with pytest.raises(frcnn.FrcnnError, match="is a recording that came no faster than it plays"):
            list(video.frames(1))


def write_hls(folder=".", **options):
    Path(folder).mkdir(exist_ok=True)
    return write_clip(Path(folder, "a.m3u8"), PICTURES, hls_time="1", hls_list_size="0", **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_key_info_file": "key.txt"}],
    ids=["plain", "fmp4", "byte ranges", "encrypted"],
)
def test_hls_is_read_through_a_redirect_and_a_login(options, serve):
    Path("cdn").mkdir()
    Path("cdn/a.key").write_bytes(bytes(range(16)))
    Path("key.txt").write_text("a.key\ncdn/a.key\n")
    write_hls("cdn", **options)
    site = serve()
    site.needs_login = True
    site.redirects["/start.m3u8"] = "/cdn/a.m3u8"
    assert positions_at(f"{site.url_with_login}/start.m3u8") == positions()


@pytest.mark.parametrize("folder", ["cdn", "talk.m3u8"])
def test_a_missing_segment_of_a_recording_is_an_error(folder, serve):
    write_hls(folder)
    Path(folder, "a1.ts").unlink()
    with pytest.raises(frcnn.FrcnnError, match="404"):
        positions_at(f"{serve().url}/{folder}/a.m3u8")


@pytest.mark.parametrize("missing", ["gone.m3u8", "gone"])
def test_a_recording_plays_without_one_of_its_variants(missing, serve):
    write_hls()
    variants = (f"#EXT-X-STREAM-INF:BANDWIDTH=1000\n{name}\n" for name in (missing, "a.m3u8"))
    Path("all.m3u8").write_text("#EXTM3U\n" + "".join(variants))
    assert positions_at(f"{serve().url}/all.m3u8") == positions()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "#EXT-X-ENDLIST\n"], ids=["stalled", "closed"])
def test_what_a_server_sends_again_after_a_break_is_not_given_twice(ending, serve, monkeypatch):
    write_clip("a.ts", PICTURES[:5])
    text = "#EXTM3U\n#EXT-X-TARGETDURATION:0\n#EXTINF:0.01,\na.ts\n"
    stream, opened, kept = as_source(f"{serve().url}/live.m3u8"), [], []
    connect, keep = live.Connection, live.LiveVideo._keep

    def count_connection(_):
        Path("live.m3u8").write_text(text + ending * bool(opened))
        opened.append(connect(stream))
        stream.is_stopped = len(opened) == 3
        return opened[-1]

    monkeypatch.setattr(live, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(live, "Connection", count_connection)
    monkeypatch.setattr(live.LiveVideo, "_keep", lambda *given: kept.append(keep(*given)))
    with live.open_stream(stream) as video:
        list(video.frames(1))
    assert len(kept) == 5


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """The authority has signed `good` for this machine, and `elsewhere` for another."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    folder = tmp_path_factory.mktemp("certificates")
    signed = "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE"
    for name, more in {
        "authority": "",
        "good": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "elsewhere": f"{signed} -addext subjectAltName=DNS:camera.invalid",
        "stranger": "-addext subjectAltName=IP:127.0.0.1",
        "camera": "",
    }.items():
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        command = f"openssl req -x509 {key} -subj /CN={name} -out {name}.pem {more}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {path.stem: path for path in folder.glob("*.pem")}


@pytest.fixture
def trusted_authority(certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates["authority"]))


@pytest.mark.parametrize("way", ["directly", "by a redirect", "by a playlist"])
@pytest.mark.parametrize("shown", ["good", "stranger", "elsewhere"])
def test_only_a_trusted_server_is_asked_for_anything(way, shown, certificates, serve, trusted_authority):
    write_clip("a.ts", PICTURES[:3])
    front, site = serve(certificates["good"]), serve(certificates[shown])
    front.redirects["/moved"] = f"{site.url}/a.ts"
    Path("a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{site.url}/a.ts\n#EXT-X-ENDLIST\n"
    )
    address = {
        "directly": f"{site.url_with_login}/a.ts",
        "by a redirect": f"{front.url_with_login}/moved",
        "by a playlist": f"{front.url_with_login}/a.m3u8",
    }[way]
    if shown == "good":
        assert positions_at(address) == positions(3)
    else:
        with pytest.raises(frcnn.FrcnnError, match="its certificate is not trusted"):
            positions_at(address)
        assert site.requests == []


def test_a_digest_login_is_answered_once_and_never_in_the_clear(serve, monkeypatch):
    def md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    def do_get(page):
        answer = page.headers["Authorization"] or ""
        answers.append(answer)
        expected = md5(f"{md5('admin:cam:s3cret')}:n0nce:{md5('GET:/a.ts')}")  # by RFC 2069
        if f'response="{expected}"' in answer:
            page.send_file(Path("a.ts").read_bytes())
        else:
            page.begin(401, {"WWW-Authenticate": 'Digest realm="cam", nonce="n0nce"', "Content-Length": 0})

    answers = []
    monkeypatch.setattr(Page, "do_GET", do_get)
    write_clip("a.ts", PICTURES[:3])
    address = f"{serve().url_with_login}/a.ts"
    assert positions_at(address) == positions(3)
    with pytest.raises(frcnn.FrcnnError, match="401"):
        positions_at(address.replace("s3cret", "wrong"))
    assert [answer[:6] for answer in answers] == ["", "Digest"] * 2


def test_the_login_goes_to_no_other_server(serve):
    front, other = serve(), serve()
    other.needs_login = True
    Path("a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other.url}/a.ts\n#EXT-X-ENDLIST\n"
    )
    with pytest.raises(frcnn.FrcnnError, match="401"):
        positions_at(f"{front.url_with_login}/a.m3u8")
    assert set(other.requests) == {("/a.ts", None)}


TRUST_CASES = [
    ("good", "authority", True),
    ("camera", "camera", True),
    ("elsewhere", "elsewhere", True),
    ("elsewhere", "authority", False),
    ("stranger", "camera", False),
    ("stranger", None, False),
]


@pytest.mark.parametrize(("shown", "given", "is_trusted"), TRUST_CASES)
def test_a_cameras_own_certificate_is_trusted_under_any_name(shown, given, is_trusted, certificates, serve):
    write_hls()
    address = f"{serve(certificates[shown]).url}/a.m3u8"
    if is_trusted:
        assert positions_at(address, certificates[given]) == positions()
    else:
        with pytest.raises(frcnn.FrcnnError, match="its certificate is not trusted"):
            positions_at(address, certificates.get(given))


def test_the_command_and_python_take_a_certificate(certificates, serve, cli):
    write_clip("a.ts", PICTURES[:3])
    camera = certificates["camera"]
    address = f"{serve(camera).url}/a.ts"
    assert "--certificate" in cli("detect", address).err
    assert cli("detect", address, "--certificate", camera).out.count("1 red") == 3
    assert len(list(colour_detector().detect_video(address, certificate=camera))) == 3


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
@pytest.mark.parametrize(("shown", "given", "is_trusted"), TRUST_CASES)
def test_nothing_is_said_to_an_untrusted_camera(scheme, shown, given, is_trusted, certificates, monkeypatch):
    def listen():
        while listener.fileno() >= 0:
            with suppress(OSError), listener.accept()[0] as connection:
                heard.append(connection.recv(4096))

    monkeypatch.setenv("no_proxy", "*")
    heard, plain = [], socket.create_server(("127.0.0.1", 0))
    with tls_of(certificates[shown]).wrap_socket(plain, server_side=True) as listener:
        listener.settimeout(0.2)
        threading.Thread(target=listen, daemon=True).start()
        with pytest.raises(frcnn.FrcnnError) as error:  # since this server only listens
            positions_at(
                f"{scheme}://{LOGIN}127.0.0.1:{listener.getsockname()[1]}/a/b", certificates.get(given)
            )
    assert (any(heard), "is not trusted" in str(error.value)) == (is_trusted, not is_trusted)


def test_a_certificate_that_cannot_take_effect_is_refused(serve):
    Path("notes.pem").write_text("words")
    address = serve().url
    for scheme, file, cause in [
        ("http", "notes.pem", "only for rtsps, rtmps, https"),
        ("https", "notes.pem", "not in PEM format"),
        ("https", "absent.pem", "No such file"),
    ]:
        with pytest.raises(frcnn.FrcnnError, match=cause):
            positions_at(address.replace("http", scheme), file)
