"""Ordinary variations that load the same."""

import json
import shutil

import numpy as np
import pytest
import torch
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


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("points3D.txt", None),
        ("points3D.txt", lambda text: "".join(f"{i + 900} 0 {i} 0 1 2 3 0\n" for i in range(30))),
        ("points3D.txt", lambda text: "".join(f"{i} 0 0.{i} 0 1 2 3 0 0 0\n" for i in range(30))),
        ("images.txt", lambda text: text.rstrip()),
        ("images.txt", lambda text: "\ufeff# By hand\r\n" + "\r\n".join(text.splitlines()[::2])),
        ("cameras.txt", lambda text: text.replace(" ", "\t").replace("32", "32.0")),
    ],
    ids=["no points", "other points", "dummy tracks", "no last newline", "no observations", "tabs"],
)
def test_colmap_text_written_by_hand(tmp_path, name, change):
    file = Shoot().colmap(tmp_path) / "sparse/0" / name
    file.write_text(change(file.read_text()), "utf-8") if change else file.unlink()
    assert_is(tmp_path)


def test_a_text_model_reads_as_its_binary_form_does(tmp_path):
    camera = "FULL_OPENCV 32 24 44 45 16 12 0.1 0.02 0.003 0.004 0.005 0.006 0.007 0.008"
    text = load_scene(Shoot().colmap(tmp_path, camera=camera))
    model = tmp_path / "sparse/0"
    pytest.importorskip("pycolmap").Reconstruction(model).write_binary(model)
    binary = load_scene(tmp_path)
    torch.testing.assert_close(*(scene.splits["train"].cameras.tensors() for scene in (text, binary)))
    assert (text.space.near, text.space.far) == pytest.approx((binary.space.near, binary.space.far))
    (model / "points3D.bin").unlink()
    assert load_scene(tmp_path).splits["train"].names == text.splits["train"].names


def test_colmap_names_with_spaces_and_a_model_beside_its_images(tmp_path):
    names = [f"shot{index // 2}{' 2 copy' * (1 - index % 2)}.png" for index in range(9)]
    for index, name in enumerate(names):
        save(tmp_path / "images" / name, noise(index))
    assert_is(Shoot().colmap(tmp_path, "flat", names=names) / "flat")
    for file in (tmp_path / "flat").iterdir():
        file.rename(tmp_path / file.name)
    assert_is(tmp_path)


def test_a_fragment_in_json_names_the_larger_model(tmp_path, caplog):
    Shoot().colmap(tmp_path, "colmap/sparse/1")
    assert len(whole(Shoot().ngp(tmp_path, frames=Shoot().frames("images/{}.png")[:3]))) == 3
    assert_names(caplog.text, "only 3 images", tmp_path / "colmap/sparse/1", "has 9")
    assert_is(tmp_path / "colmap/sparse/1")


def test_instant_ngps_enlarged_box_and_start_poses(tmp_path):
    frames = [
        {"file_path": frame["file_path"], "transform_matrix_start": frame["transform_matrix"], "time": 0}
        for frame in Shoot().frames("images/{}.png")
    ]
    assert_is(Shoot().ngp(tmp_path, frames=frames, aabb=[[-1] * 3, [1] * 3], aabb_scale=8, latlong=False))
    assert load_scene(tmp_path).space.kind == "unbounded"


def test_training_views_are_never_called_held_out(tmp_path, caplog):
    document = json.loads((Shoot().blender(tmp_path) / "transforms_train.json").read_text())
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    for poses, expected in ((ring(), None), ([*ring()[:2], *ring(2, 5)], ["test/002", "test/003"])):
        listing = document | {"frames": Shoot(poses).frames("test/{}")}
        (tmp_path / "transforms_test.json").write_text(json.dumps(listing))
        splits = load_scene(tmp_path).splits
        assert (len(splits["train"]), ("test" in splits and splits["test"].names) or None) == (9, expected)
    assert_names(caplog.text, "9 of the 9 test views are also training views", "2 of the 4")


def test_heic_photos(tmp_path):
    image = np.broadcast_to(np.linspace([0, 90, 250], [250, 120, 0], 32).astype(np.uint8), (24, 32, 3))
    (Shoot().llff(tmp_path) / "images/004.png").unlink()
    save(tmp_path / "images/004.HEIC", image.copy(), quality=95)
    np.testing.assert_allclose(whole(tmp_path).image(4)[..., :3] * 255, image, atol=10)
