"""A program gives the same results with a capture around it, whatever it does and whatever goes wrong in ours."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import sample_kernels
from faulty_operators import FUSED, corrupted, last_row_zeroed
from sdpa_harness import WrongCall, capture
from sdpa_harness.capturing import files, hooks, module_names, recorder, writer
from sdpa_harness.oracle.compare import Oracle

sdpa = F.scaled_dot_product_attention
Q, K, V = torch.randn(3, 2, 4, 33, 16, generator=torch.Generator().manual_seed(0))
CAN_GET_KERNELS = hasattr(torch.library, "get_kernel")
SEES_HOOKS = torch.__version__ >= "2.8"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


def step(attention=sdpa, **options):
    leaves = [each.clone().requires_grad_() for each in (Q, K, V)]
    out = attention(*leaves, **options)
    return [out, *torch.autograd.grad(out, leaves, V)]


def are_equal(ones, others):
    return all(torch.equal(one, other) for one, other in zip(ones, others, strict=True))


@contextlib.contextmanager
def in_another_thread(work):
    """Repeats the work while the block lasts, and yields its results."""
    results, errors, stop = [], [], threading.Event()

    def repeat():
        try:
            while not stop.is_set():
                results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()
    assert (errors, bool(results)) == ([], True)


def with_dropout(q, k, v, dropout_p):
    return F.dropout((q @ k.mT / 4).softmax(-1), dropout_p) @ v


@pytest.mark.parametrize("backend", [None, f"{__name__}:with_dropout"], ids=["MATH", "a kernel that is called again"])
def test_a_thread_that_draws_gets_fresh_numbers_and_causes_no_alarm(backend, path):
    def draw():
        return tuple(torch.rand(4, dtype=torch.float64).tolist()), tuple(torch.randperm(20).tolist())

    with capture(path, check=True, backend=backend) as result, in_another_thread(draw) as batches:
        for _ in range(10):
            step(dropout_p=0.2)
    assert (result.exit_code, result.judged, result.backwards) == (0, 10, 10)
    assert len(set(itertools.chain(*batches))) == 2 * len(batches)


DISTURBED_CALLS = itertools.count()


def disturbed_in_its_third_call(q, k, v, dropout_p=0.0):
    if dropout_p and next(DISTURBED_CALLS) == 2:
        torch.rand(5)  # Another thread may draw with an operator that no hook holds back.
    return with_dropout(q, k, v, dropout_p)


def test_a_draw_between_the_repeated_calls_causes_no_alarm(path):
    with capture(path, check=True, backend=f"{__name__}:disturbed_in_its_third_call") as result:
        _ = [sdpa(Q, K, V, dropout_p=0.2) for _ in range(2)]
    assert (result.judged, result.reasons) == (1, {recorder.UNREPEATABLE: 1})


def test_the_check_of_math_never_sets_the_generator(path, monkeypatch):
    monkeypatch.delattr(torch, "set_rng_state")
    with capture(path, check=True) as result:
        step(dropout_p=0.2)
    assert result.judged == 1


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_a_thread_that_evaluates_keeps_its_bits(backend, path):
    """The fused CPU kernel declines dropout, so it must not be forced on one thread's call by the other's."""
    torch.manual_seed(0)
    expected = sdpa(Q, K, V), step(dropout_p=0.2), step(dropout_p=0.2)
    torch.manual_seed(0)
    with capture(path, check=True, backend=backend), in_another_thread(lambda: sdpa(Q, K, V)) as outputs:
        steps = [step(dropout_p=0.2) for _ in range(20)]
    assert all(torch.equal(out, expected[0]) for out in outputs)
    assert are_equal(steps[0] + steps[1], expected[1] + expected[2])
    assert torch.backends.cuda.math_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_thread_may_be_in_a_call_while_blocks_start_and_end(program, tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, threading, time, torch, sdpa_harness
x, stop, wrong = torch.randn(1, 2, 8, 16), threading.Event(), []
expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
def work():
    while not stop.is_set():
        if not torch.nn.functional.scaled_dot_product_attention(x, x, x).equal(expected): wrong.append(1)
threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads: thread.start()
for _ in range(40):
    with sdpa_harness.capture(): time.sleep(0.002)
alive = all(thread.is_alive() for thread in threads)
stop.set()
sys.exit(not alive or bool(wrong))
""")
    assert program("script").returncode == 0


