"""Training's pass from rays to pixels in two launches, and its gradient in a third.

Training rays are scattered, so neighbours have little in common. `trace_kernel` therefore gives each a lane,
and `shade_kernel` then decodes a ray's hits side by side. For each hit that can have a gradient it appends a
record to its program's own list. `backward_kernel` works through those lists in full tiles.
"""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver.contraction_triton import along_ray, chord, first_turn, load_ray, next_piece
from fastnerf_kernels.diver.decoder_triton import DEPTH, OPACITY, VALUES
from fastnerf_kernels.diver.gather_triton import (
    chord_length,
    chord_weights,
    corner_offsets,
    gather,
    row_offsets,
)
from fastnerf_kernels.diver.traverse_triton import enter, mirror, step

# A ray's SUMS are of the VALUES, and then of the disparity and its square.
# A record's slopes. The first SUMS, less the ray's sums, are those sums' derivatives by the optical depth.
# Then come the sparsity term's by the raw density, the colour sums' by the raw colour, and the optical
# depth's by the raw density.
SUMS, SPARSITY, COLOUR, DENSITY, SLOPES = map(tl.constexpr, (7, 7, 8, 11, 12))


@triton.jit(do_not_specialize=["rays", "most", "size_x", "size_y", "size_z"])
def trace_kernel(
    cells_ptr: tl.tensor,
    frame_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    codes_ptr: tl.tensor,  # [R, 32] gets the encoded views
    shifts_ptr: tl.tensor,  # [R, W] their term in the colour layer
    counts_ptr: tl.tensor,  # [R]
    voxels_ptr: tl.tensor,  # [R, most]
    spans_ptr: tl.tensor,  # [R, most, 2] the `t` at which each hit begins and ends
    rays: tl.tensor,
    most: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    W: tl.constexpr,
    CONTRACTED: tl.constexpr,
    RAYS: tl.constexpr,
) -> None:
    """Lists every hit of RAYS rays, a straight piece of each at a time."""
    ray = tl.program_id(0).to(tl.int64) * RAYS + tl.arange(0, RAYS)
    real = ray < rays
    ray = tl.minimum(ray, rays - 1)
    code = mlp.encode_views(views_ptr, ray)
    shift = tl.dot(code, mlp.matrix(decoder_ptr, mlp.VIEW, 32, W))
    tl.store(codes_ptr + row_offsets(ray), code, mask=real[:, None])
    tl.store(shifts_ptr + W * ray[:, None] + tl.arange(0, W)[None, :], shift, mask=real[:, None])

    path, turn = load_ray(origins_ptr, directions_ptr, ray), first_turn(real)
    count = tl.zeros((RAYS,), tl.int32)
    while tl.max(turn[2].to(tl.int32)) > 0:
        going = turn[2] & (count < most)
        lines, last, timing, turn = next_piece(path, frame_ptr, turn, CONTRACTED)
        x, y, z = mirror(lines[0], size_x), mirror(lines[1], size_y), mirror(lines[2], size_z)
        place, inside = enter(x, y, z, last)
        going &= inside
        while tl.max(going.to(tl.int32)) > 0:
            began = place[3]
            voxel, place, going = step(cells_ptr, x, y, z, place, going)
            slot, found = ray * most + count, voxel >= 0
            tl.store(voxels_ptr + slot, voxel, mask=found)
            tl.store(spans_ptr + 2 * slot, along_ray(began, timing, CONTRACTED), mask=found)
            tl.store(spans_ptr + 2 * slot + 1, along_ray(place[3], timing, CONTRACTED), mask=found)
            count += found.to(tl.int32)
            going &= count < most
    tl.store(counts_ptr + ray, count, mask=real)


