import json
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import frcnn
from clips import RED, colour_detector, picture_of, write_colour_bars
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend
from frcnn.video.files import open_video

RATE = Fraction(30_000, 1001)


@pytest.fixture
def photo(shapes, detector):
    return next(
        Image.open(path) for path in sorted((shapes / "test").glob("*.png")) if len(detector.detect(path)) > 1
    )


def write_video(path, photo, degrees=0):
    """Ten frames that a player shows as the photo, by turning them counterclockwise."""
    stored = photo.rotate(-degrees, expand=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", RATE, options={"crf": "5"})
        stream.codec_context.width, stream.codec_context.height = stored.size
        stream.set_display_rotation(degrees)
        for _ in range(10):
            container.mux(stream.encode(av.VideoFrame.from_image(stored)))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("degrees", [0, 90, -90, 180])
def test_frames_are_found_upright_with_their_times_and_drawn_at_their_rate(
    degrees, photo, detector, run, cli, tmp_path
):
    video = write_video(tmp_path / "clip.mov", photo, degrees)
    done = cli("detect", video, "--model", run, "--json", "--every", 4, "--out", tmp_path / "out")
    lines = list(map(json.loads, done.out.splitlines()))
    assert [(line["frame"], line["time"]) for line in lines] == [
        (n, pytest.approx(n / RATE, abs=1e-5)) for n in (0, 4, 8)
    ]
    expected = sorted(detector.detect(photo).boxes.tolist())
    assert np.array(sorted(entry["box"] for entry in lines[-1]["detections"])) == pytest.approx(
        np.array(expected), abs=4
    )
    with av.open(str(tmp_path / "out/clip.mov.mp4")) as container:
        frames = list(container.decode(video=0))
        assert container.streams.video[0].average_rate == RATE
    assert [frame.time for frame in frames] == pytest.approx([n / RATE for n in range(10)])
    assert (frames[9].to_image().size, frames[9].rotation) == (photo.size, 0)
    assert (abs(np.asarray(frames[9].to_image(), int) - photo).max(axis=2) > 100).sum() > 100


def test_a_broken_video_is_named_and_the_rest_go_on(photo, run, cli, tmp_path):
    (tmp_path / "a.mp4").write_text("no video")
    write_video(tmp_path / "b.mp4", photo)
    done = cli("detect", tmp_path, "--model", run)
    assert (done.status, done.out.count("b.mp4 at ")) == (1, 10)
    assert "a.mp4 cannot be read as a video" in done.err


def test_without_the_extra_the_message_says_how_to_add_it(photo, run, cli, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", photo)
    monkeypatch.delitem(sys.modules, "frcnn.video.files")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[all]'" in cli("detect", video, "--model", run).err


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(x, 0, 0, y) for x in (1, -1) for y in (1, -1)] + [(0, x, y, 0) for x in (1, -1) for y in (1, -1)],
)
def test_each_display_matrix_is_followed_and_wide_pixels_turn_with_it(a, b, c, d, tmp_path):
    """By the MP4 standard, the point (x, y) is shown at (ax + cy, bx + dy)."""
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("h264", 25)
        stream.codec_context.width, stream.codec_context.height = 192, 128
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_matrix([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30])
        container.mux(stream.encode(av.VideoFrame.from_ndarray(picture_of((RED, 96 + 60, 64 + 30)))))
        container.mux(stream.encode(None))
    (found,) = colour_detector().detect_video(tmp_path / "a.mp4")
    assert (found.width, found.height) == ((384, 128) if a else (128, 384))
    from_centre = found.boxes[0].reshape(2, 2).mean(axis=0) - (found.width / 2, found.height / 2)
    assert from_centre == pytest.approx([a * 120 + c * 30, b * 120 + d * 30], abs=3)


