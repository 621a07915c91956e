"""A trained scene, ready to render."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.cameras import Cameras
from fastnerf.core.crop import Crop
from fastnerf.core.errors import UserError
from fastnerf.core.space import Rays, Space, constant
from fastnerf.models.base import Drawable, Pixels
from fastnerf.scenes import Scene
from fastnerf_kernels import frame_torch


@dataclass(eq=False)
class Run:
    model: Drawable = field(repr=False)
    cameras: dict[str, Cameras] = field(repr=False)  # by split, at the run's downscale
    scene: Path | None  # None for the built-in scene, or one in memory
    folder: Path | None
    step: int = 0  # steps trained
    seconds: float = 0.0  # spent on them
    # Held for each training step and each chunk of rays, so that another thread may render during training.
    lock: threading.RLock = field(default_factory=threading.RLock, repr=False)
    status: str = ""  # while it trains, the latest line of progress
    crop: Crop | None = None  # nothing outside it is drawn
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)  # what it was trained with
    images: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)  # digests, by split and name
    data: Scene | None = field(default=None, repr=False)  # a scene that exists only in memory
    metrics: dict[str, float] = field(default_factory=dict, repr=False)  # the latest that `fit` logged

    @property
    def name(self) -> str:
        return self.folder.resolve().name if self.folder else "fastnerf"

    @property
    def config(self) -> Config:
        return self.model.config

    @property
    def space(self) -> Space:
        return self.model.space

    def render_rays(self, origins: Any, directions: Any) -> Pixels:
        """Render rays `origin + t * direction` in the scene's own coordinates, over the run's background.

        Takes tensors or arrays [..., 3] that broadcast, and returns tensors on the device of `origins`.
        Directions are used as given, not normalised, so `depth` is in units of their length.
        """
        origins, directions = torch.as_tensor(origins).detach(), torch.as_tensor(directions).detach()
        shapes = f"{tuple(origins.shape)} and {tuple(directions.shape)}"
        if origins.shape[-1:] != (3,) or directions.shape[-1:] != (3,):
            raise UserError(f"Origins and directions must be [..., 3], not {shapes}")
        try:
            origins, directions = torch.broadcast_tensors(origins, directions)
        except RuntimeError as error:
            raise UserError(f"Origins and directions must match in shape, not be {shapes}") from error
        if not (origins.isfinite().all() and directions.isfinite().all() and directions.any(dim=-1).all()):
            raise UserError("Origins and directions must be finite, and no direction may be zero")
        shape, size = origins.shape[:-1], self.model.chunk_rays
        origins, directions = origins.reshape(-1, 3), directions.reshape(-1, 3)
        result = torch.empty(len(origins), 5, dtype=torch.float32, device=origins.device)
        for start in range(0, len(origins), size):
            with self.lock:
                rays = (x[start : start + size].to(self.model.backend.device) for x in (origins, directions))
                result[start : start + size] = self._render(*rays)
        return _unpack(result.view(*shape, 5))

    def render_view(self, cameras: Cameras, index: int) -> Pixels:
        """One camera's image, [height, width, ...] on the CPU."""
        (width, height), device, size = (
            cameras.sizes[index].tolist(),
            self.model.backend.device,
            self.model.chunk_rays,
        )
        with self.lock:
            camera = cameras.select([index]).to(device)
            result = torch.empty(width * height, 5, device=device)
        for start in range(0, width * height, size):
            with self.lock:
                pixels = range(width * height)[start : start + size]
                result[start : start + size] = self._render(*_rays(camera, width, pixels))
        with self.lock:
            return _unpack(result.cpu().view(height, width, 5))

    @torch.no_grad()
    def render_bytes(self, cameras: Cameras, index: int) -> Tensor:
        """One camera's colours, [height, width, 3] uint8 on the CPU. They are rounded on the device."""
        (width, height), backend, size = (
            cameras.sizes[index].tolist(),
            self.model.backend,
            self.model.chunk_rays,
        )
        with self.lock:
            rays = self._ray_maker(cameras.select([index]), width)
            picture = torch.empty(width * height, 3, dtype=torch.uint8, device=backend.device)
        for start in range(0, width * height, size):
            with self.lock, backend.current():
                rgb, _, opacity = self._draw(rays(range(width * height)[start : start + size]))
                background = constant(self.space.background, backend.device)
                backend.op(frame_torch.paint_)(picture[start : start + size], rgb, opacity, background)
        with self.lock:
            return picture.cpu().view(height, width, 3)

    def _ray_maker(self, camera: Cameras, width: int) -> Callable[[range], Rays]:
        """Without a lens or NDC, directions are linear in the pixel's position, and three fix them all."""
        backend = self.model.backend
        if camera.distortion is not None or self.space.kind == "forward":
            camera = camera.to(backend.device)
            return lambda pixels: self.space.rays(*_rays(camera, width, pixels))
        origins, (first, right, below) = self.space.aligned(*_rays(camera, 2, range(3)))
        basis = torch.stack([origins[0], first, right - first, below - first]).to(backend.device)
        return lambda pixels: Rays(*backend.op(frame_torch.pinhole_rays)(basis, width, pixels))

    def _draw(self, rays: Rays) -> Pixels:
        return (
            self.model.render_between(rays, *self.crop.span(rays)) if self.crop else self.model.render(rays)
        )

    @torch.no_grad()
    def _render(self, origins: Tensor, directions: Tensor) -> Tensor:  # [R, 3] each -> [R, 5]
        with self.model.backend.current():
            rgb, depth, opacity = self._draw(self.space.rays(origins, directions))
        rgb = rgb + (1 - opacity[:, None]) * constant(self.space.background, rgb.device)
        depth = self.space.depth(origins, directions, depth, opacity)
        return torch.cat([rgb.clamp(0, 1), depth[:, None], opacity[:, None].clamp(0, 1)], dim=1)


def _rays(camera: Cameras, width: int, pixels: range) -> tuple[Tensor, Tensor]:
    """Through the centres of pixels, counted row by row."""
    pixel = torch.arange(pixels.start, pixels.stop, device=camera.poses.device)
    return camera.rays(pixel.new_zeros(1), torch.stack([pixel % width, pixel // width], dim=1) + 0.5)


def _unpack(result: Tensor) -> Pixels:
    return Pixels(result[..., :3].contiguous(), result[..., 3].contiguous(), result[..., 4].contiguous())
