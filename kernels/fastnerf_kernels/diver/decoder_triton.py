"""DIVeR's decoder, as device functions over a tile of hits. Operands are fp16 and sums fp32."""

import triton
import triton.language as tl

from fastnerf_kernels.diver import decoder_torch as layout

FEATURES = tl.constexpr(layout.FEATURES)
NARROW = tl.constexpr(layout.NARROW)
CODE = tl.constexpr(layout.CODE)
FIRST = tl.constexpr(layout.FIRST)
VIEW = tl.constexpr(layout.VIEW)
HEADS = tl.constexpr(layout.HEADS)
FIRST_BIAS = tl.constexpr(layout.FIRST_BIAS)
SECOND_BIAS = tl.constexpr(layout.SECOND_BIAS)
HEAD_BIAS = tl.constexpr(layout.HEAD_BIAS)
MIX = tl.constexpr(layout.MIX)
STEEPNESS, HAZE, SOLID = map(tl.constexpr, (layout.STEEPNESS, layout.HAZE, layout.SOLID))
DEPTH, OPACITY, VALUES = map(
    tl.constexpr, (3, 4, 5)
)  # columns of a hit's values and a ray's sums, after colour


@triton.jit
def block(START: tl.constexpr, ROWS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Offsets of some rows of the packed decoder."""
    return (tl.arange(0, ROWS) + START)[:, None] * W + tl.arange(0, W)[None, :]


@triton.jit
def matrix(decoder_ptr: tl.tensor, START: tl.constexpr, ROWS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    return tl.load(decoder_ptr + block(START, ROWS, W)).to(tl.float16)


@triton.jit
def head(
    decoder_ptr: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr, ROWS: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Some of the four heads as [ROWS, W], with zeros in the other rows."""
    row = tl.arange(0, ROWS)[:, None]
    wanted = (row >= FROM) & (row < TO)
    return tl.load(decoder_ptr + block(HEADS, ROWS, W), mask=wanted, other=0.0).to(tl.float16)


@triton.jit
def load_layers(decoder_ptr: tl.tensor, W: tl.constexpr) -> tuple:
    """The first, second and mixing matrices and the first two's biases. The compiler drops unused ones."""
    return (
        matrix(decoder_ptr, FIRST, FEATURES, W),
        matrix(decoder_ptr, MIX + W * (W == NARROW), W, W),
        matrix(decoder_ptr, MIX, W, W),
        tl.load(decoder_ptr + block(FIRST_BIAS, 1, W)),
        tl.load(decoder_ptr + block(SECOND_BIAS, 1, W)),
    )


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def encode_views(views_ptr: tl.tensor, ray: tl.tensor) -> tl.tensor:
    column = tl.arange(0, 32)[None, :]
    view = tl.load(views_ptr + 3 * ray[:, None] + column % 3)
    wave = tl.maximum(column // 3 - 1, 0)  # sine, cosine, next octave's sine, ...
    angle = 3.141592653589793 * (view * (1 << (wave // 2)) + 0.5 * (wave % 2))
    code = tl.where(column < 3, view, tl.where(column < CODE, tl.sin(angle), (column == CODE).to(tl.float32)))
    return code.to(tl.float16)


@triton.jit
def activations(
    layers: tl.tuple,
    mean: tl.tensor,  # [hits, FEATURES]
    shift: tl.tensor,  # [hits, W] the view direction's term
    W: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tuple:
    """Of the first layer, of the trunk's last (the same one, if wide) and of the colour layer."""
    if not (FOLDED and W == NARROW):
        mean = tl.dot(mean.to(tl.float16), layers[0])
    first = relu(mean + layers[3]).to(tl.float16)
    hidden = first
    if W == NARROW:
        hidden = relu(tl.dot(first, layers[1]) + layers[4]).to(tl.float16)
    return first, hidden, relu(tl.dot(hidden, layers[2], shift)).to(tl.float16)


@triton.jit
def optical_depth(raw_tau: tl.tensor, length: tl.tensor, SMOOTH: tl.constexpr) -> tuple:
    """And its derivative by the raw density."""
    tau, slope = relu(raw_tau), tl.where(raw_tau > 0, 1.0, 0.0)
    if SMOOTH:
        grown = tl.exp(tl.minimum(tau, SOLID, propagate_nan=tl.PropagateNan.ALL) * STEEPNESS)
        slope = tl.where(tau > SOLID, 0.0, slope * grown * (length * HAZE * STEEPNESS))
        tau = (grown - 1) * (length * HAZE)
    return tau, slope


@triton.jit
def load_heads(decoder_ptr: tl.tensor, W: tl.constexpr) -> tuple:
    bias = tl.load(decoder_ptr + HEAD_BIAS * W + tl.arange(0, 8)[None, :])
    return tl.trans(head(decoder_ptr, 0, 3, 8, W)), tl.trans(head(decoder_ptr, 3, 4, 8, W)), bias


@triton.jit
def decode(
    layers: tl.tuple,
    heads: tl.tuple,
    mean: tl.tensor,
    shift: tl.tensor,
    depth: tl.tensor,  # [hits]
    W: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tuple:
    """Raw densities [hits], and the values [hits, 8] that compositing weighs: colour, depth, then ones."""
    column = tl.arange(0, 8)[None, :]
    _, hidden, mixed = activations(layers, mean, shift, W, FOLDED)
    raw = tl.dot(mixed, heads[0], tl.dot(hidden, heads[1])) + heads[2]
    values = tl.where(column < DEPTH, tl.sigmoid(raw), tl.where(column == DEPTH, depth[:, None], 1.0))
    return tl.sum(tl.where(column == 3, raw, 0.0), axis=1), values
