"""DIVeR from rays to pixels in one launch, and its gradient in another.

One forward kernel both renders and trains. When training it also appends a record of each hit to a list,
whose length stays on the device. A record holds all that the hit's gradient needs, so the backward kernel
works through the list in full tiles, whatever the rays' lengths.
"""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.gather_triton import chord_mean, corner_rows, corner_weight, row_offsets
from fastnerf_kernels.diver.traverse_triton import chord, enter, load_axis, next_hit

SCRAMBLE = tl.constexpr(voxels_torch.SCRAMBLE)

# Columns of a ray's sums. The first WEIGHTED of them are also a hit's values: its colour, depth and a one.
DEPTH, WEIGHTED = tl.constexpr(3), tl.constexpr(5)
SPARSITY, COUNT, SUMS = tl.constexpr(5), tl.constexpr(6), tl.constexpr(7)
# Columns of a record, after the hit's values: the ray's weighted sums up to and with this hit, the chord's
# middle and extent axis by axis, the raw density, and the light that reaches the hit.
PREFIX, CHORD, RAW_TAU = tl.constexpr(5), tl.constexpr(10), tl.constexpr(16)
RECORD = tl.constexpr(18)


@triton.jit
def _behind(light: tl.tensor, raw_tau: tl.tensor) -> tl.tensor:
    """`blend` for one sample. Triton 3.6 cannot compile its scans along an axis of length one."""
    return light * tl.exp(-mlp.relu(raw_tau))


@triton.jit
def _point(axis: tl.tuple, along: tl.tensor) -> tuple:
    return axis[0] + along * axis[1], tl.zeros_like(along)


@triton.jit(do_not_specialize=["rays", "size_x", "size_y", "size_z"])
def march_forward(
    cells_ptr: tl.tensor,
    corners_ptr: tl.tensor,
    frame_ptr: tl.tensor,
    features_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    jitter_ptr: tl.tensor,  # or None
    peaks_ptr: tl.tensor,  # or None
    sums_ptr: tl.tensor,
    length_ptr: tl.tensor,  # this and the next three are None unless hits are recorded
    owners_ptr: tl.tensor,
    records_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rays: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    stop: tl.tensor,
    W: tl.constexpr,
    FOLDED: tl.constexpr,
    RECTIFIED: tl.constexpr,
    RAYS: tl.constexpr,
) -> None:
    """A program owns RAYS rays and decodes one hit of each a round, until all have left or are opaque."""
    ray = tl.program_id(0).to(tl.int64) * RAYS + tl.arange(0, RAYS)
    real = ray < rays
    ray = tl.minimum(ray, rays - 1)
    x = load_axis(origins_ptr, directions_ptr, frame_ptr, ray, size_x, 0)
    y = load_axis(origins_ptr, directions_ptr, frame_ptr, ray, size_y, 1)
    z = load_axis(origins_ptr, directions_ptr, frame_ptr, ray, size_z, 2)
    place, going = enter(x, y, z)
    voxel, hit, place, going = next_hit(cells_ptr, x, y, z, place, going & real)
    column = tl.arange(0, 8)[None, :]
    sums = tl.zeros((RAYS, 8), tl.float32)

    if tl.max(voxel) >= 0:  # most tiles of a frame see only background, and need no decoder
        layers = mlp.load_layers(decoder_ptr, W)
        colour_head, density_head = mlp.head(decoder_ptr, 0, 3, 8, W), mlp.head(decoder_ptr, 3, 4, 8, W)
        head_bias = tl.load(decoder_ptr + mlp.HEAD_BIAS * W + column)
        code = mlp.encode_views(views_ptr, ray)
        shift = tl.dot(code, mlp.matrix(decoder_ptr, mlp.VIEW, 32, W))
        if codes_ptr is not None:
            tl.store(codes_ptr + 32 * ray[:, None] + tl.arange(0, 32)[None, :], code, mask=real[:, None])
        light = tl.full((RAYS,), 1.0, tl.float32)
        while tl.max(voxel) >= 0:
            found = voxel >= 0
            depth, length = (
                tl.where(found, (hit[3] + place[3]) / 2, 0.0),
                tl.where(found, place[3] - hit[3], 0.0),
            )
            u, v, w = (
                chord(x, hit[0], depth, length),
                chord(y, hit[1], depth, length),
                chord(z, hit[2], depth, length),
            )
            if jitter_ptr is not None:
                along = (
                    tl.load(jitter_ptr + ray)
                    + ((voxel.to(tl.int64) * SCRAMBLE) & 65535).to(tl.float32) / 65536
                )
                along = along - tl.floor(along) - 0.5
                u, v, w = _point(u, along), _point(v, along), _point(w, along)
            mean = chord_mean(features_ptr, corner_rows(corners_ptr, voxel), (u, v, w))
            _, hidden, mixed = mlp.activations(layers, mean, shift, W, FOLDED)
            raw = tl.dot(mixed, tl.trans(colour_head), tl.dot(hidden, tl.trans(density_head))) + head_bias
            raw_tau = tl.where(found, tl.sum(tl.where(column == 3, raw, 0.0), axis=1), 0.0)
            behind = _behind(light, raw_tau)
            weight = light - behind
            values = tl.where(column < 3, tl.sigmoid(raw), tl.where(column == DEPTH, depth[:, None], 1.0))
            terms = weight[:, None] * values
            if not FOLDED:
                penalised = mlp.relu(raw_tau) if RECTIFIED else raw_tau
                sparsity = tl.log(1 + 2 * penalised * penalised)[:, None]
                terms = tl.where(column == SPARSITY, sparsity, terms)
            sums += tl.where(found[:, None], tl.where(column == COUNT, 1.0, terms), 0.0)
            if peaks_ptr is not None:
                tl.atomic_max(peaks_ptr + voxel, weight, mask=found, sem="relaxed")
            if length_ptr is not None:
                ones = found.to(tl.int64)
                slot = tl.atomic_add(length_ptr, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, axis=0) - 1
                tl.store(owners_ptr + 2 * slot, ray.to(tl.int32), mask=found)
                tl.store(owners_ptr + 2 * slot + 1, voxel, mask=found)
                record = records_ptr + slot * RECORD
                weighted = found[:, None] & (column < WEIGHTED)
                tl.store(record[:, None] + column, values, mask=weighted)
                tl.store(record[:, None] + PREFIX + column, sums, mask=weighted)
                rest = (u[0], u[1], v[0], v[1], w[0], w[1], raw_tau, light)
                for field in tl.static_range(RECORD - CHORD):
                    tl.store(record + CHORD + field, rest[field], mask=found)
            light = behind
            voxel, hit, place, going = next_hit(cells_ptr, x, y, z, place, going & (light > stop))

    tl.store(sums_ptr + ray[:, None] * SUMS + column, sums, mask=real[:, None] & (column < SUMS))


