"""Compares tensors bit for bit: outputs with earlier outputs, and inputs with what they held before a call."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sdpa_cases.tensors import MARGIN, Inputs
from sdpa_harness.results.records import Finding

Value = TypeVar("Value")
Pairs = Sequence[tuple[Tensor, Tensor]]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)
_CACHED = 6  # A problem gets about one distinct output for each kernel, and for each guard that changes roundings.


def _is_plain(tensor: Tensor) -> bool:
    """The memory of a subclass, a lazily negated view or a lazy zero need not hold its values."""
    return type(tensor) is Tensor and not (tensor.is_neg() or tensor._is_zerotensor())


def _integers(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _equal_on_host(one: Tensor, other: Tensor) -> bool:
    """Compares the bits of two plain tensors. memcmp is ten times as fast as `torch.equal`."""
    one, other = one.cpu().contiguous(), other.cpu().contiguous()
    return one.nbytes == other.nbytes and not _memcmp(one.data_ptr(), other.data_ptr(), one.nbytes)


def _equal_integers(pairs: Pairs) -> list[bool]:
    """Returns whether the tensors of each pair are equal. On a GPU, the host waits once for all the answers."""
    if len(pairs) > 1 and all(one.is_cuda for one, _ in pairs):
        return torch.stack([(one == other).all() for one, other in pairs]).tolist()
    return [torch.equal(one, other) for one, other in pairs]


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Compares element by element, with NaN equal to NaN."""
    return (one != other) & ((one == one) | (other == other))


def which_are_same(pairs: Pairs) -> list[bool]:
    """Returns whether each pair has equal values. It tries the bits first, since that is faster."""
    if all(each.is_cuda and _is_plain(each) for pair in pairs for each in pair):
        equal_bits = _equal_integers([(_integers(one), _integers(other)) for one, other in pairs])
    else:
        equal_bits = [_is_plain(one) and _is_plain(other) and _equal_on_host(one, other) for one, other in pairs]
    return [equal or not differs(*pair).any() for pair, equal in zip(pairs, equal_bits, strict=True)]


def same(one: Tensor, other: Tensor) -> bool:
    return which_are_same([(one, other)])[0]


def index_of_largest(tensor: Tensor) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(int(tensor.cpu().double().argmax()), tensor.shape))


class Memo:
    """A cache whose keys include tensors, by their bits. Most checks of a problem repeat an earlier output."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, deque[tuple[Any, Any]]] = defaultdict(lambda: deque(maxlen=_CACHED))

    def get(self, key: Hashable, tensors: Iterable[Tensor], compute: Callable[[], Value]) -> Value:
        """`key` holds everything else that the value depends on, and must determine the tensors' shapes and dtypes."""
        tensors = list(tensors)
        if not all(map(_is_plain, tensors)):
            return compute()
        on_gpu = bool(tensors) and all(each.is_cuda for each in tensors)
        entries = self._entries[key, on_gpu]
        content: Any
        if on_gpu:
            content = torch.cat([_integers(each).reshape(-1) for each in tensors])
            matches: Iterable[bool] = _equal_integers([(earlier, content) for earlier, _ in entries])
        else:
            content = [each.cpu() for each in tensors]
            matches = (all(map(_equal_on_host, earlier, content)) for earlier, _ in entries)
        for (_, value), is_match in zip(entries, matches, strict=True):
            if is_match:
                return value  # type: ignore[no-any-return]
        value = compute()
        entries.append((content if on_gpu else [each.detach().clone() for each in content], value))
        return value


