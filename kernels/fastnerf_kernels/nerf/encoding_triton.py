"""Points on rays and their frequency encoding, as device functions. A vector is a tuple (x, y, z)."""

import triton
import triton.language as tl

from fastnerf_kernels.nerf import layout

PIECE = tl.constexpr(layout.PIECE)


@triton.jit
def load_vector(vector_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    x = tl.load(vector_ptr + 3 * index, mask, other=0.0)
    y = tl.load(vector_ptr + 3 * index + 1, mask, other=0.0)
    return x, y, tl.load(vector_ptr + 3 * index + 2, mask, other=0.0)


@triton.jit
def length_of(vector: tl.tuple) -> tl.tensor:
    return tl.maximum(
        tl.sqrt_rn(vector[0] * vector[0] + vector[1] * vector[1] + vector[2] * vector[2]), 1e-20
    )


@triton.jit
def point_on_ray(origin: tl.tuple, direction: tl.tuple, t: tl.tensor, RADIUS: tl.constexpr) -> tl.tuple:
    """origin + t * direction, contracted."""
    x, y, z = origin[0] + t * direction[0], origin[1] + t * direction[1], origin[2] + t * direction[2]
    if RADIUS > 0:
        inverse = RADIUS / tl.maximum(tl.maximum(tl.abs(x), tl.abs(y)), tl.maximum(tl.abs(z), RADIUS))
        factor = (2 - inverse) * inverse
        x, y, z = x * factor, y * factor, z * factor
    return x, y, z


@triton.jit
def sine_and_cosine(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """To 1e-5, for angles to 4e5, in far fewer instructions than `tl.sin`."""
    turns = tl.floor(angle * 0.15915494309189535 + 0.5)
    # 2π in two parts. The first has 8 bits, so its product with a whole number of turns is exact.
    x = (angle - turns * 6.28125) - turns * 1.9353071795864769e-3
    xx = x * x
    # Least-squares fits over one turn.
    sine = 0.9999779 + xx * (-0.16662206 + xx * (8.3080242e-3 + xx * (-1.9250495e-4 + xx * 2.1406663e-6)))
    tail = 4.1659461e-2 + xx * (-1.3857769e-3 + xx * (2.418972e-5 + xx * -2.1913777e-7))
    return x * sine, 0.99999916 + xx * (-0.49999388 + xx * tail)


@triton.jit
def encode(
    point: tl.tuple,  # [lanes] each
    view: tl.tuple,
    viewed: tl.tensor,  # which of the two to encode
    start: tl.tensor,
    AT: tl.constexpr,
) -> tl.tensor:  # [lanes, PIECE] fp16
    """Columns from `start` on, in `layout.encoding_order`. Padding is finite, and meets rows of zeros."""
    x, y = tl.where(viewed, view[0], point[0])[:, None], tl.where(viewed, view[1], point[1])[:, None]
    z = tl.where(viewed, view[2], point[2])[:, None]
    pair = start // 2 + tl.arange(0, PIECE // 2)[None, :]
    wave = tl.maximum(pair - 2, 0)
    first, step = tl.where(viewed, 0.0, AT.first_octave), tl.where(viewed, 1.0, AT.octave_step)
    frequency = tl.exp2(first + step * tl.minimum(wave // 3, 15))
    sine, cosine = sine_and_cosine(tl.where(wave % 3 == 0, x, tl.where(wave % 3 == 1, y, z)) * frequency)
    even, odd = tl.where(pair < 2, tl.where(pair == 0, x, z), sine), tl.where(pair == 0, y, cosine)
    return tl.interleave(even.to(tl.float16), odd.to(tl.float16))
