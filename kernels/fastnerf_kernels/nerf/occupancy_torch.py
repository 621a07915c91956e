"""An occupancy grid: marching rays through it, and refreshing it from the field."""

import torch
from torch import Tensor

from fastnerf_kernels.nerf.field_torch import Field, contract, density

HORIZON = 0.998  # share of the tail that is sampled; its end is infinitely far


def distance(s: Tensor, last: Tensor, tail: Tensor) -> Tensor:
    """`t` for a position `s` along a ray: `s` up to `last`, then even in disparity over `tail` more."""
    beyond = (s - last).clamp(min=0)
    return s - beyond + beyond / (1 - (beyond / tail.clamp(min=1e-20)).clamp(max=HORIZON))


def cells_of(points: Tensor, box: Tensor, size: int) -> Tensor:  # [..., 3], [2, 3] -> [...]
    """Flat index of the cell that holds each contracted point, or of the nearest."""
    x, y, z = (
        ((points - box[0]) * (size / (box[1] - box[0]))).nan_to_num_().clamp_(0, size - 1).int().unbind(-1)
    )
    return (x * size + y) * size + z


def march(
    origins: Tensor,  # [R, 3]
    directions: Tensor,  # [R, 3]
    spans: Tensor,  # [R, 4] first `s`, spacing, `last` and `tail`; see `distance`
    occupied: Tensor,  # [G, G, G] bool
    box: Tensor,  # [2, 3] the grid's lowest and highest corner
    radius: float,  # of the contraction; 0 for none, and then tails are 0 too
    length: int,  # most candidates a ray
) -> tuple[Tensor, Tensor]:  # t [R, at most length], anything past the count; count [R] int32
    """The evenly spaced candidates that fall in occupied cells, packed to the front of each ray."""
    first, spacing, last, tail = spans.split(1, dim=1)
    end = last + HORIZON * tail
    longest = int(((end - first) / spacing).nan_to_num(0).max().clamp(0, length - 1)) + 1 if len(spans) else 1
    s = first + torch.arange(longest, device=spans.device) * spacing
    t = distance(s, last, tail) if radius else s
    # Axes come first in memory, so that every operation runs along whole rays.
    points = torch.addcmul(origins.T.contiguous()[..., None], t[None], directions.T.contiguous()[..., None])
    cells = cells_of(contract(points.permute(1, 2, 0), radius), box, len(occupied))
    keep = (s < end) & occupied.flatten().index_select(0, cells.flatten()).view_as(s)
    count = keep.sum(dim=1, dtype=torch.int32)
    slots = torch.arange(max(1, int(count.max())) if len(count) else 1, device=spans.device) < count[:, None]
    return t.new_zeros(slots.shape).masked_scatter_(slots, t[keep]), count


def refresh_(
    grid: Tensor,  # [G, G, G] recent optical depth across each cell
    cells: Tensor,  # [N] int32 flat indices, all different
    jitter: Tensor,  # [N, 3] where in its cell each is probed, in [0, 1)
    field: Field,
    box: Tensor,  # [2, 3]
    width: float,  # of a cell, for turning density into optical depth
    decay: float,
    dtype: torch.dtype,
) -> None:
    """Let each listed cell decay, or rise to what the field shows there now."""
    size, flat = len(grid), grid.view(-1)
    corner = torch.stack([cells // size**2, cells // size % size, cells % size], dim=1)
    tau = density(field, box[0] + (corner + jitter) * ((box[1] - box[0]) / size), dtype) * width
    flat[cells] = torch.maximum(flat[cells] * decay, tau.nan_to_num(0).clamp(max=1))