class InputWatch:
    """Detects writes to a call's inputs and the memory around them, by comparing with `originals` or its own copies."""

    def __init__(
        self, views: Mapping[str, object], buffers: Mapping[str, Tensor], originals: Mapping[str, Tensor] | None = None
    ) -> None:
        self._buffers = {name: (each, originals[name] if originals else each.clone()) for name, each in buffers.items()}
        # A causal bias is a subclass that stands for a mask and has no data.
        self._views = {name: (view, _geometry(view)) for name, view in views.items() if type(view) is Tensor}

    @classmethod
    def of(cls, inputs: Inputs, originals: Mapping[str, Tensor] | None = None) -> "InputWatch":
        return cls(_arguments(inputs), inputs.buffers, originals)

    @classmethod
    def of_storages(cls, views: Mapping[str, Tensor]) -> "InputWatch":
        """Watches the whole storages of tensors that the harness did not allocate, such as a model's."""
        storages = {name: view.detach().new_empty(0).set_(view.untyped_storage()) for name, view in views.items()}
        return cls(views, storages)

    def findings(self) -> list[Finding]:
        return self.findings_and_equality([])[0]

    def findings_and_equality(self, outputs: Pairs) -> tuple[list[Finding], bool]:
        """Also returns whether each pair of contiguous outputs has the same bits, to synchronize with a GPU once."""
        found = [
            Finding("input_changed", f"the call changed the shape, strides or storage of {name}", tensor=name)
            for name, (view, geometry) in self._views.items()
            if _geometry(view) != geometry
        ]
        watched = {} if found else self._buffers
        if all(now.is_cpu for now, _ in (*watched.values(), *outputs)):
            kept = [_equal_on_host(now, before) for now, before in (*watched.values(), *outputs)]
        else:
            pairs = [*watched.values(), *((one.view(-1), other.view(-1)) for one, other in outputs)]
            kept = _equal_integers([(_wide_integers(now), _wide_integers(before)) for now, before in pairs])
        changed = [name for name, is_kept in zip(watched, kept, strict=False) if not is_kept]
        if changed:
            found.append(self._locate_write(changed[0], *watched[changed[0]]))
        return found, all(kept[len(watched) :])

    def _locate_write(self, buffer_name: str, buffer: Tensor, before: Tensor) -> Finding:
        """Names the element if the whole storage is watched, and not just the padding at its ends."""
        for name, (view, (storage, shape, strides, offset)) in self._views.items():
            if storage == buffer.untyped_storage().data_ptr() and buffer.nbytes == buffer.untyped_storage().nbytes():
                changed = differs(view.detach(), before.as_strided(shape, strides, offset))
                if changed.any():
                    index = index_of_largest(changed)
                    message = f"the call wrote to {name}{list(index)}"
                    return Finding("input_changed", message, tensor=name, index=index, count=int(changed.sum()))
        return Finding("out_of_bounds_write", f"the call wrote to the gaps or margins around {buffer_name}")


def watch_by_checksum(inputs: Inputs) -> Callable[[], list[Finding]]:
    """Watches buffers that are too large to copy. It cannot name the element, and misses a swap of two elements."""
    around = InputWatch(_arguments(inputs), {name: margins(buffer) for name, buffer in inputs.buffers.items()})
    sums = {name: int(_wide_integers(buffer).sum()) for name, buffer in inputs.buffers.items()}

    def findings() -> list[Finding]:
        changed = (name for name, buffer in inputs.buffers.items() if int(_wide_integers(buffer).sum()) != sums[name])
        return around.findings() or [Finding("input_changed", f"the call wrote to {name}", name) for name in changed]

    return findings


def margins(buffer: Tensor) -> Tensor:
    return buffer.as_strided((2, MARGIN), (len(buffer) - MARGIN, 1))


def _arguments(inputs: Inputs) -> dict[str, object]:
    mask = inputs.options.get("attn_mask")
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, "mask": mask, "grad_out": inputs.grad_out, **inputs.per_head}


def _wide_integers(buffer: Tensor) -> Tensor:
    """Integers compare bit for bit, NaN included, and the widest compare fastest."""
    return buffer.view(torch.uint8 if buffer.shape[-1] * buffer.element_size() % 8 else torch.int64)


def _geometry(view: Tensor) -> tuple[int, torch.Size, tuple[int, ...], int]:
    return (view.untyped_storage().data_ptr(), view.shape, view.stride(), int(view.storage_offset()))
