"""The real hub client against a small local hub, from each state that its cache can be in."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub.file_download
import pytest

from quantlib_tasks.errors import Unavailable
from quantlib_tasks.models.hub import snapshot

NAME, OLD, NEW = "lab/net", "a" * 40, "b" * 40
FILES = {"config.json", "vocab.txt", "model.safetensors"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, parts = self.server, urlsplit(self.path).path.strip("/").split("/")
        server.requests.append(self.path)
        if server.is_down:
            return  # hangs up
        commit = next((part for part in parts if part in (OLD, NEW)), server.main)
        contents = {name: f"{name} at {commit}".encode() for name in server.files}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in contents.items()}
        model = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in contents]}
        body = contents[parts[-1]] if "resolve" in parts else json.dumps(model).encode()
        self.send_response(200)
        for header in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": digests.get(parts[-1])}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.is_down, server.requests = OLD, False, []
        server.files = FILES | {"pytorch_model.bin", "onnx/config.json"}
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for setting in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, *setting)
        # Older clients read their own copy.
        template = "HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(huggingface_hub.file_download, template, settings[template], raising=False)
        assert huggingface_hub.hf_hub_url(NAME, "config.json").startswith(address)
        assert huggingface_hub.HfApi().endpoint == address
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def cache_singly(names):
    """As timm and transformers do."""
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_model_is_fetched_once(hub):
    assert names_in(folder := snapshot(NAME, None, weights=True)) == FILES
    hub.requests.clear()
    assert snapshot(NAME, None, weights=True) == folder and not hub.requests


@pytest.mark.parametrize("cached", [["model.safetensors"], ["config.json"], ["config.json", "model.safetensors"], None])
def test_a_partly_cached_model_is_completed_at_its_own_commit(cached, hub):
    if cached:
        cache_singly(cached)
    else:
        assert names_in(snapshot(NAME, None, weights=False)) == FILES - {"model.safetensors"}
    hub.main = NEW
    folder = snapshot(NAME, None, weights=True)
    assert {path.read_text() for path in folder.iterdir()} == {f"{name} at {OLD}" for name in FILES}
    hub.requests.clear()
    assert snapshot(NAME, None, weights=True) == folder and not hub.requests
    assert snapshot(NAME, NEW, weights=True).name == NEW


@pytest.mark.parametrize("cached", [[], ["config.json"]])
def test_older_weights_serve_where_there_are_no_safetensors(cached, hub):
    hub.files.remove("model.safetensors")
    cache_singly(cached)
    assert names_in(folder := snapshot(NAME, None, weights=True)) == {"config.json", "vocab.txt", "pytorch_model.bin"}
    hub.requests.clear()
    assert snapshot(NAME, None, weights=True) == folder and not hub.requests


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_with_no_hub_a_usable_cache_serves_after_one_try(weights, hub):
    cache_singly(cached := {"config.json", "vocab.txt", weights})
    hub.is_down = True
    hub.requests.clear()
    assert names_in(snapshot(NAME, None, weights=True)) == cached and len(hub.requests) == 1


@pytest.mark.parametrize("cached", [[], ["model.safetensors"], ["config.json"]])
def test_with_no_hub_a_partly_cached_model_is_unavailable(cached, hub):
    cache_singly(cached)
    hub.is_down = True
    with pytest.raises(Unavailable, match="Cannot fetch lab/net"):
        snapshot(NAME, None, weights=True)
