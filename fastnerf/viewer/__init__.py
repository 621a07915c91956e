"""A browser viewer, on viser.

The browser works in float32 with fixed clipping planes, so it is shown the scene centred and scaled as the
model is. viser's cameras look along +z with +y down; ours look along -z with +y up.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastnerf.core.cameras import Cameras, evenly_spaced
from fastnerf.core.errors import UserError, require
from fastnerf.models.base import Pixels
from fastnerf.outputs import camera_paths
from fastnerf.outputs.depth import colour_depth, depth_range, surface_depth
from fastnerf.outputs.metrics import to_bytes
from fastnerf.runs.run import Run
from fastnerf.viewer.server import running

log = logging.getLogger(__name__)
FLIP = torch.tensor([1.0, -1.0, -1.0, 1.0], dtype=torch.float64)  # the columns of a pose, either way
MIN_RAYS = 256
SETTLE = 0.15  # seconds without a move before the picture sharpens
TRAINING_SECONDS = 0.5  # the most that a picture of a model in training takes; it is soon out of date
TRAINING_SHARE = 0.1  # of the time, at most, goes to redrawing a still view of a model in training


def view(run: Run, host: str = "127.0.0.1", port: int = 8080) -> None:
    """Serve the viewer until interrupted."""
    with serve(run, host, port, training=False), contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)


@contextlib.contextmanager
def serve(run: Run, host: str = "127.0.0.1", port: int = 8080, training: bool = True) -> Iterator[str]:
    """Serve the viewer in the background, and yield its address. A busy port gives way to the next.

    With `training`, still views are redrawn now and then, to follow a model that changes.
    """
    with running(host, port) as (server, url), contextlib.ExitStack() as stack:
        viewer = Viewer(run, server, training)
        painter = threading.Thread(target=viewer.paint, daemon=True)
        painter.start()
        stack.callback(painter.join)
        stack.callback(viewer.closed.set)
        log.info("Viewer at %s", url)
        yield url


@dataclass
class Canvas:
    """What one browser tab is being shown."""

    state: tuple = ()  # the camera and the controls
    rays: int = 0  # in the picture last sent
    due: float = 0  # when to draw the same state again


class Viewer:
    """The controls, and one thread that draws for every tab."""

    def __init__(self, run: Run, server: Any, training: bool) -> None:
        self.run, self.server, self.training = run, server, training
        self.so3 = require("viser.transforms", "viewer").SO3
        self.closed = threading.Event()
        self.centre = torch.tensor(run.space.centre, dtype=torch.float64)
        self.keys: list[Cameras] = []
        gpu = run.model.backend.gpu
        self.frame_seconds = 1 / 30 if gpu else 1 / 5  # the aim while moving
        self.speed = 1e6 if gpu else 1e3  # rays a second; measured from the first frame on

        train, gui = run.cameras["train"], server.gui
        gui.configure_theme(show_share_button=False, show_logo=False)
        self.layer = gui.add_dropdown("Show", ("colour", "depth", "opacity"))
        self.side = gui.add_slider("Resolution", 64, 2048, 32, 1024 if gpu else 384, hint="Longer side")
        cameras = gui.add_checkbox("Training cameras", False)
        self.status = gui.add_text("Frame", "", disabled=True)
        with gui.add_folder("Camera path"):
            self.frames = gui.add_slider("Frames", 2, 1200, 1, 120)
            gui.add_button("Add keyframe").on_click(self._add_key)
            gui.add_button("Clear").on_click(self._clear_keys)
            gui.add_button("Save path").on_click(self._save_path)
            self.note = gui.add_text("Path", "no keyframes", multiline=True, disabled=True)

        server.scene.set_up_direction(run.space.up)
        start = camera_paths.tour(run.space, train, 1)
        server.initial_camera.position = self._shown(start.poses[0, :, 3])
        server.initial_camera.look_at = self._shown(camera_paths.focus(run.space, train))
        server.initial_camera.fov = _fov(start, 0)
        group = server.scene.add_frame("/train", show_axes=False, visible=False)
        cameras.on_update(lambda _: setattr(group, "visible", cameras.value))
        for index in evenly_spaced(len(train), 300):
            self._add_frustum(f"/train/{index}", train.select([index]), (230, 120, 20))

    def paint(self) -> None:
        canvases: dict[int, Canvas] = {}
        while not self.closed.is_set():
            clients = self.server.get_clients()
            canvases = {key: canvases.get(key, Canvas()) for key in clients}
            try:
                drawn = [self._update(clients[key], canvas) for key, canvas in canvases.items()]
            except Exception as error:  # a failed frame must end neither the viewer nor the training
                log.warning("The viewer could not draw a frame: %s", error)
                self.closed.wait(1)
                continue
            if not any(drawn):
                self.closed.wait(0.005 if clients else 0.1)

    def _update(self, client: Any, canvas: Canvas) -> bool:
        """Draw a quick picture after a move, then ever sharper ones. Says whether there was work."""
        state, start = self._state(client), time.monotonic()
        moved = state != canvas.state
        if not moved and start < canvas.due:
            return False
        camera = self._camera(client)
        window = camera.sizes[0].double()
        full = int((window * min(1, self.side.value / window.max())).prod())
        if self.training:
            full = min(full, max(MIN_RAYS, int(self.speed * TRAINING_SECONDS)))
        rays = max(MIN_RAYS, int(self.speed * self.frame_seconds)) if moved else 6 * canvas.rays
        rays = min(rays, full)
        camera = camera.resized((window * math.sqrt(rays / window.prod())).round().long().clamp(min=1))
        if (pixels := self._draw(camera, lambda: not moved and self._state(client) != state)) is None:
            return True
        client.scene.set_background_image(self._picture(pixels).numpy(), format="jpeg", jpeg_quality=90)
        client.flush()
        seconds = time.monotonic() - start
        self.status.value = "{}×{} in {:.0f} ms".format(*camera.sizes[0].tolist(), 1000 * seconds)
        if rays < full:
            rest = SETTLE if moved else 0
        else:
            rest = max(1, seconds / TRAINING_SHARE) if self.training else math.inf
        canvas.state, canvas.rays, canvas.due = state, rays, time.monotonic() + rest
        return True

    def _draw(self, camera: Cameras, stale: Callable[[], bool]) -> Pixels | None:
        """The view, in bands that each take about a frame's time, so that a move can cut it short."""
        width, height = camera.sizes[0].tolist()
        rows = max(1, int(max(MIN_RAYS, 1.5 * self.speed * self.frame_seconds)) // width)
        bands, seconds = [], 0.0
        for top in range(0, height, rows):
            if self.closed.is_set() or stale():
                return None
            intrinsics = camera.intrinsics - torch.tensor([0, 0, 0, top])
            band = replace(
                camera, intrinsics=intrinsics, sizes=torch.tensor([[width, min(rows, height - top)]])
            )
            with self.run.lock:
                if self.run.model.backend.gpu:  # queued training steps are no part of the speed
                    torch.cuda.synchronize(self.run.model.backend.device)
                start = time.perf_counter()
                bands.append(self.run.render_view(band, 0))
                seconds += time.perf_counter() - start
        self.speed = camera.pixel_count / seconds
        return Pixels(*map(torch.cat, zip(*bands)))

    def _picture(self, pixels: Pixels) -> Tensor:
        if self.layer.value == "depth":
            sample = surface_depth(pixels)[pixels.opacity > 0.5]
            return colour_depth(pixels, *depth_range(self.run, sample[:: 1 + len(sample) // 4096]))
        return to_bytes(
            pixels.rgb if self.layer.value == "colour" else pixels.opacity[..., None].repeat(1, 1, 3)
        )

    def _state(self, client: Any) -> tuple:
        camera = client.camera
        lens = camera.fov, camera.image_width, camera.image_height
        return *camera.wxyz.round(5), *camera.position.round(5), *lens, self.layer.value, self.side.value

    def _camera(self, client: Any) -> Cameras:
        camera = client.camera
        position = torch.tensor(camera.position) / self.run.space.scale + self.centre
        pose = torch.cat([torch.tensor(self.so3(camera.wxyz).as_matrix()), position[:, None]], dim=1) * FLIP
        size = torch.tensor([camera.image_width, camera.image_height]).long().clamp(min=1)
        return camera_paths.pinholes(pose[None], int(size[1]) / 2 / math.tan(camera.fov / 2), size)

    def _shown(self, point: Tensor) -> tuple[float, ...]:
        return tuple(((point - self.centre) * self.run.space.scale).tolist())

    def _add_frustum(self, name: str, camera: Cameras, colour: tuple[int, int, int]) -> None:
        pose = camera.poses[0] * FLIP
        wxyz, position = self.so3.from_matrix(pose[:, :3].numpy()).wxyz, self._shown(pose[:, 3])
        aspect = float(camera.sizes[0, 0] / camera.sizes[0, 1])
        frustum = self.server.scene.add_camera_frustum(
            name,
            _fov(camera, 0),
            aspect,
            scale=0.06,
            thickness=0.004,
            color=colour,
            wxyz=wxyz,
            position=position,
        )

        @frustum.on_click
        def _(event: Any) -> None:
            with event.client.atomic():
                event.client.camera.position = position
                event.client.camera.wxyz = wxyz

    async def _add_key(self, event: Any) -> None:  # viser runs coroutines one at a time, in order
        self.keys.append(self._camera(event.client))
        self.note.value = f"keyframes: {len(self.keys)}"

    async def _clear_keys(self, _: Any) -> None:
        self.keys.clear()
        self.note.value = "no keyframes"

    async def _save_path(self, _: Any) -> None:
        if len(self.keys) < 2:
            self.note.value = "add at least two keyframes"
            return
        folder = self.run.folder or Path()
        file = next(f for n in itertools.count(1) if not (f := folder / f"path-{n}.json").exists())
        fields = zip(*((key.poses, key.intrinsics, key.sizes) for key in self.keys))
        try:
            camera_paths.save(
                file, camera_paths.through(Cameras(*map(torch.cat, fields)), int(self.frames.value))
            )
        except UserError as error:
            self.note.value = str(error)
            return
        self.note.value = f"saved {file}"
        log.info("Saved a camera path: fastnerf render %s --path %s --out path.mp4", folder, file)


def _fov(cameras: Cameras, index: int) -> float:
    return 2 * math.atan(cameras.sizes[index, 1] / 2 / cameras.intrinsics[index, 1])
