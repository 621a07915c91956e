"""The optimiser's step in three launches, and two more for each of Muon's iterations.

Parameters and gradients stay where they are: the kernels take tuples of pointers, and a table tells each
program which block of which tensor is its own. Muon's matrices are padded with zeros into one batch, which
leaves their iteration as it is. Every sum has a fixed order, so that several processes stay identical.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastnerf_kernels import hardware, optim_torch
from fastnerf_kernels.interpreting_triton import INTERPRETED
from fastnerf_kernels.optim_torch import Slot

A, B, C = map(tl.constexpr, optim_torch.QUINTIC)
LEAST_NORM, GROWTH = tl.constexpr(optim_torch.LEAST_NORM), tl.constexpr(optim_torch.GROWTH)

# The interpreter's time goes by programs, so it gets larger ones.
BLOCK = 16384 if INTERPRETED else 1024  # elements that a program updates
SLAB = 64  # depth of each product, and the least width of the batch
MOST_COLUMNS = 256  # a program holds whole rows
GRAM = {"TILE": 128 if INTERPRETED else 64, "num_warps": 4, "num_stages": 4}
QUINTIC = {"TILE": 64 if INTERPRETED else 32, "num_warps": 4}
QUINTIC_STAGES = {80: 4, 90: 4}  # by architecture; the others get two, since each takes 32 KB

# Columns of the table of tensors. MATRIX is the place in Muon's batch, or else ADAM or BY_ROWS.
ADAM, BY_ROWS, ROW = map(tl.constexpr, (-1, -2, optim_torch.ROW))
SIZE, START, FIRST_BLOCK, GROUP, MATRIX, COLUMNS, FIELDS = map(tl.constexpr, range(7))
# Columns of the table of rules: 1 - beta and log(beta) for each moment, then Adam's epsilon or Muon's gain.
SHARES, LOGS, EPS_OR_GAIN, NUMBERS = map(tl.constexpr, (0, 2, 4, 5))


@triton.jit
def _pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    pointer = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        pointer = tl.where(index == other, pointers[other], pointer)
    return pointer


@triton.jit
def _block(owners_ptr: tl.tensor, table_ptr: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's tensor, that tensor's row of the table, its elements, and which of them exist."""
    tensor = tl.load(owners_ptr + tl.program_id(0))
    row = table_ptr + tensor * FIELDS
    index = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * BLOCK + tl.arange(0, BLOCK)
    return tensor, row, index, index < tl.load(row + SIZE)


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, share: tl.tensor) -> tl.tensor:
    return start + share * (end - start)


@triton.jit
def _nesterov(mean: tl.tensor, gradient: tl.tensor, share: tl.tensor) -> tl.tensor:
    return _lerp(_lerp(mean, gradient, share), gradient, share)


