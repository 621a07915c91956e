"""DIVeR from rays to pixels: one decoded chord mean per hit, composited front to back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.composite_torch import ray_weights
from fastnerf_kernels.diver.contraction_torch import traverse
from fastnerf_kernels.diver.decoder_torch import raw_colour, raw_density, trunk
from fastnerf_kernels.diver.traverse_torch import Voxels

GAUSS = 12**-0.5  # two points, this far either side of the middle, integrate a cubic exactly
SCRAMBLE = 40503  # 2^16 over the golden ratio: spreads neighbouring voxels over [0, 1)


class Query(NamedTuple):
    """A field, and the rays to send through it."""

    voxels: Voxels
    features: Tensor  # [P, 32]; for `draw` and `hits`, from `fold_features`
    decoder: Tensor  # packed
    origins: Tensor  # [R, 3], as are the next two
    directions: Tensor
    views: Tensor
    dtype: torch.dtype  # of the operands of matrix products
    stop: float  # a ray ends once this share of its light or less is left; if negative, never
    jitter: Tensor | None = None  # [R] in [0, 1); replaces each chord's mean by a pseudo-random point on it
    rectified: bool = False  # whether the sparsity sum counts a negative raw density as zero
    contracted: bool = False  # whether the grid fills the space of `contraction_torch`


class Sums(NamedTuple):
    """Over each ray's hits."""

    rgb: Tensor  # [R, 3] weighted, as are the next two
    depth: Tensor  # [R]
    opacity: Tensor  # [R]
    # The mean of log(1 + 2 raw_tau²). As in the authors' code, every ray counts as long as the longest.
    sparsity: Tensor  # []
    hits: Tensor  # [R] int32
    moments: Tensor  # [R, 2] of the disparity 1 / (1 + t) and its square, weighted


class Hits(NamedTuple):
    """In no set order."""

    ray: Tensor  # [H] int64
    depth: Tensor  # [H]
    tau: Tensor  # [H]
    colour: Tensor  # [H, 3]


def chord_weights(middle: Tensor, extent: Tensor) -> Tensor:  # [3, H] each -> [H, 8]
    """Each corner's trilinear weight, averaged over the chord."""
    points = torch.stack([middle - GAUSS * extent, middle + GAUSS * extent])
    x, y, z = torch.stack([1 - points, points]).unbind(dim=2)  # [corner, point, H]
    planes, z = (x[:, None] * y)[:, :, None], z / 2
    return (planes[..., 0, :] * z[:, 0]).addcmul_(planes[..., 1, :], z[:, 1]).flatten(0, 2).T.contiguous()


class _Gather(torch.autograd.Function):
    """`embedding_bag`, with its transpose as another: on a CPU, a third of the time of PyTorch's own."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(corners, weights)
        ctx.rows = len(features)
        return F.embedding_bag(corners, features.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[Tensor, None, None]:
        corners, weights = ctx.saved_tensors
        rows, order = corners.flatten().sort()
        offsets = F.pad(rows.bincount(minlength=ctx.rows), (1, 0))[:-1].cumsum(dim=0)
        weights = weights.flatten().index_select(0, order)
        return (
            F.embedding_bag(order >> 3, d_mean, offsets, per_sample_weights=weights, mode="sum"),
            None,
            None,
        )


def gather(features: Tensor, corners: Tensor, weights: Tensor) -> Tensor:  # [H, 8] twice -> [H, 32]
    """Weighted sums of rows of `features`, which alone gets a gradient."""
    return _Gather.apply(features, corners, weights.to(features.dtype))


def _padded(rows: Tensor) -> Tensor:
    """With zeros added, up to one of eight lengths an octave: a CPU compiles each new shape of product."""
    spare = -len(rows) % (1 << max(len(rows).bit_length() - 4, 0))
    return torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])])


def _first_hits(ray: Tensor) -> Tensor:  # [H], ascending -> [H]
    """Where each hit's ray begins."""
    count = ray.bincount()
    return (count.cumsum(dim=0) - count).index_select(0, ray)


