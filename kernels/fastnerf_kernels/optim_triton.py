"""The optimiser's step in three launches, and about ten more if it has matrices for Shampoo.

Parameters and gradients stay where they are: the kernels take tuples of pointers, and a table tells each
program which block of which tensor is its own. Shampoo's matrices are padded with zeros into one batch, which
leaves their updates as they are. Every sum has a fixed order, so that several processes stay identical.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import optim_torch, shampoo_torch
from fastnerf_kernels.diver.decoder_triton import FEATURES
from fastnerf_kernels.interpreting_triton import INTERPRETED
from fastnerf_kernels.optim_torch import Slot

LEAST, GROWTH = tl.constexpr(shampoo_torch.LEAST), tl.constexpr(optim_torch.GROWTH)

# The interpreter's time goes by programs, so it gets larger ones.
BLOCK = 16384 if INTERPRETED else 1024  # elements that a program updates

# Columns of the table of tensors. MATRIX is the place in Shampoo's batch, or else ADAM or BY_ROWS.
ADAM, BY_ROWS = map(tl.constexpr, (-1, -2))
SIZE, START, FIRST_BLOCK, GROUP, MATRIX, COLUMNS, FIELDS = map(tl.constexpr, range(7))
# Columns of the table of rules: 1 - beta and log(beta) of each moment, then Adam's epsilon or Shampoo's gain.
SHARES, LOGS, EPS_OR_GAIN, NUMBERS = map(tl.constexpr, (0, 2, 4, 5))


@triton.jit
def _pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    pointer = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        pointer = tl.where(index == other, pointers[other], pointer)
    return pointer


@triton.jit
def _block(block: tl.tensor, owners_ptr: tl.tensor, table_ptr: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The block's tensor, that tensor's row of the table, the block's elements, and which of them exist."""
    tensor = tl.load(owners_ptr + block)
    row = table_ptr + tensor * FIELDS
    index = (block - tl.load(row + FIRST_BLOCK)) * BLOCK + tl.arange(0, BLOCK)
    return tensor, row, index, index < tl.load(row + SIZE)


