"""`fastnerf inspect` and `fastnerf download`."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image, ImageColor

from fastnerf.cli import main
from fastnerf.core.errors import UserError
from fastnerf.outputs.inspection import COLOURS
from fastnerf.scenes import load_scene
from fastnerf.scenes.download import download
from tests.scenes.writers import Shoot, assert_is, assert_names, ring, wall


@pytest.mark.parametrize(
    ("poses", "backdrop", "space"),
    [(ring(), (0, 0, 0), "bounded"), (wall(), None, "forward"), (ring(), None, "unbounded")],
)
def test_inspect(tmp_path, capsys, poses, backdrop, space):
    root = Shoot(poses, backdrop).llff(tmp_path / "scene")
    main(["inspect", str(root), "--json", "--downscale", "2", "--draw", str(tmp_path / "rig.png")])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["layout"], facts["space"], facts["views"]) == ("llff", space, {"train": 7, "test": 2})
    assert facts["memory"]["images"] == 7 * 16 * 12 * 4
    with Image.open(tmp_path / "rig.png") as drawing:
        pixels = np.asarray(drawing, dtype=int)[50:-40]  # between the titles and the legend
    for part in ("train", "test", "bounds"):
        assert (np.abs(pixels - ImageColor.getrgb(COLOURS[part])).max(axis=2) < 60).sum() > 20


def test_inspect_in_words(capsys):
    main(["inspect"])
    assert_names(capsys.readouterr().out, "built-in", "60 train", "bounded", "alpha", "38.4 MB")


@pytest.mark.parametrize("name", ["images/000.png", "rig.txt"])
def test_inspect_refuses_a_bad_drawing_name(tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        main(["inspect", str(Shoot().ngp(tmp_path)), "--draw", str(tmp_path / name)])
    assert "--draw" in capsys.readouterr().err
    assert_is(tmp_path)


def archive(folder, *extra):
    """A zip of a scene that unpacks to its folder's name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for file in folder.rglob("*"):
            zipped.write(file, file.relative_to(folder.parent))
        for name in extra:
            zipped.writestr(name, "text")
    return buffer.getvalue()


@pytest.fixture
def hub(monkeypatch):
    """The files that a stand-in for the hub's client returns."""
    files = {}

    def fetch(repository, name, repo_type, local_dir):
        if name not in files:
            raise ConnectionError("no route")
        Path(local_dir, "scene.zip").write_bytes(files[name])
        return Path(local_dir, "scene.zip")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    return files


def test_download_through_the_real_client(tmp_path):
    body = archive(Shoot().blender(tmp_path / "source/lego"), "__MACOSX/junk")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.path == "/datasets/nerfbaselines/nerfbaselines-data/resolve/main/blender/lego.zip"
            self.send_response(200 if known else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        command = [sys.executable, "-m", "fastnerf", "download", "lego", "--data", str(tmp_path / "data")]
        result = subprocess.run(command, env=inherited | local, capture_output=True, text=True, timeout=100)
        server.shutdown()
    folder = tmp_path / "data/nerf_synthetic/lego"
    assert result.stdout.strip() == str(folder), result.stderr
    assert_names(result.stderr, "Mildenhall", "Heinzelnisse", "CC BY-NC")
    assert list(folder.parent.iterdir()) == [folder]
    assert_is(folder)


def test_download_fetches_once_and_keeps_what_is_there(tmp_path, hub):
    hub["llff/fern.zip"] = archive(Shoot(wall()).llff(tmp_path / "fern"))
    folder = download("fern", tmp_path / "data")
    assert folder == tmp_path / "data/nerf_llff_data/fern"
    assert load_scene(folder).space.kind == "forward"
    assert "Mildenhall" in (folder / "CREDIT.txt").read_text()
    hub.clear()
    assert download("fern", tmp_path / "data") == folder
    (folder / "poses_bounds.npy").unlink()
    with pytest.raises(UserError, match="Move it away"):
        download("fern", tmp_path / "data")
    assert (folder / "images/000.png").exists()


@pytest.mark.parametrize(
    ("fault", "word"),
    [("offline", "no route"), ("cut", "damaged"), ("escape", "unsafe"), ("empty", "whole scene")],
)
def test_a_failed_download_leaves_nothing(tmp_path, hub, fault, word):
    source = Shoot().blender(tmp_path / "source/lego")
    bodies = {
        "cut": archive(source)[:-99],
        "escape": archive(source, "lego/../x"),
        "empty": archive(source / "train"),
    }
    if fault in bodies:
        hub["blender/lego.zip"] = bodies[fault]
    with pytest.raises(UserError, match=word):
        download("lego", tmp_path / "data")
    assert list((tmp_path / "data/nerf_synthetic").iterdir()) == []


def test_download_lists_the_known_scenes(tmp_path, hub):
    with pytest.raises(UserError, match=r"lego.*fern"):
        download("legos", tmp_path)
