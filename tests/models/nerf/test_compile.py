"""Every NeRF kernel compiles for each supported GPU, and fits it."""

import pytest
import torch

from tests.compiling import SHARED_BYTES, compiled
from tests.models.nerf import inputs

pytest.importorskip("triton")
PRODUCTS = {"render_kernel", "chain_kernel", "weight_gradient_kernel", "refresh_kernel"}
MAX_SPILLS = 1024  # bytes a thread; a trunk that does not fit its registers spills tens of thousands


def launch(noise=False, **settings):
    from fastnerf_kernels.nerf import occupancy_triton, render_triton

    field, batch = inputs.network("cpu", **settings).field(), inputs.samples("cpu", 64, 32, noise)
    result = render_triton.render(field, batch, 1e-3, 1e-3, torch.float16)
    (result.rgb.sum() + (result.weights.sum() if noise else 0)).backward()
    if field.smooth:
        grid, box = torch.zeros(8, 8, 8), torch.zeros(2, 3)
        occupancy_triton.march(
            batch.origins, batch.directions, torch.zeros(64, 4), grid > 0, box, field.radius, 32
        )
        occupancy_triton.refresh_(
            grid, torch.arange(64).int(), batch.origins, field, box, 0.1, 0.5, torch.float16
        )
    return field, batch


def launches(arch):
    from fastnerf_kernels.nerf import render_triton

    field, batch = launch(smooth=True)
    if arch == 90:
        with torch.no_grad():
            render_triton.render(field, batch, 1e-3, 1e-3, torch.float16)
    if arch in (89, 90):
        launch(noise=True, pos_freqs=15, dir_freqs=6, smooth=True, kind="unbounded")


def plainest(arch):
    launch(pos_freqs=0, view_dirs=False, smooth=True)


@pytest.mark.parametrize(("function", "arch"), [*((launches, arch) for arch in SHARED_BYTES), (plainest, 90)])
def test_kernels_fit(function, arch):
    kernels = compiled(function, arch)
    assert {k.name for k in kernels} == PRODUCTS | {
        "composite_backward_kernel",
        "list_kernel",
        "march_kernel",
    }
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch], kernel
        assert kernel.spills <= MAX_SPILLS, kernel
        if kernel.name in PRODUCTS:
            assert kernel.mma == ("HGMMA" if arch == 90 else "HMMA"), kernel
            assert kernel.async_copies and not kernel.register_operands, kernel
            # Without view dependence ptxas does serialise the chain's products, which costs only speed.
            assert not kernel.serialised or (function, kernel.name) == (plainest, "chain_kernel"), kernel
