"""One browser tab: its controls, its camera and its markers."""

import html
import math
from typing import Any

import numpy as np
import torch

from fastnerf.core.cameras import Cameras, evenly_spaced
from fastnerf.outputs import camera_paths
from fastnerf.viewer.crop_box import CropBox
from fastnerf.viewer.keyframes import Keyframes
from fastnerf.viewer.stage import Stage

MOST_MARKERS = 300
ORANGE = (230, 120, 20)
CLEARANCE = 8  # a marker within so many of its sizes would cover the view


class Tab:
    def __init__(self, client: Any, stage: Stage) -> None:
        self.client, self.stage, gui = client, stage, client.gui
        self.state: tuple = ()  # the camera and the controls in the picture last sent,
        self.rays = 0  # its size,
        self.due = 0.0  # and when to draw them again
        self.visited: Cameras | None = None  # the camera last looked through
        self.cameras: list[Any] = []  # the training cameras' markers, made when first wanted

        self.status = gui.add_html("")
        self.layer = gui.add_dropdown("Show", ("colour", "depth", "opacity"))
        side = 1024 if stage.run.model.backend.gpu else 384
        self.side = gui.add_slider("Resolution", 64, 2048, 32, side, hint="Longer side")
        self.marked = gui.add_checkbox("Training cameras", False)
        self.marked.on_update(self._mark_cameras)
        self.caption = gui.add_text("Frame", "", disabled=True)
        self.box = CropBox(client, stage)
        self.keyframes = Keyframes(client, stage, self.camera, self.visit)

        client.camera.up_direction = stage.run.space.up  # a page that stayed open has another run's
        self.visit(stage.start)
        client.camera.on_update(self._clear_view)

    def visit(self, camera: Cameras) -> None:
        self.visited = camera
        with self.client.atomic():
            self.stage.aim(self.client.camera, camera_paths.framed(camera, self.window()))
        self._show_markers()

    def camera(self) -> Cameras:
        """A browser's camera has no roll or distortion, so a visited one stands in until it moves."""
        visited = self._visiting()
        return (
            camera_paths.framed(visited, self.window()) if visited else self.stage.camera(self.client.camera)
        )

    def wanted(self) -> tuple:
        """Changes whenever the picture should."""
        camera = self.client.camera
        lens = camera.fov, camera.image_width, camera.image_height
        controls = self.layer.value, self.side.value, self.box.crop
        return *camera.wxyz.round(5), *camera.position.round(5), *lens, *controls

    def say(self, text: str) -> None:
        content = f'<p role="status" style="margin: 0 0.75em 0.5em; font-size: 0.8em">{html.escape(text)}</p>'
        if content != self.status.content:
            self.status.content = content

    def say_goodbye(self, title: str, body: str) -> None:
        self.say(f"{title}. {body}")
        self.client.add_notification(title, body, auto_close_seconds=20)
        self.client.flush()

    def window(self) -> torch.Tensor:
        return (
            torch.tensor([self.client.camera.image_width, self.client.camera.image_height])
            .long()
            .clamp(min=1)
        )

    def _visiting(self) -> Cameras | None:
        if visited := self.visited:
            here, there = self.stage.camera(self.client.camera).poses[0], visited.poses[0]
            offset = float((here[:, 3] - there[:, 3]).norm()) / self.stage.distance
            if math.hypot(offset, (here[:, 2] - there[:, 2]).norm()) < 1e-3:
                return visited
        return None

    async def _mark_cameras(self, _: Any) -> None:
        train = self.stage.run.cameras["train"]
        for index in evenly_spaced(len(train), 0 if self.cameras else MOST_MARKERS):
            camera = train.select([index])

            async def visit(_: Any, camera: Cameras = camera) -> None:
                self.visit(camera)

            self.cameras.append(self.stage.marker(self.client.scene, f"/train/{index}", camera, ORANGE))
            self.cameras[-1].on_click(visit)
        self._show_markers()

    async def _clear_view(self, _: Any) -> None:
        self._show_markers()

    def _show_markers(self) -> None:
        eye = self.client.camera.position
        for markers, wanted in ((self.cameras, self.marked.value), (self.keyframes.markers, True)):
            for marker in markers:
                marker.visible = wanted and bool(
                    np.linalg.norm(marker.position - eye) > CLEARANCE * marker.scale
                )
