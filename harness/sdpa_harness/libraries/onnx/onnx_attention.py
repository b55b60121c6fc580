"""Runs ONNX's Attention and RotaryEmbedding on torch tensors, through four implementations."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sdpa_harness.libraries import refusals

Report = dict[str, Any]
# An engine takes an operator's name, opset, inputs, number of outputs, attributes and the report.
Engine = Callable[[str, int, Sequence[Tensor | None], int, dict[str, Any], Report], Sequence[Tensor]]

_MODES = {"raw": 0, "capped": 1, "masked": 2, "weights": 3}
_TYPES = {"fp32": 1, "fp16": 10, "fp64": 11, "bf16": 16}
_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")


def _attention(
    engine: Engine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    report: Report | None = None,
    past: int = 0,
    lengths: Sequence[int] | None = None,
    merged_heads: bool = False,
    **more: Any,
) -> Tensor:
    report = {} if report is None else report
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise NotImplementedError("a mask is bool or of Q's type")
    if attn_mask is not None and attn_mask.shape[-1] != key.shape[2]:
        raise NotImplementedError("a mask with one key would read as a short one")
    if query.dtype == torch.float64 and any(
        each != float(np.float32(each)) for each in (scale or 0, more.get("softcap", 0))
    ):
        raise NotImplementedError("the attributes scale and softcap are float32")
    left, right = more.get("window_size", (-1, -1))
    windows = {f"{side}_window_size": size for side, size in (("left", left), ("right", right)) if size >= 0}
    if (is_causal or windows) and more.get("offset") != ("end" if lengths else None):
        raise NotImplementedError("queries end with the key lengths, or else follow the past")
    if (past and lengths) or (is_causal and right > 0):
        raise NotImplementedError("a past goes with no key lengths, and is_causal with no right window")
    oldest = 25 if windows else 24 if lengths or "mask_keys" in more else 23
    if (opset := more.get("opset", oldest)) < oldest:
        raise NotImplementedError(f"this call needs opset {oldest}")
    _require_known(opset)

    heads = {"q": query.shape[1], "k": key.shape[1], "v": value.shape[1]}
    new = {"q": query, "k": key[:, :, past:], "v": value[:, :, past:]}
    new = {name: tensor.transpose(1, 2).flatten(2) if merged_heads else tensor for name, tensor in new.items()}

    def by_head(name: str, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (heads[name], -1)).transpose(1, 2) if merged_heads else tensor

    for name in "qk" if "rotary" in more else "":
        new[name] = _rotated(engine, opset, new[name], heads[name], more, report)
        report[f"rotated_{name}"] = (
            torch.cat([key[:, :, :past], by_head(name, new[name])], 2) if name == "k" else by_head(name, new[name])
        )
    attributes = {
        **windows,
        **({"q_num_heads": heads["q"], "kv_num_heads": heads["k"]} if merged_heads else {}),
        "is_causal": int(is_causal) or None,
        "scale": None if scale is None else float(scale),
        "softcap": more.get("softcap"),
        "qk_matmul_output_mode": _MODES.get(more.get("scores", "")),
        "softmax_precision": _TYPES.get(more.get("softmax", "")),
    }
    inputs = [
        *new.values(),
        None if attn_mask is None else attn_mask[..., : more.get("mask_keys")],
        *((key[:, :, :past], value[:, :, :past]) if past else (None, None)),
        *([torch.tensor(lengths, device=query.device)] if lengths else []),
    ]
    count = 4 if "scores" in more else 3 if past else 1
    out, *others = engine(
        "Attention", opset, inputs, count, {n: a for n, a in attributes.items() if a is not None}, report
    )
    report |= dict(zip(("present_key", "present_value"), others, strict=False)) if past else {}
    report |= {"scores": others[-1]} if "scores" in more else {}
    return by_head("q", out)


def _require_known(opset: int) -> None:
    if opset > onnx.defs.onnx_opset_version():
        raise NotImplementedError(f"this onnx has no opset {opset}")


def _rotated(engine: Engine, opset: int, x: Tensor, heads: int, more: dict[str, Any], report: Report) -> Tensor:
    cos, sin, positions = (each.to(x.device) for each in more["rotation"])
    positions = positions[:, : x.shape[-2]]
    tables = [cos, sin, positions] if more.get("position_ids") else [cos[positions], sin[positions]]
    attributes = {
        "interleaved": int(more["rotary"] == "interleaved"),
        "rotary_embedding_dim": more.get("rotary_dim", 0),
    }
    return engine(
        "RotaryEmbedding", opset, [x, *tables], 1, attributes | ({"num_heads": heads} if x.dim() == 3 else {}), report
    )[0]


def _on_torch(
    op: str, opset: int, inputs: Sequence[Any], count: int, attributes: dict[str, Any], report: Report
) -> Sequence[Tensor]:
    ops = importlib.import_module("torch.onnx.ops")
    if opset != 23:
        raise NotImplementedError("torch's operators are those of opset 23")
    flags = {name: bool(attributes[name]) for name in ("is_causal", "interleaved") if name in attributes}
    if op == "RotaryEmbedding":
        return [ops.rotary_embedding(*inputs, **attributes | flags)]
    outputs: Sequence[Tensor] = ops.attention(*inputs, **attributes | flags)[:count]
    # Export and compilation go by this shape.
    traced = ops.attention(*(each if each is None else each.to("meta") for each in inputs), **attributes | flags)[0]
    report["traced_shape"] = (tuple(traced.shape), tuple(outputs[0].shape))
    return outputs


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu().contiguous()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    ).copy()


def _tensor(array: Any, device: torch.device) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(np.ascontiguousarray(array).view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def _one_node(
    op: str, opset: int, inputs: Sequence[Tensor | None], count: int, attributes: dict[str, Any]
) -> tuple[bytes, dict[str, Any]]:
    """Returns a serialized model that holds just this operator, and its inputs by name."""
    helper, names = onnx.helper, ["" if each is None else f"in{at}" for at, each in enumerate(inputs)]
    feeds = {name: _array(each) for name, each in zip(names, inputs, strict=True) if each is not None}
    outputs = [f"out{at}" if at in (0, 3) or "in4" in feeds else "" for at in range(count)]
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, **attributes)],
        op,
        [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()],
        [helper.make_tensor_value_info(name, types["in0"], None) for name in outputs if name],
    )
    return helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", opset)]
    ).SerializeToString(), feeds


def _on_reference(
    op: str, opset: int, inputs: Sequence[Any], count: int, attributes: dict[str, Any], report: Report
) -> Sequence[Tensor]:
    model, feeds = _one_node(op, opset, inputs, count, attributes)
    evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator(onnx.load_from_string(model))
    with np.errstate(all="ignore"):
        return [_tensor(each, inputs[0].device) for each in evaluator.run(None, feeds)]


def runtime_provider(device: torch.device) -> str | None:
    available = importlib.import_module("onnxruntime").get_available_providers()
    wanted = {"cpu": ("CPUExecutionProvider",), "cuda": _PROVIDERS}.get(device.type, ())
    return next((provider for provider in wanted if provider in available), None)


@functools.lru_cache(maxsize=8)
def _session(model: bytes, device: torch.device) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if device.type != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider, settings = runtime_provider(device), {} if device.type == "cpu" else {"device_id": device.index}
    if provider == "CUDAExecutionProvider":  # It would multiply float32 in TF32.
        settings["use_tf32"] = 0
    with _plain_errors():
        return runtime.InferenceSession(model, options, [(provider, settings)], enable_fallback=0)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Rewrites onnxruntime's errors, which give their reason only after a page of C++ signature."""
    try:
        yield
    except Exception as error:
        if "NOT_IMPLEMENTED" in str(error) or "fallback to CPU EP" in str(error):
            raise NotImplementedError(str(error).rpartition(" : ")[2]) from None
        if reason := refusals.reason_in(error, "onnxruntime"):  # Some releases throw it, with no status of its own.
            raise NotImplementedError(reason.rpartition(" const ")[2]) from None
        raise RuntimeError(str(error).rpartition("was false. ")[2]) from None


