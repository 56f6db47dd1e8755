"""Which files a model's name stands for, with a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest

import pumice
from pumice.text._hub import locate

COMMIT = "0123456789" * 4
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
NEEDED = ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json", *SHARDS]
REPOSITORIES = {
    "a/sharded": [*NEEDED, "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "m.gguf"],
    "a/types": ["config.json", "m-Q4_K_M.gguf", "m.F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *SPLIT],
    "a/single": ["m-Q5_0.gguf"],
    "a/pickled": ["config.json", "pytorch_model.bin"],
    "a/mamba": NEEDED,
    "a/gated": ["m.gguf"],
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path).partition("?")[0]
        repository, _, name = path.removeprefix("/api/models").removeprefix("/").partition("/resolve/")
        name = name.partition("/")[2]
        if repository not in REPOSITORIES:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif not name:
            siblings = [{"rfilename": file} for file in REPOSITORIES[repository]]
            self.reply(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode(), {})
        elif repository == "a/gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            config = {"model_type": "mamba" if repository == "a/mamba" else "llama"}
            content = json.dumps(config | {"name": name, "weight_map": dict(enumerate(SHARDS * 2))}).encode()
            self.server.downloads += [name] * (self.command == "GET")
            self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings |= {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.downloads
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "files", "last_part"),
    [
        ("a/sharded", NEEDED, COMMIT),
        ("a/single", ["m-Q5_0.gguf"], "m-Q5_0.gguf"),
        ("a/types", ["m-Q4_K_M.gguf"], "m-Q4_K_M.gguf"),
        ("a/types:f16", ["m.F16.gguf"], "m.F16.gguf"),
        ("a/types:m-BF16.gguf", ["m-BF16.gguf"], "m-BF16.gguf"),
        ("a/types:Q8_0", SPLIT, SPLIT[0]),
        (f"a/types/{SPLIT[1]}", SPLIT, SPLIT[0]),
    ],
)
def test_only_what_is_needed_is_downloaded_and_then_serves_offline(name, files, last_part, downloads, monkeypatch):
    path = locate(name)
    assert path.as_posix().endswith(last_part)
    assert locate(name) == path
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert locate(name) == path
    assert sorted(downloads) == sorted(files)


def test_the_weights_of_an_unsupported_model_are_not_downloaded(downloads):
    with pytest.raises(pumice.UnsupportedError, match="mamba"):
        locate("a/mamba")
    assert not {*SHARDS} & {*downloads}


def test_half_a_download_does_not_serve_offline(downloads, monkeypatch):
    (locate("a/sharded") / SHARDS[1]).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pumice.ModelError, match="cannot be downloaded"):
        locate("a/sharded")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("a/missing", pumice.ModelError, "neither a file or folder here nor a model"),
        ("a/gated", pumice.ModelError, "gated.*hf auth login"),
        ("a/types:Q2_K", pumice.ModelError, "0 files for Q2_K.*m-BF16.gguf, m-Q4_K_M.gguf"),
        ("a/pickled", pumice.UnsupportedError, "safetensors"),
        ("models/mistyped.gguf", pumice.ModelError, "there is no file or folder"),
        ("./a/single", pumice.ModelError, "there is no file or folder"),
        ("", pumice.ModelError, "there is no file or folder"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(name, error, message, downloads):
    with pytest.raises(error, match=message):
        locate(name)
    assert downloads == []
