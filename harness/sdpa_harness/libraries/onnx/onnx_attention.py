"""Runs ONNX's Attention and RotaryEmbedding on torch tensors, through four implementations."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sdpa_harness.libraries import refusals

Report = dict[str, Any]

_MODES = {"raw": 0, "capped": 1, "masked": 2, "weights": 3}
_TYPES = {"fp32": 1, "fp16": 10, "fp64": 11, "bf16": 16}
_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")


class _Node(NamedTuple):
    """One call of an ONNX operator."""

    op: str
    opset: int
    inputs: Sequence[Any]  # An optional input that is left out is None.
    outputs: int
    attributes: dict[str, Any]


def _attention(run: Callable[..., Sequence[Tensor]], *qkv: Tensor, report: Report | None = None, **options: Any) -> Any:
    """Runs Attention, after RotaryEmbedding if that is asked for. `run(node, report)` returns a node's outputs."""
    (query, key, value), attn_mask = qkv, options.get("attn_mask")
    report = {} if report is None else report
    opset = _opset_for(query, key, attn_mask, options)
    past, lengths, is_merged = options.get("past", 0), options.get("lengths"), options.get("merged_heads")
    heads = {"q": query.shape[1], "k": key.shape[1]}
    new = {"q": query, "k": key[:, :, past:], "v": value[:, :, past:]}
    if is_merged:
        new = {name: tensor.transpose(1, 2).flatten(2) for name, tensor in new.items()}

    def by_head(name: str, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (heads[name], -1)).transpose(1, 2) if is_merged else tensor

    if "rotary" in options:
        for name in "qk":
            new[name] = run(_rotation(new[name], heads[name], opset, options), report)[0]
        report["rotated_q"] = by_head("q", new["q"])
        report["rotated_k"] = torch.cat([key[:, :, :past], by_head("k", new["k"])], 2)
    left, right = options.get("window_size", (-1, -1))
    attributes = {
        "left_window_size": left if left >= 0 else None,
        "right_window_size": right if right >= 0 else None,
        "q_num_heads": heads["q"] if is_merged else None,
        "kv_num_heads": heads["k"] if is_merged else None,
        "is_causal": 1 if options.get("is_causal") else None,
        "scale": None if options.get("scale") is None else float(options["scale"]),
        "softcap": options.get("softcap"),
        "qk_matmul_output_mode": _MODES.get(options.get("scores", "")),
        "softmax_precision": _TYPES.get(options.get("softmax", "")),
    }
    attributes = {name: given for name, given in attributes.items() if given is not None}
    inputs = [*new.values(), None if attn_mask is None else attn_mask[..., : options.get("mask_keys")]]
    inputs += [key[:, :, :past], value[:, :, :past]] if past else [None, None]
    if lengths:
        inputs.append(torch.tensor(lengths, device=query.device))
    count = 3 if past else 1
    out, *others = run(_Node("Attention", opset, inputs, 4 if "scores" in options else count, attributes), report)
    if past:
        report.update(zip(("present_key", "present_value"), others, strict=False))
    if "scores" in options:
        report["scores"] = others[-1]
    return by_head("q", out)


