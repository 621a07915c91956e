"""Writes one small capture in each layout. The conventions are spelt out here, apart from the readers."""

import json
import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from PIL import Image

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.scenes import load_scene

WIDTH, HEIGHT, FOCAL = 32, 24, 44.0


def look_at(position, target=(0, 0, 0), up=(0, 0, 1)):
    back = np.subtract(position, target) / np.linalg.norm(np.subtract(position, target))
    right = np.cross(up, back) / np.linalg.norm(np.cross(up, back))
    return np.vstack([np.stack([right, np.cross(back, right), back, position], axis=1), [0, 0, 0, 1]])


def ring(count=9, radius=4.0):
    turns = 2 * np.pi * np.arange(count) / count
    return [look_at([radius * np.cos(a), radius * np.sin(a), 1.5 + 0.3 * np.sin(2 * a)]) for a in turns]


def wall(count=9):
    """A forward-facing grid of cameras."""
    places = [(0.4 * (i % 3) + 1, 0.05 * i, 0.3 * (i // 3)) for i in range(count)]
    return [look_at(place, (1.4, 12, 0.5)) for place in places]


def noise(index, size=(WIDTH, HEIGHT), channels=3):
    return np.random.default_rng(index).integers(0, 256, (size[1], size[0], channels), dtype=np.uint8)


def on_plain(index, colour):
    """Noise in the middle of one colour, RGB or RGBA."""
    image = np.full((HEIGHT, WIDTH, len(colour)), colour, dtype=np.uint8)
    image[8:16, 8:24] = 255
    image[8:16, 8:24, :3] = noise(index, (16, 8))
    return image


def save(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)


def opencv(pose):
    return pose @ np.diag([1, -1, -1, 1])


@dataclass
class Shoot:
    poses: list = field(default_factory=ring)
    backdrop: tuple | None = None  # None fills each image with noise

    @property
    def names(self):
        return [f"{i:03}.png" for i in range(len(self.poses))]

    def image(self, index):
        return noise(index) if self.backdrop is None else on_plain(index, self.backdrop)

    def images(self, folder, prefix=""):
        for index, name in enumerate(self.names):
            save(folder / (prefix + name), self.image(index))

    def frames(self, pattern):
        return [
            {"file_path": pattern.format(f"{i:03}"), "transform_matrix": p.tolist()}
            for i, p in enumerate(self.poses)
        ]

    def blender(self, root):
        self.images(root / "train")
        document = {"camera_angle_x": 2 * math.atan(WIDTH / 2 / FOCAL), "frames": self.frames("./train/{}")}
        (root / "transforms_train.json").write_text(json.dumps(document))
        return root

    def ngp(self, root, **keys):
        self.images(root / "images")
        document = {"fl_x": FOCAL, "w": WIDTH, "h": HEIGHT, "frames": self.frames("images/{}.png")} | keys
        (root / "transforms.json").write_text(json.dumps(document))
        return root

    def nerfstudio(self, root, **keys):
        applied = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]
        usual = {"camera_model": "OPENCV", "fl_y": FOCAL, "cx": 16, "cy": 12, "applied_transform": applied}
        return self.ngp(root, **usual | keys)

    def llff(self, root, depths=(4.0, 20.0)):
        self.images(root / "images")
        columns = [[-p[:3, 1], p[:3, 0], p[:3, 2], p[:3, 3], [HEIGHT, WIDTH, FOCAL]] for p in self.poses]
        np.save(root / "poses_bounds.npy", [[*np.transpose(c).ravel(), *depths] for c in columns])
        return root

    def colmap(
        self, root, place="sparse/0", camera=f"SIMPLE_PINHOLE 32 24 {FOCAL} 16 12", names=None, count=None
    ):
        """A text model, with identifiers that have gaps and run against the names."""
        pycolmap = pytest.importorskip("pycolmap")
        if names is None:
            self.images(root / "images")
        shots = list(zip(names or self.names, self.poses))[:count]
        points = np.random.default_rng(0).uniform(-1, 1, (40, 3))
        lines = []
        for index, (name, pose) in enumerate(shots):
            inverse = np.linalg.inv(opencv(pose))
            x, y, z, w = pycolmap.Rotation3d(inverse[:3, :3]).quat
            lines.append(" ".join(map(str, [90 - 2 * index, w, x, y, z, *inverse[:3, 3], 7, name])))
            lines.append(" ".join(f"1 1 {key}" for key in range(len(points))))
        tracks = [" ".join(f"{90 - 2 * i} {key}" for i in range(len(shots))) for key in range(len(points))]
        model = root / place
        model.mkdir(parents=True)
        (model / "cameras.txt").write_text(f"7 {camera}\n")
        (model / "images.txt").write_text("\n".join(lines) + "\n")
        (model / "points3D.txt").write_text(
            "".join(f"{key} {x} {y} {z} 0 0 0 1 {tracks[key]}\n" for key, (x, y, z) in enumerate(points))
        )
        return root

    def nsvf(self, root, prefix="0_"):
        self._pose_folder(root, prefix, "{} {} {} {}\n" * 4)
        np.savetxt(
            root / "intrinsics.txt", [[FOCAL, 0, 16, 0], [0, FOCAL, 12, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
        )
        (root / "bbox.txt").write_text("-1 -0.5 -1 1 0.5 1 0.4\n")
        return root

    def deepvoxels(self, root):
        """The intrinsics describe images four times as large."""
        self._pose_folder(root, "", "{} " * 16)
        (root / "intrinsics.txt").write_text(f"{4 * FOCAL} 64 48 0.\n0. 0. 0.\n0.8\n1.\n96 128\n")
        return root

    def _pose_folder(self, root, prefix, pattern):
        self.images(root / "rgb", prefix)
        (root / "pose").mkdir(exist_ok=True)
        for index, pose in enumerate(self.poses):
            (root / "pose" / f"{prefix}{index:03}.txt").write_text(pattern.format(*opencv(pose).ravel()))


def edit(path, change):
    """Rewrite a JSON file after `change` has modified its contents."""
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def all_rays(cameras):  # [P, 6]
    parts = []
    for index, (width, height) in enumerate(cameras.sizes.tolist()):
        xy = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5
        parts.append(torch.cat(cameras.rays(torch.tensor([index]), xy), dim=1))
    return torch.cat(parts)


def whole(root, **settings):
    """Every view of a scene without a split."""
    return load_scene(root, SceneConfig(train_all=True, **settings)).splits["train"]


def assert_is(root, shoot=None):
    """The scene gives the shoot's own rays and pixels."""
    shoot, split = shoot or Shoot(), whole(root)
    local = [
        [(i + 0.5 - 16) / FOCAL, -(j + 0.5 - 12) / FOCAL, -1] for j in range(HEIGHT) for i in range(WIDTH)
    ]
    expected = [np.hstack([np.tile(p[:3, 3], (len(local), 1)), local @ p[:3, :3].T]) for p in shoot.poses]
    np.testing.assert_allclose(all_rays(split.cameras), np.concatenate(expected), atol=1e-9)
    pixels = np.stack([shoot.image(i) for i in range(len(shoot.poses))])
    np.testing.assert_array_equal(split.pixels()[0][:, :3], pixels[..., :3].reshape(-1, 3))


def assert_refused(root, *words, **settings):
    with pytest.raises(UserError) as caught:
        _ = [split.cameras for split in load_scene(root, SceneConfig(**settings)).splits.values()]
    assert_names(str(caught.value), *words)


def assert_names(message, *words):
    assert [word for word in words if str(word) not in message] == [], message
