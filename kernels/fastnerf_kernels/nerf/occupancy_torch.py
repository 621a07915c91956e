"""An occupancy grid: marching rays through it, noting where they stop, and refreshing it from the field."""

import math
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.nerf.field_torch import Field, contract, density
from fastnerf_kernels.nerf.render_torch import Options

HORIZON = 0.998  # share of the tail that is sampled; its end is infinitely far
COARSE = 64  # about the side of the grid by which marching skips empty space
SEEN, HIT = 1, 2  # bits of a mark: light reached a sample in the cell, and the sample stopped some of it
HAZE, FAINT = 1.5, 0.02  # a sample stops too little light to count when below this density and this alpha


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


def span(
    origins: Tensor, directions: Tensor, box: Tensor, radius: float, near: float
) -> tuple[Tensor, Tensor]:
    """First and last `t` of each ray in the box; the last is not above the first for a miss.

    In contracted space the first is `near` away, and the last is past the inner cube for good.
    """
    if radius:
        length = directions.norm(dim=1).clamp(min=1e-20)
        closest = -(origins * directions).sum(dim=1) / length**2
        return near / length, torch.maximum(closest, near / length) + radius / length
    planes = (box[:, None] - origins) / torch.where(directions == 0, 1e-20, directions)
    return planes.amin(dim=0).amax(dim=1).clamp(min=0), planes.amax(dim=0).amin(dim=1)


