"""Notices when a call writes to its inputs, or to the gaps and margins around them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sdpa_cases.operands.buffers import MARGIN
from sdpa_cases.operands.tensors import Inputs
from sdpa_harness.oracle.bits import Pairs, differs, equal_words
from sdpa_harness.oracle.compare import index_of_largest
from sdpa_harness.results.records import Finding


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
