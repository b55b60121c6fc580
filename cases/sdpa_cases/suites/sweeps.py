"""Generates sweeps that vary one thing at a time and keep the rest plain, so that a failure shows its own cause.

Generates what the covering arrays leave out: exact sizes, unusual calls, and calls just past a kernel's limits.

Generates a case for each code path that kernels choose by dtype, head dim, lengths, grouping and mask.

A fault lives in one path, and pairs of axes do not reach it. So the axes that choose a path are crossed in full, and
the others are drawn. docs/suites.md says where the values come from.

Generates the sweeps of the suite `features`, which hold what its covering array leaves out.
"""

import itertools
from collections.abc import Iterator, Sequence

from sdpa_cases.axes import DTYPES
from sdpa_cases.case import Case, grid
from sdpa_cases.coverage.factors import TAILS
from sdpa_cases.dice import Dice
from sdpa_cases.suites import families
from sdpa_cases.suites.families import DECODE_LENGTHS, GROUPS, MODERNBERT, Axes
from sdpa_cases.suites.smoke import smoke

_GPU_DTYPES = ("fp16", "bf16", "fp32")
_LENGTHS = ((1, 257), (62, 62), (64, 192), (129, 97), (128, 128), (261, 300), (33, 1023))


def head_dims() -> Iterator[Case]:
    """Yields ragged lengths, causal masks and a strided V for each head dim and dtype, as each has its own kernel."""
    for dtype, head_dim in itertools.product(("fp16", "bf16"), (32, 64, 96, 128, 256)):
        axes: families.Axes = {"dtype": dtype, "batch": 1, "heads": 2, "head_dim": head_dim, "grads": "qkv"}
        for q_len, kv_len in ((65, 129), (130, 63)):
            yield from grid(**axes, **families.MODERNBERT, q_len=q_len, kv_len=kv_len, causal=[False, True])
        yield from grid(**axes, q_len=33, kv_len=72, values=["overflow", "negative"])


def values() -> Iterator[Case]:
    for dtype in DTYPES:
        axes: families.Axes = {"dtype": dtype, "heads": 2, "head_dim": 64, "grads": "qkv"}
        yield from families.hard_values(**axes, q_len=67, kv_len=261)
        yield from families.hard_values(**axes, q_len=133, causal=True)
        yield from families.hard_values(**axes, q_len=64, kv_len=192, mask="holes", mask_shape="b1qk")
        yield from families.hard_values(
            **axes, q_len=20, kv_len=136, mask="left_padding", mask_type="additive", mask_shape="b11k"
        )
        # The products exceed fp16's range, first with ordinary logits, and then with logits that exceed it too.
        yield from grid(**axes, q_len=40, kv_len=72, values="overflow", scale=[2.0**-19, 1])
        yield from grid(
            **axes, batch=1, q_len=32, kv_len=[1025, 4099], values=["normal", "negative", "offset", "count", "pick"]
        )
    for dtype in ("fp16", "bf16"):
        yield from grid(dtype=dtype, batch=1, heads=1, q_len=[1, 3], kv_len=[4096, 8193], head_dim=128, values="count")
        yield Case.of(dtype=dtype, batch=1, heads=1, q_len=1030, head_dim=64, causal=True, values="count", grads="qkv")
        yield Case.of(dtype=dtype, batch=1, heads=1, q_len=1030, kv_len=72, head_dim=64, grads="qkv")
    # Each of four thousand keys carries half of some row's weight, in the forward and in the backward.
    yield Case.of(dtype="bf16", batch=1, heads=1, q_len=2050, kv_len=4099, head_dim=128, values="pair", grads="qkv")


def dropout() -> Iterator[Case]:
    for dtype in _GPU_DTYPES:
        axes: families.Axes = {"dtype": dtype, "head_dim": 64, "grads": "qkv"}
        yield from grid(**axes, q_len=136, kv_len=200, dropout=[0.125, 0.5])
        yield Case.of(**axes, q_len=70, heads=4, kv_heads=2, causal=True, dropout=0.25, **families.MODERNBERT)
        yield Case.of(**axes, q_len=40, kv_len=72, mask="padding", mask_shape="b11k", dropout=0.1)


