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
from fastnerf_kernels import optim_torch
from fastnerf_kernels.optim_torch import Descent, Slot, orthogonalise
from tests.compiling import SHARED_BYTES, compiled
from tests.tolerance import assert_close

CPU = Backend(torch.device("cpu"))


def by_singular_values(matrix):
    u, s, v = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(optim_torch.ITERATIONS):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ v


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_updates_follow_adam_and_muon(shape):
    ours = [nn.Parameter(torch.zeros(shape)) for _ in range(2)]
    optimizer = Optimizer([Group(ours[:1], 0.02), Group(ours[1:], 0.04, "muon")], CPU)
    optimizer.set_rate(0.5)
    vector, matrix, mean = torch.zeros(3, *shape, dtype=torch.float64)
    adam = torch.optim.Adam([vector], 0.01)
    for _ in range(4):
        gradient = torch.randn(shape)
        optimizer.step(sum((parameter * gradient).sum() for parameter in ours))
        vector.grad = gradient.double()
        adam.step()
        mean = 0.9 * mean + 0.1 * gradient
        matrix -= 0.02 * 0.2 * 24**0.5 * by_singular_values(0.9 * mean + 0.1 * gradient)
    for found, expected in zip(ours, (vector, matrix)):
        assert (found - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize(("fused", "sparse"), [(False, False), (False, True), (True, False)])
def test_each_row_follows_rmsprop_over_the_steps_that_touch_it(device, fused, sparse):
    table, vector = (nn.Parameter(torch.zeros(shape, device=device)) for shape in [(37, 32), (3,)])
    groups = [Group([table], 0.1, "rows", (0.9, 0.8), 1e-15), Group([vector], 0.1)]
    optimizer = Optimizer(groups, Backend(device, torch.float16, fused))
    gradients = 1e-7 * torch.randn(6, 37, 32) * torch.rand(6, 37, 1) * (torch.rand(6, 37, 1) < 0.4)
    for gradient, loss in zip(gradients.to(device), [0, 0, torch.nan, 0, 0, 0]):
        scaled = gradient * optimizer.scale
        found = [scaled.to_sparse(1) if sparse else scaled, torch.ones_like(vector)]
        optimizer.descent.step_(found, torch.tensor(float(loss), device=device))
    expected = torch.zeros(37, 32, dtype=torch.float64)
    for row, history in zip(expected, gradients[[0, 1, 3, 4, 5]].double().unbind(dim=1)):
        square = 0
        for count, gradient in enumerate(history[history.any(dim=1)], 1):
            square = 0.8 * square + 0.2 * gradient.square().mean()
            row -= 0.1 * gradient / (square / (1 - 0.8**count)).sqrt()
    torch.testing.assert_close(table.detach().cpu().double(), expected, rtol=1e-4, atol=1e-6)
    assert optimizer.skipped == 1 and vector.tolist() == pytest.approx([-0.5] * 3, rel=0.2)


def test_orthogonalising_evens_out_singular_values():
    matrices = torch.randn(2, 16, 40) * torch.logspace(0, -1.3, 16)[:, None]
    values = torch.linalg.svdvals(orthogonalise(matrices, torch.float32))
    assert values.min() > 0.5 and values.max() < 1.5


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
    results = []
    for descent, kind, dtype in [
        (Backend(device, fused=True).op(Descent), torch.float32, torch.float16),
        (Descent, torch.float32, torch.float16),
        (Descent, torch.float64, torch.float64),
    ]:
        slots = [
            Slot(torch.zeros(shape, dtype=kind, device=device), group, group == 1, betas, eps)
            for shape in shapes
            for group in [1 if shape in matrices else 0 if len(shape) == 1 else 2]
            for betas, eps in [((0.9, 0.999), 1e-8) if group == 0 else ((0.95, 0.9), 1e-15)]
        ]
        state = descent(slots, torch.tensor([0.5, 0.25, 2], dtype=kind, device=device), 64, dtype)
        state.scale.fill_(63.9)
        for flat in steps:
            parts = flat.to(kind, copy=True).split([slot.parameter.numel() for slot in slots])
            state.step_([x.view(shape) for x, shape in zip(parts, shapes)], flat.sum())
        assert state.scale == 64 and state.skipped == 0
        results.append([*(slot.parameter for slot in slots), *state.means, *state.squares])
    for index, values in enumerate(zip(*results)):
        assert_close(*values, f"{shapes[index % len(shapes)]}, {index}")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", ["matrix", "vector", "loss"])
def test_a_non_finite_step_is_skipped_and_counted(device, fused, fault):
    matrix, vector = (nn.Parameter(torch.randn(shape, device=device)) for shape in [(4, 6), (2000,)])
    groups = [Group([matrix], 0.1, "muon"), Group([vector], 0.1)]
    optimizer = Optimizer(groups, Backend(device, torch.float16, fused))
    state = {"matrix": matrix, "vector": vector} | optimizer.tensors()

    def changed(extra):
        before = {name: tensor.clone() for name, tensor in state.items()}
        optimizer.step(matrix.square().sum() + vector.square().sum() + extra)
        return {name for name in state if not torch.equal(state[name], before[name])}

    assert changed(0) == {"matrix", "vector", "mean.0.0", "mean.1.0", "square.1.0", "count.1.0"}
    # The first two are finite until they are scaled.
    faults = {"matrix": 1e36 * matrix[3, 5], "vector": 1e36 * vector[-1], "loss": -torch.inf}
    assert changed(faults[fault]) == {"scale", "skipped"}
    assert optimizer.skipped == 1 and optimizer.scale == optimizer.max_scale / 2
    assert changed(0) == state.keys() - {"skipped"}


def test_a_matrix_without_a_gradient_stays(device):
    matrix, vector = (nn.Parameter(torch.ones(shape, device=device)) for shape in [(4, 6), (3,)])
    groups = [Group([matrix], 0.1, "muon"), Group([vector], 0.1)]
    Optimizer(groups, Backend(device, torch.float16, fused=True)).step(vector.sum())
    assert (matrix == 1).all() and (vector < 1).all()


def launch(arch):
    backend = Backend(CPU.device, torch.float16, fused=True)
    model = FastNerf(Config(), Space(), backend)
    Optimizer(model.groups(), backend).step(sum(x.sum() for x in model.parameters()))


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_kernels_compile(device, arch):
    kernels = compiled(launch, arch)
    assert len(kernels) == 6
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch] and kernel.spills <= 32, (
            kernel
        )  # ptxas 12.9 spills 16 bytes on sm_80
        assert not kernel.register_operands, kernel
        assert kernel.mma or kernel.name not in ("gram_kernel", "quintic_kernel"), kernel
