"""The part of a reproduction that builds a case's tensors, in plain torch."""

import math
from dataclasses import dataclass

from sdpa_cases import Case, features, masks
from sdpa_cases.problem import DTYPES, Problem, Shape

VALUES_FILE = "values.bin"
_MAX_LITERAL = 20

HELPERS = '''
def memory(size, dtype=dtype):
    """Filled with NaN, so that a stray read shows."""
    return torch.full((size + 2048,), torch.nan, dtype=dtype, device=device)

def view(memory, values, strides, offset=0):
    memory[torch.arange(len(memory)).as_strided(values.shape, strides, 1024 + offset)] = values.to(memory)
    return memory.as_strided(values.shape, strides, 1024 + offset)
'''
# Like the harness's own values and masks, from torch's generator. `{}` stands for normal noise.
_RECIPES = {
    "normal": {},
    "large": {"q": "3 * {}", "k": "3 * {}"},
    "negative": {"q": "{shift:.3g} + {}", "k": "{} / 4 - {shift:.3g}"},
    "overflow": {"q": "256 * {}", "k": "256 * {}"},
    "negative_overflow": {"q": "256 * {}.abs()", "k": "-256 * {}.abs()"},
    "wide": {"q": "2**20 * {}", "k": "{} / 2**20", "v": "2**20 * {}"},
    "offset": {"v": "64 + {}"},
    "constant": {"q": "torch.full({shape}, 133120.0)", "k": "torch.full({shape}, 133120.0)"},
}
_PATTERNS = {
    "all": "key >= 0",
    "holes": "torch.rand(key.shape) < 0.6",
    "dead_rows": "(torch.rand(key.shape) < 0.6) & ((item + head + row) % 3 != 1)",
    "padding": "key < {keys} * ((3 - 2 * item) % 4) // 4",
    "left_padding": "key >= {keys} - {keys} * ((3 - 2 * item) % 4) // 4",
    "window": "(row - key).abs() <= {window}",
    "lower": "key <= row",
    "lower_right": "key <= row + {keys} - {rows}",
    "late": "key >= min(128, {keys} - 1)",
    "one_dead_row": "(item > 0) | (head > 0) | (row != {rows} // 2)",
}
_CUTS = {
    "long_v": "k = k[..., :-1, :]",
    "short_v": "v = v[..., :-1, :]",
    "no_kv_heads": "k = k[:, :0]",
    "long_mask": "k, v = k[..., :-1, :], v[..., :-1, :]",
    "short_mask": "mask = mask[..., :-1]",
}


@dataclass(frozen=True)
class Source:
    """Where a script's values come from: torch's generator with this seed, or with None the file."""

    seed: int | None

    def fits(self, problem: Problem) -> bool:
        known_mask = problem.mask in (*_PATTERNS, "none") or math.prod(problem.shape("mask")) <= _MAX_LITERAL
        drawn = problem.values in _RECIPES and known_mask and not problem.data and problem.rotary == "none"
        return self.seed is None or drawn


def torch_dtype_name(name: str) -> str:
    return f"torch.{DTYPES.get(name, name)}"


def input_lines(case: Case, source: Source, dtype: str) -> list[str]:
    """Defines q, k, v, and mask and grad_out if the case has them. `dtype` is the script's own."""
    problem, placements = case.problem, case.call_placements()
    lines, buffers = [], dict[str, str]()
    if source.seed is None:
        sizes = [math.prod(problem.shape(name)) for name in problem.tensors]
        tables = vars(features.rotation(problem)) if problem.rotary != "none" else {}
        sizes += [table.size for table in tables.values()]
        lines.append(f'stored = bytearray(Path(__file__).with_name("{VALUES_FILE}").read_bytes())')
        lines.append(f"stored = torch.frombuffer(stored, dtype=torch.float64).split({sizes})")
        lines += [
            f"{name} = stored[{at}].view({table.shape}).to(device, {'torch.int64' if name == 'positions' else 'dtype'})"
            for at, (name, table) in enumerate(tables.items(), len(problem.tensors))
        ]
    for number, (name, placement) in enumerate(placements.items()):
        if (name, problem.mask_type) == ("mask", "causal_bias"):
            corner = "lower_right" if problem.mask == "lower_right" else "upper_left"
            lines.append("import torch.nn.attention.bias")
            lines.append(f"mask = torch.nn.attention.bias.causal_{corner}({problem.q_len}, {problem.kv_len})")
            continue
        own = problem.at_rank(problem.shape(name) if source.seed is None else problem.distinct_shape(name))
        if source.seed is None:
            values = f"stored[{number}].view({own})"
        else:
            values = _mask(problem, own, lines) if name == "mask" else drawn(problem, name, own)
        values = values if own == placement.shape else f"({values}).expand({placement.shape})"
        kind = problem.mask_dtype if name == "mask" else problem.dtype
        sharers = [each for each in placements.values() if each is placement or each.shared == (placement.shared or "")]
        buffer = (
            f"memory({max(each.extent for each in sharers)}{'' if kind == dtype else f', {torch_dtype_name(kind)}'})"
        )
        if placement.shared and len(sharers) > 1:
            if placement.shared not in buffers:
                buffers[placement.shared] = f"shared{len(buffers) or ''}"
                lines.append(f"{buffers[placement.shared]} = {buffer}")
            buffer = buffers[placement.shared]
        offset = f", offset={placement.offset}" if placement.offset else ""
        lines.append(f"{name} = view({buffer}, {values}, strides={placement.strides}{offset})")
    return lines + ([_CUTS[problem.invalid]] if problem.invalid in _CUTS else [])


def drawn(problem: Problem, name: str, shape: Shape | str) -> str:
    noise = f"torch.randn{shape}"
    shift = math.sqrt(120 / math.sqrt(problem.head_dim))
    return _RECIPES[problem.values].get(name, "{}").format(noise, shape=shape, shift=shift)


def _mask(problem: Problem, shape: Shape, lines: list[str]) -> str:
    four = (1, 1, 1, *problem.shape("mask"))[-4:]
    if math.prod(shape) <= _MAX_LITERAL:
        visible = f"torch.tensor({masks.visible_keys(problem).astype(int).ravel().tolist()}).bool()"
    else:
        lines.append(f'item, head, row, key = torch.meshgrid(*map(torch.arange, {four}), indexing="ij")')
        visible = f"({_PATTERNS[problem.mask].format(rows=four[2], keys=four[3], window=problem.window)})"
    lines.append(f"visible = {visible}.reshape({shape})")
    if problem.mask_dtype == "bool":
        return "visible"
    kind = torch_dtype_name(problem.mask_dtype)
    fill = {"-inf": "-torch.inf", "min": f"torch.finfo({kind}).min"}.get(problem.mask_fill, problem.mask_fill)
    bias = "randn" if masks.visible_bias(problem).any() else "zeros"
    lines.append(f"bias = torch.{bias}({shape}, dtype={kind}).masked_fill(~visible, {fill})")
    return "bias"


def call_text(problem: Problem, q: str = "q", k: str = "k", v: str = "v") -> str:
    options = {
        "attn_mask": "mask" if problem.mask != "none" else None,
        "dropout_p": problem.dropout or None,
        "is_causal": problem.is_causal or problem.invalid == "causal_mask" or None,
        "scale": problem.scale,
        "enable_gqa": problem.kv_heads != problem.heads or problem.invalid == "no_kv_heads" or None,
    }
    options |= {name: repr(value) for name, value in features.keywords(problem).items()}
    options |= {"rotation": "(cos, sin, positions)"} if problem.rotary != "none" else {}
    keywords = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"attention({', '.join([q, k, v, *keywords])})"
