"""The scene as the browser has it.

The browser works in float32 with fixed clipping planes, so it is shown the scene centred and scaled as the
model is. viser's cameras look along +z with +y down; ours look along -z with +y up.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError, require
from fastnerf.outputs import camera_paths
from fastnerf.runs.run import Run

FLIP = torch.tensor([1.0, -1.0, -1.0, 1.0], dtype=torch.float64)  # the columns of a pose, either way
MARKER = 0.02  # a camera marker's size, as a share of the distance to the subject


class Stage:
    """What all tabs share."""

    def __init__(self, run: Run) -> None:
        self.run, self.so3 = run, require("viser.transforms", "viewer").SO3
        self.centre = torch.tensor(run.space.centre, dtype=torch.float64)
        self.focus = camera_paths.focus(run.space, run.cameras["train"])
        self.start = camera_paths.tour(run.space, run.cameras["train"], 1)
        self.distance = float((self.start.poses[0, :, 3] - self.focus).norm())  # in the scene's units
        self.keyframe_files: set[Path] = set()  # those that open tabs are using

    def shown(self, points: Tensor) -> np.ndarray:  # [..., 3] in the scene's coordinates
        return ((points - self.centre) * self.run.space.scale).numpy()

    def unshown(self, points: Any) -> Tensor:  # [..., 3] in the browser's coordinates
        return torch.tensor(np.array(points), dtype=torch.float64) / self.run.space.scale + self.centre

    def camera(self, browser: Any) -> Cameras:
        """A browser's camera, at the size of its window."""
        rotation = torch.tensor(self.so3(browser.wxyz).as_matrix())
        pose = torch.cat([rotation, self.unshown(browser.position)[:, None]], dim=1) * FLIP
        size = torch.tensor([browser.image_width, browser.image_height]).long().clamp(min=1)
        return camera_paths.pinholes(pose[None], int(size[1]) / 2 / math.tan(browser.fov / 2), size)

    def aim(self, browser: Any, camera: Cameras) -> None:
        """Put a browser's camera where ours is, turning about the point ahead at the subject's depth."""
        backward, position = camera.poses[0, :, 2:].unbind(1)
        depth = max(float((position - self.focus) @ backward), 0.1 * self.distance)
        browser.position = self.shown(position)
        browser.look_at = self.shown(position - depth * backward)
        browser.fov = _fov(camera)

    def marker(self, scene: Any, name: str, camera: Cameras, colour: tuple[int, int, int]) -> Any:
        pose, size = camera.poses[0] * FLIP, MARKER * self.distance * self.run.space.scale
        return scene.add_camera_frustum(
            name,
            _fov(camera),
            float(camera.sizes[0, 0] / camera.sizes[0, 1]),
            scale=size,
            thickness=size / 15,
            color=colour,
            wxyz=self.so3.from_matrix(pose[:, :3].numpy()).wxyz,
            position=self.shown(pose[:, 3]),
            variant="filled",  # so that all of it can be clicked
        )


@contextlib.contextmanager
def reporting(note: Any) -> Iterator[None]:
    """Show a file's error in a text field."""
    try:
        yield
    except (UserError, OSError) as error:
        note.value, note.visible = str(error), True


def _fov(camera: Cameras) -> float:
    return 2 * math.atan(camera.sizes[0, 1] / 2 / camera.intrinsics[0, 1])