def model_layouts_by_length() -> Iterator[Case]:
    for dtype, (q_len, kv_len), causal in itertools.product(_GPU_DTYPES, _LENGTHS, (False, True)):
        yield from families.model_layouts(
            dtype=dtype, heads=2, q_len=q_len, kv_len=kv_len, head_dim=64, causal=causal, grads="qkv"
        )


def layouts_and_sizes() -> Iterator[Case]:
    for dtype in DTYPES:
        yield from families.one_strided_tensor(dtype=dtype, q_len=136, head_dim=32, causal=True, grads="qkv")
        yield from families.one_strided_tensor(
            dtype=dtype, q_len=40, kv_len=264, mask="holes", mask_type="additive", grads="qkv"
        )
        yield from families.broadcasts(dtype=dtype, q_len=65, kv_len=136, grads="qkv")
        yield from families.broadcasts(dtype=dtype, q_len=1, kv_len=72, causal=True)
        yield from grid(
            dtype=dtype, heads=8, kv_heads=[1, 2], q_len=[1, 65], kv_len=[65, 300], causal=[False, True], grads="qkv"
        )
        yield from grid(dtype=dtype, q_len=35, kv_len=67, head_dim=[1, 4, 20, 40, 96, 128, 256], grads=["", "qkv"])
        yield from grid(
            dtype=dtype, q_len=35, kv_len=67, head_dim=64, v_dim=[8, 128], causal=[False, True], grads="qkv"
        )
        yield from grid(dtype=dtype, q_len=67, scale=[1, 0.02, 0, -0.5], causal=[False, True], grads="qkv")
        yield from grid(dtype=dtype, q_len=35, kv_len=67, grads=["q", "k", "v"])


