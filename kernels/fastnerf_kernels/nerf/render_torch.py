"""Rays and depths to pixels through NeRF's field.

`definition` says what the result is. `render` reaches it with less work, by the same plan as the kernels:
march until opaque keeping no activations, then recompute only the samples that have a gradient.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastnerf_kernels.composite_torch import ray_weights
from fastnerf_kernels.nerf.field_torch import Field, activate, chunk_samples, raw_outputs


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


class Rendered(NamedTuple):
    rgb: Tensor  # [R, 3] with no background
    depth: Tensor  # [R] carries no gradient
    opacity: Tensor  # [R]
    weights: Tensor  # [R, S]


def definition(field: Field, samples: Samples, stop: float = 0.0) -> Rendered:
    """Every sample through the field. Rays and depths get no gradient."""
    points = samples.origins[:, None] + _used(samples, samples.t)[..., None] * samples.directions[:, None]
    views = samples.views[:, None].expand_as(points)
    raw = raw_outputs(field, points.flatten(0, 1), views.flatten(0, 1))
    return _composite(field, samples, raw.view(*samples.t.shape, 4), stop)


def render(
    field: Field,
    samples: Samples,
    stop: float,  # a ray ends once its transmittance falls to this
    cutoff: float,  # see `live_samples`
    dtype: torch.dtype,  # of the products' operands
) -> Rendered:
    samples.check()
    operands = field.detach().cast(dtype)
    raw = _march(operands, samples, stop)
    raw = _Recompute.apply(raw, operands, samples, cutoff, *field.weights, *field.biases)
    return _composite(field, samples, raw, stop)


def live_samples(size: Tensor, cutoff: float) -> Tensor:  # [R, S] the 1-norm of each sample's d_raw
    """Samples that get a backward pass: those above `cutoff` times an average ray's total, and any NaN."""
    return ~(size <= size.nan_to_num(0, 0).sum() * (cutoff / max(len(size), 1)))


def _used(samples: Samples, values: Tensor) -> Tensor:
    index = torch.arange(values.shape[1], device=values.device)
    return torch.where(index < samples.counts[:, None], values, 0)


def _composite(field: Field, samples: Samples, raw: Tensor, stop: float) -> Rendered:
    raw_rgb, raw_sigma = raw.split([3, 1], dim=2)
    raw_sigma = raw_sigma.squeeze(2) if samples.noise is None else raw_sigma.squeeze(2) + samples.noise
    weights = ray_weights(activate(field, raw_sigma) * _used(samples, samples.delta), stop)
    depth = (weights.detach() * _used(samples, samples.t)).sum(dim=1)
    return Rendered((weights[..., None] * raw_rgb.sigmoid()).sum(dim=1), depth, weights.sum(dim=1), weights)


def _raw_at(field: Field, samples: Samples, ray: Tensor, index: Tensor) -> Tensor:
    points = samples.origins[ray] + samples.t[ray, index][:, None] * samples.directions[ray]
    return raw_outputs(field, points, samples.views[ray])


def _march(field: Field, samples: Samples, stop: float) -> Tensor:  # [R, S, 4]
    """Raw outputs, found a few samples a ray at a time; zero where a ray had already stopped."""
    raw = samples.origins.new_zeros(*samples.t.shape, 4)
    tau = torch.zeros_like(samples.origins[:, 0])
    opaque = -math.log(stop) + 1e-3 if stop else math.inf  # the margin covers another order of summation
    chunk, done = chunk_samples(raw.device), 0
    while len(active := ((samples.counts > done) & ~(tau > opaque)).nonzero()[:, 0]):
        stride = max(4, chunk // (2 * len(active)))
        row, column = (
            (torch.arange(done, done + stride, device=raw.device) < samples.counts[active, None]).nonzero().T
        )
        for ray, index in zip(active[row].split(chunk), (done + column).split(chunk)):
            raw[ray, index] = found = _raw_at(field, samples, ray, index)
            raw_sigma = found[:, 3] if samples.noise is None else found[:, 3] + samples.noise[ray, index]
            tau.index_add_(0, ray, activate(field, raw_sigma) * samples.delta[ray, index])
        done += stride
    return raw


class _Recompute(torch.autograd.Function):
    """Ties raw outputs that were found without gradients to the field's tensors."""

    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, operands: Field, samples: Samples, cutoff: float, *_: Tensor
    ) -> Tensor:
        ctx.inputs = operands, samples, cutoff
        return raw

    @staticmethod
    def backward(ctx: Any, d_raw: Tensor) -> tuple[Tensor | None, ...]:
        field, samples, cutoff = ctx.inputs
        leaves = [tensor.requires_grad_() for tensor in field.weights + field.biases]
        totals = [torch.zeros_like(leaf, dtype=d_raw.dtype) for leaf in leaves]
        live = live_samples(d_raw.abs().sum(dim=2), cutoff).nonzero()
        for chunk in (
            live.tensor_split(len(live) // (2 * chunk_samples(d_raw.device)) + 1) if len(live) else ()
        ):
            ray, index = chunk.T
            with torch.enable_grad():
                raw = _raw_at(field, samples, ray, index)
            torch._foreach_add_(totals, torch.autograd.grad(raw, leaves, d_raw[ray, index]))
        return None, None, None, None, *totals
