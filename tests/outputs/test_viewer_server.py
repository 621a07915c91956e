"""Where the viewer listens, and whom it lets in."""

import http.client
import socket
import sys
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from fastnerf.core.errors import UserError
from fastnerf.viewer import serve
from tests.outputs.ball import ball_run
from tests.outputs.browser import open_page, other_site

viser = pytest.importorskip("viser")
LISTEN = """([url, protocol]) => new Promise(resolve => {
    const socket = new WebSocket(url, protocol);
    socket.onmessage = () => resolve("read");
    socket.onclose = () => resolve("refused");
})"""


def test_only_its_own_page_reads_the_socket():
    with (
        serve(ball_run(), port=0, training=False) as url,
        other_site() as (site, _),
        open_page(99, 99) as page,
    ):
        arguments = [url.replace("http", "ws"), f"viser-v{viser.__version__}"]
        page.goto(f"http://{site}")
        assert page.evaluate(LISTEN, arguments) == "refused"
        page.goto(url)
        assert page.evaluate(LISTEN, arguments) == "read"


def test_a_link_cannot_point_its_page_at_another_server():
    """That server could send the page a script, which would then run as the viewer's own."""
    with (
        serve(ball_run(), port=0, training=False) as url,
        other_site() as (site, paths),
        open_page(900, 99) as page,
    ):
        page.goto(f"{url}/?websocket=ws://{site}")
        assert page.url == url + "/"
        page.get_by_text("Resolution").wait_for(state="attached")
        assert not paths


@pytest.mark.parametrize(
    ("name", "status"), [("localhost:9", 200), ("[::1]:9", 200), ("rebound.test:9", 403), ("[", 403)]
)
def test_on_loopback_it_answers_only_to_local_names(name, status):
    with (
        serve(ball_run(), port=0, training=False) as url,
        closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection,
    ):
        connection.request("GET", "/", headers={"Host": name})
        assert connection.getresponse().status == status


def test_it_listens_on_loopback_until_closed(capsys):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    with socket.create_server(("127.0.0.1", 0)) as busy:
        before = listening()
        with serve(ball_run(), port=busy.getsockname()[1]) as url:
            assert listening() - before == {("127.0.0.1", urlsplit(url).port)}
        assert listening() == before
    assert not capsys.readouterr().out


def test_the_last_port_has_no_next():
    with socket.socket() as busy:
        with suppress(OSError):  # busy already
            busy.bind(("127.0.0.1", 65535))
            busy.listen()
        with pytest.raises(UserError, match="--port 65535"), serve(ball_run(), port=65535):
            pass


def test_bad_requests(monkeypatch):
    with pytest.raises(UserError, match="--port"), serve(ball_run(), port=70000):
        pass
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(UserError, match=r"pip install '\.\[viewer\]'"), serve(ball_run()):
        pass
