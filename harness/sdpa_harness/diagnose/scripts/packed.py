"""The body of a reproduction for packed requests: its buffers, its steps, and the answer row by row."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.packing import JUNK, Packing
from sdpa_cases.operands.tensors import MARGIN, poisoned_buffer
from sdpa_harness.diagnose.scripts import reference
from sdpa_harness.diagnose.scripts.assertions import watching
from sdpa_harness.diagnose.scripts.inputs import drawn
from sdpa_harness.diagnose.scripts.quoting import Code, indented, statements
from sdpa_harness.results.records import Kind


def allocate(steps: Any, dtype: torch.dtype, device: str, *, forms: Any, settings: dict[str, Any]) -> tuple[Any, ...]:
    q, k, v, out = (poisoned_buffer(size, dtype, device).as_strided(shape, at, MARGIN) for size, shape, at in forms)
    tensors = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in steps[0].items()}
    batch = SimpleNamespace(**settings | tensors)
    return q, k, v, out, tensors, batch


def load_metadata(step: Any, tensors: dict[str, Tensor], batch: Any, *, block: int, host_excess: int) -> list[Any]:
    for name, numbers in step.items():
        tensors[name].copy_(torch.tensor(numbers))
    batch.host_kv_lens = [keys and keys + host_excess for keys in step["kv_lens"]]
    if block:
        rows = zip(step["block_table"], step["kv_lens"], strict=True)
        slots = [[table[at // block] * block + at % block for at in range(keys)] for table, keys in rows]
    else:
        slots = [
            list(range(first, first + keys)) for first, keys in zip(step["key_start"], step["kv_lens"], strict=False)
        ]
    return slots


def load_values(q: Tensor, k: Tensor, v: Tensor, step: Any, slots: Any, *, junk: float, new: list[Tensor]) -> None:
    new_q, new_k, new_v = new
    q.copy_(new_q)[step["query_start"][-1] :] = junk
    used = [slot for row in slots for slot in row]
    for cache, values in ((k, new_k), (v, new_v)):
        cache.fill_(junk).flatten(0, -3)[used] = values.flatten(0, -3)[used].to(cache)


def replay_graph(attention: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, batch: Any, graphs: list[Any]) -> None:
    if not graphs:
        attention(q, k, v, out, batch)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[0]):
            attention(q, k, v, out, batch)
    graphs[0].replay()


def assert_buffers_stay(batch: Any, seen: list[Any]) -> None:
    seen.append({name: x.detach() for name, x in (vars(batch) | batch.buffers).items() if torch.is_tensor(x)})
    assert all(name in seen[0] and x.is_set_to(seen[0][name]) for name, x in seen[-1].items()), "a buffer has moved"


def select_row(q: Tensor, k: Tensor, v: Tensor, first: int, last: int, keys: list[int]) -> tuple[Tensor, ...]:
    Q, K, V = (
        x.cpu().double().transpose(0, 1) for x in (q[first:last], k.flatten(0, -3)[keys], v.flatten(0, -3)[keys])
    )
    return Q, K, V


def assert_row(out: Tensor, expected: Tensor, number: int, first: int, last: int, *, limit: float) -> None:
    error = (out[first:last].cpu().transpose(0, 1) - expected).abs().max()
    assert error <= limit, f"in step {number}, the row at token {first} is off by {error:.3g}"


def packed_lines(problem: PackedProblem, limit: float, kind: Kind, *, graphed: bool) -> list[str]:
    packing, group = Packing(problem), problem.heads // problem.kv_heads
    forms = [(each.extent, each.shape, each.strides) for each in map(packing.placement, ("q", "k", "v", "out"))]
    settings = {"key_start": None, "block_table": None, "buffers": {}, **packing.settings()}
    new = [drawn(problem, name, Code(f"{name}.shape")) for name in "qkv"]

    call = statements(replay_graph) if graphed else ["attention(q, k, v, out, batch)"]
    call.insert(0, 'getattr(attention, "prepare", lambda batch: None)(batch)')
    if kind in ("input_changed", "out_of_bounds_write"):
        margins = f"out.as_strided((2, {MARGIN}), ({forms[-1][0] + MARGIN}, 1), 0).clone()"
        call = watching(f"q, k, v, *tensors.values(), {margins}", call)
    row = statements(select_row)
    row += statements(reference.score, group=group, scale=problem.effective_scale, softcap=problem.softcap)
    if problem.causal:
        row += statements(reference.hide_by_position, lengths=[], offset="end", left=problem.left, right=0)
    row += statements(reference.weigh, empty_rows="") + statements(reference.attend, group=group, dropout=0)
    step = [
        *statements(load_metadata, block=problem.block, host_excess=problem.host_excess),
        *statements(load_values, junk=Code("torch.nan") if problem.unused == "nan" else JUNK, new=new),
        *call,
        *(statements(assert_buffers_stay) if kind == "buffer_moved" else []),
        'rows = zip(step["query_start"], step["query_start"][1:], slots)',
        "for first, last, keys in [row for row in rows if row[1] > row[0] and row[2]]:",
        *indented([*row, *statements(assert_row, limit=float(f"{limit:.3g}"))]),
    ]
    return [
        "from types import SimpleNamespace",
        "steps = [",
        *indented([f"{packing.step(each).metadata}," for each in problem.steps]),
        "]",
        *statements(allocate, MARGIN=MARGIN, forms=forms, settings=settings),
        *["graphs = []"] * graphed,
        *["seen = []"] * (kind == "buffer_moved"),
        "for number, step in enumerate(steps, 1):",
        *indented(step),
    ]
