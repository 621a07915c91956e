"""The Triton kernels against their definitions, and their compilation for each GPU."""

import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.decoder_torch import fold_features
from fastnerf_kernels.diver.voxels_torch import Query
from tests.compiling import SHARED_BYTES, compiled
from tests.models.diver.fields import random_field, random_rays
from tests.tolerance import assert_close


def contenders(operation, device):
    """Fused, plain and exact: a function, the type of its tensors and that of its products."""
    return [
        (Backend(device, fused=True).op(operation), torch.float32, torch.float16),
        (operation, torch.float32, torch.float16),
        (operation, torch.float64, torch.float64),
    ]


@pytest.mark.parametrize(
    ("width", "count", "stop", "random", "density"),
    [
        (64, 45, -1, False, 0.5),
        (32, 33, 0.05, False, 1.5),
        (32, 31, -1, True, 0.5),
        (64, 20, 1e-3, False, 80),
    ],
)
def test_march_and_its_gradients(device, width, count, stop, random, density):
    voxels, *field = random_field(width, device, density=density)
    rays = random_rays(count, device)
    jitter = torch.rand(count, device=device) if random else None
    upstream = torch.randn(count, 6, device=device)
    results = []
    for march, kind, dtype in contenders(voxels_torch.march, device):
        features, decoder = (x.to(kind, copy=True).requires_grad_() for x in field)
        peaks = torch.zeros(len(voxels.corners), device=device)
        query = Query(voxels, features, decoder, *(x.to(kind) for x in rays), dtype, stop, jitter, stop > 0)
        sums = march(query, peaks)
        (torch.column_stack(sums[:4]) * upstream).sum().backward()
        results.append(
            sums._asdict() | {"peaks": peaks.double(), "features": features.grad, "decoder": decoder.grad}
        )
    assert torch.equal(results[0].pop("hits").long(), results[2]["hits"].long())
    for name in results[0]:
        assert_close(*(result[name] for result in results), name)


@pytest.mark.parametrize("width", [32, 64])
def test_draw_matches_training(device, width):
    voxels, features, decoder = random_field(width, device)
    rays, folded = random_rays(40, device), fold_features(features, decoder).half()
    fused, plain, exact = (
        draw(
            Query(
                voxels,
                folded if index == 0 else folded.to(kind),
                *(x.to(kind) for x in (decoder, *rays)),
                dtype,
                0.01,
                None,
            ),
        )
        for index, (draw, kind, dtype) in enumerate(contenders(voxels_torch.draw, device))
    )
    assert_close(fused, plain, exact)
    peaks = torch.zeros(len(voxels.corners), device=device)
    trained = voxels_torch.march(Query(voxels, features, decoder, *rays, torch.float32, 0.01), peaks)
    torch.testing.assert_close(fused, torch.column_stack(trained[:3]), rtol=0, atol=5e-3)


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
        total = torch.column_stack(sums).abs().sum() + sums.rgb.sum()
        assert total == 0
        assert not any(gradient.any() for gradient in torch.autograd.grad(total, leaves))


def test_a_nan_reaches_the_pixel(device):
    voxels, features, decoder = random_field(32, device)
    rays = random_rays(4, device)
    for draw, _, dtype in contenders(voxels_torch.draw, device)[:2]:
        assert draw(Query(voxels, features * torch.nan, decoder, *rays, dtype, 0.01)).isnan().any()


def launch_common(arch):
    """Training DIVeR64 and drawing DIVeR32."""
    launch(64, None, "march", rectified=True)
    launch(32, None, "draw")


def launch_others(arch):
    launch(32, torch.rand(100), "march")
    launch(64, None, "draw")
    launch(64, torch.rand(100), "hits")


def launch(width, jitter, name, rectified=False):
    from fastnerf_kernels.diver import voxels_triton

    voxels, features, decoder = random_field(width, "cpu")
    rest = (decoder, *random_rays(100, "cpu"), torch.float16, 0.01, jitter, rectified)
    if name == "march":
        peaks = torch.zeros(len(voxels.corners))
        voxels_triton.march(Query(voxels, features.requires_grad_(), *rest), peaks).rgb.sum().backward()
    else:
        getattr(voxels_triton, name)(Query(voxels, features.half(), *rest))


@pytest.mark.parametrize(
    ("launches", "arch"), [*((launch_common, arch) for arch in SHARED_BYTES), (launch_others, 90)]
)
def test_kernels_compile(device, launches, arch):
    kernels = compiled(launches, arch)
    assert {kernel.name for kernel in kernels} == {"march_forward", "march_backward"}
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch], kernel
        assert kernel.spills <= 512, kernel  # a lone warp cannot hold all of the wide decoder
        assert kernel.mma and not kernel.register_operands, kernel
