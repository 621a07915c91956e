"""NeRF: the paper's step and a frame against PyTorch, and each kernel by itself."""

import pytest
import torch

from bench.rivals import contender
from fastnerf import load_scene
from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.models.nerf import FastNerf, PaperNerf
from fastnerf.runs.check import checked
from fastnerf.runs.run import Run
from fastnerf.training import checkpoint
from fastnerf.training.cuda_graph import Graphed
from fastnerf.training.loop import Trainer
from fastnerf_kernels.nerf import field_torch, render_torch
from tests.models.nerf import inputs
from tests.models.nerf.test_authors import load_authors

CONTENDERS = ["ours", "ours_fp32", "best_pytorch", "eager_fp32"]


@pytest.fixture(scope="module")
def scene(data):
    return load_scene(data and data / "nerf_synthetic/lego", Config(downscale=2, train_views=8))


@pytest.fixture(scope="module")
def backend(backend, scene):
    """With the tiling that `fit` would take."""
    return checked(backend, Config(), scene.space, None)


@pytest.fixture(scope="module")
def rays(backend, tiny):
    return 16 if tiny else 4096 if backend.gpu else 1024


def paper_model(case, scene, data, backend, rays):
    """`live`: a thin fog. `trained`: the authors' Lego. `sparse`: a stand-in, dense in a sixth of space."""
    torch.manual_seed(0)
    model = PaperNerf(Config(recipe="paper", steps=10**9, batch_rays=rays), scene.space, backend)
    model.rate = lambda step, progress: 0.0
    if case == "trained":
        load_authors(model, data)
    if case == "sparse":
        for network in model.networks:
            points = torch.rand(4096, 3) * 4 - 2
            raw = field_torch.raw_outputs(network.field(), points, points)[:, 3]
            network.biases["density"].data -= raw.quantile(5 / 6).item()
    return model.to(backend.device)


def agree(model, rays):
    """Check a contender's pixels against the fp32 path's before timing it."""
    timed, found = model.backend, model.render(rays).rgb
    model.backend = Backend(timed.device)
    assert (found - model.render(rays).rgb).abs().mean() < 0.02
    model.backend = timed


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("case", ["trained", "live"])
def test_paper_step(measure, backend, scene, data, rays, case, name):
    case = "sparse" if case == "trained" and not data else case
    trainer = Trainer(paper_model(case, scene, data, contender(name, backend), rays), scene)
    agree(trainer.model, trainer.batches.draw().rays)
    trainer.step = 1024  # past the start, whose rays favour the object
    steps = trainer.train()
    measure(lambda: next(steps), f"paper step, {case}, {rays} rays")
    assert trainer.optimizer.skipped == 0


@pytest.mark.parametrize("name", CONTENDERS)
def test_paper_frame(measure, backend, scene, data, tiny, name):
    side, case = 8 if tiny else 200 if backend.gpu else 32, "trained" if data else "sparse"
    model = paper_model(case, scene, data, contender(name, backend), 1)
    model.chunk_rays = model.chunk_rays if name.startswith("ours") else 4000 if backend.gpu else 64
    run, cameras = Run(model, {}, None, None), scene.splits["test"].cameras.resized(torch.tensor(side))
    measure(lambda: run.render_view(cameras, 0), f"paper frame, {case}, {side}×{side}", rounds=2)


@pytest.fixture(scope="module")
def fast(backend, scene, tiny):
    """The fast recipe, past its start."""
    config = FastNerf.complete(
        Config(steps=3 if tiny else 2000 if backend.gpu else 300), scene.space, backend, 400
    )
    trainer = Trainer(FastNerf(config, scene.space, backend).to(backend.device), scene)
    for _ in trainer.train():
        pass
    trainer.config, trainer.model.rate = Config(steps=10**9), lambda step, progress: 0.0
    return trainer


@pytest.mark.parametrize("what", ["step", "frame"])
def test_lego_run(measure, backend, data, tiny, what):
    """A fixed state, so that the work is the same from one version to the next."""
    if tiny or not (data and (data / "lego_run").exists()):
        pytest.skip("it needs lego_run under FASTNERF_DATA, at full size")
    config = Config(downscale=1, batch_rays=4096, steps=10**9)
    scene = load_scene(data / "nerf_synthetic/lego", config)
    trainer = checkpoint.restore(data / "lego_run", FastNerf(config, scene.space, backend), scene)
    trainer.model.rate, trainer.model.occupancy.adapt = lambda *_: 0.0, lambda *_: None
    run, steps = Run(trainer.model, {}, None, None), trainer.train()
    if what == "step":
        measure(lambda: next(steps), "lego_run: a step of 4096 rays", rounds=16)
    else:
        measure(lambda: run.render_bytes(scene.splits["test"].cameras, 0), "lego_run: 800×800", rounds=1)


def test_fast_step(measure, fast):
    steps = fast.train()
    measure(lambda: next(steps), f"fast step, {fast.batches.size} rays", rounds=32)


def test_fast_frame(measure, backend, scene, fast, tiny):
    side = 8 if tiny else 800 if backend.gpu else 200
    run, cameras = Run(fast.model, {}, None, None), scene.splits["test"].cameras.resized(torch.tensor(side))
    measure(lambda: run.render_view(cameras, 0), f"fast frame, {side}×{side}", rounds=3)


def test_march(measure, backend, fast):
    batch = fast.batches.draw()
    measure(lambda: fast.model.occupancy.march(batch.rays, batch.jitter), "operations")


def test_refresh(measure, backend, fast):
    field = fast.model.network.field()
    measure(lambda: fast.model.occupancy.refresh(0, 11, field), "operations")


@pytest.fixture
def options(backend):
    return render_torch.Options(backend.dtype, weights=False, tiling=backend.tiling)


def test_forward(measure, benchmark, backend, rays, options):
    """No ray stops early, so every sample counted is work done."""
    field = inputs.network(backend.device).field().detach()
    samples = inputs.samples(backend.device, rays, 192, ragged=False)

    def forward():
        backend.op(render_torch.render)(field, samples, options)

    if seconds := measure(Graphed(forward) if backend.fused else forward, "operations"):
        products = sum(weight.numel() for weight in field.folded().weights)
        benchmark.extra_info["tflops"] = 2 * products * int(samples.counts.sum()) / seconds / 1e12


def test_backward(measure, backend, rays, options):
    net, samples = (
        inputs.network(backend.device, smooth=True),
        inputs.samples(backend.device, rays, 192, ragged=False),
    )
    loss = backend.op(render_torch.render)(net.field(), samples, options).rgb.sum()
    measure(lambda: loss.backward(retain_graph=True), "operations")


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_profile(measure, benchmark, backend, scene, data, rays, fast, recipe):
    """Microseconds a step in each GPU kernel or, on a CPU, each operator."""
    case = "trained" if data else "sparse"
    steps = (
        fast if recipe == "fast" else Trainer(paper_model(case, scene, data, backend, rays), scene)
    ).train()
    measure(lambda: next(steps), "profiled steps", rounds=1)
    count = 16 if backend.gpu else 1
    with torch.profiler.profile(acc_events=True) as profile:
        for _ in range(count):
            next(steps)
    times = {
        e.key[:60]: e.self_device_time_total if backend.gpu else e.self_cpu_time_total
        for e in profile.key_averages()
    }
    top = sorted(times, key=times.get, reverse=True)[:16]
    benchmark.extra_info["microseconds"] = {name: round(times[name] / count) for name in top}
