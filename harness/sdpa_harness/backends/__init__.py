"""Things that compute attention. This module holds only their names, so that it loads without torch."""

from typing import NamedTuple

TORCH = {
    "math": "torch's unfused kernel",
    "cpu": "torch's fused CPU kernel",
    "efficient": "memory-efficient attention",
    "flash": "flash attention",
    "cudnn": "cuDNN attention",
    "default": "torch's own choice, which is what models get",
}


class Library(NamedTuple):
    description: str
    adapter: str
    suite: str
    extra: str | None = None
    packages: tuple[str, ...] = ()
    oldest_torch: str = "2.4"


def _onnx(description: str, *packages: str, oldest_torch: str = "2.4") -> Library:
    return Library(description, "onnx_attention", "onnx", "onnx", ("onnx", *packages), oldest_torch)


def _xla(description: str) -> Library:
    return Library(description, "xla_attention", "compiled", "jax", ("jax", "jaxlib"))


def _compiled(description: str) -> Library:
    return Library(description, "compiled_attention", "compiled", oldest_torch="2.6")


# These pay for each new shape, so they run only when they or their suite are named.
LIBRARIES = {
    "onnx-torch": _onnx("torch.onnx.ops", oldest_torch="2.8"),
    "onnxruntime": _onnx("ONNX Attention in onnxruntime", "onnxruntime"),
    "onnx-reference": _onnx("ONNX Attention in onnx.reference"),
    "onnx-export": _onnx(
        "SDPA through torch.onnx.export and onnxruntime", "onnxruntime", "onnxscript", oldest_torch="2.8"
    ),
    "xla": _xla("jax.nn.dot_product_attention"),
    "xla-cudnn": _xla("the same through cuDNN"),
    "flex": _compiled("flex_attention, compiled"),
    "flex-eager": _compiled("flex_attention, not compiled"),
    "compiled": _compiled("SDPA under torch.compile"),
    "inductor-fused": _compiled("hand-written attention that Inductor rewrites into SDPA"),
}
BUILT_IN = TORCH | {name: library.description for name, library in LIBRARIES.items()}


def for_suite(suite: str | None) -> list[str]:
    """The backends that run when none is named."""
    return [name for name, library in LIBRARIES.items() if library.suite == suite] or list(TORCH)