@torch.no_grad()
def march(
    origins: Tensor,  # [R, 3]
    directions: Tensor,  # [R, 3]
    jitter: Tensor | None,  # [R] where in its interval each candidate lies; None for the middle
    step: Tensor,  # between candidates, unless `length` of them would not reach the end
    occupied: Tensor,  # [G, G, G] bool
    box: Tensor,  # [2, 3] the grid's lowest and highest corner
    radius: float,  # of the contraction; 0 for none
    near: float,  # see `span`
    length: int,  # most candidates a ray
) -> tuple[
    Tensor, Tensor, Tensor
]:  # t [R, at most length], anything past the count; delta [R]; count [R] int32
    """The evenly spaced candidates that fall in occupied cells, packed to the front of each ray."""
    first, last = (x[:, None] for x in span(origins, directions, box, radius, near))
    norm = directions.norm(dim=1, keepdim=True).clamp(min=1e-20)
    tail = radius / norm
    spacing = torch.maximum(step / norm, (last + tail - first) / length)
    first = first + spacing * (0.5 if jitter is None else jitter[:, None])
    end = last + HORIZON * tail
    longest = int(((end - first) / spacing).nan_to_num(0).max().clamp(0, length - 1)) + 1 if len(first) else 1
    rays = torch.cat([first, spacing, last, tail, end, origins, directions], dim=1).T

    def place(rays: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # [11, N], [N, K] or [K]
        """Candidates' `t`, whether they come before the end, and their points [N, K, 3]."""
        # Axes come first in memory, so that every operation runs along whole rays.
        (first, spacing, last, tail, end), origins, directions = rays[..., None].split([5, 3, 3])
        s = first + index * spacing
        t = distance(s, last, tail) if radius else s
        return t, s < end, contract(torch.addcmul(origins, t, directions).permute(1, 2, 0), radius)

    # A run of candidates is skipped if both its ends lie in the open, and within two coarse cells.
    near_content = _near_content(occupied)
    reach = 2 * (box[1] - box[0]).min() / len(near_content)
    run = int((reach / step).clamp(1, length))
    _, before_end, points = place(rays.contiguous(), torch.arange(0, longest + run, run, device=rays.device))
    close = _look_up(near_content, points, box)
    spread = points.permute(2, 0, 1).diff(dim=2).abs_().amax(dim=0) > reach
    ray, group = (before_end[:, :-1] & (close[:, :-1] | close[:, 1:] | spread)).nonzero().T

    index = group[:, None] * run + torch.arange(run, device=rays.device)
    t, before_end, points = place(rays[:, ray], index)
    keep = before_end & (index < length) & _look_up(occupied, points, box)
    count = torch.zeros_like(first[:, 0], dtype=torch.int32).index_add_(
        0, ray, keep.sum(1, dtype=torch.int32)
    )
    slots = torch.arange(max(1, int(count.max())) if len(count) else 1, device=first.device) < count[:, None]
    return t.new_zeros(slots.shape).masked_scatter_(slots, t[keep]), (spacing * norm)[:, 0], count


def _look_up(grid: Tensor, points: Tensor, box: Tensor) -> Tensor:  # [G, G, G], [..., 3] -> [...]
    cells = cells_of(points, box, len(grid))
    return grid.flatten().index_select(0, cells.flatten()).view_as(cells)


def _near_content(occupied: Tensor) -> Tensor:
    """A coarser grid, of the cells that hold or touch an occupied one."""
    factor = math.gcd(len(occupied), max(len(occupied) // COARSE, 1))
    for axis in range(3):
        occupied = reduce(torch.logical_or, occupied.unflatten(axis, (-1, factor)).unbind(axis + 1))
    occupied = F.pad(occupied, (1, 1) * 3)
    for axis in range(3):
        occupied = reduce(torch.logical_or, occupied.unfold(axis, 3, 1).unbind(3))
    return occupied


class Evidence(NamedTuple):
    """What training rays have shown."""

    grid: Tensor  # [G, G, G] recent optical depth across each cell
    stopped: Tensor  # [G, G, G] the largest weight at which a ray has stopped in each cell
    rays: Tensor  # int64: the rays behind `stopped`
    marks: Tensor  # [F, F, F] uint8, for a finer grid with an even side
    spent: Tensor  # [2] int64: samples with a weight, and the rays that they lay on


@torch.no_grad()
def observe_(
    evidence: Evidence,
    origins: Tensor,
    directions: Tensor,
    t: Tensor,  # [R, S]
    weights: Tensor,  # [R, S]
    u: Tensor,  # [R] uniform in [0, 1)
    step: Tensor,
    box: Tensor,
    radius: float,
    width: float,  # of a cell
) -> None:
    """Mark every lit sample's cell. Draw where each ray stops, and keep that cell: probes miss thin parts."""
    cdf = weights.cumsum(dim=1)
    ray, index = (weights > 0).nonzero().T
    weight, marks = weights[ray, index], evidence.marks.view(-1)
    points = contract(origins[ray] + t[ray, index, None] * directions[ray], radius)
    cells = cells_of(points, box, len(evidence.marks))
    marks[cells] |= SEEN
    marks[cells[weight > (HAZE * step).clamp(max=FAINT) * (1 - cdf[ray, index] + weight)]] |= HIT

    index = torch.searchsorted(cdf, u[:, None] * cdf[:, -1:]).clamp(max=t.shape[1] - 1)
    points = contract(origins + t.gather(1, index) * directions, radius)
    cells, weight = (
        cells_of(points, box, len(evidence.grid)).long(),
        weights.gather(1, index)[:, 0].nan_to_num(0),
    )
    evidence.grid.view(-1).scatter_reduce_(0, cells, weight * (width / step).clamp(max=1), "amax")
    evidence.stopped.view(-1).scatter_reduce_(0, cells, weight, "amax")
    evidence.rays.add_(len(weights))
    evidence.spent[0] += len(ray)
    evidence.spent[1] += len(weights)


def refresh_(
    grid: Tensor,  # [G, G, G] recent optical depth across each cell
    cells: Tensor,  # [N] int32 flat indices, all different
    jitter: Tensor,  # [N, 3] where in its cell each is probed, in [0, 1)
    field: Field,
    box: Tensor,  # [2, 3]
    width: float,  # of a cell, for turning density into optical depth
    decay: float,
    options: Options,
) -> None:
    """Let each listed cell decay, or rise to what the field shows there now."""
    size, flat = len(grid), grid.view(-1)
    corner = torch.stack([cells // size**2, cells // size % size, cells % size], dim=1)
    tau = density(field, box[0] + (corner + jitter) * ((box[1] - box[0]) / size), options.dtype) * width
    flat[cells] = torch.maximum(flat[cells] * decay, tau.nan_to_num(0).clamp(max=1))
