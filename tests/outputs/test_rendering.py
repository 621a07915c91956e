import json
import sys
import tracemalloc

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

from fastnerf.core.errors import UserError
from fastnerf.outputs import camera_paths, writers
from fastnerf.outputs.metrics import to_bytes
from fastnerf.outputs.rendering import render
from tests.outputs.ball import KINDS, ball_run, true_depth


def picture(run, cameras, index):
    return to_bytes(run.render_view(cameras, index).rgb).numpy().astype(int)


@pytest.mark.parametrize("kind", KINDS)
def test_depth_is_in_the_scenes_units(kind, tmp_path):
    run = ball_run(kind, samples=256)
    render(run, tmp_path / "frames", "test", depth=True, opacity=True)
    assert len(list((tmp_path / "frames").iterdir())) == 3 * 4
    depth, truth = np.load(tmp_path / "frames/0002-depth.npy"), true_depth(run.cameras["test"], 2)
    on = np.isfinite(truth)
    assert on.sum() > 100 and np.abs(depth - truth)[on].max() < 0.5
    assert depth[0, 0] == 0 and np.isfinite(depth).all()
    opacity = iio.imread(tmp_path / "frames/0002-opacity.png")
    assert opacity[on].min() > 250 and not opacity[0, 0].any()
    brightness = iio.imread(tmp_path / "frames/0002-depth.png").sum(axis=2)
    assert np.corrcoef(brightness[on], truth[on])[0, 1] < -0.8 and brightness[0, 0] == 0
    assert (iio.imread(tmp_path / "frames/0002.png") == picture(run, run.cameras["test"], 2)).all()


def test_an_odd_sized_video_plays_without_ffmpeg_on_the_path(tmp_path, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("PATH", str(tmp_path))
    run = ball_run(samples=12)
    render(run, tmp_path / "a b.mp4", "test", frames=2, width=503, height=377, fps=12)
    meta = iio.immeta(tmp_path / "a b.mp4", plugin="FFMPEG")
    assert meta["codec"] == "h264" and meta["pix_fmt"].startswith("yuv420p") and meta["fps"] == 12
    assert "tv, bt709/bt709/iec61966-2-1" in meta["pix_fmt"]
    content = (tmp_path / "a b.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    video = iio.imread(tmp_path / "a b.mp4", plugin="FFMPEG")
    assert video.shape == (2, 378, 504, 3)
    cameras = camera_paths.framed(run.cameras["test"], run.cameras["test"].sizes.new_tensor([503, 377]))
    error = np.abs(video[1, :377, :503] - picture(run, cameras, 1))
    assert error.mean() < 1.5 and error[160:200, 200:260].mean() < 4


def test_a_gif_with_depth(tmp_path):
    run = ball_run()
    render(run, tmp_path / "a.gif", "test", fps=10, depth=True, opacity=True)
    assert {file.name for file in tmp_path.iterdir()} == {
        "a.gif",
        "a-depth.gif",
        "a-depth.npy",
        "a-opacity.gif",
    }
    with Image.open(tmp_path / "a.gif") as image:
        assert (image.n_frames, image.info["duration"], image.info["loop"]) == (3, 100, 0)
    for index, frame in enumerate(iio.imread(tmp_path / "a.gif")):
        assert np.abs(frame - picture(run, run.cameras["test"], index)).max() < 16
    depth = np.load(tmp_path / "a-depth.npy")
    assert (
        depth.shape == (3, 30, 40) and np.nanmax(np.abs(depth[2] - true_depth(run.cameras["test"], 2))) < 0.6
    )


def test_an_empty_field_has_finite_depth(tmp_path):
    render(ball_run(field=lambda points: 0 * points[..., 0]), tmp_path / "a.png", width=20, depth=True)
    assert iio.imread(tmp_path / "a.png").shape == (15, 20, 3)
    assert not np.load(tmp_path / "a-depth.npy").any() and not iio.imread(tmp_path / "a-depth.png").any()


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_encoders_keep_no_frames(name, tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    frame = np.random.default_rng(0).integers(0, 4, (128, 128, 3), np.uint8) * 80
    with getattr(writers, name[2:])(tmp_path / name, 30) as write:
        write(frame)
        tracemalloc.start()
        for _ in range(60):
            write(frame.copy())
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 5 * frame.nbytes


def test_a_saved_path_renders_the_same_views(tmp_path):
    run = ball_run()
    camera_paths.save(tmp_path / "path.json", run.cameras["test"])
    render(run, tmp_path / "same", tmp_path / "path.json")
    render(run, tmp_path / "more", str(tmp_path / "path.json"), frames=5)
    expected = picture(run, run.cameras["test"], 1)
    assert np.abs(iio.imread(tmp_path / "same/0001.png") - expected).max() <= 1
    assert np.abs(iio.imread(tmp_path / "more/0002.png") - expected).max() <= 1


def test_a_blender_path_takes_the_runs_size(tmp_path):
    run = ball_run()
    frames = [{"transform_matrix": [*pose, [0, 0, 0, 1]]} for pose in run.cameras["test"].poses.tolist()]
    (tmp_path / "path.json").write_text(
        json.dumps({"camera_angle_x": 2 * np.arctan(1 / 3), "frames": frames})
    )
    render(run, tmp_path / "frames", tmp_path / "path.json")
    assert np.abs(iio.imread(tmp_path / "frames/0002.png") - picture(run, run.cameras["test"], 2)).max() <= 1


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.avi", {}, r"\.mp4"),
        ("a.png", {"frames": 3}, "one frame"),
        ("a.gif", {"frames": 0}, "--frames"),
        ("a.gif", {"width": -4}, "--width"),
        ("a.gif", {"fps": float("nan")}, "--fps"),
        ("a.gif", {"path": "val"}, "train, test"),
        ("a.gif", {"path": "taken"}, "taken"),
        ("taken/a.gif", {}, "Cannot write"),
        ("taken", {}, "new or empty"),
        (".", {}, "new or empty"),
    ],
)
def test_bad_requests_fail_before_any_work(out, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text("{")
    with pytest.raises(UserError, match=message):
        render(ball_run(field=lambda _: pytest.fail("rendered")), out, **options)
    assert [file.name for file in tmp_path.iterdir()] == ["taken"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(UserError, match=r"pip install '\.\[video\]'"):
        render(ball_run(), tmp_path / "a.mp4")


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_an_interruption_leaves_the_old_file(name, tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    (tmp_path / name).write_text("old")
    run = ball_run()
    frames = [run.render_view(run.cameras["test"], 0)] * 2

    def two_frames(*_):
        if not frames:
            raise KeyboardInterrupt
        return frames.pop()

    run.render_view = two_frames
    with pytest.raises(KeyboardInterrupt):
        render(run, tmp_path / name, opacity=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
