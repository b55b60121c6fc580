"""Each way in which eager code reaches attention is judged, or else counted and named."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sample_kernels
from faulty_operators import FUSED, corrupted, last_row_zeroed
from sdpa_harness import WrongCall, capture
from sdpa_harness.capturing.intercept import intercepting

HAS_FLEX = torch.__version__ >= "2.6"
if HAS_FLEX:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sdpa = F.scaled_dot_product_attention
Q, K, V = torch.randn(3, 2, 4, 17, 16, generator=torch.Generator().manual_seed(0))
TOKENS = Q[:, 0].contiguous()
PADDING = torch.arange(17) >= torch.tensor([[17], [9]])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def requiring_grad():
    return [each.clone().requires_grad_() for each in (Q, K, V)]


def nested(layout):
    return torch.nested.nested_tensor([Q[0].transpose(0, 1), K[0, :, :5].transpose(0, 1)], layout=layout).transpose(
        1, 2
    )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1).eval()


def self_attention(**options):
    return nn.MultiheadAttention(16, 2, batch_first=True, **options)


def exported():
    class Layer(nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v, is_causal=True)

    return torch.export.export(Layer(), (Q, K, V)).module()(Q, K, V)


def window():
    return create_block_mask(lambda b, h, row, key: (row - key).abs() < 4, None, None, 17, 17, device="cpu")


JUDGED = {
    "3-D Q": lambda: sdpa(Q[0], K, V),
    "5-D": lambda: sdpa(Q[None], K[None], V[None], ~PADDING[:, None, None]),
    "direct call of a kernel": lambda: getattr(torch.ops.aten, FUSED)(Q, K, V, is_causal=True),
    "exported": exported,
    "vmap": lambda: torch.vmap(sdpa, (0, None, 1))(Q, K[0], V.transpose(0, 1)),
    "vmap twice": lambda: torch.vmap(torch.vmap(sdpa))(Q, K, V),
    "func.grad": lambda: torch.func.grad(lambda q: sdpa(q, K, V).sum())(Q),
    "per-sample gradients": lambda: torch.vmap(torch.func.grad(lambda q: sdpa(q, K[0], V[0]).sum()))(Q),
    "strided nested": lambda: sdpa(*[nested(torch.strided).contiguous()] * 3),
    "jagged nested": lambda: sdpa(*[nested(torch.jagged)] * 3),
    "flex": lambda: flex_attention(Q, K[:, :2], V[:, :2], block_mask=window(), enable_gqa=True),
    "flex with ALiBi": lambda: flex_attention(Q, K, V, lambda score, b, h, row, key: score + (key - row) / (h + 1)),
    "flex with a softcap": lambda: flex_attention(Q, K, V, lambda score, *_: 2 * (score / 2).tanh()),
    "weights": lambda: self_attention()(TOKENS, TOKENS, TOKENS, PADDING),
    "weights with dropout": lambda: self_attention(dropout=0.3)(TOKENS, V[:, 0, :5], V[:, 1, :5]),
    "weights, unbatched": lambda: self_attention(add_bias_kv=True)(TOKENS[0], TOKENS[0], TOKENS[0]),
    "weights in inference mode": torch.inference_mode()(lambda: self_attention()(TOKENS, K[:, 0], V[:, 0])),
    "fast path": torch.no_grad()(lambda: self_attention().eval()(TOKENS, TOKENS, TOKENS, PADDING)),
    "fast path of an encoder": torch.no_grad()(lambda: encoder()(TOKENS, torch.ones(17, 17).triu(1).bool())),
    "fast path on nested tensors": torch.no_grad()(lambda: encoder()(TOKENS, src_key_padding_mask=PADDING)),
}
JUDGED = {name: program for name, program in JUDGED.items() if HAS_FLEX or not name.startswith("flex")}


@pytest.mark.parametrize("program", JUDGED.values(), ids=JUDGED)
def test_a_call_is_judged_once_and_gives_what_it_gives_without_us(program, path, counts):
    def result():
        torch.manual_seed(0)
        out = program()
        out = out[0] if isinstance(out, tuple) else out
        return [*out.unbind(), torch.get_rng_state()]

    with capture(path, check=True):
        checked = result()
    assert (counts().seen, counts().judged) == (1, 1), str(counts())
    assert all(map(torch.equal, checked, result()))


@pytest.mark.parametrize("name", JUDGED)
def test_a_fault_on_that_path_is_caught(name, path):
    def halved(out, *_):
        return out.mul_(0.5)

    with contextlib.ExitStack() as faults:
        faults.enter_context(corrupted(FUSED, last_row_zeroed))
        for softmax in ("_softmax", "_masked_softmax"):
            faults.enter_context(corrupted(softmax, halved))
        faults.enter_context(corrupted("_softmax", halved, "NestedTensorCPU"))
        faults.enter_context(corrupted("bmm.out", last_row_zeroed))
        with pytest.raises(WrongCall, match=r"out\["), capture(path, check=True):
            JUDGED[name]()


@pytest.mark.parametrize("training", [True, False])
def test_an_item_that_is_all_padding_shows_the_nan_of_multi_head_attention(training, path):
    layer = self_attention().train(training)
    with (
        pytest.raises(WrongCall, match=r"(?s)in MultiheadAttention.*known issue multi-head-"),
        capture(path, check=True),
        torch.set_grad_enabled(training),
    ):
        layer(TOKENS, TOKENS, TOKENS, torch.arange(17) >= torch.tensor([[17], [0]]))


@pytest.mark.skipif(not HAS_FLEX, reason="flex_attention is watched from torch 2.6")
def test_what_no_case_expresses_is_counted_and_named(path, counts):
    with capture(path, check=True):
        sdpa(Q, K, V)
        flex_attention(Q, K, V, lambda score, *_: score.sin())
        sdpa(Q.to("meta"), K.to("meta"), V.to("meta"))
    assert str(counts()) == (
        "calls seen: 2; judged: 1, and none is wrong; "
        "not judged: 1 (1 because its score_mod does more than add a bias or cap the scores)"
    )


def test_all_of_torchs_own_samples_are_judged(path, counts):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    kinds = itertools.product((torch.float64, torch.float32, torch.float16, torch.bfloat16), (False, True))
    samples = [each for dtype, grad in kinds for each in info.sample_inputs("cpu", dtype, requires_grad=grad)]
    with capture(path, check=True):
        for sample in samples:
            out = sdpa(sample.input, *sample.args, **sample.kwargs)
            if out.requires_grad:
                out.backward(torch.randn_like(out))
    assert counts().seen == counts().judged == len(samples) >= 100, str(counts())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": ~PADDING[:, None, None]}], ids=str)
def test_dropout_is_judged_and_the_random_stream_stays(dtype, options, path, counts):
    def step():
        torch.manual_seed(0)
        x = Q.to(dtype, copy=True).requires_grad_()
        out = sdpa(x, x, x, dropout_p=0.2, **options)
        (F.dropout(out) * x).sum().backward()
        return out, x.grad, torch.get_rng_state()

    with capture(path, check=True):
        checked = step()
    assert (counts().judged, counts().backwards) == (1, 1)
    assert all(map(torch.equal, checked, step()))


def forgets_to_rescale(q, k, v, dropout_p):
    return sdpa(q, k, v, dropout_p=dropout_p) * (1 - dropout_p)


def drops_twice_as_many(q, k, v, dropout_p):
    return sdpa(q, k, v, dropout_p=2 * dropout_p) * (1 - 2 * dropout_p) / (1 - dropout_p)


def draws_again_for_the_backward(q, k, v, dropout_p):
    out, other = (sdpa(q, k, v, dropout_p=dropout_p) for _ in range(2))
    return out.detach() + (other - other.detach())


def ignores_dropout(q, k, v, dropout_p):
    return sdpa(q, k, v)


@pytest.mark.parametrize(
    "kernel", [forgets_to_rescale, drops_twice_as_many, draws_again_for_the_backward, ignores_dropout]
)
def test_a_fault_in_dropout_is_caught(kernel, path):
    with pytest.raises(WrongCall), capture(path, check=True, backend=f"{__name__}:{kernel.__name__}"):
        sdpa(*requiring_grad(), dropout_p=0.2).backward(V)


@pytest.mark.parametrize("kernel", [forgets_to_rescale, drops_twice_as_many, ignores_dropout])
def test_a_fault_in_the_dropout_of_math_is_caught(kernel, path):
    with pytest.raises(WrongCall), capture(path, check=True), intercepting(lambda call: call.run(kernel)):
        sdpa(*requiring_grad(), dropout_p=0.2)


OWN_GENERATOR = torch.Generator()


def draws_from_its_own_generator(q, k, v, dropout_p=0.0):
    weights = (q @ k.mT / math.sqrt(16)).softmax(-1)
    return weights * (torch.rand(weights.shape, generator=OWN_GENERATOR) >= dropout_p) / (1 - dropout_p) @ v


def test_dropout_from_a_generator_of_its_own_is_not_judged_and_keeps_its_stream(path):
    def program(attention):
        OWN_GENERATOR.manual_seed(0)
        return [attention(Q, K, V, dropout_p=rate) for rate in (0.0, 0.2, 0.2)]

    with capture(path, check=True, backend=f"{__name__}:draws_from_its_own_generator") as result:
        checked = program(sdpa)
    assert result.reasons == {"its dropout cannot be repeated": 2}
    assert all(map(torch.equal, checked, program(draws_from_its_own_generator)))


def rounds_its_own_dropout(q, k, v, dropout_p=0.0):
    return draws_from_its_own_generator(q.float(), k.float(), v.float(), dropout_p).to(q.dtype)


@pytest.mark.parametrize(("rate", "keys"), [(0.1, 4096), (0.01, 1024), (0.01, 256), (0.002, 4096)])
def test_dropout_that_is_lost_in_the_rounding_is_no_fault(rate, keys, path):
    q, k, v = (torch.randn(3, 1, 2, keys, 16, generator=torch.Generator().manual_seed(0)) / 4).bfloat16()
    with capture(path, check=True, backend=f"{__name__}:rounds_its_own_dropout") as result:
        sdpa(q[:, :, :32], k, v + 1, dropout_p=rate)
        sdpa(Q, K, V)
    assert result.reasons == {"its dropout cannot be repeated": 1}


def test_the_backward_of_a_direct_call_is_judged(path):
    with (
        corrupted(f"{FUSED}_backward", last_row_zeroed),
        pytest.raises(WrongCall, match=r"dq\["),
        capture(path, check=True),
    ):
        getattr(torch.ops.aten, FUSED)(*requiring_grad())[0].backward(V)


def test_nothing_stays_hooked(path, counts):
    with capture(path):
        sdpa(Q, K, V)
    for name in JUDGED.keys() & {"3-D Q", "direct call of a kernel", "jagged nested", "flex", "weights", "fast path"}:
        JUDGED[name]()
    assert counts().seen == 1
    assert sample_kernels.correct(Q, K, V).allclose(sdpa(Q, K, V), atol=1e-5)
