"""One step of Adam, Shampoo and row-wise RMSprop under a loss scale, decided and taken on the device."""

import math
from collections import defaultdict
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastnerf_kernels import shampoo_torch
from fastnerf_kernels.diver.decoder_torch import FEATURES
from fastnerf_kernels.shampoo_torch import LEAST, Side

FIRST_STEPS = 16  # over which Shampoo's step grows, since it begins without roots
GROWTH = 2 ** (1 / 1000)  # of the loss scale, in a step that succeeds

# Shampoo takes matrices. "rows" is RMSprop for a table of FEATURES columns.
Rule = Literal["adam", "shampoo", "rows"]


class Slot(NamedTuple):
    """A parameter and its update rule."""

    parameter: Tensor  # contiguous
    group: int  # which of the rates it takes
    rule: Rule
    betas: tuple[float, float]
    eps: float

    @property
    def moment_shape(self) -> torch.Size:
        return self.parameter.shape[:1] if self.rule == "rows" else self.parameter.shape

    @property
    def gain(self) -> float:
        """The norm that gives an update the RMS of one of Adam's."""
        return 0.2 * math.sqrt(self.parameter.numel())


class Descent:
    """Owns the optimiser's state. Shampoo has Nesterov momentum, and all its matrices share their betas."""

    def __init__(
        self,
        slots: list[Slot],
        rates: Tensor,  # [groups], read at every step
        max_scale: float,
        dtype: torch.dtype,  # of the operands of matrix products
    ) -> None:
        for parameter, _, rule, *_ in slots:
            if not parameter.is_contiguous() or (rule == "shampoo" and parameter.dim() != 2):
                raise ValueError(
                    f"need dense parameters, and matrices for Shampoo: {parameter.shape, parameter.stride()}"
                )
        if any(x.rule == "rows" and x.parameter.shape[1:] != (FEATURES,) for x in slots):
            raise ValueError(f"a table must have {FEATURES} columns: {[x.parameter.shape for x in slots]}")
        self.slots, self.rates, self.max_scale, self.dtype = slots, rates, max_scale, dtype
        self.scale, self.skipped = rates.new_full((), max_scale), rates.new_zeros(())
        # Each parameter's moments start on a line of the cache.
        *self.starts, size = accumulate((-(-x.moment_shape.numel() // 32) * 32 for x in slots), initial=0)
        self.moments = rates.new_zeros(2, size)
        self.means, self.squares = (
            [flat[i : i + x.moment_shape.numel()].view(x.moment_shape) for x, i in zip(slots, self.starts)]
            for flat in self.moments
        )
        self.counts = rates.new_zeros(len(slots), dtype=torch.float32)  # of the steps taken

        self.matrices = [index for index, slot in enumerate(slots) if slot.rule == "shampoo"]
        sizes = ([slots[i].parameter.shape[axis] for i in self.matrices] for axis in range(2))
        self.sides = [Side.new(rates, len(x), -(-max(x, default=0) // 32) * 32) for x in sizes]
        self.age = torch.zeros((), dtype=torch.int64)  # steps begun, on the host
        self.growth = rates.new_ones(())  # follows from `age`

    def prepare(self) -> None:
        """Call before each step, outside any graph. Roots are renewed ever more seldom."""
        age = int(self.age)
        self.age += 1
        if age < FIRST_STEPS:
            self.growth.fill_((age + 1) / FIRST_STEPS)
        if self.matrices and age and age % 2 ** int(math.log2(max(age / 2, 1)) / 2) == 0:
            self._renew_roots()

    def step_(self, gradients: list[Tensor], loss: Tensor) -> None:  # gradients: contiguous, times `scale`
        """Descend, unless the loss or a gradient is not finite: then count the step and halve the scale.

        A table's gradient may be sparse. It is used up.
        """
        values = [x._values() if x.is_sparse else x for x in gradients]
        failed = (~(torch.nn.utils.get_total_norm(values, foreach=True) + loss).isfinite()).float()
        alike = defaultdict(list)
        for index, slot in enumerate(self.slots):
            alike[slot.group].append(index)
        rules = {"adam": self._adam, "shampoo": self._shampoo, "rows": self._rows}
        for indices in alike.values():
            rules[self.slots[indices[0]].rule](indices, [gradients[i] for i in indices], failed)
        self.skipped += failed
        self.scale.mul_(torch.where(failed > 0, 0.5, GROWTH)).clamp_(1, self.max_scale)

    def _adam(self, indices: list[int], gradients: list[Tensor], failed: Tensor) -> None:
        slot = self.slots[indices[0]]
        adam(
            [self.slots[i].parameter for i in indices],
            gradients,
            [self.means[i] for i in indices],
            [self.squares[i] for i in indices],
            [],
            [self.counts[i] for i in indices],
            fused=True,
            capturable=failed.is_cuda,
            grad_scale=self.scale.float(),
            found_inf=failed,
            amsgrad=False,
            beta1=slot.betas[0],
            beta2=slot.betas[1],
            lr=self.rates[slot.group],
            weight_decay=0,
            eps=slot.eps,
            maximize=False,
        )

    def _rows(self, indices: list[int], gradients: list[Tensor], failed: Tensor) -> None:
        """A row has one running mean square and no momentum, and a row without a gradient is left alone.

        In place of a mean it keeps the sum of that average's weights, to divide by.
        """
        for index, gradient in zip(indices, [] if failed else gradients):
            slot, totals, squares = self.slots[index], self.means[index], self.squares[index]
            if gradient.is_sparse:
                (rows,), values = gradient._indices(), gradient._values()
            else:
                rows = gradient.norm(dim=1).nonzero().squeeze(1)
                values = gradient.index_select(0, rows)
            latest = (values.norm(dim=1) / self.scale).square_() / FEATURES
            share = latest.sign() * (1 - slot.betas[1])
            total = totals.index_select(0, rows).lerp_(torch.ones_like(share), share)
            square = squares.index_select(0, rows).lerp_(latest, share)
            totals.scatter_(0, rows, total)
            squares.scatter_(0, rows, square)
            spread = (square / total).nan_to_num_(0).sqrt_().add_(slot.eps)
            values.mul_((-self.rates[slot.group] / self.scale / spread)[:, None])
            slot.parameter.index_add_(0, rows, values)
            self.counts[index] += 1

    def _shampoo(self, indices: list[int], gradients: list[Tensor], failed: Tensor) -> None:
        dtype = self.rates.dtype if self.dtype == torch.float16 else self.dtype  # for its range
        for index, gradient in zip(indices, gradients):
            slot, mean = self.slots[index], self.means[index]
            gradient, share = torch.where(failed > 0, 0, gradient / self.scale), 1 - slot.betas[0]
            direction = mean.lerp_(gradient, share * (1 - failed).to(mean)).lerp(gradient, share)
            operands = gradient.to(dtype)[None], direction.to(dtype)[None]
            update = shampoo_torch.whiten(*operands, *self._sides_of(index), slot.betas[1])[0].to(mean)
            size = self.rates[slot.group] * self.growth * (1 - failed) * slot.gain
            slot.parameter.addcmul_(update, -size / update.norm().clamp(min=LEAST))

    def _sides_of(self, index: int) -> tuple[Side, Side]:
        place, (rows, columns) = self.matrices.index(index), self.slots[index].parameter.shape
        return self.sides[0].part(place, rows), self.sides[1].part(place, columns)

    def _renew_roots(self) -> None:
        for index in self.matrices:
            for side in self._sides_of(index):
                side.root.copy_(shampoo_torch.inverse_root(side.damped()))
