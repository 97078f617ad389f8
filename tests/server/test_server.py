import io
import signal
import socket
import subprocess
import sys
import threading
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from PIL import Image, ImageColor

import frcnn
from frcnn.config.spec import InputSpec
from frcnn.server.batching import Batcher
from frcnn.structures.shapes import Polygons
from serving import LIMITS, Scripted, serving

CAT_AND_DOG = Scripted(["cat", "dog"], [(0, 0.6, (0, 0, 1, 1)), (1, 0.4, (0, 0, 1, 1))])


@pytest.fixture(scope="module")
def client(detector):
    with serving(detector) as client:
        yield client


@pytest.fixture(scope="module")
def photos(shapes):
    return sorted((shapes / "test").glob("*.png"))


def flat_png(side):
    Image.new("1", (side, side)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_a_body_and_a_form_give_what_the_command_prints(client, detector, photos):
    expected = detector.detect(photos[0], 0.01, classes=["disc", "wedge"], max_detections=3).to_dict()
    query = {"threshold": 0.01, "classes": ["disc", "wedge"], "max_detections": 3}
    assert client.post("/detect", content=photos[0].read_bytes(), params=query).json() == expected | {
        "image": None
    }
    form = {"file": ("é.png", photos[0].read_bytes())}
    assert client.post("/detect", files=form, params=query).json() == expected | {"image": "é.png"}


def test_the_other_routes(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/model").json()["classes"] == ["disc", "block", "wedge"]
    assert {"413", "503"} < client.get("/openapi.json").json()["paths"]["/detect"]["post"]["responses"].keys()


def test_a_path_is_not_opened(client, photos):
    for upload in (
        {"content": str(photos[0])},
        {"json": {"image": str(photos[0])}},
        {"data": {"file": str(photos[0])}},
    ):
        assert client.post("/detect", **upload).status_code == 400


def test_many_clients_each_get_their_own_answer_or_a_clean_refusal(client, detector, photos):
    cases = [
        ({"content": path.read_bytes()}, 200, detector.detect(path, 0.1).to_dict()["detections"])
        for path in photos
    ]
    cases += [
        ({"content": b""}, 400, "the upload is empty"),
        ({"files": {"file": ("notes.txt", b"words")}}, 400, "notes.txt is not an image"),
        ({"content": photos[0].read_bytes()[:900]}, 400, "truncated"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=x"}},
            400,
            "part of a form",
        ),
        ({"content": bytes(3_000_000)}, 413, "200,000 bytes; frcnn serve --max-megabytes"),
        ({"content": [bytes(50_000)] * 9}, 413, "200,000 bytes; frcnn serve --max-megabytes"),
        ({"content": flat_png(1001)}, 413, "1,000,000 pixels; frcnn serve --max-megapixels"),
        ({"content": flat_png(9), "params": {"classes": "dog"}}, 400, "no class 'dog'"),
    ]

    def ask(case):
        upload, status, expected = case
        while (
            answer := client.post("/detect", **{"params": {"threshold": 0.1}, **upload})
        ).status_code == 503:
            time.sleep(int(answer.headers["retry-after"]))
        assert answer.status_code == status
        assert (
            answer.json()["detections"] == expected if status == 200 else expected in answer.json()["detail"]
        )

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(ask, cases * 2))


def test_a_full_queue_refuses_at_once_and_then_recovers(detector):
    class Held(frcnn.Detector):
        released = threading.Event()

        def detect_many(self, *given, **options):
            self.released.wait(60)
            return detector.detect_many(*given, **options)

    with serving(Held(CAT_AND_DOG)) as client, ThreadPoolExecutor(7) as pool:
        answers = [pool.submit(client.post, "/detect", content=flat_png(9)) for _ in range(7)]
        while sum(answer.done() for answer in answers) < 3:
            time.sleep(0.01)
        assert client.get("/health").status_code == 200
        Held.released.set()
        outcomes = sorted(
            (response.status_code, response.headers.get("retry-after"))
            for response in (answer.result() for answer in answers)
        )
        assert outcomes == [(200, None)] * 4 + [(503, "1")] * 3
        assert client.post("/detect", content=flat_png(9)).status_code == 200


@pytest.fixture(scope="module")
def scripted():
    with serving(frcnn.Detector(CAT_AND_DOG)) as client:
        yield client


def test_the_best_thresholds_are_the_models_own():
    whole = (0, 0, 1, 1)
    objects = [(0, 0.7, whole), (1, 0.3, whole), (2, 0.6, whole), (2, 0.4, whole)]
    backend = Scripted(["cat", "dog", "fox"], objects, {"cat": 0.8, "dog": 0.2})
    with serving(frcnn.Detector(backend)) as client:
        assert client.get("/model").json()["best_thresholds"] == {"cat": 0.8, "dog": 0.2, "fox": 0.5}
        found = client.post("/detect?threshold=best", content=flat_png(9)).json()["detections"]
    assert [(one["class"], round(one["score"], 2)) for one in found] == [("fox", 0.6), ("dog", 0.3)]


def test_a_threshold_that_cannot_be_used_is_refused(scripted):
    assert scripted.get("/model").json()["best_thresholds"] is None
    answer = scripted.post("/detect?threshold=best", content=flat_png(9))
    assert answer.status_code == 400
    assert "stores no best thresholds" in answer.json()["detail"]
    for text in ("worst", "1.5", "-1", "nan"):
        assert scripted.post("/detect", content=flat_png(9), params={"threshold": text}).status_code == 422


def test_the_colours_are_those_of_a_drawing(scripted):
    image, colours = Image.new("RGB", (200, 200)), scripted.get("/model").json()["colours"]
    for name, colour in zip(CAT_AND_DOG.classes, colours, strict=True):
        found = frcnn.Detector(CAT_AND_DOG).detect(image, 0.1, classes=[name])
        assert frcnn.draw(image, found).getpixel((0, 100)) == ImageColor.getrgb(colour)


@pytest.mark.parametrize(
    ("meant", "keys"),
    [
        ("threshold", ["treshold", "THRESHOLD", "thresh", "thr", "conf", "score", "score_threshold"]),
        ("classes", ["class", "clases", "classes[]", "label"]),
        ("max_detections", ["max-detections", "maxDetections", "max_det", "topk"]),
    ],
)
def test_a_mistyped_query_key_is_refused(scripted, meant, keys):
    for key in keys:
        answer = scripted.post("/detect", content=flat_png(9), params={"_": 1, key: 1})
        assert answer.status_code == 400
        assert answer.json() == {"detail": f"there is no query key '{key}'; did you mean {meant}?"}


def test_a_query_key_that_is_someone_elses_is_named_and_not_refused(scripted, caplog):
    plain = scripted.post("/detect", content=flat_png(9)).json()
    assert plain.keys() == {"image", "width", "height", "detections"}
    query = dict.fromkeys(["_", "t", "api_key", "token", "cache", "source", "version", "%s\n"], "secret")
    warnings = [
        f"the query key {key!r} is ignored; the keys are threshold, classes, max_detections, masks, preview"
        for key in query
    ]
    for _ in range(2):
        answer = scripted.post("/detect", content=flat_png(9), params=query)
        assert answer.json() == plain | {"warnings": warnings}
    assert caplog.messages == warnings


def test_the_warnings_of_a_query_are_few_and_short(scripted):
    query = {f"{number}{'x' * 200}": 1 for number in range(50)}
    *named, rest = scripted.post("/detect", content=flat_png(9), params=query).json()["warnings"]
    assert (len(named), rest) == (10, "40 more query keys are ignored")
    assert max(map(len, named)) < 150


def test_no_key_of_the_schema_is_called_unknown(scripted):
    query = {"threshold": 0.1, "classes": "cat", "max_detections": 5, "masks": False, "preview": False}
    parameters = scripted.get("/openapi.json").json()["paths"]["/detect"]["post"]["parameters"]
    assert {parameter["name"] for parameter in parameters} == query.keys()
    assert "warnings" not in scripted.post("/detect", content=flat_png(9), params=query).json()


@pytest.mark.parametrize(
    ("size", "expected"), [((30, 20), (30, 20)), ((4000, 100), (2000, 50)), ((1, 70_000), (1, 2000))]
)
def test_a_preview_is_never_vast(scripted, size, expected):
    Image.new("1", size).save(data := io.BytesIO(), "PNG")
    answer = scripted.post("/detect?preview=true", content=data.getvalue()).json()
    assert (answer["width"], answer["height"]) == size
    assert Image.open(io.BytesIO(b64decode(answer["preview"]["picture"].partition(",")[2]))).size == expected


def test_an_address_is_not_opened(scripted):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png"
        for upload in ({"content": address}, {"json": {"url": address}}, {"params": {"url": address}}):
            assert scripted.post("/detect", **upload).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_vast_cap_on_detections_is_the_clients_mistake(client, photos):
    assert (
        client.post("/detect", content=photos[0].read_bytes(), params={"max_detections": 10**20}).status_code
        == 422
    )


def upload_to(port, body, length=None):
    """Returns the connection. The upload stalls if `length` promises more than the body."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST /detect HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def let_the_server_catch_up(client):
    for _ in range(3):
        client.get("/health")


def test_requests_that_wait_for_a_gpu_share_a_batch_and_each_gets_its_own_answer():
    batches = []
    released = threading.Event()

    class Held(frcnn.Detector):
        def detect_many(self, images, **options):
            batches.append(len(images))
            released.wait(60)
            return super().detect_many(images, **options)

    batcher = Batcher()
    held = Held(CAT_AND_DOG)
    with ThreadPoolExecutor(6) as pool:
        answers = {}
        for width, classes in enumerate([None, None, ["cat"], None, ["emu"], None], 10):
            answers[width] = pool.submit(batcher.detect, held, Image.new("RGB", (width, 9)), classes=classes)
            while not batches or len(batcher._waiting) < width - 10:
                time.sleep(0.001)
        released.set()
    assert sorted(batches) == [1, 1, 1, 3]
    assert "emu" in str(answers.pop(14).exception())
    assert [answer.result().width for answer in answers.values()] == list(answers)
    assert set(answers[12].result().names) == {"cat"}


def test_a_request_whose_client_has_left_gives_up_its_place_and_is_not_worked_on():
    widths, released = [], threading.Event()

    class Held(frcnn.Detector):
        def detect_many(self, images, *given, **options):
            widths.extend(image.width for image in images)
            released.wait(60)
            return super().detect_many(images, *given, **options)

    with serving(Held(CAT_AND_DOG)) as client:
        for side in range(10, 20):
            with upload_to(client.base_url.port, flat_png(side)):
                let_the_server_catch_up(client)
        with upload_to(client.base_url.port, flat_png(20)) as patient:
            let_the_server_catch_up(client)
            released.set()
            assert patient.recv(100).startswith(b"HTTP/1.1 200")
    assert widths == [10, 20]


@pytest.mark.parametrize("sent", [2, LIMITS.max_bytes - 1])
def test_stalled_uploads_keep_nobody_out(sent, scripted):
    with ExitStack() as stack:
        stalled = []
        for _ in range(4 * LIMITS.queue):
            upload = upload_to(scripted.base_url.port, bytes(sent), LIMITS.max_bytes)
            stalled.append(stack.enter_context(upload))
            let_the_server_catch_up(scripted)
        assert scripted.post("/detect", content=flat_png(9)).status_code == 200
        if sent > 2:  # they cannot all be held in memory, so the stalest is refused
            stalled[0].sendall(b"0")
            assert stalled[0].recv(100).startswith(b"HTTP/1.1 503")


def test_masks_are_left_out_on_request_and_refused_where_there_are_none(scripted):
    class Masking(Scripted):
        gives_masks = True

        def detect(self, pixels, selection, proposals):
            (found,) = super().detect(pixels, selection, proposals)
            triangle = Polygons.of([0, 0, 64, 0, 0, 64])
            return [replace(found, shapes=(triangle,) if selection.max_masks else None)]

    with serving(frcnn.Detector(Masking(["cat"], [(0, 0.9, (0, 0, 1, 1))]))) as client:
        for query, has_mask in [("", True), ("?masks=false", False), ("?masks=true", True)]:
            answer = client.post(f"/detect{query}", content=flat_png(9)).json()
            assert ("mask" in answer["detections"][0], "warnings" in answer) == (has_mask, False)
    assert scripted.post("/detect?masks=true", content=flat_png(9)).status_code == 400


def test_a_deep_upload_is_scaled_as_the_models_training_images_were():
    class Thermal(Scripted):
        input = InputSpec(long_side=64, pixel_range=(7500, 7700))

        def detect(self, pixels, selection, proposals):
            seen.append((pixels.min(), pixels.max()))
            return super().detect(pixels, selection, proposals)

    seen = []
    image = Image.new("I;16", (64, 64), 7500)
    image.paste(Image.new("I;16", (20, 20), 7600))
    image.save(content := io.BytesIO(), "PNG")
    with serving(frcnn.Detector(Thermal(["warm"], [(0, 0.9, (0, 0, 1, 1))]))) as client:
        client.post("/detect", content=content.getvalue())
    assert seen == [(0, 128)]


ENDLESS_SERVER = """
import time
import frcnn.cli.serve
from frcnn.cli.options import ModelOptions
from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Backend
from frcnn.inference.detector import Detector

class Endless(Backend):
    classes, input, batch_size, gives_masks, threshold = ("cat",), InputSpec(), 1, False, 0.5

    def detect(self, *_):
        print("working", flush=True)
        time.sleep(600)

ModelOptions.load = lambda _: Detector(Endless())
frcnn.cli.serve._SHUTDOWN_SECONDS = 0.2
frcnn.cli.main()
"""


@pytest.mark.slow
def test_ctrl_c_ends_the_server_despite_a_long_job_and_a_stalled_upload():
    command = [sys.executable, "-c", ENDLESS_SERVER, "serve", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            with upload_to(port, b"ab", 999) as stalled, upload_to(port, flat_png(9)) as waiting:
                assert server.stdout.readline() == "working\n"
                server.send_signal(signal.SIGINT)
                # The server answers as it leaves. Waiting for the upload to time out would give 408.
                assert stalled.recv(100).startswith(b"HTTP/1.1 503")
                assert waiting.recv(100).startswith(b"HTTP/1.1 503")
            assert "Traceback" not in server.communicate(timeout=20)[1]
            assert server.returncode == 130
        finally:
            server.kill()


def test_classes_and_thresholds_are_listed_as_on_the_command_line():
    names = ["car", "bus", "van", "cup, glass"]
    with serving(
        frcnn.Detector(Scripted(names, [(n, 0.9 - n / 10, (0, 0, 1, 1)) for n in range(4)]))
    ) as client:
        for query, expected in [
            ("classes=car,bus", names[:2]),
            ("classes=car, van&classes=cup, glass", ["car", "van", "cup, glass"]),
            ("classes=", names),
            ("threshold=car=0.95", names[1:]),
            ("threshold=0.85,van=0.1", ["car", "van"]),
        ]:
            found = client.post(f"/detect?{query}", content=flat_png(9)).json()["detections"]
            assert [one["class"] for one in found] == expected
        for query, cause in [("classes=car,cow", "no class 'cow'"), ("threshold=car=9", "between 0 and 1")]:
            assert cause in client.post(f"/detect?{query}", content=flat_png(9)).json()["detail"]


@pytest.mark.parametrize("text", ["P1 is a part", "P2 4 4 9 pages", "P6\n", "Pf test", "BMW für 2\r\n" * 9])
def test_text_that_starts_like_an_image_is_no_image(scripted, text):
    answer = scripted.post("/detect", content=text.encode("cp1252"))
    assert answer.json() == {"detail": "the upload is not an image"}
