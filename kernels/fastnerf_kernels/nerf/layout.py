"""Where the kernels find NeRF's weights, activations and gradients.

The weights are one stream of rows, 256 wide, in the order that a sample meets them. P and D are the
encodings' sizes, rounded up to whole pieces; D is 0 without view dependence.

    position [P] | layers 1 to 5 [256 each] | position again [P] | layers 6 and 7, head [256 each]
    | direction [D] | colour [128] | biases [9]

The head is a ninth layer. Its first 128 columns are the view layer, and the next four the raw colour and
density. The colour rows add the view layer's outputs to those same four columns.

A sample's row of activations is `view [128] | position [P] | direction [D] | hidden [slots, 256]`, and its
row of gradients is laid out like the biases.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastnerf_kernels import hardware
from fastnerf_kernels.nerf.field_torch import COLOUR, DEPTH, HEAD, SKIP, VIEW, VIEW_WIDTH, WIDTH, Field

PIECE = 64  # columns of an encoding that are made at once
RAW, RAW_WIDTH = VIEW_WIDTH, 16  # where the raw outputs lie among the head's columns, with padding
LAYERS = DEPTH + 1


class Layout(NamedTuple):
    """A compile-time constant of every kernel that runs the network. P, D, offsets and `Octaves`."""

    positions: int
    directions: int
    skip: int  # in the stream
    head: int
    direction: int
    colour: int
    biases: int
    hidden: int  # in a row of activations
    first_octave: float
    octave_step: float

    @staticmethod
    def of(field: Field) -> "Layout":
        # Each encoding has one spare column, so that a sine and its cosine are always a pair.
        p, d = (
            -(-(n + 1) // PIECE) * PIECE if n else 0 for n in (field.position_inputs, field.direction_inputs)
        )
        end = 2 * p + DEPTH * WIDTH
        offsets = p + SKIP * WIDTH, end - WIDTH, end, end + d, end + d + VIEW_WIDTH, VIEW_WIDTH + p + d
        return Layout(p, d, *offsets, *field.octaves)

    def matrix(self, layer: int) -> int:
        """The first of the rows that take the layer before this one."""
        return self.positions * (1 + (layer > SKIP)) + WIDTH * (layer - 1)


class Tiling(NamedTuple):
    """How the work is cut up. It changes only the speed and the rounding."""

    ring: int  # slabs in flight while a forward pass stays in registers; 0 relays it through memory
    lanes: int  # samples in a tile
    slab: int  # rows of weights in each of a relay's products
    stages: int  # slabs that a relay has in flight

    @staticmethod
    def choices(device: torch.device) -> list[tuple[int, ...]]:
        """Those that win on some card of this kind, for `of`.

        A ring is never the default: its products take an operand from registers, which ptxas 12.9 can corrupt
        (triton#11781).
        """
        hopper = hardware.properties(device)[0] == 90
        return [(), (3, 64, 32, 5), (4, 128, 32, 4)] if hopper else [(), (0, 64, 32, 4)]

    @staticmethod
    def of(numbers: tuple[int, ...], device: torch.device) -> "Tiling":
        default = (0, 64, 32, 5) if hardware.properties(device)[0] == 90 else (0, 64, 16, 4)
        return Tiling(*numbers or default)

    def launch(self, samples: int, device: torch.device, keep: bool = False) -> tuple[int, dict[str, int]]:
        """The size of a persistent grid and its arguments. Registers hold 128 lanes a multiprocessor."""
        ring, lanes = 0 if keep else self.ring, self.lanes
        programs = min(-(-samples // lanes), hardware.properties(device)[1] * 128 // lanes)
        arguments = {"LANES": lanes, "SLAB": self.slab, "STAGES": ring or self.stages}
        arguments |= {"num_warps": lanes // 16, "enable_fp_fusion": True}
        return max(programs, 1), arguments


def encoding_order(inputs: int) -> list[int]:
    """Where the kernels put each column of `field_torch.encode`: x, y, z, a spare, then sine-cosine pairs."""
    pairs = [4 + 6 * (i // 6) + 2 * (i % 3) + i // 3 % 2 for i in range(inputs - 3)]
    return [0, 1, 2, *pairs]


def stream(field: Field) -> Tensor:  # [rows, WIDTH]
    """A folded field's tensors, laid out; every other entry is zero."""
    at, weights, biases, inputs = Layout.of(field), field.weights, field.biases, field.position_inputs
    rows = weights[0].new_zeros(at.biases + LAYERS, WIDTH)
    rows[encoding_order(inputs)] = weights[0]
    rows[at.skip :][encoding_order(inputs)] = weights[SKIP][:inputs]
    for layer in range(1, DEPTH):
        rows[at.matrix(layer) :][:WIDTH] = weights[layer][-WIDTH:]
    rows[at.biases : -1] = torch.stack(biases[:DEPTH])
    outputs = slice(RAW + 4 - len(biases[HEAD]), RAW + 4)
    rows[at.head : at.direction, outputs], rows[-1, outputs] = weights[HEAD], biases[HEAD]
    if at.directions:
        rows[at.head : at.direction, :RAW], rows[-1, :RAW] = weights[VIEW][:WIDTH], biases[VIEW]
        rows[at.direction :, :RAW][encoding_order(field.direction_inputs)] = weights[VIEW][WIDTH:]
        rows[at.colour : at.biases, RAW : RAW + 3], rows[-1, RAW : RAW + 3] = weights[COLOUR], biases[COLOUR]
    return rows


@cache
def pieces(at: Layout, height: int, device: torch.device) -> Tensor:
    """The stream in runs of up to `height` rows, each fed by consecutive activations.

    For each: its first row, first activation, length, layer, and whether it also sums that layer's bias.
    """
    runs = [(0, VIEW_WIDTH, at.positions, 0), (at.skip, VIEW_WIDTH, at.positions, SKIP)]
    runs += [(at.matrix(layer), at.hidden + WIDTH * (layer - 1), WIDTH, layer) for layer in range(1, LAYERS)]
    if at.directions:
        runs += [(at.direction, VIEW_WIDTH + at.positions, at.directions, HEAD)]
        runs += [(at.colour, 0, VIEW_WIDTH, HEAD)]
    table: list[tuple[int, ...]] = []
    for row, activation, length, layer in runs:
        for i in range(0, length, height):
            first = all(piece[3] != layer for piece in table)
            table.append((row + i, activation + i, min(height, length - i), layer, first))
    return torch.tensor(table, dtype=torch.int32, device=device)
