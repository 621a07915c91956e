"""Where samples go: the paper's stratified and inverse-CDF sampling, and marching through the grid."""

from dataclasses import replace

import pytest
import torch

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.nerf import recipes
from fastnerf.models.nerf.occupancy import CREDIT, FIRST_CREDIT, Occupancy
from fastnerf.models.nerf.sampling import resample, stratify
from fastnerf_kernels.nerf import field_torch, occupancy_torch, penalty_torch
from fastnerf_kernels.nerf.layout import Tiling
from fastnerf_kernels.nerf.render_torch import Options
from tests.models.nerf import inputs
from tests.tolerance import assert_close

CPU = Backend(torch.device("cpu"))
BOX = torch.tensor([[-3.0, -2, -3], [3, 3, 2.5]])


def grid_of(size):
    return Occupancy(Space(), replace(recipes.fast(Config(), Space()), grid=size), CPU)


def test_stratified_depths_lie_between_midpoints():
    t = torch.tensor([[2.0, 4, 6]])
    assert stratify(t, torch.zeros(1, 3)).tolist() == [[2, 3, 5]]
    assert stratify(t, torch.ones(1, 3)).tolist() == [[3, 5, 6]]


def test_resampling_follows_the_weights():
    t, weights = torch.arange(6.0)[None], torch.tensor([[9, 0.1, 0, 0.6, 0.3, 9]])
    drawn = resample(t, weights, torch.linspace(0, 1, 1000)[None])
    assert (drawn.histc(4, 0.5, 4.5) / 1000).tolist() == pytest.approx([0.1, 0, 0.6, 0.3], abs=2e-3)


@pytest.mark.parametrize("radius", [0.0, 1.5])
@pytest.mark.parametrize("length", [1, 255, 600])
def test_the_march_kernel_matches_its_definition(device, radius, length):
    from fastnerf_kernels.nerf.occupancy_triton import march

    origins, directions, occupied = torch.randn(9, 3), torch.randn(9, 3), torch.rand(7, 7, 7) < 0.4
    origins[0], directions[0] = 9, 1  # misses a box
    directions[1, 0] = 0
    arguments = (
        origins,
        directions,
        None if length == 255 else torch.rand(9),
        torch.tensor(0.02),
        occupied,
        BOX,
    )

    def run(march, convert):
        found = march(*(x if x is None else convert(x) for x in arguments), radius, 0.3, length)
        return (x.cpu() for x in found)

    exact, interval, count = run(occupancy_torch.march, lambda x: x if x is occupied else x.double())
    plain, *_ = run(occupancy_torch.march, lambda x: x)
    t, delta, found = run(march, lambda x: x.to(device))
    assert found.tolist() == count.tolist() and (radius or count[0] == 0) and count.sum() > 0
    used = torch.arange(exact.shape[1]) < count[:, None]
    assert_close(t[:, : exact.shape[1]][used], plain[used], exact[used], floor=1e-5)
    torch.testing.assert_close(delta, interval.float())


@pytest.mark.parametrize("radius", [0.0, 0.7])
@pytest.mark.parametrize(("side", "step"), [(128, 0.004), (50, 0.03), (192, 0.2)])
def test_skipping_empty_space_loses_no_sample(radius, side, step, monkeypatch):
    origins, directions, occupied = torch.randn(500, 3), torch.randn(500, 3), torch.rand((side,) * 3)
    arguments = origins, directions, torch.rand(500), torch.tensor(step), occupied < 2e3 / side**3, BOX
    t, _, count = occupancy_torch.march(*arguments, radius, 0.1, 1024)
    monkeypatch.setattr(occupancy_torch, "_near_content", torch.ones_like)
    every, _, expected = occupancy_torch.march(*arguments, radius, 0.1, 1024)
    assert count.sum() > 0 and count.equal(expected) and t.equal(every)


