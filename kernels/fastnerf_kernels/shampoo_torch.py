"""Shampoo (Gupta et al., 2018) with the estimator of KL-Shampoo (Lin et al., 2025), for batches of matrices.

A matrix moves along `left @ direction @ right`. The two roots whiten its gradient: each is the inverse square
root of that side's covariance, which is measured with the other side already whitened.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DAMPING = 2e-6  # added to each eigenvalue, as a share of their sum
MARGIN = 1.1  # keeps the largest of them clear of one, beyond which the iteration fails
LEAST = 1e-15  # norm to divide by, so that a matrix of zeros stays one


class Side(NamedTuple):
    covariance: Tensor  # [B, N, N] a decaying sum
    root: Tensor  # [B, N, N]

    @staticmethod
    def new(like: Tensor, count: int, size: int) -> "Side":
        identity = torch.eye(size, dtype=like.dtype, device=like.device).repeat(count, 1, 1)
        return Side(torch.zeros_like(identity), identity)

    def part(self, index: int, size: int) -> "Side":
        return Side(*(x[index : index + 1, :size, :size] for x in self))

    def damped(self) -> Tensor:
        """The covariance, with eigenvalues from DAMPING to about one."""
        trace = self.covariance.diagonal(dim1=1, dim2=2).sum(dim=1)
        scaled = self.covariance / trace.clamp(min=LEAST)[:, None, None]
        scaled.diagonal(dim1=1, dim2=2).add_(DAMPING)
        return scaled


def whiten(
    gradient: Tensor,  # [B, rows, columns], added to the covariances; zeros may pad it
    direction: Tensor,  # likewise; its type is that of the operands
    left: Side,
    right: Side,
    memory: float,  # share of the covariances that is kept
) -> Tensor:  # like `direction`, of any size
    before, after = left.root.to(direction.dtype), right.root.to(direction.dtype)
    halves = gradient.new_empty(2, *gradient.shape)
    torch.bmm(gradient, after, out=halves[0])
    torch.bmm(before, gradient, out=halves[1])
    halves = halves.to(left.covariance.dtype)
    rows, columns = halves.div_(halves.norm(dim=(2, 3), keepdim=True).clamp_(min=LEAST))
    left.covariance.baddbmm_(rows, rows.mT, beta=memory)
    right.covariance.baddbmm_(columns.mT, columns, beta=memory)
    return before @ direction @ after


def inverse_root(matrices: Tensor) -> Tensor:  # [B, N, N] from `Side.damped`
    values, vectors = torch.linalg.eigh(matrices)
    return (vectors * values.clamp(min=DAMPING).rsqrt()[:, None]) @ vectors.mT


def iterated_root(matrices: Tensor) -> Tensor:
    """The same from products alone, which suits a GPU: Newton-Schulz, scaled as by Chen and Chow (2014)."""
    matrices, least = matrices / MARGIN, (DAMPING / MARGIN) ** 0.5
    root = identity = torch.eye(matrices.shape[1], device=matrices.device).expand_as(matrices)
    products = torch.backends.cuda.matmul
    precision, products.fp32_precision = products.fp32_precision, "ieee"  # in TF32 it would diverge
    try:
        while least < 0.99:  # singular values lie between this and one
            gain = (3 / (1 + least + least**2)) ** 0.5
            step = torch.baddbmm(identity, root, matrices, beta=1.5 * gain, alpha=-0.5 * gain**3)
            matrices, root = matrices @ step, step @ root
            least *= gain * (1.5 - 0.5 * (gain * least) ** 2)
    finally:
        products.fp32_precision = precision
    return root / MARGIN**0.5