def test_blocks_in_two_threads_may_end_in_any_order(path, tmp_path):
    first = capture(tmp_path / "first.jsonl")
    first.__enter__()
    with capture(path, check=True) as result:
        first.__exit__(None, None, None)
        sdpa(Q, K, V)
    assert result.judged == 1


def attention_of_each_kind():
    torch.manual_seed(0)
    layer, tokens = nn.MultiheadAttention(16, 2, batch_first=True), Q[:, 0].contiguous()
    results = [*step(), *step(dropout_p=0.2), layer(tokens, tokens, tokens)[0], torch.vmap(sdpa)(Q, K, V)]
    with torch.no_grad():
        results.append(layer.eval()(tokens, tokens, tokens)[0])
    return [*results, *step(lambda *qkv: getattr(torch.ops.aten, FUSED)(*qkv)[0]), torch.get_rng_state()]


@pytest.mark.parametrize(
    ("owner", "name", "error", "reason"),
    [
        (recorder, "describe", KeyError("x"), "the harness raised KeyError: 'x'"),
        (writer.CaptureWriter, "fold", ValueError("y"), "the harness raised ValueError: y"),
        (Oracle, "judge", MemoryError(), "the harness ran out of memory"),
        (hooks, "hidden_from_program", AttributeError("z"), "the harness raised AttributeError: z"),
    ],
)
def test_a_failure_of_ours_is_a_call_that_is_not_judged(owner, name, error, reason, path, monkeypatch):
    def fail(*_, **__):
        raise error

    with capture(path):  # This imports the hooks, which use some of these names as they load.
        sdpa(Q, K, V)
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(AssertionError, match="no call could be judged"), capture(path, check=True) as result:
        checked = attention_of_each_kind()
    assert result.reasons[reason] >= 5
    assert result.seen == 6
    assert are_equal(checked, attention_of_each_kind())


@pytest.mark.parametrize("name", ["hook_gradients", "with_own_gradients", "matmul_conventions"])
def test_a_failure_around_the_kernel_neither_skips_nor_repeats_it(name, path, monkeypatch):
    monkeypatch.setattr(hooks, name, None)
    with capture(path, check=True) as result:
        checked = attention_of_each_kind()
    assert result.seen == 6
    assert are_equal(checked, attention_of_each_kind())


def test_a_call_is_judged_even_if_its_module_cannot_be_named(path, monkeypatch, lines):
    monkeypatch.setattr(module_names, "frames", None)
    with capture(path, check=True) as result:
        sdpa(Q, K, V)
    assert (result.judged, lines()[0].module) == (1, "unknown")


class Preempted(Exception):
    pass


def deletes_its_arguments(number, frame):
    del number, frame
    raise Preempted


