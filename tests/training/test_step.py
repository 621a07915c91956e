"""The step: batches, and training through the kernels."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from fastnerf import load_scene
from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.recipe import Recipe
from fastnerf.models.select import model_class
from fastnerf.training.batches import Batches
from fastnerf.training.loop import Trainer
from fastnerf_kernels import loss_torch

CPU = Backend(torch.device("cpu"))
RECIPE = Recipe(rate=1, stop=0)


def trainer(scene, backend=CPU, **settings):
    config = Config(**settings)
    torch.manual_seed(config.seed)
    return Trainer(model_class(config)(config, scene.space, backend).to(backend.device), scene)


@pytest.mark.parametrize(
    ("settings", "space"),
    [
        ({"recipe": "paper", "coarse_samples": 8, "fine_samples": 8}, Space()),
        ({"recipe": "paper", "coarse_samples": 8, "fine_samples": 0}, Space("forward", centre=(0, 0, 5))),
        ({}, Space()),
        ({}, Space("unbounded", scale=0.5, lower=(-3, -3, -3), upper=(3, 3, 3))),
    ],
)
def test_training_through_the_kernels_follows_pytorch(scene, device, settings, space):
    """On a GPU the later steps replay as a graph."""
    moves, errors = [], []
    for backend in (Backend(device), Backend(device, torch.float16, fused=True)):
        training = trainer(
            replace(load_scene(scene), space=space), backend, steps=6, batch_rays=8, **settings
        )
        start = nn.utils.parameters_to_vector(training.model.parameters()).detach()
        errors.append([float(training.error) for _ in training.train()])
        moves.append(nn.utils.parameters_to_vector(training.model.parameters()).detach() - start)
        assert training.optimizer.skipped == 0
    assert errors[1] == pytest.approx(errors[0], rel=0.02)
    assert torch.cosine_similarity(*moves, dim=0) > 0.9


def test_a_batch_that_misses_the_box_has_no_gradient(scene):
    away = replace(load_scene(scene), space=Space(lower=(50, 50, 50), upper=(51, 51, 51)))
    training = trainer(away, steps=1, batch_rays=16)
    assert all((x == 0).all() for x in training.optimizer.gradients(training.loss(training.batches.draw())))
    list(training.train())
    assert all(x.isfinite().all() for x in training.model.parameters())


def test_a_batch_holds_the_pixels_that_its_rays_pass_through(scene):
    scene = load_scene(scene)
    split, batch = scene.splits["train"], Batches(scene, 20, RECIPE, CPU.device).draw()
    for direction, rgb, background, _, _, view in zip(batch.rays.directions, *batch.targets[:5]):
        x, y, _ = direction.double() @ split.cameras.poses[view, :, :3]
        fx, fy, cx, cy = split.cameras.intrinsics[view]
        column, row = float(x * fx + cx), float(cy - y * fy)
        assert (column % 1, row % 1) == pytest.approx((0.5, 0.5), abs=1e-3)
        pixel = split.image(int(view))[int(row), int(column)]
        torch.testing.assert_close(rgb, pixel[:3] + (1 - pixel[3]) * background)


@pytest.mark.parametrize(("plain", "fairness"), [(False, 0), (False, 0.5), (False, 1), (True, 0)])
def test_rays_go_where_the_error_is_and_the_reported_error_stays_fair(scene, plain, fairness):
    recipe = replace(RECIPE, follow_error=not plain, fairness=fairness)
    batches = Batches(load_scene(scene), 4096, recipe, CPU.device)
    for _ in range(8):
        targets, reported = batches.draw().targets, torch.zeros(())
        loss_torch.note(
            1e-4 + (targets.view == 0) * 0.06, targets, loss_torch.Record(batches.recent, reported)
        )
        batches.reweigh(early=False)
    share = (targets.view == 0).float().mean()
    assert share == pytest.approx(1 / 6, abs=0.02) if plain else share > 0.4
    assert reported == pytest.approx(0.01, rel=0.15)
    weighed = targets.used[targets.view == 0].sum() / targets.used.sum()
    assert weighed == pytest.approx(1 / 6, abs=0.02) if fairness == 1 else weighed > 0.25 or plain
    assert plain or batches.error[batches.view == 0].median() == pytest.approx(0.06, rel=0.05)


def test_pixels_drawn_by_contrast_are_weighed_back_to_a_fair_sample(scene):
    def shares(candidates):
        """Of rays on the silhouette: as drawn, and as weighed."""
        recipe = replace(RECIPE, candidates=candidates, random_background=False)
        batches = Batches(load_scene(scene), 1, recipe, CPU.device)
        tiles = torch.arange(len(batches.view)).repeat(200)
        *_, pixel, weight = batches._choose(
            tiles, torch.rand(len(tiles)), torch.rand(len(tiles), candidates, 2)
        )
        edge = (batches.pixels[pixel, 3] != batches.pixels[pixel - 1, 3]).float()
        return float(edge.mean()), float((edge * weight).mean())

    (uniform, _), (drawn, weighed) = shares(1), shares(4)
    assert drawn > 1.05 * uniform and weighed == pytest.approx(uniform, rel=0.02)


def test_a_steps_batch_follows_from_the_seed_and_step_alone(scene):
    def drawn(*steps):
        batches = Batches(load_scene(scene), 20, RECIPE, CPU.device)
        return [[x.clone() for x in batches.of_step(step, torch.manual_seed).tensors()] for step in steps]

    run = drawn(*range(18))
    torch.testing.assert_close(drawn(5, 17), [run[5], run[17]])
    assert len({float(batch[1].sum()) for batch in run}) == 18
    assert [(x.shape, x.dtype) for x in run[0]] == [
        (x.shape, x.dtype) for x in Batches(load_scene(scene), 20, RECIPE, CPU.device).draw().tensors()
    ]


@pytest.mark.parametrize("views", [0, 300])
def test_the_loss_kernels_match_their_definition(device, views):
    from fastnerf_kernels import loss_triton

    def rand(*shape):
        return torch.rand(shape, device=device)

    indices = (torch.randint(count, (700,), dtype=torch.int32, device=device) for count in (300, 50))
    targets = loss_torch.Targets(rand(700, 3), rand(700, 3), rand(700).round(), rand(700) + 0.1, *indices)
    rgb, opacity = rand(700, 3), rand(700) * (rand(700) > 0.1)
    depth, exposure, rest = opacity * (0.1 + rand(700)), None, None
    if views:
        targets, exposure, rest = targets._replace(stops=rand(700, 4) + 0.05), rand(views, 3), rand()
    leaves = [
        x.requires_grad_() for x in ((rgb, opacity, depth, exposure, rest) if views else (rgb, opacity))
    ]
    found = []
    for module in (loss_torch, loss_triton):
        record = loss_torch.Record(
            torch.ones(50, 2, device=device), torch.tensor(views / 1000, device=device)
        )
        loss = module.pixel_loss(rgb, depth, opacity, exposure, rest, targets, record)
        found.append([loss, *record, *torch.autograd.grad(700 * loss, leaves)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
