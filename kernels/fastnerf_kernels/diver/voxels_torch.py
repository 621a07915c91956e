"""DIVeR from rays to pixels: one decoded chord mean per hit, composited front to back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.composite_torch import ray_weights
from fastnerf_kernels.diver.contraction_torch import traverse
from fastnerf_kernels.diver.decoder_torch import optical_depth, raw_colour, raw_density, trunk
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
    sparse: bool = False  # whether the features' gradient may be a sparse tensor
    smooth: bool = False  # see `optical_depth`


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


def gather(features: Tensor, corners: Tensor, weights: Tensor) -> Tensor:  # [H, 8] twice -> [H, 32]
    """Weighted sums of rows of `features`, without a gradient."""
    weights = weights.to(features.dtype)
    return F.embedding_bag(corners, features.detach(), per_sample_weights=weights, mode="sum")


class Gathered(torch.autograd.Function):
    """Gives the result of `gather` its gradient, which is another sum of rows."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, corners: Tensor, weights: Tensor, mean: Tensor, sparse: bool
    ) -> Tensor:  # `mean` may have more rows than `corners`
        ctx.save_for_backward(corners, weights.to(features.dtype))
        ctx.shape, ctx.sparse = features.shape, sparse
        return mean

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[Tensor | None, ...]:
        corners, weights = ctx.saved_tensors
        rows, order = corners.flatten().sort()
        rows, counts = rows.unique_consecutive(return_counts=True)
        weights, offsets = weights.flatten().index_select(0, order), counts.cumsum(dim=0) - counts
        sums = F.embedding_bag(
            order >> 3, d_mean.to(weights.dtype), offsets, per_sample_weights=weights, mode="sum"
        )
        if ctx.sparse:
            found = torch.sparse_coo_tensor(
                rows[None], sums, ctx.shape, is_coalesced=True, check_invariants=False
            )
        else:
            found = sums.new_zeros(ctx.shape).index_copy_(0, rows.long(), sums)
        return found, None, None, None, None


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


def _shade(query: Query, folded: bool, skip_empty: bool) -> tuple[Hits, Tensor, Tensor, Tensor]:
    """The hits that light reaches, in order, their voxels and raw densities, and each ray's count of them."""
    voxels, features, decoder, origins, directions, views, dtype, stop, jitter, *_ = query
    ray, voxel, depth, middle, extent = traverse(voxels, origins, directions, query.contracted)
    length = extent.square().sum(dim=0).sqrt_()
    if jitter is not None:
        along = (jitter[ray] + (voxel.long() * SCRAMBLE % 65536) / 65536).frac() - 0.5
        middle, extent = middle + along * extent, torch.zeros_like(extent)
    corners = voxels.corners.index_select(0, _padded(voxel))
    weights, decoder = _padded(chord_weights(middle, extent)), decoder.to(dtype)
    with torch.no_grad():  # densities alone cost a small share of a whole pass and its gradient
        mean = gather(features, corners, weights).to(dtype)
        raw_tau = raw_density(trunk(mean, decoder, folded), decoder)[: len(ray)]
        tau = (
            optical_depth(raw_tau.to(length.dtype), length, query.smooth)
            .double()
            .nan_to_num(0)
            .clamp_(0, 1e3)
        )
        before = tau.cumsum(dim=0) - tau
        lit = (before.index_select(0, _first_hits(ray)) - before).exp_() > stop
        count = torch.zeros_like(origins[:, 0], dtype=torch.int32).scatter_add_(0, ray, lit.int())
        kept = (lit & ~(raw_tau <= 0) if skip_empty else lit).nonzero().squeeze(1)  # a NaN is kept
    ray, voxel, depth, length = (x.index_select(0, kept) for x in (ray, voxel, depth, length))
    mean = mean.index_select(0, _padded(kept))
    if torch.is_grad_enabled():
        corners, weights = (x.index_select(0, kept) for x in (corners, weights))
        mean = Gathered.apply(features, corners, weights, mean, query.sparse)
    hidden = trunk(mean, decoder, folded)
    raw_tau = raw_density(hidden, decoder)[: len(ray)].to(depth.dtype)
    colour = raw_colour(hidden, decoder, views, _padded(ray))[: len(ray)].to(depth.dtype).sigmoid()
    return Hits(ray, depth, optical_depth(raw_tau, length, query.smooth), colour), voxel, raw_tau, count


def march(
    query: Query,
    peaks: Tensor,  # [V] float32, raised in place to each voxel's largest weight
) -> Sums:
    """Training's pass, with gradients for `features` and `decoder`."""
    found, voxel, raw_tau, count = _shade(query, folded=False, skip_empty=query.rectified)
    sums, weight = composite(found, len(count))
    peaks.scatter_reduce_(0, voxel.long(), weight.detach().float(), "amax")
    sparsity = torch.log1p(2 * raw_tau.square()).sum() / len(count) / count.max().clamp(min=1)
    disparity = 1 / (1 + found.depth)
    powers = weight * torch.stack([disparity, disparity.square()])
    moments = weight.new_zeros(2, len(count)).scatter_add(1, found.ray.expand(2, -1), powers).T
    return Sums(sums[:, :3], sums[:, 3], sums[:, 4], sparsity, count, moments)


@torch.no_grad()
def hits(query: Query) -> Hits:
    """The hits before compositing, to merge with another grid's."""
    return _shade(query, folded=True, skip_empty=False)[0]


@torch.no_grad()
def draw(query: Query) -> Tensor:  # [R, 5] colour, depth, opacity
    """The real-time renderer."""
    return composite(_shade(query, folded=True, skip_empty=True)[0], len(query.origins))[0]
