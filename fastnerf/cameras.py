"""Cameras and their rays, in the scene's own coordinates.

V counts views and R rays. Camera axes are right, up, backward. A ray's direction is one unit long along the
optical axis, so its `t` is a depth, not a distance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Cameras:
    poses: Tensor  # [V, 3, 4] float64, camera to world
    intrinsics: Tensor  # [V, 4] float64: fx, fy, cx, cy in pixels; the first pixel's centre is (0.5, 0.5)
    sizes: Tensor  # [V, 2] int64: width, height
    distortion: Tensor | None = None  # [V, K] float64; None for pinholes

    def __len__(self) -> int:
        return len(self.poses)

    def tensors(self) -> dict[str, Tensor]:
        """The fields by name: `Cameras(**cameras.tensors())` is a copy."""
        return {k: v for k in self.__dataclass_fields__ if (v := getattr(self, k)) is not None}

    def select(self, views: Sequence[int]) -> "Cameras":
        return Cameras(**{name: tensor[list(views)] for name, tensor in self.tensors().items()})

    def to(self, device: torch.device) -> "Cameras":
        return Cameras(**{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def resized(self, sizes: Tensor) -> "Cameras":  # [V, 2] or [2]
        """The same fields of view on images of other sizes."""
        sizes = sizes.expand_as(self.sizes).contiguous()
        ratio = sizes.double() / self.sizes
        return replace(self, intrinsics=self.intrinsics * ratio.repeat(1, 2), sizes=sizes)

    @cached_property
    def pixel_count(self) -> int:
        return int(self.sizes.prod(dim=1).sum())

    def rays(
        self,
        view: Tensor,  # [R] int64, or [1] when all rays share a view
        xy: Tensor,  # [R, 2] image position in pixels, right and down
    ) -> tuple[Tensor, Tensor]:  # origins and directions, [R, 3] float64
        """Rays through image positions. Never reads a value on the host, so a CUDA graph can hold it."""
        intrinsics, poses = self.intrinsics[view], self.poses[view]
        x, y = ((xy - intrinsics[:, 2:]) / intrinsics[:, :2]).split(1, dim=1)
        directions = x * poses[..., 0] - y * poses[..., 1] - poses[..., 2]
        return poses[..., 3].expand_as(directions), directions


def evenly_spaced(count: int, most: int | None) -> list[int]:
    """At most `most` of the indices below `count`."""
    most = count if most is None else min(most, count)
    return [index * count // most for index in range(most)]
