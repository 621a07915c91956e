"""Colour modes, alpha, masks and reduction."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.scenes import builtin, load_scene
from fastnerf.scenes.images import ImageFile
from tests.scenes.writers import Shoot, all_rays, edit, noise, on_plain, save, whole


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "a.png", {}, [100, 100, 100, 255]),
        (Image.new("F", (4, 4), 0.4), "a.tif", {}, [102, 102, 102, 255]),
        (Image.new("L", (4, 4), 70), "a.png", {}, [70, 70, 70, 255]),
        (Image.new("1", (4, 4), 1), "a.png", {}, [255] * 4),
        (Image.new("LA", (4, 4), (70, 51)), "a.png", {}, [70, 70, 70, 51]),
        (palette(), "a.png", {}, [10, 20, 30, 255]),
        (palette(), "a.png", {"transparency": bytes([255, 51])}, [10, 20, 30, 51]),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", {}, [255, 0, 0, 255]),
    ],
)
def test_colour_modes(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    file = ImageFile(tmp_path / name)
    assert file.bytes((2, 2))[0, 0].tolist() == colour
    np.testing.assert_allclose(
        file.floats((2, 2))[0, 0], np.array([*colour[:3], 255]) * colour[3] / 255**2, atol=1e-6
    )


def test_reduction_composites_before_it_averages(tmp_path):
    save(tmp_path / "a.png", noise(0, channels=4))
    straight = noise(0, channels=4) / 255
    expected = (
        (straight[..., :3] * straight[..., 3:] + 1 - straight[..., 3:]).reshape(6, 4, 8, 4, 3).mean((1, 3))
    )
    floats, small = (
        ImageFile(tmp_path / "a.png").floats((8, 6)),
        ImageFile(tmp_path / "a.png").bytes((8, 6)) / 255,
    )
    np.testing.assert_allclose(floats[..., :3] + 1 - floats[..., 3:], expected, atol=1e-6)
    np.testing.assert_allclose(small[..., :3] * small[..., 3:] + 1 - small[..., 3:], expected, atol=2.5 / 255)


@pytest.mark.parametrize("size", [(16, 12), (8, 6), (4, 3), (10, 8)])
def test_jpeg_decoded_small_is_the_box_average(tmp_path, size):
    save(tmp_path / "a.jpg", noise(0)[..., 0] // 2 + 60, quality=90)
    file = ImageFile(tmp_path / "a.jpg")
    np.testing.assert_allclose(file.bytes(size), file.floats(size) * 255, atol=1.5)


def with_masks(root, mask, name="masks/{}.png"):
    for index in range(9):
        save(root / name.format(f"{index:03}"), mask)
    if name.startswith("masks"):
        edit(
            root / "transforms.json",
            lambda d: [f.update(mask_path=name.format(f"{i:03}")) for i, f in enumerate(d["frames"])],
        )
    return root


def test_a_mask_means_ignore_and_alpha_means_empty(tmp_path):
    inside = on_plain(0, (0, 0, 0, 0))[..., 3]
    cut_out = load_scene(Shoot(backdrop=(0, 0, 0, 0)).nerfstudio(tmp_path / "alpha"))
    masked = load_scene(with_masks(Shoot().nerfstudio(tmp_path / "mask"), inside))
    assert cut_out.has_alpha and not masked.has_alpha
    colours, used = cut_out.splits["train"].pixels()
    assert used is None and colours[:, 3].tolist() == inside.ravel().tolist() * 7
    colours, used = masked.splits["train"].pixels()
    assert (colours[:, 3] == 255).all() and used.tolist() == (inside > 0).ravel().tolist() * 7


def test_a_dynamic_mask_ignores_its_nonzero_pixels_and_all_that_they_touch(tmp_path):
    moving = np.zeros((24, 32), np.uint8)
    moving[5, 9] = 1
    mask = whole(with_masks(Shoot().ngp(tmp_path), moving, "images/dynamic_mask_{}.png"), downscale=4).mask(0)
    assert (~mask).nonzero().tolist() == [[1, 2]]


def test_masks_that_leave_nothing(tmp_path):
    with pytest.raises(UserError, match="no pixel"):
        whole(with_masks(Shoot().nerfstudio(tmp_path), np.zeros((24, 32), np.uint8))).pixels()


def test_an_opaque_alpha_channel_is_no_alpha(tmp_path):
    assert not load_scene(Shoot(backdrop=(9, 9, 9, 255)).blender(tmp_path)).has_alpha


def test_test_images_reach_neither_the_space_nor_the_training_pixels(tmp_path):
    before = load_scene(Shoot(backdrop=(255, 255, 255)).ngp(tmp_path))
    pixels = before.splits["train"].pixels()[0]
    for name in before.splits["test"].names:
        save(tmp_path / name, np.full((24, 32, 4), (255, 0, 255, 100), np.uint8))
    after = load_scene(tmp_path)
    assert (after.space, after.has_alpha) == (before.space, False)
    assert torch.equal(after.splits["train"].pixels()[0], pixels)


def test_a_long_capture_is_sized_from_its_headers(tmp_path, monkeypatch):
    save(tmp_path / "0.jpg", np.zeros((1080, 1920, 3), np.uint8))
    frames = [Shoot().frames("0.jpg")[i % 9] for i in range(325)]
    Shoot().ngp(tmp_path, w=1920, h=1080, fl_x=1500, frames=frames)
    decoded, decode = [], ImageFile.bytes
    monkeypatch.setattr(ImageFile, "bytes", lambda file, size: decoded.append(size) or decode(file, size))
    assert whole(tmp_path).cameras.pixel_count == 325 * 1920 * 1080
    assert len(decoded) == 3


def test_builtin_views_are_box_averages_of_larger_ones():
    scene = load_scene(None, SceneConfig(downscale=2))
    large, small = scene.splits["test"].image(0), scene.reduced(8).splits["test"].image(0)
    assert (large.view(50, 4, 50, 4, 4).mean(dim=(1, 3)) - small).square().mean() < 10**-3.5
    alpha = large[..., 3]
    assert (alpha[0] == 0).all() and (alpha == 1).float().mean() > 0.2
    assert ((alpha > 0.4) & (alpha < 0.45)).float().mean() > 0.02  # the pane


def test_builtin_pixels_lie_along_its_cameras_rays():
    split = load_scene(None, SceneConfig(downscale=8, train_views=6)).splits["train"]
    origins, directions = all_rays(split.cameras).split(3, dim=1)
    on_table = origins + directions * (-0.4 - origins[:, 2:]) / directions[:, 2:]
    assert (split.pixels()[0][on_table[:, :2].norm(dim=1) < 1, 3] > 100).all()


def test_builtin_scene_on_disk(tmp_path):
    written, traced = (
        load_scene(builtin.write_blender(tmp_path, 25, 8)),
        load_scene(None, SceneConfig(downscale=16)),
    )
    assert {name: len(split) for name, split in written.splits.items()} == {"train": 8, "val": 2, "test": 2}
    torch.testing.assert_close(
        written.splits["test"].image(0), traced.splits["test"].image(0), atol=0.005, rtol=0
    )
