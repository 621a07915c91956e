"""Broken input, and what its message names."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fastnerf.core.errors import UserError
from fastnerf.scenes import capture, images, load_scene, needs_poses
from fastnerf.scenes.layouts import plain_photos
from tests.scenes.writers import (
    Shoot,
    assert_is,
    assert_names,
    assert_refused,
    edit,
    noise,
    opencv,
    ring,
    save,
    whole,
)


def test_unrecognised_folder(tmp_path):
    (tmp_path / "cameras.xml").touch()
    Shoot().ngp(tmp_path / "inner")
    assert not needs_poses(tmp_path)
    assert_refused(
        tmp_path, "cameras.xml", "transforms.json", "poses_bounds.npy", "sparse/", tmp_path / "inner"
    )


def test_a_missing_published_scene_names_the_download(tmp_path):
    assert_refused(tmp_path / "data/nerf_synthetic/lego", "fastnerf download lego")


def test_plain_photos_name_the_poses_command(tmp_path):
    Shoot().images(tmp_path / "images")
    assert needs_poses(tmp_path) and needs_poses(tmp_path / "images")
    assert not needs_poses(tmp_path / "absent") and not needs_poses(None)
    assert_refused(tmp_path, "000.png", "fastnerf poses")


@pytest.mark.parametrize(
    ("name", "text", "way"),
    [
        ("export.xml", '<document version="2"><chunk id="0">', "ns-process-data metashape"),
        ("cameras_sphere.npz", "world_mat_0.npy", "scene_from_arrays"),
        ("frame_00000.json", "{}", "ARKit"),
        ("poses.json", '{"frames": [{"transform_matrix": []}]}', "Give that file"),
    ],
)
def test_poses_that_are_not_read_are_named(tmp_path, name, text, way):
    Shoot().images(tmp_path / "images")
    (tmp_path / name).write_text(text)
    assert not needs_poses(tmp_path)
    assert_refused(tmp_path, name, way, "fastnerf poses")


def test_photos_are_found_in_subfolders_and_their_companions_are_not(tmp_path):
    for name in ("left", "right", "left/depth", "masks", ".cache"):
        Shoot().images(tmp_path / name)
    Shoot().images(tmp_path / "right", "conf_")
    assert needs_poses(tmp_path)
    assert plain_photos(tmp_path) == [
        tmp_path / side / n for side in ("left", "right") for n in Shoot().names
    ]


@pytest.mark.parametrize(
    ("name", "text"), [("cameras.txt", "7 PINHOLE 32 24 44"), ("images.txt", "1 1 0 0 0 0.5")]
)
def test_damaged_colmap_text(tmp_path, name, text):
    (Shoot().colmap(tmp_path) / "sparse/0" / name).write_text(f"# list\n{text}")
    assert_refused(tmp_path, name, "line 2", text)


def test_llff_counts_differ(tmp_path, caplog):
    save(Shoot().llff(tmp_path) / "images/004b.png", noise(0))
    assert_refused(tmp_path, tmp_path / "images", "10 images", "9 poses")
    # A COLMAP model knows the names, so nothing need be guessed.
    assert whole(Shoot().colmap(tmp_path)).names == Shoot().names
    assert_names(caplog.text, "10 images", "9 poses", "004b.png")


@pytest.mark.parametrize(
    "table", [np.zeros((9, 15)), np.full((9, 17), np.nan), np.zeros((9, 17)), np.array([{}])]
)
def test_bad_llff_table(tmp_path, table):
    np.save(Shoot().llff(tmp_path) / "poses_bounds.npy", table)
    assert_refused(tmp_path, "poses_bounds.npy")


@pytest.mark.parametrize("layout", ["ngp", "colmap"])
def test_listed_images_missing(tmp_path, caplog, layout):
    getattr(Shoot(), layout)(tmp_path)
    for name in ("002.png", "005.png"):
        (tmp_path / "images" / name).unlink()
    assert len(whole(tmp_path)) == 7
    assert_names(caplog.text, "2 of 9", "002.png", "005.png")
    shutil.rmtree(tmp_path / "images")
    assert_refused(tmp_path, "None of the 9", "000.png")


def test_paths_rooted_elsewhere(tmp_path):
    Shoot().ngp(tmp_path, frames=Shoot().frames("./data/fox/images/{}.png"))
    assert_refused(tmp_path, '"./data/fox/images/000.png"', tmp_path / "data/fox/images/000.png")


def test_few_images_registered(tmp_path, caplog):
    Shoot().colmap(tmp_path, "sparse/0", count=2)
    assert_refused(Shoot().colmap(tmp_path, "sparse/1", count=3), "2/9 in", "sparse/0", "3/9 in", "sparse/1")
    assert len(whole(Shoot().colmap(tmp_path, "sparse/2", count=7))) == 7
    assert_names(caplog.text, "7/9", "007.png", "008.png")


def test_empty_sparse(tmp_path):
    Shoot().images(tmp_path / "images")
    (tmp_path / "sparse/0").mkdir(parents=True)
    assert_refused(tmp_path, "failed", "sparse/0", "cameras.bin")


def test_damaged_colmap_model(tmp_path, caplog):
    model = Shoot().colmap(tmp_path) / "sparse/0"
    pytest.importorskip("pycolmap").Reconstruction(model).write_binary(model)
    (model / "points3D.bin").write_bytes(b"junk" * 500)
    assert_is(tmp_path)
    assert_names(caplog.text, model, "points are unreadable")
    (model / "images.bin").write_bytes(b"junk" * 500)
    assert_refused(tmp_path, model, "damaged")


def test_unsupported_cameras(tmp_path):
    assert_refused(
        Shoot().colmap(tmp_path / "a", camera="FOV 32 24 40 40 16 12 0.5"), "FOV", "image_undistorter"
    )
    assert_refused(Shoot().nerfstudio(tmp_path / "b", camera_model="EQUIRECTANGULAR"), "EQUIRECTANGULAR")


def test_width_and_height_swapped(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(Shoot().ngp(tmp_path) / "images/003.png", noise(0, (24, 32)), exif=exif)
    assert_refused(tmp_path, "003.png", "24×32", "32×24", "EXIF orientation is 6")


def test_reduced_copy_of_the_wrong_size(tmp_path):
    Shoot().images(Shoot().llff(tmp_path) / "images_2")
    assert_refused(tmp_path, "images_2", "32×24", "16×12", downscale=2)


def test_ring_under_ndc(tmp_path):
    assert load_scene(Shoot().llff(tmp_path)).space.kind == "unbounded"
    with pytest.raises(UserError, match=r"00\d\.png looks \d+° .*--space unbounded"):
        whole(tmp_path, space="forward")


def test_rays_miss_a_given_box(tmp_path):
    assert_refused(
        Shoot().ngp(tmp_path), "0.0% of rays", "[50, 51]", "[-3.759, 4]", "axes", box=(50, 50, 50, 51, 51, 51)
    )


@pytest.mark.parametrize("layout", ["nsvf", "blender"])
def test_cameras_facing_away(tmp_path, layout):
    shoot = Shoot([opencv(pose) for pose in ring()], backdrop=(0, 0, 0, 0))
    assert_refused(getattr(shoot, layout)(tmp_path), "0.0% of rays", "box", "cameras", "OpenCV")


def test_mask_size_differs_or_mask_is_missing(tmp_path):
    edit(
        Shoot().nerfstudio(tmp_path) / "transforms.json",
        lambda d: d["frames"][0].update(mask_path="masks/m.png"),
    )
    assert_refused(tmp_path, tmp_path / "masks/m.png", "missing")
    save(tmp_path / "masks/m.png", noise(0, (10, 10))[..., 0])
    assert_refused(tmp_path, "masks/m.png", "10×10", "images/000.png", "32×24")


@pytest.mark.parametrize("name", ["004.heic", "004.exr", "004.png"])
def test_undecodable_image(tmp_path, name):
    (Shoot().llff(tmp_path) / "images/004.png").unlink()
    (tmp_path / "images" / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    assert_refused(tmp_path, name, name[-3:].upper(), "convert it to JPEG or PNG")


def test_truncated_image(tmp_path):
    file = Shoot().ngp(tmp_path) / "images/004.png"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(UserError, match=r"004\.png.*truncated"):
        whole(tmp_path).pixels()


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", '{"frames": 3}', '{"frames": []}', '{"frames": [1]}', "[" * 10**5],
    ids=lambda text: text[:20],
)
def test_bad_json(tmp_path, text):
    (tmp_path / "transforms.json").write_text(text)
    assert_refused(tmp_path, "transforms.json")


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"fl_x": None}, "no focal length"),
        ({"fl_x": -1}, "fl_x"),
        ({"fl_x": None, "camera_angle_x": 40}, "radians"),
        ({"cx": "middle"}, "cx"),
        ({"k1": float("nan")}, "k1"),
        ({"w": 0}, "size"),
        ({"aabb": [1, 2]}, "aabb"),
        ({"distortion_params": [1]}, "distortion_params"),
        ({"k1": -5}, "distortion"),
        ({"latlong": True}, "latlong"),
        ({"orthographic": True}, "orthographic"),
        ({"ftheta_p0": 0}, "ftheta"),
        ({"frames": [f | {"time": i} for i, f in enumerate(Shoot().frames("images/{}"))]}, "time"),
    ],
)
def test_bad_camera(tmp_path, keys, word):
    assert_refused(Shoot().ngp(tmp_path, **keys), word)


@pytest.mark.parametrize(
    ("matrix", "word"),
    [
        (ring()[0].T, "transposed"),
        (np.diag([1, 1, -1, 1]), "mirrored"),
        (np.eye(3), "4×4"),
        (np.full((4, 4), np.inf), "finite"),
    ],
)
def test_bad_pose(tmp_path, matrix, word):
    edit(
        Shoot().ngp(tmp_path) / "transforms.json",
        lambda d: d["frames"][2].update(transform_matrix=matrix.tolist()),
    )
    assert_refused(tmp_path, "frame 2", word)


@pytest.mark.parametrize("name", ["intrinsics.txt", "bbox.txt", "pose/0_003.txt"])
@pytest.mark.parametrize("text", ["", "1,5 2,5 3", "1 2", "nan nan nan"])
def test_bad_text(tmp_path, name, text):
    (Shoot().nsvf(tmp_path) / name).write_text(text)
    assert_refused(tmp_path, name)


def test_a_comment_in_json_is_quoted(tmp_path):
    (tmp_path / "transforms.json").write_text('{\n// my scene\n"frames": []}')
    assert_refused(tmp_path, "line 2", "// my scene", "comments")


def test_limit_on_views(tmp_path):
    (tmp_path / "transforms.json").write_text(json.dumps({"frames": [{}] * (images.MAX_IMAGES + 1)}))
    assert_refused(tmp_path, f"limit is {images.MAX_IMAGES:,}")


def test_limit_on_json_size(tmp_path):
    with (tmp_path / "transforms.json").open("wb") as file:
        file.truncate(capture.MAX_TEXT_BYTES + 1)
    assert_refused(tmp_path, "limit is 128 MiB")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_limit_on_image_size_is_read_from_the_header(tmp_path, side):
    file = Shoot().blender(tmp_path) / "train/000.png"
    data = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    file.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert_refused(tmp_path, "000.png", f"{images.MAX_PIXELS:,}")