def _opset_for(query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> int:
    """Returns the opset that is asked for, or else the oldest that can express the call. Raises if none can."""
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise NotImplementedError("a mask is bool or of Q's type")
    if mask is not None and mask.shape[-1] != key.shape[2]:
        raise NotImplementedError("a mask with one key would read as a short one")
    numbers = (options.get("scale") or 0, options.get("softcap", 0))
    if query.dtype == torch.float64 and any(each != float(np.float32(each)) for each in numbers):
        raise NotImplementedError("the attributes scale and softcap are float32")
    is_causal, lengths, window = options.get("is_causal"), options.get("lengths"), options.get("window_size", (-1, -1))
    if (is_causal or max(window) >= 0) and options.get("offset") != ("end" if lengths else None):
        raise NotImplementedError("queries end with the key lengths, or else follow the past")
    if (options.get("past") and lengths) or (is_causal and window[1] > 0):
        raise NotImplementedError("a past goes with no key lengths, and is_causal with no right window")
    oldest = 24 if lengths or "mask_keys" in options else 23
    if max(window) >= 0:
        oldest = 25
    opset: int = options.get("opset", oldest)
    if opset < oldest:
        raise NotImplementedError(f"this call needs opset {oldest}")
    _require_known(opset)
    return opset


def _require_known(opset: int) -> None:
    if opset > onnx.defs.onnx_opset_version():
        raise NotImplementedError(f"this onnx has no opset {opset}")


def _rotation(x: Tensor, heads: int, opset: int, options: dict[str, Any]) -> _Node:
    cos, sin, positions = (each.to(x.device) for each in options["rotation"])
    positions = positions[:, : x.shape[-2]]
    tables = [cos, sin, positions] if options.get("position_ids") else [cos[positions], sin[positions]]
    attributes = {"interleaved": int(options["rotary"] == "interleaved")}
    attributes["rotary_embedding_dim"] = options.get("rotary_dim", 0)
    if x.dim() == 3:
        attributes["num_heads"] = heads
    return _Node("RotaryEmbedding", opset, [x, *tables], 1, attributes)


def _on_torch(node: _Node, report: Report) -> Sequence[Tensor]:
    ops = importlib.import_module("torch.onnx.ops")
    if node.opset != 23:
        raise NotImplementedError("torch's operators are those of opset 23")
    flags = {name: bool(node.attributes[name]) for name in ("is_causal", "interleaved") if name in node.attributes}
    attributes = node.attributes | flags
    if node.op == "RotaryEmbedding":
        return [ops.rotary_embedding(*node.inputs, **attributes)]
    outputs: Sequence[Tensor] = ops.attention(*node.inputs, **attributes)[: node.outputs]
    # Export and compilation rely on this shape.
    traced = ops.attention(*(each if each is None else each.to("meta") for each in node.inputs), **attributes)[0]
    report["traced_shape"] = (tuple(traced.shape), tuple(outputs[0].shape))
    return outputs


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
    return tensor.numpy().copy()


def _tensor(array: Any, device: torch.device) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(np.ascontiguousarray(array).view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def _model_of(node: _Node) -> tuple[bytes, dict[str, Any]]:
    """Returns a serialized model that holds just this operator, and its inputs by name."""
    helper, names = onnx.helper, ["" if each is None else f"in{at}" for at, each in enumerate(node.inputs)]
    feeds = {name: _array(each) for name, each in zip(names, node.inputs, strict=True) if each is not None}
    # Outputs 1 and 2 are the present K and V, which need input 4, the past K.
    outputs = [f"out{at}" if at in (0, 3) or "in4" in feeds else "" for at in range(node.outputs)]
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(node.op, names, outputs, **node.attributes)],
        node.op,
        [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()],
        [helper.make_tensor_value_info(name, types["in0"], None) for name in outputs if name],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", node.opset)])
    return model.SerializeToString(), feeds


def _on_reference(node: _Node, report: Report) -> Sequence[Tensor]:
    model, feeds = _model_of(node)
    evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator(onnx.load_from_string(model))
    with np.errstate(all="ignore"):
        return [_tensor(each, node.inputs[0].device) for each in evaluator.run(None, feeds)]


def runtime_provider(device: torch.device) -> str | None:
    available = importlib.import_module("onnxruntime").get_available_providers()
    wanted = {"cpu": ("CPUExecutionProvider",), "cuda": _PROVIDERS}.get(device.type, ())
    return next((provider for provider in wanted if provider in available), None)


@functools.lru_cache(maxsize=8)
def _session(model: bytes, device: torch.device) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    provider, settings = runtime_provider(device), {}
    if device.type != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings["device_id"] = device.index
    if provider == "CUDAExecutionProvider":  # By default it multiplies float32 in TF32.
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
        if reason := refusals.reason_in(error, "onnxruntime"):  # Some releases refuse without NOT_IMPLEMENTED.
            raise NotImplementedError(reason.rpartition(" const ")[2]) from None
        raise RuntimeError(str(error).rpartition("was false. ")[2]) from None


def _run(model: bytes, feeds: dict[str, Any], device: torch.device, report: Report) -> list[Tensor]:
    session = _session(model, device)
    report["kernel"] = session.get_providers()[0]
    # onnxruntime's numpy interface has no bfloat16, so inputs are given their ONNX type, and outputs use DLPack.
    value_of = importlib.import_module("onnxruntime").OrtValue.ortvalue_from_numpy_with_onnx_type
    values = {name: value_of(array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in feeds.items()}
    with _plain_errors():
        outputs = session.run_with_ort_values(None, values)
    return [from_dlpack(each._get_c_value().to_dlpack()).to(device, copy=True) for each in outputs]


def _on_runtime(node: _Node, report: Report) -> Sequence[Tensor]:
    return _run(*_model_of(node), node.inputs[0].device, report)


class _Sdpa(torch.nn.Module):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **self.options)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)
def _exported(types: tuple[Any, ...], options: tuple[tuple[str, Any], ...], opset: int) -> bytes:
    examples = tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in types)
    names = [f"in{at}" for at in range(len(types))]
    program = torch.onnx.export(
        _Sdpa(dict(options)).eval(), examples, input_names=names, opset_version=opset, dynamo=True, verbose=False
    )
    assert program
    model: bytes = program.model_proto.SerializeToString()
    return model


def onnx_export(*qkv: Tensor, report: Report | None = None, opset: int = 23, **options: Any) -> Tensor:
    """Exports an SDPA module with torch.onnx.export, and runs it in onnxruntime."""
    _require_known(opset)
    tensors = [each for each in (*qkv, options.pop("attn_mask", None)) if each is not None]
    model = _exported(tuple((each.shape, each.dtype) for each in tensors), tuple(options.items()), opset)
    feeds = {f"in{at}": _array(each) for at, each in enumerate(tensors)}
    return _run(model, feeds, qkv[0].device, {} if report is None else report)[0]


onnx_torch = functools.partial(_attention, _on_torch)
onnx_reference = functools.partial(_attention, _on_reference)
onnxruntime = functools.partial(_attention, _on_runtime)
