"""Photographs of a textured corner and of a can, for structure from motion."""

import numpy as np
from PIL import Image

from tests.scenes.writers import look_at, noise


def walk(count):
    return [
        look_at([4 * np.cos(a), 4 * np.sin(a), 2.5 + 0.3 * (i % 2)], (0.5, 0.5, 0.5))
        for i, a in enumerate(np.linspace(0.5, 1.1, count))
    ]


def _directions(pose, width, height, focal):
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, height / 2 - 0.5 - np.arange(height))
    return np.dstack([x, y, np.full_like(x, -focal)]) @ pose[:3, :3].T


def can(pose):
    """A cylinder round the z axis, whose label is printed twice."""
    directions, origin = _directions(pose, 200, 160, 240), pose[:3, 3]
    square, along = (directions[..., :2] ** 2).sum(axis=2), directions[..., :2] @ origin[:2]
    reach = along**2 - square * (origin[:2] @ origin[:2] - 1)
    x, y, z = (origin + (-(along + np.sqrt(abs(reach))) / square)[..., None] * directions).transpose(2, 0, 1)
    label = Image.fromarray(noise(0, (40, 80))[..., 0]).resize((400, 800), Image.Resampling.BICUBIC)
    u, v = (400 * np.arctan2(y, x) / np.pi).astype(int) % 400, (400 + 127 * z).astype(int) % 800
    return np.dstack([np.where(reach > 0, np.asarray(label)[v, u], 128).astype(np.uint8)] * 3)


def photograph(pose, width=320, height=240, focal=360):
    """The three planes x = 0, y = 0 and z = 0, each covered in blobs."""
    directions = _directions(pose, width, height, focal)
    t = np.where(directions < 0, -pose[:3, 3] / directions, np.inf)
    points = pose[:3, 3] + t.min(axis=2, keepdims=True) * directions
    texture = np.asarray(
        Image.fromarray(noise(0, (160, 160))[..., 0]).resize((1600, 1600), Image.Resampling.BICUBIC)
    )
    u, v = (800 + 120 * points @ [[1, 0], [0, 1], [-0.7, -0.7]]).astype(int).transpose(2, 0, 1) % 1600
    return np.dstack([texture[u, v]] * 3)
