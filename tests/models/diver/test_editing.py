import pytest
import torch
import torch.nn.functional as F

import fastnerf
from fastnerf import UserError
from fastnerf.cli import main
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.diver import StoredDiver
from fastnerf.models.diver.part import Part
from fastnerf.outputs.editing import Placed, compose, swap
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf_kernels.diver import decoder_torch as layout
from tests.models.diver.fields import grid_of

BALL, BLOCK = (-1.02, -0.65, -0.45, -0.02, 0.35, 0.55), (0.02, -0.65, -0.45, 1.02, 0.35, 0.55)


def slab(trained, colour, width, space=None):
    """A run of four voxels in a row along x, from 0 to 4, each passing half the light."""
    grid, backend = grid_of(torch.ones(4, 1, 1, dtype=torch.bool)), Backend(torch.device("cpu"))
    decoder = torch.zeros(layout.SHAPES[width == 64])
    decoder[layout.HEAD_BIAS, :4] = torch.tensor([*(40 * (x - 0.5) for x in colour), 0.6931472])
    part = Part(grid, torch.zeros(len(grid.vertices), 32).half(), decoder, None, False, backend)
    model = StoredDiver(trained.config, space or Space(background=(0, 0, 0)), backend, [part])
    return Run(model, trained.cameras, None, None)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_overlapping_scenes_merge_by_depth_with_their_own_decoders(trained, tmp_path):
    red, blue = slab(trained, (1, 0, 0), 32), slab(trained, (0, 0, 1), 64)
    run = compose([red, Placed(blue, move=(0.5, 0, 0))], tmp_path / "both")
    weights = 0.5 ** torch.arange(1, 9)  # the hits alternate
    front, back = float(weights[::2].sum()), float(weights[1::2].sum())
    rgb = run.render_rays([[-1, 0.5, 0.5], [9, 0.5, 0.5]], [[1.0, 0, 0], [-1, 0, 0]]).rgb
    torch.testing.assert_close(rgb, torch.tensor([[front, 0, back], [back, 0, front]]))


def test_scenes_are_placed_in_their_own_coordinates(trained, tmp_path):
    far = slab(trained, (0, 1, 0), 32, Space(centre=(5e6, 0, 0), scale=0.1))  # 40 long, from x = 5e6
    run = compose([slab(trained, (1, 0, 0), 32), Placed(far, move=(-5e6, 20, 0))], tmp_path / "both")
    pixels = run.render_rays([35, 25, 30], [0, 0, -1.0])
    assert pixels.rgb.tolist() == pytest.approx([0, 0.5, 0], abs=1e-5)
    assert pixels.depth / pixels.opacity == pytest.approx(25)


def test_a_placed_scene_looks_the_same_from_a_camera_placed_with_it(trained, tmp_path):
    before = contents(trained.folder)
    flags = "--move 3 -1 0.5 --rotate 90 0 90 --scale 2"
    main(["edit", "compose", str(trained.folder), "--out", str(tmp_path / "a"), *flags.split()])
    compose([Placed(tmp_path / "a", move=(0, 0, 1))], tmp_path / "b")
    origins, directions = trained.cameras["test"].rays(torch.zeros(1).long(), 32 * torch.rand(400, 2))
    expected = trained.render_rays(origins, directions)
    turned = [2 * x[:, [2, 0, 1]] for x in (origins, directions)]  # x becomes y, y z and z x
    found = fastnerf.load(tmp_path / "b", "cpu").render_rays(
        turned[0] + torch.tensor([3, -1, 1.5]), turned[1]
    )
    for a, b in zip(found, expected):
        assert (a - b).abs().mean() < 2e-3
    assert contents(trained.folder) == before


def test_a_composed_run_is_framed_by_its_cameras(trained, tmp_path):
    run = compose([Placed(trained, move=(-2, 0, 0)), Placed(trained, move=(4, 0, 0))], tmp_path / "both")
    opacity = run.render_view(run.cameras["test"], 0).opacity
    assert opacity[:, :16].max() > 0.9 and opacity[:, 16:].max() > 0.9
    assert F.pad(opacity[1:-1, 1:-1], (1, 1, 1, 1)).sum() > 0.95 * opacity.sum()


def test_swap_exchanges_the_objects_and_leaves_the_table(trained, tmp_path):
    before = contents(trained.folder)
    main(
        [
            "edit",
            "swap",
            str(trained.folder),
            "--out",
            str(tmp_path / "run"),
            "--first",
            *map(str, BALL),
            "--second",
            *map(str, BLOCK),
        ]
    )
    swapped = fastnerf.load(tmp_path / "run", "cpu")
    step = round(1.04 * 32 / 3) * 3 / 32

    def seen(run, x, y=-0.15):
        origins = (
            torch.tensor([x, y, 0.05]) + 0.1 * torch.linspace(-1, 1, 9)[:, None] + torch.tensor([0, -3, 2])
        )
        return run.render_rays(origins, [0, 3.0, -2]).rgb

    assert (seen(trained, -0.52) - seen(trained, 0.52)).abs().mean() > 0.15
    assert (seen(swapped, -0.52 + step) - seen(trained, -0.52)).abs().mean() < 0.04
    assert (seen(swapped, 0.52 - step) - seen(trained, 0.52)).abs().mean() < 0.04
    table = torch.tensor([[-0.95, -0.58, 2], [0.95, -0.58, 2], [0, -0.9, 2]])  # two are inside the boxes
    torch.testing.assert_close(
        *(run.render_rays(table, [0, 0, -1.0]).rgb for run in (swapped, trained)), rtol=0, atol=0.05
    )
    assert contents(trained.folder) == before


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ((5, 5, 5, 6, 6, 6), "--first holds nothing. Move it within"),
        ((-1, -1, -1, 0.5, 1, 1), "overlap"),
        ((0, 0, 0, -1, 1, 1), "--first takes the lowest corner"),
        ((-0.3, -1.0, -0.6, 0, -0.8, -0.3), "only backdrop"),
    ],
)
def test_bad_boxes_are_refused(trained, tmp_path, first, message):
    with pytest.raises(UserError, match=message):
        swap(trained, first, BLOCK, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_bad_edits_are_refused(trained, small_scene, tmp_path, capsys):
    nerf = fastnerf.fit(
        small_scene,
        tmp_path / "nerf",
        recipe="paper",
        steps=1,
        batch_rays=2,
        coarse_samples=3,
        fine_samples=0,
    )
    with pytest.raises(UserError, match=r"NeRF run.*--method diver64"):
        compose([trained, nerf.folder], tmp_path / "run")
    with pytest.raises(UserError, match="already exists"):
        swap(trained, BALL, BLOCK, trained.folder)
    with pytest.raises(UserError, match="--scale"):
        Placed(trained, scale=0)
    with pytest.raises(UserError, match="Swap first"):
        swap(compose([trained, trained], tmp_path / "twice"), BALL, BLOCK, tmp_path / "run")
    with pytest.raises(SystemExit):
        main(["edit", "compose", "a", "b", "--out", str(tmp_path / "run"), "--scale", "2"])
    assert "--scale needs values for each of the 2 runs" in capsys.readouterr().err
    assert runs.read_tensors(trained.folder / runs.MODEL)[1].finished
