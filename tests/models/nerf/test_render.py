"""The kernels and the sparse PyTorch path against their definition, and that against closed forms."""

import math
from functools import partial

import pytest
import torch

from fastnerf_kernels import hardware
from fastnerf_kernels.composite_torch import ray_weights
from fastnerf_kernels.nerf import field_torch, render_torch
from fastnerf_kernels.nerf.layout import Layout, Tiling, encoding_order
from fastnerf_kernels.nerf.render_torch import Options, definition
from tests.models.nerf import inputs
from tests.tolerance import assert_close

GEOMETRY = "origins", "directions", "views", "t", "delta"


def outputs(render, net, batch, geometry=()):
    """Every output, and gradients under a fixed random upstream one: to parameters and `geometry`."""
    leaves = {name: getattr(batch, name).clone().requires_grad_() for name in geometry}
    result = render(net.field(), batch._replace(**leaves))
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in result)
    leaves = {f"d_{name}": x for name, x in (leaves | dict(net.named_parameters())).items()}
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return result._asdict() | dict(zip(leaves, gradients))


def rounded_definition(field, batch, stop):
    """The definition with every matrix and activation rounded to fp16: what the kernels may lose."""

    def half(x):
        return x + (x.half().float() - x).detach()

    def dense(x, weight, bias):
        return half(torch.addmm(bias, half(x), weight).relu())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(field_torch, "dense_relu", dense)
        field = field.folded()
        return definition(field._replace(weights=tuple(map(half, field.weights))), batch, stop)


def check_kernels(net, batch, stop=0.0, geometry=(), **options):
    from fastnerf_kernels.nerf.render_triton import render

    exact = outputs(lambda f, s: definition(f, s, stop), *inputs.double(net, batch), geometry)
    plain = outputs(lambda f, s: rounded_definition(f, s, stop), net, batch, geometry)
    fused = outputs(lambda f, s: render(f, s, Options(torch.float16, stop, **options)), net, batch, geometry)
    for name in exact:
        # One ReLU that rounds the other way moves a gradient over so few samples by about 1%.
        assert_close(fused[name], plain[name], exact[name], name, floor=2e-2 if "d_" in name else 5e-4)
    return fused


@pytest.fixture(params=range(2))
def tiling(request, device):
    """Each of this GPU's."""
    return Tiling.choices(device)[request.param]


@pytest.mark.parametrize(
    ("rays", "length", "noise", "settings"),
    [
        (19, 17, False, {}),
        (11, 70, True, {"smooth": True, "kind": "unbounded"}),
        (8, 16, False, {"pos_freqs": 0, "dir_freqs": 0}),
        (7, 15, True, {"pos_freqs": 5, "view_dirs": False}),
        (9, 9, False, {"pos_freqs": 15, "dir_freqs": 6}),
        (9, 24, False, {"pos_freqs": 16, "dir_freqs": 16}),
        (1, 1, False, {"smooth": True}),
    ],
)
def test_kernels_match_the_definition(device, rays, length, noise, settings, tiling):
    check_kernels(
        inputs.network(device, **settings), inputs.samples(device, rays, length, noise), tiling=tiling
    )


