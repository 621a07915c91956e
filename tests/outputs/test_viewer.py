import io
import time
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image

from fastnerf.outputs import camera_paths
from fastnerf.outputs.metrics import to_bytes
from fastnerf.viewer import serve
from tests.outputs.ball import ball_run
from tests.outputs.browser import open_page

pytest.importorskip("viser")
WIDTH, HEIGHT = 900, 500
CLEAR = np.s_[:, :560]  # of the control panel


@pytest.fixture
def page():
    with open_page(WIDTH, HEIGHT) as page:
        yield page


def screenshot(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), dtype=int)[CLEAR]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def shows(page, run, cameras, index):
    """Whether the page shows that camera's view, in the right place and colours."""
    small = cameras.resized(torch.tensor([WIDTH // 10, HEIGHT // 10]))
    expected = to_bytes(run.render_view(small, index).rgb).numpy()[:, :56].astype(int)
    on = expected.min(axis=2) < 200
    assert on.sum() > 100
    return np.median(np.abs(screenshot(page)[5::10, 5::10] - expected)[on]) < 5


def test_in_a_browser(page, tmp_path):
    run, addresses = ball_run(samples=48), []
    run.folder = tmp_path
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda websocket: addresses.append(websocket.url))
    start = camera_paths.framed(
        camera_paths.tour(run.space, run.cameras["train"], 1), torch.tensor([WIDTH, HEIGHT])
    )
    with serve(run, port=0, training=False) as url:
        page.goto(url)
        eventually(lambda: shows(page, run, start, 0))

        page.get_by_text("Add keyframe").click()
        page.mouse.move(150, 250)
        page.mouse.down()
        page.mouse.move(300, 250, steps=2)
        page.mouse.up()
        eventually(lambda: not shows(page, run, start, 0))
        eventually(lambda: (screenshot(page) == screenshot(page)).all())
        page.get_by_text("Add keyframe").click()
        page.get_by_text("Save path").click()
        eventually((tmp_path / "path-1.json").exists)
        path = camera_paths.load(tmp_path / "path-1.json", run.cameras["train"])
        assert len(path) == 120
        torch.testing.assert_close(path.poses[0], start.poses[0], atol=0.01, rtol=0)
        eventually(lambda: shows(page, run, path, 119))

        page.locator("input[value=colour]:visible").click()
        page.get_by_role("option", name="depth").click()
        eventually(lambda: np.median(screenshot(page)) < 10)
        page.get_by_text("Training cameras").click()
        eventually(lambda: (np.abs(screenshot(page) - (230, 120, 20)).max(axis=2) < 40).sum() > 20)
    assert {urlsplit(a).hostname for a in addresses if a.startswith(("http", "ws"))} == {"127.0.0.1"}
