import pytest

import fastnerf
from fastnerf.scenes.builtin import write_blender


@pytest.fixture(scope="session")
def small_scene(tmp_path_factory):
    return write_blender(tmp_path_factory.mktemp("scene"), size=32, views=24)


@pytest.fixture(scope="session")
def trained(small_scene, tmp_path_factory):
    """A fast run through all its stages. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    return fastnerf.fit(small_scene, out, method="diver32", grid=32, steps=450, batch_rays=768, device="cpu")
