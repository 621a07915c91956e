import shutil

import pytest

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.outputs.inspection import inspect
from fastnerf.outputs.rendering import render
from fastnerf.scenes import sfm
from tests.outputs.ball import ball_run


def assert_kept(photo, write):
    before = photo.read_bytes()
    with pytest.raises(UserError, match="would replace"):
        write(photo)
    assert photo.read_bytes() == before


def test_a_scenes_photo_is_never_replaced(scene, tmp_path):
    run, moved = ball_run(samples=4), shutil.copytree(scene, tmp_path / "moved")
    run.scene = tmp_path / "gone"
    assert_kept(moved / "test/r_1.png", lambda file: render(run, file))
    assert_kept(moved / "train/r_0.png", lambda file: inspect(None, SceneConfig(), file))

    outside = (moved / "train/r_2.png").rename(tmp_path / "a-depth.png")
    (moved / "train/r_2.png").symlink_to(outside)
    run.scene = moved
    assert_kept(outside, lambda file: inspect(moved, SceneConfig(), file))
    assert_kept(outside, lambda _: render(run, tmp_path / "a.png", depth=True))
    assert not (tmp_path / "a.png").exists()


def test_nor_what_poses_were_found_for(scene, tmp_path):
    run, photos, video = (
        ball_run(samples=4),
        shutil.copytree(scene / "train", tmp_path / "a"),
        tmp_path / "a.mp4",
    )
    video.write_bytes(b"a walk round a statue")
    for source, file in [(photos, photos / "r_0.png"), (video, video)]:
        run.scene = tmp_path / "run/scene" / sfm.fingerprint(source)
        assert_kept(file, lambda file: render(run, file))


def test_earlier_outputs_are_replaced_even_in_the_scene(scene, tmp_path):
    run = ball_run(samples=4)
    run.scene = shutil.copytree(scene, tmp_path / "scene")
    out = run.scene / "picture.png"
    inspect(run.scene, SceneConfig(), out)
    drawing = out.read_bytes()
    render(run, out)
    assert out.read_bytes() != drawing
    inspect(run.scene, SceneConfig(), out)
    assert out.read_bytes() == drawing
