"""Scenes from arrays."""

import numpy as np
import pytest
import torch

from fastnerf import UserError, load_scene, scene_from_arrays
from tests.scenes.writers import FOCAL, Shoot, all_rays, noise

SHOOT = Shoot(backdrop=(0, 0, 0, 0))
IMAGES, POSES = np.stack([SHOOT.image(i) for i in range(9)]), np.array(SHOOT.poses)
MATRIX = [[FOCAL, 0, 16], [0, FOCAL, 12], [0, 0, 1]]


@pytest.mark.parametrize(
    ("images", "poses", "intrinsics"),
    [
        (IMAGES, POSES, FOCAL),
        (list(IMAGES / 255), POSES[:, :3].tolist(), (FOCAL, FOCAL, 16, 12)),
        (torch.tensor(IMAGES) / 255, torch.tensor(POSES, requires_grad=True), torch.tensor(MATRIX)),
        (IMAGES, POSES, [MATRIX] * 9),
    ],
)
def test_arrays_give_the_scene_that_their_files_give(tmp_path, images, poses, intrinsics):
    scene, stored = scene_from_arrays(images, poses, intrinsics), load_scene(SHOOT.nerfstudio(tmp_path))
    assert (scene.space, scene.has_alpha) == (stored.space, True)
    for name, split in stored.reduced(2).splits.items():
        ours = scene.reduced(2).splits[name]
        assert torch.equal(ours.pixels()[0], split.pixels()[0])
        assert torch.equal(all_rays(ours.cameras), all_rays(split.cameras))


def test_splits_masks_sizes_and_settings():
    images = [noise(i, (32 - i, 24)) for i in range(9)]
    masks = [image[..., 0] > 99 for image in images]
    scene = scene_from_arrays(images, POSES, FOCAL, masks=masks, test=np.array([7, 2]), space="bounded")
    images[7][:] = 0
    test = scene.splits["test"]
    assert (test.names, len(scene.splits["train"]), scene.space.kind) == (["7", "2"], 7, "bounded")
    np.testing.assert_allclose(test.image(0)[..., :3] * 255, noise(7, (25, 24)), atol=1e-4)
    np.testing.assert_array_equal(test.mask(1), masks[2])
    assert list(scene_from_arrays(IMAGES, POSES, FOCAL, test=[]).splits) == ["train"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"images": IMAGES[:5]}, "'images': 5, 'poses': 9"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, r"\(4, 24, 32\)"),
        ({"images": IMAGES * 1.0}, "from 0 to 255"),
        ({"images": IMAGES * np.nan}, "nan"),
        ({"images": ["a.png"] * 9}, "array of numbers"),
        ({"poses": POSES.transpose(0, 2, 1)}, "transposed"),
        ({"intrinsics": np.transpose(MATRIX)}, "fx, 0, cx"),
        ({"intrinsics": -1}, "positive"),
        ({"masks": IMAGES[:, :5, :, 0]}, r"masks\[0\]"),
        ({"depths": np.ones((8, 24, 32))}, "'depths': 8"),
        ({"depths": np.ones((9, 24, 32), np.uint16)}, r"depths\[0\].*millimetres"),
        ({"depths": np.ones((9, 24, 32, 3))}, r"\(24, 32, 3\)"),
        ({"depths": np.ones((9, 32, 24))}, r"depths\[0\] is 24×32"),
        ({"test": [9]}, "from 0 to 8"),
        ({"test": range(9)}, "no view to train on"),
        ({"steps": 3}, "steps"),
    ],
)
def test_refusals(change, words):
    with pytest.raises(UserError, match=words):
        scene_from_arrays(**{"images": IMAGES, "poses": POSES, "intrinsics": FOCAL} | change)
