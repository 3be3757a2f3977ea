"""The hub's API for data sets, served from folders on 127.0.0.1."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import types
from urllib.parse import unquote, urlsplit

import numpy as np

OLD, NEW = "a" * 40, "b" * 40


def write_shard(path, ids):
    """In llm.c's format."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.tobytes() + np.asarray(ids, "<u2").tobytes())


@contextlib.contextmanager
def serving(root):
    """Every repository holds `root`/COMMIT. Yields the `url`, `main`'s commit, and `fetched` and `broken` files."""
    hub = types.SimpleNamespace(main=OLD, fetched=[], broken=set())

    class Hub(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            route = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            repo, verb, revision, name = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
            folder = root / (commit := hub.main if revision in (None, "main") else revision)
            if repo.startswith("absent/") or not (folder / (name or "")).exists():
                return self.send_error(404)
            if verb == "resolve":
                body = (folder / name).read_bytes()
                if self.command == "GET" and name in hub.broken:
                    return self.send_error(400)
                hub.fetched += [name] * (self.command == "GET")
            elif verb == "tree":
                files = (file for file in (folder / name).rglob("*") if file.is_file())
                entries = ({"path": str(x.relative_to(folder)), "size": x.stat().st_size} for x in files)
                body = json.dumps([entry | {"type": "file", "oid": "0"} for entry in entries]).encode()
            else:
                body = json.dumps({"id": repo, "sha": commit}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        yield hub
        server.shutdown()
