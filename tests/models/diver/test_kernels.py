"""The Triton kernels against their definitions, and their compilation for each GPU."""

import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf.models.diver.networks import Decoder
from fastnerf_kernels.diver import pack_torch, voxels_torch
from fastnerf_kernels.diver.decoder_torch import fold_features
from fastnerf_kernels.diver.voxels_torch import Query
from tests.compiling import SHARED_BYTES, compiled
from tests.models.diver.fields import contracted_field, random_field, random_rays
from tests.tolerance import assert_close

LUCK = 2e-4  # fp16's rounding; in a single sum, PyTorch's errors may happen to cancel


def contenders(operation, device):
    """Fused, plain and exact: a function, the type of its tensors and that of its products."""
    return [
        (Backend(device, fused=True).op(operation), torch.float32, torch.float16),
        (operation, torch.float32, torch.float16),
        (operation, torch.float64, torch.float64),
    ]


@pytest.mark.parametrize(
    ("width", "count", "stop", "random", "density", "contracted", "smooth"),
    [
        (64, 45, -1, False, 0.5, False, False),
        (32, 33, 0.05, False, 1.5, False, True),
        (32, 31, -1, True, 0.5, False, True),
        (64, 20, 1e-3, False, 80, False, False),
        (64, 20, 1e-3, False, 4, False, True),
        (64, 20, 1e-3, False, 0.3, True, True),
    ],
)
def test_march_and_its_gradients(device, width, count, stop, random, density, contracted, smooth):
    voxels, *field = (contracted_field if contracted else random_field)(width, device, density=density)
    rays = random_rays(count, device)
    jitter = torch.rand(count, device=device) if random else None
    upstream = torch.randn(count, 7, device=device)
    results = []
    for march, kind, dtype in contenders(voxels_torch.march, device):
        features, decoder = (x.to(kind, copy=True).requires_grad_() for x in field)
        peaks = torch.zeros(len(voxels.corners), device=device)
        query = Query(voxels, features, decoder, *(x.to(kind) for x in rays), dtype, stop, jitter, stop > 0)
        sums = march(query._replace(contracted=contracted, smooth=smooth), peaks)
        ((torch.column_stack([*sums[:3], sums.moments]) * upstream).sum() + count * sums.sparsity).backward()
        results.append(
            sums._asdict() | {"peaks": peaks.double(), "features": features.grad, "decoder": decoder.grad}
        )
    assert torch.equal(results[0].pop("hits").long(), results[2]["hits"].long())
    for name in results[0]:
        assert_close(*(result[name] for result in results), name, LUCK if name == "sparsity" else 1e-6)


@pytest.mark.parametrize(
    ("width", "contracted", "smooth"), [(32, False, False), (64, False, True), (32, True, True)]
)
def test_draw_matches_training(device, width, contracted, smooth):
    voxels, features, decoder = (contracted_field if contracted else random_field)(width, device)
    rays, folded = random_rays(40, device), fold_features(features, decoder).half()
    fused, plain, exact = (
        draw(
            Query(
                voxels,
                folded if index == 0 else folded.to(kind),
                *(x.to(kind) for x in (decoder, *rays)),
                dtype,
                0.01,
                contracted=contracted,
                smooth=smooth,
            ),
        )
        for index, (draw, kind, dtype) in enumerate(contenders(voxels_torch.draw, device))
    )
    assert_close(fused, plain, exact)
    peaks = torch.zeros(len(voxels.corners), device=device)
    query = Query(voxels, features, decoder, *rays, torch.float32, 0.01, contracted=contracted, smooth=smooth)
    trained = voxels_torch.march(query, peaks)
    torch.testing.assert_close(fused, torch.column_stack(trained[:3]), rtol=0.01 * contracted, atol=5e-3)


@pytest.mark.parametrize("output", ["rgb", "depth", "opacity", "sparsity", "moments"])
def test_each_output_alone_has_its_gradient(device, output):
    """The grid is long, so that a ray's hits fill several tiles."""
    voxels, *field = random_field(64, device, shape=(110, 2, 2), density=0.02)
    directions = torch.tensor([1.0, 0, 0], device=device) + 0.003 * torch.randn(3, 3, device=device)
    origins, results = torch.tensor([-2, -0.5, -0.7], device=device).repeat(3, 1), []
    for march, kind, dtype in contenders(voxels_torch.march, device):
        leaves = [x.to(kind, copy=True).requires_grad_() for x in field]
        rays = (x.to(kind) for x in (origins, directions, directions))
        sums = march(
            Query(voxels, *leaves, *rays, dtype, 1e-4), torch.zeros(len(voxels.corners), device=device)
        )
        value = getattr(sums, output)
        results.append([value, *torch.autograd.grad(16 * value.sum(), leaves)])
        assert sums.hits.max() > 32
    for values in zip(*results):
        assert_close(*values, floor=LUCK)


