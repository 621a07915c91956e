"""The optimiser: its definition against the rules written out, and its kernels against the definition."""

import pytest
import torch
from torch import nn

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.base import Group
from fastnerf.models.nerf.fast import FastNerf
from fastnerf.training.optim import Optimizer
from fastnerf_kernels.optim_torch import Descent, Slot
from fastnerf_kernels.shampoo_torch import DAMPING, Side, inverse_root, iterated_root
from tests.compiling import SHARED_BYTES, compiled
from tests.tolerance import assert_close

CPU = Backend(torch.device("cpu"))


def power(covariance):
    damped = covariance / covariance.trace() + DAMPING * torch.eye(len(covariance))
    u, s, _ = torch.linalg.svd(damped)
    return u * s**-0.5 @ u.T


@pytest.mark.parametrize("shape", [(8, 12), (12, 8)])
def test_updates_follow_adam_and_shampoo(shape):
    ours = [nn.Parameter(torch.zeros(shape)) for _ in range(2)]
    optimizer = Optimizer([Group(ours[:1], 0.02), Group(ours[1:], 0.04, "shampoo", (0.9, 0.8))], CPU)
    vector, matrix, mean = torch.zeros(3, *shape, dtype=torch.float64)
    adam, rows, columns = torch.optim.Adam([vector], 0.01), 0, 0
    left, right = (torch.eye(size).double() for size in shape)
    for step in range(6):
        vector.grad = gradient = torch.randn(shape).double()
        optimizer.prepare(0.5)
        optimizer.step(sum((parameter * gradient).sum() for parameter in ours))
        adam.step()
        x, y = gradient @ right, left @ gradient
        rows, columns = 0.8 * rows + x @ x.T / x.norm() ** 2, 0.8 * columns + y.T @ y / y.norm() ** 2
        mean = 0.9 * mean + 0.1 * gradient
        update = left @ (0.9 * mean + 0.1 * gradient) @ right
        matrix -= 0.02 * 0.2 * (step + 1) / 16 * update / update.square().mean().sqrt()
        left, right = power(rows), power(columns)
    assert (ours[0] - vector).norm() < 2e-5 * vector.norm()
    assert (ours[1] - matrix).norm() < 5e-3 * matrix.norm()


@pytest.mark.parametrize("rank", [0, 1, 20, 320])
def test_the_iterated_root_is_the_inverse_root(device, rank):
    side, x = Side.new(torch.zeros(1, device=device), 2, 320), torch.randn(2, 320, rank, device=device)
    x = x * torch.logspace(0, -3, rank, device=device)
    side.covariance.copy_(x @ x.mT)
    expected = inverse_root(side.damped().double())
    assert (iterated_root(side.damped()) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "matrices", [[], [(5, 7)], [(64, 91), (64, 32)], [(63, 256), (283, 128), (130, 256)]], ids=str
)
def test_the_kernels_match_the_definition(device, matrices):
    """Gradients are unaligned views of one buffer, far below fp16's range, and of very uneven spectrum."""
    shapes = [(3,), *matrices, (1025,), (1,), (70, 32)]
    steps = []
    for _ in range(3):
        gradients = [1e-5 * torch.randn(shape) * torch.logspace(0, -2, shape[-1]) for shape in shapes]
        steps.append(torch.cat([x.flatten() for x in gradients]).to(device))
    results, rules = [], ["adam", "shampoo", "rows"]
    for descent, kind, dtype in [
        (Backend(device, fused=True).op(Descent), torch.float32, torch.float16),
        (Descent, torch.float32, torch.float16),
        (Descent, torch.float64, torch.float64),
    ]:
        slots = [
            Slot(torch.zeros(shape, dtype=kind, device=device), group, rules[group], betas, eps)
            for shape in shapes
            for group in [1 if shape in matrices else 0 if len(shape) == 1 else 2]
            for betas, eps in [((0.9, 0.999), 1e-8) if group == 0 else ((0.95, 0.9), 1e-15)]
        ]
        state = descent(slots, torch.tensor([0.5, 0.25, 2], dtype=kind, device=device), 64, dtype)
        state.scale.fill_(63.9)
        for flat in steps:
            parts = flat.to(kind, copy=True).split([slot.parameter.numel() for slot in slots])
            state.prepare()
            state.step_([x.view(shape) for x, shape in zip(parts, shapes)], flat.sum())
        assert state.scale == 64 and state.skipped == 0
        results.append([*(slot.parameter for slot in slots), *state.means, *state.squares])
    for index, values in enumerate(zip(*results)):
        iterated = index < len(shapes) and shapes[index] in matrices
        assert_close(*values, f"{shapes[index % len(shapes)]}, {index}", floor=2e-3 if iterated else 1e-6)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", ["matrix", "vector", "loss"])
def test_a_non_finite_step_is_skipped_and_counted(device, fused, fault):
    matrix, vector = (nn.Parameter(torch.randn(shape, device=device)) for shape in [(4, 6), (2000,)])
    groups = [Group([matrix], 0.1, "shampoo"), Group([vector], 0.1)]
    optimizer = Optimizer(groups, Backend(device, torch.float16, fused))
    state = {"matrix": matrix, "vector": vector} | optimizer.tensors()
    roots = [state.pop(name) for name in optimizer.roots()]

    def changed(extra):
        before = {name: tensor.clone() for name, tensor in state.items()}
        optimizer.step(matrix.square().sum() + vector.square().sum() + extra)
        return {name for name in state if not torch.equal(state[name], before[name])}

    assert changed(0) == {"matrix", "vector", "mean.0.0", "mean.1.0", "square.1.0", "count.1.0"}
    # The first two are finite until they are scaled.
    faults = {"matrix": 1e36 * matrix[3, 5], "vector": 1e36 * vector[-1], "loss": -torch.inf}
    assert changed(faults[fault]) == {"scale", "skipped"}
    assert optimizer.skipped == 1 and optimizer.scale == optimizer.max_scale / 2
    assert changed(0) == state.keys() - {"skipped"} and all(x.isfinite().all() for x in roots)


def test_a_matrix_without_a_gradient_stays(device):
    matrix, vector = (nn.Parameter(torch.ones(shape, device=device)) for shape in [(4, 6), (3,)])
    groups = [Group([matrix], 0.1, "shampoo"), Group([vector], 0.1)]
    Optimizer(groups, Backend(device, torch.float16, fused=True)).step(vector.sum())
    assert (matrix == 1).all() and (vector < 1).all()


def launch(arch):
    backend = Backend(CPU.device, torch.float16, fused=True)
    model = FastNerf(Config(), Space(), backend)
    Optimizer(model.groups(), backend).step(sum(x.sum() for x in model.parameters()))


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_kernels_compile(device, arch):
    kernels = compiled(launch, arch)
    assert len(kernels) == 4
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch] and kernel.spills <= 32, (
            kernel
        )  # ptxas 12.9 spills 16 bytes on sm_80
