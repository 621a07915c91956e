"""Rays and depths to pixels through the kernels, with gradients to the field and to the rays."""

from typing import Any

import torch
from torch import Tensor

from fastnerf_kernels.nerf import layout
from fastnerf_kernels.nerf.backward_triton import field_backward
from fastnerf_kernels.nerf.field_torch import HEAD, SKIP, VIEW_WIDTH, WIDTH, Field, contract, encode
from fastnerf_kernels.nerf.forward_triton import SAVED, Kept, forward
from fastnerf_kernels.nerf.live_triton import live_samples
from fastnerf_kernels.nerf.packing_triton import Packed, pack, unpack
from fastnerf_kernels.nerf.render_torch import Geometry, Options, Rendered, Samples, first_derivative_only


def render(field: Field, samples: Samples, options: Options) -> Rendered:
    samples.check()
    kinds = options.dtype, samples.t.dtype, samples.counts.dtype
    if kinds != (torch.float16, torch.float32, torch.int32):
        raise ValueError(f"need fp16 operands, fp32 t and int32 counts: {kinds}")
    dense = {k: v.contiguous() for k, v in samples._asdict().items() if v is not None and k != "delta"}
    samples = samples._replace(**dense)
    tensors = *samples, *field.weights, *field.biases
    save = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    if samples.t.numel() * (SAVED if save else 1) >= 2**31 or 3 * len(samples.t) >= 2**31:
        raise ValueError(f"{tuple(samples.t.shape)} samples would overflow 32-bit offsets; split the rays")
    if save:
        return Rendered(*_Render.apply(field, options, *tensors))
    return forward(field, pack(field), samples, options, save=False)[0]


class _Render(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, field: Field, options: Options, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are those of `Samples`, and then the field's."""
        packed, samples = pack(field), Samples(*tensors[: len(Samples._fields)])
        rendered, kept = forward(field, packed, samples, options, save=True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rendered.weights, *kept, *samples)
        ctx.inputs = field, packed, options
        return tuple(rendered)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only()
        (field, packed, options), (weights, *tensors) = ctx.inputs, ctx.saved_tensors
        kept, samples = Kept(*tensors[: len(Kept._fields)]), Samples(*tensors[len(Kept._fields) :])
        live = live_samples(samples, weights, kept, d_outputs, options, field.smooth)
        geometry = Geometry(samples)

        def reach_rays(listed: Tensor, gradients: Tensor) -> None:
            ray, index = listed // weights.shape[1], listed % weights.shape[1]
            with torch.enable_grad():
                total = _through_encodings(field, packed, *geometry.points(ray, index), gradients)
            geometry.add(
                ray,
                index,
                torch.autograd.grad(total, geometry.leaves, live.scales[1], materialize_grads=True),
            )

        partial = field_backward(
            field, packed, samples, live, options, reach_rays if geometry.wanted else None
        )
        d_origins, d_directions, d_views, d_t = geometry.totals
        if d_t is not None and d_outputs[1] is not None:
            d_t = d_t + weights * d_outputs[1][:, None]
        d_field = unpack(field, packed, partial, live.scales[1:])
        return None, None, d_origins, d_directions, d_views, d_t, live.d_delta, None, None, *d_field


def _through_encodings(
    field: Field, packed: Packed, points: Tensor, views: Tensor, gradients: Tensor
) -> Tensor:
    """A sum whose gradients to the points and views are the loss's, given those of each layer's sums."""
    at, gradients = layout.Layout.of(field), gradients.unflatten(1, (-1, WIDTH))

    def part(encoded: Tensor, row: int, d: Tensor) -> Tensor:
        matrix = packed.matrices[row:, : d.shape[1]][layout.encoding_order(encoded.shape[1])]
        return (encoded * (d.float() @ matrix.float().T)).sum()

    position = encode(contract(points, field.radius), field.position_inputs, field.octaves)
    total = part(position, 0, gradients[:, 0]) + part(position, at.skip, gradients[:, SKIP])
    if at.directions:
        total = total + part(
            encode(views, field.direction_inputs), at.direction, gradients[:, HEAD, :VIEW_WIDTH]
        )
    return total
