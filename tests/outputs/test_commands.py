"""The commands on real models, alone and under torchrun."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys

import imageio.v3 as iio
import numpy as np
import pytest

from fastnerf.cli import main
from fastnerf.runs import format as runs
from fastnerf.training.fit import fit

PAPER = {"recipe": "paper", "coarse_samples": 4, "fine_samples": 4}


def run_command(*arguments):
    main([str(argument) for argument in arguments])


@pytest.mark.parametrize(
    "settings", [{}, PAPER, {"method": "diver32", "grid": 8}], ids=["fast", "paper", "diver"]
)
def test_a_moved_run_needs_no_scene(settings, scene, tmp_path, capsys):
    pytest.importorskip("trimesh")
    copy = shutil.copytree(scene, tmp_path / "scene")
    fit(copy, tmp_path / "first", steps=4, batch_rays=32, downscale=2, **settings)
    shutil.rmtree(copy)
    run = (tmp_path / "first").rename(tmp_path / "moved")
    run_command("render", run, "--out", tmp_path / "a.gif", "--frames", 2, "--width", 9, "--depth")
    assert np.load(tmp_path / "a-depth.npy").shape == (2, 9, 9)
    box = ["--box", -1, -1, -1, 1, 1, 1]
    run_command("mesh", run, "--out", tmp_path / "a.ply", "--resolution", 8, "--level", 1e-4, *box)
    assert (tmp_path / "a.ply").read_bytes().startswith(b"ply")
    capsys.readouterr()
    run_command("eval", run, "--scene", scene, "--views", 2, "--json")
    assert json.loads(capsys.readouterr().out)["views"] == 2

    (run / runs.MODEL).write_bytes(b"damaged")
    with pytest.raises(SystemExit, match="1"):
        run_command("render", run, "--out", tmp_path / "b.gif")
    assert "damaged" in capsys.readouterr().err and not (tmp_path / "b.gif").exists()


def test_an_ascii_terminal(scene, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run_command("inspect", scene)
    assert b"12 train" in sys.stdout.buffer.getvalue()


def test_two_processes_give_what_one_gives(scene, tmp_path, capsys):
    run = str(tmp_path / "run")
    main(["fit", str(scene), "--out", run, "--steps", "2", "--batch-rays", "8", "--device", "cpu"])
    flags = "--seed 0 1 --coarse-samples 4 --fine-samples 4 --steps 2 --batch-rays 8 --device cpu"
    evaluating = ["eval", run, "--json", "--device", "cpu"]
    rendering = ["render", run, "--frames", "3", "--depth", "--device", "cpu", "--out"]
    commands = [
        [*rendering, str(tmp_path / "two")],  # first, so that it must join the group by itself
        ["ablate", str(scene), "--out", str(tmp_path / "sweep"), *flags.split()],
        evaluating,
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    script = f"from fastnerf.cli import main\nfor command in {commands!r}: main(command)"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | group | {"RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert first.count("seed-1") == 1 and "seed-1" not in second and "psnr" not in second

    main([*rendering, str(tmp_path / "one")])
    for name in ("0000.png", "0001.png", "0002.png", "0001-depth.png"):
        one, two = (iio.imread(tmp_path / folder / name).astype(int) for folder in ("one", "two"))
        assert np.abs(one - two).max() <= 1
    main(evaluating)
    one, two = json.loads(capsys.readouterr().out), json.loads(first[first.index("{") :])
    assert one["protocol"] == two["protocol"] and one["views"] == 3
    assert [v["psnr"] for v in two["per_view"]] == pytest.approx(
        [v["psnr"] for v in one["per_view"]], abs=0.01
    )
