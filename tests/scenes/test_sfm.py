"""Structure from motion, on views of a textured corner whose true cameras are known."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageFilter

from fastnerf.cli import main
from fastnerf.core.errors import UserError
from fastnerf.scenes import needs_poses
from fastnerf.scenes.sfm import estimate_poses
from fastnerf.scenes.video import extract_frames
from tests.scenes.corner import can, photograph, walk
from tests.scenes.writers import assert_names, look_at, noise, save, whole

pytest.importorskip("pycolmap")
POSES = walk(6)


def write_video(path, frames):
    writer = pytest.importorskip("imageio_ffmpeg").write_frames(str(path), (320, 240), fps=10, quality=9)
    writer.send(None)
    for frame in frames:
        writer.send(np.ascontiguousarray(frame))
    writer.close()


def assert_true_cameras(root, poses=POSES):
    """Distances between cameras are right up to one scale."""
    found, true = whole(root).cameras.poses[..., 3].numpy(), np.array(poses)[:, :3, 3]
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


def test_sides_that_look_alike_are_told_apart(tmp_path):
    angles = np.radians(np.arange(0, 250, 14))
    heights = 0.5 * (angles - 2) + 0.3 * np.sin(5 * angles)
    poses = [look_at([5 * np.cos(a), 5 * np.sin(a), z]) for a, z in zip(angles, heights)]
    for index, pose in enumerate(poses):
        save(tmp_path / "photos" / f"{index:02}.png", can(pose))
    assert not estimate_poses(tmp_path / "photos", tmp_path / "scene").unregistered
    assert_true_cameras(tmp_path / "scene", poses)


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


def test_frames_ignore_the_length_of_the_sound_and_hdr_keeps_its_colours(tmp_path):
    colours = np.random.default_rng(0).integers(20, 220, (3, 4, 3), dtype=np.uint8)
    write_video(tmp_path / "plain.mp4", [colours.repeat(80, axis=0).repeat(80, axis=1)] * 12)
    hlg = "zscale=min=470bg:tin=709:pin=709:m=2020_ncl:t=arib-std-b67:p=2020:npl=203,format=yuv420p10le"
    program = pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe()
    arguments = f"-v error -i plain.mp4 -f lavfi -i anullsrc=d=5 -vf {hlg} -color_trc arib-std-b67 phone.mov"
    subprocess.run([program, *arguments.split()], cwd=tmp_path, check=True)
    files = extract_frames(tmp_path / "phone.mov", tmp_path, 6)
    assert len(files) == 6
    np.testing.assert_allclose(np.asarray(Image.open(files[0]))[40::80, 40::80], colours, atol=12)


def test_turned_and_masked_photos_in_subfolders(tmp_path):
    """A patch that stands still in every frame is masked, as the room around a turntable is."""
    for index, pose in enumerate(POSES):
        picture, mask = photograph(pose), np.full((240, 320), 255, np.uint8)
        picture[:60, :100], mask[:60, :100] = noise(0, (25, 15)).repeat(4, 0).repeat(4, 1), 0
        exif, (tag, turns) = Image.Exif(), [(1, 0), (6, 1), (8, 3)][index % 3]
        exif[0x0112] = tag
        save(
            tmp_path / f"photos/day{index // 3}/{index % 3}.jpg",
            np.rot90(picture, turns),
            exif=exif,
            quality=95,
        )
        save(tmp_path / f"cut/day{index // 3}/{index % 3}.png", np.rot90(mask, turns))
    estimate_poses(tmp_path / "photos", tmp_path / "scene", masks=tmp_path / "cut")
    assert_true_cameras(tmp_path / "scene")
    split = whole(tmp_path / "scene")
    assert split.cameras.sizes.tolist() == [[320, 240]] * 6
    assert all(np.array_equal(split.mask(index), mask > 0) for index in range(6))
    model = pytest.importorskip("pycolmap").Reconstruction(tmp_path / "scene/sparse/0")
    features = np.array([point.xy for image in model.images.values() for point in image.points2D])
    assert len(features) > 1000 and not (features < [99, 59]).all(axis=1).any()


@pytest.mark.parametrize("first", [499, 460, 459, 200])
def test_all_of_a_long_unplaced_stretch_is_offered_to_the_model_in_bounded_time(first):
    from fastnerf.scenes.sfm_child import MAX_LEFT, bridging_pairs

    offered = sorted(b for a, b in bridging_pairs(list(range(first, 500)), 500) if a == 0)
    assert len(offered) <= MAX_LEFT and offered[0] == first
    assert np.diff([*offered, 500]).max() < (500 - first) / MAX_LEFT + 1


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
        ("empty", "new", "at least 3"),
        ("photos", "photos", "exists already"),
        ("bad.mp4", "new", "as a video"),
        ("photos/0.png", "new", "neither"),
    ],
)
def test_refusals(tmp_path, source, out, word):
    pytest.importorskip("imageio_ffmpeg")
    for index in range(3):
        save(tmp_path / "photos" / f"{index}.png", noise(index))
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.mp4").write_text("not a video")
    with pytest.raises(UserError, match=word):
        estimate_poses(tmp_path / source, tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.mp4", "empty", "photos"]