def _run(model: bytes, feeds: dict[str, Any], device: torch.device, report: Report) -> list[Tensor]:
    session = _session(model, device)
    report["kernel"] = session.get_providers()[0]
    # Its numpy interface has no bfloat16, so those tensors go in and out as DLPack.
    value_of = importlib.import_module("onnxruntime").OrtValue
    values = {
        name: value_of.ortvalue_from_numpy_with_onnx_type(array, _TYPES["bf16"])
        if array.dtype == ml_dtypes.bfloat16
        else value_of.ortvalue_from_numpy(array)
        for name, array in feeds.items()
    }
    with _plain_errors():
        outputs = session.run_with_ort_values(None, values)
    return [from_dlpack(each._get_c_value().to_dlpack()).to(device, copy=True) for each in outputs]


def _on_runtime(
    op: str, opset: int, inputs: Sequence[Any], count: int, attributes: dict[str, Any], report: Report
) -> Sequence[Tensor]:
    return _run(*_one_node(op, opset, inputs, count, attributes), inputs[0].device, report)


class _Sdpa(torch.nn.Module):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **self.options)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)
def _exported(
    forms: tuple[tuple[torch.Size, torch.dtype], ...], options: tuple[tuple[str, Any], ...], opset: int
) -> bytes:
    examples = tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in forms)
    names = [f"in{at}" for at in range(len(forms))]
    program = torch.onnx.export(
        _Sdpa(dict(options)).eval(), examples, input_names=names, opset_version=opset, dynamo=True, verbose=False
    )
    assert program
    model: bytes = program.model_proto.SerializeToString()
    return model


def onnx_export(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    report: Report | None = None,
    opset: int = 23,
    **options: Any,
) -> Tensor:
    """Exports an SDPA module with torch.onnx.export, and runs it in onnxruntime."""
    _require_known(opset)
    tensors = [each for each in (query, key, value, attn_mask) if each is not None]
    model = _exported(tuple((each.shape, each.dtype) for each in tensors), tuple(options.items()), opset)
    return _run(
        model,
        {f"in{at}": _array(each) for at, each in enumerate(tensors)},
        query.device,
        {} if report is None else report,
    )[0]


onnx_torch = functools.partial(_attention, _on_torch)
onnx_reference = functools.partial(_attention, _on_reference)
onnxruntime = functools.partial(_attention, _on_runtime)
