"""The `fit` command and the Python interface, as users call them."""

import subprocess
import sys

import imageio.v3 as iio
import numpy as np
import pytest
import torch

import fastnerf
from fastnerf.cli import main


def test_the_built_in_scene_leaves_a_picture_and_plain_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["fit", "--seconds", "0.2", "--downscale", "20", "--batch-rays", "32"])
    printed = capsys.readouterr().err
    assert iio.imread("runs/builtin/preview.png").shape == (20, 40, 3)
    assert "rays/s" in printed and "Held-out view" in printed and "\x1b" not in printed
    assert fastnerf.load("runs/builtin").seconds >= 0.2


def test_ablation_flags_shape_the_model(scene, tmp_path):
    flags = "--recipe paper --pos-freqs 0 --no-view-dirs --coarse-samples 8 --fine-samples 0 --train-views 2"
    main(["fit", str(scene), "--out", str(tmp_path), "--steps", "1", "--batch-rays", "8", *flags.split()])
    run = fastnerf.load(tmp_path)
    (network,) = run.model.networks
    assert network.weights["0"].shape == (3, 256) and "view" not in network.weights
    assert len(run.cameras["train"]) == 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--pos-freqs 17", "--pos-freqs"),
        ("--steps 0", "--steps"),
        ("--seconds nan", "--seconds"),
        ("--batch-rays -1", "--batch-rays"),
        ("--device tpu", "--device"),
        ("--device cuda:99", "cuda:99"),
        ("--fine-samples 0", "--recipe paper"),
        ("--grid 64", "--method diver"),
        ("--box 1 1 1 0 2 2", "--box"),
        ("--resume --overwrite", "needs an --out"),
        ("data/nerf_synthetic/lego", "fastnerf download lego"),
    ],
)
def test_bad_input_gets_one_error_and_leaves_nothing(flags, named, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(["fit", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1 and named in line
    assert not list(tmp_path.glob("runs/*"))


def test_render_rays(scene, tmp_path):
    state = torch.get_rng_state()
    run = fastnerf.fit(scene, tmp_path, steps=2, batch_rays=16, precision="fp32")
    assert torch.equal(torch.get_rng_state(), state)
    directions = np.array([[[0, 0, -1.0], [0, 0, -2]], [[0, 0, 1], [1, 0, 0]]])
    rgb, depth, opacity = run.render_rays([0, 0, 4], directions)
    assert rgb.shape == (2, 2, 3) and opacity[0, 0] > 0.1
    torch.testing.assert_close(rgb[0, 0], rgb[0, 1])
    torch.testing.assert_close(depth[0, 0], 2 * depth[0, 1])
    assert (rgb[1] == 1).all() and (depth[1] == 0).all() and (opacity[1] == 0).all()
    assert run.render_rays(torch.zeros(0, 3), torch.zeros(0, 3)).rgb.shape == (0, 3)
    for bad in ([0, 0, 0], [0, np.nan, 1], [1, 1]):
        with pytest.raises(fastnerf.UserError):
            run.render_rays([0, 0, 4], bad)


def test_help_needs_no_torch_and_training_no_triton(scene, tmp_path):
    code = f"""
import sys
sys.modules["triton"] = None
import fastnerf.cli
assert "torch" not in sys.modules and "numpy" not in sys.modules
fastnerf.fit({str(scene)!r}, {str(tmp_path)!r}, steps=1, batch_rays=8)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert fastnerf.load(tmp_path).step == 1
