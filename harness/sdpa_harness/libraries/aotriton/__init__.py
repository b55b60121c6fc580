"""The backend that runs AOTriton's kernels from their source, in Triton's interpreter."""

import os
import re
import zlib
from dataclasses import replace
from importlib import metadata, util

import torch

from sdpa_harness.backends.spec import BASIC_SUPPORT
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.libraries.aotriton.aotriton_attention import VARIABLE, source_folder


def _release() -> tuple[int, ...]:
    """Returns the version in the checkout's CMakeLists.txt, or nothing if there is none."""
    folder = source_folder()
    for parent in folder.parents if folder else ():
        file = parent / "CMakeLists.txt"
        if file.is_file() and (numbers := re.findall(r"set\(AOTRITON_VERSION_\w+_INT (\d+)\)", file.read_text())):
            return tuple(map(int, numbers))
    return ()


def _why_unusable(device: torch.device) -> str | None:
    if not os.environ.get(VARIABLE):
        return f"needs {VARIABLE}, the folder of a checkout of ROCm/aotriton"
    if not _release():
        return f"{VARIABLE} names {os.environ[VARIABLE]}, which is no checkout of ROCm/aotriton"
    if _release() < (0, 10):
        return "needs a checkout of 0.10b or later"
    if not (util.find_spec("triton") and metadata.version("triton").startswith("3.9.")):
        return "needs Triton 3.9's interpreter: pip install 'triton==3.9.*'"
    return None


def _details() -> dict[str, str]:
    """Returns the version and a source checksum, so that runs of different commits are neither merged nor resumed."""
    if not (folder := source_folder()) or not _release():
        return {}
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")) if file.is_file()))
    return {"aotriton": ".".join(map(str, _release())), "aotriton_source": f"{checksum:08x}"}


BACKENDS = [
    LibraryBackend(
        "aotriton",
        "torch's attention on ROCm, from AOTriton's source",
        f"{__name__}.aotriton_attention:attention",
        replace(BASIC_SUPPORT, dtypes=("fp16", "bf16", "fp32"), gradients=True),
        packages=("triton",),
        why_unusable=_why_unusable,
        details=_details,
        kernel_name=lambda device: "triton-interpreter",
        always_interprets=True,
    )
]