@pytest.mark.parametrize("radius", [0.0, 1.5])
def test_the_observe_kernel_matches_its_definition(device, radius):
    from fastnerf_kernels.nerf.occupancy_triton import observe_

    batch, found = inputs.samples(device, 20, 45), []
    weights, u = torch.rand_like(batch.t) ** 4 * batch.t.isfinite() / 12, torch.rand(20, device=device)
    for observe in (occupancy_torch.observe_, observe_):
        marks = torch.zeros(10, 10, 10, dtype=torch.uint8)
        state = (
            torch.full((5, 5, 5), 0.01),
            torch.zeros(5, 5, 5),
            torch.tensor(3),
            marks,
            torch.tensor([7, 2]),
        )
        found.append(occupancy_torch.Evidence(*(x.to(device) for x in state)))
        step, box = torch.tensor(0.2, device=device), BOX.to(device)
        observe(found[-1], *batch[:2], batch.t, weights, u, step, box, radius, 0.1)
    torch.testing.assert_close(*found)
    assert found[0].spent.tolist() == [7 + batch.counts.sum(), 22] and (found[0].grid > 0.01).sum() > 5
    assert found[0].marks.unique().tolist() == [0, 1, 3]


def test_the_penalties_have_their_closed_forms_and_the_kernel_matches(device):
    from fastnerf_kernels.nerf.penalty_triton import penalty

    batch, strengths = inputs.samples(device, 7, 45), torch.tensor([0.7, 0.2], device=device)
    used, delta = batch.t.isfinite(), torch.rand(7, device=device)
    weights = (torch.rand_like(batch.t) * used / 20).requires_grad_()
    index = torch.arange(45, device=device)
    pairs = weights[:, :, None] * weights[:, None] * (index[:, None] - index).abs() * delta[:, None, None]
    distance = (batch.t.nan_to_num() * batch.directions.norm(dim=1, keepdim=True) / 0.4).clamp(min=1)
    expected = (0.7 * pairs.sum() + 0.2 * (weights / distance**2).sum()) / 7
    for function in (penalty_torch.penalty, penalty):
        found = function(weights, batch.t, delta, batch.directions, 0.4, strengths)
        torch.testing.assert_close(found, expected)
        slopes = [torch.autograd.grad(3 * x, weights, retain_graph=True)[0][used] for x in (found, expected)]
        torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("choice", range(2))
def test_the_refresh_kernel_matches_its_definition(device, choice):
    from fastnerf_kernels.nerf.occupancy_triton import refresh_

    net, before = inputs.network(device, smooth=True), torch.rand(9, 9, 9, device=device) / 2
    cells = torch.arange(1, 729, 2, dtype=torch.int32, device=device)
    jitter, box = torch.rand(len(cells), 3, device=device), BOX.to(device)
    half = Options(torch.float16, tiling=Tiling.choices(device)[choice])
    fused, plain, exact = before.clone(), before.clone(), before.double()
    refresh_(fused, cells, jitter, net.field(), box, 0.05, 0.5, half)
    occupancy_torch.refresh_(plain, cells, jitter, net.field(), box, 0.05, 0.5, half)
    occupancy_torch.refresh_(
        exact, cells, jitter.double(), net.double().field(), box.double(), 0.05, 0.5, Options(torch.float64)
    )
    assert_close(fused, plain, exact)
    assert torch.equal(fused.flatten()[::2], before.flatten()[::2])
    assert (fused > before).any() and (fused < before).any()


def test_marching_keeps_exactly_the_occupied_stretch():
    space = Space()
    occupancy = grid_of(6)
    occupancy.occupied[:] = False
    occupancy.occupied[8:10] = True  # 0.5 <= x < 1
    occupancy.step.fill_(0.1)
    rays = space.rays(torch.tensor([[-4.0, 0, 0], [-4, 2, 0]]), torch.tensor([[2.0, 0, 0], [2, 0, 0]]))
    t, delta, count = occupancy.march(rays, torch.full((2,), 0.5))[3:6]
    assert count.tolist() == [5, 0]
    assert (2 * t[0] - 4).tolist() == pytest.approx([0.55, 0.65, 0.75, 0.85, 0.95], abs=1e-5)
    assert delta[0].tolist() == pytest.approx([0.1] * 5)