@triton.jit(do_not_specialize=["rays", "most"])
def shade_kernel(
    positions_ptr: tl.tensor,
    corners_ptr: tl.tensor,
    frame_ptr: tl.tensor,
    features_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    jitter_ptr: tl.tensor,  # or None
    shifts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    voxels_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    rgb_ptr: tl.tensor,
    depth_ptr: tl.tensor,
    opacity_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    hits_ptr: tl.tensor,
    totals_ptr: tl.tensor,  # [2] zeroed; gets the sum of the sparsity terms, and the number to divide it by
    lengths_ptr: tl.tensor,  # [programs] of the lists of records
    owners_ptr: tl.tensor,  # [R * most, 2] a record's ray and voxel
    slopes_ptr: tl.tensor,  # [R * most, SLOPES]
    weights_ptr: tl.tensor,  # [R * most, 8] of the corners
    means_ptr: tl.tensor,  # [R * most, FEATURES]
    rays: tl.tensor,
    most: tl.tensor,
    stop: tl.tensor,
    W: tl.constexpr,
    RECTIFIED: tl.constexpr,
    SMOOTH: tl.constexpr,
    CONTRACTED: tl.constexpr,
    RAYS: tl.constexpr,
    HITS: tl.constexpr,
) -> None:
    """A program takes its RAYS rays in turn, HITS hits a round, each until it has left or is opaque."""
    layers, heads = mlp.load_layers(decoder_ptr, W), mlp.load_heads(decoder_ptr, W)
    lane, column = tl.arange(0, HITS), tl.arange(0, 8)[None, :]
    ray = tl.program_id(0).to(tl.int64) * RAYS
    last, records = tl.minimum(ray + RAYS, rays), ray * most
    length, longest, sparsity = 0, 1, tl.zeros((HITS,), tl.float32)
    while ray < last:
        path = load_ray(origins_ptr, directions_ptr, ray)
        shift = tl.load(shifts_ptr + W * ray + tl.arange(0, W)[None, :])
        count, hits, light, sums = tl.load(counts_ptr + ray), 0, 1.0, tl.zeros((1, 8), tl.float32)
        while hits < count:
            found, place = hits + lane < count, ray * most + hits + lane
            voxel = tl.load(voxels_ptr + place, mask=found, other=0)
            began = tl.load(spans_ptr + 2 * place, mask=found, other=0.0)
            ended = tl.load(spans_ptr + 2 * place + 1, mask=found, other=0.0)
            lines, began, ended, depth = chord(path, frame_ptr, began, ended, CONTRACTED)
            weights = chord_weights(positions_ptr, jitter_ptr, ray, lines, voxel, began, ended)
            mean = gather(features_ptr, corner_offsets(corners_ptr, voxel), weights)
            shifts = tl.broadcast_to(shift, (HITS, W))
            raw_tau, values = mlp.decode(layers, heads, mean, shifts, depth, W, False)
            disparity = 1 / (1 + depth[:, None])
            values = tl.where(column < VALUES, values, disparity * tl.where(column > VALUES, disparity, 1.0))

            tau, density_slope = mlp.optical_depth(raw_tau, chord_length(lines, began, ended), SMOOTH)
            tau = tl.where(found, tl.minimum(tau, 50.0, propagate_nan=tl.PropagateNan.ALL), 0.0)
            passed = tl.cumsum(tau, axis=0)
            before, behind = light * tl.exp(tau - passed), light * tl.exp(-passed)
            lit = found & ~(before <= stop)  # a NaN must reach the pixel
            weight = tl.where(lit, before - behind, 0.0)
            terms = tl.where(lit[:, None], weight[:, None] * values, 0.0)
            penalised = tl.where(lit, mlp.relu(raw_tau) if RECTIFIED else raw_tau, 0.0)
            sparsity += tl.log(1 + 2 * penalised * penalised)
            tl.atomic_max(peaks_ptr + voxel, weight.to(tl.int32, bitcast=True), weight > 0, sem="relaxed")

            # Density adds this hit's values, and dims all that the ray gathers behind it.
            slopes = behind[:, None] * values + (sums + tl.cumsum(terms, axis=0))
            sparsity_slope = 4 * penalised / (1 + 2 * penalised * penalised)
            slopes = tl.where(column == SPARSITY, sparsity_slope[:, None], slopes)
            kept = penalised != 0
            slot = records + length + tl.cumsum(kept.to(tl.int32), axis=0) - 1
            tl.store(owners_ptr + 2 * slot, ray.to(tl.int32), mask=kept)
            tl.store(owners_ptr + 2 * slot + 1, voxel, mask=kept)
            row, wanted = slopes_ptr + SLOPES * slot[:, None] + column, kept[:, None]
            tl.store(row, slopes, mask=wanted & (column < COLOUR))
            slopes = tl.where(column < 3, terms * (1 - values), density_slope[:, None])
            tl.store(row + COLOUR, slopes, mask=wanted & (column < SLOPES - COLOUR))
            tl.store(weights_ptr + 8 * slot[:, None] + column, weights, mask=wanted)
            tl.store(means_ptr + row_offsets(slot), mean, mask=wanted)

            length += tl.sum(kept.to(tl.int32))
            hits += tl.sum(lit.to(tl.int32))
            sums += tl.sum(terms, axis=0, keep_dims=True)
            light = tl.min(behind)
            count = tl.where((light <= stop) | (tl.sum(lit.to(tl.int32)) < HITS), 0, count)
        tl.store(_sums((rgb_ptr, depth_ptr, opacity_ptr, moments_ptr), ray, column), sums, mask=column < SUMS)
        tl.store(hits_ptr + ray, hits)
        longest = tl.maximum(longest, hits)
        ray += 1
    tl.store(lengths_ptr + tl.program_id(0), length)
    tl.atomic_add(totals_ptr, tl.sum(sparsity), sem="relaxed")
    tl.atomic_max(totals_ptr + 1, tl.cast(longest, tl.float32) * rays, sem="relaxed")


