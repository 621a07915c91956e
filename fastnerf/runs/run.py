"""A trained scene, ready to render."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.space import Space, constant
from fastnerf.models.base import Model, Pixels


@dataclass(eq=False)
class Run:
    model: Model = field(repr=False)
    cameras: dict[str, Cameras] = field(repr=False)  # by split, at the run's downscale
    scene: Path | None  # None for the built-in scene
    folder: Path | None
    step: int = 0  # steps trained
    seconds: float = 0.0  # spent on them
    # Held for each training step and each chunk of rays, so that another thread may render during training.
    lock: threading.RLock = field(default_factory=threading.RLock, repr=False)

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
                pixel = torch.arange(start, min(start + size, width * height), device=device)
                xy = torch.stack([pixel % width, pixel // width], dim=1) + 0.5
                result[start : start + size] = self._render(*camera.rays(pixel.new_zeros(1), xy))
        with self.lock:
            return _unpack(result.cpu().view(height, width, 5))

    @torch.no_grad()
    def _render(self, origins: Tensor, directions: Tensor) -> Tensor:  # [R, 3] each -> [R, 5]
        with self.model.backend.current():
            rgb, depth, opacity = self.model.render(self.space.rays(origins, directions))
        rgb = rgb + (1 - opacity[:, None]) * constant(self.space.background, rgb.device)
        depth = self.space.depth(origins, directions, depth, opacity)
        return torch.cat([rgb.clamp(0, 1), depth[:, None], opacity[:, None].clamp(0, 1)], dim=1)


def _unpack(result: Tensor) -> Pixels:
    return Pixels(result[..., :3].contiguous(), result[..., 3].contiguous(), result[..., 4].contiguous())
