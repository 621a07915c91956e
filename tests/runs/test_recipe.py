"""A run records its recipe, and keeps to it."""

import json
from dataclasses import asdict

import pytest
import torch

import fastnerf
from fastnerf.models.select import model_class

SMALL = {"downscale": 40, "train_views": 2, "batch_rays": 16, "device": "cpu"}


def edit(folder, **values):
    content = json.loads((folder / "run.json").read_bytes())
    (folder / "run.json").write_text(json.dumps(content | {"recipe": content["recipe"] | values}))
    return content["recipe"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"recipe": "paper", "coarse_samples": 4, "fine_samples": 0}, {"method": "diver32", "grid": 8}],
)
def test_a_resumed_run_trains_by_the_recipe_in_its_folder(tmp_path, settings):
    run = fastnerf.fit(None, tmp_path, steps=2, **SMALL, **settings)
    before = run.model.groups()[-1].parameters
    assert edit(tmp_path, rate=0) == asdict(model_class(run.config).resolve(run.config, run.space))
    resumed = fastnerf.fit(None, tmp_path, resume=True, steps=4, **SMALL, **settings)
    assert resumed.step == 4 and edit(tmp_path)["rate"] == 0
    assert all(map(torch.equal, before, resumed.model.groups()[-1].parameters))


@pytest.mark.parametrize(
    "values", [{"rate": -1}, {"stop": None}, {"grid": 0}, {"grid": 1.5}, {"unheard_of": 1}]
)
def test_an_impossible_recipe_is_named(tmp_path, values):
    fastnerf.fit(None, tmp_path, steps=1, **SMALL)
    edit(tmp_path, **values)
    with pytest.raises(fastnerf.UserError, match=f"run.json.*{min(values)}"):
        fastnerf.load(tmp_path)