@triton.jit
def _warmth(x: tl.tensor) -> tl.tensor:
    """1 - exp(x), without cancelling near zero."""
    return tl.where(x > -0.03, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def _rows(
    pointer: tl.tensor,  # [rows, ROW], as is the next
    gradient: tl.tensor,
    totals_ptr: tl.tensor,  # [rows], as is the next
    squares_ptr: tl.tensor,
    rule: tl.tensor,
    rate: tl.tensor,
) -> None:
    """Reads and writes only the rows that have a gradient."""
    latest, share = tl.sum(gradient * gradient, axis=1) / ROW, tl.load(rule + SHARES + 1)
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
    rules_ptr: tl.tensor,
    means_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    failed_ptr: tl.tensor,  # raised if anything is not finite
    norms_ptr: tl.tensor,  # [blocks] gets the sum of squares of each block of Muon's directions
    BLOCK: tl.constexpr,
) -> None:
    tensor, row, index, real = _block(owners_ptr, table_ptr, BLOCK)
    gradient = tl.load(_pick(gradients, tensor) + index, real, other=0.0)
    finite = tl.abs(tl.sum(gradient * gradient) + tl.load(loss_ptr)) < float("inf")
    if not finite:
        tl.atomic_max(failed_ptr, 1, sem="relaxed")
    if tl.load(row + MATRIX) >= 0:
        mean = tl.load(means_ptr + tl.load(row + START) + index, real, other=0.0)
        share = tl.load(rules_ptr + tensor * NUMBERS + SHARES)
        direction = _nesterov(mean, gradient * (1 / tl.load(scale_ptr)), share)
        tl.store(norms_ptr + tl.program_id(0), tl.sum(direction * direction))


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
    norms_ptr: tl.tensor,
    batch_ptr: tl.tensor,  # [matrices, HEIGHT, WIDTH]
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMS: tl.constexpr,  # at least the blocks of any matrix
) -> None:
    """Updates a block's moments. Muon's directions then go into the batch, and other parameters move."""
    tensor, row, index, real = _block(owners_ptr, table_ptr, BLOCK)
    real = tl.where(tl.load(failed_ptr) == 0, real, False)
    rule, place, matrix = rules_ptr + tensor * NUMBERS, tl.load(row + START) + index, tl.load(row + MATRIX)
    gradient = tl.load(_pick(gradients, tensor) + index, real, other=0.0) * (1 / tl.load(scale_ptr))
    if matrix == BY_ROWS:
        line = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * (BLOCK // ROW) + tl.arange(0, BLOCK // ROW)
        _rows(
            _pick(parameters, tensor) + tl.reshape(index, (BLOCK // ROW, ROW)),
            tl.reshape(gradient, (BLOCK // ROW, ROW)),
            means_ptr + tl.load(row + START) + line,
            squares_ptr + tl.load(row + START) + line,
            rule,
            tl.load(rates_ptr + tl.load(row + GROUP)),
        )
        return
    before, share = tl.load(means_ptr + place, real, other=0.0), tl.load(rule + SHARES)
    mean = _lerp(before, gradient, share)
    if matrix >= 0:
        block, columns = tl.arange(0, NORMS), tl.load(row + COLUMNS)
        norms = tl.load(
            norms_ptr + tl.load(row + FIRST_BLOCK) + block, block * BLOCK < tl.load(row + SIZE), 0.0
        )
        direction = _nesterov(before, gradient, share) / tl.maximum(tl.sqrt(tl.sum(norms)), LEAST_NORM)
        tl.store(batch_ptr + (matrix * HEIGHT + index // columns) * WIDTH + index % columns, direction, real)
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
def gram_kernel(
    batch_ptr: tl.tensor,
    grams_ptr: tl.tensor,  # [matrices, WIDTH, WIDTH]
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SLAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program owns a square tile of G = xᵀx."""
    matrix, depth = tl.program_id(2), tl.arange(0, SLAB)[:, None]
    left, right = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gram = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, HEIGHT, SLAB):
        rows = batch_ptr + (matrix * HEIGHT + start + depth) * WIDTH
        gram = tl.dot(tl.trans(tl.load(rows + left[None, :])), tl.load(rows + right[None, :]), gram)
    tl.store(grams_ptr + (matrix * WIDTH + left[:, None]) * WIDTH + right[None, :], gram)


@triton.jit
def quintic_kernel(
    parameters: tl.tuple,  # Muon's; None but in the last iteration, which moves them
    batch_ptr: tl.tensor,
    grams_ptr: tl.tensor,
    tensors_ptr: tl.tensor,  # [matrices] their rows in the tables
    table_ptr: tl.tensor,
    rules_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    failed_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SLAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes TILE rows of x to a x + (b x + c x G) G. G is symmetric, so a slab serves twice.

    It works on the transpose, which puts G on the left: a left operand must not come from registers.
    """
    matrix, column, depth = tl.program_id(1), tl.arange(0, WIDTH), tl.arange(0, SLAB)[:, None]
    line = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    own = batch_ptr + (matrix * HEIGHT + line) * WIDTH
    x = tl.load(own + column[:, None])
    result = A * x.to(tl.float32)
    for start in range(0, WIDTH, SLAB):
        slab = tl.load(grams_ptr + (matrix * WIDTH + start + depth) * WIDTH + column[None, :])
        inner = B * tl.load(own + start + depth).to(tl.float32) + C * tl.dot(slab, x)
        result = tl.dot(tl.trans(slab), inner.to(tl.float16), result)
    if parameters is None:
        tl.store(own + column[:, None], result)
    else:
        tensor = tl.load(tensors_ptr + matrix)
        row = table_ptr + tensor * FIELDS
        columns = tl.load(row + COLUMNS)
        index = line * columns + column[:, None]
        real = (column[:, None] < columns) & (
            index < tl.where(tl.load(failed_ptr) == 0, tl.load(row + SIZE), 0)
        )
        rate = tl.load(rates_ptr + tl.load(row + GROUP)) * tl.load(rules_ptr + tensor * NUMBERS + EPS_OR_GAIN)
        tl.atomic_add(_pick(parameters, matrix) + index, -rate * result, real, sem="relaxed")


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
        tensors = [index for index, slot in enumerate(slots) if slot.muon]
        self.matrices = tuple(slots[index].parameter for index in tensors)
        height, width = (max([SLAB, *(x.shape[axis] for x in self.matrices)]) for axis in range(2))
        if width > MOST_COLUMNS or sum(x.parameter.numel() + 32 for x in slots) >= 2**31 - BLOCK:
            raise ValueError(f"too large for the kernels: {[tuple(x.parameter.shape) for x in slots]}")
        self.shape = {
            "HEIGHT": SLAB * triton.cdiv(height, SLAB),
            "WIDTH": triton.next_power_of_2(max(width, GRAM["TILE"])),
        }

        blocks = torch.tensor([triton.cdiv(x.parameter.numel(), BLOCK) for x in slots])
        table, rules = [], []
        for index, (slot, first) in enumerate(zip(slots, (blocks.cumsum(dim=0) - blocks).tolist())):
            matrix = (
                (tensors.index(index), slot.parameter.shape[1])
                if slot.muon
                else ((BY_ROWS if slot.by_rows else ADAM).value, 0)
            )
            table.append((slot.parameter.numel(), self.starts[index], first, slot.group, *matrix))
            logs = (math.log(beta) if beta else -math.inf for beta in slot.betas)
            rules.append((*(1 - beta for beta in slot.betas), *logs, slot.gain if slot.muon else slot.eps))
        self.owners = torch.repeat_interleave(blocks).int().to(rates.device)
        self.table, self.tensors = (rates.new_tensor(x, dtype=torch.int32) for x in (table, tensors))
        self.rules, self.norms = rates.new_tensor(rules), rates.new_empty(len(self.owners))
        self.failed = rates.new_zeros((), dtype=torch.int32)
        # The kernels never see an empty tensor, which has no address.
        self.batch = rates.new_zeros(max(len(tensors), 1), *self.shape.values(), dtype=dtype)
        self.grams = self.batch.new_empty(len(tensors), self.shape["WIDTH"], self.shape["WIDTH"])

    def step_(self, gradients: list[Tensor], loss: Tensor) -> None:
        for slot, x in zip(self.slots, gradients, strict=True):
            if (x.shape, x.dtype, x.is_contiguous()) != (slot.parameter.shape, torch.float32, True):
                raise ValueError(f"need a dense fp32 gradient of {slot.parameter.shape}: {x.shape, x.dtype}")
        common = {
            "gradients": tuple(gradients),
            "owners_ptr": self.owners,
            "table_ptr": self.table,
            "rules_ptr": self.rules,
            "means_ptr": self.moments[0],
            "scale_ptr": self.scale,
            "failed_ptr": self.failed,
            "norms_ptr": self.norms,
            "BLOCK": BLOCK,
            "enable_fp_fusion": True,
        }
        # A lone warp sums without barriers, which would hold up the reading of a large gradient.
        inspect_kernel[(len(self.owners),)](loss_ptr=loss, num_warps=1, **common)
        moments_kernel[(len(self.owners),)](
            parameters=tuple(slot.parameter for slot in self.slots),
            squares_ptr=self.moments[1],
            counts_ptr=self.counts,
            rates_ptr=self.rates,
            batch_ptr=self.batch,
            NORMS=triton.next_power_of_2(triton.cdiv(self.batch[0].numel(), BLOCK)),
            **self.shape,
            **common,
        )
        if self.matrices:
            self._orthogonalise()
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

    def _orthogonalise(self) -> None:
        """Iterate on the batch, and move the matrices by the result."""
        matrices, height, width = self.batch.shape
        common = {"batch_ptr": self.batch, "grams_ptr": self.grams, "SLAB": SLAB, **self.shape}
        for left in reversed(range(optim_torch.ITERATIONS)):
            gram_kernel[(width // GRAM["TILE"], width // GRAM["TILE"], matrices)](
                **common, **GRAM, enable_fp_fusion=True
            )
            quintic_kernel[(height // QUINTIC["TILE"], matrices)](
                parameters=None if left else self.matrices,
                tensors_ptr=self.tensors,
                table_ptr=self.table,
                rules_ptr=self.rules,
                rates_ptr=self.rates,
                failed_ptr=self.failed,
                num_stages=QUINTIC_STAGES.get(hardware.properties(self.batch.device)[0], 2),
                enable_fp_fusion=True,
                **common,
                **QUINTIC,
            )
