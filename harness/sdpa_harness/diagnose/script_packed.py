"""The body of a reproduction for packed requests: its buffers, its steps, and the answer row by row."""

from sdpa_cases.packing import JUNK, Packing
from sdpa_cases.problem import Problem
from sdpa_harness.diagnose.script_inputs import drawn, torch_dtype_name


def packed_body(problem: Problem, device: str, seed: int, limit: float, kind: str, *, graphed: bool) -> str:
    packing = Packing(problem)
    forms = [(each.shape, each.strides) for each in map(packing.placement, ("q", "k", "v", "out"))]
    junk = "torch.nan" if problem.unused == "nan" else JUNK
    slots = (
        f"[[table[at // {problem.block}] * {problem.block} + at % {problem.block} for at in range(keys)]"
        ' for table, keys in zip(step["block_table"], step["kv_lens"])]'
        if problem.block
        else '[list(range(first, first + keys)) for first, keys in zip(step["key_start"], step["kv_lens"])]'
    )
    scores = f'torch.einsum("qhd,khd->hqk", q[first:last].cpu().double(), K) * {problem.effective_scale!r}'
    scores = f"{problem.softcap} * torch.tanh({scores} / {problem.softcap})" if problem.softcap else scores
    hidden = "ahead > 0" if problem.left < 0 else f"(ahead > 0) | (ahead < -{problem.left})"
    keys = {name: drawn(problem, name, f"(len(used), *{name}.shape[-2:])") for name in "kv"}
    unset, group = "key_start" if problem.block else "block_table", problem.heads // problem.kv_heads
    lines = [
        "from types import SimpleNamespace",
        f'dtype, device = {torch_dtype_name(problem.dtype)}, "{device}"',
        f"torch.manual_seed({seed})",
        f"forms = {forms}",
        "q, k, v, out = (torch.empty_strided(*form, dtype=dtype, device=device).fill_(torch.nan) for form in forms)",
        "steps = [",
        *(f"    {packing.step(step).metadata}," for step in problem.steps),
        "]",
        "tensors = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in steps[0].items()}",
        f"batch = SimpleNamespace(**tensors, {unset}=None, buffers={{}}, **{packing.settings()})",
        "for number, step in enumerate(steps):",
        "    for name, numbers in step.items():",
        "        tensors[name].copy_(torch.tensor(numbers))",
        f'    batch.host_kv_lens = [keys and keys + {problem.host_excess} for keys in step["kv_lens"]]',
        f"    slots = {slots}",
        '    starts, used = step["query_start"], sum(slots, [])',
        f"    q.copy_({drawn(problem, 'q', '(q.shape)')})[starts[-1] :] = {junk}",
        *(f"    {name}.fill_({junk}).flatten(0, -3)[used] = ({keys[name]}).to({name})" for name in "kv"),
        *(
            ["    before = [(each, each.clone()) for each in (q, k, v, *tensors.values())]"]
            if kind == "input_changed"
            else []
        ),
        '    getattr(attention, "prepare", lambda batch: None)(batch)',
        *(_graph_replay() if graphed else ["    attention(q, k, v, out, batch)"]),
        *(_buffers_stay() if kind == "buffer_moved" else []),
        *(_inputs_stay() if kind == "input_changed" else []),
        "    for first, last, row in filter(lambda row: row[1] > row[0] and row[2], zip(starts, starts[1:], slots)):",
        f"        K, V = (each.flatten(0, -3)[row].cpu().double().repeat_interleave({group}, 1) for each in (k, v))",
        f"        scores = {scores}",
        *(
            [
                "        ahead = torch.arange(len(row)) - torch.arange(len(row) - last + first, len(row))[:, None]",
                f"        scores = scores.masked_fill({hidden}, -torch.inf)",
            ]
            if problem.causal
            else []
        ),
        '        error = (out[first:last].cpu() - torch.einsum("hqk,khd->qhd", scores.softmax(-1), V)).abs().max()',
        f'        assert error <= {limit:.3g}, f"in step {{number + 1}}, the row at token {{first}}'
        ' is off by {error:.3g}"',
    ]
    return "\n".join([*lines, ""])


def _graph_replay() -> list[str]:
    return [
        "    if number == 0:",
        "        attention(q, k, v, out, batch)",
        "        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):",
        "            attention(q, k, v, out, batch)",
        "    graph.replay()",
    ]


def _buffers_stay() -> list[str]:
    return [
        "    now = {key: x.detach() for key, x in (vars(batch) | batch.buffers).items() if torch.is_tensor(x)}",
        "    kept = kept if number else now",
        '    assert all(name in kept and now[name].is_set_to(kept[name]) for name in now), "a buffer has moved"',
    ]


def _inputs_stay() -> list[str]:
    return ['    assert all(now.allclose(then, 0, 0, True) for now, then in before), "the call wrote to its inputs"']
