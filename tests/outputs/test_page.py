import math
import re

import pytest
import torch

from fastnerf.cli import main
from fastnerf.core.errors import UserError
from fastnerf.outputs import camera_paths, cropping, subject
from fastnerf.outputs.editing import Placed, compose
from fastnerf.outputs.metrics import psnr, to_bytes
from fastnerf.outputs.page import export_page
from fastnerf.training.fit import fit
from tests.outputs.ball import ball_run
from tests.outputs.browser import open_page, screenshot

SIZE = (64, 48)
TINY = {"grid": 12, "steps": 60, "batch_rays": 256, "device": "cpu", "precision": "fp32"}
BOX = (-1.3, -1.2, -0.7, 1.4, 1.2, 0.9)  # moves and scales the model


@pytest.fixture(scope="module")
def wide(scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / '"><img src=x onerror=alert(1)> $script é'
    return fit(scene, folder, method="diver64", box=BOX, **TINY)


def assert_shows(page, run, cameras, index=0):
    page.wait_for_selector("canvas[aria-busy=false]")
    page.evaluate("caption.hidden = true")
    expected = run.render_view(camera_paths.framed(cameras, torch.tensor(SIZE)), index)
    assert expected.rgb.std() > 0.05
    assert psnr(torch.tensor(screenshot(page)), to_bytes(expected.rgb)) > 40


def test_the_page_orbits_what_render_draws_and_asks_for_nothing(wide, tmp_path):
    main(["export", str(wide.folder), "--out", str(tmp_path / "a.html")])
    (orbit, target), requests = subject.orbit(wide, 8), []
    with open_page(*SIZE) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "a.html").as_uri())
        assert page.title() == page.inner_text("b") == wide.folder.name and not page.locator("img").count()
        assert_shows(page, wide, orbit)
        page.mouse.move(40, 10)
        page.mouse.down()
        page.mouse.move(40 - 3 / 4 * SIZE[1], 10)  # the shorter side is half a turn
        page.mouse.up()
        assert_shows(page, wide, orbit, 3)
        page.dispatch_event("canvas", "wheel", {"deltaY": -400})
        orbit.poses[..., 3] = target + math.exp(-0.5) * (orbit.poses[..., 3] - target)
        assert_shows(page, wide, orbit, 3)
    assert requests == [(tmp_path / "a.html").as_uri()]


def test_overlapping_cropped_parts_with_either_decoder(wide, scene, tmp_path):
    narrow = fit(scene, tmp_path / "narrow", method="diver32", quantize=True, **TINY)
    run = compose([wide, Placed(narrow, (0.7, 0.2, 0.3), (20, 0, 70), 0.8)], tmp_path / "both", "cpu")
    export_page(run, tmp_path / "whole.html")
    export_page(run, tmp_path / "a.html", box := (-0.1, -0.2, -0.3, 0.9, 0.4, 0.4))
    kept, whole = (
        re.findall('"features":"[^"]*"', (tmp_path / x).read_text("utf-8")) for x in ("a.html", "whole.html")
    )
    assert len("".join(kept)) < len("".join(whole))
    run = cropping.cropped(run, box)
    with open_page(*SIZE) as page:
        page.goto((tmp_path / "a.html").as_uri())
        assert_shows(page, run, subject.orbit(run, 1)[0])


def test_bad_requests(wide, tmp_path, capsys):
    with pytest.raises(UserError, match="--method diver64"):
        export_page(ball_run(), tmp_path / "a.html")
    with pytest.raises(UserError, match="Nothing"):
        export_page(wide, tmp_path / "a.html", (5, 5, 5, 6, 6, 6))
    with pytest.raises(SystemExit):
        main(["export", str(wide.folder), "--out", str(tmp_path / "a.zip")])
    assert ".html or .tar" in capsys.readouterr().err and not list(tmp_path.iterdir())
