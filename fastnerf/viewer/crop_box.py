"""Handles for the run's crop box. Every change is saved with the run."""

import asyncio
from typing import Any

import torch
from torch import Tensor

from fastnerf.core.crop import EDGES, Crop, upright_axes
from fastnerf.outputs import cropping, subject
from fastnerf.viewer.stage import Stage, reporting

GREEN = (20, 170, 90)


class CropBox:
    def __init__(self, client: Any, stage: Stage) -> None:
        self.scene, self.stage, self.axes = client.scene, stage, upright_axes(stage.run.space)
        self.crop: Crop | None = None
        self.handles: list[Any] = []  # one on each face, in the order of the box's numbers
        self.outline: Any = None
        self.switch = client.gui.add_checkbox("Crop", False, hint="Saved, for render, mesh and export")
        self.switch.on_update(self._switch)
        self.note = client.gui.add_text("Box", "", multiline=True, disabled=True, visible=False)
        with reporting(self.note):
            if crop := cropping.saved(stage.run):
                self._open(crop.corners)
                self.switch.value = True

    async def _switch(self, event: Any) -> None:
        if event.client is None:  # set from here
            return
        corners = await asyncio.to_thread(self._around_subject) if self.switch.value else None
        for node in filter(None, [*self.handles, self.outline]):
            node.remove()
        self.crop, self.handles, self.outline, self.note.visible = None, [], None, False
        if corners is not None and self.switch.value:
            self._open(corners)
        with reporting(self.note):
            cropping.save(self.stage.run, self.crop)

    def _around_subject(self) -> Tensor:  # [2, 3]
        run = self.stage.run
        points = subject.subject_points(run, rays=2048)
        corners = subject.bounds(run, points if len(points) else self.stage.focus[None])
        margin = max(
            0.08 * float(corners.diff(dim=0).max()), (0.01 if len(points) else 0.3) * self.stage.distance
        )
        return corners + torch.tensor([[-margin], [margin]])

    def _open(self, corners: Tensor) -> None:
        wxyz = self.stage.so3.from_matrix(self.axes.T.numpy()).wxyz
        size = 0.08 * self.stage.distance * self.stage.run.space.scale
        for face in range(6):
            along = tuple(axis == face % 3 for axis in range(3))
            handle = self.scene.add_transform_controls(
                f"/crop/{face}", size, active_axes=along, disable_rotations=True, depth_test=False, wxyz=wxyz
            )
            handle.on_update(self._moved)
            self.handles.append(handle)
        self._show(corners)

    async def _moved(self, event: Any) -> None:
        if not self.crop or event.target not in self.handles:
            return
        corners, (side, axis) = self.crop.corners, divmod(self.handles.index(event.target), 3)
        place = float(self.stage.unshown(event.target.position) @ self.axes[axis])
        outward, opposite = 2 * side - 1, float(corners[1 - side, axis])
        corners[side, axis] = opposite + outward * max(
            outward * (place - opposite), 1e-3 * self.stage.distance
        )
        self._show(corners)
        with reporting(self.note):
            cropping.save(self.stage.run, self.crop)

    def _show(self, corners: Tensor) -> None:
        self.crop = Crop(tuple(corners.flatten().tolist()), self.stage.run.space)
        middle = corners.mean(dim=0)
        faces = middle + (corners - middle).diag_embed().flatten(0, 1)
        for handle, position in zip(self.handles, self.stage.shown(faces @ self.axes)):
            handle.position = position
        edges = self.stage.shown(self.crop.vertices[torch.tensor(EDGES)])
        self.outline = self.scene.add_line_segments(
            "/outline", edges, GREEN, thickness=2, thickness_units="screen"
        )
        self.note.value, self.note.visible = str(self.crop), True
