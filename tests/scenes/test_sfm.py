"""Structure from motion, on views of a textured corner whose true cameras are known."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from fastnerf.cli import main
from fastnerf.core.errors import UserError
from fastnerf.scenes import needs_poses
from fastnerf.scenes.sfm import estimate_poses
from fastnerf.scenes.video import extract_frames
from tests.scenes.corner import photograph, walk
from tests.scenes.writers import assert_names, noise, save, whole

pytest.importorskip("pycolmap")
POSES = walk(6)


def write_video(path, frames):
    writer = pytest.importorskip("imageio_ffmpeg").write_frames(str(path), (320, 240), fps=10, quality=9)
    writer.send(None)
    for frame in frames:
        writer.send(np.ascontiguousarray(frame))
    writer.close()


def assert_true_cameras(root):
    """Distances between cameras are right up to one scale."""
    found, true = whole(root).cameras.poses[..., 3].numpy(), np.array(POSES)[:, :3, 3]
    found, true = (np.linalg.norm(x[:, None] - x, axis=2) for x in (found, true))
    np.testing.assert_allclose(found / found.max(), true / true.max(), atol=0.03)


def test_photos_become_a_scene_that_can_move(tmp_path, capsys):
    photos = tmp_path / "my photos"
    for index, pose in enumerate(POSES):
        save(photos / f"shot {index}.{'webp' if index == 2 else 'jpg'}", photograph(pose), quality=95)
    save(photos / "lens cap.jpg", np.zeros((100, 100, 3), np.uint8))
    before = sorted(photos.iterdir())
    main(["poses", str(photos), "--out", str(tmp_path / "scene")])
    assert_names(
        capsys.readouterr().err, "Registered 6/7", "Not registered: lens cap.jpg", "Finding features"
    )
    assert sorted(photos.iterdir()) == before
    shutil.rmtree(photos)
    moved = (tmp_path / "scene").rename(tmp_path / "moved")
    assert_true_cameras(moved)
    assert json.loads((moved / "registration.json").read_text())["unregistered"] == ["lens cap.jpg"]


def test_a_video_gives_its_sharpest_frames(tmp_path):
    frames = []
    for pose in POSES:
        sharp = Image.fromarray(photograph(pose))
        frames += [
            sharp.filter(ImageFilter.GaussianBlur(3)),
            sharp,
            sharp.filter(ImageFilter.GaussianBlur(2)),
        ]
    write_video(tmp_path / "-walk 1.MP4", frames)
    assert needs_poses(tmp_path / "-walk 1.MP4")
    report = estimate_poses(tmp_path / "-walk 1.MP4", tmp_path / "scene", frames=6)
    assert report.registered == [f"frame_{index:07}.jpg" for index in range(1, 18, 3)]
    assert_true_cameras(tmp_path / "scene")


def test_a_short_video_gives_every_frame(tmp_path):
    write_video(tmp_path / "a.mp4", [photograph(pose) for pose in POSES])
    assert len(extract_frames(tmp_path / "a.mp4", tmp_path, 100)) == 6


def test_unrelated_photos_leave_no_scene(tmp_path):
    for index in range(4):
        save(tmp_path / "photos" / f"{index}.png", noise(index, (64, 64)))
    with pytest.raises(UserError, match=r"0/4.*overlap"):
        estimate_poses(tmp_path / "photos", tmp_path / "scene")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


@pytest.mark.parametrize(
    ("source", "out", "word"),
    [
        ("absent", "new", "does not exist"),
        (".", "new", "at least 3"),
        ("photos", "photos", "exists already"),
        ("bad.mp4", "new", "as a video"),
        ("photos/0.png", "new", "neither"),
    ],
)
def test_refusals(tmp_path, source, out, word):
    pytest.importorskip("imageio_ffmpeg")
    for index in range(3):
        save(tmp_path / "photos" / f"{index}.png", noise(index))
    (tmp_path / "bad.mp4").write_text("not a video")
    with pytest.raises(UserError, match=word):
        estimate_poses(tmp_path / source, tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.mp4", "photos"]
