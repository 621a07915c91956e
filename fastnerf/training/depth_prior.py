"""Where training rays should stop: known depths, as values of `t` in a model's space."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.space import Rays, Space
from fastnerf.scenes import Scene
from fastnerf.scenes.depths import known_depths, look_up

TRUST = 3  # in a measured depth, relative to a guess


@dataclass(frozen=True, eq=False)
class DepthPrior:
    maps: Tensor  # from `known_depths`
    space: Space
    trust: float = 1

    @classmethod
    def of(cls, scene: Scene, config: Config, device: torch.device) -> Self | None:
        if config.depth_prior == "none":
            return None
        views = scene.splits["train"].views
        files = config.depth_prior == "auto" and any(view.depth for view in views)
        # An object's outlines place it well enough, so there stereo only checks the files.
        stereo = config.check_cameras and (files or scene.space.kind != "bounded")
        known = known_depths(views, files, stereo, scene.space.near)
        return cls(known.maps.to(device), scene.space, TRUST if known.measured else 1) if known else None

    def stops(
        self,
        view: Tensor,  # [R]
        places: Tensor,  # [R, 2] as shares of the image
        aimed: tuple[Tensor, Tensor],  # the rays in the scene's coordinates
        rays: Rays,  # and in the model's
        weight: Tensor,  # [R]
    ) -> Tensor:  # [R, 4] for `loss_torch.misplacement`
        """The tolerance measures a ray's error in inverse depth, where the photos' evidence is even."""
        inverse, error = look_up(self.maps, view, places).unbind(dim=1)
        zero = torch.zeros_like(error)
        if self.space.kind == "forward":  # t = 1 + 1 / z
            start, slope = (x[:, 2].float() for x in self.space.aligned(*aimed))
            scaled = start * inverse + slope
            target, a, b = 1 + inverse / scaled, error * slope.abs() / scaled**2, zero
        else:
            target, a, b = 1 / inverse, zero, error / inverse
        first, last = self.space.span(rays)
        known = (error > 0) & (target > first) & ((target < last) | (self.space.kind == "unbounded"))
        return torch.column_stack(
            [torch.stack([target, a, b], dim=1).where(known[:, None], 1), self.trust * weight * known]
        )
