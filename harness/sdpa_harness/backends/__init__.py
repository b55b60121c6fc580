"""Things that compute attention. This module holds only their names, so that it loads without torch."""

from typing import NamedTuple

TORCH = {
    "math": "torch's unfused kernel",
    "cpu": "torch's fused CPU kernel",
    "efficient": "memory-efficient attention",
    "flash": "flash attention",
    "cudnn": "cuDNN attention",
    "overrideable": "an accelerator's own fused kernel, such as oneDNN on XPU",
    "default": "torch's own choice, which is what models get",
}


class Library(NamedTuple):
    """A backend that is a function in one of the adapters."""

    description: str
    adapter: str
    function: str
    suite: str | None  # on which it runs without being named
    extra: str | None = None
    packages: tuple[str, ...] = ()
    oldest_torch: str = "2.4"
    kernel: str | None = None  # of torch's, which it forces

    @property
    def is_packed(self) -> bool:
        return self.adapter == "packed_attention"


def _onnx(description: str, function: str, *packages: str, oldest_torch: str = "2.4") -> Library:
    return Library(description, "onnx_attention", function, "onnx", "onnx", ("onnx", *packages), oldest_torch)


def _xla(description: str, function: str) -> Library:
    return Library(description, "xla_attention", function, "compiled", "jax", ("jax", "jaxlib"))


def _compiled(description: str, function: str) -> Library:
    return Library(description, "compiled_attention", function, "compiled", oldest_torch="2.6")


def _gather(kernel: str) -> Library:
    function = "gather_each" if kernel == "flash" else "gather"
    return Library(f"requests, gathered for {kernel}", "packed_attention", function, "decode", kernel=kernel)


LIBRARIES = {
    "onnx-torch": _onnx("torch.onnx.ops", "onnx_torch", oldest_torch="2.8"),
    "onnxruntime": _onnx("ONNX Attention in onnxruntime", "onnxruntime", "onnxruntime"),
    "onnx-reference": _onnx("ONNX Attention in onnx.reference", "onnx_reference"),
    "onnx-export": _onnx(
        "SDPA, exported to onnxruntime", "onnx_export", "onnxruntime", "onnxscript", oldest_torch="2.8"
    ),
    "xla": _xla("jax.nn.dot_product_attention", "xla"),
    "xla-cudnn": _xla("the same through cuDNN", "xla_cudnn"),
    "flex": _compiled("flex_attention, compiled", "flex"),
    "flex-eager": _compiled("flex_attention, not compiled", "flex_eager"),
    "compiled": _compiled("SDPA under torch.compile", "compiled"),
    "inductor-fused": _compiled("hand-written attention that Inductor rewrites into SDPA", "inductor_fused"),
    **{f"gather-{kernel}": _gather(kernel) for kernel in TORCH if kernel != "default"},
    "nested": Library("SDPA on jagged nested tensors", "packed_attention", "nested", "decode"),
    "varlen": Library("torch's varlen_attn", "packed_attention", "varlen", "decode"),
    "vllm": Library("vLLM's Triton kernel", "packed_attention", "vllm", None, packages=("vllm", "triton")),
}
BUILT_IN = TORCH | {name: library.description for name, library in LIBRARIES.items()}


def for_suite(suite: str | None) -> list[str]:
    """The backends that run when none is named."""
    names = [name for name, library in LIBRARIES.items() if suite and library.suite == suite]
    return names if names and suite != "decode" else [*TORCH, *names]
