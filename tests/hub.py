"""The Hugging Face Hub, and a local stand-in for it."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.utils import filter_repo_objects

COMMIT = "1" * 40


def download(repository, *patterns):
    """As snapshot_download, which fails on a mirror that lists only branches."""
    files = filter_repo_objects(list_repo_files(repository), allow_patterns=list(patterns))
    return min(Path(hf_hub_download(repository, file)).parent for file in files)


class Hub(BaseHTTPRequestHandler):
    """Serves the directory ROOT/NAME as the repository org/NAME."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).split("/")[1:]
        is_api = parts[0] == "api"
        repository = parts[2:] if is_api else parts
        if len(repository) < 2 or not (self.server.root / repository[1]).is_dir():
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        _, name, *rest = repository
        folder = self.server.root / name
        if not is_api:
            if not (file := folder.joinpath(*rest[2:])).is_file():
                return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound"})
            return self.answer(file.read_bytes())
        if rest[:2] == ["tree", COMMIT] and not self.server.lists_commits:
            return self.answer(b"", 404)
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


@contextlib.contextmanager
def serving(root, lists_commits=True):
    """Yields the environment of a client, whose empty cache is in `root` too."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.lists_commits = root, lists_commits
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "home"),
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        server.shutdown()