def uninstalls_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize("handler", [deletes_its_arguments, uninstalls_itself])
@pytest.mark.parametrize(
    ("owner", "name"), [(Oracle, "judge"), (module_names, "frames"), (files, "_write_at"), (hooks, "hook_gradients")]
)
def test_what_a_signal_handler_raises_in_our_code_reaches_the_program(owner, name, handler, path):
    previous = signal.signal(signal.SIGUSR1, handler)
    interrupted = mock.patch.object(owner, name, side_effect=lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(Preempted), capture(path, check=True), interrupted:
            step()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_wrong_call_stops_the_program_even_if_it_cannot_be_explained_or_stored(path, monkeypatch):
    monkeypatch.setattr(recorder, "describe_environment", None)
    with (
        pytest.raises(WrongCall, match=r"call 1, in .*\nout\["),
        capture(path, check=True, backend="sample_kernels:unscaled"),
    ):
        sdpa(Q, K, V)


def test_a_backward_after_its_block_leaves_the_next_capture_alone(path):
    with capture(path, check=True):
        out = sdpa(Q.clone().requires_grad_(), K, V)
    with capture(path, check=True) as result:
        out.sum().backward()
        sdpa(Q, K, V)
    assert (result.exit_code, result.seen, result.backwards) == (0, 1, 0)


def draws_in_a_worker(q, k, v, dropout_p=0.0):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(with_dropout, q, k, v, dropout_p).result(timeout=30)


def test_a_kernel_may_wait_for_a_thread_that_draws(path):
    def program(attention):
        torch.manual_seed(0)
        return attention(Q, K, V), attention(Q, K, V, dropout_p=0.2), torch.get_rng_state()

    with capture(path, check=True, backend=f"{__name__}:draws_in_a_worker") as result:
        checked = program(sdpa)
    assert (result.reasons, are_equal(checked, program(draws_in_a_worker))) == ({recorder.UNREPEATABLE: 1}, True)


def test_the_programs_own_error_reaches_it(path):
    with pytest.raises(RuntimeError) as plain:
        sdpa(Q, K[..., :8], V)
    with capture(path) as result, pytest.raises(RuntimeError) as captured:
        sdpa(Q, K[..., :8], V)
    assert (str(captured.value), result.seen) == (str(plain.value), 1)


@pytest.mark.parametrize(
    "name",
    [
        *("_dispatch_dump", "_dispatch_dump_table", "_DisableTorchDispatch", "_DisableFuncTorch", "_get_dispatch_mode"),
        *("_TorchDispatchModeKey", "_functorch.is_functorch_wrapped_tensor", "_functorch.maybe_get_bdim"),
    ],
)
def test_without_a_private_name_of_torchs_less_is_watched_and_that_is_said(name, path, monkeypatch):
    """Only our modules miss the name, since a release that dropped it would not use it either."""

    class Without:
        def __init__(self, module, missing):
            self.module, (self.first, _, self.rest) = module, missing.partition(".")

        def __getattr__(self, attribute):
            if attribute != self.first:
                return getattr(self.module, attribute)
            if not self.rest:
                raise AttributeError(attribute)
            return Without(getattr(self.module, attribute), self.rest)

    with capture(path):  # This imports the hooks.
        plain = attention_of_each_kind()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("sdpa_harness.capturing") and hasattr(module, "torch"):
            monkeypatch.setattr(module, "torch", Without(torch, f"_C.{name}"))
    if not CAN_GET_KERNELS and threading.active_count() > 1:
        pytest.skip("before torch 2.9, the hooks stay while other threads run")
    with contextlib.suppress(AssertionError), capture(path, check=True) as result:
        checked = attention_of_each_kind()
    assert (are_equal(checked, plain), result.failed) == (True, 0)
    assert result.unwatched or name.rpartition(".")[2] in result.verdict


def test_a_hook_that_torch_does_not_allow_is_named(path, monkeypatch):
    from torch.nested._internal import ops

    monkeypatch.delattr(ops, "jagged_scaled_dot_product_attention")
    with capture(path, check=True) as result:
        sdpa(Q, K, V)
    assert "judged: 1, and none is wrong; not judged: 0; not watched: calls through torch.nested" in result.verdict


@contextlib.contextmanager
def registered(kernel, key):
    def operator(q, k, v, *_, **__):
        return kernel(q, k, v)

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", operator, key)
    try:
        yield
    finally:
        del library


def plugins_kernel(q, k, v):
    return ((q / 4) @ k.mT).softmax(-1) @ v


KEYS = ["CPU", "AutogradCPU", "CompositeImplicitAutograd"]


def in_order(is_first, registration, block):
    return (registration, block) if is_first else (block, registration)


@pytest.mark.parametrize("is_first", [True, False], ids=["before the block", "in the block"])
@pytest.mark.parametrize("key", KEYS)
def test_a_librarys_kernel_for_the_whole_operator_runs_and_is_judged(key, is_first, path, counts):
    is_judged = CAN_GET_KERNELS or key != "AutogradCPU"
    outer, inner = in_order(is_first, registered(plugins_kernel, key), capture(path, check=is_judged))
    with outer, inner:
        checked = step()
    assert are_equal(checked, step(plugins_kernel))
    assert not torch.equal(checked[0], sdpa(Q, K, V))
    if not is_judged:
        assert "not watched: a kernel of aten::scaled_dot_product_attention" in str(counts())
        return
    assert (counts().kernels, counts().judged, counts().backwards) == ({"registered": 1}, 1, 1)
    outer, inner = in_order(is_first, registered(sample_kernels.unscaled, key), capture(path, check=True))
    with pytest.raises(WrongCall, match="kernel: registered"), outer, inner:
        sdpa(Q, K, V)


def test_a_librarys_kernel_adds_up_one_tensors_gradients_as_without_us(path):
    def gradient():
        x = Q.clone().requires_grad_()
        return torch.autograd.grad(sdpa(x, x, x), x, V)

    with registered(plugins_kernel, "CPU"):
        with capture(path, check=True) as result:
            checked = gradient()
        assert (are_equal(checked, gradient()), "gets one tensor twice" in result.verdict) == (True, True)


@pytest.mark.parametrize("key", KEYS)
def test_a_librarys_kernel_in_compiled_code_is_judged_or_counted(key, path):
    def compiled_step():
        torch._dynamo.reset()
        return torch.compile(lambda *qkv: sdpa(*qkv), backend="aot_eager")(Q, K, V)

    with registered(plugins_kernel, key):
        with capture(path) as result:
            recorded = compiled_step()
        assert torch.equal(recorded, compiled_step())
    assert result.seen or result.unwatched


def test_a_kernel_above_the_hooks_is_named_and_the_check_is_not_ok(path):
    plugin, block = registered(plugins_kernel, "AutocastCPU"), capture(path, check=True)
    with pytest.raises(AssertionError, match="may have gone unseen"), plugin, block as result:
        sdpa(Q, K, V)
    assert result.exit_code == 2
    assert "not watched: a kernel of aten::scaled_dot_product_attention" in result.verdict


def test_a_kernel_that_autograd_passes_by_is_passed_by_here_too(path):
    with registered(plugins_kernel, "CompositeExplicitAutograd"):
        plain = step()
        with capture(path, check=True):
            checked = step()
    assert are_equal(checked, plain)


@pytest.mark.parametrize("key", KEYS)
def test_a_library_may_remove_its_kernel_again(key, path):
    is_watched = CAN_GET_KERNELS or key != "AutogradCPU"
    unseen = contextlib.nullcontext() if is_watched else pytest.raises(AssertionError, match="may have gone unseen")
    with unseen, capture(path, check=True) as result:
        with registered(plugins_kernel, key), torch.inference_mode():
            sdpa(Q, K, V)
        out = sdpa(Q, K, V)
        sdpa(Q, K, V, dropout_p=0.2)  # MATH reaches no other hook.
    assert (result.seen, result.judged) == (3, 3)
    assert torch.equal(out, sdpa(Q, K, V))


def test_the_first_call_after_a_library_has_left_is_seen(path):
    with capture(path, check=True) as result:
        with registered(plugins_kernel, "CPU"):
            sdpa(Q, K, V)
        sdpa(Q, K, V, dropout_p=0.2)
    assert (result.kernels, result.judged) == ({"registered": 1, "math": 1}, 2)


@pytest.mark.parametrize("is_first", [True, False], ids=["before the block", "in the block"])
def test_a_library_may_let_the_autograd_key_fall_through(is_first, path):
    @contextlib.contextmanager
    def plugin():
        with registered(plugins_kernel, "CPU"), torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("scaled_dot_product_attention", torch.library.fallthrough_kernel, "AutogradCPU")
            yield

    outer, inner = in_order(is_first, plugin(), capture(path, check=True))
    with outer, inner:
        checked = step()
    assert are_equal(checked, step(plugins_kernel))


@pytest.mark.skipif(not CAN_GET_KERNELS, reason="torch.library.get_kernel came with torch 2.9")
def test_a_library_that_wraps_torchs_kernel_outlives_the_block(path):
    with contextlib.ExitStack() as stack:
        with capture(path, check=True) as result:
            stack.enter_context(corrupted("scaled_dot_product_attention", lambda out, *_: out + 0, "AutogradCPU"))
            checked = step()
        assert (result.kernels, are_equal(checked, step())) == ({"registered": 1}, True)


def test_the_dispatcher_is_left_as_it_was(path):
    def state():
        tables = [torch._C._dispatch_dump(f"aten::{name}") for name in ("scaled_dot_product_attention", "bmm", FUSED)]
        return [sorted(table.splitlines()) for table in tables], torch.library.Library.impl

    if not CAN_GET_KERNELS and threading.active_count() > 1:
        pytest.skip("before torch 2.9, the hooks stay while other threads run")
    before = state()
    with capture(path, check=True):
        sdpa(Q, K, V)
    assert state() == before


class Causal(nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.dropout_p = dropout_p

    def forward(self, q, k, v):
        return sdpa(q, k, v, dropout_p=self.dropout_p, is_causal=True)


def test_export_gives_the_same_graph(path):
    def graphs():
        program = torch.export.export(Causal(), (Q, K, V))
        return str(program.graph), program.module()(Q, K, V)

    with capture(path, check=True) as result:
        graph, out = graphs()
    assert (result.seen, graph, torch.equal(out, graphs()[1])) == (1, graphs()[0], True)


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_compiled_code_stays_compiled_and_is_judged_or_counted(dropout_p, path):
    def attention(*qkv):
        return Causal(dropout_p).forward(*qkv) * torch.compiler.is_compiling()

    def compiled_step():
        torch._dynamo.reset()
        torch.manual_seed(0)
        return step(torch.compile(attention, backend="aot_eager"))

    with capture(path, check=True) as result:
        checked = compiled_step()
        sdpa(Q, K, V)
    assert checked[0].any()
    assert are_equal(checked, compiled_step())
    is_watched = torch.__version__ >= "2.8" or not dropout_p  # A fused kernel's call is seen on any release.
    assert (result.seen, result.judged) == (2, 1 + is_watched)


@pytest.fixture
def without_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


@pytest.mark.parametrize("options", [{}, {"values": True}, {"check": True}], ids=str)
@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_what_the_program_deletes_is_freed(call, options, path, without_garbage_collector):
    class Layer(nn.Module):
        def forward(self):
            large, q = torch.ones(1000), Q.clone()
            out = sdpa(q, q, q)
            memory = [memory_of(each) for each in (large, q, out)]
            del large, q, out
            return [each() for each in memory]

    with capture(path, **options):
        assert getattr(Layer(), call)() == [None] * 3


def test_a_programs_own_locals_stay_whole(path):
    class Layer(nn.Module):
        def forward(self, q):
            arguments = locals()
            sdpa(q, q, q)
            return arguments

    with capture(path):
        assert Layer()(Q)["q"] is Q


@pytest.mark.parametrize("options", [{"values": True}, {"check": True}], ids=str)
def test_a_kept_loss_keeps_no_tensor_of_ours(options, path, without_garbage_collector):
    def tensors():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return sum(type(each) is torch.Tensor and each.shape == Q.shape for each in gc.get_objects())

    def kept_loss():
        leaf = Q.clone().requires_grad_()
        loss = sdpa(2 * leaf, K, V).sum()
        loss.backward()
        leaf.grad, leaf.data = None, torch.ones(1)
        return loss

    with capture(path, **options):
        losses = [kept_loss()]
        before = tensors()
        losses += [kept_loss() for _ in range(3)]
        assert tensors() == before


def in_bf16():
    return saved_tensors_hooks(lambda each: each.bfloat16(), lambda each: each.float())


def large_ones_in_bf16():
    return saved_tensors_hooks(lambda each: each.bfloat16() if each.dim() == 4 else each, lambda each: each.float())


def with_hooks(hooks_of_program, attention=sdpa):
    def run(*qkv, **options):
        with hooks_of_program():
            return attention(*qkv, **options)

    return run


def checkpointed(*qkv, **options):
    return checkpoint(sdpa, *qkv, use_reentrant=False, **options)


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
@pytest.mark.parametrize("compression", [in_bf16, large_ones_in_bf16])
def test_no_kernel_is_blamed_for_compressed_activations(compression, how, dropout_p, path):
    def train():
        torch._dynamo.reset()
        torch.manual_seed(0)
        compiled = torch.compile(Causal(dropout_p), backend="aot_eager")
        if how == "compiled":
            return step(with_hooks(compression, compiled))
        return step(with_hooks(compression, sdpa if how == "eager" else checkpointed), dropout_p=dropout_p)

    with capture(path, check=True) as result:
        checked = train()
        sdpa(Q, K, V)
    assert (result.exit_code, result.backwards, are_equal(checked, train())) == (0, 0, True)
    assert (how == "compiled" and not SEES_HOOKS) or "not watched: backwards whose saved tensors" in result.verdict


@pytest.mark.skipif(not SEES_HOOKS, reason="torch does not show its saved-tensor hooks")
@pytest.mark.parametrize(
    "attention",
    [
        with_hooks(save_on_cpu),
        with_hooks(lambda: saved_tensors_hooks(torch.Tensor.double, torch.Tensor.float)),
        checkpointed,
    ],
    ids=["offloaded", "the program's own", "checkpointed"],
)
def test_a_wrong_backward_is_caught_under_hooks_that_lose_nothing(attention, path):
    with (
        corrupted(f"{FUSED}_backward", last_row_zeroed),
        pytest.raises(WrongCall, match=r"dq\["),
        capture(path, check=True),
    ):
        step(attention)


@pytest.mark.parametrize("how", ["a hook on one tensor", "through data"])
def test_no_kernel_is_blamed_for_another_change_of_its_saved_tensors(how, path):
    def attention(q, k, v):
        out = sdpa(q, k, v)
        if how == "through data":
            k.data.mul_(2)
        else:
            out.grad_fn._raw_saved_query.register_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
        return out

    with capture(path, check=True) as result:
        checked = step(attention)
    assert (are_equal(checked, step(attention)), "not watched: backwards" in result.verdict) == (True, True)


@pytest.mark.skipif(not SEES_HOOKS, reason="torch does not show its saved-tensor hooks")
def test_a_hook_that_spares_leaves_gets_the_programs_own(path):
    def sparing_leaves():
        return saved_tensors_hooks(lambda each: each if each.is_leaf else each.bfloat16(), torch.Tensor.float)

    with capture(path, check=True):
        checked = step(with_hooks(sparing_leaves))
    assert are_equal(checked, step(with_hooks(sparing_leaves)))


class LosesItsGradients(torch.autograd.Function):
    """Like the efficient kernel without dropout, it saves a seed that it has not set."""

    seeds = itertools.count()

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v, torch.tensor(next(LosesItsGradients.seeds)))
        return plugins_kernel(q, k, v)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.zeros_like, ctx.saved_tensors[:3]))


