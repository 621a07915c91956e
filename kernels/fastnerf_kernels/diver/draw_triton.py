"""The real-time renderer: rays to pixels in one launch, with nothing kept between hits."""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_triton as mlp
from fastnerf_kernels.diver.contraction_triton import along_ray, first_turn, load_ray, next_piece
from fastnerf_kernels.diver.decoder_triton import OPACITY, VALUES
from fastnerf_kernels.diver.gather_triton import chord_length, chord_weights, corner_offsets, gather
from fastnerf_kernels.diver.traverse_triton import enter, mirror, next_hit


@triton.jit(do_not_specialize=["rays", "size_x", "size_y", "size_z"])
def draw_kernel(
    cells_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    corners_ptr: tl.tensor,
    frame_ptr: tl.tensor,
    features_ptr: tl.tensor,
    decoder_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    views_ptr: tl.tensor,
    jitter_ptr: tl.tensor,  # or None
    sums_ptr: tl.tensor,  # [R, VALUES]
    length_ptr: tl.tensor,  # this and the next two are None unless hits are listed
    owners_ptr: tl.tensor,  # each hit's ray
    listed_ptr: tl.tensor,  # [hits, VALUES] its colour, depth and optical depth
    rays: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    stop: tl.tensor,
    W: tl.constexpr,
    SMOOTH: tl.constexpr,
    CONTRACTED: tl.constexpr,
    RAYS: tl.constexpr,
) -> None:
    """A program owns RAYS neighbouring rays and decodes a hit of each a round, until all have ended."""
    ray = tl.program_id(0).to(tl.int64) * RAYS + tl.arange(0, RAYS)
    real = ray < rays
    ray = tl.minimum(ray, rays - 1)
    path, turn = load_ray(origins_ptr, directions_ptr, ray), first_turn(real)
    column = tl.arange(0, 8)[None, :]
    sums, light = tl.zeros((RAYS, 8), tl.float32), tl.full((RAYS,), 1.0, tl.float32)
    room = tl.zeros((RAYS,), tl.int32) + size_x + size_y + size_z  # in the list, for each ray's hits

    while tl.max(turn[2].to(tl.int32)) > 0:  # a straight piece of each ray at a time
        going = turn[2]
        lines, last, timing, turn = next_piece(path, frame_ptr, turn, CONTRACTED)
        x, y, z = mirror(lines[0], size_x), mirror(lines[1], size_y), mirror(lines[2], size_z)
        place, inside = enter(x, y, z, last)
        voxel, place, going, began = next_hit(cells_ptr, x, y, z, place, going & inside)
        if tl.max(voxel) >= 0:  # most tiles of a frame see only background, and need no decoder
            layers, heads = mlp.load_layers(decoder_ptr, W), mlp.load_heads(decoder_ptr, W)
            shift = tl.dot(mlp.encode_views(views_ptr, ray), mlp.matrix(decoder_ptr, mlp.VIEW, 32, W))
            while tl.max(voxel) >= 0:
                found, voxel = voxel >= 0, tl.maximum(voxel, 0)
                weights = chord_weights(positions_ptr, jitter_ptr, ray, lines, voxel, began, place[3])
                mean = gather(features_ptr, corner_offsets(corners_ptr, voxel), weights)
                depth = along_ray((began + place[3]) / 2, timing, CONTRACTED)
                raw_tau, values = mlp.decode(layers, heads, mean, shift, depth, W, True)
                tau, _slope = mlp.optical_depth(raw_tau, chord_length(lines, began, place[3]), SMOOTH)
                tau = tl.where(found, tau, 0.0)
                behind = light * tl.exp(-tau)
                sums += tl.where(found[:, None], (light - behind)[:, None] * values, 0.0)
                if length_ptr is not None:
                    ones = found.to(tl.int64)
                    slot = (
                        tl.atomic_add(length_ptr, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, axis=0) - 1
                    )
                    tl.store(owners_ptr + slot, ray, mask=found)
                    listed = tl.where(column == OPACITY, tau[:, None], values)
                    tl.store(
                        listed_ptr + VALUES * slot[:, None] + column,
                        listed,
                        found[:, None] & (column < VALUES),
                    )
                    room -= found.to(tl.int32)
                    going &= room > 0
                light = behind
                voxel, place, going, began = next_hit(cells_ptr, x, y, z, place, going & (light > stop))
        turn = turn[0], turn[1], turn[2] & (light > stop) & (room > 0)

    tl.store(sums_ptr + VALUES * ray[:, None] + column, sums, mask=real[:, None] & (column < VALUES))
