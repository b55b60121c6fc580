"""Calls GitHub's REST API for this repository, and unpacks artifacts, which a fork may have written."""

import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.results.files import MEGABYTE

MAX_ARTIFACT_BYTES = 1024 * MEGABYTE  # The limit applies to an artifact both packed and unpacked.
PLAIN_NAME = "[A-Za-z0-9][A-Za-z0-9._-]*"
Json = dict[str, Any]


class GitHub:
    def __init__(self) -> None:
        self._root = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}"
        self._session = requests.Session()
        self._session.auth = _authorize  # requests drops the header when a download is redirected to another host.
        retry = Retry(3, backoff_factor=1, status_forcelist=(500, 502, 503, 504), raise_on_status=False)
        retry = retry.new(allowed_methods=("GET", "PATCH", "DELETE"))  # A POST that is repeated could comment twice.
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            response = self._session.request(method, f"{self._root}/{path}", timeout=60, **options)
        except requests.RequestException as error:
            raise HarnessError(f"{method} {path} did not reach GitHub: {type(error).__name__}") from None
        if response.ok or (method == "DELETE" and response.status_code == HTTPStatus.NOT_FOUND):
            return response
        message = f"GitHub answered {method} {path} with {response.status_code}: {response.text[:200]}"
        if "not accessible by integration" in response.text:
            permission = "actions: read" if path.startswith("actions/") else "pull-requests: write"
            message += f". The job needs the permission `{permission}`"
        raise HarnessError(message)

    def items(self, path: str, key: str | None = None, **query: str) -> Iterator[Json]:
        """Yields the items of all pages of a list. Some answers hold their list under a key."""
        page = 1
        while True:
            response = self.request("GET", path, params={**query, "per_page": 100, "page": page})
            yield from response.json()[key] if key else response.json()
            if "next" not in response.links:
                return
            page += 1

    def artifacts(self, run_id: int | str) -> dict[str, Json]:
        """Returns a workflow run's artifacts by name. After a re-run a name can repeat, and the newest counts."""
        found = self.items(f"actions/runs/{run_id}/artifacts", "artifacts")
        return {each["name"]: each for each in sorted(found, key=lambda each: each["created_at"])}

    def download(self, artifact: Json, folder: Path, names: Collection[str]) -> Path:
        """Unpacks only the files of these names, at the artifact's top or one folder below it."""
        _require_size(artifact["size_in_bytes"])
        wanted = re.compile(f"({PLAIN_NAME}/)?({'|'.join(map(re.escape, names))})")
        try:
            with tempfile.TemporaryFile() as file:
                response = self.request("GET", f"actions/artifacts/{artifact['id']}/zip", stream=True)
                file.writelines(response.iter_content(MEGABYTE))
                with zipfile.ZipFile(file) as archive:
                    members = [each for each in archive.infolist() if wanted.fullmatch(each.filename)]
                    _require_size(sum(each.file_size for each in members))
                    archive.extractall(folder, members)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"its artifact cannot be unpacked: {error}") from None
        return folder


def _authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {os.environ['GITHUB_TOKEN']}"
    return request


def _require_size(size: int) -> None:
    if size > MAX_ARTIFACT_BYTES:
        raise UsageError(f"its artifact is larger than the limit of {MAX_ARTIFACT_BYTES // MEGABYTE} MB")