@pytest.mark.skipif(not CAN_GET_KERNELS, reason="a kernel at an autograd key is watched from torch 2.9")
def test_a_seed_that_differs_in_a_recomputation_hides_no_fault(path):
    with (
        pytest.raises(WrongCall, match=r"d[qkv]\["),
        registered(LosesItsGradients.apply, "AutogradCPU"),
        capture(path, check=True),
    ):
        step(checkpointed)


def scales_first_and_doubles_dv(q, k, v):
    return sdpa(q / 4, k, 2 * v - v.detach(), scale=1.0)


def test_a_kernel_that_hands_other_tensors_to_torch_has_its_backward_judged(path):
    block = capture(path, check=True, backend=f"{__name__}:scales_first_and_doubles_dv")
    with pytest.raises(WrongCall, match=r"dv\["), block:
        step()


def takes_only_dropout(q, k, v, dropout_p=0.0):
    if not dropout_p:
        raise NotImplementedError
    return v


def test_a_backend_must_have_a_judged_call_of_its_own(path):
    block = capture(path, check=True, backend=f"{__name__}:takes_only_dropout")
    with pytest.raises(AssertionError, match="takes_only_dropout could be judged"), block:
        _ = [sdpa(Q, K, V, dropout_p=rate) for rate in (0.0, 0.2)]


