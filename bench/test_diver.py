"""DIVeR: a step, a frame and each operation, on a briefly trained scene, against PyTorch.

On a CPU `ours` is itself PyTorch. `best_pytorch` adds torch.compile to the same definitions, on a GPU only.
"""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch

from fastnerf import load_scene
from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.models.diver import Diver
from fastnerf.runs.run import Run
from fastnerf.training.loop import Trainer
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.voxels_torch import Query

CONTENDERS = ["ours", "best_pytorch", "eager_fp32"]
FUSIBLE = ("chord_weights", "trunk", "raw_density", "raw_colour", "ray_weights")  # no shape depends on values


@cache
def compiled(function):
    return torch.compile(function, dynamic=True)


@pytest.fixture(params=CONTENDERS)
def contender(request, backend, monkeypatch):
    if request.param == "best_pytorch":
        if not backend.gpu:
            pytest.skip("on a CPU, ours is the best PyTorch")
        for name in FUSIBLE:
            monkeypatch.setattr(voxels_torch, name, compiled(getattr(voxels_torch, name)))
        return replace(backend, fused=False)
    return backend if request.param == "ours" else Backend(backend.device)


@pytest.fixture(scope="module")
def scene(data, backend, tiny):
    downscale = 1 if backend.gpu and not tiny else 8
    return load_scene(data and data / "nerf_synthetic/lego", Config(downscale=downscale, train_views=30))


@pytest.fixture(scope="module", params=["diver64", "diver32"])
def trained(request, backend, scene, tiny):
    grid, steps, rays = (8, 3, 64) if tiny else (256, 1500, 32768) if backend.gpu else (48, 400, 1024)
    config = Config(method=request.param, grid=grid, steps=steps, batch_rays=rays)
    torch.manual_seed(0)
    trainer = Trainer(Diver(config, scene.space, backend).to(backend.device), scene)
    for _ in trainer.train():
        pass
    trainer.finish()
    return trainer


def frame_rays(scene, backend, tiny):
    side = 8 if tiny else 800 if backend.gpu else 200
    cameras = scene.splits["test"].cameras.resized(torch.tensor(side)).to(backend.device)
    xy = torch.cartesian_prod(*[torch.arange(side, device=backend.device)] * 2).flip(1) + 0.5
    return cameras, scene.space.rays(*cameras.rays(xy.new_zeros(1, dtype=torch.int64), xy))


def under(model, backend):
    """A copy that runs on another backend and learns nothing."""
    twin = Diver(replace(model.config, steps=10**9), model.space, backend)
    twin.restore(copy.deepcopy(model.state_dict()))
    twin.rate = lambda step, progress: 0.0
    return twin.to(backend.device)


def test_step(measure, scene, trained, contender):
    trainer = Trainer(under(trained.model, contender), scene)
    rays = trainer.batches.draw().rays
    assert (trainer.model.render(rays).rgb - trained.model.render(rays).rgb).abs().mean() < 0.01
    steps = trainer.train()
    group = f"{trained.config.method} step, {len(rays.origins)} rays"
    measure(lambda: next(steps), group, rounds=16, vertices=len(trainer.model.grid.vertices))
    assert trainer.optimizer.skipped <= trainer.step // 10  # a few, while the loss scale settles


def test_frame(measure, benchmark, scene, trained, contender, tiny):
    """From rays on the device to pixels on the device."""
    model = under(trained.model, contender)
    _, rays = frame_rays(scene, contender, tiny)
    chunks = [rays._make(chunk) for chunk in zip(*(x.split(model.chunk_rays) for x in rays))]
    drawn = torch.cat([model.render(chunk).rgb for chunk in chunks])
    offline = under(trained.model, Backend(contender.device))
    offline.recipe = replace(offline.recipe, stop=0)  # no ray ends early
    with torch.no_grad():
        parts = zip(*(x.split(offline.chunk_rays) for x in rays))
        exact = torch.cat([offline.predict(rays._make(x), x[0][:, 0]).passes[0].rgb for x in parts])
    agreement = float(-10 * (drawn - exact).square().mean().log10())
    assert agreement > 45
    group = f"{trained.config.method} frame, {len(rays.origins)} rays"
    if seconds := measure(
        lambda: [model.render(chunk) for chunk in chunks], group, db_against_offline=agreement
    ):
        benchmark.extra_info["frames_per_second"] = 1 / seconds


def test_view(measure, backend, scene, trained, tiny):
    """As `render` and the viewer see it: from a camera to an image on the host."""
    run, (cameras, rays) = Run(trained.model, {}, None, None), frame_rays(scene, backend, tiny)
    measure(lambda: run.render_view(cameras, 0), f"{trained.config.method} frame, {len(rays.origins)} rays")


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "forward_backward"])
def test_march(measure, trained, contender, backward):
    torch.manual_seed(0)  # the same rays for each contender
    model, rays = trained.model, trained.batches.draw().rays
    leaves = model.features.detach().requires_grad_(), model.decoder.packed().detach().requires_grad_()
    march, peaks = contender.op(voxels_torch.march), torch.zeros_like(model.peaks)

    def run():
        sums = march(Query(model.grid.voxels, *leaves, *rays, contender.dtype, 1e-3, rectified=True), peaks)
        if backward:
            torch.autograd.grad(sums.rgb.sum(), leaves)
        return sums

    group = f"{model.config.method} march{' and its gradient' * backward}, {len(rays.origins)} rays"
    measure(run, group, hits=int(run().hits.sum()))
