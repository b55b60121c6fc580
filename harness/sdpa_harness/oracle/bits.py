"""Compares tensors bit for bit, and remembers verdicts, since most checks of a problem repeat an earlier output.

Tensors on a GPU are compared there, and the host waits once for all the answers.

Notices when a call writes to its inputs, or to the gaps and margins around them.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sdpa_cases.operands.buffers import MARGIN
from sdpa_cases.operands.tensors import Inputs
from sdpa_harness.results.records import Finding

Found = TypeVar("Found")
Pairs = Sequence[tuple[Tensor, Tensor]]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REMEMBERED = 6  # One question gets about one answer for each kernel, and for each guard that changes roundings.


def _is_plain(tensor: Tensor) -> bool:
    """The memory of any other tensor need not hold its values, so its bits equal nothing."""
    return type(tensor) is Tensor and not tensor.is_neg()


def _integers(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _bytes(tensor: Tensor) -> bytes:
    """On a CPU, bytes compare ten times as fast as `torch.equal`."""
    return _integers(tensor.contiguous()).numpy(force=True).tobytes()


def equal_words(pairs: Pairs) -> list[bool]:
    """Returns whether the two tensors of integers in each pair are equal."""
    if len(pairs) > 1 and all(one.is_cuda for one, _ in pairs):
        return torch.stack([(one == other).all() for one, other in pairs]).tolist()
    return [torch.equal(one, other) for one, other in pairs]


def _equal_bits(pairs: Pairs) -> list[bool]:
    if all(each.is_cuda and _is_plain(each) for pair in pairs for each in pair):
        return equal_words([(_integers(one), _integers(other)) for one, other in pairs])
    return [_is_plain(one) and _is_plain(other) and _bytes(one) == _bytes(other) for one, other in pairs]


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Compares element by element, with NaN equal to NaN."""
    return (one != other) & ((one == one) | (other == other))


def which_are_same(pairs: Pairs) -> list[bool]:
    return [equal or not differs(*pair).any() for pair, equal in zip(pairs, _equal_bits(pairs), strict=True)]


def same(one: Tensor, other: Tensor) -> bool:
    return which_are_same([(one, other)])[0]


def index_of_largest(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(int(tensor.cpu().double().argmax()), tensor.shape))


class Memo:
    """Remembers the answers to questions about tensors, by their exact bits."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, deque[tuple[Any, Any]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def answer(self, question: Hashable, tensors: Iterable[Tensor], find: Callable[[], Found]) -> Found:
        """`question` holds all else that the answer depends on, and settles the tensors' shapes and dtypes."""
        tensors = list(tensors)
        if not all(map(_is_plain, tensors)):
            return find()
        on_gpu = bool(tensors) and all(each.is_cuda for each in tensors)
        answers = self._answers[question, on_gpu]
        content: Any
        if on_gpu:
            content = torch.cat([_integers(each).reshape(-1) for each in tensors])
            matches: Iterable[bool] = equal_words([(earlier, content) for earlier, _ in answers])
        else:
            content = list(map(_bytes, tensors))
            matches = (earlier == content for earlier, _ in answers)
        for (_, found), is_match in zip(answers, matches, strict=True):
            if is_match:
                return found  # type: ignore[no-any-return]
        answers.append((content, found := find()))
        return found


class InputWatch:
    """Holds the buffers behind some views against `originals`, or against copies that it makes now."""

    def __init__(
        self, views: Mapping[str, object], buffers: Mapping[str, Tensor], originals: Mapping[str, Tensor] | None = None
    ) -> None:
        self._buffers = {name: (each, originals[name] if originals else each.clone()) for name, each in buffers.items()}
        # A causal bias is a subclass that stands for a mask and has no data.
        self._views = {name: (view, _geometry(view)) for name, view in views.items() if type(view) is Tensor}

    @classmethod
    def of(cls, inputs: Inputs, originals: Mapping[str, Tensor] | None = None) -> "InputWatch":
        return cls(_passed(inputs), inputs.buffers, originals)

    @classmethod
    def of_storages(cls, views: Mapping[str, Tensor]) -> "InputWatch":
        """This is for tensors that somebody else has allocated."""
        return cls(
            views, {name: view.detach().new_empty(0).set_(view.untyped_storage()) for name, view in views.items()}
        )

    def findings(self) -> list[Finding]:
        return self.findings_and_equality([])[0]

    def findings_and_equality(self, outputs: Pairs) -> tuple[list[Finding], bool]:
        """Also returns whether each pair of contiguous outputs has the same bits, so that a GPU is awaited once."""
        found = [
            Finding("input_changed", f"the call changed the shape, strides or storage of {name}", tensor=name)
            for name, (view, geometry) in self._views.items()
            if _geometry(view) != geometry
        ]
        watched = {} if found else self._buffers
        pairs = [*watched.values(), *((one.view(-1), other.view(-1)) for one, other in outputs)]
        kept = equal_words([(_words(now), _words(before)) for now, before in pairs])
        changed = [name for name, is_kept in zip(watched, kept, strict=False) if not is_kept]
        return found + [self._blame(name, *watched[name]) for name in changed[:1]], all(kept[len(watched) :])

    def _blame(self, buffer_name: str, buffer: Tensor, before: Tensor) -> Finding:
        """Names the element if the whole storage is watched, and not just a part such as its margins."""
        for name, (view, (storage, shape, strides, offset)) in self._views.items():
            if storage == buffer.untyped_storage().data_ptr() and buffer.nbytes == buffer.untyped_storage().nbytes():
                changed = differs(view.detach(), before.as_strided(shape, strides, offset))
                if changed.any():
                    index = index_of_largest(changed)
                    message = f"the call wrote to {name}{list(index)}"
                    return Finding("input_changed", message, tensor=name, index=index, count=int(changed.sum()))
        return Finding("out_of_bounds_write", f"the call wrote to the gaps or margins around {buffer_name}")


def watch_by_checksum(inputs: Inputs) -> Callable[[], list[Finding]]:
    """This is for buffers that are too large to copy. It cannot say which element changed, and misses a mere swap."""
    around = InputWatch(_passed(inputs), {name: margins(buffer) for name, buffer in inputs.buffers.items()})
    sums = {name: int(_words(buffer).sum()) for name, buffer in inputs.buffers.items()}

    def findings() -> list[Finding]:
        changed = (name for name, buffer in inputs.buffers.items() if int(_words(buffer).sum()) != sums[name])
        return around.findings() or [Finding("input_changed", f"the call wrote to {name}", name) for name in changed]

    return findings


def margins(buffer: Tensor) -> Tensor:
    return buffer.as_strided((2, MARGIN), (len(buffer) - MARGIN, 1))


def _passed(inputs: Inputs) -> dict[str, object]:
    mask = inputs.options.get("attn_mask")
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, "mask": mask, "grad_out": inputs.grad_out, **inputs.per_head}


def _words(buffer: Tensor) -> Tensor:
    """Integers compare bit for bit, NaN included, and the widest compare fastest."""
    return buffer.view(torch.uint8 if buffer.shape[-1] * buffer.element_size() % 8 else torch.int64)


def _geometry(view: Tensor) -> tuple[int, torch.Size, tuple[int, ...], int]:
    return (view.untyped_storage().data_ptr(), view.shape, view.stride(), int(view.storage_offset()))
