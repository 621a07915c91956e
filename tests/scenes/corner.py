"""Photographs of a textured corner, for structure from motion."""

import numpy as np
from PIL import Image

from tests.scenes.writers import look_at, noise


def walk(count):
    return [
        look_at([4 * np.cos(a), 4 * np.sin(a), 2.5 + 0.3 * (i % 2)], (0.5, 0.5, 0.5))
        for i, a in enumerate(np.linspace(0.5, 1.1, count))
    ]


def photograph(pose, width=320, height=240, focal=360):
    """The three planes x = 0, y = 0 and z = 0, each covered in blobs."""
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, height / 2 - 0.5 - np.arange(height))
    directions = np.dstack([x, y, np.full_like(x, -focal)]) @ pose[:3, :3].T
    t = np.where(directions < 0, -pose[:3, 3] / directions, np.inf)
    points = pose[:3, 3] + t.min(axis=2, keepdims=True) * directions
    texture = np.asarray(
        Image.fromarray(noise(0, (160, 160))[..., 0]).resize((1600, 1600), Image.Resampling.BICUBIC)
    )
    u, v = (800 + 120 * points @ [[1, 0], [0, 1], [-0.7, -0.7]]).astype(int).transpose(2, 0, 1) % 1600
    return np.dstack([texture[u, v]] * 3)
