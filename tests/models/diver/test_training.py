from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fastnerf
from fastnerf import Config, UserError
from fastnerf.cli import main
from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.base import TrainingRays
from fastnerf.models.diver import Diver
from fastnerf.models.diver import model as diver
from fastnerf.models.diver.networks import Generator
from fastnerf.training.loop import Trainer
from fastnerf.training.optim import Optimizer
from tests.models.diver.fields import random_rays

CPU = Backend(torch.device("cpu"))
RAYS = TrainingRays(10_000, None)  # the fast recipe only counts them


@pytest.fixture
def brief(monkeypatch):
    """Stages of a few steps and a small implicit MLP, for tests of the machinery."""
    monkeypatch.setattr(diver, "SETTLING", 1)
    monkeypatch.setattr(diver, "ENOUGH_RAYS", 1)
    monkeypatch.setattr(Generator, "WIDTH", 32)


def trainer_for(folder, backend=CPU, **settings):
    config = Config(**{"method": "diver32", "grid": 8, "steps": 20, "batch_rays": 64} | settings)
    scene = fastnerf.load_scene(folder, config)
    torch.manual_seed(0)
    return Trainer(Diver(config, scene.space, backend), scene)


def view(run):
    return run.render_view(run.cameras["test"], 0)


def test_the_fast_recipe_learns_and_culls(trained):
    assert fastnerf.evaluate(trained).psnr > 25
    (part,) = trained.model.parts
    assert part.grid.frame[3] == pytest.approx(32 / 3)
    assert len(part.grid) < 0.2 * 32**3


def test_a_saved_run_draws_the_same(trained):
    assert all(map(torch.equal, view(trained), view(fastnerf.load(trained.folder, "cpu"))))


def test_drawing_agrees_with_training(trained):
    cameras = trained.cameras["test"]
    rays = trained.space.rays(*cameras.rays(torch.zeros(1).long(), 32 * torch.rand(500, 2)))
    with torch.no_grad():
        (offline,) = trained.model.predict(rays, torch.rand(500)).passes
    assert (trained.model.render(rays).rgb - offline.rgb).square().mean().sqrt() < 3e-3


def test_density_is_in_the_ball_and_not_above_it(trained):
    shell = F.normalize(torch.randn(300, 3), dim=1) * 0.38 + torch.tensor([-0.52, -0.15, 0.02])
    assert trained.model.density(shell).mean() > 3
    assert not trained.model.density(shell + torch.tensor([0, 0, 9.0])).any()


def test_quantised_features_are_bytes_and_as_good(small_scene, trained, tmp_path):
    settings = {
        name: getattr(trained.config, name) for name in ("method", "grid", "steps", "batch_rays", "device")
    }
    fastnerf.fit(small_scene, tmp_path / "run", quantize=True, **settings)
    run = fastnerf.load(tmp_path / "run")
    assert run.model.parts[0].features.dtype == torch.uint8
    assert fastnerf.evaluate(run).psnr > fastnerf.evaluate(trained).psnr - 1


@pytest.mark.parametrize(
    ("settings", "implicit"),
    [
        ({}, [False] * 5),
        ({"recipe": "paper"}, [False, True, False]),
        ({"recipe": "paper", "features": "explicit", "integrator": "random"}, [False, False]),
        ({"features": "implicit", "quantize": True, "method": "diver64"}, [False, True]),
    ],
)
def test_every_stage_runs_and_resumes_exactly(small_scene, brief, settings, implicit):
    whole, saved = trainer_for(small_scene, **settings), {}
    for _ in whole.train():
        if whole.model.stage not in saved:
            states = whole.model.state_dict(), whole.tensors()
            saved[whole.model.stage] = (
                whole.step,
                *({k: x.clone() for k, x in state.items()} for state in states),
            )
    whole.finish()
    assert ["features" not in state for _, state, _ in saved.values()] == implicit

    for step, state, rest in saved.values():
        model = Diver(whole.config, whole.model.space, CPU)
        model.restore(state)
        resumed = Trainer(model, fastnerf.load_scene(small_scene, whole.config))
        for name, tensor in resumed.tensors().items():
            tensor.copy_(rest[name])
        resumed.step = step
        list(resumed.train())
        resumed.finish()
        torch.testing.assert_close(model.export(), whole.model.export(), rtol=0, atol=0)