@triton.jit
def _sums(outputs: tl.tuple, ray: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to rays' sums, column by column."""
    rgb_ptr, depth_ptr, opacity_ptr, moments_ptr = outputs
    single = tl.where(column == DEPTH, depth_ptr, opacity_ptr) + ray
    later = tl.where(column < VALUES, single, moments_ptr + 2 * ray + (column - VALUES))
    return tl.where(column < DEPTH, rgb_ptr + 3 * ray + column, later)


@triton.jit
def _upstream(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Part of an output's gradient. One that the loss does not use has none."""
    return 0.0 if pointer is None else tl.load(pointer + offsets, mask=mask, other=0.0)


@triton.jit
def _through(d_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    """A gradient taken back through a ReLU."""
    return tl.where(output > 0, d_output, 0.0).to(tl.float16)


@triton.jit
def _eight_rows(tile: tl.tensor) -> tl.tensor:
    """As much of the sum over rows as each thread can take alone."""
    return tl.sum(tl.reshape(tile.to(tl.float32), (tile.shape[0] // 8, 8, tile.shape[1])), axis=0)


@triton.jit(do_not_specialize=["lists", "room"])
def backward_kernel(
    corners_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rgb_ptr: tl.tensor,
    depth_ptr: tl.tensor,
    opacity_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    means_ptr: tl.tensor,
    d_rgb_ptr: tl.tensor,  # this and the next four may be None
    d_depth_ptr: tl.tensor,
    d_opacity_ptr: tl.tensor,
    d_moments_ptr: tl.tensor,
    d_sparsity_ptr: tl.tensor,
    d_features_ptr: tl.tensor,  # zeroed, as is the next
    d_decoder_ptr: tl.tensor,
    lists: tl.tensor,
    room: tl.tensor,  # records from the start of one list to the next
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Programs take turns at lists of records, and recompute their activations a tile at a time.

    Features get their gradient by atomic adds. The decoder's stays in registers until the lists end.
    """
    column = tl.arange(0, 16)[None, :]  # four heads, padded to the least depth of a product
    d_first = tl.zeros((mlp.FEATURES, W), tl.float32)
    d_second = tl.zeros((W, W), tl.float32)
    d_mix_even = tl.zeros((W // 2, W), tl.float32)  # in halves, to stay under 64 rows
    d_mix_odd = tl.zeros((W // 2, W), tl.float32)
    d_view = tl.zeros((32, W), tl.float32)
    d_heads = tl.zeros((16, W), tl.float32)  # as if all four read the colour layer
    d_density = tl.zeros((16, W), tl.float32)  # as if all four read the trunk
    d_first_bias = tl.zeros((8, W), tl.float32)
    d_second_bias = tl.zeros((8, W), tl.float32)
    d_head_bias = tl.zeros((TILE, 16), tl.float32)

    layers, view = mlp.load_layers(decoder_ptr, W), mlp.matrix(decoder_ptr, mlp.VIEW, 32, W)
    colour_head, density_head = mlp.head(decoder_ptr, 0, 3, 16, W), mlp.head(decoder_ptr, 3, 4, 16, W)
    d_sparsity = _upstream(d_sparsity_ptr, 0, True) / tl.load(totals_ptr + 1)
    index, start = tl.program_id(0), 0
    while index < lists:
        length, place = tl.load(lengths_ptr + index), start + tl.arange(0, TILE)
        slot, real, more = index.to(tl.int64) * room + place, place < length, start + TILE < length
        index, start = tl.where(more, index, index + tl.num_programs(0)), tl.where(more, start + TILE, 0)
        ray = tl.load(owners_ptr + 2 * slot, mask=real, other=0).to(tl.int64)[:, None]
        voxel = tl.load(owners_ptr + 2 * slot + 1, mask=real, other=0)
        mean = tl.load(means_ptr + row_offsets(slot), mask=real[:, None], other=0.0)
        weights = tl.load(weights_ptr + 8 * slot[:, None] + tl.arange(0, 8)[None, :], real[:, None], 0.0)
        row = slopes_ptr + SLOPES * slot[:, None]
        slopes = tl.load(row + column, mask=real[:, None] & (column < SUMS), other=0.0)
        colour_slopes = tl.load(row + COLOUR + column, mask=real[:, None] & (column < 3), other=0.0)
        sparsity_slope = tl.load(row + SPARSITY, mask=real[:, None], other=0.0)
        density_slope = tl.load(row + DENSITY, mask=real[:, None], other=0.0)
        code = tl.load(codes_ptr + 32 * ray + tl.arange(0, 32)[None, :], mask=real[:, None], other=0.0)
        sums = tl.load(_sums((rgb_ptr, depth_ptr, opacity_ptr, moments_ptr), ray, column), column < SUMS, 0.0)
        d_sums = (
            _upstream(d_rgb_ptr, 3 * ray + column, column < DEPTH)
            + _upstream(d_depth_ptr, ray + 0 * column, column == DEPTH)
            + _upstream(d_opacity_ptr, ray + 0 * column, column == OPACITY)
            + _upstream(d_moments_ptr, 2 * ray + (column - VALUES), (column >= VALUES) & (column < SUMS))
        )

        d_tau = tl.sum(d_sums * (slopes - sums), axis=1, keep_dims=True)
        d_raw_tau = d_tau * density_slope + d_sparsity * sparsity_slope
        d_raw = tl.where(column == 3, d_raw_tau, d_sums * colour_slopes)
        d_head_bias += d_raw
        d_raw = d_raw.to(tl.float16)
        first, hidden, mixed = mlp.activations(layers, mean, tl.dot(code, view), W, False)

        d_mixed = _through(tl.dot(d_raw, colour_head), mixed)
        d_view = tl.dot(tl.trans(code), d_mixed, d_view)
        even, odd = tl.split(tl.reshape(hidden, (TILE, W // 2, 2)))
        d_mix_even = tl.dot(tl.trans(even), d_mixed, d_mix_even)
        d_mix_odd = tl.dot(tl.trans(odd), d_mixed, d_mix_odd)
        d_layer = _through(tl.dot(d_mixed, tl.trans(layers[2]), tl.dot(d_raw, density_head)), hidden)
        if W == mlp.NARROW:
            d_second = tl.dot(tl.trans(first), d_layer, d_second)
            d_second_bias += _eight_rows(d_layer)
            d_layer = _through(tl.dot(d_layer, tl.trans(layers[1])), first)
        d_first = tl.dot(tl.trans(mean), d_layer, d_first)
        d_first_bias += _eight_rows(d_layer)
        d_mean = tl.dot(d_layer, tl.trans(layers[0]))
        offsets = corner_offsets(corners_ptr, voxel)  # not sooner: registers are short
        shares = weights.to(tl.float32)[:, :, None] * d_mean[:, None, :]
        tl.atomic_add(d_features_ptr + offsets, shares, real[:, None, None], sem="relaxed")
        # The compiler shares out all products among the warps as suits the last, and this one is wide.
        d_heads = tl.dot(tl.trans(d_raw), mixed, d_heads)
        d_density = tl.dot(tl.trans(d_raw), hidden, d_density)

    d_heads = tl.where(tl.arange(0, 16)[:, None] == 3, d_density, d_heads)
    _add_rows(d_decoder_ptr, mlp.FIRST, d_first, W)
    _add_rows(d_decoder_ptr, mlp.VIEW, d_view, W)
    _add_rows(d_decoder_ptr, mlp.HEADS, d_heads, W)  # the rows past the fourth are zero
    _add_rows(d_decoder_ptr, mlp.FIRST_BIAS, tl.sum(d_first_bias, axis=0, keep_dims=True), W)
    _add_rows(
        d_decoder_ptr, mlp.MIX, tl.reshape(tl.permute(tl.join(d_mix_even, d_mix_odd), (0, 2, 1)), (W, W)), W
    )
    tl.atomic_add(
        d_decoder_ptr + mlp.HEAD_BIAS * W + column, tl.sum(d_head_bias, axis=0, keep_dims=True), sem="relaxed"
    )
    if W == mlp.NARROW:
        _add_rows(d_decoder_ptr, mlp.SECOND_BIAS, tl.sum(d_second_bias, axis=0, keep_dims=True), W)
        _add_rows(d_decoder_ptr, mlp.MIX + W, d_second, W)


@triton.jit
def _add_rows(d_decoder_ptr: tl.tensor, START: tl.constexpr, rows: tl.tensor, W: tl.constexpr) -> None:
    tl.atomic_add(d_decoder_ptr + mlp.block(START, rows.shape[0], W), rows, sem="relaxed")
