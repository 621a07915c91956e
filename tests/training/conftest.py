import pytest

from fastnerf.scenes.builtin import write_blender


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """A small scene on disk, shared by the tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("scenes") / "toy"
    write_blender(folder, 16, 6)
    return folder