def test_the_tail_is_even_in_contracted_space():
    s = torch.linspace(0, 2.9, 30).double()
    t = occupancy_torch.distance(s, torch.tensor(1.5), torch.tensor(1.5))
    torch.testing.assert_close(field_torch.contract(t[:, None] * torch.tensor([1, 0, 0]), 1.5)[:, 0], s)
    assert t[-1] > 20


def test_pruning_never_empties_the_grid_and_cells_come_back():
    occupancy = grid_of(4)
    nothing, fog = (inputs.network("cpu", smooth=True, density_bias=bias).field() for bias in (-200.0, 5.0))
    for turn in range(30):
        occupancy.refresh(turn, 1, nothing)
        occupancy.carve(turn, 11)
        assert occupancy.occupied.any()
    occupancy.occupied[:] = False
    occupancy.refresh(0, 1, fog)
    occupancy.carve(0, 11)
    assert occupancy.occupied.all()


def test_a_thin_part_that_probes_miss_survives_while_rays_stop_on_it():
    space = Space()
    occupancy, nothing = (
        grid_of(4),
        inputs.network("cpu", density_bias=-99.0).field(),
    )
    rays = space.rays(torch.tensor([[-4.0, 0.1, 0.1]]), torch.tensor([[1.0, 0, 0]]))
    for turn in range(20):
        occupancy.observe(
            rays, torch.tensor([[3.0, 4.1, 5.0]]), torch.tensor([[0, 0.2, 0.01]]), torch.tensor([0.5])
        )
        occupancy.refresh(turn, 1, nothing)
        occupancy.carve(turn, 11)
    assert occupancy.occupied[4:6, 4:6, 4:6].sum() == occupancy.occupied.sum() == 8


def along_x(occupancy, weights, count=1):
    """Rays with a sample in each of four parts of a grid of 6 cells, from part (4, 6, 6) on."""
    rays = Space().rays(torch.tensor([[-4.0, 0.1, 0.1]] * count), torch.tensor([[1.0, 0, 0]] * count))
    t = 3.6 + 0.25 * torch.arange(4).expand(count, 4)
    occupancy.observe(rays, t, torch.tensor([weights] * count), torch.rand(count))


def test_parts_that_light_crosses_freely_are_carved_away_and_can_come_back():
    occupancy = grid_of(6)
    for turn in range(FIRST_CREDIT):
        assert occupancy.credit.all()
        along_x(occupancy, [1e-3, 0.99, 5e-3, 0])  # haze, a surface, more behind it, and darkness
        occupancy.carve(turn, 11)
    assert (occupancy.credit == 0).nonzero().tolist() == [[4, 6, 6]]
    sampled = []
    for turn in range(11):
        occupancy.carve(turn, 11)
        sampled.append(bool(occupancy.occupied[4, 6, 6]))
    assert sum(sampled) == 1
    along_x(occupancy, [0.5, 0.5, 0, 0])
    for turn in range(CREDIT):
        occupancy.carve(turn, 11)
        assert occupancy.occupied.all()
        along_x(occupancy, [1e-3, 0.99, 0, 0])


def test_the_last_cull_drops_what_no_ray_stopped_near_given_enough_rays():
    occupancy = grid_of(6)
    occupancy.credit[5, 6, 6] = 0
    for kept in (12**3, 27 * 8 - 1):
        along_x(occupancy, [0, 0, 1.0, 0], 500)
        occupancy.finish()
        assert occupancy.occupied.sum() == kept and occupancy.contains(torch.full((1, 3), 0.1))
    for tensors in (occupancy.state_dict(), occupancy.export()):
        resumed = grid_of(6)
        resumed.restore(tensors)
        assert torch.equal(resumed.occupied, occupancy.occupied)
        captured = resumed.occupied  # training carries on, and a graph is captured
        resumed.carve(0, 11)
        assert resumed.occupied is captured and captured[occupancy.occupied].all()
