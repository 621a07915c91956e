"""Folders of masks, and their two meanings."""

import numpy as np
import pytest

from fastnerf.config import SceneConfig
from fastnerf.runs import identity
from fastnerf.scenes import load_scene
from tests.scenes.writers import HEIGHT, WIDTH, Shoot, assert_names, assert_refused, edit, noise, save, whole

ROWS, COLUMNS = np.indices((HEIGHT, WIDTH)) + 0.5


def disc(x=16.0, y=12.0, radius=7.0):
    return np.hypot(COLUMNS - x, ROWS - y) < radius


def write(folder, masks, pattern="{:03}.png"):
    for index, mask in enumerate(masks):
        save(folder / pattern.format(index), mask * np.uint8(255) if mask.dtype == bool else mask)


OBJECT = [disc(radius=5 + index % 3) for index in range(9)]


def assert_cut_out(split):
    pixels, used = split.pixels()
    np.testing.assert_array_equal(pixels[:, 3], 255 * np.ravel(OBJECT))
    np.testing.assert_allclose(split.image(4)[..., :3] * 255, noise(4) * OBJECT[4][..., None], atol=1e-3)
    assert used is None


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("ngp", "masks/{:03}.png"),
        ("colmap", "masks/{:03}.png.png"),
        ("llff", "mask/{:03}_mask.bmp"),
        ("blender", "masks/train/{:03}.png"),
        ("blender", "train/masks/{:03}.png"),
        ("nsvf", "masks/0_{:03}.png"),
        ("deepvoxels", "masks/{:03}.png"),
    ],
)
def test_masks_of_an_object_become_alpha_in_every_layout(tmp_path, caplog, layout, pattern):
    write(getattr(Shoot(), layout)(tmp_path), OBJECT, pattern)
    assert_cut_out(whole(tmp_path))
    scene = load_scene(tmp_path)
    assert (scene.space.kind, scene.space.background, scene.has_alpha) == ("bounded", (1, 1, 1), True)
    assert_names(caplog.text, "Using 9 masks", "outline an object")


@pytest.mark.parametrize(
    "form",
    [
        lambda mask: mask.astype(np.uint8),
        lambda mask: mask.astype(np.uint16) * 65535,
        lambda mask: np.dstack([np.full((HEIGHT, WIDTH, 3), 255), 255 * mask]).astype(np.uint8),
        lambda mask: mask.repeat(2, axis=0).repeat(2, axis=1),
    ],
    ids=["labels", "16 bits", "alpha", "larger"],
)
def test_forms_of_a_mask(tmp_path, form):
    write(tmp_path / "elsewhere", map(form, OBJECT))
    assert_cut_out(whole(Shoot().ngp(tmp_path / "scene"), masks=tmp_path / "elsewhere"))


@pytest.mark.parametrize(
    "masks",
    [
        [~disc(4 + 3 * index, radius=4) for index in range(9)],
        [ROWS > 8] * 9,
        [disc(radius=12)] * 9,
        [disc(16, 4 + 16 * (index % 2), 3) for index in range(9)],
    ],
    ids=["passer-by", "sky", "fisheye's circle", "islands that are not one object"],
)
def test_other_masks_mark_pixels_to_ignore(tmp_path, caplog, masks):
    write(Shoot().ngp(tmp_path) / "masks", masks)
    pixels, used = whole(tmp_path).pixels()
    np.testing.assert_array_equal(used, np.ravel(masks))
    assert (pixels[:, 3] == 255).all()
    assert_names(caplog.text, "zero pixels are ignored")


def test_the_flag_decides_and_mask_path_keeps_its_meaning(tmp_path):
    write(Shoot().nerfstudio(tmp_path) / "masks", OBJECT)
    np.testing.assert_array_equal(whole(tmp_path, mask_meaning="ignore").pixels()[1], np.ravel(OBJECT))
    plain = load_scene(tmp_path, SceneConfig(mask_meaning="listed"))
    assert not (plain.has_alpha or plain.splits["train"].masked)

    def name_masks(document):
        for frame in document["frames"]:
            frame["mask_path"] = frame["file_path"].replace("images", "masks")

    edit(tmp_path / "transforms.json", name_masks)
    np.testing.assert_array_equal(whole(tmp_path).pixels()[1], np.ravel(OBJECT))
    assert_cut_out(whole(tmp_path, mask_meaning="object"))


def test_a_view_without_its_objects_mask_is_left_out(tmp_path, caplog):
    write(Shoot().ngp(tmp_path) / "masks", OBJECT[:8])
    assert len(whole(tmp_path)) == 8
    assert_names(caplog.text, "Leaving out images/008.png")


def test_a_scene_is_known_by_its_masks_too(tmp_path):
    write(Shoot().ngp(tmp_path) / "masks", OBJECT)
    before = identity.of_scene(load_scene(tmp_path))
    write(tmp_path / "masks", [disc(radius=4)])
    after = identity.of_scene(load_scene(tmp_path))
    assert before["train"] == after["train"] and before["test"] != after["test"]


def test_masks_that_do_not_fit(tmp_path, caplog):
    Shoot().ngp(tmp_path)
    assert_refused(tmp_path, "needs masks", mask_meaning="object")
    assert_refused(tmp_path, "absent", "not a folder", masks=tmp_path / "absent")
    write(tmp_path / "masks", OBJECT, "other{}.png")
    assert_refused(tmp_path, "masks", "000.png.png", masks=tmp_path / "masks")
    assert not whole(tmp_path).masked
    assert_names(caplog.text, "Using no masks")
    write(tmp_path / "masks", [mask.T for mask in OBJECT])
    assert_refused(tmp_path, "masks/000.png is 24×32", "images/000.png is 32×24")
