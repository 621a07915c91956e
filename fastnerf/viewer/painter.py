"""Drawing each tab's view: coarse while its camera moves, and then ever sharper."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fastnerf.core.cameras import Cameras
from fastnerf.core.crop import Crop
from fastnerf.models.base import Pixels
from fastnerf.outputs.depth import colour_depth, depth_range, surface_depth
from fastnerf.outputs.metrics import to_bytes
from fastnerf.runs.run import Run
from fastnerf.viewer.tab import Tab

log = logging.getLogger(__name__)
MIN_RAYS = 256
SETTLE = 0.15  # seconds without a move before the picture sharpens
TRAINING_SECONDS = 0.5  # the most that a picture of a model in training takes; it is soon out of date
TRAINING_SHARE = 0.1  # of the time, at most, goes to redrawing a still view of a model in training


class Painter:
    def __init__(self, run: Run, training: bool) -> None:
        self.run, self.training = run, training
        self.tabs: list[Tab] = []  # replaced, never changed, since another thread reads it
        self.closed = threading.Event()
        gpu = run.model.backend.gpu
        self.frame_seconds = 1 / 30 if gpu else 1 / 5  # the aim while moving
        self.speed = 1e6 if gpu else 1e3  # rays a second; measured from the first frame on

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._paint, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.closed.set()
            thread.join()

    def finish(self) -> None:
        """Leave each tab with the trained model at full resolution."""
        for tab in self.tabs:
            with self._surviving():
                self._send(tab, self._full(tab), lambda: False)

    def draw(
        self, camera: Cameras, stale: Callable[[], bool], crop: Crop | None = None, layer: str = "colour"
    ) -> Tensor | None:
        """The view as bytes, in bands of about a frame's time, so a move can cut it short."""
        width, height = camera.sizes[0].tolist()
        rows = max(1, int(max(MIN_RAYS, 1.5 * self.speed * self.frame_seconds)) // width)
        bands, seconds, backend = [], 0.0, self.run.model.backend
        run = replace(self.run, crop=crop) if crop else self.run
        render: Callable = run.render_bytes if layer == "colour" else run.render_view
        for top in range(0, height, rows):
            if stale():
                return None
            intrinsics = camera.intrinsics - torch.tensor([0, 0, 0, top])
            band = replace(
                camera, intrinsics=intrinsics, sizes=torch.tensor([[width, min(rows, height - top)]])
            )
            with self.run.lock:
                if backend.gpu:  # queued training steps are no part of the speed
                    torch.cuda.synchronize(backend.device)
                start = time.perf_counter()
                bands.append(render(band, 0))
                seconds += time.perf_counter() - start
        self.speed = camera.pixel_count / seconds
        return (
            torch.cat(bands)
            if layer == "colour"
            else self._picture(Pixels(*map(torch.cat, zip(*bands))), layer)
        )

    def _paint(self) -> None:
        while not self.closed.is_set():
            with self._surviving():
                if not any([self._update(tab) for tab in self.tabs]):
                    self.closed.wait(0.005 if self.tabs else 0.1)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a failed frame must end neither the viewer nor the training
            log.warning("The viewer could not draw a frame: %s", error)
            self.closed.wait(1)

    def _update(self, tab: Tab) -> bool:
        """Draw the tab's next picture, if one is due. Says whether there was work."""
        if self.training:
            tab.say(self.run.status)
        state, start = tab.wanted(), time.monotonic()
        moved = state != tab.state
        if not moved and start < tab.due:
            return False
        full = self._full(tab)
        if self.training:
            full = min(full, max(MIN_RAYS, int(self.speed * TRAINING_SECONDS)))
        rays = min(full, max(MIN_RAYS, int(self.speed * self.frame_seconds)) if moved else 6 * tab.rays)
        if self._send(tab, rays, lambda: self.closed.is_set() or (not moved and tab.wanted() != state)):
            if rays < full:
                rest = SETTLE if moved else 0
            else:
                rest = max(1, (time.monotonic() - start) / TRAINING_SHARE) if self.training else math.inf
            tab.state, tab.rays, tab.due = state, rays, time.monotonic() + rest
        return True

    def _full(self, tab: Tab) -> int:
        window = tab.window().double()
        return int((window * min(1, tab.side.value / window.max())).prod())

    def _send(self, tab: Tab, rays: int, stale: Callable[[], bool]) -> bool:
        camera, start = tab.camera(), time.monotonic()
        size = (camera.sizes[0] * math.sqrt(rays / camera.pixel_count)).round().long().clamp(min=1)
        picture = self.draw(camera.resized(size), stale, tab.box.crop, tab.layer.value)
        if picture is None or tab not in self.tabs:
            return False
        tab.client.scene.set_background_image(picture.numpy(), format="jpeg", jpeg_quality=90)
        tab.client.flush()
        tab.caption.value = "{}×{} in {:.0f} ms".format(*size.tolist(), 1000 * (time.monotonic() - start))
        return True

    def _picture(self, pixels: Pixels, layer: str) -> Tensor:
        if layer == "depth":
            sample = surface_depth(pixels)[pixels.opacity > 0.5]
            return colour_depth(pixels, *depth_range(self.run, sample[:: 1 + len(sample) // 4096]))
        return to_bytes(pixels.opacity[..., None].repeat(1, 1, 3))
