"""A compiled program stays compiled, and what it really computes is judged."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from faulty_operators import FUSED, corrupted, last_row_zeroed
from sdpa_harness import WrongCall, capture

X = torch.randn(2, 17, 32, generator=torch.Generator().manual_seed(0))
LAYERS = {f"Model.layers.{number}" for number in (0, 1)}
INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
    pytest.mark.skipif(torch.__version__ < "2.8", reason="test_no_harm.py has compiled code on an older torch"),
]


class Layer(nn.Module):
    def __init__(self, heads, attention, options):
        super().__init__()
        self.projection, self.heads, self.attention, self.options = nn.Linear(32, 96), heads, attention, options

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.attention(q, k, v, **self.options).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self, attention=F.scaled_dot_product_attention, checkpoints=False, layers=2, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(heads, attention, options) for heads in (2, 4)[:layers])
        self.checkpoints = checkpoints

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def step(model, *, autocast=False, x=X):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        loss = model(x).square().mean()
    return [loss, *torch.autograd.grad(loss, list(model.parameters())), torch.get_rng_state()]


def modules(lines):
    return {line.module for line in lines() if line.calls}


@pytest.mark.parametrize(
    ("compiler", "dropout_p", "autocast", "kernel"),
    [
        ("eager", 0.0, False, "cpu"),
        ("aot_eager", 0.0, False, "cpu"),
        ("aot_eager", 0.2, True, "compiled"),
        pytest.param("inductor", 0.0, True, "cpu", marks=pytest.mark.slow),
        pytest.param("inductor", 0.2, True, "compiled", marks=pytest.mark.slow),
    ],
)
def test_training_is_judged_by_layer_and_keeps_its_bits(compiler, dropout_p, autocast, kernel, path, lines, counts):
    model = torch.compile(Model(dropout_p=dropout_p, is_causal=True), backend=compiler, fullgraph=True)
    before = step(model, autocast=autocast)
    with capture(path, check=True):
        checked = step(model, autocast=autocast)
    assert (counts().judged, counts().backwards, +counts().kernels, modules(lines)) == (2, 2, {kernel: 2}, LAYERS)
    assert all(map(torch.equal, checked, before))
    assert all(map(torch.equal, step(model, autocast=autocast), before))


def test_the_program_stays_compiled(path):
    def program(x):
        return Model.forward(model, x) * torch.compiler.is_compiling()

    model = Model(layers=1)
    with capture(path, check=True):
        assert torch.compile(program, backend="aot_eager")(X).any()


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
def test_checkpoints(compiler, dropout_p, path, lines, counts):
    with capture(path, check=True):
        step(torch.compile(Model(checkpoints=True, dropout_p=dropout_p), backend=compiler))
    assert counts().seen == counts().judged >= 2, str(counts())
    assert (counts().backwards, modules(lines)) == (2, LAYERS)


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_one_compiled_layer_with_changing_lengths_and_in_inference(dropout_p, path, lines, counts):
    model, short = Model(dropout_p=dropout_p), X[:, :9].clone()
    model.layers[0].compile(backend="aot_eager")
    torch._dynamo.mark_dynamic(short, 1)
    with capture(path, check=True):
        step(model, x=short)
        step(model, x=X[:, :11].clone())
        with torch.inference_mode():
            model(X)
    assert (counts().seen, counts().judged, counts().backwards, modules(lines)) == (6, 6, 4, LAYERS)


@pytest.mark.parametrize("operator", [FUSED, f"{FUSED}_backward"])
def test_a_faulty_kernel_names_its_layer(operator, path):
    def with_narrow_heads(results, first, *_):
        return last_row_zeroed(results) if first.shape[-1] == 8 else results

    with (
        corrupted(operator, with_narrow_heads),
        pytest.raises(WrongCall, match=r"in Model\.layers\.1: fp32-b2-h4"),
        capture(path, check=True),
    ):
        step(torch.compile(Model(), backend="aot_eager"))


def test_a_faulty_decomposition_is_caught_under_dropout(path):
    def compiler(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten._safe_softmax.default)[1:]:
            node.update_arg(1, -2)
        graph.recompile()
        return graph

    backend = aot_autograd(fw_compiler=compiler)
    with pytest.raises(WrongCall, match=r"in Model\.layers\.1"), capture(path, check=True):
        step(torch.compile(Model(dropout_p=0.2), backend=backend))


@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
def test_a_backend_is_forced_on_compiled_code(compiler, path, lines, counts):
    model = torch.compile(Model(), backend=compiler, fullgraph=True)
    with capture(path, check=True, backend="sample_kernels:correct"):
        forced = step(model)
    assert (+counts().kernels, counts().backwards, modules(lines)) == ({"sample_kernels:correct": 2}, 2, LAYERS)
    torch.testing.assert_close(forced, step(Model()))


def test_math_is_forced_on_compiled_code(path, counts):
    with capture(path, check=True, backend="math"):
        step(torch.compile(Model(layers=1), backend="aot_eager"))
    assert (+counts().kernels, counts().judged) == ({"compiled": 1}, 1)


@pytest.mark.parametrize(
    ("compiler", "kernel"), [("aot_eager", "flex-eager"), pytest.param("inductor", "flex", marks=pytest.mark.slow)]
)
def test_compiled_flex_attention(compiler, kernel, path, lines, counts):
    from torch.nn.attention.flex_attention import flex_attention

    model = Model(flex_attention, score_mod=lambda score, b, h, row, key: score + (key - row) / 8)
    with capture(path, check=True), torch.no_grad():
        torch.compile(model, backend=compiler)(X)
    assert (+counts().kernels, counts().judged, modules(lines)) == ({kernel: 2}, 2, LAYERS)


@pytest.mark.parametrize("training", [True, False])
def test_compiled_multi_head_attention(training, path, counts):
    layer = torch.compile(
        nn.MultiheadAttention(32, 2, dropout=0.2, batch_first=True).train(training), backend="aot_eager"
    )
    with pytest.raises(WrongCall, match="is NaN"), capture(path, check=True), torch.set_grad_enabled(training):
        _ = [layer(X, X, X, torch.arange(17) >= torch.tensor([[17], [shortest]])) for shortest in (9, 0)]
    assert (counts().seen, counts().judged, counts().failed) == (2, 2, 1)


def test_a_program_exported_within_a_capture_holds_nothing_of_ours(path, counts):
    with capture(path, check=True):
        program = torch.export.export(Model(layers=1, dropout_p=0.2), (X,)).run_decompositions()
        Model(layers=1)(X)
    assert (counts().seen, "sdpa_harness" in str(program.graph)) == (1, False)


@pytest.mark.slow
def test_cached_code_is_watched_and_holds_nothing_of_ours(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))

    def compiled_step():
        torch._dynamo.reset()
        with (
            torch._inductor.config.patch(fx_graph_cache=True),
            torch._functorch.config.patch(enable_autograd_cache=True),
        ):
            return step(torch.compile(Model(layers=1, dropout_p=0.2)))

    before = compiled_step()
    for _ in range(2):
        with capture(path, check=True) as result:
            assert all(map(torch.equal, compiled_step(), before))
        assert (result.judged, result.backwards) == (1, 1)
    assert all(map(torch.equal, compiled_step(), before))
