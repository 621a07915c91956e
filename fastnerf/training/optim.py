"""Adam and Muon under one loss scale. All state lives in tensors, so a step replays as a CUDA graph."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastnerf.core import distributed
from fastnerf.core.backend import Backend
from fastnerf.models.base import Group

FP16_SCALE = 2.0**16  # raw gradients of 1e-8 to 1e-5 land among fp16's normal numbers


class Optimizer:
    def __init__(self, groups: list[Group], backend: Backend, fp16_scale: float = FP16_SCALE) -> None:
        self.groups, self.dtype, device = groups, backend.dtype, backend.device
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.peaks = torch.tensor([group.rate for group in groups], device=device)
        self.rates = self.peaks.clone()
        self.max_scale = fp16_scale if backend.dtype == torch.float16 else 1.0
        self.scale = torch.tensor(self.max_scale, device=device)
        self.skipped = torch.zeros((), device=device)
        self.means = [[torch.zeros_like(p) for p in group.parameters] for group in groups]
        adams = [group.parameters if group.rule == "adam" else [] for group in groups]
        self.squares = [[torch.zeros_like(p) for p in parameters] for parameters in adams]
        self.counts = [[torch.zeros((), device=device) for _ in parameters] for parameters in adams]

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        named = {"scale": self.scale, "skipped": self.skipped}
        for kind, groups in (("mean", self.means), ("square", self.squares), ("count", self.counts)):
            named |= {f"{kind}.{i}.{j}": x for i, group in enumerate(groups) for j, x in enumerate(group)}
        return named

    def set_rate(self, share: float) -> None:
        torch.mul(self.peaks, share, out=self.rates)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Scaled, and averaged over the processes."""
        found = torch.autograd.grad(loss * self.scale, self.parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        distributed.average_(gradients)
        return gradients

    def step(self, loss: Tensor) -> None:
        """Descend, unless the loss or a gradient is not finite: then count the step and halve the scale."""
        gradients = self.gradients(loss)
        with torch.no_grad():
            finite = (torch.nn.utils.get_total_norm(gradients, foreach=True) + loss).isfinite()
            failed = distributed.maximum_((~finite).float())
            for index, group in enumerate(self.groups):
                own, gradients = gradients[: len(group.parameters)], gradients[len(group.parameters) :]
                (self._muon if group.rule == "muon" else self._adam)(index, own, failed)
            self.skipped += failed
            self.scale.mul_(torch.where(failed > 0, 0.5, 2 ** (1 / 1000))).clamp_(1, self.max_scale)

    def _adam(self, index: int, gradients: list[Tensor], failed: Tensor) -> None:
        group = self.groups[index]
        adam(
            list(group.parameters),
            gradients,
            self.means[index],
            self.squares[index],
            [],
            self.counts[index],
            fused=True,
            capturable=failed.is_cuda,
            grad_scale=self.scale,
            found_inf=failed,
            amsgrad=False,
            beta1=group.betas[0],
            beta2=group.betas[1],
            lr=self.rates[index],
            weight_decay=0,
            eps=group.eps,
            maximize=False,
        )

    def _muon(self, index: int, gradients: list[Tensor], failed: Tensor) -> None:
        """`torch.optim.Muon`'s rule, batched over matrices of one shape, and able to skip on the device."""
        group, shapes = self.groups[index], defaultdict(list)
        for entry in zip(group.parameters, gradients, self.means[index]):
            shapes[entry[0].shape].append(entry)
        rate = self.rates[index] * (1 - failed)
        for shape, entries in shapes.items():
            parameters, own, means = map(list, zip(*entries))
            mean = torch.stack(means)
            gradient = torch.where(failed > 0, mean, torch.stack(own).div_(self.scale))
            mean.lerp_(gradient, 1 - group.betas[0])
            update = orthogonalise(gradient.lerp_(mean, group.betas[0]), self.dtype)
            update = update * (rate * (0.2 * math.sqrt(max(shape[-2:]))))  # the RMS of an Adam update
            torch._foreach_copy_(means, list(mean))
            torch._foreach_sub_(parameters, list(update.contiguous()))


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:  # [..., rows, columns]
    """Bring all singular values near one by Newton-Schulz iteration (Jordan et al., Muon)."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).flatten(0, -3)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype).contiguous()
    a, b, c = 3.4445, -4.7750, 2.0315
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float().reshape(matrices.shape)
