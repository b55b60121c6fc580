"""Finds a failure's trigger: conditions that hold for every failing variation of a case, and exclude the passing ones.

Each condition is text in the syntax of the option `--where`, so the printed text selects exactly what was meant.
It tests an axis (a parameter of a case, defined in sdpa_cases.axes) or a fact (a yes-or-no property of a case).
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sdpa_cases import Case, packed
from sdpa_cases.axes import AXIS_CHOICES, DEFAULTS, SIZES, TENSORS
from sdpa_cases.case import changed
from sdpa_cases.facts import ENUM_FEATURES, FACTS, packed_steps
from sdpa_cases.layouts import layout_names
from sdpa_cases.selection import LENGTH_PRODUCT, SIZE_NAMES, parse_condition
from sdpa_cases.suites.libraries import OPSETS
from sdpa_harness.diagnose.shrink import Change, Experiments, bisect, without_a_request, without_a_step

_MODULI = tuple(2**power for power in range(1, 10))
_SCANNED_AXES = ("batch", "heads", "q_len", "kv_len", "head_dim")
_SIZES = (1, 2, 3, 4, 7, 8, 9, 16, 24, 32, 33, 64, 65, 96, 127, 128, 129, 256, 257)
_MAX_SIZE = {"batch": 4, "heads": 9, "head_dim": 129}  # Larger sizes are tried only near the case's own.
_AXES_WITH_VALUE_LISTS = ("dtype", "mask_type", "mask_fill", "invalid", "autograd", "rank", "broadcast", *ENUM_FEATURES)
# A list of these axes' failing values explains nothing, so it is used only if no other condition works.
_LAST_RESORT_AXES = ("values", "mask", "scale", *(f"{tensor}_layout" for tensor in TENSORS))
_MAX_LISTED_VALUES = 4
# A topic is what a condition is about, such as the mask or the layout.
_AXIS_TOPICS = {"mask": "pattern", "mask_type": "mask", "mask_fill": "mask", **SIZE_NAMES, LENGTH_PRODUCT: "lengths"}
# A topic does not matter if no condition is about it, and the failure was seen with several of these values.
_TOPIC_VALUES: dict[str, Callable[[Case], Any]] = {
    "dtype": lambda case: case.problem.dtype,
    "mask": FACTS["has_mask"],
    "scale": lambda case: case.problem.scale,
    "gradients": FACTS["backward"],
    "GQA": FACTS["gqa"],
    "layout": lambda case: case.layouts,
    **{SIZE_NAMES[axis]: functools.partial(Case.axis, name=axis) for axis in _SCANNED_AXES},
}

_parse = functools.lru_cache(maxsize=1024)(parse_condition)


@dataclass(frozen=True)
class Trigger:
    conditions: list[str]  # These are in the syntax of `--where`.
    irrelevant: list[str]  # These topics do not matter.
    experiments: int

    @property
    def needs(self) -> list[str]:
        """The conditions in words."""
        return [_parse(condition).phrase for condition in self.conditions]

    def __str__(self) -> str:
        needs = "needs nothing in particular"
        if self.conditions:  # Single quotes mean the same to a shell and in a known issue's TOML.
            needs = f"needs {_join(self.needs, ', and ')} [--where '{' and '.join(self.conditions)}']"
        verb = "does" if len(self.irrelevant) == 1 else "do"
        return needs + (f"; {_join(self.irrelevant, ' and ')} {verb} not matter" if self.irrelevant else "")


def _join(words: list[str], last: str) -> str:
    return last.join(filter(None, (", ".join(words[:-1]), words[-1])))


def find_trigger(experiments: Experiments, base: Case) -> Trigger:
    # Only passes of cases close to `base` count, since many faults cannot show at the sizes that shrinking tried.
    varied = [changed(base, **change) for change in _size_changes(base)]
    for axis in _SCANNED_AXES:
        varied += _bisect_limits(experiments, base, axis, varied)
    varied += [changed(base, **change) for change in _other_changes(base)]
    passing = [case for case in dict.fromkeys(varied) if case and experiments.passes_with_margin(case)]
    passing = [case for case in passing if case.problem.kv_len != 1]  # With one key the softmax is trivial.
    if not base.problem.causal:  # With few rows, is_causal hides the last keys and any fault in them.
        passing = [case for case in passing if not (case.problem.causal and case.problem.q_len < case.problem.kv_len)]

    conditions, tested = _choose_conditions(experiments, base, passing), set[str]()
    while condition := next((each for each in conditions if each not in tested), None):
        tested.add(condition)
        lacking = [case for case in passing if [each for each in conditions if not _holds(each, case)] == [condition]]
        misleading = _misleading_passes(experiments, base, condition, lacking)
        passing = [case for case in passing if case not in misleading]
        conditions = _choose_conditions(experiments, base, passing)

    failing, topics = list(filter(experiments.fails, experiments.results)), set(map(_topic, conditions))
    if "pattern" in topics:
        topics.add("mask")
    if "lengths" in topics:
        topics |= {"Lq", "Lk"}
    varying = [topic for topic, value in _TOPIC_VALUES.items() if len(set(map(value, failing))) > 1]
    return Trigger(conditions, [topic for topic in varying if topic not in topics], len(experiments.results))


def _other_changes(case: Case) -> Iterator[Change]:
    """Yields the changes to try besides those of sizes. Invalid ones are skipped later."""
    problem = case.problem
    choices: dict[str, tuple[Any, ...]] = {
        "dtype": AXIS_CHOICES["dtype"],
        "scale": (None, 1.0, 0.3, -0.5, 0.0) if problem.effective_scale < 0 else (None, 1.0, 0.3, -0.5),
        "grads": ("", "q", "k", "v", "m", "qkv", "qkvm", "km", "s", "qkvs"),  # m is the mask, and s the sinks.
        "kv_heads": (1, problem.heads),
        "values": AXIS_CHOICES["values"] if problem.values != "normal" else (),
        "invalid": AXIS_CHOICES["invalid"] if problem.invalid != "none" else (),
        **{axis: (DEFAULTS[axis],) for axis in ("dropout", "autograd", "rank", "broadcast", "data", "huge", "fenced")},
        "v_dim": (8, 24, problem.head_dim),
        **{axis: AXIS_CHOICES.get(axis, (DEFAULTS[axis],)) for axis in problem.features if axis != "requests"},
        "replays": (0,),  # This is the number of CUDA graph replays.
        "opset": OPSETS if case.axis("opset") else (),
    }
    if problem.mask != "none":
        choices |= {axis: AXIS_CHOICES[axis] for axis in ("mask", "mask_type", "mask_fill")}
        shape = f"111{problem.mask_shape}"[-4:]
        flipped = (shape[:at] + ("bhqk"[at] if shape[at] == "1" else "1") + shape[at + 1 :] for at in range(4))
        choices["mask_shape"] = (*flipped, shape, shape[1:], shape[2:], shape[3:], "bhqk")
        yield from ({"mask_type": "additive", "mask_fill": fill} for fill in AXIS_CHOICES["mask_fill"])
        yield {"mask_type": "fp32", "dtype": "fp16"}
        yield from ({"mask": mask, "mask_type": "additive"} for mask in ("holes", "padding"))
    yield from ({axis: value} for axis, values in choices.items() for value in values)
    yield from ({"causal": False, "mask": mask} for mask in ("none", "lower", "padding", "holes"))
    yield {"causal": False, "mask": "holes", "mask_type": "additive"}
    yield from ({"causal": True, "mask": "none"}, {"heads": 4, "kv_heads": 2}, {"heads": 6, "kv_heads": 3})
    if problem.q_len < problem.kv_len <= 2 * _SIZES[-1]:
        yield {"causal": True, "mask": "none", "q_len": problem.kv_len}
    if problem.features:
        yield from ({"causal": False, "and_causal": False}, {"lengths": "none", "offset": ""}, {"past": 0})
    if packed_steps(case):
        yield from _request_changes(case)
    yield from _layout_changes(case)
    if case.after:  # This is an earlier call in the same process.
        alone = replace(case, after=None)
        yield case.after.axes() | {"after": alone}
        yield from ({"after": after} for after in (None, alone, changed(case.after, q_len=problem.q_len + 1)))


def _request_changes(case: Case) -> Iterator[Change]:
    """Varies a serving batch. Each of its steps is a list of requests, and a request is (queries, keys)."""
    steps, block = packed_steps(case), case.axis("block") or 16
    yield from itertools.chain(without_a_step(case), without_a_request(case))
    yield from ({"block": size} for size in (1, 7, 16, 256))
    yield {"flattened": not case.axis("flattened")}  # This passes each query as a request of its own.
    yield {"requests": packed.format_requests([steps[0]] * len(steps))}
    for remainder in (0, 1):  # This many keys follow the last full block.
        padded = (
            [(queries, keys + (remainder - keys) % block if keys else 0) for queries, keys in step] for step in steps
        )
        yield {"requests": packed.format_requests(padded)}


def _layout_changes(case: Case) -> Iterator[Change]:
    """Yields every layout for a tensor that is not contiguous, and a few for the others."""
    unusual = [tensor for tensor in case.problem.tensors if getattr(case.layouts, tensor) != "contiguous"]
    for tensor in case.problem.tensors:
        names = layout_names(tensor) if tensor in unusual else ("bshd", "stride2", "misaligned")
        yield from ({f"{tensor}_layout": name} for name in names)
        if tensor in unusual and tensor != "mask":
            yield from ({f"{tensor}_layout": "expanded", f"{tensor}_repeats": dim} for dim in "bh")
    if set(unusual) & set("qkv"):
        subsets = ("q", "k", "v", "qk", "qv", "kv", "qkv")
        for name, tensors in itertools.product(("bshd", "padded", "packed_qkv"), subsets):
            layouts = {f"{tensor}_layout": name if tensor in tensors else "contiguous" for tensor in "qkv"}
            yield layouts | {f"{tensor}_repeats": "" for tensor in "qkv"}


def _size_changes(case: Case) -> Iterator[Change]:
    for axis in _SCANNED_AXES:
        now, largest = case.axis(axis), _MAX_SIZE.get(axis, _SIZES[-1])
        longest_step = max(largest, now) // 2 if axis in _MAX_SIZE else largest
        near = {now + sign * step for step in (1, *_MODULI) if step <= longest_step for sign in (1, -1)}
        sizes = near | {size for size in _SIZES if size <= largest}
        yield from ({axis: size} for size in sorted(sizes) if size > 0)
    rows, keys = case.problem.q_len, case.problem.kv_len
    yield from ({"q_len": rows // 2 + 1, "kv_len": 2 * keys}, {"q_len": 2 * rows, "kv_len": keys // 2 + 1})
    yield from ({"q_len": keys}, {"kv_len": rows}, {"q_len": keys + 1, "kv_len": keys + 1})


def _bisect_limits(experiments: Experiments, base: Case, axis: str, varied: list[Case | None]) -> list[Case | None]:
    """Bisects below the least failing size of the axis and above the greatest. Returns the cases that it tried."""
    tried: list[Case | None] = []

    def fails(size: int) -> bool:
        tried.append(changed(base, **{axis: size}))
        return experiments.fails(tried[-1])

    sizes = {case.axis(axis) for case in (base, *varied) if case and case == changed(base, **{axis: case.axis(axis)})}
    if failing := list(filter(fails, sizes)):
        low, high = min(failing), max(failing)
        bisect(low, max((size for size in sizes if size < low), default=low), fails)
        bisect(high, min((size for size in sizes if size > high), default=high), fails)
    return tried


@functools.lru_cache(maxsize=2**16)  # Some facts build a mask, and each is evaluated many times.
def _holds(condition: str, case: Case) -> bool:
    return _parse(condition).holds(case)


def _topic(condition: str) -> str:
    name = _parse(condition).name
    if name in FACTS:
        return FACTS[name].topic
    return "layout" if name.endswith("_layout") else _AXIS_TOPICS.get(name, name)


def shared_conditions(cases: Sequence[Case]) -> Iterator[str]:
    """Yields the conditions that hold for all of these cases, the simplest first."""

    def values_of(axis: str) -> str:
        return ",".join(sorted({"default" if case.axis(axis) is None else str(case.axis(axis)) for case in cases}))

    facts = [f"{fact.name}=true" for fact in FACTS.values() if fact.topic]
    for case in cases:
        facts = [fact for fact in facts if _holds(fact, case)]
    yield from facts
    yield from (f"{axis}={values_of(axis)}" for axis in _AXES_WITH_VALUE_LISTS)
    for axis in SIZES:
        yield from _size_conditions(axis, {case.axis(axis) for case in cases})
    products = {case.problem.q_len * case.problem.kv_len for case in cases}
    rows, keys = min(case.problem.q_len for case in cases), min(case.problem.kv_len for case in cases)
    if rows * keys < min(products) / 1.5:  # The failure depends on the product of the two lengths.
        yield next(_size_conditions(LENGTH_PRODUCT, products))
    yield from (f"{axis}={values_of(axis)}" for axis in _LAST_RESORT_AXES)


def _size_conditions(name: str, sizes: set[int]) -> Iterator[str]:
    low, high = min(sizes), max(sizes)
    if low == high:
        yield f"{name}={low}"
    yield from (f"{name}={low}..", f"{name}=..{high}")
    for modulus in _MODULI if len(sizes) > 2 else ():
        remainders = {size % modulus for size in sizes}
        if len(remainders) == 1:
            yield f"{name}%{modulus}={low % modulus}"
        elif 0 not in remainders and high > modulus:
            yield f"{name}%{modulus}=1.."


def _choose_conditions(experiments: Experiments, base: Case, passing: list[Case]) -> list[str]:
    """Returns a few of the conditions that the failures share, chosen greedily to rule out the most passes."""
    failing = list(filter(experiments.fails, experiments.results))
    if any(case.problem.values == "normal" for case in failing):  # Other values may well hide a fault.
        passing = [case for case in passing if case.problem.values == base.problem.values]
    rules_out = {each: {case for case in passing if not _holds(each, case)} for each in shared_conditions(failing)}
    last_resorts = [each for each in rules_out if _parse(each).name in _LAST_RESORT_AXES]
    chosen, unexplained = list[str](), set(passing)
    for candidates in ([each for each in rules_out if each not in last_resorts], last_resorts):
        while True:
            gains = {each: len(rules_out[each] & unexplained) for each in candidates}
            useful = [each for each, gain in gains.items() if gain and _is_informative(each, gain, chosen)]
            if not useful:
                break
            chosen.append(max(useful, key=gains.__getitem__))
            unexplained -= rules_out[chosen[-1]]
    for condition in list(chosen):  # Later choices may have made a condition redundant.
        preferred = [each for each in chosen if each not in last_resorts or _topic(each) == "pattern"]
        if rules_out[condition] <= set().union(*(rules_out[each] for each in preferred if each != condition)):
            chosen.remove(condition)
    return [each for each in rules_out if each in chosen]


def _is_informative(condition: str, passes_ruled_out: int, chosen: list[str]) -> bool:
    """Rejects a last-resort condition that lists many values or the default, or whose topic is already covered."""
    name, values, _ = _parse(condition)
    if name not in _LAST_RESORT_AXES or not isinstance(values, tuple):
        return True
    is_short = len(values) <= min(_MAX_LISTED_VALUES, passes_ruled_out)
    return is_short and DEFAULTS[name] not in values and _topic(condition) not in map(_topic, chosen)


def _misleading_passes(experiments: Experiments, base: Case, condition: str, lacking: list[Case]) -> list[Case]:
    """Tries to make passing cases fail without the condition. Returns the cases whose pass proves nothing."""
    lacking = sorted(lacking, key=lambda case: _distance(base, case))
    is_statistical = experiments.found_only("bias", "noise", "dropout_rate", "dropout_correlated", "dropout_frozen")
    growth = 16 if is_statistical else 4  # It takes many elements to see a statistical fault.
    for case in (*lacking[:1], *lacking[1 + len(lacking) // 3 :][:1]):  # Try the nearest case, and a farther one.
        changes: list[Change] = [{"seed": 1}]
        if case.problem.mask != "none":
            changes += [{"mask": "holes"}, {"mask": "dead_rows"}]  # These hide random keys, and whole rows.
        if case.problem.mask_fill != "-inf":
            changes.append({"mask_fill": "min"})
        larger = {axis: growth * case.axis(axis) for axis in ("batch", "q_len", "kv_len", "head_dim")}
        changes += [{axis: size} for axis, size in larger.items() if size < 4 * _SIZES[-1]]
        candidates = filter(None, (changed(case, **change) for change in changes))
        found = experiments.first_failing(each for each in candidates if not _holds(condition, each))
        if found or (_topic(condition) != "values" and experiments.failing_with_any_values(case)):
            return lacking if is_statistical else [case]
    return []


def _distance(one: Case, other: Case) -> float:
    pairs = zip(one.axes().values(), other.axes().values(), strict=True)
    return sum(
        abs(ours - theirs) / max(ours, theirs, 1) if type(ours) is type(theirs) is int else ours != theirs
        for ours, theirs in pairs
    )
