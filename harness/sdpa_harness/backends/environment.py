"""Declares the documented arithmetic of platforms, by which every kernel on them is judged.

Applies the environment variables that choose torch's GPU kernels, and refuses one that would have no effect.

Describes the environment that a run records: whatever can change a kernel's answer.
"""

import functools
import os
import platform
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.backends.switches import MATMUL_SWITCHES
from sdpa_harness.devices import device_module
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import FLASH_VARIABLE, STAND_IN, Environment


@dataclass(frozen=True)
class Arithmetic:
    platforms: str  # This regular expression matches their names.
    convention: str
    words: str


# docs/gpus.md gives the sources.
_DOCUMENTED = (
    Arithmetic(r"rocm-gfx90a(-.*)?", "flushes_fp16", "the matrix units flush fp16 subnormals to zero"),
    Arithmetic(r"rocm-gfx9\w+-ck(-.*)?", "truncates_bf16", "Composable Kernel truncates to bf16"),
)


def arithmetic_of(platform: str) -> list[Arithmetic]:
    return [each for each in _DOCUMENTED if re.fullmatch(each.platforms, platform)]


def on_platform(conventions: Conventions, platform: str) -> Conventions:
    return replace(conventions, **{each.convention: True for each in arithmetic_of(platform)})  # type: ignore[arg-type]


def uses_ck() -> bool:
    """Returns whether ROCm uses CK. Older releases lack both functions, and some prefer CK in a build without it."""
    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    is_built = getattr(torch.backends.cuda, "is_ck_sdpa_available", lambda: True)
    return bool(preferred and preferred().name.lower() == "ck" and is_built())


@functools.cache
def activate_chosen_flash(device: torch.device) -> None:
    """Each worker does this once, since torch has no variable of its own for FA3 and FA4."""
    if device.type != "cuda" or not (name := os.environ.get(FLASH_VARIABLE)):
        return
    if not hasattr(torch.nn.attention, "activate_flash_attention_impl"):
        raise UsageError(f"{FLASH_VARIABLE}={name} needs torch 2.10 or later, and this is {torch.__version__}")
    try:
        torch.nn.attention.activate_flash_attention_impl(name)
    except Exception as error:  # It imports another package, which may raise anything.
        raise UsageError(f"{FLASH_VARIABLE}={name} cannot be used here ({one_line(error)})") from None


def require_chosen_kernels(device: torch.device) -> None:
    """Raises UsageError for a choice that this GPU cannot follow. torch would only warn, or raise in every call."""
    if device.type != "cuda":
        return
    if os.environ.get("TORCH_ROCM_FA_PREFER_CK") == "1" and torch.version.hip and not uses_ck():
        raise UsageError(
            "TORCH_ROCM_FA_PREFER_CK=1 asks for CK, but this build of torch has none for this GPU, and would run"
            " AOTriton; unset it, or install a build with CK"
        )
    if name := os.environ.get(FLASH_VARIABLE):
        plain = torch.zeros(1, 2, 128, 64, dtype=torch.float16, device=device)
        try:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                F.scaled_dot_product_attention(plain, plain, plain)
        except Exception as error:
            raise UsageError(f"{FLASH_VARIABLE}={name} cannot be used here ({one_line(error)})") from None


_VARIABLES = re.compile(
    r"TORCH_(ROCM|CUDNN|ALLOW_TF32|BLAS)\w*|NVIDIA_TF32_OVERRIDE|HSA_OVERRIDE_GFX_VERSION|CUBLAS_WORKSPACE_CONFIG"
    rf"|{FLASH_VARIABLE}|PYTORCH_NO_CUDA_MEMORY_CACHING|FLASH_ATTENTION_TRITON_AMD_ENABLE"
    r"|ATEN_CPU_CAPABILITY|(ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)|MKL_(CBWR|ENABLE_INSTRUCTIONS)"
)


