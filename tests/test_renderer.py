"""The public renderer: every gradient matches float64, or raises."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fastnerf
from fastnerf import Renderer, UserError
from fastnerf.core.backend import Backend
from fastnerf_kernels.nerf import field_torch
from fastnerf_kernels.nerf.render_torch import Samples, definition

LOSSES = {
    "plain error": lambda seen: (seen.rgb - 0.3).square().mean() / 4096,
    "surface depth": lambda seen: (seen.depth / seen.opacity).sum(),
    "weights": lambda seen: seen.weights.square().sum(),
}


def made(device="cpu", precision="fp32"):
    renderer = Renderer(pos_freqs=3, precision=precision)
    for weight, bias in renderer.network.layers().values():
        weight.data *= 1.4
        bias.data += 0.1 * torch.randn_like(bias)
    return renderer.to(device)


def rays(device, count=12):
    origins = 3 * F.normalize(torch.randn(count, 3), dim=1)
    return [x.to(device).requires_grad_() for x in (origins, 0.1 * torch.randn(count, 3) - origins / 2)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.1)])
@pytest.mark.parametrize("own_depths", [False, True])
def test_gradients_match_float64(device, precision, tolerance, own_depths):
    renderer, leaves = made(device, precision), rays(device)
    if own_depths:
        leaves.append((1 + 2 * torch.rand(12, 9, device=device)).sort(dim=1).values.requires_grad_())
    seen = renderer(*leaves)

    network = copy.deepcopy(renderer.network).double()
    origins, directions, *_ = doubles = [x.detach().double().requires_grad_() for x in leaves]
    t = doubles[2] if own_depths else seen.t.double()
    gaps = torch.cat([t.diff(dim=1), t[:, -2:].diff(dim=1)], dim=1) if own_depths else t[:, 1:2] - t[:, :1]
    delta = gaps.expand_as(t) * directions.norm(dim=1, keepdim=True)
    samples = Samples(origins, directions, F.normalize(directions, dim=1), t, delta, (t > 0).sum(dim=1))
    exact = definition(network.field(), samples)
    for name, loss in LOSSES.items():
        found = torch.autograd.grad(loss(seen), [*leaves, renderer.network.weights["3"]], retain_graph=True)
        true = torch.autograd.grad(loss(exact), [*doubles, network.weights["3"]], retain_graph=True)
        for index, (x, y) in enumerate(zip(found, true)):
            assert (x - y).norm() < tolerance * y.norm(), (name, index)


@pytest.mark.parametrize("query", ["density", "colour", "normals"])
def test_points_and_their_gradients_match_float64(query, monkeypatch):
    monkeypatch.setattr(field_torch, "chunk_samples", lambda device: 7)
    renderer, points, directions = made(), torch.randn(20, 3, requires_grad=True), torch.randn(20, 3)
    found = getattr(renderer, query)(*(points, directions)[: 1 + (query == "colour")])

    network, doubles = copy.deepcopy(renderer.network).double(), points.detach().double().requires_grad_()
    raw = field_torch.raw_outputs(network.field(), doubles, F.normalize(directions.double(), dim=1))
    slope = torch.autograd.grad(raw[:, 3].exp().sum(), doubles, create_graph=True)[0]
    true = {"density": raw[:, 3].exp(), "colour": raw[:, :3].sigmoid(), "normals": -F.normalize(slope)}[query]
    upstream = torch.randn_like(found)
    gradients = torch.autograd.grad(found, [points, renderer.network.weights["3"]], upstream)
    exact = torch.autograd.grad(true, [doubles, network.weights["3"]], upstream.double())
    for x, y in zip([found, *gradients], [true, *exact]):
        assert (x - y).norm() < 1e-3 * y.norm()


def test_bands_scale_the_encoding():
    renderer, points = made(), torch.randn(5, 3)
    renderer.bands = torch.tensor([1.0, 0.0, 0.0])
    renderer.density(points).sum().backward()
    for layer in ("0", "5"):
        used = renderer.network.weights[layer].grad[:21].any(dim=1)
        assert used.tolist() == [True] * 9 + [False] * 12


@pytest.mark.parametrize("settings", [{}, {"space": "unbounded"}])
def test_a_runs_copy_draws_what_the_run_does_and_trains_apart(tmp_path, settings):
    fastnerf.fit(None, tmp_path / "run", downscale=40, steps=40, batch_rays=32, **settings)
    run = fastnerf.load(tmp_path / "run", "cpu", "fp32")
    renderer, view = Renderer.from_run(run, "fp32").eval(), run.cameras["test"].pixel_rays(0)
    seen, expected = renderer(*view), run.render_view(run.cameras["test"], 0)
    rgb = seen.rgb + (1 - seen.opacity[:, None]) * torch.tensor(run.space.background)
    torch.testing.assert_close(rgb, expected.rgb.flatten(0, 1), atol=6e-3, rtol=0)
    torch.testing.assert_close(seen.depth, expected.depth.flatten(), atol=1e-3, rtol=0.1)
    seen.rgb.sum().backward()
    assert all(x.grad is None for x in run.model.parameters())


def test_pytorch_in_fp16_needs_no_loss_scale_either():
    renderer, batch = made().eval(), rays("cpu", 3)
    found = []
    for dtype in (torch.float32, torch.float16):
        renderer._chosen[torch.device("cpu")] = Backend(torch.device("cpu"), dtype)
        found += torch.autograd.grad(1e-7 * renderer(*batch).rgb.sum(), renderer.network.weights["0"])
    assert (found[1] - found[0]).norm() < 0.1 * found[0].norm()


@pytest.mark.parametrize("changed", ["t", "weight"])
def test_a_change_in_place_before_the_backward_pass_raises(changed):
    renderer, t = made(), torch.linspace(1, 3, 5).repeat(12, 1)
    loss = renderer(*rays("cpu"), t).rgb.sum()
    with torch.no_grad():
        (t if changed == "t" else renderer.network.weights["3"]).add_(0.3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_works_and_leaves_gradients_working():
    field_torch._frequencies.cache_clear()
    renderer, batch = made(), rays("cpu")
    with torch.inference_mode():
        renderer(*batch)
        normals = renderer.normals(batch[0].clone())
    torch.testing.assert_close(normals, renderer.normals(batch[0]))
    assert torch.autograd.grad(renderer(*batch).rgb.sum(), batch[0])[0].any()


def test_a_saved_state_loads_only_where_it_means_the_same(tmp_path):
    renderer, batch = made().eval(), rays("cpu")
    renderer.bands = torch.rand(3)
    torch.save(renderer.state_dict(), tmp_path / "state")
    other = made().eval()
    other.load_state_dict(torch.load(tmp_path / "state"))
    assert torch.equal(other(*batch).rgb, renderer(*batch).rgb)
    with pytest.raises(UserError, match="another box"):
        Renderer((-1, -1, -1, 1, 1, 1), pos_freqs=3).load_state_dict(renderer.state_dict())
    other.network.octaves = field_torch.Octaves(2.0, 0.75)  # as a run's may be
    with pytest.raises(UserError, match="another box or run"):
        other.load_state_dict(renderer.state_dict())


def test_autocast_and_empty_batches_change_nothing():
    renderer, batch = made().eval(), rays("cpu")
    with torch.autocast("cpu"):
        assert torch.equal(renderer(*batch).rgb, copy.deepcopy(renderer)(*batch).rgb)
        mixed = renderer(*batch).rgb
    assert torch.equal(mixed, renderer(*batch).rgb)
    assert renderer(*(x[:0] for x in batch)).rgb.shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r, o, d: r(o, d[:5]), r"directions must be \(12, 3\)"),
        (lambda r, o, d: r(o, d, torch.ones(12)), "t must be"),
        (lambda r, o, d: r(o, d, intervals=torch.ones(12, 4)), "intervals need t"),
        (lambda r, o, d: r(o, d, -torch.arange(4.0).expand(12, 4)), "t must ascend"),
        (lambda r, o, d: r.half()(o, d), "must stay float32"),
        (lambda r, o, d: r.density(o[:, :2]), "points must be"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call(made(), *rays("cpu"))
