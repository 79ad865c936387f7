"""What requant fetches through huggingface_hub, from a local stand-in for the Hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from checkpoints import gaussian
from package import python

from fixtures.tiny_gguf import write_gguf, write_shards
from fixtures.tiny_models import write_model

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the directory ROOT/NAME as the repository org/NAME."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).split("/")[1:]
        is_api = parts[0] == "api"
        _, name, *rest = parts[2:] if is_api else parts
        folder = self.server.root / name
        if not folder.is_dir():
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if not is_api:
            return self.answer(folder.joinpath(*rest[2:]).read_bytes())
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
        return self.answer(json.dumps(tree if rest[:1] == ["tree"] else info).encode())

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        about = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for key, value in (about | {"X-Repo-Commit": COMMIT} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def client(tmp_path):
    """Runs Python with an empty cache, and with tmp_path as the Hub's repositories."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        yield lambda code, fails=False, **env: python(
            f"import requant\n{code}", env=settings | env, cwd=tmp_path, code=int(fails)
        )
        server.shutdown()


def fetched(tmp_path):
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


def test_only_what_is_read_is_fetched_and_then_it_works_offline(client, tmp_path):
    write_model(repository := tmp_path / "tiny", "llama", tokenizer=True, shards=2)
    (repository / "LICENSE").write_text("Free")
    needed = {path.name for path in repository.iterdir()}
    (repository / "onnx").mkdir()
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "a.gguf", "onnx/config.json"):
        (repository / extra).write_text("unwanted")
    client("requant.convert('org/tiny', 'out')")
    assert fetched(tmp_path) == needed
    shutil.rmtree(repository)
    client("assert requant.verify('out', source='org/tiny')['tensors']", HF_HUB_OFFLINE="1")


def test_one_of_several_ggufs(client, tmp_path):
    (repository := tmp_path / "tiny").mkdir()
    write_gguf(repository / "small.gguf", {"a": gaussian(2)})
    parts = write_shards(repository / "large", [{"a": gaussian(2)}, {"b": gaussian(2)}])
    errors = client("requant.open('org/tiny')", fails=True).stderr
    assert f"`file`: {parts[0].name}, small.gguf" in errors
    code = f"print(*requant.open(requant.fetch('org/tiny', file='{parts[0].name}')).tensors)"
    assert client(code).stdout == "a b\n"
    assert fetched(tmp_path) == {part.name for part in parts}


def test_a_name_that_is_nowhere(client):
    errors = client("requant.open('org/absent')", fails=True).stderr
    assert "InputError: org/absent: no such file or directory" in errors