def test_bt709_is_read_as_such_and_the_copy_says_what_it_is(detector, tmp_path):
    list(detector.detect_video(write_colour_bars(tmp_path / "in.mp4", 3), 1, out=tmp_path / "out.mp4"))
    with av.open(str(tmp_path / "out.mp4")) as container:
        codec, frame = container.streams.video[0].codec_context, next(container.decode(video=0))
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    assert [np.frombuffer(plane, np.uint8)[0] for plane in frame.planes] == pytest.approx(
        [63, 102, 240], abs=2
    )
    with open_video(tmp_path / "in.mp4") as video:
        assert next(video.frames(1)).picture.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)


def test_an_anamorphic_clip_keeps_the_shape_that_a_player_shows(detector, tmp_path):
    video = write_colour_bars(tmp_path / "in.mp4", 2, pixel_aspect=Fraction(3, 2))
    assert {
        (found.width, found.height) for found in detector.detect_video(video, out=tmp_path / "out.mp4")
    } == {(96, 48)}
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert next(container.decode(video=0)).to_image().size == (96, 48)


def test_a_title_in_latin_1_does_no_harm(detector, tmp_path):
    video = write_colour_bars(tmp_path / "in.mkv", 2, title="cafX")
    video.write_bytes(video.read_bytes().replace(b"cafX", "café".encode("latin-1")))
    assert len(list(detector.detect_video(video))) == 2


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def test_a_damaged_packet_costs_its_own_frame_and_the_copy_is_kept(detector, tmp_path, caplog):
    video = write_colour_bars(tmp_path / "in.mp4", 10)
    (start, size), content = packet_spans(video)[4], bytearray(video.read_bytes())
    content[start : start + size] = b"\xff" * size
    video.write_bytes(content)
    times = [found.time for found in detector.detect_video(video, out=tmp_path / "out.mp4")]
    assert times == pytest.approx([0, 0.1, 0.2, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9])
    assert len(packet_spans(tmp_path / "out.mp4")) == 9
    assert "1 damaged packet" in caplog.text


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_half_a_video_is_not_taken_for_the_whole(suffix, detector, tmp_path, caplog):
    video = write_colour_bars(tmp_path / f"in{suffix}", codec="mpeg4")
    assert len(list(detector.detect_video(video, every=10))) == 3
    assert not caplog.text
    video.write_bytes(video.read_bytes()[: packet_spans(video)[15][0]])
    assert len(list(detector.detect_video(video, every=10))) == 2
    assert "of its 3.0 seconds" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "said"), [(".mkv", "lacks frames"), (".ts", "lacks frames"), (".avi", "ends after")]
)
def test_a_stretch_that_the_container_passes_over_is_not_lost_in_silence(suffix, said, tmp_path, caplog):
    def frame_count():
        with open_video(path) as video:
            return len(list(video.frames(1)))

    path = write_colour_bars(tmp_path / f"in{suffix}", 120, "h264" if suffix == ".ts" else "mpeg4")
    assert (frame_count(), caplog.text) == (120, "")
    spans, content = packet_spans(path), bytearray(path.read_bytes())
    content[spans[40][0] : spans[45][0]] = bytes(spans[45][0] - spans[40][0])
    path.write_bytes(content)
    assert frame_count() < 120
    assert said in caplog.text


@pytest.mark.parametrize("drawing", [False, True])
def test_frames_go_to_a_gpu_in_batches(drawing, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "inference_batch_size", 4)
    sizes, detect = [], TorchBackend.detect
    monkeypatch.setattr(
        TorchBackend, "detect", lambda *given: (sizes.append(len(given[1])), detect(*given))[1]
    )
    video, out = write_colour_bars(tmp_path / "in.mp4", 20), tmp_path / "out.mp4" if drawing else None
    assert [found.frame for found in frcnn.load(run).detect_video(video, every=2, out=out)] == list(
        range(0, 20, 2)
    )
    assert sizes == [4, 4, 2]
    assert not drawing or len(packet_spans(out)) == 20
