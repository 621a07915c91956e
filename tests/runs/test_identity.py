"""A run knows its scene by content, and notices damage to its own files."""

import json
import os
import shutil
import sys
from dataclasses import replace

import imageio.v3 as iio
import pytest
import torch

import fastnerf
from fastnerf import UserError
from fastnerf.runs import format as runs
from fastnerf.runs.identity import same_cameras
from fastnerf.scenes import sfm
from tests.training.test_runs import FAST, contents


@pytest.fixture
def copy(scene, tmp_path):
    return shutil.copytree(scene, tmp_path / "copy")


def paint(path):
    pixels = iio.imread(path)
    pixels[0, 0, 0] ^= 1
    iio.imwrite(path, pixels)


def refusals(run, scene):
    before = contents(run)
    with pytest.raises(UserError) as scoring:
        fastnerf.evaluate(fastnerf.load(run), scene=scene)
    with pytest.raises(UserError) as resuming:
        fastnerf.fit(scene, run, resume=True, steps=4, **FAST)
    assert contents(run) == before
    return str(scoring.value), str(resuming.value)


def test_a_copy_is_the_same_scene(run, copy):
    assert fastnerf.evaluate(fastnerf.load(run), scene=copy).views
    assert fastnerf.fit(copy, run, resume=True, steps=4, **FAST).step == 4


def test_other_images_under_the_same_cameras(run, copy):
    paint(copy / "train/r_2.png")
    assert all("r_2" in message and "changed" in message for message in refusals(run, copy))
    for path in set(copy.glob("train/*.png")) - {copy / "train/r_2.png"}:
        paint(path)
    assert all("other images" in message for message in refusals(run, copy))


def test_an_edited_held_out_photo_stops_only_its_score(run, copy):
    paint(copy / "test/r_0.png")
    with pytest.raises(UserError, match=r"r_0\S* changed"):
        fastnerf.evaluate(fastnerf.load(run), scene=copy)
    assert fastnerf.evaluate(fastnerf.load(run), split="val", scene=copy).views
    assert fastnerf.fit(copy, run, resume=True, **FAST).step == 3


@pytest.mark.parametrize("lost", ["r_0", "r_3"], ids=["held out", "trained on"])
def test_a_deleted_photo_is_named_though_the_split_shifts(copy, tmp_path, lost):
    for name in ("test", "val"):
        (copy / f"transforms_{name}.json").unlink()
    (copy / "transforms_train.json").rename(copy / "transforms.json")
    run = fastnerf.fit(copy, tmp_path / "run", steps=1, **FAST).folder
    (copy / f"train/{lost}.png").unlink()
    assert all(lost in message.partition("lacks")[2] for message in refusals(run, copy))


def test_cameras_are_compared_at_their_own_scale(scene):
    cameras = fastnerf.load_scene(scene).splits["train"].cameras

    def moved(*shift):
        poses = cameras.poses.clone()
        poses[..., 3] += torch.tensor(shift, dtype=torch.float64)
        return replace(cameras, poses=poses)

    assert same_cameras(moved(5e5, 4.5e6, 0), moved(5e5, 4.5e6 + 1e-8, 0))
    assert not same_cameras(moved(5e5, 4.5e6, 0), moved(5e5, 4.5e6 + 0.01, 0))
    assert not same_cameras(cameras, replace(cameras, distortion=torch.full((len(cameras), 10), 0.1)))


def test_plain_photos_edited_at_the_same_size_are_posed_again(scene, tmp_path, monkeypatch):
    posed, photos = [], tmp_path / "photos"
    photos.mkdir()
    for path in scene.glob("train/*.png"):
        iio.imwrite(photos / f"{path.stem}.bmp", iio.imread(path)[..., :3])
    monkeypatch.setattr(
        sfm, "estimate_poses", lambda source, out, masks: posed.append(shutil.copytree(scene, out))
    )
    fastnerf.fit(photos, tmp_path / "run", steps=1, **FAST)
    paint(photos / "r_1.bmp")
    with pytest.raises(UserError, match=r"r_1\.bmp changed"):
        fastnerf.fit(photos, tmp_path / "run", steps=2, resume=True, **FAST)
    for _ in range(2):
        fastnerf.fit(photos, tmp_path / "run", steps=1, overwrite=True, **FAST)
    assert len(posed) == 2 and fastnerf.load(tmp_path / "run").scene == posed[1]


@pytest.mark.parametrize("name", [runs.MODEL, runs.RESUME])
def test_overwritten_bytes_are_noticed(scene, run, name):
    sound = contents(run)
    with (run / name).open("r+b") as file:
        file.seek(len(sound[name]) // 2)
        file.write(b"\1" * 4096)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        fastnerf.load(run) if name == runs.MODEL else fastnerf.fit(scene, run, resume=True, steps=4, **FAST)
    if name == runs.MODEL:
        assert fastnerf.fit(scene, run, resume=True, **FAST).step == 3  # as the message advises


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield (*path, key)
            yield from leaves(child, (*path, key))


def test_any_hand_edit_of_the_manifest_works_or_gets_one_error(scene, tmp_path):
    fastnerf.fit(scene, tmp_path, method="diver32", grid=8, steps=1, train_views=1, **FAST)
    text, refused = (tmp_path / runs.MANIFEST).read_text(), set()
    for *parents, key in leaves(json.loads(text)):
        for value in (None, 0, -1, "text", [], float("nan"), 1e300, "deleted"):
            content = holder = json.loads(text)
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            if value == "deleted":
                del holder[key]
            (tmp_path / runs.MANIFEST).write_text(json.dumps(content))
            try:
                run = fastnerf.load(tmp_path, "cpu")
                assert run.render_rays([0, 0, 4], [0, 0, -1]).rgb.isfinite().all(), (parents, key, value)
            except UserError as error:
                assert runs.MANIFEST in str(error) or key == "format"
                refused.add((key, repr(value)))
    assert {("grid", "None"), ("scale", "0"), ("scale", "'deleted'"), ("kind", "'text'")} <= refused


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf_8(scene, tmp_path, caplog):
    caplog.set_level("ERROR", "fastnerf")  # pytest's workers cannot report a log line with such a name
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree(scene, folder / "toy")
    with pytest.raises(UserError, match=r"(?i)tensorboard"):
        fastnerf.fit(folder / "toy", folder / "run", steps=1, tensorboard=True, **FAST)
    for steps in (1, 2):
        fastnerf.fit(folder / "toy", folder / "run", steps=steps, resume=True, **FAST)
    assert fastnerf.evaluate(fastnerf.load(folder / "run")).views


def test_files_are_as_readable_as_any_other(run, trained):
    assert len({(trained / name).stat().st_mode for name in (runs.MODEL, runs.MANIFEST)}) == 1
