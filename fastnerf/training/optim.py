"""Adam and Shampoo under one loss scale. All state lives in tensors, so a step replays as a CUDA graph."""

import torch
from torch import Tensor

from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.models.base import Group
from fastnerf_kernels.optim_torch import Descent, Slot

FP16_SCALE = 2.0**16  # raw gradients of 1e-8 to 1e-5 land among fp16's normal numbers


class Optimizer:
    def __init__(self, groups: list[Group], backend: Backend, fp16_scale: float = FP16_SCALE) -> None:
        self.groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.peaks = torch.tensor([float(group.rate) for group in groups], device=backend.device)
        self.rates = self.peaks.clone()
        self.max_scale = fp16_scale if backend.dtype == torch.float16 else 1.0
        slots = [
            Slot(parameter.detach(), index, group.rule, group.betas, group.eps)
            for index, group in enumerate(groups)
            for parameter in group.parameters
        ]
        self.descent = backend.op(Descent)(slots, self.rates, self.max_scale, backend.dtype)
        self.scale, self.skipped = self.descent.scale, self.descent.skipped

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        named, state = {"scale": self.scale, "skipped": self.skipped}, self.descent
        names = [f"{i}.{j}" for i, group in enumerate(self.groups) for j in range(len(group.parameters))]
        for name, slot, mean, square, count in zip(
            names, state.slots, state.means, state.squares, state.counts
        ):
            named[f"mean.{name}"] = mean
            if slot.rule != "shampoo":
                named |= {f"square.{name}": square, f"count.{name}": count}
        return named | self.roots()

    def roots(self) -> dict[str, Tensor]:
        """The part of the state that Shampoo can learn again."""
        named = {"age": self.descent.age}
        for name, side in zip(("left", "right"), self.descent.sides if self.descent.matrices else ()):
            named |= {f"{name}.{field}": x for field, x in side._asdict().items()}
        return named

    def prepare(self, share: float) -> None:
        """Before each step, outside the graph. The rates become this share of their peaks."""
        self.descent.prepare()
        torch.mul(self.peaks, share, out=self.rates)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Scaled, and averaged over the processes. `loss` is averaged in place, so all skip alike."""
        found = torch.autograd.grad(loss, self.parameters, self.scale, materialize_grads=True)
        gradients = [
            x if x.is_sparse and distributed.size() == 1 else x.to_dense().contiguous() for x in found
        ]
        distributed.average_([*gradients, loss.detach()])
        return gradients

    def step(self, loss: Tensor) -> None:
        """Descend, unless the loss or a gradient is not finite: then count the step and halve the scale."""
        self.descent.step_(self.gradients(loss), loss.detach())
