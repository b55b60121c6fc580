"""One private repository on loopback: the REST endpoints that we call, fetching over HTTP, and artifacts' storage."""

import base64
import contextlib
import io
import itertools
import json
import re
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

BOT = "github-actions[bot]"
HOME = {"id": 1, "full_name": "team/kernels", "owner": {"login": "team"}}
FORK = {"id": 2, "full_name": "stranger/kernels", "owner": {"login": "stranger"}}
PAGE_SIZE = 2  # Nearly every list then has several pages.


class MockGitHub:
    def __init__(self, git_folder):
        self.git_folder, self.ids = git_folder, itertools.count(100)
        self.tokens, self.pulls, self.comments, self.artifacts, self.archives = {}, {}, [], [], {}
        self.before_next_post = None  # A test sets this to let another job act at that moment.

    @contextlib.contextmanager
    def serving(self):
        with _serve(self._api) as self.url, _serve(self._storage) as self._storage_url:
            yield self

    def token(self, permissions):
        token = f"secret-token-{next(self.ids)}"
        self.tokens[token] = permissions
        return token

    def add_comment(self, number, body, author=BOT):
        self.comments.append({"id": next(self.ids), "number": number, "body": body, "user": {"login": author}})
        return self.comments[-1]

    def add_artifact(self, run, name, files):
        """`run` has the keys of an artifact's `workflow_run`, and `files` maps a path to its bytes."""
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        number = next(self.ids)
        self.archives[number] = packed.getvalue()
        artifact = {"id": number, "name": name, "size_in_bytes": packed.tell(), "expired": False, "workflow_run": run}
        self.artifacts.append(artifact | {"created_at": f"2026-01-01T00:00:00.{number:06}Z"})
        return self.artifacts[-1]

    def files(self, artifact):
        with zipfile.ZipFile(io.BytesIO(self.archives[artifact["id"]])) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def _storage(self, method, path, query, headers, body):
        if "Authorization" in headers:
            return 400, {}, {"message": "the storage must not get the token"}
        return 200, {}, self.archives[int(path[1:])]

    def _api(self, method, path, query, headers, body):
        if not path.startswith("/repos/"):
            return self._git(path, headers, body)
        path = path.removeprefix(f"/repos/{HOME['full_name']}/")
        permissions = self.tokens.get(headers.get("Authorization", "").removeprefix("Bearer "))
        if permissions is None:
            return 401, {}, {"message": "Bad credentials"}
        granted = permissions.get("actions" if path.startswith("actions/") else "pull-requests")
        if granted != "write" and (granted, method) != ("read", "GET"):
            return 403, {}, {"message": "Resource not accessible by integration"}
        number = int(found[0]) if (found := re.search(r"\d+", path)) else None
        text = json.loads(body)["body"] if body else ""
        if len(text) > 65536:
            return 422, {}, {"message": "Body is too long"}
        comment = next((each for each in self.comments if each["id"] == number), None)
        match method, re.sub(r"\d+", "N", path):
            case "GET", "pulls":
                return _page([each for each in self.pulls.values() if each["head"]["label"] == query["head"]], query)
            case "GET", "issues/N/comments":
                return _page([each for each in self.comments if each["number"] == number], query)
            case "POST", "issues/N/comments":
                interruption, self.before_next_post = self.before_next_post, None
                if interruption:
                    interruption()
                return 201, {}, self.add_comment(number, text)
            case "PATCH", "issues/comments/N" if comment:
                comment["body"] = text
                return 200, {}, comment
            case "DELETE", "issues/comments/N" if comment:
                self.comments.remove(comment)
                return 204, {}, b""
            case "GET", "actions/runs/N/artifacts":
                own = [each for each in self.artifacts if each["workflow_run"]["id"] == number]
                return _page(own[::-1], query, "artifacts")
            case "GET", "actions/artifacts":
                named = [each for each in self.artifacts if each["name"] == query["name"]]
                return _page(named[::-1], query, "artifacts")
            case "GET", "actions/artifacts/N/zip":
                return 302, {"Location": f"{self._storage_url}/{number}"}, b""
        return 404, {}, {"message": "Not Found"}

    def _git(self, path, headers, body):
        sent = headers.get_all("Authorization", [])
        if len(sent) > 1:
            return 400, {}, b"Duplicate header: Authorization"
        token = base64.b64decode(sent[0].split()[1]).decode().partition(":")[2] if sent else None
        if "contents" not in self.tokens.get(token, {}):
            return 404, {}, b"Repository not found"
        command = ["git", "-c", "uploadpack.allowAnySHA1InWant=true", "upload-pack", "--stateless-rpc"]
        if path.endswith("/info/refs"):
            refs = subprocess.check_output([*command, "--advertise-refs", self.git_folder])
            kind, answer = "advertisement", b"001e# service=git-upload-pack\n0000" + refs
        else:
            kind, answer = "result", subprocess.check_output([*command, self.git_folder], input=body)
        return 200, {"Content-Type": f"application/x-git-upload-pack-{kind}"}, answer


def _page(items, query, key=None):
    end = int(query.get("page", 1)) * PAGE_SIZE
    headers = {"Link": f'<?page={end // PAGE_SIZE + 1}>; rel="next"'} if end < len(items) else {}
    shown = items[end - PAGE_SIZE : end]
    return 200, headers, {key: shown, "total_count": len(items)} if key else shown


@contextlib.contextmanager
def _serve(answer):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = answer(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