def describe_environment(device: torch.device) -> Environment:
    details = {"python": platform.python_version(), "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    if device.type == "cpu":
        name = f"cpu-{platform.machine()}-{details['cpu_capability']}"
        details["cpu"] = _first_match(r"model name\s*: (.*)", "/proc/cpuinfo") or platform.processor()
    elif device.type == "cuda":
        name, gpu_details = _describe_gpu(torch.cuda.get_device_properties(device))
        details |= gpu_details | {"arithmetic": "; ".join(each.words for each in arithmetic_of(name))}
    else:
        details["gpu"] = _chip(device)
        name = "-".join([device.type, *re.findall(r"[^\W_]+", re.sub(r"\((R|TM)\)", "", details["gpu"]))])
    return Environment(
        platform=name.lower().replace(" ", ""),
        device=str(device),
        torch=str(torch.__version__),
        torch_commit=torch.version.git_version if re.fullmatch("[0-9a-f]+", torch.version.git_version) else None,
        details={fact: value for fact, value in (details | _switches(device)).items() if value},
    )


def with_platforms_arithmetic(conventions: Conventions, device: torch.device) -> Conventions:
    if device.type != "cuda" or not torch.version.hip:  # Only ROCm has any, and naming a platform takes time.
        return conventions
    return on_platform(conventions, _rocm_platform(torch.cuda.get_device_properties(device)))


def _rocm_platform(gpu: Any) -> str:
    return f"rocm-{gpu.gcnArchName.split(':')[0]}" + "-ck" * uses_ck()


def _describe_gpu(gpu: Any) -> tuple[str, dict[str, str]]:
    if torch.version.hip:
        name = _rocm_platform(gpu)
        details = {"gpu": gpu.name, "hip": torch.version.hip, "kernels": "CK" if uses_ck() else _aotriton()}
        details["driver"] = _first_match(r"(.+)", "/sys/module/amdgpu/version")
    else:
        name = f"cuda-sm{gpu.major}{gpu.minor}"
        details = {"gpu": gpu.name, "cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        details["driver"] = _first_match(r"\s(\d+\.[\d.]+)\s", "/proc/driver/nvidia/version")
    implementation = getattr(torch.nn.attention, "current_flash_attention_impl", None)  # Older releases lack it.
    if implementation and implementation():
        name += f"-{implementation()}"
    return name + (f"-{STAND_IN}" if f"({STAND_IN})" in gpu.name else ""), details


def _chip(device: torch.device) -> str:
    """Returns the accelerator's model name, or "" if it does not tell."""
    if device.type != "mps":
        return str(getattr(device_module(device.type), "get_device_name", lambda _: "")(device.index))
    if hasattr(torch.backends.mps, "get_name"):
        return torch.backends.mps.get_name()
    return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()


def _aotriton() -> str:
    """Returns "AOTriton" with its version, which only the bundled library's file name tells, in some builds."""
    libraries = (Path(torch.__file__).parent / "lib").glob("libaotriton*.so.*")
    return " ".join(["AOTriton", *sorted({path.name.partition(".so.")[2] for path in libraries})])


def _switches(device: torch.device) -> dict[str, str]:
    cuda = torch.backends.cuda
    switches: dict[str, object] = {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        # Before torch 2.5 there was no switch, and MATH always computed in half precision.
        "math_in_half": getattr(cuda, "fp16_bf16_reduction_math_sdp_allowed", lambda: True)(),
    }
    switches["fp32_matmul"], matmul = _float32_matmul(device), cuda.matmul
    if device.type == "cuda":
        switches |= {name: getattr(matmul, name) for name in MATMUL_SWITCHES}
    switches |= {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}
    return {name: str(value) for name, value in switches.items()}


def _float32_matmul(device: torch.device) -> str:
    matmul = torch.backends.cuda.matmul if device.type == "cuda" else getattr(torch.backends.mkldnn, "matmul", None)
    # The older getter raises once the newer setter has been used.
    precision = getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    return "ieee" if precision in ("none", "highest") else precision


def float32_matmul_format(device: torch.device) -> str | None:
    """Returns the coarser format in which torch is allowed to multiply float32 matrices, or None."""
    return {"ieee": None, "high": "tf32", "medium": "bf16"}.get(setting := _float32_matmul(device), setting)


def _first_match(pattern: str, file: str) -> str:
    match = Path(file).exists() and re.search(pattern, Path(file).read_text())
    return match[1] if match else ""
