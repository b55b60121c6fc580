"""Compares tensors bit for bit, and remembers verdicts, since most checks of a problem repeat an earlier output."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Found = TypeVar("Found")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REMEMBERED = 6  # One question gets about one answer for each kernel, and for each guard that changes roundings.


def _content(tensor: Tensor) -> object:
    """Bytes compare ten times as fast as `torch.equal`, and cost a device one synchronization."""
    if type(tensor) is not Tensor or tensor.is_neg():
        return object()  # Its memory need not hold its values, so it equals nothing.
    return tensor.contiguous().view(_INTEGERS[tensor.element_size()]).numpy(force=True).tobytes()


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Compares element by element, with NaN equal to NaN."""
    return (one != other) & ((one == one) | (other == other))


def same(one: Tensor, other: Tensor) -> bool:
    return _content(one) == _content(other) or not differs(one, other).any()


class Memo:
    """Remembers the answers to questions about tensors, by their exact bits."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, deque[tuple[list[object], Any]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def answer(self, question: Hashable, tensors: Iterable[Tensor], find: Callable[[], Found]) -> Found:
        """`question` holds all else that the answer depends on, and settles the tensors' shapes and dtypes."""
        contents, answers = list(map(_content, tensors)), self._answers[question]
        for earlier, found in answers:
            if earlier == contents:
                return found  # type: ignore[no-any-return]
        answers.append((contents, found := find()))
        return found