@triton.jit
def _padded(row: tl.tensor, index: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where a matrix's elements lie in Shampoo's batch."""
    columns = tl.load(row + COLUMNS)
    return (tl.load(row + MATRIX) * HEIGHT + index // columns) * WIDTH + index % columns


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, share: tl.tensor) -> tl.tensor:
    return start + share * (end - start)


@triton.jit
def _warmth(x: tl.tensor) -> tl.tensor:
    """1 - exp(x), without cancelling near zero."""
    return tl.where(x > -0.03, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def _rows(
    pointer: tl.tensor,  # [rows, FEATURES], as is the next
    gradient: tl.tensor,
    totals_ptr: tl.tensor,  # [rows], as is the next
    squares_ptr: tl.tensor,
    rule: tl.tensor,
    rate: tl.tensor,
) -> None:
    """Reads and writes only the rows that have a gradient."""
    latest, share = tl.sum(gradient * gradient, axis=1) / FEATURES, tl.load(rule + SHARES + 1)
    touched = latest > 0
    parameter = tl.load(pointer, touched[:, None], other=0.0)
    total = _lerp(tl.load(totals_ptr, touched, other=0.0), 1.0, share)
    square = _lerp(tl.load(squares_ptr, touched, other=0.0), latest, share)
    step = rate / (tl.sqrt(square / total) + tl.load(rule + EPS_OR_GAIN))
    tl.store(pointer, parameter - step[:, None] * gradient, touched[:, None])
    tl.debug_barrier()  # several threads read each row's moments
    tl.store(totals_ptr, total, touched)
    tl.store(squares_ptr, square, touched)


@triton.jit
def inspect_kernel(
    gradients: tl.tuple,
    loss_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    table_ptr: tl.tensor,
    failed_ptr: tl.tensor,  # raised if anything is not finite
    BLOCK: tl.constexpr,
) -> None:
    tensor, _, index, real = _block(tl.program_id(0), owners_ptr, table_ptr, BLOCK)
    gradient = tl.load(_pick(gradients, tensor) + index, real, other=0.0)
    finite = tl.abs(tl.sum(gradient * gradient) + tl.load(loss_ptr)) < float("inf")
    if not finite:
        tl.atomic_max(failed_ptr, 1, sem="relaxed")


@triton.jit
def moments_kernel(
    parameters: tl.tuple,
    gradients: tl.tuple,
    owners_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rules_ptr: tl.tensor,
    means_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    failed_ptr: tl.tensor,
    raw_ptr: tl.tensor,  # [matrices, HEIGHT, WIDTH] gets Shampoo's gradients; zeros if the step failed
    directions_ptr: tl.tensor,  # likewise
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Updates a block's moments. Shampoo's directions then go into the batch, and other parameters move."""
    tensor, row, index, exists = _block(tl.program_id(0), owners_ptr, table_ptr, BLOCK)
    real = tl.where(tl.load(failed_ptr) == 0, exists, False)
    rule, place, matrix = rules_ptr + tensor * NUMBERS, tl.load(row + START) + index, tl.load(row + MATRIX)
    gradient = tl.load(_pick(gradients, tensor) + index, real, other=0.0) * (1 / tl.load(scale_ptr))
    if matrix == BY_ROWS:
        LINES: tl.constexpr = BLOCK // FEATURES
        line = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * LINES + tl.arange(0, LINES)
        _rows(
            _pick(parameters, tensor) + tl.reshape(index, (LINES, FEATURES)),
            tl.reshape(gradient, (LINES, FEATURES)),
            means_ptr + tl.load(row + START) + line,
            squares_ptr + tl.load(row + START) + line,
            rule,
            tl.load(rates_ptr + tl.load(row + GROUP)),
        )
        return
    before, share = tl.load(means_ptr + place, real, other=0.0), tl.load(rule + SHARES)
    mean = _lerp(before, gradient, share)
    if matrix >= 0:
        padded = _padded(row, index, HEIGHT, WIDTH)
        tl.store(raw_ptr + padded, gradient, exists)
        tl.store(directions_ptr + padded, _lerp(mean, gradient, share), exists)
    else:
        pointer = _pick(parameters, tensor) + index
        parameter, square = tl.load(pointer, real, other=0.0), tl.load(squares_ptr + place, real, other=0.0)
        square = _lerp(square, gradient * gradient, tl.load(rule + SHARES + 1))
        count = tl.load(counts_ptr + tensor) + 1
        rate = tl.load(rates_ptr + tl.load(row + GROUP)) / _warmth(count * tl.load(rule + LOGS))
        spread = tl.sqrt(square * (1 / _warmth(count * tl.load(rule + LOGS + 1))))
        tl.store(pointer, parameter - rate * mean / (spread + tl.load(rule + EPS_OR_GAIN)), real)
        tl.store(squares_ptr + place, square, real)
    tl.store(means_ptr + place, mean, real)


@triton.jit
def move_kernel(
    parameters: tl.tuple,
    owners_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rules_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    growth_ptr: tl.tensor,
    updates_ptr: tl.tensor,  # [matrices, HEIGHT, WIDTH]
    norms_ptr: tl.tensor,  # [matrices]
    blocks_ptr: tl.tensor,  # those of Shampoo's matrices, one for each program
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tensor, row, index, real = _block(tl.load(blocks_ptr + tl.program_id(0)), owners_ptr, table_ptr, BLOCK)
    size = tl.load(rates_ptr + tl.load(row + GROUP)) * tl.load(rules_ptr + tensor * NUMBERS + EPS_OR_GAIN)
    size *= tl.load(growth_ptr) / tl.maximum(tl.load(norms_ptr + tl.load(row + MATRIX)), LEAST)
    update = tl.load(updates_ptr + _padded(row, index, HEIGHT, WIDTH), real, other=0.0)
    tl.atomic_add(_pick(parameters, tensor) + index, -size * update, real, sem="relaxed")


@triton.jit
def settle_kernel(
    counts_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    skipped_ptr: tl.tensor,
    failed_ptr: tl.tensor,  # cleared for the next step
    tensors: tl.tensor,
    max_scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    failed, scale, skipped = tl.load(failed_ptr), tl.load(scale_ptr), tl.load(skipped_ptr)
    tensor = tl.arange(0, BLOCK)
    counts = tl.load(counts_ptr + tensor, tensor < tensors)
    tl.debug_barrier()
    tl.store(counts_ptr + tensor, counts + (1 - failed), tensor < tensors)
    tl.store(skipped_ptr, skipped + failed)
    tl.store(scale_ptr, tl.minimum(tl.maximum(scale * tl.where(failed > 0, 0.5, GROWTH), 1.0), max_scale))
    tl.store(failed_ptr, 0)


class Descent(optim_torch.Descent):
    def __init__(self, slots: list[Slot], rates: Tensor, max_scale: float, dtype: torch.dtype) -> None:
        super().__init__(slots, rates, max_scale, dtype)
        if dtype != torch.float16 or any(x.parameter.dtype != torch.float32 for x in slots):
            raise ValueError(
                f"need fp32 parameters and fp16 operands: {[x.parameter.dtype for x in slots], dtype}"
            )
        if sum(x.parameter.numel() + 32 for x in slots) >= 2**31 - BLOCK:
            raise ValueError(f"too large for the kernels: {[tuple(x.parameter.shape) for x in slots]}")
        height, width = (max(side.root.shape[1], 1) for side in self.sides)
        self.shape = {"HEIGHT": height, "WIDTH": width}

        blocks = torch.tensor([triton.cdiv(x.parameter.numel(), BLOCK) for x in slots])
        table, rules = [], []
        for index, (slot, first) in enumerate(zip(slots, (blocks.cumsum(dim=0) - blocks).tolist())):
            if slot.rule == "shampoo":
                matrix, eps_or_gain = (self.matrices.index(index), slot.parameter.shape[1]), slot.gain
            else:
                matrix, eps_or_gain = ((BY_ROWS if slot.rule == "rows" else ADAM).value, 0), slot.eps
            table.append((slot.parameter.numel(), self.starts[index], first, slot.group, *matrix))
            logs = (math.log(beta) if beta else -math.inf for beta in slot.betas)
            rules.append((*(1 - beta for beta in slot.betas), *logs, eps_or_gain))
        self.owners = torch.repeat_interleave(blocks).int().to(rates.device)
        self.table, self.rules = rates.new_tensor(table, dtype=torch.int32), rates.new_tensor(rules)
        self.blocks = (self.table[self.owners, MATRIX.value] >= 0).nonzero()[:, 0].int()
        self.failed = rates.new_zeros((), dtype=torch.int32)
        # The kernels never see an empty tensor, which has no address.
        self.raw, self.directions = rates.new_zeros(2, max(len(self.matrices), 1), height, width)

    def step_(self, gradients: list[Tensor], loss: Tensor) -> None:
        for slot, x in zip(self.slots, gradients, strict=True):
            if (x.shape, x.dtype, x.is_contiguous()) != (slot.parameter.shape, torch.float32, True):
                raise ValueError(f"need a dense fp32 gradient of {slot.parameter.shape}: {x.shape, x.dtype}")
        common = {
            "owners_ptr": self.owners,
            "table_ptr": self.table,
            "BLOCK": BLOCK,
            "enable_fp_fusion": True,
        }
        checking = common | {"gradients": tuple(gradients), "failed_ptr": self.failed}
        parameters = tuple(slot.parameter for slot in self.slots)
        moving = {"parameters": parameters, "rules_ptr": self.rules, "rates_ptr": self.rates, **self.shape}
        # A lone warp sums without barriers, which would hold up the reading of a large gradient.
        inspect_kernel[(len(self.owners),)](loss_ptr=loss, num_warps=1, **checking)
        moments_kernel[(len(self.owners),)](
            means_ptr=self.moments[0],
            squares_ptr=self.moments[1],
            counts_ptr=self.counts,
            scale_ptr=self.scale,
            raw_ptr=self.raw,
            directions_ptr=self.directions,
            **checking,
            **moving,
        )
        if self.matrices:
            (left, right), memory = self.sides, self.slots[self.matrices[0]].betas[1]
            updates = shampoo_torch.whiten(self.raw, self.directions, left, right, memory)
            move_kernel[(len(self.blocks),)](
                growth_ptr=self.growth,
                updates_ptr=updates,
                norms_ptr=updates.norm(dim=(1, 2)),
                blocks_ptr=self.blocks,
                **common,
                **moving,
            )
        settle_kernel[(1,)](
            counts_ptr=self.counts,
            scale_ptr=self.scale,
            skipped_ptr=self.skipped,
            failed_ptr=self.failed,
            tensors=len(self.slots),
            max_scale=float(self.max_scale),
            BLOCK=triton.next_power_of_2(len(self.slots)),
            num_warps=1,
            enable_fp_fusion=True,
        )

    def _renew_roots(self) -> None:
        for side in self.sides:
            side.root.copy_(shampoo_torch.iterated_root(side.damped()))
