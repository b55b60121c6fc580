from hypothesis import settings
from hypothesis import strategies as st

from sdpa_cases import Case
from sdpa_cases.axes import AXIS_CHOICES, DTYPES
from sdpa_cases.layouts import layout_names
from sdpa_cases.problem import Problem
from sdpa_cases.suites.families import MASK_SHAPES

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@st.composite
def cases(draw):
    kv_heads = draw(st.integers(1, 3))
    axes = {
        "dtype": draw(st.sampled_from(list(DTYPES))),
        "batch": draw(st.integers(1, 3)),
        "kv_heads": kv_heads,
        "heads": kv_heads * draw(st.integers(1, 3)),
        **{size: draw(st.integers(1, 40)) for size in ("q_len", "kv_len", "head_dim", "v_dim")},
        "scale": draw(st.sampled_from([None, 1, 0.3, 1e-5, 0, -0.5])),
        "mask": draw(st.sampled_from(AXIS_CHOICES["mask"])),
        "grads": draw(st.sampled_from(["", "qkv", "k", "qv"])),
        "seed": draw(st.integers(0, 3)),
    }
    if axes["mask"] == "none":
        axes["causal"] = draw(st.booleans())
    else:
        axes["mask_shape"] = draw(st.sampled_from(MASK_SHAPES))
        axes["mask_type"] = draw(st.sampled_from(["bool", "additive", "fp32"]))
        axes["window"] = draw(st.integers(0, 6)) if axes["mask"] == "window" else 0
        if axes["mask_type"] != "bool":
            axes["grads"] += draw(st.sampled_from(["", "m"]))
            fills = [fill for fill in AXIS_CHOICES["mask_fill"] if (fill, axes["dtype"]) != ("-1e9", "fp16")]
            axes["mask_fill"] = draw(st.sampled_from(fills))
    problem = Problem(**axes)
    for tensor in problem.tensors:
        rank = len(problem.shape(tensor))
        strides = st.lists(st.integers(0, 300).map(str), min_size=rank, max_size=rank).map("x".join)
        layout = draw(st.sampled_from(layout_names(tensor)) | strides)
        axes[f"{tensor}_layout"] = layout + draw(st.sampled_from(["", "", "+3"]))
        if layout == "expanded" and tensor != "mask":
            axes[f"{tensor}_repeats"] = draw(st.sampled_from(["b", "h", "l", "bh", "bhld"]))
    return Case.of(**axes)
