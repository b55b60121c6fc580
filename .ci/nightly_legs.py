"""Prints our nightly's legs as a step's output, from PyTorch's build matrices in STABLE_BUILDS and NIGHTLY_BUILDS."""

import json
import os
import shlex
import sys
from typing import Any

# Each target has a kind of GPU, which is also its runner's label, and the other keys of its legs.
TARGETS: dict[str, tuple[str, dict[str, Any]]] = {
    "cuda": ("cuda", {"platform": "cuda-sm[0-9]+", "args": "--require cudnn"}),
    "rocm-aotriton": ("rocm", {"platform": "rocm-gfx[0-9a-f]+", "env": {"TORCH_ROCM_FA_PREFER_CK": "0"}}),
    "rocm-ck": ("rocm", {"platform": "rocm-gfx[0-9a-f]+-ck", "env": {"TORCH_ROCM_FA_PREFER_CK": "1"}}),
}
STABLE, NIGHTLY = (json.loads(os.environ[name])["include"] for name in ("STABLE_BUILDS", "NIGHTLY_BUILDS"))


def newest_shared_build(kind: str) -> Any:
    """Both channels get the same toolkit, so that a difference between them comes from torch."""
    nightly = {each["desired_cuda"] for each in NIGHTLY}
    shared = [each for each in STABLE if each["gpu_arch_type"] == kind and each["desired_cuda"] in nightly]
    if not shared:
        sys.exit(f"PyTorch builds its stable and its nightly wheels for no common version of {kind}")
    return max(shared, key=lambda each: [int(part) for part in each["gpu_arch_version"].split(".")])


def install_command(channel: str, build: dict[str, str]) -> str:
    toolkit, index = build["desired_cuda"], "https://download.pytorch.org/whl"
    if channel == "nightly":
        options, version = ["--pre", "--index-url", f"{index}/nightly/{toolkit}"], "nightly"
    else:
        options, version = ["--index-url", f"{index}/{toolkit}"], build["stable_version"]
    commands = (["pip", "install", "torch", *options], ["python3", ".ci/require_torch.py", version, toolkit])
    return " && ".join(map(shlex.join, commands))


legs = []
for target, (kind, keys) in TARGETS.items():
    for channel in ("stable", "nightly"):
        install = install_command(channel, newest_shared_build(kind))
        legs.append(
            {"name": f"{target}-{channel}", "runner": ["self-hosted", kind], "install": install, "shards": 4, **keys}
        )
print(f"legs={json.dumps(legs)}")