def masks_by_dtype(dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype, mask_type in itertools.product(dtypes, ("bool", "additive")):
        yield from families.mask_broadcasts(
            dtype=dtype, q_len=35, kv_len=72, mask="dead_rows", mask_type=mask_type, grads="qkv"
        )
        for q_len, kv_len in ((192, 192), (20, 361), (140, 70)):
            yield from families.model_masks(
                dtype=dtype, heads=4, q_len=q_len, kv_len=kv_len, mask_type=mask_type, grads="qkv"
            )
        yield from grid(
            dtype=dtype,
            heads=8,
            kv_heads=[1, 2],
            kv_len=72,
            mask="holes",
            mask_type=mask_type,
            mask_shape=["bhqk", "1h1k", "b1qk"],
            grads="qkv",
        )
        yield from families.model_masks(dtype=dtype, heads=4, kv_heads=2, kv_len=640, mask_type=mask_type)


def mask_fills_and_gradients() -> Iterator[Case]:
    for dtype, fill in itertools.product(DTYPES, ("min", "-1e4")):
        yield from families.model_masks(dtype=dtype, q_len=72, mask_type="additive", mask_fill=fill, grads="qkv")
    learned_bias: families.Axes = {"q_len": 35, "mask": "dead_rows", "mask_type": "additive", "grads": ["qkvm", "m"]}
    yield from grid(**learned_bias, dtype=list(DTYPES), kv_len=133, mask_shape=["bhqk", "1hqk", "b11k", "qk"])
    yield from grid(**learned_bias, dtype=list(DTYPES), kv_len=72, mask_shape=["1hqk", "b11k"], mask_layout="expanded")


def each_length(**axes: object) -> Iterator[Case]:
    """Yields each exact length once as q_len and once as kv_len, since the arrays cover only classes of lengths."""
    for length in itertools.chain(*TAILS.values()):
        yield Case.of(**axes, batch=1, heads=2, q_len=length, kv_len=24)
        yield Case.of(**axes, batch=1, heads=2, q_len=24, kv_len=length, v_layout="bshd")


def coinciding_sizes(**axes: object) -> Iterator[Case]:
    """Yields cases with equal sizes, which let a mixed-up dim past every shape check."""
    for batch, heads, length, head_dim in ((2, 16, 16, 64), (8, 8, 8, 8), (2, 3, 64, 64), (2, 32, 5, 32)):
        sizes: Axes = {"batch": batch, "heads": heads, "q_len": length, "head_dim": head_dim}
        yield Case.of(**axes, **sizes, **families.MODERNBERT, grads="qkv", grad_out_layout="bshd")


def stated_strides(**axes: object) -> Iterator[Case]:
    """Yields explicit strides: dim orders that no named layout has, overlapping rows, and strides on dims of size 1."""
    sizes: Axes = {"q_len": 24, "kv_len": 136, "head_dim": 16, "grads": "qkv"}
    yield Case.of(**axes, **sizes, k_layout="2176x4352x16x1", v_layout="16x32x104x1+24")
    yield Case.of(**axes, **sizes, q_layout="8x16x8x1", k_layout="0x8x16x1")
    yield Case.of(**axes, **sizes, mask="holes", mask_type="additive", mask_shape="qk", mask_layout="1x1")
    yield Case.of(**axes, batch=1, heads=4, q_len=1, kv_len=136, q_layout="0x16x4608x1", grads="qkv")
    yield Case.of(**axes, heads=1, head_dim=1, q_layout="17x3x1x7", k_layout="17x17x1x5", grads="qkv")


def empty_tensors(**axes: object) -> Iterator[Case]:
    for sizes in ({"batch": 0}, {"q_len": 0, "kv_len": 9}, {"kv_len": 0}, {"q_len": 0}):
        yield from grid(**axes, **sizes, grads=["", "qkv"])
        yield Case.of(**axes, **sizes, causal=True)
        yield Case.of(**axes, **sizes, mask="all", mask_type="additive")


def causal_biases(**axes: object) -> Iterator[Case]:
    for q_len, kv_len in ((1, 130), (33, 200), (72, 72), (130, 131)):
        sizes: Axes = {"batch": 1, "q_len": q_len, "kv_len": kv_len, "head_dim": 64}
        yield from grid(**axes, **sizes, mask="lower_right", mask_type="causal_bias", grads=["", "qkv"])
    yield Case.of(**axes, heads=4, kv_heads=2, kv_len=72, mask="lower_right", mask_type="causal_bias", head_dim=20)
    yield Case.of(**axes, kv_len=72, mask="lower", mask_type="causal_bias", grads="qkv")


def low_ranks(**axes: object) -> Iterator[Case]:
    yield from grid(**axes, kv_len=40, mask="holes", mask_shape="k", mask_type=["bool", "additive"])
    yield from grid(**axes, rank=2, batch=1, heads=1, kv_len=40, causal=[False, True], grads="qkv")


def just_outside() -> Iterator[Case]:
    """Yields calls just past each limit of a fused kernel, which must either decline them or get them right."""
    axes: Axes = {"dtype": "fp16", "batch": 1, "heads": 2, "q_len": 33, "kv_len": 72}
    yield from grid(**axes, head_dim=[12, 136, 200, 264, 520], grads=["", "qkv"])
    yield from grid(**axes, head_dim=192, v_dim=128, grads=["", "qkv"])
    yield Case.of(**axes, head_dim=64, v_dim=60, grads="qkv")
    yield Case.of(**axes, head_dim=256, dropout=0.1, grads="qkv")
    yield Case.of(**{**axes, "q_len": 1}, head_dim=64, dropout=0.25)
    yield Case.of(**{**axes, "dtype": "fp32"}, head_dim=6, grads="qkv")


def equal_features() -> Iterator[Case]:
    """Yields dot products of equal terms, whose rounding errors add up. A right kernel must pass."""
    axes: Axes = {"batch": 1, "heads": 1, "q_len": 32, "kv_len": 64, "grads": "qkv"}
    yield from grid(
        **axes, dtype=["fp32", "bf16"], head_dim=128, values="offset", v_repeats="d", grad_out_repeats="bhld"
    )
    yield from grid(**axes, dtype=["fp32", "bf16"], head_dim=512, q_repeats="d", k_repeats="d")


def model_sized(**axes: object) -> Iterator[Case]:
    """Yields calls of real models' sizes: decode, prefill, and an encoder layer."""
    decoder: Axes = {"batch": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "q_layout": "bshd"}
    cached: Axes = {"k_layout": "cache", "v_layout": "cache"}
    yield Case.of(**axes, **decoder, **cached, q_len=1, kv_len=4097)
    yield Case.of(**axes, **decoder, **cached, q_len=8, kv_len=2000, mask="padded_lower", mask_shape="b1qk")
    yield Case.of(**axes, **decoder, q_len=160, causal=True, k_layout="bshd", v_layout="bshd", grads="qkv")
    yield Case.of(**axes, **families.MODERNBERT, heads=12, q_len=200, head_dim=64, mask="padding", mask_shape="b11k")


HEAD_DIMS = (16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 160, 192, 224, 256)
HEAD_DIM_PAIRS = (
    *((192, 128), (576, 512), (96, 64), (128, 96), (128, 64), (256, 128), (64, 32)),
    *((32, 64), (64, 128), (96, 128), (128, 256), (64, 256), (64, 512)),
)
_HALF = ("fp16", "bf16")
_DTYPES = (*_HALF, "fp32")
_LAYOUTS: list[Axes] = [{}, {f"{tensor}_layout": "bshd" for tensor in "qkv"}, MODERNBERT]


def each(axis: str, values: Sequence[object]) -> list[Axes]:
    return [{axis: value} for value in values]


def crossed(paths: Sequence[list[Axes]], drawn: Sequence[list[Axes]] = (), **fixed: object) -> Iterator[Case]:
    """Yields a case for every combination of `paths`, with one choice drawn from each list of `drawn`."""
    dice = Dice(len(paths))
    for parts in itertools.product(*paths):
        chosen = (fixed, *map(dice.pick, drawn), *parts)
        yield Case.of(**{axis: value for part in chosen for axis, value in part.items()})


def prefill() -> Iterator[Case]:
    """Yields each head dim in each dtype, on one whole tile and on ragged ones. Gradients bring inference along."""
    whole: list[Axes] = [{"q_len": 64}, {"q_len": 64, "causal": True}]
    ragged: list[Axes] = [
        {"q_len": 37, "kv_len": 139},
        {"q_len": 133, "causal": True},
        {"q_len": 133, "kv_len": 32, "mask": "holes", "mask_shape": "b1qk"},
    ]
    pairs: list[Axes] = [{"head_dim": head_dim, "v_dim": v_dim} for head_dim, v_dim in HEAD_DIM_PAIRS]
    dtypes, fixed = each("dtype", _DTYPES), {"batch": 1, "heads": 2, "grads": "qkv"}
    yield from crossed([dtypes, each("head_dim", HEAD_DIMS), whole + ragged], [_LAYOUTS], **fixed)
    yield from crossed([dtypes, pairs, [whole[1], ragged[0]]], [_LAYOUTS], **fixed)


def few_queries() -> Iterator[Case]:
    """Yields the calls that take a kernel for a few queries, with each way of broadcasting a mask."""
    shapes = each("mask_shape", ("bhqk", "b1qk", "1hqk", "11qk", "b11k", "1h1k"))
    queries = [{"q_len": 1}, {"q_len": 5}]
    paths = [each("dtype", _DTYPES), each("head_dim", (64, 96, 128, 256)), shapes, queries]
    drawn = [each("mask_type", ("bool", "additive")), each("kv_len", (24, 70, 133))]
    yield from crossed(paths, drawn, heads=2, mask="holes")
    paths = [each("head_dim", (64, 128)), each("q_len", (2, 3, 4, 8, 9, 16)), shapes[1:3]]
    yield from crossed(paths, [each("dtype", _DTYPES), *drawn], heads=2, mask="holes")
    yield from crossed(
        [each("dtype", _DTYPES), shapes, queries], drawn[:1], heads=2, mask="holes", kv_len=1030, head_dim=64
    )


def groupings() -> Iterator[Case]:
    """Yields decode for each real grouping, since kernels pack a group's heads into the rows of one tile."""
    groups: list[Axes] = [{"heads": group * kv_heads, "kv_heads": kv_heads} for group, kv_heads in _groups()]
    dims = each("head_dim", (64, 128))
    yield from crossed([groups, each("kv_len", DECODE_LENGTHS), each("dtype", _HALF)], [dims], batch=1, q_len=1)
    maskings: list[Axes] = [
        {"q_len": 3, "kv_len": 250, "mask": "lower_right", "mask_shape": "qk"},
        {"q_len": 19, "causal": True, "grads": "qkv"},
    ]
    yield from crossed([groups, maskings], [each("dtype", _DTYPES), dims], batch=1)


def _groups() -> list[tuple[int, int]]:
    return [(group, 2 if group <= 8 else 1) for group in GROUPS]


def long_keys() -> Iterator[Case]:
    """Yields keys just past 2^13 to 2^17, where 16-bit indices and tables of splits end. Few queries keep it cheap."""
    maskings: list[Axes] = [
        {},
        {"mask": "padding"},
        {"mask": "left_padding", "mask_type": "additive", "mask_shape": "b11k"},
        {"mask": "holes", "mask_shape": "qk"},
    ]
    fixed: Axes = {"batch": 1, "heads": 1, "head_dim": 64}
    queries, dtypes = each("q_len", (1, 9)), each("dtype", _HALF)
    yield from crossed([each("kv_len", (8200, 16400)), maskings], [queries, each("dtype", _DTYPES)], **fixed)
    yield from crossed([each("kv_len", (33000,)), maskings, queries], [dtypes], **fixed)
    yield from crossed([each("kv_len", (66000,)), maskings[::3], dtypes], [queries], **fixed)
    yield from crossed([each("kv_len", (131100,)), maskings[::3]], [queries, dtypes], **fixed | {"head_dim": 32})
    yield Case.of(**fixed, dtype="fp16", q_len=9, kv_len=32769, mask="padding")
    yield Case.of(**fixed, dtype="bf16", q_len=2, kv_len=33000, grads="qkv")


def fenced() -> Iterator[Case]:
    """Yields tensors that end where mapped memory ends, with a last tile that is short of rows, keys or features."""
    calls: list[Axes] = [
        {"q_len": 1, "kv_len": 75},
        {"q_len": 67, "causal": True, "grads": "qkv"},
        {"q_len": 19, "kv_len": 136, "mask": "holes", "mask_type": "additive", "grads": "qkv"},
        {"q_len": 19, "kv_len": 80, "mask": "padding", "mask_shape": "b11k", "heads": 4},
    ]
    paths = [each("dtype", _DTYPES), each("head_dim", (64, 80, 128)), calls]
    yield from crossed(paths, [_LAYOUTS], heads=2, kv_heads=2, fenced=True)


def without_features() -> Iterator[Case]:
    """Yields a head dim of 0, where every score is 0 and the answer is the mean of V."""
    yield from grid(dtype=["fp16", "fp32"], head_dim=0, v_dim=8, causal=[False, True], grads=["", "v"])
    yield Case.of(head_dim=0, v_dim=1, mask="holes", mask_type="additive")


def paths() -> Iterator[Case]:
    for family in (prefill, few_queries, groupings, long_keys, fenced, without_features):
        yield from family()


_FEATURES: list[Axes] = [{"left": 20}, {"softcap": 1.5}, {"alibi": True}, {"sinks": True}, {"lse": True}]
_ALL: Axes = {axis: value for feature in _FEATURES for axis, value in feature.items()}
_SMALL: Axes = {"batch": 1, "heads": 2, "head_dim": 64}
_EITHER_HALF = each("dtype", ("fp16", "bf16"))


def dense_sweeps() -> Iterator[Case]:
    training: Axes = {**_SMALL, "heads": 4, "kv_heads": 2, "q_len": 40, "kv_len": 75}
    for count in range(1, len(_FEATURES) + 1):
        for chosen in itertools.combinations(_FEATURES, count):
            axes = {axis: value for feature in chosen for axis, value in feature.items()}
            yield Case.of(**training, **axes, dtype="fp16", causal=count % 2, grads="qkv" + "s" * ("sinks" in axes))
    # A window's edge falls on either side of a tile's, or beyond all keys. `count` makes one key stand out.
    windows = [(0, 0), (1, 0), (0, 1), (63, 0), (64, 64), (65, 1), (127, 0), (128, -1), (-1, 0), (-1, 64), (500, 500)]
    edges: list[Axes] = [{"left": left, "right": right} for left, right in windows]
    shapes: list[Axes] = [{"q_len": 200, "heads": 1, "grads": "qkv"}, {"q_len": 2, "kv_len": 300, "values": "count"}]
    yield from crossed([edges, shapes], [_EITHER_HALF], **_SMALL)
    # Models cap at 30 or 50, which only large scores reach. Far beyond it, a tanh made of exp() overflows.
    caps: list[Axes] = [{"values": "large", "scale": 0.5}, {"values": "overflow"}, {"values": "normal"}]
    yield from crossed(
        [caps, each("softcap", (30.0, 50.0))], [_EITHER_HALF], **_SMALL, q_len=70, causal=True, grads="qkv"
    )
    contexts: list[Axes] = [
        {"q_len": 1, "kv_len": 4099, "mask": "left_padding", "mask_shape": "b11k", "left": -1},
        {"q_len": 1, "kv_len": 250, "heads": 16, "kv_heads": 1},
        {"q_len": 33, "heads": 6, "kv_heads": 3, "head_dim": 80},
        {"q_len": 33, "head_dim": 256, "causal": True, "grads": "qkv"},
        {"q_len": 33, "head_dim": 192, "v_dim": 128},
        {"q_len": 33, "kv_len": 70, "mask": "padded_lower", "mask_type": "additive", "mask_fill": "min", "batch": 2},
        {"q_len": 33, "kv_len": 70, "mask": "lower_right", "mask_shape": "qk", "grads": "qkv"},
        {"q_len": 33, "kv_len": 70, "mask": "holes", "mask_type": "additive", "grads": "qkvm"},
        {"q_len": 33, "kv_len": 1},
        {"q_len": 67, "causal": True, "grads": "qkv", "fenced": True},
    ]
    yield from crossed([[*_FEATURES[2:], _ALL], contexts], [_EITHER_HALF], **_SMALL)
    # With the query at the end of the keys, a window leaves the first splits of a long decode empty.
    yield from crossed(
        [[{"sinks": True}, _ALL], each("left", (127, 1000))], [_EITHER_HALF], **_SMALL, q_len=1, kv_len=4099
    )
    yield from crossed(
        [[{"sinks": True}, _ALL]], [_EITHER_HALF], **_SMALL | {"heads": 1}, q_len=400, left=40, causal=True
    )
    yield from grid(**_SMALL, dtype="fp16", q_len=33, sinks=True, grads=["s", "vs"])
    yield from grid(**_SMALL, **_ALL, dtype="fp64", q_len=33, causal=[False, True], grads="qkvs")


def pr_sweeps() -> Iterator[Case]:
    yield from smoke()
    yield from layouts_and_sizes()
    yield from masks_by_dtype(("bf16",))
    yield from mask_fills_and_gradients()
    yield from families.also_without_gradients([*values(), *dropout(), *head_dims()])
    yield from grid(dtype=["fp16", "bf16", "fp32"], q_len=[1, 5], kv_len=[1, 2, 7], head_dim=[8, 16, 32], grads="qkv")
    yield from families.after_a_similar_call(dtype="bf16", q_len=45, kv_len=136, head_dim=64, grads="qkv")
    yield from families.after_a_similar_call(dtype="fp32", q_len=49, kv_len=136, head_dim=64, grads="qkv")

    yield from each_length(dtype="bf16", head_dim=64, grads="qkv")
    yield from coinciding_sizes(dtype="bf16")
    yield from stated_strides(dtype="fp16")
    yield from empty_tensors(dtype="fp16")
    yield from causal_biases(dtype="bf16")
    yield from low_ranks(dtype="fp32")
    yield from just_outside()
    yield from model_sized(dtype="bf16")
    yield from families.invalid_calls(dtype="fp16", kv_len=40)
    yield from paths()
    yield from equal_features()


def nightly_sweeps() -> Iterator[Case]:
    yield from model_layouts_by_length()
    yield from masks_by_dtype(("fp16", "bf16", "fp32"))
    yield from each_length(dtype="fp16", head_dim=128, causal=True, grads="qkv")
    yield from each_length(dtype="fp32", head_dim=32, mask="holes", mask_type="additive", grads="qkv")
    unusual = (
        coinciding_sizes,
        stated_strides,
        empty_tensors,
        causal_biases,
        low_ranks,
    )
    for family, dtype in itertools.product(unusual, ("fp16", "bf16", "fp32", "fp64")):
        yield from family(dtype=dtype)
    yield from model_sized(dtype="fp16")
    yield from families.model_layouts(dtype="bf16", batch=1, heads=32, kv_heads=8, q_len=1, kv_len=2049, head_dim=128)
    yield from grid(dtype="bf16", batch=1, heads=2, q_len=[704, 1023, 1024], head_dim=64, causal=True, grads="qkv")
