"""Rays and depths to pixels through NeRF's field.

`definition` says what the result is. `render` reaches it with less work, by the same plan as the kernels:
march until opaque keeping no activations, then recompute only the samples that have a gradient.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf_kernels.composite_torch import ray_weights
from fastnerf_kernels.nerf.field_torch import Field, activate, chunk_samples, raw_outputs

LARGEST = 4.0  # raw gradient, once scaled for fp16: it may grow 16,000 times on its way back
# A sample's lot steps round LOTS by these from ray to ray, and along a ray: irrational shares of a turn.
LOTS, RAY_STEP, SAMPLE_STEP = 65536, 27145, 40503


class Samples(NamedTuple):
    origins: Tensor  # [R, 3]
    directions: Tensor  # [R, 3]
    views: Tensor  # [R, 3] unit direction that colour depends on
    t: Tensor  # [R, S] finite up to a ray's count; the rest is ignored
    delta: Tensor  # [R, S] interval lengths; may be an expanded view
    counts: Tensor  # [R] int32, samples in use
    noise: Tensor | None = None  # [R, S] added to raw_sigma

    def check(self) -> None:
        rays, length = self.t.shape
        shapes = [(rays, 3)] * 3 + [(rays, length)] * 2 + [(rays,), (rays, length)]
        for name, tensor, shape in zip(self._fields, self, shapes):
            if tensor is not None and (tensor.shape != shape or tensor.device != self.t.device):
                found = f"{tuple(tensor.shape)} on {tensor.device}"
                raise ValueError(f"{name} must be {shape} on {self.t.device}, not {found}")


class Options(NamedTuple):
    dtype: torch.dtype  # of the products' operands
    stop: float = 0.0  # a ray ends once its transmittance falls to this
    cutoff: float = 0.0  # see `live_samples`
    most: int | None = None  # samples a ray, on average, in the backward pass; any more are thinned evenly
    weights: bool = True  # whether they are wanted even without gradients
    tiling: tuple[int, ...] = ()  # for the kernels; see `layout.Tiling`

    def capacity(self, samples: Samples) -> int:
        rays, length = samples.t.shape
        return max(rays * min(self.most or length, length), 1)


class Rendered(NamedTuple):
    rgb: Tensor  # [R, 3] with no background
    depth: Tensor  # [R] sum of weight * t
    opacity: Tensor  # [R]
    weights: Tensor  # [R, S]; may be empty if not wanted


def definition(field: Field, samples: Samples, stop: float = 0.0) -> Rendered:
    """Every sample through the field."""
    points = samples.origins[:, None] + _used(samples, samples.t)[..., None] * samples.directions[:, None]
    views = samples.views[:, None].expand_as(points)
    raw = raw_outputs(field, points.flatten(0, 1), views.flatten(0, 1))
    return _composite(field, samples, raw.view(*samples.t.shape, 4), stop)


def render(field: Field, samples: Samples, options: Options) -> Rendered:
    """Everything but the noise gets its gradient. A second derivative raises."""
    samples.check()
    field = field.folded()
    operands = field.detach().cast(options.dtype)
    with torch.no_grad():
        raw = _march(operands, samples, options.stop)
    raw = _Recompute.apply(raw, operands, samples, options, *samples[:4], *field.weights, *field.biases)
    reached, length = raw.shape[1], samples.t.shape[1]
    cut = {
        name: x[:, :reached] for name in ("t", "delta", "noise") if (x := getattr(samples, name)) is not None
    }
    rendered = _composite(field, samples._replace(**cut), raw, options.stop)
    return rendered._replace(weights=F.pad(rendered.weights, (0, length - reached)))


def first_derivative_only() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("rendering has no second derivative, so it cannot run with create_graph=True")


class Geometry:
    """Gathers gradients for the rays' origins, directions, views and depths, if any of them wants one."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.wanted = samples, any(x.requires_grad for x in samples[:4])
        self.totals = [torch.zeros_like(x) if x.requires_grad else None for x in samples[:4]]
        self.leaves: list[Tensor] = []

    def points(self, ray: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Some samples' points and views, as functions of `leaves`."""
        parts = [x.detach()[ray] for x in self.samples[:3]] + [self.samples.t.detach()[ray, index]]
        self.leaves = [x.requires_grad_() for x in parts] if self.wanted else []
        origins, directions, views, t = parts
        return origins + t[:, None] * directions, views

    def add(self, ray: Tensor, index: Tensor, gradients: Sequence[Tensor]) -> None:
        """Those of `leaves`."""
        for total, place, gradient in zip(self.totals, [(ray,)] * 3 + [(ray, index)], gradients):
            if total is not None:
                total.index_put_(place, gradient, accumulate=True)


def live_samples(d_raw: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:  # [R, S, 4] -> [N, 2], [N, 4]
    """The samples that get a backward pass, and their gradients: Russian roulette, so the sum stays fair.

    A gradient's size is its 1-norm. One smaller than `cutoff` times the mean of all but zeros survives in
    proportion to its size, and is then raised to that bound. Any NaN survives.
    """
    size = d_raw.abs().sum(dim=2)
    places = size.nonzero()
    ray, index = places.T
    size = size[ray, index]
    finite = size.nan_to_num(0, 0)
    bound = cutoff * finite.sum() / finite.count_nonzero().clamp(min=1)
    lot = ((ray * RAY_STEP + index * SAMPLE_STEP) % LOTS + 0.5) / LOTS
    live = (~(size <= lot * bound)).nonzero()[:, 0]
    return places[live], d_raw[ray[live], index[live]] * (bound / size[live, None]).clamp(min=1)


def _used(samples: Samples, values: Tensor) -> Tensor:
    index = torch.arange(values.shape[1], device=values.device)
    return torch.where(index < samples.counts[:, None], values, 0)


def _composite(field: Field, samples: Samples, raw: Tensor, stop: float) -> Rendered:
    raw_sigma = raw[..., 3] if samples.noise is None else raw[..., 3] + samples.noise
    weights = ray_weights(activate(field, raw_sigma) * _used(samples, samples.delta), stop)
    depth = (weights * _used(samples, samples.t)).sum(dim=1)
    rgb = (weights[:, None] @ raw.sigmoid())[:, 0, :3]  # whole rows of `raw` are quicker than three columns
    return Rendered(rgb, depth, weights.sum(dim=1), weights)


def _march(field: Field, samples: Samples, stop: float) -> Tensor:  # [R, at most S, 4]
    """Raw outputs, found a few samples a ray at a time; zero where a ray had already stopped."""
    tau, parts = torch.zeros_like(samples.origins[:, 0]), []
    opaque = -math.log(stop) + 1e-3 if stop else math.inf  # the margin covers another order of summation
    chunk, done, geometry = chunk_samples(tau.device), 0, Geometry(samples)
    while len(active := ((samples.counts > done) & ~(tau > opaque)).nonzero()[:, 0]):
        stride = max(2, chunk // (2 * len(active)))
        row, column = (
            (torch.arange(done, done + stride, device=tau.device) < samples.counts[active, None]).nonzero().T
        )
        for ray, index in zip(active[row].split(chunk), (done + column).split(chunk)):
            found = raw_outputs(field, *geometry.points(ray, index))
            parts.append((ray, index, found))
            raw_sigma = found[:, 3] if samples.noise is None else found[:, 3] + samples.noise[ray, index]
            tau.index_add_(0, ray, activate(field, raw_sigma) * samples.delta[ray, index])
        done += stride
    raw = tau.new_zeros(len(tau), max((1 + int(index.max()) for _, index, _ in parts), default=0), 4)
    for ray, index, found in parts:
        raw[ray, index] = found
    return raw


class _Recompute(torch.autograd.Function):
    """Ties raw outputs that were found without gradients to the rays and the field's tensors."""

    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, operands: Field, samples: Samples, options: Options, *tensors: Tensor
    ) -> Tensor:
        ctx.inputs = operands, samples, options
        ctx.save_for_backward(*tensors)
        return raw

    @staticmethod
    def backward(ctx: Any, d_raw: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only()
        (field, samples, options), _ = (
            ctx.inputs,
            ctx.saved_tensors,
        )  # raises if one has been changed in place
        leaves, geometry = [x.requires_grad_() for x in field.weights + field.biases], Geometry(samples)
        totals = [torch.zeros_like(leaf, dtype=d_raw.dtype) for leaf in leaves]
        (live, d_live), scale = live_samples(d_raw, options.cutoff), 1.0
        if options.dtype == torch.float16 and len(live):
            largest = float(d_live.abs().sum(dim=1).nan_to_num(0, 0).max())
            scale = 2.0 ** math.floor(math.log2(LARGEST / max(largest, 1e-30)))
        factor = max(len(live) / (most := options.capacity(samples)), 1) / scale
        if len(live) > most:
            evenly = torch.arange(most, device=live.device) * len(live) // most
            live, d_live = live[evenly], d_live[evenly]
        size = 2 * chunk_samples(d_raw.device)
        for start in range(0, len(live), size):
            ray, index = live[start : start + size].T
            with torch.enable_grad():
                raw = raw_outputs(field, *geometry.points(ray, index))
            found = torch.autograd.grad(
                raw, leaves + geometry.leaves, scale * d_live[start : start + size], materialize_grads=True
            )
            torch._foreach_add_(totals, found[: len(leaves)])
            geometry.add(ray, index, [factor * x for x in found[len(leaves) :]])
        if factor != 1:
            torch._foreach_mul_(totals, factor)
        return None, None, None, None, *geometry.totals, *totals
