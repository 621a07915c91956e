"""Cameras and their rays, in the scene's own coordinates.

V counts views and R rays. Camera axes are right, up, backward. A ray's direction is one unit long along the
optical axis, so its `t` is a depth, not a distance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEWTON_STEPS = 6  # enough for an action camera's barrel to converge within a thousandth of a pixel


class Lens(NamedTuple):
    """Distortion, from ideal image coordinates (x right, y down, at depth 1) to observed ones.

    With s = x² + y², the radius is multiplied by

        (1 + k1 s + k2 s² + k3 s³ + k4 s⁴) / (1 + d1 s + d2 s² + d3 s³)

    and p1 and p2 add Brown's tangential terms. A fisheye first replaces the radius by its angle.
    """

    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0
    d1: float = 0
    d2: float = 0
    d3: float = 0
    p1: float = 0
    p2: float = 0
    fisheye: float = 0  # 1 or 0


@dataclass(frozen=True, eq=False)
class Cameras:
    poses: Tensor  # [V, 3, 4] float64, camera to world
    intrinsics: Tensor  # [V, 4] float64: fx, fy, cx, cy in pixels; the first pixel's centre is (0.5, 0.5)
    sizes: Tensor  # [V, 2] int64: width, height
    distortion: Tensor | None = None  # [V, 10] float64, each row a `Lens`; None for pinholes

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
        plane, forward = (xy - intrinsics[:, 2:]) / intrinsics[:, :2], poses[..., 2]
        if self.distortion is not None:
            plane, depth = _undistort(plane, self.distortion[view])
            forward = forward * depth
        directions = plane[:, :1] * poses[..., 0] - plane[:, 1:] * poses[..., 1] - forward
        return poses[..., 3].expand_as(directions), directions

    def pixel_rays(self, view: int) -> tuple[Tensor, Tensor]:  # [height * width, 3] float64 each
        """Rays through the centre of every pixel of a view, row by row."""
        width, height = (torch.arange(n, device=self.poses.device) for n in self.sizes[view].tolist())
        return self.rays(width.new_full((1,), view), torch.cartesian_prod(height, width).flip(1) + 0.5)


def _undistort(
    observed: Tensor, lens: Tensor
) -> tuple[Tensor, Tensor]:  # [R, 2], [R or 1, 10] -> [R, 2], [R, 1]
    """Ideal image coordinates and their depth, which is 1 except beyond 84° in a fisheye."""
    orders = torch.arange(5, dtype=lens.dtype, device=lens.device)
    polynomials = F.pad(F.pad(lens[:, :7], (0, 1)).view(-1, 2, 4), (1, 0), value=1)  # numerator, denominator
    terms = torch.cat(
        [polynomials, (2 * orders * polynomials).roll(-1, dims=2)], dim=1
    )  # and twice their slopes
    tangential = lens[:, 7:9].flip(1)
    point = observed
    # Newton's method with the radial Jacobian, gain I + slope v vᵀ; the tangential part is negligible.
    for _ in range(NEWTON_STEPS):
        square = (point * point).sum(dim=1, keepdim=True)
        above, below, d_above, d_below = (terms * (square**orders)[:, None]).sum(dim=2).split(1, dim=1)
        # The clamps keep rays finite in corners where a fitted polynomial folds back on itself.
        gain = (above / below).clamp(min=0.1)
        slope = torch.addcmul(d_above, gain, d_below, value=-1) / below
        factor = gain.add((point * tangential).sum(dim=1, keepdim=True), alpha=2)
        error = observed.addcmul(point, factor, value=-1).addcmul(tangential, square, value=-1)
        along = slope * (point * error).sum(dim=1, keepdim=True) / gain.addcmul(slope, square).clamp(min=0.05)
        point = point.addcdiv(error.addcmul(point, along, value=-1), gain).clamp(-10, 10)
    angle = point.norm(dim=1, keepdim=True) * lens[:, 9:]
    cosine = angle.cos()
    length = cosine.clamp(min=0.1)
    return point * (torch.sinc(angle / torch.pi) / length), cosine / length


def evenly_spaced(count: int, most: int | None) -> list[int]:
    """At most `most` of the indices below `count`."""
    most = count if most is None else min(most, count)
    return [index * count // most for index in range(most)]
