"""The built-in scene: cameras around the still life, whose views are traced when asked for."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fastnerf.scenes.capture import Capture, View
from fastnerf.scenes.geometry import BLENDER_DISTANCE
from fastnerf.scenes.images import Size, reduced_size
from fastnerf.scenes.still_life import trace

SIDE = 400
ANGLE = 0.66  # the field of view, in radians
FOCAL = 0.5 / math.tan(ANGLE / 2)  # in image widths
VIEWS = {"train": 60, "val": 4, "test": 8}
# Where in a pixel the rays of an edge go: a lattice with no two in a row or column.
SUBPIXELS = ((np.arange(8) * np.array([[1], [3]]) % 8 + 0.5) / 8).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Traced:
    """One view, as a picture that exists at every size."""

    pose: np.ndarray
    finest = 1

    def size(self, full: Size, downscale: int) -> Size:
        return reduced_size(full, downscale)

    def source(self, downscale: int) -> "Traced":
        return self

    def floats(self, size: Size) -> np.ndarray:  # [H, W, 4] float32 premultiplied
        width, height = size
        rows, columns = np.indices((height, width), dtype=np.float32)
        image = self._trace(columns + 0.5, rows + 0.5, size)
        # One ray gives a pixel's mean where the picture is close to linear; the rest get more.
        padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), mode="edge")
        around = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
        edge = np.abs(around - 4 * image).max(axis=0) > 0.15
        image[:, edge] = self._trace(
            columns[edge] + SUBPIXELS[0, :, None], rows[edge] + SUBPIXELS[1, :, None], size
        ).mean(axis=1)
        return np.ascontiguousarray(image.transpose(1, 2, 0))

    def bytes(self, size: Size) -> np.ndarray:  # [H, W, 4] uint8 straight RGBA
        image = self.floats(size)
        image[..., :3] /= image[..., 3:].clip(min=1e-6)
        return (image * 255).round().astype(np.uint8)

    def _trace(self, x: np.ndarray, y: np.ndarray, size: Size) -> np.ndarray:  # [4, *x.shape]
        pose = self.pose.astype(np.float32)
        local = np.stack([x - size[0] / 2, size[1] / 2 - y, np.full_like(x, -FOCAL * size[0])])
        return trace(pose[:, 3:], pose[:, :3] @ local.reshape(3, -1)).reshape(4, *x.shape)


def capture() -> Capture:
    intrinsics = (FOCAL * SIDE, FOCAL * SIDE, SIDE / 2, SIDE / 2)
    splits = {
        split: [
            View(f"{split}/r_{i}", pose, intrinsics, (SIDE, SIDE), Traced(pose))
            for i, pose in enumerate(poses(split, count))
        ]
        for split, count in VIEWS.items()
    }
    return Capture("built-in", splits, bounded=True)


def poses(split: str, count: int) -> list[np.ndarray]:  # [3, 4] each
    """Training cameras spiral evenly over a dome; the others circle it."""
    if split == "train":
        return [
            _orbit(i * math.pi * (3 - 5**0.5), math.asin(0.1 + 0.85 * (i + 0.5) / count))
            for i in range(count)
        ]
    start, elevation = {"val": (-0.6, 0.7), "test": (-1.3, 0.45)}[split]
    return [_orbit(start + 2 * math.pi * i / count, elevation) for i in range(count)]


def write_blender(folder: Path, size: int = 32, views: int = 12) -> Path:
    """Save the scene in Blender's layout, with `views` to train on and a quarter as many to test."""
    for split in VIEWS:
        (folder / split).mkdir(parents=True, exist_ok=True)
        frames = []
        for index, pose in enumerate(poses(split, views if split == "train" else max(views // 4, 1))):
            Image.fromarray(Traced(pose).bytes((size, size))).save(folder / split / f"r_{index}.png")
            frames.append(
                {"file_path": f"./{split}/r_{index}", "transform_matrix": [*pose.tolist(), [0, 0, 0, 1]]}
            )
        (folder / f"transforms_{split}.json").write_text(
            json.dumps({"camera_angle_x": ANGLE, "frames": frames})
        )
    return folder


def _orbit(azimuth: float, elevation: float) -> np.ndarray:
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    back = np.array([right[1] * math.cos(elevation), -right[0] * math.cos(elevation), math.sin(elevation)])
    return np.stack([right, np.cross(back, right), back, BLENDER_DISTANCE * back], axis=1)
