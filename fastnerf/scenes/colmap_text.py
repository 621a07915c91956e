"""COLMAP's text models, as people also write them by hand.

pycolmap cuts their names at a space, and refuses good cameras if the points do not match them.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastnerf.core.errors import UserError

POINT_BYTES = 5_000_000  # of a points file that are parsed: enough for percentiles
PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
}


def read_text_model(place: Path) -> dict[str, Any]:
    """The model as `colmap_child.py` describes a binary one."""
    cameras: dict[str, dict[str, Any]] = {}
    images: list[dict[str, Any]] = []
    points, seen = [], defaultdict(list)

    def camera(line: str) -> None:
        key, model, width, height, *values = line.split()
        names = PARAMETERS[model].split() if model in PARAMETERS else values
        parameters = dict(zip(names, map(float, values), strict=True))
        cameras[key] = {
            "model": model,
            "size": [round(float(width)), round(float(height))],
            "parameters": parameters,
        }

    def point(line: str) -> None:
        _, x, y, z, *rest = line.split()
        points.append([float(x), float(y), float(z)])
        if len(track := set(rest[4::2])) > 1:  # points from elsewhere are given an empty or a dummy track
            for key in track:
                seen[key].append(points[-1])

    def image(line: str) -> None:
        # The line after an image's own, which is often left out, holds triples that end in an integer.
        if line.rsplit(maxsplit=1)[-1].lstrip("-").isdigit() and len(line.split()) % 3 == 0:
            keypoints = np.array(line.split(), dtype=np.float64).reshape(-1, 3)
            images[-1]["keypoints"] = keypoints[keypoints[:, 2] >= 0]
            return
        key, *numbers, camera_key, name = line.split(maxsplit=9)
        w, x, y, z, *translation = map(float, numbers)
        rotation = _rotation(w, np.array([x, y, z]))
        depths = np.reshape(seen[key], (-1, 3)) @ rotation[2] + translation[2]
        pose = np.c_[rotation.T, -rotation.T @ translation]
        images.append({"name": name, "pose": pose, "depths": depths, "keypoints": [], **cameras[camera_key]})

    _read(place / "cameras.txt", camera, "CAMERA_ID MODEL WIDTH HEIGHT and that model's parameters")
    if (path := place / "points3D.txt").is_file():
        _read(path, point, "POINT3D_ID X Y Z R G B ERROR and a track", 1 + path.stat().st_size // POINT_BYTES)
    _read(place / "images.txt", image, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, for a listed camera")
    return {"images": images, "points": points}


def _read(path: Path, parse: Callable[[str], None], fields: str, stride: int = 1) -> None:
    """Parse every `stride`th line that is not blank or a comment."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(map(str.strip, file), 1):
            try:
                if number % stride == 0 and line and line[0] != "#":
                    parse(line)
            except (ValueError, LookupError, ArithmeticError) as error:
                raise UserError(f"{path}, line {number}, must hold {fields}, not {line!r:.100}.") from error


def _rotation(w: float, vector: np.ndarray) -> np.ndarray:  # [3, 3] of a quaternion of any length
    cross = np.cross(np.eye(3), vector)
    return np.eye(3) + 2 / (w * w + float(vector @ vector)) * (w * cross + cross @ cross)
