from tests.training.conftest import interrupt, run, scene, trained  # noqa: F401
