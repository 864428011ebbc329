import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from quantlib_tasks.errors import Unavailable
from quantlib_tasks.models.checkpoints import resolve

from ..vision_support import configure

NAME = f"net-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"


@pytest.fixture
def fetch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield lambda: resolve(configure(f"model.url='http://127.0.0.1:{server.server_port}/{NAME}'"), False).path
        server.shutdown()


def test_only_the_file_that_its_name_promises_is_kept(fetch, tmp_path):
    (tmp_path / NAME).write_bytes(b"this domain is for sale")
    with pytest.raises(Unavailable, match="SHA-256"):
        fetch()
    assert not list((tmp_path / "cache").rglob("*.pth"))
    (tmp_path / NAME).write_bytes(b"weights")
    fetch().write_bytes(b"damaged in the cache")
    assert fetch().read_bytes() == b"weights"
