"""Lists the conditions that a set of failing cases has in common. A trigger is stated in these conditions.

Finds what a failure needs: conditions that hold of every failing experiment, and rule out the passing ones.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from sdpa_cases import Case
from sdpa_cases.axes import AXES, DEFAULTS, NAMED_AXES, SIZES
from sdpa_cases.kinds import requests
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.layouts import element_bytes, layout_names
from sdpa_cases.operands.masks import BIASED_MASKS, visible_keys
from sdpa_cases.operands.packing import rows_of
from sdpa_cases.operands.placement import Placement
from sdpa_cases.problem import Problem
from sdpa_cases.suites.libraries import OPSETS
from sdpa_cases.traits import TRAITS, has_hidden_rows
from sdpa_cases.variation import changed
from sdpa_harness.diagnose.lab import Lab
from sdpa_harness.diagnose.shrink import Change, without_a_request, without_a_step

NAMES = {"q": "Q", "k": "K", "v": "V", "mask": "the mask", "grad_out": "grad_out"}
_OF_GRADIENTS = {name: f"{word}'s" for name, word in NAMES.items()} | {"sinks": "the sinks'"}
SIZE_NAMES = dict(zip(SIZES, ("batch", "heads", "KV heads", "Lq", "Lk", "D", "Dv"), strict=True))
MODULI = tuple(2**power for power in range(1, 10))
_DIMS = ("batch", "head", "row")
_LISTED_FEATURES = ("scores", "softmax", "opset")
_RELATIONS: dict[tuple[str, str], Callable[[Problem], bool]] = {
    ("GQA", "GQA"): lambda problem: problem.kv_heads != problem.heads,
    ("GQA", "no GQA"): lambda problem: problem.kv_heads == problem.heads,
    ("Dv", "Dv != D"): lambda problem: problem.v_dim != problem.head_dim,
    ("Lq", "Lq != Lk"): lambda problem: problem.q_len != problem.kv_len,
    ("Lq", "Lq = Lk"): lambda problem: problem.q_len == problem.kv_len,
    ("Lq", "Lq < Lk"): lambda problem: problem.q_len < problem.kv_len,
    ("Lq", "Lq > Lk"): lambda problem: problem.q_len > problem.kv_len,
    ("heads", "heads = Lk"): lambda problem: problem.heads == problem.kv_len,
}


@dataclass(frozen=True)
class Condition:
    topic: str
    text: str
    holds: Callable[[Case], bool] = field(compare=False)
    last_resort: bool = False  # It only lists what was seen to fail.
    listed: frozenset[object] = frozenset()

    @property
    def relates_both_lengths(self) -> bool:
        return self.topic == "Lq * Lk" or (self.topic == "Lq" and (self.topic, self.text) in _RELATIONS)


def shared_conditions(failing: Sequence[Case]) -> Iterator[Condition]:
    """Yields the conditions that hold of every failing case, the plainest first."""
    for topic, text in _facts(failing[0]):
        if all((topic, text) in _facts(case) for case in failing):
            yield Condition(topic, text, lambda case, fact=(topic, text): fact in _facts(case))  # type: ignore[misc]
    for axis in ("dtype", "mask_type", "mask_fill", "invalid", "autograd", "rank", "broadcast", *_LISTED_FEATURES):
        yield _among(failing, "mask" if axis.startswith("mask") else axis, axis)
    for axis, name in SIZE_NAMES.items():
        yield from _bounds(failing, name, lambda problem, axis=axis: getattr(problem, axis))  # type: ignore[misc]
    rows, keys = ([getattr(case.problem, axis) for case in failing] for axis in ("q_len", "kv_len"))
    if min(rows) * min(keys) < min(map(operator.mul, rows, keys)) / 1.5:  # One length can make up for the other.
        yield next(_bounds(failing, "Lq * Lk", lambda problem: problem.q_len * problem.kv_len))
    for topic, axis in {"values": "values", "pattern": "mask", "scale": "scale"}.items():
        yield _among(failing, topic, axis, last_resort=True)
    for tensor in NAMES:
        yield _among(failing, "layout", f"{tensor}_layout", last_resort=True)


def _among(failing: Sequence[Case], topic: str, axis: str, *, last_resort: bool = False) -> Condition:
    seen = {case.axis(axis) for case in failing}
    text = f"{axis.replace('_', ' ')} {' or '.join(sorted(map(str, seen)))}"
    return Condition(topic, text, lambda case: case.axis(axis) in seen, last_resort, frozenset(seen))


def _bounds(failing: Sequence[Case], name: str, size: Callable[[Problem], int]) -> Iterator[Condition]:
    def condition(text: str, holds: Callable[[int], bool]) -> Condition:
        return Condition(name, f"{name} {text}", lambda case: holds(size(case.problem)))

    seen = {size(case.problem) for case in failing}
    low, high = min(seen), max(seen)
    if low == high:
        yield condition(f"= {low}", lambda found: found == low)
    yield condition(f"> {low - 1}", lambda found: found >= low)
    yield condition(f"< {high + 1}", lambda found: found <= high)
    for modulus in MODULI if len(seen) > 2 else ():
        remainders = {each % modulus for each in seen}
        if len(remainders) == 1:
            yield condition(f"% {modulus} = {low % modulus}", lambda found, m=modulus: found % m == low % m)  # type: ignore[misc]
        elif 0 not in remainders and high > modulus:
            yield condition(f"% {modulus} != 0", lambda found, m=modulus: found % m != 0)  # type: ignore[misc]


@lru_cache(maxsize=4096)
def _facts(case: Case) -> dict[tuple[str, str], None]:
    problem, scale = case.problem, case.problem.scale
    masked = problem.mask != "none"
    features = [axis for axis in problem.features if axis not in (*_LISTED_FEATURES, "and_causal")]
    facts = {
        **_earlier_call_facts(case),
        ("values", "the captured values"): bool(problem.data),
        **{(axis, AXES[axis].phrase or axis.replace("_", " ")): True for axis in features},
        ("replay", "several steps"): problem.is_replay,
        **(_request_facts(problem) if isinstance(problem, PackedProblem) else {}),
        ("mask", "is_causal"): problem.is_causal,
        ("mask", "a mask"): masked,
        ("mask", "a mask or is_causal"): masked or problem.causal,
        ("mask", "no mask"): not masked,
        ("mask", "no is_causal"): not problem.is_causal,
        ("mask", "a bool mask"): masked and problem.mask_dtype == "bool",
        ("mask", "an additive mask"): masked and problem.mask_dtype != "bool",
        ("pattern", "a row with no visible key"): has_hidden_rows(case) or TRAITS["empty_rows"](case),
        ("pattern", "a mask that adds to the scores of visible keys"): problem.mask_dtype != "bool"
        and problem.mask in BIASED_MASKS,
        ("pattern", "a mask that differs between heads"): masked and _differs_between_heads(problem),
        **(_mask_shape_facts(case) if masked else {}),
        ("fence", "tensors that end where mapped memory ends"): problem.fenced,
        ("dropout", "dropout"): bool(problem.dropout),
        ("gradients", "a backward"): bool(problem.grads),
        **{("gradients", f"{_OF_GRADIENTS[name]} gradient"): True for name in problem.gradients.values()},
        ("gradients", "no backward"): not problem.grads,
        **{("gradients", f"no gradient of {NAMES[name]}"): name not in problem.grads for name in "qkv"},
        ("scale", "the default scale"): scale is None,
        ("scale", "an explicit scale"): scale is not None,
        ("scale", "scale <= 0"): scale is not None and scale <= 0,
        ("scale", "scale < 0"): scale is not None and scale < 0,
        **{fact: holds(problem) for fact, holds in _RELATIONS.items()},
        **{("layout", text): holds for text, holds in _layout_facts(case)},
    }
    return dict.fromkeys(fact for fact, holds in facts.items() if holds)


def _request_facts(problem: PackedProblem) -> dict[tuple[str, str], bool]:
    steps, block = problem.requests_by_step, problem.block
    rows = [row for step in steps for row in rows_of(step, 0, flattened=problem.flattened)]
    remainders = [row.keys % block for row in rows if block and row.queries]
    facts = {
        "a row with several queries": any(row.queries > 1 for row in rows),
        "a request with no query": not all(each.queries for step in steps for each in step),
        "a split that changes between steps": len({tuple(each.queries for each in step) for step in steps}) > 1,
        "a partly filled last block": any(remainders),
        "a request that fills its last block": not all(remainders),
    }
    return {("requests", text): holds for text, holds in facts.items()}


def _differs_between_heads(problem: Problem) -> bool:
    if "h" not in problem.mask_shape or problem.huge:
        return False
    visible = visible_keys(problem)
    return bool((visible != visible[..., :1, :, :]).any()) or (
        problem.mask_dtype != "bool" and problem.mask in BIASED_MASKS
    )


def _mask_shape_facts(case: Case) -> dict[tuple[str, str], bool]:
    shape = case.placements()["mask"].shape
    facts = {("mask", "a 1-D mask"): len(shape) == 1, ("mask", "a 4-D mask"): len(shape) == 4}
    for dim, size in zip(("batch", "head", "query", "key"), (1, 1, 1, *shape)[-4:], strict=True):
        if size == 1 or dim != "key":  # A full key dim is the norm, so it is not listed.
            facts["mask", f"a mask whose {dim} dim is {'1' if size == 1 else 'not 1'}"] = True
    return facts


def _layout_facts(case: Case) -> Iterator[tuple[str, bool]]:
    placements = case.placements()
    for tensor, placement in placements.items():
        name, size = NAMES[tensor], element_bytes(case.problem, tensor)
        shape, strides = (1, 1, 1, *placement.shape)[-4:], (0, 0, 0, *placement.strides)[-4:]
        dense = Placement.dense(shape).strides
        departs = [length > 1 and ours != plain for length, ours, plain in zip(shape, strides, dense, strict=True)]
        yield f"{name} to be contiguous", not any(departs)
        yield f"{name} not to be contiguous", any(departs)
        yield f"{name}'s last stride not to be 1", departs[3]
        yield f"{name}'s address not to be a multiple of 16 bytes", placement.offset * size % 16 != 0
        yield f"{name} to have a storage offset", placement.offset != 0
        for dim, word in enumerate(_DIMS):
            yield f"{name}'s {word} stride to be 0", departs[dim] and strides[dim] == 0
            yield f"{name}'s {word} stride to be 1", departs[dim] and strides[dim] == strides[3] == 1
            yield f"{name}'s {word} stride to differ from a contiguous one", departs[dim]
        yield f"{name}'s row stride to exceed its width", departs[2] and strides[2] > shape[3]
        yield f"{name}'s rows to overlap", departs[2] and strides[3] == 1 and strides[2] < shape[3]
        yield f"{name}'s row stride not to be a multiple of 16 bytes", strides[2] * size % 16 != 0
    for one, other in ("vk", "kq", "vq"):
        ours, theirs = placements[one].strides, placements[other].strides
        yield f"{NAMES[one]}'s row stride to differ from {NAMES[other]}'s", ours[2] != theirs[2]
        yield f"{NAMES[one]}'s row stride to exceed {NAMES[other]}'s", ours[2] > theirs[2]
    yield (
        "K and V to share a storage",
        bool(placements["k"].shared) and placements["k"].shared == placements["v"].shared,
    )


def _earlier_call_facts(case: Case) -> dict[tuple[str, str], bool]:
    if case.after is None:
        return {}

    def outline(call: Case) -> dict[str, Any]:
        strides = {f"{NAMES[name]}'s strides": each.strides for name, each in call.placements().items()}
        scale = call.problem.effective_scale
        return {
            "scale": scale,
            "dtype": call.problem.dtype,
            "mask": (call.problem.mask, call.problem.causal),
            **strides,
        }

    now, then = outline(case), outline(case.after)
    same_shapes = all(case.problem.shape(name) == case.after.problem.shape(name) for name in "qkv")
    facts = {"an earlier call": True, "an earlier call of the same shapes": same_shapes}
    facts |= {f"an earlier call that differs in {name}": then.get(name) != value for name, value in now.items()}
    return {("earlier calls", text): holds for text, holds in facts.items()}


_OTHER_MASKS = ("holes", "dead_rows")
_SCANNED = ("batch", "heads", "q_len", "kv_len", "head_dim")
_MAX_LISTED = 4
_SIZES = (1, 2, 3, 4, 7, 8, 9, 16, 24, 32, 33, 64, 65, 96, 127, 128, 129, 256, 257)
_LARGEST = {"batch": 4, "heads": 9, "head_dim": 129, "v_dim": 33}  # Larger sizes are tried only near the case's own.
_TOPICS: dict[str, Callable[[Case], Any]] = {
    "dtype": lambda case: case.problem.dtype,
    "mask": lambda case: case.problem.mask != "none",
    "scale": lambda case: case.problem.scale,
    "gradients": lambda case: bool(case.problem.grads),
    "GQA": lambda case: case.problem.heads == case.problem.kv_heads,
    "layout": lambda case: case.layouts,
    **{SIZE_NAMES[axis]: operator.attrgetter(f"problem.{axis}") for axis in _SCANNED},
}


@dataclass(frozen=True)
class Trigger:
    needs: list[str]
    indifferent: list[str]
    experiments: int

    def __str__(self) -> str:
        needs = f"needs {_listed(self.needs, ', and ')}" if self.needs else "needs nothing in particular"
        verb = "does" if len(self.indifferent) == 1 else "do"
        return needs + (f"; {_listed(self.indifferent, ' and ')} {verb} not matter" if self.indifferent else "")


def _listed(words: list[str], last: str) -> str:
    return last.join(filter(None, (", ".join(words[:-1]), words[-1])))


def find_trigger(lab: Lab, base: Case) -> Trigger:
    # A pass counts only near this case: where the shrinker has been, many faults have no room to show.
    varied = [changed(base, **change) for change in _sizes(base)]
    for axis in _SCANNED:
        varied += _edges(lab, base, axis, varied)
    varied += [changed(base, **change) for change in _one_at_a_time(base)]
    passing = [
        case
        for case in dict.fromkeys(varied)
        if case and not lab.fails(case) and case in lab.results and lab.is_clear(case) and not _hides_keys(case, base)
    ]
    challenged: set[Condition] = set()
    while unchallenged := [each for each in (_induced(lab, base, passing)) if each not in challenged]:
        challenged.add(unchallenged[0])
        passing = _after_challenge(lab, base, unchallenged[0], passing)
    conditions = _induced(lab, base, passing)
    failing, topics = list(filter(lab.fails, list(lab.results))), {each.topic for each in conditions}
    topics |= {"mask"} if "pattern" in topics else set()
    topics |= {"Lq", "Lk"} if any(each.relates_both_lengths for each in conditions) else set()
    indifferent = [
        topic for topic, value in _TOPICS.items() if topic not in topics and len(set(map(value, failing))) > 1
    ]
    return Trigger([each.text for each in conditions], indifferent, len(lab.results))


def _hides_keys(case: Case, base: Case) -> bool:
    """Returns whether a pass says little: one key leaves no softmax, and is_causal with few rows hides late keys."""
    problem = case.problem
    return problem.kv_len == 1 or (problem.causal and not base.problem.causal and problem.q_len < problem.kv_len)


def _one_at_a_time(case: Case) -> Iterator[Change]:
    problem = case.problem
    choices: dict[str, tuple[Any, ...]] = {
        "dtype": NAMED_AXES["dtype"],
        "scale": (None, 1.0, 0.3, -0.5, *([0.0] if (problem.scale or 1) < 0 else [])),
        "grads": ("", "q", "k", "v", "m", "qkv", "qkvm", "km", *(("s", "qkvs") if problem.sinks else ())),
        "kv_heads": (1, problem.heads),
        "values": NAMED_AXES["values"] if problem.values != "normal" else (),
        "invalid": NAMED_AXES["invalid"] if problem.invalid != "none" else (),
        **{axis: (DEFAULTS[axis],) for axis in ("dropout", "autograd", "rank", "broadcast", "data", "huge", "fenced")},
        "v_dim": (8, 24, problem.head_dim),
        **{axis: NAMED_AXES.get(axis, (DEFAULTS[axis],)) for axis in problem.features if axis != "requests"},
        "replays": (0,),
        "opset": OPSETS if problem.opset else (),
    }
    if problem.mask != "none":
        choices |= {axis: NAMED_AXES[axis] for axis in ("mask", "mask_type", "mask_fill")}
        shape = f"111{problem.mask_shape}"[-4:]
        flipped = (shape[:at] + ("bhqk"[at] if shape[at] == "1" else "1") + shape[at + 1 :] for at in range(4))
        choices["mask_shape"] = (*flipped, shape, shape[1:], shape[2:], shape[3:], "bhqk")
        yield from ({"mask_type": "additive", "mask_fill": fill} for fill in NAMED_AXES["mask_fill"])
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
    if isinstance(problem, PackedProblem):
        yield from _other_requests(case, problem)
    yield from _layouts(case)
    if case.after:
        alone = replace(case, after=None)
        yield case.after.axes() | {"after": alone}
        yield from ({"after": after} for after in (None, alone, changed(case.after, q_len=problem.q_len + 1)))


def _other_requests(case: Case, problem: PackedProblem) -> Iterator[Change]:
    steps, block = problem.requests_by_step, problem.block or 16
    yield from itertools.chain(without_a_step(case), without_a_request(case))
    yield from ({"block": size} for size in (1, 7, 16, 256))
    yield from ({"flattened": not problem.flattened}, {"requests": requests.written([steps[0]] * len(steps))})
    for rest in (0, 1):  # This many keys spill past the last full block.
        lengths = ([(queries, keys and keys + (rest - keys) % block) for queries, keys in step] for step in steps)
        yield {"requests": requests.written(lengths)}


def _layouts(case: Case) -> Iterator[Change]:
    """Yields every layout for a tensor that is not contiguous, and a few for the others."""
    plain = {
        f"{tensor}_{axis}": value for tensor in "qkv" for axis, value in (("layout", "contiguous"), ("repeats", ""))
    }
    unusual = [tensor for tensor in case.problem.tensors if getattr(case.layouts, tensor) != "contiguous"]
    for tensor in case.problem.tensors:
        names = layout_names(tensor) if tensor in unusual else ("bshd", "stride2", "misaligned")
        yield from ({f"{tensor}_layout": name} for name in names)
        if tensor in unusual and tensor != "mask":
            yield from ({f"{tensor}_layout": "expanded", f"{tensor}_repeats": dim} for dim in "bh")
    for name in ("bshd", "padded", "packed_qkv") if set(unusual) & set("qkv") else ():
        for count in (1, 2, 3):
            for tensors in itertools.combinations("qkv", count):
                yield plain | {f"{tensor}_layout": name for tensor in tensors}


def _sizes(case: Case) -> Iterator[Change]:
    for axis in _SCANNED:
        now, largest = case.axis(axis), _LARGEST.get(axis, _SIZES[-1])
        steps = [step for step in (1, *MODULI) if step <= (largest if axis.endswith("len") else max(largest, now) // 2)]
        sizes = {
            *(size for size in _SIZES if size <= largest),
            *(now + sign * step for step in steps for sign in (1, -1)),
        }
        yield from ({axis: size} for size in sorted(sizes) if size > 0)
    rows, keys = case.problem.q_len, case.problem.kv_len
    yield from ({"q_len": rows // 2 + 1, "kv_len": 2 * keys}, {"q_len": 2 * rows, "kv_len": keys // 2 + 1})
    yield from ({"q_len": keys}, {"kv_len": rows}, {"q_len": keys + 1, "kv_len": keys + 1})


def _edges(lab: Lab, base: Case, axis: str, varied: list[Case | None]) -> list[Case | None]:
    """Returns the cases met in bisecting below the least failing size, and above the greatest."""
    sizes = {case.axis(axis) for case in (base, *varied) if case and case == changed(base, **{axis: case.axis(axis)})}
    failing, met = [size for size in sizes if lab.fails(changed(base, **{axis: size}))], []
    for edge, nearest in ((min, max), (max, min)) if failing else ():
        inside = edge(failing)
        outside = nearest((size for size in sizes - {inside} if edge(size, inside) == size), default=inside)
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            met.append(changed(base, **{axis: middle}))
            inside, outside = (middle, outside) if lab.fails(met[-1]) else (inside, middle)
    return met


def _induced(lab: Lab, base: Case, evidence: list[Case]) -> list[Condition]:
    failing, passing = list(filter(lab.fails, list(lab.results))), set(evidence)
    if any(case.problem.values == "normal" for case in failing):  # Other values may well hide a fault.
        passing = {case for case in passing if case.problem.values == base.problem.values}
    rules_out = {each: {case for case in passing if not each.holds(case)} for each in shared_conditions(failing)}
    chosen: list[Condition] = []
    for last_resort in (False, True):
        while True:
            left = {each: cases & passing for each, cases in rules_out.items() if each.last_resort == last_resort}
            if last_resort:
                left = {each: cases for each, cases in left.items() if _is_informative(each, cases, chosen)}
            best = max(left, key=lambda each: len(left[each]), default=None)
            if best is None or not left[best]:
                break
            chosen.append(best)
            passing -= left[best]
    return _without_the_needless(chosen, rules_out)


def _is_informative(condition: Condition, ruled_out: set[Case], chosen: list[Condition]) -> bool:
    """Returns whether a list of failing values is short enough to tell, and no plainer condition covers its topic."""
    is_short = len(condition.listed) <= min(_MAX_LISTED, len(ruled_out))
    is_new = all(each.topic != condition.topic for each in chosen)
    return is_short and is_new and not condition.listed & {"normal", "contiguous", "none", None}


def _without_the_needless(chosen: list[Condition], rules_out: dict[Condition, set[Case]]) -> list[Condition]:
    for condition in list(chosen):
        others = [
            rules_out[each]
            for each in chosen
            if each != condition and (each.topic == "pattern" or not each.last_resort)
        ]
        if rules_out[condition] <= set().union(*others):
            chosen.remove(condition)
    return sorted(chosen, key=list(rules_out).index)


def _after_challenge(lab: Lab, base: Case, condition: Condition, passing: list[Case]) -> list[Case]:
    """Tries other values and larger sizes to fail without the condition. Returns the passes that still count."""
    others = [each for each in _induced(lab, base, passing) if each != condition]
    lacking = [case for case in passing if not condition.holds(case) and all(each.holds(case) for each in others)]
    lacking.sort(key=lambda case: _distance(base, case))
    for case in (*lacking[:1], *lacking[1:][len(lacking) // 3 :][:1]):  # It tries the nearest, and one further off.
        growth = 16 if lab.is_statistical else 4
        sizes = {axis: case.axis(axis) for axis in ("batch", "q_len", "kv_len", "head_dim")}
        changes: list[Change] = [{"seed": 1}, *({"mask": mask} for mask in _OTHER_MASKS if case.problem.mask != "none")]
        changes += [{"mask_fill": "min"}] if case.problem.mask_fill != "-inf" else []
        changes += [{axis: growth * size} for axis, size in sizes.items() if growth * size < 4 * _SIZES[-1]]
        candidates = (each for change in changes if (each := changed(case, **change)) and not condition.holds(each))
        if lab.first_failing(candidates) or (condition.topic != "values" and lab.failing_with_any_values(case)):
            return [each for each in passing if each not in (lacking if lab.is_statistical else [case])]
    return passing


def _distance(one: Case, other: Case) -> float:
    pairs = zip(one.axes().values(), other.axes().values(), strict=True)
    return sum(
        abs(ours - theirs) / max(ours, theirs, 1) if type(ours) is type(theirs) is int else ours != theirs
        for ours, theirs in pairs
    )