def declines(*_, **__):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("options", "calls", "verdict"),
    [
        ({"backend": "flash"}, 1, "flash took no call"),
        ({"backend": "flash"}, 0, "no attention call was seen"),
        ({"backend": f"{__name__}:declines"}, 1, "declines took no call"),
        ({"backend": f"{__name__}:declines", "sample": 5}, 3, "declines took no call"),
    ],
)
def test_a_block_fails_if_its_test_did_not_run(options, calls, verdict, path):
    with pytest.raises(AssertionError, match=verdict), capture(path, check=True, **options) as result:
        _ = [sdpa(Q, K, V) for _ in range(calls)]
    assert (result.exit_code, verdict in result.verdict, result.seen) == (2, True, calls)


def test_a_wrong_call_that_the_program_swallows_fails_the_block(path):
    with (
        pytest.raises(WrongCall, match="1 of 1 judged calls are wrong"),
        capture(path, check=True, backend="sample_kernels:unscaled") as result,
        contextlib.suppress(WrongCall),
    ):
        sdpa(Q, K, V)
    assert (result.exit_code, result.failed) == (1, 1)


def test_a_block_that_only_records_reports_and_does_not_raise(path, capsys):
    with capture(path) as result:
        pass
    assert (result.exit_code, result.cases, result.path) == (2, [], path)
    assert "no attention call was seen" in capsys.readouterr().err
