"""Ordinary variations that load the same."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.scenes import load_scene
from tests.scenes.writers import (
    FOCAL,
    Shoot,
    assert_is,
    assert_names,
    assert_refused,
    edit,
    noise,
    ring,
    save,
    whole,
)


@pytest.mark.parametrize(
    "pattern",
    [
        "images/{}",
        "./images/{}.png",
        "images/{}.jpg",
        ".\\images\\{}.png",
        "ROOT/images/{}.png",
        "../scene/images/{}",
    ],
)
def test_spellings_of_a_path(tmp_path, pattern):
    root = tmp_path / "scene"
    assert_is(Shoot().ngp(root, frames=Shoot().frames(pattern.replace("ROOT", str(root)))))


def test_spaces_and_dots_in_names(tmp_path):
    root = Shoot().ngp(tmp_path / "my scène [1]", frames=Shoot().frames("images/take 1.{}"))
    for file in (root / "images").iterdir():
        file.rename(file.with_name(f"take 1.{file.stem}.PNG"))
    assert_is(root)


def test_angle_only(tmp_path):
    assert_is(Shoot().ngp(tmp_path, fl_x=None, w=None, h=None, camera_angle_x=2 * np.arctan(16 / FOCAL)))


def test_sizes_written_as_floats(tmp_path):
    assert_is(Shoot().ngp(tmp_path, w=32.0, h=24.0))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    file = Shoot().ngp(tmp_path) / "transforms.json"
    file.write_text(file.read_text(), encoding=encoding)
    assert_is(tmp_path)


def test_text_saved_on_windows(tmp_path):
    for file in Shoot().nsvf(tmp_path).rglob("*.txt"):
        file.write_text(
            "# made by hand\n" + file.read_text().replace(" ", "\t") + "\n", "utf-8-sig", newline="\r\n"
        )
    assert_is(tmp_path)


def test_axes_scaled_with_the_camera_object(tmp_path):
    assert_is(Shoot([pose @ np.diag([2, 2, 2, 1]) for pose in ring()]).blender(tmp_path))


def test_no_validation_file_and_test_poses_without_images(tmp_path):
    document = json.loads((Shoot().blender(tmp_path) / "transforms_train.json").read_text())
    (tmp_path / "transforms_test.json").write_text(
        json.dumps(document | {"frames": Shoot(ring(2)).frames("test/{}")})
    )
    splits = load_scene(tmp_path, SceneConfig(downscale=2)).splits
    assert list(splits) == ["train", "test"]
    assert splits["test"].cameras.sizes.tolist() == [[16, 12]] * 2
    assert not splits["test"].has_image(0)
    with pytest.raises(UserError, match="test/000 has a pose but no image"):
        splits["test"].image(0)


@pytest.mark.parametrize("layout", ["llff", "nsvf", "deepvoxels", "colmap"])
def test_stray_files(tmp_path, layout):
    getattr(Shoot(), layout)(tmp_path)
    for folder in [path for path in tmp_path.rglob("*") if path.is_dir()]:
        for name in (".DS_Store", "._000.png", "._000.txt", "notes.txt", "Thumbs.db"):
            (folder / name).write_bytes(b"\0\xff junk")
    assert_is(tmp_path)


@pytest.mark.parametrize("size", [(10, 8), (11, 8)])
@pytest.mark.parametrize("layout", ["llff", "nerfstudio"])
def test_reduced_sizes_rounded_either_way(tmp_path, layout, size):
    getattr(Shoot(), layout)(tmp_path)
    for index, name in enumerate(Shoot().names):
        save(tmp_path / "images_3" / name, noise(index + 50, size))
    split = whole(tmp_path, downscale=3)
    np.testing.assert_allclose(split.cameras.intrinsics[0], [FOCAL * size[0] / 32, FOCAL / 3, size[0] / 2, 4])
    np.testing.assert_allclose(split.image(1)[..., :3] * 255, noise(51, size), atol=1e-4)


@pytest.mark.parametrize("layout", ["llff", "colmap"])
def test_renamed_copies_pair_by_order(tmp_path, layout):
    getattr(Shoot(), layout)(tmp_path)
    for index in range(9):
        save(tmp_path / "images_2" / f"image{index}.png", noise(index + 50, (16, 12)))
    np.testing.assert_allclose(
        whole(tmp_path, downscale=2).image(4)[..., :3] * 255, noise(54, (16, 12)), atol=1e-4
    )


@pytest.mark.parametrize("empty_folder", [False, True])
def test_without_copies_images_are_reduced_in_memory(tmp_path, empty_folder):
    Shoot().llff(tmp_path)
    if empty_folder:
        (tmp_path / "images_4").mkdir()
    expected = noise(2).reshape(6, 4, 8, 4, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(whole(tmp_path, downscale=4).image(2)[..., :3] * 255, expected, atol=1e-3)


@pytest.mark.parametrize("folder", ["images_2", "images"])
@pytest.mark.parametrize("layout", ["llff", "nerfstudio"])
def test_downscale_counts_from_the_size_that_the_poses_describe(tmp_path, layout, folder):
    shutil.rmtree(getattr(Shoot(), layout)(tmp_path) / "images")
    for index, name in enumerate(Shoot().names):
        save(tmp_path / folder / name, noise(index, (16, 12)))
    scene = load_scene(tmp_path)
    assert scene.downscale == 2
    assert scene.splits["train"].cameras.intrinsics[0].tolist() == [22, 22, 8, 6]
    assert scene.reduced(4).splits["train"].image(0).shape == (6, 8, 4)
    assert_refused(tmp_path, "--downscale 2 or more", downscale=1)


@pytest.mark.parametrize("place", ["sparse", "colmap/sparse/0"])
def test_binary_model_in_other_places(tmp_path, place):
    Shoot().colmap(tmp_path, "text")
    (tmp_path / place).mkdir(parents=True)
    pytest.importorskip("pycolmap").Reconstruction(tmp_path / "text").write_binary(tmp_path / place)
    assert_is(tmp_path)


def test_the_largest_model_is_chosen_and_named(tmp_path, caplog):
    Shoot().colmap(tmp_path, "sparse/0", count=3)
    assert_is(Shoot().colmap(tmp_path, "sparse/1"))
    assert_names(caplog.text, "largest", tmp_path / "sparse/1", "3/9", "9/9")


def test_different_sizes_per_image(tmp_path):
    edit(
        Shoot().nerfstudio(tmp_path) / "transforms.json",
        lambda d: d["frames"][1].update(w=20, h=30, cx=10, cy=15),
    )
    save(tmp_path / "images/001.png", noise(1, (20, 30)))
    split = whole(tmp_path)
    assert split.cameras.sizes[:3].tolist() == [[32, 24], [20, 30], [32, 24]]
    expected = np.concatenate([image.reshape(-1, 3) for image in (noise(0), noise(1, (20, 30)), noise(2))])
    np.testing.assert_array_equal(split.pixels()[0][: len(expected), :3], expected)
    assert "other sizes" in load_scene(tmp_path).describe()


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_orientation_leaves_pixels_as_stored_and_tells_up(tmp_path, orientation):
    # Stored turned: the camera's own up is the picture's down (3) or right (6).
    roll = {
        3: np.diag([-1, -1, 1, 1]),
        6: np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]),
    }
    exif = Image.Exif()
    exif[0x0112] = orientation
    names = [f"{index}.jpg" for index in range(9)]
    for index, name in enumerate(names):
        save(tmp_path / "images" / name, noise(index), exif=exif)
    scene = load_scene(Shoot([pose @ roll[orientation] for pose in ring()]).colmap(tmp_path, names=names))
    with Image.open(tmp_path / "images/0.jpg") as stored:
        np.testing.assert_allclose(scene.splits["test"].image(0)[..., :3] * 255, stored, atol=1e-4)
    assert scene.space.up == (0, 0, 1)
