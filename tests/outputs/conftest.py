import pytest

from fastnerf.scenes.builtin import write_blender


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    return write_blender(tmp_path_factory.mktemp("scenes") / "tiny", size=16, views=12)