def test_a_large_grid_starts_at_an_eighth_and_passes_through_every_size():
    config = Diver.complete(Config(method="diver32", seconds=600), Space(), CPU, 800)
    model = Diver(config, Space(), CPU)
    assert len(model.grid) == (config.grid // 8) ** 3
    assert [stage.coarseness for stage in model.stages] == [8, 4, 2, 1, 1, 1]


@pytest.mark.parametrize(("recipe", "share"), [("fast", 0.5), ("paper", 1)])
def test_only_the_fast_recipes_rate_falls_with_the_root_of_the_step(recipe, share):
    model = Diver(Config(method="diver32", recipe=recipe, grid=8), Space(), CPU)
    assert [model.rate(step, 0.1) for step in (100, 1500, 6000)] == [1, 1, share]


def test_rounding_features_to_bytes_keeps_the_picture(trained):
    halves = Diver(trained.config, trained.space, CPU, replace(trained.model.recipe, as_bytes=False))
    halves.restore(trained.model.state_dict())
    assert [x.parts[0].features.dtype for x in (trained.model, halves)] == [torch.uint8, torch.float16]
    assert (view(replace(trained, model=halves)).rgb - view(trained).rgb).square().mean().sqrt() < 3e-3


def test_the_explicit_stage_starts_from_the_implicit_features(small_scene, brief):
    trainer = trainer_for(small_scene, recipe="paper")
    steps, model = trainer.train(), trainer.model
    while trainer.progress < model.stages[1].end:
        next(steps)
    (before,) = model.parts
    model.maintain(trainer.step, trainer.progress, trainer.rays)
    (after,) = model.parts
    assert model.generator is None
    corners = before.grid.voxels.corners[before.grid.find(after.grid.positions)]
    assert torch.equal(before.features[corners], after.features[after.grid.voxels.corners])
    assert torch.equal(before.decoder, after.decoder)


def test_the_implicit_mlp_is_the_papers_and_recomputes_exactly(monkeypatch):
    generator, points = Generator(), torch.rand(20, 3)
    assert sum(parameter.numel() for parameter in generator.parameters()) == 1_920_032
    whole = torch.autograd.grad(generator(points, torch.float32).square().sum(), generator.parameters())
    monkeypatch.setattr(Generator, "CHUNK", 8)
    chunked = torch.autograd.grad(generator(points, torch.float32).square().sum(), generator.parameters())
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize(("recipe", "grid"), [("fast", 24), ("paper", 16)])
def test_a_tiny_budget_gives_a_valid_run(small_scene, tmp_path, capsys, recipe, grid):
    main(
        [
            "fit",
            str(small_scene),
            "--out",
            str(tmp_path / "run"),
            "--method",
            "diver64",
            "--recipe",
            recipe,
            "--steps",
            "3",
            "--device",
            "cpu",
        ]
    )
    assert f"The budget ran out on a grid of {grid // 4}, short of {grid}" in capsys.readouterr().err
    assert view(fastnerf.load(tmp_path / "run")).rgb.isfinite().all()


@pytest.mark.parametrize(
    ("first", "second", "grid"),
    [({}, {"steps": 24}, 16), ({}, {}, 24), ({"grid": 16}, {}, 16), ({}, {"grid": 16}, 16)],
)
def test_a_longer_budget_refines_a_default_grid(small_scene, tmp_path, first, second, grid):
    flags = {"method": "diver32", "batch_rays": 256, "device": "cpu"}
    before = fastnerf.fit(small_scene, tmp_path / "run", steps=12, **flags, **first)
    assert before.config.grid == 16
    fastnerf.fit(small_scene, tmp_path / "run", resume=True, **flags, **{"steps": 100} | second)
    run = fastnerf.load(tmp_path / "run", "cpu")
    assert run.config.grid == grid
    assert run.model.parts[0].grid.frame[3] == pytest.approx(grid / 3 / 4)  # still in the first stage


def test_refining_keeps_the_picture(trained):
    model = Diver(replace(trained.config, steps=10**5), trained.space, CPU)
    state = trained.model.state_dict()
    model.finest = state["_extra_state"][-1] = 56
    model.restore(state)
    assert model.maintain(trained.step, 0.1, RAYS) and model.config.grid == 56
    assert (
        view(replace(trained, model=model)).rgb - view(trained).rgb
    ).square().mean().sqrt() < 0.04  # 28 dB


def test_a_cull_never_empties_the_grid_nor_overfills_it(small_scene, brief, monkeypatch):
    monkeypatch.setattr(diver, "MOST_VOXELS", 1)
    model = trainer_for(small_scene, grid=32).model
    model.maintain(2, 0.04, RAYS)
    assert model.maintain(4, 0.1, RAYS)
    assert len(model.grid) == 16**2


@pytest.mark.parametrize(("recipe", "seed"), [("fast", 0), ("fast", 1), ("fast", 2), ("paper", 0)])
def test_a_small_object_on_white_is_not_lost(recipe, seed):
    """Nearly every ray says "empty", and a density whose ReLU dies everywhere never comes back."""
    torch.manual_seed(seed)
    model = Diver(Config(method="diver32", recipe=recipe, grid=32), Space(), CPU)
    optimizer = Optimizer(model.groups(), CPU)
    for step in range(120 if recipe == "fast" else 250):
        views = F.normalize(torch.randn(256, 3), dim=1)
        closest = (
            1.5 * F.normalize(torch.linalg.cross(views, torch.randn(256, 3))) * torch.rand(256, 1).sqrt()
        )
        on = closest.norm(dim=1) < 0.33  # a twentieth of the rays
        (pixels,), penalty = model.predict(Rays(closest - 4 * views, views, views), torch.rand(256))
        optimizer.prepare(model.rate(step, 0))
        optimizer.step(
            (pixels.rgb + 1 - pixels.opacity[:, None] - (1 - 0.8 * on[:, None])).square().mean() + penalty
        )
    assert pixels.opacity[on].mean() > 0.5


def test_a_box_need_not_be_a_cube():
    space = Space(lower=(-1.5, -0.2, -0.7), upper=(1.5, 0.5, 0.8))
    grid = Diver(Config(method="diver64", grid=48), space, CPU).grid
    assert (grid.positions.amax(dim=0) + 1).tolist() == [12, 3, 6]
    assert grid.points(grid.vertices[0]).tolist() == pytest.approx(space.lower)


@pytest.mark.parametrize(
    ("device", "seconds", "grids"),
    [
        ("cuda", None, [16, 176, 320, 320]),
        ("cpu", None, [16, 176, 224, 224]),
        ("cpu", 50, [16, 120, 120, 120]),
    ],
)
def test_the_grid_follows_the_image_size_and_a_cpus_budget(device, seconds, grids):
    config, backend = Config(method="diver32", seconds=seconds), Backend(torch.device(device))
    assert [Diver.complete(config, Space(), backend, size).grid for size in (8, 200, 800, 1920)] == grids
    paper = replace(config, recipe="paper", seconds=1e5)
    assert Diver.complete(paper, Space(), backend, 800).grid == 256


def test_a_grid_beyond_memory_is_refused(small_scene, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "free_memory", lambda self: 16e9)
    with pytest.raises(UserError, match="Lower --grid"):
        fastnerf.fit(small_scene, tmp_path / "run", method="diver64", grid=1024)
    assert not (tmp_path / "run").exists()


def test_a_model_file_of_the_wrong_shape_is_refused(trained):
    tensors = trained.model.export()
    with pytest.raises(ValueError, match="wrong shape"):
        Diver.stored(trained.config, trained.space, CPU, tensors | {"0.features": tensors["0.features"][1:]})


def test_the_kernels_train(small_scene, brief, device):
    trainer = trainer_for(small_scene, Backend(device, torch.float16, fused=True), steps=2, batch_rays=16)
    model, rays = trainer.model, trainer.batches.draw().rays
    before = model.features.clone()
    list(trainer.train())
    assert trainer.optimizer.skipped == 0
    assert not torch.equal(model.features, before)
    expected = Diver.stored(model.config, model.space, Backend(device), model.export()).render(rays)
    torch.testing.assert_close(model.render(rays), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_the_sparsity_gradient_survives_fp16(small_scene, device, recipe):
    """It is all that the paper's recipe gives a hit of negative raw density. Sized as for long rays."""
    gradients = []
    for backend in (Backend(device, torch.float16, fused=True), Backend(device)):
        trainer = trainer_for(small_scene, backend, recipe=recipe, steps=2, batch_rays=16)
        torch.manual_seed(1)
        model, batch = trainer.model, trainer.batches.draw()
        penalty = model.predict(batch.rays, batch.jitter).penalty * model.scale_per_ray * 16 / 4
        gradients.append(torch.autograd.grad(penalty, model.features)[0])
    assert (gradients[0] - gradients[1]).norm() < 0.3 * gradients[1].norm()


@pytest.mark.parametrize(("recipe", "pulled"), [("fast", False), ("paper", True)])
def test_only_the_papers_sparsity_pulls_empty_voxels_toward_zero(small_scene, recipe, pulled):
    trainer = trainer_for(small_scene, recipe=recipe)
    model, batch = trainer.model, trainer.batches.draw()
    model.decoder.start_at(-1, model.features)
    (gradient,) = torch.autograd.grad(
        model.predict(batch.rays, batch.jitter).penalty, model.decoder.density.bias
    )
    assert gradient < 0 if pulled else gradient == 0
    model.decoder.start_at(1, model.features)
    assert model.predict(batch.rays, batch.jitter).penalty > 0


def test_smoothing_is_rarer_as_pixels_outnumber_vertices(small_scene):
    model = trainer_for(small_scene).model
    for share, expected in [(0.5, 10), (1, 10), (5, 2)]:
        training, moves = (
            RAYS._replace(pixels=round(share * model.recipe.few_pixels * len(model.features))),
            0,
        )
        for step in range(80):
            before = model.features.detach().clone()
            model.maintain(step, 0, training)
            moves += not torch.equal(before, model.features)
        assert moves == expected


def test_the_model_and_its_optimiser_take_few_launches(device, monkeypatch):
    launches = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not (func.is_view or "empty" in func.name()):
                launches.append(func.name())
            return func(*args, **kwargs or {})

    backend = Backend(device, torch.float16, fused=True)
    model = Diver(Config(method="diver64", grid=8), Space(), backend)
    optimizer, rays = Optimizer(model.groups(), backend), Rays(*random_rays(8, device))
    jitter, upstream = torch.rand(8, device=device), torch.ones(8, 3, device=device)
    kernels = pytest.importorskip("triton").runtime.KernelInterface
    monkeypatch.setattr(kernels, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(kernel))
    with Counting():
        (pixels,), penalty = model.predict(rays, jitter)
        outputs = pixels.rgb, penalty
        gradients = torch.autograd.grad(outputs, optimizer.parameters, (upstream, optimizer.scale))
        optimizer.descent.step_(gradients, penalty)
    assert len(launches) == 26, launches
