"""Rays and depths to pixels in one launch: encoding, MLP and compositing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels.composite_triton import blend, running_sums
from fastnerf_kernels.nerf.encoding_triton import load_vector, point_on_ray
from fastnerf_kernels.nerf.field_torch import Field
from fastnerf_kernels.nerf.field_triton import activate, column_of, network_arguments, raw_outputs
from fastnerf_kernels.nerf.packing_triton import Packed
from fastnerf_kernels.nerf.render_torch import Options, Rendered, Samples

SAVED = 5  # planes [R, S] kept for the backward pass: colour, raw density, light behind


class Kept(NamedTuple):
    saved: Tensor | None  # [SAVED, R, S]
    reached: Tensor  # [R] samples that light reached
    lanes: Tensor  # [programs] how many each ran through the network, idle ones included


@triton.jit
def deal(want: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Whole shares of `lanes`, in proportion to the integers `want`."""
    through, total = tl.cumsum(want, axis=0), tl.maximum(tl.sum(want), 1)
    return through * lanes // total - (through - want) * lanes // total


@triton.jit
def share_lanes(left: tl.tensor, ahead: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """How many of its `left` samples each ray evaluates next: one at least, and more if it will go far.

    `ahead` is how many it needs to turn opaque, if they are all like its last.
    """
    live = (left > 0).to(tl.int32)
    want = live * (1 + (32 * tl.minimum(tl.minimum(left, 32), ahead)).to(tl.int32))
    share = tl.minimum(live + deal(want, LANES - tl.sum(live)), left)
    room = tl.minimum(left - share, LANES)
    return share + tl.minimum(deal(room, LANES - tl.sum(share)), room)


@triton.jit(do_not_specialize=["rays", "length", "delta_row", "delta_column"])
def render_kernel(
    matrices_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    t_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    noise_ptr: tl.tensor,  # or None
    rgb_ptr: tl.tensor,
    depth_ptr: tl.tensor,
    opacity_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # zeroed, or None
    saved_ptr: tl.tensor,  # or None
    reached_ptr: tl.tensor,
    lanes_ptr: tl.tensor,
    rays: tl.tensor,
    length: tl.tensor,
    delta_row: tl.tensor,
    delta_column: tl.tensor,
    stop: tl.tensor,
    SMOOTH: tl.constexpr,
    RADIUS: tl.constexpr,
    AT: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program holds a few of its rays in slots. Each round it shares its lanes among them, runs the
    network, and composites. A ray that has ended or turned opaque gives its slot to the next.

    Only this program adds to its rays' pixels, once a round, so results are repeatable.
    """
    SLOTS: tl.constexpr = LANES // 2
    lane = tl.arange(0, LANES)
    ray = tl.zeros((SLOTS,), tl.int32)
    done, left = ray, ray  # samples
    light, ahead = ray.to(tl.float32), ray.to(tl.float32)
    upcoming = tl.program_id(0)
    rounds = 0
    while (upcoming < rays) | (tl.max(left) > 0):
        free = (left == 0).to(tl.int32)
        candidate = upcoming + (tl.cumsum(free, axis=0) - 1) * tl.num_programs(0)
        upcoming = tl.minimum(upcoming + tl.sum(free) * tl.num_programs(0), rays)
        fresh = (left == 0) & (candidate < rays)
        ray, done = tl.where(fresh, candidate, ray), tl.where(fresh, 0, done)
        light, ahead = tl.where(fresh, 1.0, light), tl.where(fresh, 32.0, ahead)
        left += tl.minimum(tl.maximum(tl.load(counts_ptr + ray, fresh, other=0), 0), length)
        for channel in tl.static_range(3):
            tl.store(rgb_ptr + 3 * ray + channel, 0.0, fresh)
        tl.store(depth_ptr + ray, 0.0, fresh)
        tl.store(opacity_ptr + ray, 0.0, fresh)
        tl.store(reached_ptr + ray, 0, fresh)

        share = share_lanes(left, ahead, LANES)
        ends = tl.cumsum(share, axis=0)
        busy = tl.sum(share)
        if busy > 0:
            slot = tl.minimum(tl.sum((ends[None, :] <= lane[:, None]).to(tl.int32), axis=1), SLOTS - 1)
            used, owner = lane < busy, tl.gather(ray, slot, 0)
            index = lane + tl.gather(done + share - ends, slot, 0)
            sample = owner * length + index
            t = tl.load(t_ptr + sample, used, other=0.0)
            delta = tl.load(delta_ptr + owner * delta_row + index * delta_column, used, other=0.0)
            origin = load_vector(origins_ptr, owner, used)
            direction = load_vector(directions_ptr, owner, used)
            point, view = point_on_ray(origin, direction, t, RADIUS), load_vector(views_ptr, owner, used)
            raw = raw_outputs(point, view, matrices_ptr, biases_ptr, scratch_ptr, AT, SLAB, STAGES)

            raw_sigma = column_of(raw, 3)
            if noise_ptr is not None:
                raw_sigma += tl.load(noise_ptr + sample, used, other=0.0)
            tau = tl.where(used, activate(raw_sigma, SMOOTH)[0] * delta, 0.0)
            start = (index == tl.gather(done, slot, 0)).to(tl.int32)
            weight, behind, lit = blend(tau, start, tl.gather(light, slot, 0), stop)
            last = used & (lane + 1 == tl.gather(ends, slot, 0))
            colour = (
                tl.sigmoid(column_of(raw, 0)),
                tl.sigmoid(column_of(raw, 1)),
                tl.sigmoid(column_of(raw, 2)),
            )
            sums = running_sums(
                (weight * colour[0], weight * colour[1], weight * colour[2], weight * t, weight), start
            )
            tl.debug_barrier()  # after the zeros, and last round's sums
            for channel in tl.static_range(3):
                tl.atomic_add(rgb_ptr + 3 * owner + channel, sums[channel], last, "relaxed")
                if saved_ptr is not None:
                    tl.store(saved_ptr + channel * rays * length + sample, colour[channel], used)
            tl.atomic_add(depth_ptr + owner, sums[3], last, "relaxed")
            tl.atomic_add(opacity_ptr + owner, sums[4], last, "relaxed")
            tl.atomic_max(reached_ptr + owner, index + 1, used & lit, "relaxed")
            if weights_ptr is not None:
                tl.store(weights_ptr + sample, weight, used)
            if saved_ptr is not None:
                tl.store(saved_ptr + 3 * rays * length + sample, raw_sigma, used)
                tl.store(saved_ptr + 4 * rays * length + sample, behind, used)

            final = tl.maximum(ends - 1, 0)
            light = tl.gather(behind, final, 0)
            done, left = done + share, tl.where(light > stop, left - share, 0)
            needed = tl.log(tl.maximum(light, 1e-30) / tl.maximum(stop, 1e-30))
            ahead = tl.where(left > 0, needed / tl.maximum(tl.gather(tau, final, 0), 1e-9), 0.0)
            rounds += 1
    tl.store(lanes_ptr + tl.program_id(0), rounds * LANES)


def forward(
    field: Field, packed: Packed, samples: Samples, options: Options, save: bool
) -> tuple[Rendered, Kept]:
    """`save` keeps a few numbers a sample for the backward pass, but no activations."""
    t = samples.t
    rays, length = t.shape
    programs, arguments = network_arguments(field, packed, options.tiling, rays * min(length, 128))
    weights = torch.zeros_like(t) if save or options.weights else t.new_empty(rays, 0)
    rendered = Rendered(t.new_empty(rays, 3), t.new_empty(rays), t.new_empty(rays), weights)
    saved = t.new_empty(SAVED, rays, length) if save else None
    kept = Kept(saved, torch.empty_like(samples.counts), samples.counts.new_empty(programs))
    tensors = samples._asdict() | rendered._asdict() | kept._asdict()
    tensors["weights"] = weights if weights.numel() else None
    render_kernel[(programs,)](
        **{f"{name}_ptr": tensor for name, tensor in tensors.items()},
        rays=rays,
        length=length,
        delta_row=samples.delta.stride(0),
        delta_column=samples.delta.stride(1),
        stop=float(options.stop),
        RADIUS=field.radius,
        **arguments,
    )
    return rendered, kept