def composite(hits: Hits, rays: int) -> tuple[Tensor, Tensor]:
    """Colour, depth and opacity [R, 5], and the weights [H], of hits ordered by ray and then depth."""
    place = torch.arange(len(hits.ray), device=hits.ray.device) - _first_hits(hits.ray)
    row = (place == 0).cumsum(dim=0) - 1  # rays without hits get no row
    rows, longest = (int(row[-1]) + 1, int(place.max()) + 1) if len(place) else (0, 1)
    slot = row * longest + place
    tau = hits.tau.new_zeros(rows * longest).scatter(0, slot, hits.tau)
    weight = ray_weights(tau.view(rows, longest)).flatten().gather(0, slot)
    values = torch.cat([hits.colour.T * weight, (hits.depth * weight)[None], weight[None]])
    return values.new_zeros(5, rays).scatter_add(1, hits.ray.expand(5, -1), values).T, weight


def _shade(query: Query, folded: bool) -> tuple[Hits, Tensor, Tensor]:
    """The hits that light reaches, in order, with their voxels and raw densities."""
    voxels, features, decoder, origins, directions, views, dtype, stop, jitter, *_ = query
    ray, voxel, depth, middle, extent = traverse(voxels, origins, directions, query.contracted)
    if jitter is not None:
        along = (jitter[ray] + (voxel.long() * SCRAMBLE % 65536) / 65536).frac() - 0.5
        middle, extent = middle + along * extent, torch.zeros_like(extent)
    corners, weights = voxels.corners.index_select(0, _padded(voxel)), chord_weights(middle, extent)
    weights, decoder = _padded(weights), decoder.to(dtype)
    if stop >= 0:
        with torch.no_grad():  # densities alone cost a small share of a whole pass and its gradient
            hidden = trunk(gather(features, corners, weights).to(dtype), decoder, folded)
            tau = raw_density(hidden, decoder)[: len(ray)].double().nan_to_num(0).clamp(0, 1e3)
            before = tau.cumsum(dim=0) - tau
            lit = ((before.index_select(0, _first_hits(ray)) - before).exp() > stop).nonzero().squeeze(1)
        ray, voxel, depth = (x.index_select(0, lit) for x in (ray, voxel, depth))
        corners, weights = (x.index_select(0, _padded(lit)) for x in (corners, weights))
    if stop < 0 or torch.is_grad_enabled():
        hidden = trunk(gather(features, corners, weights).to(dtype), decoder, folded)
    else:
        hidden = hidden.index_select(0, _padded(lit))
    raw_tau = raw_density(hidden, decoder)[: len(ray)].to(depth.dtype)
    colour = raw_colour(hidden, decoder, views, _padded(ray))[: len(ray)].to(depth.dtype).sigmoid()
    return Hits(ray, depth, raw_tau.relu(), colour), voxel, raw_tau


def march(
    query: Query,
    peaks: Tensor,  # [V] float32, raised in place to each voxel's largest weight
) -> Sums:
    """Training's pass, with gradients for `features` and `decoder`."""
    rays, (found, voxel, raw_tau) = len(query.origins), _shade(query, folded=False)
    sums, weight = composite(found, rays)
    peaks.scatter_reduce_(0, voxel.long(), weight.detach().float(), "amax")
    terms = torch.log1p(2 * (found.tau if query.rectified else raw_tau).square())
    count = found.ray.bincount(minlength=rays).int()
    sparsity = terms.sum() / rays / count.max().clamp(min=1)
    disparity = 1 / (1 + found.depth)
    powers = weight * torch.stack([disparity, disparity.square()])
    moments = weight.new_zeros(2, len(count)).scatter_add(1, found.ray.expand(2, -1), powers).T
    return Sums(sums[:, :3], sums[:, 3], sums[:, 4], sparsity, count, moments)


@torch.no_grad()
def hits(query: Query) -> Hits:
    """The hits before compositing, to merge with another grid's."""
    return _shade(query, folded=True)[0]


def draw(query: Query) -> Tensor:  # [R, 5] colour, depth, opacity
    """The real-time renderer."""
    return composite(hits(query), len(query.origins))[0]
