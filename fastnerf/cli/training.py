"""The `fit` command."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from tyro.conf import Positional

from fastnerf.config import Config


def fit(
    scene: Positional[Path | None] = None,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    view: bool = False,
    host: str = "127.0.0.1",
    port: int = 8080,
    tensorboard: bool = False,
    config: Config = Config(),  # noqa: B008 (frozen)
) -> None:
    """Train a scene, and save it as a run.

    Args:
        scene: A folder of posed images or plain photos, or a video. By default, the built-in scene.
        out: The run folder. By default a fresh one, such as runs/lego-2.
        resume: Carry on from the run's last save, or start afresh if there is none.
        overwrite: Replace the run that is in --out.
        view: Watch the training in a browser.
        host: Where --view listens; anyone who can reach it sees the scene.
        port: The port for --view.
        tensorboard: Also log curves and previews for TensorBoard.
    """
    from fastnerf.training import fit as fitting

    watch = None
    if view:
        from fastnerf.viewer import serve

        watch = partial(serve, host=host, port=port)
    fitting.fit(
        scene, out, resume=resume, overwrite=overwrite, tensorboard=tensorboard, watch=watch, **asdict(config)
    )


COMMANDS = {"fit": fit}