@pytest.mark.parametrize("width", [32, 64])
def test_pack_and_its_gradients(device, width):
    decoder, results = Decoder(width).to(device), []
    upstream = torch.randn_like(decoder.packed())
    for pack, kind, _ in contenders(pack_torch.pack, device):
        packed = pack(*decoder.to(kind).layers(), 4.0)
        results.append([packed, *torch.autograd.grad(packed, list(decoder.parameters()), upstream.to(kind))])
    for values in zip(*results):
        assert_close(*values)


def test_hits(device):
    voxels, *field = random_field(32, device)
    rays, results = random_rays(33, device), []
    for hits, kind, dtype in contenders(voxels_torch.hits, device):
        found = hits(Query(voxels, *(x.to(kind) for x in (*field, *rays)), dtype, 0.01))
        order = (100 * found.ray.double() + found.depth).argsort()
        results.append([x[order] for x in found])
    assert torch.equal(results[0][0], results[2][0])
    for values in list(zip(*results))[1:]:
        assert_close(*values)


def test_a_batch_that_misses_has_zero_gradients(device):
    voxels, features, decoder = random_field(64, device)
    away = torch.full((1, 3), 9.0, device=device)
    for march, _, dtype in contenders(voxels_torch.march, device)[:2]:
        leaves = features.requires_grad_(), decoder.requires_grad_()
        sums = march(
            Query(voxels, *leaves, away, away, away, dtype, 0.01, None),
            torch.zeros(len(voxels.corners), device=device),
        )
        total = sum(x.abs().sum() for x in sums) + sums.rgb.sum()
        assert total == 0
        assert not any(gradient.any() for gradient in torch.autograd.grad(total, leaves))


@pytest.mark.parametrize("smooth", [False, True])
def test_a_nan_reaches_the_pixel(device, smooth):
    voxels, features, decoder = random_field(32, device)
    rays = random_rays(4, device)
    for draw, _, dtype in contenders(voxels_torch.draw, device)[:2]:
        assert (
            draw(Query(voxels, features * torch.nan, decoder, *rays, dtype, 0.01, smooth=smooth))
            .isnan()
            .any()
        )


def launch_common(arch):
    """Training DIVeR64 and drawing DIVeR32."""
    launch(64, None, "march", rectified=True)
    launch(32, None, "draw")


def launch_others(arch):
    launch(32, torch.rand(100), "march", contracted=True, smooth=False)
    launch(64, None, "draw", contracted=True)
    launch(64, torch.rand(100), "hits", smooth=False)


def launch(width, jitter, name, rectified=False, contracted=False, smooth=True):
    from fastnerf_kernels.diver import pack_triton, voxels_triton

    voxels, features, decoder = random_field(width, "cpu")
    decoder = pack_triton.pack(*Decoder(width).layers(), 1.0) if name == "march" else decoder.half()
    rest = (
        decoder,
        *random_rays(100, "cpu"),
        torch.float16,
        0.01,
        jitter,
        rectified,
        contracted,
        False,
        smooth,
    )
    if name == "march":
        peaks = torch.zeros(len(voxels.corners))
        sums = voxels_triton.march(Query(voxels, features.requires_grad_(), *rest), peaks)
        (sums.rgb.sum() + (sums.moments.sum() if contracted else 0)).backward()
    else:
        getattr(voxels_triton, name)(Query(voxels, features.half(), *rest))


@pytest.mark.parametrize(
    ("launches", "arch"), [*((launch_common, arch) for arch in SHARED_BYTES), (launch_others, 90)]
)
def test_kernels_compile(device, launches, arch):
    kernels = compiled(launches, arch)
    products = {"trace_kernel", "shade_kernel", "backward_kernel", "draw_kernel"}
    assert {kernel.name for kernel in kernels} == products | {"pack_kernel", "unpack_kernel"}
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch], kernel
        assert kernel.spills <= 512, kernel  # a lone warp cannot hold all of the wide decoder
        assert bool(kernel.mma) == (kernel.name in products) and not kernel.register_operands, kernel
