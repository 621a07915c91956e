"""Ray-traced photographs of a few stones, whose true cameras and depths are known."""

import json
from dataclasses import dataclass

import numpy as np

from tests.scenes.writers import look_at, save

STONES = ((0.1, -0.1, 0.1, 0.6), (-0.7, 0.5, -0.2, 0.3), (0.6, 0.7, -0.25, 0.25))  # centre and radius
GROUND = -0.5


def dome(count=20, radius=3.5):
    turns, heights = 2.4 * np.arange(count), np.linspace(0.25, 0.8, count)
    return [
        look_at(radius * np.array([np.cos(a), np.sin(a), z]) / np.hypot(1, z)) for a, z in zip(turns, heights)
    ]


def flight(height=3.0, reach=4.0):
    """Rows of cameras that look straight down."""
    places = [(x, y, GROUND + height) for y in np.linspace(-2, 2, 5) for x in np.linspace(-reach, reach, 8)]
    return [look_at(place, np.multiply(place, [1, 1, 0]) - [0, 0, 9], up=(0, 1, 0)) for place in places]


def facade(count=12, distance=4.0):
    """Hand-held cameras that face one way."""
    shake = np.random.default_rng(0).normal(0, 0.15, (count, 2, 3))
    places = [(0.5 * (i % 4) - 0.75, -distance, 1 + 0.4 * (i // 4)) for i in range(count)]
    return [look_at(place + a / 2, b) for place, (a, b) in zip(places, shake)]


def street(count=16):
    return [
        look_at((1.6 + 0.1 * np.sin(i), 0.4 * i - 6, 0.5), (np.sin(i / 2), 0.4 * i, -1)) for i in range(count)
    ]


def marble(points):  # [..., 3] -> [..., 3]
    waves = np.random.default_rng(1).normal(size=(3, 12)) * np.geomspace(1, 8, 12)
    return 0.5 + 0.11 * np.sin(points @ waves + np.arange(12)).reshape(*points.shape[:-1], 4, 3).sum(axis=-2)


@dataclass
class Studio:
    finish: str = "marble"  # or "bare", "chequered" or "mirror"
    ground: bool = True  # without it, the stones float on transparency
    stones: tuple = STONES
    size: tuple = (72, 54)
    focal: float = 80.0

    def trace(self, pose):
        """Four unit rays a pixel, with the distances and normals of what they hit."""
        width, height = self.size
        x, y = np.meshgrid(np.arange(0.25, width, 0.5) - width / 2, height / 2 - np.arange(0.25, height, 0.5))
        rays = np.dstack([x, y, np.full_like(x, -self.focal)]) @ pose[:3, :3].T
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
        t, normals = np.full(x.shape, np.inf), np.zeros_like(rays) + np.array([0, 0, 1])
        if self.ground:
            t = np.where(rays[..., 2] < -0.05, (GROUND - pose[2, 3]) / rays[..., 2].clip(max=-0.05), t)
        for *centre, radius in self.stones:
            offset = centre - pose[:3, 3]
            along = rays @ offset
            chord = radius**2 + along**2 - offset @ offset
            entry = along - np.sqrt(np.abs(chord))
            hit = (chord > 0) & (entry > 0) & (entry < t)
            t[hit], normals[hit] = entry[hit], (entry[hit, None] * rays[hit] - offset) / radius
        return rays, t, normals

    def depth(self, pose):  # [2 H, 2 W] along the optical axis; 0 for the sky
        rays, t, _ = self.trace(pose)
        return np.where(np.isfinite(t), -t * (rays @ pose[:3, 2]), 0)

    def photograph(self, pose):  # [H, W, 4] uint8
        (width, height), (rays, t, normals) = self.size, self.trace(pose)
        hit = np.isfinite(t)[..., None]
        points = pose[:3, 3] + np.where(hit, t[..., None], 0) * rays
        colours = {
            "marble": lambda: marble(points),
            "bare": lambda: 0.55 + 0.25 * normals[..., [2, 2, 2]],
            "chequered": lambda: 0.2 + 0.6 * (np.floor(2.5 * points + 0.1).sum(axis=2) % 2)[..., None],
            "mirror": lambda: marble(rays - 2 * normals * (rays * normals).sum(axis=2, keepdims=True)),
        }[self.finish]()
        alpha = hit | self.ground
        image = np.dstack([np.where(hit, colours, [0.6, 0.7, 0.9]), alpha])
        return (image.reshape(height, 2, width, 2, 4).mean(axis=(1, 3)) * 255).round().astype(np.uint8)

    def photographs(self, poses):
        return [self.photograph(pose) for pose in poses]

    def write(self, root, poses, stated=None, **keys):
        """A scene of photographs from `poses`, whose file gives the `stated` ones."""
        frames = []
        for index, (pose, matrix) in enumerate(zip(poses, poses if stated is None else stated)):
            save(root / f"images/{index:02}.png", self.photograph(pose))
            frames.append({"file_path": f"images/{index:02}.png", "transform_matrix": matrix.tolist()})
        (root / "transforms.json").write_text(json.dumps({"fl_x": self.focal, "frames": frames} | keys))
        return root
