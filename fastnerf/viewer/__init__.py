"""A browser viewer, on viser. Each tab has its own controls, and one thread draws for all."""

import contextlib
import logging
import shlex
import time
from collections.abc import Iterator

from fastnerf.runs.run import Run
from fastnerf.viewer.painter import Painter
from fastnerf.viewer.server import running
from fastnerf.viewer.stage import Stage
from fastnerf.viewer.tab import Tab

log = logging.getLogger(__name__)
DELIVERY_SECONDS = 0.5  # for the last messages; viser does not say when they have left


def view(run: Run, host: str = "127.0.0.1", port: int = 8080) -> None:
    """Serve the viewer until interrupted."""
    with contextlib.suppress(KeyboardInterrupt), serve(run, host, port, training=False):
        while True:
            time.sleep(3600)


@contextlib.contextmanager
def serve(run: Run, host: str = "127.0.0.1", port: int = 8080, training: bool = True) -> Iterator[str]:
    """Serve the viewer in the background, and yield its address. A busy port gives way to the next.

    With `training`, still views are redrawn now and then to follow the model, and at full size at the end.
    """
    stage = Stage(run)
    painter = Painter(run, training)
    with running(host, port) as (server, url):
        server.gui.configure_theme(show_share_button=False, show_logo=False)
        server.gui.set_panel_label(run.name)
        server.scene.set_up_direction(run.space.up)
        stage.aim(server.initial_camera, stage.start)  # where "Reset View" goes

        # viser runs coroutines one at a time and in order, so no callback needs a lock.
        @server.on_client_connect
        async def _(client: object) -> None:
            painter.tabs = [*painter.tabs, Tab(client, stage)]

        @server.on_client_disconnect
        async def _(client: object) -> None:
            for tab in painter.tabs:
                if tab.client is client:
                    tab.keyframes.release()
            painter.tabs = [tab for tab in painter.tabs if tab.client is not client]

        log.info("Viewer at %s", url)
        ending = "Training has stopped" if training else "The viewer has stopped"
        try:
            with painter.running():
                yield url
            if training:
                painter.finish()
                ending = "Training has finished"
        finally:
            command = run.folder and shlex.join(["fastnerf", "view", str(run.folder)])
            for tab in painter.tabs:
                tab.say_goodbye(ending, f"To look again: {command}" if command else "")
            time.sleep(DELIVERY_SECONDS if painter.tabs else 0)
