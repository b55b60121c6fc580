import copy
import pickle
import subprocess
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from sdpa_harness.capturing.intercept import intercepting
from sdpa_harness.guards import BUILT_IN, GuardError, install, uninstall
from sdpa_harness.guards.scope import Installed, can_act

X = torch.randn(2, 5, 4, 8)


class Mixer(nn.Module):
    """Its name does not say that it is attention."""

    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, x, before=None, **options):
        if before:
            before()
        q = (self.inner(x) if self.inner else x).flatten(2).unflatten(2, (4, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(query=q, key=q, value=q, **options).transpose(1, 2)


def contiguity(run):
    """For each call that reaches torch, whether Q is contiguous."""
    seen = []
    with intercepting(lambda call: seen.append(call.q.is_contiguous()) or call.run()):
        run()
    return seen


def guarded():
    install(model := Mixer(), "contiguous-qkv", force=True)
    return model


def test_a_handle_removes_its_guards_and_other_models_are_untouched():
    model, other = Mixer(), Mixer()
    with install(model, "contiguous-qkv", force=True):
        assert contiguity(lambda: (model(X), other(X))) == [True, False]
        assert torch.equal(model(X), other(X))
    assert contiguity(lambda: model(X)) == [False]
    assert "forward" not in vars(model)


def test_installing_twice_changes_nothing():
    model = guarded()
    forward = model.forward
    with install(model, BUILT_IN["contiguous-qkv"], force=True):
        assert model.forward is forward
    assert model.forward is forward


def test_a_guard_acts_once_in_nested_modules_and_beside_others():
    calls = []

    def counting(attention):
        return lambda q, k, v, **options: calls.append(q.is_contiguous()) or attention(q, k, v, **options)

    model = Mixer(Mixer())
    first, _ = install(model, "contiguous-qkv", force=True), install(model, counting)
    model(X)
    first.remove()
    model(X)
    assert (calls[:2], calls[2]) == ([True, True], False)
    assert len(calls) == 4


def test_a_foreign_patch_is_refused_and_nothing_is_installed():
    model = nn.Sequential(Mixer(), Mixer())
    model[1].forward = lambda x: x
    with pytest.raises(GuardError, match=r"replaced the forward of 1 \(Mixer\)"):
        install(model, "align-mask")
    assert "forward" not in vars(model[0])


def test_removal_does_not_drop_a_later_patch():
    handle = install(model := Mixer(), "align-mask")
    model.forward = patch = lambda x: x
    with pytest.raises(GuardError, match="remove that patch first"):
        handle.remove()
    assert model.forward is patch


@pytest.mark.parametrize(
    ("model", "guards", "message"),
    [
        (nn.Linear(2, 2), ["align-mask"], "Linear has no attention module"),
        (Mixer(), ["contiguous"], "unknown guard 'contiguous'; choose from contiguous-qkv"),
        (Mixer(), [], "name at least one guard"),
        (object(), ["align-mask"], "expected a torch.nn.Module"),
    ],
)
def test_mistakes_are_named(model, guards, message):
    with pytest.raises(GuardError, match=message):
        install(model, *guards)


def test_another_thread_is_not_guarded_meanwhile():
    def elsewhere():
        thread = threading.Thread(target=Mixer(), args=(X,))
        thread.start()
        thread.join()

    assert contiguity(lambda: guarded()(X, before=elsewhere)) == [False, True]


def test_an_interrupt_leaves_nothing_behind():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        guarded()(X, before=interrupt)
    assert contiguity(lambda: Mixer()(X)) == [False]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_guarded_for_itself(duplicate):
    model = guarded()
    duplicated = duplicate(model)
    duplicated.inner = Mixer()
    assert contiguity(lambda: duplicated(X)) == [True, True]
    uninstall(duplicated)
    assert contiguity(lambda: (duplicated(X), model(X)))[::2] == [False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_guard(reentrant):
    x = X.clone().requires_grad_()
    assert contiguity(lambda: checkpoint(guarded(), x, use_reentrant=reentrant).sum().backward()) == [True, True]


@pytest.mark.parametrize("shape", [(1, 5), (5, 5), (4, 1, 5), (2, 1, 1, 5)])
def test_all_guards_together_keep_the_answer(shape):
    options = {"attn_mask": torch.randn(shape), "scale": 0.3, "dropout_p": 0.0}
    install(model := Mixer(), *BUILT_IN, force=True)
    torch.testing.assert_close(model(X, **options), Mixer()(X, **options))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="a guarded module runs eagerly there")
@pytest.mark.parametrize(("force", "hip", "copies"), [(True, None, 3), (False, "6.4", 0)])
def test_the_guards_are_in_the_compiled_graph(monkeypatch, force, hip, copies):
    graphs, model = [], Mixer()
    monkeypatch.setattr(torch.version, "hip", hip)
    install(model, *BUILT_IN, force=force)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    options = {"attn_mask": torch.randn(2, 1, 1, 5), "enable_gqa": True}
    torch.testing.assert_close(compiled(X, **options), Mixer()(X, **options))
    assert graphs[0].count(".contiguous()") == copies


def test_a_checkpoint_inside_a_guarded_module_is_refused():
    class Attention(nn.Module):
        def forward(self, x):
            return checkpoint(F.scaled_dot_product_attention, x, x, x, scale=0.3, use_reentrant=False)

    install(model := Attention(), "fold-scale")
    with pytest.raises(GuardError, match="checkpoint the whole module"):
        model(X)


@torch.no_grad()
def test_an_encoders_fast_path_does_not_pass_the_guard_by():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()
    install(model, "contiguous-qkv", force=True)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    assert contiguity(lambda: model(torch.randn(2, 5, 16), src_key_padding_mask=padding)) == [True, True]


def test_multi_head_attention_is_guarded_inside():
    model, x = nn.MultiheadAttention(16, 2), torch.randn(5, 3, 16)
    assert contiguity(lambda: model(x, x, x, need_weights=False)) == [False]
    with install(model, "contiguous-qkv", force=True):
        assert contiguity(lambda: model(x, x, x, need_weights=False)) == [True]


@pytest.mark.parametrize(
    ("hip", "device", "kernel", "acts"),
    [
        ("6.4", "cuda", SDPBackend.EFFICIENT_ATTENTION, True),
        ("6.4", "cuda", SDPBackend.MATH, False),
        ("6.4", "cpu", SDPBackend.EFFICIENT_ATTENTION, False),
        (None, "cuda", SDPBackend.EFFICIENT_ATTENTION, False),
    ],
)
def test_contiguous_qkv_is_meant_for_the_efficient_kernel_on_rocm(monkeypatch, hip, device, kernel, acts):
    with FakeTensorMode():
        query = torch.empty(1, device=device)
    monkeypatch.setattr(torch.version, "hip", hip)
    with sdpa_kernel(kernel):
        assert can_act(Installed("contiguous-qkv", forced=False), query) is acts


def test_unforced_guards_leave_a_cpu_call_alone(monkeypatch):
    install(model := Mixer(), "contiguous-qkv+expand-mask")
    assert contiguity(lambda: model(X)) == [False]
    on_npu = types.SimpleNamespace(device=types.SimpleNamespace(type="npu"))
    monkeypatch.setattr(torch, "npu", object(), raising=False)
    assert [can_act(Installed("expand-mask", forced=False), query) for query in (on_npu, X)] == [True, False]


def test_guards_import_nothing_but_torch(cold_start):
    code = (
        "import sys, torch; before = set(sys.modules); import sdpa_harness.guards;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - {'torch'})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["sdpa_harness"]
