"""The adapter, called as nerfbaselines calls it."""

import pkgutil
import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fastnerf
from fastnerf.baselines.methods import Diver, Nerf
from fastnerf.scenes import builtin

SIDE = 16


def camera(pose):
    """In OpenCV's axes. Takes one pose or several."""
    lens = np.float32([builtin.FOCAL * SIDE] * 2 + [SIDE / 2] * 2)
    poses = np.float32(pose) * np.float32([1, -1, -1, 1])
    lenses = np.broadcast_to(lens, (*poses.shape[:-2], 4))
    return SimpleNamespace(poses=poses, intrinsics=lenses, image_sizes=np.int32([SIDE, SIDE]))


@pytest.mark.parametrize(("method", "settings"), [(Nerf, {}), (Diver, {"grid": "32", "method": "diver32"})])
def test_it_learns_saves_and_loads(method, settings, tmp_path):
    poses, held_out = builtin.poses("train", 16), builtin.poses("test", 1)[0]
    dataset = {
        "cameras": camera(poses),
        "images": [builtin.Traced(pose).bytes((SIDE, SIDE)) for pose in poses],
        "metadata": {"background_color": np.uint8([255] * 3)},
    }
    model = method(train_dataset=dataset, config_overrides={"steps": "150", "batch_rays": "128"} | settings)
    for step in range(model.get_info()["num_iterations"]):
        model.train_iteration(step)
    picture, rgba = model.render(camera(held_out))["color"], builtin.Traced(held_out).floats((SIDE, SIDE))
    truth = rgba[..., :3] + 1 - rgba[..., 3:]
    assert ((picture - truth) ** 2).mean() < 0.6 * ((picture[::-1] - truth) ** 2).mean()

    model.save(str(tmp_path))
    loaded = method(checkpoint=str(tmp_path))
    assert loaded.get_info()["loaded_step"] == fastnerf.load(tmp_path).step == 150
    assert np.array_equal(loaded.render(camera(held_out))["color"], picture)
    with pytest.raises(fastnerf.UserError, match="steps"):
        method(train_dataset=dataset, config_overrides={"seconds": "5"})


def test_the_entry_point_registers_both_classes(monkeypatch):
    specs, project = [], tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    monkeypatch.setitem(sys.modules, "nerfbaselines", SimpleNamespace(register=specs.append))
    runpy.run_module(project["entry-points"]["nerfbaselines.specs"]["fastnerf"])
    assert {spec["id"]: pkgutil.resolve_name(spec["method_class"]) for spec in specs} == {
        method.get_method_info()["method_id"]: method for method in (Nerf, Diver)
    }
