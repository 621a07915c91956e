import shlex
import time
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

from fastnerf.core.backend import Backend
from fastnerf.outputs import camera_paths, cropping
from fastnerf.outputs.metrics import to_bytes
from fastnerf.viewer import crop_box, keyframes, painter, serve, tab
from tests.outputs.ball import CENTRE, ball, ball_run
from tests.outputs.browser import open_page, screenshot

pytest.importorskip("viser")
WINDOW = torch.tensor([800, 600])
CLEAR = 470  # columns left of the control panel
HIDE_ALERTS = """const sheet = new CSSStyleSheet();
sheet.replaceSync("[role=alert] { display: none !important }");
document.adoptedStyleSheets = [sheet];"""


@pytest.fixture(scope="module")
def browser_page():
    with open_page(*WINDOW.tolist()) as page:
        page.add_init_script(HIDE_ALERTS)
        yield page


@pytest.fixture
def page(browser_page):
    yield browser_page
    browser_page.goto("about:blank")


def saved_run(folder, **options):
    folder.mkdir(exist_ok=True)
    return replace(ball_run(samples=24, **options), folder=folder)


def start(run):
    return camera_paths.tour(run.space, run.cameras["train"], 1)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def shows(page, run, cameras, index=0, marked=0.2):
    """Whether the page shows that camera's view, in the right place and colours."""
    small = camera_paths.framed(cameras, WINDOW).resized(WINDOW // 10)
    expected = to_bytes(run.render_view(small, index).rgb).numpy()[:, : CLEAR // 10].astype(int)
    error = np.abs(screenshot(page)[5::10, 5:CLEAR:10] - expected).max(axis=2)
    on = expected.min(axis=2) < 200
    assert on.sum() > 100
    return np.median(error[on]) < 5 and (error > 30).sum() < marked * on.sum()


def pixels_of(page, colour):
    return (np.abs(screenshot(page)[:, :CLEAR].astype(int) - colour).max(axis=2) < 40).sum()


def field(page, label):
    return page.locator(f"xpath=//*[text()='{label}']/following::*[self::input or self::textarea][1]")


def drag(page, pixels):
    page.mouse.move(20, 550)
    page.mouse.down()
    page.mouse.move(20 + pixels, 550, steps=2)
    page.mouse.up()
    eventually(lambda: (screenshot(page) == screenshot(page))[:, :CLEAR].all())


def press(page, button, note):
    page.get_by_role("button", name=button).click()
    eventually(lambda: note in field(page, "Path").input_value())


def test_a_path_is_drawn_edited_and_saved(page, tmp_path):
    run, addresses = saved_run(tmp_path / "my <b>run"), []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda websocket: addresses.append(websocket.url))
    with serve(run, port=0, training=False) as url:
        page.goto(url)
        eventually(lambda: shows(page, run, start(run)))
        press(page, "Add keyframe", "keyframes: 1")
        drag(page, 280)  # nearly half a turn
        press(page, "Add keyframe", "keyframes: 2")
        press(page, "Add keyframe", "keyframes: 3")
        press(page, "Remove", "keyframes: 2")
        field(page, "Width").fill("48")
        press(page, "Save path", "fastnerf render")
        command = shlex.split(field(page, "Path").input_value())
        assert command[2:5] == [str(run.folder), "--path", str(run.folder / "path-1.json")]
        path = camera_paths.load(run.folder / "path-1.json", run.cameras["train"])
        assert len(path) == 120 and path.sizes[0].tolist() == [48, 30]
        torch.testing.assert_close(path.poses[0], start(run).poses[0], atol=0.01, rtol=0)
        assert path.poses[0, :, 2] @ path.poses[-1, :, 2] < -0.3
        assert all(0.1 < run.render_view(path, index).opacity.mean() < 0.4 for index in range(0, 120, 20))
        page.mouse.move(100, 300)
        page.mouse.wheel(0, 1500)
        eventually(lambda: pixels_of(page, keyframes.BLUE) > 100)
        page.locator("input[value=colour]:visible").click()
        page.get_by_role("option", name="depth").click()
        eventually(lambda: np.median(screenshot(page)[:, :CLEAR]) < 10)
    assert {urlsplit(a).hostname for a in addresses if a.startswith(("http", "ws"))} == {"127.0.0.1"}


def test_tabs_are_independent_and_keyframes_outlive_the_viewer(page, tmp_path):
    run = saved_run(tmp_path)
    with pytest.raises(KeyboardInterrupt), serve(run, port=0, training=False) as url:
        page.goto(url)
        press(page, "Add keyframe", "keyframes: 1")
        with page.context.browser.new_page(viewport={"width": 700, "height": 600}) as other:
            other.goto(url, timeout=120_000)
            other.set_default_timeout(120_000)
            other.get_by_text("Training cameras").click()
            assert field(other, "Path").input_value() == "keyframes: 0"
            press(other, "Add keyframe", "keyframes: 1")
            press(other, "Clear", "keyframes: 0")
        assert field(page, "Path").input_value() == "keyframes: 1"
        assert not field(page, "Training cameras").is_checked()
        raise KeyboardInterrupt
    eventually(lambda: "has stopped" in page.inner_text("p[role=status]"))
    with serve(run, port=0, training=False) as url:
        page.goto(url)
        eventually(lambda: field(page, "Path").input_value() == "keyframes: 1")


def test_a_click_on_a_training_camera_shows_its_picture(page, tmp_path):
    run = saved_run(tmp_path)
    train, opening = run.cameras["train"], camera_paths.framed(start(run), WINDOW)
    # One more camera: in sight of the first view, rolled, and with a lens of its own.
    extra = train.select([0])
    extra.poses[0] = opening.poses[0]
    extra.poses[0, :, 3] -= 12 * opening.poses[0, :, 2] + 2 * opening.poses[0, :, 0]
    extra.poses[0, :, :2] = torch.stack([extra.poses[0, :, 1], -extra.poses[0, :, 0]], dim=1)
    extra.intrinsics[0, :2] = 40
    run.cameras["train"] = type(train)(
        *map(torch.cat, zip(train.tensors().values(), extra.tensors().values()))
    )
    opening = camera_paths.framed(start(run), WINDOW)
    with serve(run, port=0, training=False) as url:
        page.goto(url)
        page.get_by_text("Training cameras").click()
        eventually(lambda: pixels_of(page, tab.ORANGE) > 20)
        inside = extra.poses[0, :, 3] - 0.4 * extra.poses[0, :, 2]
        page.mouse.click(*camera_paths.project(opening, inside[None]).xy[0, 0].tolist())
        eventually(lambda: shows(page, run, extra))
        drag(page, 150)
        assert not shows(page, run, extra)
        assert (
            screenshot(page)[150:450, 250:CLEAR].min(axis=2) < 200
        ).mean() > 0.2  # the ball is still there


def test_training_ends_on_a_sharp_picture_and_the_next_run_takes_over(page, tmp_path):
    density = [0]
    run = saved_run(tmp_path / "first", field=lambda points: density[0] * ball(points))
    with serve(run, port=0) as url:
        page.goto(url)
        run.status = "step 7"
        eventually(lambda: page.inner_text("p[role=status]") == "step 7")
        drag(page, 0)
        density[0] = 1
    eventually(lambda: "finished" in page.inner_text("p[role=status]"))
    assert str(run.folder) in page.inner_text("p[role=status]")
    assert field(page, "Frame").input_value().startswith("384×288")
    eventually(lambda: shows(page, run, start(run)))

    second = saved_run(tmp_path / "<i>second", kind="forward")
    second.cameras["train"].intrinsics[:, :2] = 35
    with serve(second, port=urlsplit(url).port, training=False):
        page.get_by_text("<i>second").wait_for()
        eventually(lambda: shows(page, second, start(second)))


def test_the_crop_box_is_dragged_and_saved(page, tmp_path):
    run = saved_run(tmp_path)
    with serve(run, port=0, training=False) as url:
        page.goto(url)
        page.get_by_text("Crop", exact=True).click()
        eventually(lambda: cropping.saved(run) and pixels_of(page, crop_box.GREEN) > 100)
        box = cropping.saved(run)
        assert box.contains(CENTRE + 5 * torch.eye(3)).all()
        arrow = box.corners.mean(dim=0)
        arrow[0] = box.corners[0, 0] + 2  # on the lowest face's handle
        x, y = camera_paths.project(camera_paths.framed(start(run), WINDOW), arrow[None]).xy[0, 0].tolist()
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x, y - 120, steps=3)
        page.mouse.up()
        eventually(
            lambda: cropping.saved(run).corners.diff(dim=0)[0, 0] < 0.8 * box.corners.diff(dim=0)[0, 0]
        )
        page.reload()
        eventually(lambda: field(page, "Box").input_value() == str(cropping.saved(run)))
        eventually(lambda: shows(page, cropping.cropped(run, "saved"), start(run), marked=0.6))
        page.get_by_text("Crop", exact=True).click()
        eventually(lambda: cropping.saved(run) is None)


def test_queued_training_steps_do_not_count_as_drawing(monkeypatch):
    clock = SimpleNamespace(now=0.0, queued=0.04)

    def synchronize(_=None):
        clock.now, clock.queued = clock.now + clock.queued, 0

    def render_bytes(camera, _):
        synchronize()
        clock.now += camera.pixel_count / 1e7
        return torch.zeros(1)

    run = ball_run()
    run.model.backend, run.render_bytes = Backend(torch.device("cuda", 0)), render_bytes
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(painter, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    drawing = painter.Painter(run, training=True)
    drawing.draw(run.cameras["train"].select([0]), lambda: False)
    assert drawing.speed == pytest.approx(1e7)
