"""Lists the backend that runs AOTriton's kernels from their source, in Triton's interpreter."""

import os
import re
import zlib
from dataclasses import replace
from importlib import metadata, util

import torch

from sdpa_harness.backends.library import PLAIN_CALLS, LibraryBackend
from sdpa_harness.libraries.aotriton import aotriton_attention
from sdpa_harness.libraries.aotriton.aotriton_attention import VARIABLE, source_folder

_OLDEST = (0, 10)


def _release() -> tuple[int, ...]:
    """Returns the version in the checkout's CMakeLists.txt, or nothing if there is none."""
    files = [each / "CMakeLists.txt" for each in folder.parents] if (folder := source_folder()) else []
    found = (re.findall(r"set\(AOTRITON_VERSION_\w+_INT (\d+)\)", file.read_text()) for file in files if file.is_file())
    return tuple(map(int, next(filter(None, found), ())))


class _Aotriton(LibraryBackend):
    always_interprets = True

    def why_unavailable(self, device: torch.device) -> str | None:
        if not os.environ.get(VARIABLE):
            return f"needs {VARIABLE}, the folder of a checkout of ROCm/aotriton"
        if not _release():
            return f"{VARIABLE} names {os.environ[VARIABLE]}, which is no checkout of ROCm/aotriton"
        if _release() < _OLDEST:
            return "needs a checkout of 0.10b or later"
        if not (util.find_spec("triton") and metadata.version("triton").startswith("3.9.")):
            return "needs Triton 3.9's interpreter: pip install 'triton==3.9.*'"
        return None

    def details(self) -> dict[str, str]:
        """The checksum tells commits of one release apart, so that their runs are neither merged nor resumed."""
        if not (folder := source_folder()) or not _release():
            return {}
        checksum = zlib.crc32(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")) if file.is_file()))
        return {"aotriton": ".".join(map(str, _release())), "aotriton_source": f"{checksum:08x}"}


BACKENDS = [
    _Aotriton(
        "aotriton",
        "torch's attention on ROCm, from AOTriton's source",
        f"{aotriton_attention.__name__}:attention",
        replace(PLAIN_CALLS, dtypes=("fp16", "bf16", "fp32"), gradients=True),
        packages=("triton",),
    )
]