@triton.jit
def _load_pair(pointer: tl.tensor, real: tl.tensor) -> tuple:
    return tl.load(pointer, mask=real, other=0.0), tl.load(pointer + 1, mask=real, other=0.0)


@triton.jit
def _through(d_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    """A gradient taken back through a ReLU."""
    return tl.where(output > 0, d_output, 0.0).to(tl.float16)


@triton.jit
def march_backward(
    corners_ptr: tl.tensor,
    features_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    length_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    records_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    d_sums_ptr: tl.tensor,
    d_features_ptr: tl.tensor,  # zeroed, as is the next
    d_decoder_ptr: tl.tensor,
    W: tl.constexpr,
    RECTIFIED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Programs take turns at tiles of records and recompute their activations.

    Features get their gradient by atomic adds. The decoder's stays in registers until the list ends.
    """
    column = tl.arange(0, 16)[None, :]  # four heads, padded to the least depth of a product
    d_first = tl.zeros((mlp.FEATURES, W), tl.float32)
    d_second = tl.zeros((W, W), tl.float32)
    d_mix_even = tl.zeros((W // 2, W), tl.float32)  # in halves, to stay under 64 rows
    d_mix_odd = tl.zeros((W // 2, W), tl.float32)
    d_view = tl.zeros((32, W), tl.float32)
    d_heads = tl.zeros((16, W), tl.float32)
    d_first_bias = tl.zeros((1, W), tl.float32)
    d_second_bias = tl.zeros((1, W), tl.float32)
    d_head_bias = tl.zeros((1, 16), tl.float32)

    layers, view = mlp.load_layers(decoder_ptr, W), mlp.matrix(decoder_ptr, mlp.VIEW, 32, W)
    colour_head, density_head = mlp.head(decoder_ptr, 0, 3, 16, W), mlp.head(decoder_ptr, 3, 4, 16, W)
    length = tl.load(length_ptr)
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < length:
        slot = start + tl.arange(0, TILE)
        start += tl.num_programs(0) * TILE
        real = slot < length
        ray = tl.load(owners_ptr + 2 * slot, mask=real, other=0).to(tl.int64)
        voxel = tl.load(owners_ptr + 2 * slot + 1, mask=real, other=-1)
        record = records_ptr + slot * RECORD

        weighted = real[:, None] & (column < WEIGHTED)
        values = tl.load(record[:, None] + column, mask=weighted, other=0.0)
        prefix = tl.load(record[:, None] + PREFIX + column, mask=weighted, other=0.0)
        sums = tl.load(sums_ptr + ray[:, None] * SUMS + column, mask=weighted, other=0.0)
        d_sums = tl.load(d_sums_ptr + ray[:, None] * SUMS + column, mask=weighted, other=0.0)
        raw_tau, light = _load_pair(record + RAW_TAU, real)
        behind = _behind(light, raw_tau)
        # Density adds this hit's values, and dims all that the ray gathered behind it.
        d_tau = tl.sum(d_sums * (behind[:, None] * values - (sums - prefix)), axis=1)
        d_sparsity = tl.load(d_sums_ptr + ray * SUMS + SPARSITY, mask=real, other=0.0)
        penalised = mlp.relu(raw_tau) if RECTIFIED else raw_tau
        d_raw_tau = tl.where(raw_tau > 0, d_tau, 0.0)
        d_raw_tau += d_sparsity * 4 * penalised / (1 + 2 * penalised * penalised)
        d_raw_colour = tl.where(column < 3, (light - behind)[:, None] * d_sums * values * (1 - values), 0.0)
        d_raw_density = tl.where(column == 3, d_raw_tau[:, None], 0.0)
        d_head_bias += tl.sum(d_raw_colour + d_raw_density, axis=0, keep_dims=True)

        u, v, w = (
            _load_pair(record + CHORD, real),
            _load_pair(record + CHORD + 2, real),
            _load_pair(record + CHORD + 4, real),
        )
        rows = corner_rows(corners_ptr, voxel)
        mean = chord_mean(features_ptr, rows, (u, v, w)).to(tl.float16)
        code = tl.load(
            codes_ptr + 32 * ray[:, None] + tl.arange(0, 32)[None, :], mask=real[:, None], other=0.0
        )
        first, hidden, mixed = mlp.activations(layers, mean, tl.dot(code, view), W, False)

        d_colour, d_density = d_raw_colour.to(tl.float16), d_raw_density.to(tl.float16)
        d_heads = tl.dot(tl.trans(d_colour), mixed, tl.dot(tl.trans(d_density), hidden, d_heads))
        d_mixed = _through(tl.dot(d_colour, colour_head), mixed)
        d_view = tl.dot(tl.trans(code), d_mixed, d_view)
        even, odd = tl.split(tl.reshape(hidden, (TILE, W // 2, 2)))
        d_mix_even = tl.dot(tl.trans(even), d_mixed, d_mix_even)
        d_mix_odd = tl.dot(tl.trans(odd), d_mixed, d_mix_odd)
        d_hidden = tl.dot(d_density, density_head)
        d_layer = _through(tl.dot(d_mixed, tl.trans(layers[2]), d_hidden), hidden)
        if W == mlp.NARROW:
            d_second = tl.dot(tl.trans(first), d_layer, d_second)
            d_second_bias += tl.sum(d_layer.to(tl.float32), axis=0, keep_dims=True)
            d_layer = _through(tl.dot(d_layer, tl.trans(layers[1])), first)
        d_first = tl.dot(tl.trans(mean), d_layer, d_first)
        d_first_bias += tl.sum(d_layer.to(tl.float32), axis=0, keep_dims=True)
        d_mean = tl.dot(d_layer, tl.trans(layers[0]))
        for corner in tl.static_range(8):
            share = corner_weight((u, v, w), corner) * d_mean
            tl.atomic_add(
                d_features_ptr + row_offsets(rows[corner]), share, mask=real[:, None], sem="relaxed"
            )

    _add_rows(d_decoder_ptr, mlp.FIRST, d_first, W)
    _add_rows(d_decoder_ptr, mlp.VIEW, d_view, W)
    _add_rows(d_decoder_ptr, mlp.HEADS, d_heads, W)  # the rows past the fourth are zero
    _add_rows(d_decoder_ptr, mlp.FIRST_BIAS, d_first_bias, W)
    _add_rows(
        d_decoder_ptr, mlp.MIX, tl.reshape(tl.permute(tl.join(d_mix_even, d_mix_odd), (0, 2, 1)), (W, W)), W
    )
    tl.atomic_add(d_decoder_ptr + mlp.HEAD_BIAS * W + column, d_head_bias, sem="relaxed")
    if W == mlp.NARROW:
        _add_rows(d_decoder_ptr, mlp.SECOND_BIAS, d_second_bias, W)
        _add_rows(d_decoder_ptr, mlp.MIX + W, d_second, W)


@triton.jit
def _add_rows(d_decoder_ptr: tl.tensor, START: tl.constexpr, rows: tl.tensor, W: tl.constexpr) -> None:
    tl.atomic_add(d_decoder_ptr + mlp.block(START, rows.shape[0], W), rows, sem="relaxed")
