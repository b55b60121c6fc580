"""Kernels that a model reaches through the registry of transformers or diffusers."""

import contextlib
import functools

import pytest
import torch

import sample_kernels
from sdpa_harness import WrongCall, capture

pytestmark = pytest.mark.slow

TOKENS = torch.arange(24).view(2, 12)


def own_kernel(module, query, key, value, attention_mask, scaling=None, dropout=0.0, **kwargs):
    scores = query @ key.repeat_interleave(2, 1).mT * scaling
    weights = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf).softmax(-1)
    return (torch.dropout(weights, dropout, True) @ value.repeat_interleave(2, 1)).transpose(1, 2).contiguous(), None


def wrong_in_the_last_layer(module, query, key, value, attention_mask, scaling=None, **kwargs):
    return own_kernel(
        module, query, key, value.flip(2) if module.layer_idx else value, attention_mask, scaling, **kwargs
    )


def more_than_glue(module, query, key, value, attention_mask, **kwargs):
    out = torch.nn.functional.scaled_dot_product_attention(query, key, 2 * value, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")

    def build(entry, **options):
        transformers.AttentionInterface.register("theirs", entry)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes, **options)
        config._attn_implementation = "theirs"
        torch.manual_seed(0)
        return transformers.LlamaModel(config)

    yield build
    torch._dynamo.reset()
    transformers.AttentionInterface._global_mapping.pop("theirs", None)


def run(model, compiles):
    torch.manual_seed(1)
    out = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model)(TOKENS).last_hidden_state
    return [out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))]


@pytest.mark.parametrize(("compiles", "dropout"), [(False, 0.0), (False, 0.2), (True, 0.0)])
def test_an_entrys_own_kernel_is_judged_and_keeps_its_bits(compiles, dropout, llama, path, counts):
    model = llama(own_kernel, attention_dropout=dropout)
    with capture(path, check=True):
        checked = run(model, compiles)
    assert (+counts().kernels, counts().judged) == ({"transformers-theirs": 2}, 2), str(counts())
    assert all(map(torch.equal, checked, run(model, compiles)))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_fault_names_its_layer(compiles, llama, path):
    with pytest.raises(WrongCall, match=r"in LlamaModel\.layers\.1\.self_attn"), capture(path, check=True):
        run(llama(wrong_in_the_last_layer), compiles)


@pytest.mark.parametrize("compiles", [False, True])
def test_an_entry_that_calls_torch_is_judged_by_that_call_alone(compiles, llama, path, counts):
    with capture(path, check=True):
        run(llama(more_than_glue), compiles)
    assert (+counts().kernels, counts().judged) == ({"cpu": 2}, 2)


def test_an_argument_that_no_case_expresses_is_named(llama, path, counts):
    model = llama(own_kernel)
    with capture(path):
        model(TOKENS, s_aux=torch.zeros(4))
    assert +counts().reasons == {"it has the argument s_aux": 2}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"sliding_window": (16, 16)}, "its sliding_window is not one length"), ({"softcap": "off"}, "")],
    ids=["Moonshine's window", "a word for a number"],
)
def test_an_argument_of_another_type_does_no_harm(arguments, reason, compiles, llama, path):
    model = llama(own_kernel)
    model.forward = functools.partial(model.forward, **arguments)
    with capture(path) as result:
        recorded = run(model, compiles)
    assert (result.seen, result.cases, reason in str(result)) == (2, [], True)
    assert all(map(torch.equal, recorded, run(model, compiles)))


@pytest.mark.parametrize("kernel", [sample_kernels.correct, sample_kernels.unscaled])
def test_an_entry_of_diffusers(kernel, path, counts, monkeypatch):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")

    def entry(query, key, value, **_):
        return kernel(*(each.transpose(1, 2) for each in (query, key, value))).transpose(1, 2)

    name = dispatch.AttentionBackendName.XFORMERS
    monkeypatch.setitem(dispatch._AttentionBackendRegistry._backends, name, entry)
    with contextlib.suppress(WrongCall), capture(path, check=True):
        dispatch.dispatch_attention_fn(*torch.randn(3, 2, 9, 4, 16), backend=name)
    assert (+counts().kernels, counts().failed) == ({"diffusers-xformers": 1}, kernel is sample_kernels.unscaled)
