"""Describes the platform, versions and settings that can change a kernel's results, and applies kernel choices."""

import functools
import os
import platform
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.backends.process_state import MATMUL_SWITCHES
from sdpa_harness.devices import device_module
from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import FLASH_VARIABLE, STAND_IN, Environment

# Each row has a pattern of platform names, the Conventions flag that is true for every kernel there, and the reason.
# docs/gpus.md gives the sources.
_ARITHMETIC = (
    (r"rocm-gfx90a(-.*)?", "flushes_fp16", "the matrix units flush fp16 subnormals to zero"),
    (r"rocm-gfx9\w+-ck(-.*)?", "truncates_bf16", "Composable Kernel truncates to bf16"),
)
_VARIABLES = re.compile(
    r"TORCH_(ROCM|CUDNN|ALLOW_TF32|BLAS)\w*|NVIDIA_TF32_OVERRIDE|HSA_OVERRIDE_GFX_VERSION|CUBLAS_WORKSPACE_CONFIG"
    rf"|{FLASH_VARIABLE}|PYTORCH_NO_CUDA_MEMORY_CACHING|FLASH_ATTENTION_TRITON_AMD_ENABLE"
    r"|ATEN_CPU_CAPABILITY|(ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)|MKL_(CBWR|ENABLE_INSTRUCTIONS)"
)


def uses_ck() -> bool:
    """Returns whether ROCm uses Composable Kernel. Old releases lack these functions, or prefer an unbuilt CK."""
    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    is_built = getattr(torch.backends.cuda, "is_ck_sdpa_available", lambda: True)
    return bool(preferred and preferred().name.lower() == "ck" and is_built())


@functools.cache
def activate_chosen_flash(device: torch.device) -> None:
    """Switches torch to FlashAttention 3 or 4 if our environment variable asks for it. torch has no such variable."""
    if device.type != "cuda" or not (name := os.environ.get(FLASH_VARIABLE)):
        return
    if not hasattr(torch.nn.attention, "activate_flash_attention_impl"):
        raise UsageError(f"{FLASH_VARIABLE}={name} needs torch 2.10 or later, and this is {torch.__version__}")
    try:
        torch.nn.attention.activate_flash_attention_impl(name)
    except Exception as error:  # Activation imports another package, which may raise anything.
        raise UsageError(f"{FLASH_VARIABLE}={name} cannot be used here ({one_line(error)})") from None


def require_chosen_kernels(device: torch.device) -> None:
    """Raises UsageError if an environment variable selects kernels that this GPU cannot run.

    torch itself would only warn, or would raise in every call.
    """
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


def describe_environment(device: torch.device) -> Environment:
    details = {"python": platform.python_version(), "cpu_capability": torch.backends.cpu.get_cpu_capability()}
    if device.type == "cpu":
        name = f"cpu-{platform.machine()}-{details['cpu_capability']}"
        details["cpu"] = _first_match(r"model name\s*: (.*)", "/proc/cpuinfo") or platform.processor()
    elif device.type == "cuda":
        name, gpu_details = _describe_gpu(torch.cuda.get_device_properties(device))
        details |= gpu_details | {"arithmetic": "; ".join(_arithmetic_of(name).values())}
    else:
        details["gpu"] = _device_name(device)
        name = "-".join([device.type, *re.findall(r"[^\W_]+", re.sub(r"\((R|TM)\)", "", details["gpu"]))])
    return Environment(
        platform=name.lower().replace(" ", ""),
        device=str(device),
        torch=str(torch.__version__),
        torch_commit=torch.version.git_version if re.fullmatch("[0-9a-f]+", torch.version.git_version) else None,
        details={fact: value for fact, value in (details | _switches(device)).items() if value},
    )


def with_platform_rounding(conventions: Conventions, device: torch.device) -> Conventions:
    """Adds the rounding behaviour that all kernels on this platform share, such as flushing fp16 subnormals."""
    if device.type != "cuda" or not torch.version.hip:  # Only ROCm has such behaviour, and querying a GPU takes time.
        return conventions
    arithmetic = _arithmetic_of(_rocm_platform(torch.cuda.get_device_properties(device)))
    return replace(conventions, **dict.fromkeys(arithmetic, True))  # type: ignore[arg-type]


def _arithmetic_of(platform_name: str) -> dict[str, str]:
    return {name: text for pattern, name, text in _ARITHMETIC if re.fullmatch(pattern, platform_name)}


def _rocm_platform(gpu: Any) -> str:
    return f"rocm-{gpu.gcnArchName.split(':')[0]}" + ("-ck" if uses_ck() else "")


def _describe_gpu(gpu: Any) -> tuple[str, dict[str, str]]:
    if torch.version.hip:
        name = _rocm_platform(gpu)
        details = {"gpu": gpu.name, "hip": torch.version.hip, "kernels": "CK" if uses_ck() else _aotriton_version()}
        details["driver"] = _first_match(r"(.+)", "/sys/module/amdgpu/version")
    else:
        name = f"cuda-sm{gpu.major}{gpu.minor}"
        details = {"gpu": gpu.name, "cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        details["driver"] = _first_match(r"\s(\d+\.[\d.]+)\s", "/proc/driver/nvidia/version")
    implementation = getattr(torch.nn.attention, "current_flash_attention_impl", None)  # Older releases lack it.
    if implementation and implementation():
        name += f"-{implementation()}"
    return name + (f"-{STAND_IN}" if f"({STAND_IN})" in gpu.name else ""), details


def _device_name(device: torch.device) -> str:
    """Returns the accelerator's model name, or "" if it reports none."""
    if device.type != "mps":
        return str(getattr(device_module(device.type), "get_device_name", lambda _: "")(device.index))
    if hasattr(torch.backends.mps, "get_name"):
        return torch.backends.mps.get_name()
    return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()


def _aotriton_version() -> str:
    """Returns "AOTriton", followed by its version if the file name of the bundled library has one."""
    libraries = (Path(torch.__file__).parent / "lib").glob("libaotriton*.so.*")
    return " ".join(["AOTriton", *sorted({path.name.partition(".so.")[2] for path in libraries})])


def _switches(device: torch.device) -> dict[str, str]:
    cuda = torch.backends.cuda
    switches: dict[str, object] = {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        # Before torch 2.5 there was no switch, and MATH always computed in half precision.
        "math_in_half": getattr(cuda, "fp16_bf16_reduction_math_sdp_allowed", lambda: True)(),
        "fp32_matmul": _float32_matmul(device),
    }
    if device.type == "cuda":
        switches |= {name: getattr(cuda.matmul, name) for name in MATMUL_SWITCHES}
    switches |= {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}
    return {name: str(value) for name, value in switches.items()}


def _float32_matmul(device: torch.device) -> str:
    matmul = torch.backends.cuda.matmul if device.type == "cuda" else getattr(torch.backends.mkldnn, "matmul", None)
    # The older getter raises once the newer setter has been used.
    precision = getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    return "ieee" if precision in ("none", "highest") else precision


def float32_matmul_format(device: torch.device) -> str | None:
    """Returns the coarser format in which torch is allowed to multiply float32 matrices, or None."""
    setting = _float32_matmul(device)
    return {"ieee": None, "high": "tf32", "medium": "bf16"}.get(setting, setting)


def _first_match(pattern: str, file: str) -> str:
    match = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return match[1] if match else ""