def test_more_rays_than_slots_take_turns(device, tiling):
    batch = inputs.samples(device, 130 * hardware.properties(device)[1], 4)
    batch.counts[len(batch.counts) // 4 :] *= batch.counts[len(batch.counts) // 4 :] == 1
    check_kernels(inputs.network(device, smooth=True), batch, tiling=tiling)


@pytest.mark.parametrize("settings", [{"kind": "unbounded", "smooth": True}, {"view_dirs": False}])
def test_gradients_reach_the_rays(device, settings):
    net = inputs.network(device, pos_freqs=4, **settings)
    found = check_kernels(net, inputs.samples(device, 9, 20), geometry=GEOMETRY)
    assert all(found[f"d_{name}"].any() for name in GEOMETRY if name != "views" or "kind" in settings)


def test_live_samples_span_chunks_and_splits(device, monkeypatch):
    from fastnerf_kernels.nerf import backward_triton

    monkeypatch.setattr(backward_triton, "CHUNK", 640)
    check_kernels(inputs.network(device, smooth=True), inputs.samples(device, 7, 140, ragged=False))


def test_rays_stop_once_opaque(device):
    net = inputs.network(device, smooth=True, density_bias=3.0)
    fused = check_kernels(net, inputs.samples(device, 6, 64, ragged=False), stop=1e-3)
    assert (fused["weights"][:, -1] == 0).all()
    assert fused["opacity"][0] > 0.999


def test_a_last_interval_of_1e10_and_huge_densities(device):
    net, batch = (
        inputs.network(device, density_bias=2.0),
        inputs.samples(device, 6, 20, noise=True, ragged=False),
    )
    batch.delta[:, -1] = 1e10
    batch.noise[3, 10] = 1e4
    assert check_kernels(net, batch)["opacity"][0].item() == pytest.approx(1, abs=1e-6)


@pytest.fixture(params=["kernels", "sparse"])
def render(request, device):
    from fastnerf_kernels.nerf import render_triton

    module, dtype = (
        (render_triton, torch.float16) if request.param == "kernels" else (render_torch, torch.float32)
    )
    return lambda field, batch, **options: module.render(
        field, batch, Options(dtype, 1e-4, 1e-7)._replace(**options)
    )


@pytest.mark.parametrize("why", ["no samples", "no density"])
def test_an_empty_batch_gives_zeros(device, render, why):
    net = inputs.network(device, density_bias=1.0 if why == "no samples" else -100.0)
    batch = inputs.samples(device, 5, 6)
    batch = batch._replace(counts=batch.counts * (why != "no samples"))
    assert all((x == 0).all() for x in outputs(render, net, batch).values())


def test_activations_near_1e4_stay_finite(device, render):
    net = inputs.network(device)
    net.biases["6"].data[:4] = 1e4
    assert all(x.isfinite().all() for x in outputs(render, net, inputs.samples(device, 5, 6)).values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_overflow_is_not_hidden(device):
    from fastnerf_kernels.nerf.render_triton import render

    net = inputs.network(device)
    net.biases["3"].data[:] = 1e6
    assert not render(net.field(), inputs.samples(device, 5, 6), Options(torch.float16)).rgb.isfinite().all()


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_gradients_need_no_loss_scale(device, render, scale):
    net, batch = inputs.network(device), inputs.samples(device, 5, 6)
    plain, scaled = (
        torch.autograd.grad(render(net.field(), batch).rgb.sum() * x, net.weights["0"])[0] for x in (1, scale)
    )
    assert (scaled / scale - plain).norm() < 5e-3 * plain.norm()


def test_thinning_keeps_the_gradient_of_samples_that_are_alike(device, render):
    net, one = inputs.network(device, smooth=True), inputs.samples(device, 1, 3)
    one = one._replace(t=torch.ones_like(one.t), delta=torch.full_like(one.t, 1e-3))
    batch = render_torch.Samples(*(x.repeat_interleave(7, dim=0) for x in one[:-1]))
    whole, thinned = (
        torch.autograd.grad(render(net.field(), batch, most=most).rgb.sum(), net.weights["0"])[0]
        for most in (3, 1)
    )
    assert 0 < (thinned - whole).norm() < 2e-2 * whole.norm()


def test_the_cutoff_thins_faint_samples_and_keeps_their_sum(device, render):
    """Copies of one ray, whose gradients are faint beside that of the first."""
    net, one = inputs.network(device, smooth=True), inputs.samples(device, 1, 2, ragged=False)
    batch = render_torch.Samples(*(x.repeat_interleave(101, dim=0) for x in one[:-1]))

    def gradient(faint, cutoff):
        rgb = render(net.field(), batch, cutoff=cutoff).rgb
        return torch.autograd.grad(rgb[0].sum() + faint * rgb[1:].sum(), net.weights["0"])[0]

    whole = gradient(0.01, 0)
    assert 1e-3 * whole.norm() < (gradient(0.01, 2) - whole).norm() < 0.04 * whole.norm()
    assert (gradient(1e-9, 2) - gradient(0.0, 0)).norm() < 1e-3 * whole.norm()


def test_a_second_derivative_raises(device, render):
    net = inputs.network(device)
    loss = render(net.field(), inputs.samples(device, 2, 3)).rgb.sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, net.weights["0"], create_graph=True)


def test_mismatched_shapes_are_named(device, render):
    batch = inputs.samples(device, 5, 6)
    with pytest.raises(ValueError, match=r"views must be \(5, 3\)"):
        render(inputs.network(device).field(), batch._replace(views=batch.views[:4]))


@pytest.mark.parametrize("settings", [{}, {"smooth": True, "density_bias": 3.0}, {"view_dirs": False}])
def test_the_sparse_path_matches_the_definition(settings):
    net, batch = inputs.network("cpu", **settings), inputs.samples("cpu", 300, 33, noise=True)
    exact = outputs(lambda f, s: definition(f, s, 1e-4), *inputs.double(net, batch), GEOMETRY)
    sparse, single = (
        outputs(partial(render_torch.render, options=Options(dtype, 1e-4)), *arguments, GEOMETRY)
        for dtype, arguments in ((torch.float64, inputs.double(net, batch)), (torch.float32, (net, batch)))
    )
    rounded = outputs(lambda f, s: definition(f, s, 1e-4), net, batch, GEOMETRY)  # flips the same ReLUs
    for name in exact:
        torch.testing.assert_close(sparse[name], exact[name], msg=name)
        assert (single[name] - rounded[name]).norm() <= 2e-2 * exact[name].norm(), name


def test_folding_keeps_the_papers_network():
    net, points = inputs.network("cpu").double(), torch.randn(9, 3).double()
    views = torch.randn_like(points)

    def gamma(x, freqs):
        return torch.cat(
            [x] + [f(x * 2**level) for level in range(freqs) for f in (torch.sin, torch.cos)], dim=1
        )

    def layer(name, *xs):
        return torch.cat(xs, dim=1) @ net.weights[name] + net.biases[name]

    h = gamma(points, 10)
    for index in range(8):
        h = layer(str(index), *([gamma(points, 10), h] if index == 5 else [h])).relu()
    colour = layer("colour", layer("view", layer("feature", h), gamma(views, 4)).relu())
    expected = torch.cat([colour, layer("density", h)], dim=1)
    torch.testing.assert_close(field_torch.raw_outputs(net.field(), points, views), expected)
    assert sum(parameter.numel() for parameter in net.parameters()) == 595_844


def test_uniform_fog_and_splitting_an_interval():
    assert ray_weights(torch.full((1, 10), 0.2)).sum().item() == pytest.approx(1 - math.exp(-2))
    tau = torch.rand(4, 6).double()
    halves = ray_weights((tau / 2).repeat_interleave(2, dim=1))
    torch.testing.assert_close(halves.view(4, 6, 2).sum(dim=2), ray_weights(tau))


@pytest.mark.parametrize(
    "octaves, count", [(field_torch.OCTAVES, 16), (field_torch.Octaves(2.0, 0.78125), 10)]
)
def test_the_kernels_encoding_is_exact_to_fp16_at_every_frequency(device, octaves, count):
    import triton
    import triton.language as tl

    from fastnerf_kernels.nerf import encoding_triton

    globals().update(tl=tl, encoding_triton=encoding_triton)

    @triton.jit
    def kernel(x_ptr, out_ptr, AT: tl.constexpr):
        row, start = tl.arange(0, 256), 64 * tl.program_id(0)
        point = encoding_triton.load_vector(x_ptr, row, row >= 0)
        piece = encoding_triton.encode(point, point, start < 0, start, AT)
        tl.store(out_ptr + row[:, None] * 128 + start + tl.arange(0, 64)[None, :], piece)

    x, columns = torch.rand(256, 3, device=device) * 12 - 6, 3 + 6 * count
    encoded = torch.empty(256, 128, dtype=torch.float16, device=device)
    kernel[(2,)](x, encoded, Layout.of(inputs.network(device).field()._replace(octaves=octaves)))
    error = encoded[:, encoding_order(columns)] - field_torch.encode(x.double(), columns, octaves)
    assert error[:, 3:].abs().max() < (3e-4 if octaves.step == 1 else 1e-3)
