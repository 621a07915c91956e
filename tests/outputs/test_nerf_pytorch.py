import math
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from fastnerf.cli import main
from fastnerf.core.errors import UserError
from fastnerf.outputs.nerf_pytorch import NETWORKS, export_checkpoint, import_checkpoint
from fastnerf.runs import format as runs
from fastnerf.scenes import load_scene
from tests.outputs.ball import ball_run


def network(pos_freqs=10, dir_freqs=4, outputs=None, width=256, depth=8):
    """A random state dictionary with nerf-pytorch's names, shapes and order."""
    inputs = 3 + 6 * pos_freqs
    shapes = {f"pts_linears.{i}": (width * (i > 0) + inputs * (i in (0, 5)), width) for i in range(depth)}
    shapes["views_linears.0"] = (width + (0 if outputs else 3 + 6 * dir_freqs), width // 2)
    heads = {"feature_linear": (width, width), "alpha_linear": (width, 1), "rgb_linear": (width // 2, 3)}
    shapes |= {"output_linear": (width, outputs)} if outputs else heads
    return {f"{k}.{part}": x for k, s in shapes.items() for part, x in nn.Linear(*s).state_dict().items()}


def save(path, *states):
    torch.save(dict(zip(NETWORKS, states)), path)
    return path


def authors(path):
    names = {f"dense{i}": f"pts_linears.{i}" for i in range(8)} | {"viewdirs": "views_linears.0"}
    names |= {"bottleneck": "feature_linear", "alpha": "alpha_linear", "rgb": "rgb_linear"}
    arrays = np.load(path)
    return {
        f"{module}.{part}": torch.tensor(arrays[f"{name}_{key}"].T)
        for name, module in names.items()
        for part, key in (("weight", "kernel"), ("bias", "bias"))
    }


def test_the_authors_lego_gives_nerf_pytorchs_pixels(data, tmp_path):
    trained = data / "lego_trained"
    tar = save(tmp_path / "a.tar", authors(trained / "coarse.npz"), authors(trained / "fine.npz"))
    import_checkpoint(tar, data / "nerf_synthetic/lego", tmp_path / "run", downscale=2)
    run = runs.load(tmp_path / "run", "cpu", "fp32")
    expected = {key: torch.tensor(value) for key, value in np.load(trained / "expected.npz").items()}
    rays = run.cameras["test"].rays(expected["view"][::4].long(), expected["pixel"][::4] + 0.5)
    error = (run.render_rays(*rays).rgb - expected["fine_rgb"][::4]).square().mean()
    assert -10 * math.log10(error) > 100
    for scene, options in [("nerf_synthetic/lego", {"far": 3.5}), ("nerf_llff_data/fern", {})]:
        with pytest.raises(UserError, match="does not draw this scene"):
            import_checkpoint(
                tar, data / scene, tmp_path / "wrong", coarse_samples=16, fine_samples=16, **options
            )


def test_weights_that_draw_something_else_are_refused(scene, tmp_path):
    with pytest.raises(UserError, match="does not draw this scene"):
        import_checkpoint(save(tmp_path / "a.tar", network()), scene, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_export_replaces_only_its_own_checkpoints(scene, tmp_path):
    theirs = save(tmp_path / "200000.tar", network())
    run = import_checkpoint(theirs, scene, tmp_path / "run", unchecked=True)
    (tmp_path / "photos.tar").write_bytes(b"an archive")
    for file in (theirs, tmp_path / "photos.tar"):
        before = file.read_bytes()
        with pytest.raises(UserError, match="not written by fastnerf"):
            export_checkpoint(run, file)
        assert file.read_bytes() == before
    for run.step in (1, 2):
        export_checkpoint(run, tmp_path / "ours.tar")
    assert torch.load(tmp_path / "ours.tar")["global_step"] == 2


def test_a_full_disk_is_one_message(scene, tmp_path):
    resource = pytest.importorskip("resource")
    run = import_checkpoint(save(tmp_path / "a.tar", network()), scene, tmp_path / "run", unchecked=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            export_checkpoint(run, tmp_path / "out/b.tar")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 2), ({"pos_freqs": 0, "dir_freqs": 6}, 1), ({"outputs": 5}, 2), ({"outputs": 4}, 1)],
)
def test_a_round_trip(options, count, scene, tmp_path):
    states = [network(**options) for _ in range(count)]
    main(
        [
            "import",
            "--unchecked",
            str(save(tmp_path / "a.tar", *states)),
            "--scene",
            str(scene),
            "--out",
            str(tmp_path / "run"),
        ]
    )
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "b.tar")])
    exported = torch.load(tmp_path / "b.tar", weights_only=True)
    assert exported.keys() == {"global_step", "optimizer_state_dict", *NETWORKS[:count]}
    for name, state in zip(NETWORKS, states):
        assert [(k, v.shape) for k, v in exported[name].items()] == [(k, v.shape) for k, v in state.items()]
        for key, tensor in state.items():
            if not ("outputs" in options and key.startswith("views")):
                used = slice(4 if key.startswith("output") else None)
                assert torch.equal(exported[name][key][used], tensor[used])
    optimiser = torch.optim.Adam([tensor for state in states for tensor in state.values()])
    optimiser.load_state_dict(exported["optimizer_state_dict"])
    assert optimiser.param_groups[0]["lr"] == 5e-4


def test_an_import_keeps_the_files_coordinates(scene, tmp_path):
    box = (0.0, -1.0, -1.0, 1.0, 1.0, 0.5)
    run = import_checkpoint(
        save(tmp_path / "a.tar", network()), scene, tmp_path / "run", 1.5, 7, True, box=box
    )
    assert load_scene(scene, run.config).space.scale != 1
    assert (run.space.centre, run.space.scale, run.space.near, run.space.far) == ((0, 0, 0), 1, 1.5, 7)
    assert run.space.lower + run.space.upper == pytest.approx(box)
    assert run.config.pixel_corners and run.config.fine_samples == 0


def test_a_pickle_runs_no_code(scene, tmp_path):
    class Copy:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "a.tar"), str(tmp_path / "ran"))

    with pytest.raises(UserError, match="run code"):
        import_checkpoint(save(tmp_path / "a.tar", Copy()), scene, tmp_path / "run")
    assert [file.name for file in tmp_path.iterdir()] == ["a.tar"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: None, "no network_fn_state_dict"),
        (lambda: [1], "not tensors"),
        (lambda: {}, "0 layers"),
        (lambda: network(width=128), "128"),
        (lambda: network(depth=10), "10 layers"),
        (lambda: network() | {"rgb_linear.bias": torch.full((3,), math.nan)}, "not finite"),
    ],
)
def test_other_checkpoints_are_refused(state, message, scene, tmp_path):
    with pytest.raises(UserError, match=message):
        import_checkpoint(save(tmp_path / "a.tar", state()), scene, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bad_files_and_runs_are_refused(scene, tmp_path):
    tar = save(tmp_path / "a.tar", network())
    run = import_checkpoint(tar, scene, tmp_path / "run", unchecked=True)
    with pytest.raises(UserError, match="already exists"):
        import_checkpoint(tar, scene, tmp_path / "run")
    with pytest.raises(UserError, match=r"\.tar"):
        export_checkpoint(run, tmp_path / "b.pt")
    with pytest.raises(UserError, match="--recipe paper"):
        export_checkpoint(ball_run(), tmp_path / "b.tar")
    run.model.space = ball_run().space
    with pytest.raises(UserError, match="moved or scaled"):
        export_checkpoint(run, tmp_path / "b.tar")
    tar.write_bytes(tar.read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        import_checkpoint(tar, scene, tmp_path / "other")
