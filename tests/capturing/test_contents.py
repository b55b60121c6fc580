"""A capture holds no mask that is a user's data, and few of a decode loop's lengths."""

import multiprocessing
import os
import random

import pytest
import torch
import torch.nn.functional as F

from sdpa_cases import suite
from sdpa_harness import WrongCall, capture
from sdpa_harness.capturing import files, writer
from sdpa_harness.capturing.recording import recording

sdpa = F.scaled_dot_product_attention
X = torch.randn(2, 2, 64, 8, generator=torch.Generator().manual_seed(0))
ROW, KEY = torch.arange(64)[:, None], torch.arange(64)[None]
LENGTHS = torch.tensor([40, 23]).view(2, 1, 1, 1)
DOCUMENT = torch.repeat_interleave(torch.tensor([10, 1, 30, 3, 20]))
LEFT_PADDED = (KEY <= ROW) & (KEY >= LENGTHS)

DESCRIBED = {
    "padding": KEY < LENGTHS,
    "padding of rows and keys": (KEY < LENGTHS) & (ROW < LENGTHS),
    "left padding in a static cache": (KEY >= LENGTHS) & (KEY < 50),
    "causal": KEY <= ROW,
    "causal with left padding": LEFT_PADDED,
    "padding rows that see all": LEFT_PADDED | (ROW < LENGTHS),
    "padding rows that see themselves": LEFT_PADDED | (ROW == KEY),
    "a window with padding": ((ROW - KEY).abs() < 5) & (KEY < LENGTHS),
    "a prefix": (KEY <= ROW) | (KEY < LENGTHS),
    "packed": DOCUMENT[ROW] == DOCUMENT[KEY],
    "packed and causal": (DOCUMENT[ROW] == DOCUMENT[KEY]) & (KEY <= ROW),
    "nothing": KEY < 0,
}


def private(kind, seed):
    generator = torch.Generator().manual_seed(seed)
    edges, order = torch.rand(64, 64, generator=generator) < 0.1, torch.randperm(64, generator=generator)
    times = torch.rand(64, generator=generator).sort().values
    return {
        "a graph": edges | (ROW == KEY),
        "a graph with isolated nodes": edges & (order[ROW] >= 5) | (ROW == KEY) & (order[ROW] >= 5),
        "a matching": order[ROW] == KEY,
        "events that are near in time": (times[ROW] - times[KEY]).abs() < 0.1,
        "chosen tokens": order[KEY] < 20,
        "chosen rows": order[ROW] < 20,
    }[kind]


def replayed_mask(path, mask, **options):
    with capture(path, **options):
        sdpa(X, X, X, mask)
    return suite(path)[0].inputs().options["attn_mask"]


@pytest.mark.parametrize("mask", DESCRIBED.values(), ids=DESCRIBED)
def test_a_mask_that_lengths_describe_is_kept(mask, path):
    assert torch.equal(replayed_mask(path, mask), mask)


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "a graph",
        "a graph with isolated nodes",
        "a matching",
        "events that are near in time",
        "chosen tokens",
        "chosen rows",
    ],
)
def test_any_other_mask_is_drawn_like_it(kind, is_additive, path):
    def visible(mask, **options):
        if is_additive:
            return replayed_mask(path, torch.zeros(mask.shape).masked_fill(~mask, -torch.inf), **options) == 0
        return replayed_mask(path, mask, **options)

    real = private(kind, 0)
    drawn = visible(real)
    assert (drawn & real).sum() < 0.6 * real.sum()
    assert drawn.sum() == pytest.approx(real.sum(), rel=0.25)
    assert (~drawn.any(-1)).sum() == (~real.any(-1)).sum()
    assert torch.equal(visible(real.flip(0, 1)), drawn)  # So the capture cannot tell which of the two it was.
    assert torch.equal(visible(real, values=True), real)


@pytest.mark.parametrize("kind", ["each node's parent", "chosen heads", "tiny graphs"])
def test_data_that_lies_along_the_batch_is_not_kept(kind, path):
    noise = torch.rand(32, 4, 3, 16, generator=torch.Generator().manual_seed(0))
    mask, keys = {
        "each node's parent": (noise[:, :1, :1] == noise[:, :1, :1].amax(-1, keepdim=True), 16),
        "chosen heads": (noise[:, :, :1, :1] < 0.5, 16),
        "tiny graphs": (noise[:, :1, :, :2] < 0.5, 2),
    }[kind]
    with capture(path):
        sdpa(noise, *[torch.ones(32, 4, keys, 16)] * 2, mask)
    assert (suite(path)[0].inputs().options["attn_mask"] & mask).sum() < 0.8 * mask.sum()


def test_the_check_uses_the_real_mask_and_a_wrong_call_does_not_store_it(path):
    real = private("a graph", 0)
    with capture(path, check=True) as result:
        sdpa(X, X, X, real)
    with pytest.raises(WrongCall) as raised, capture(path, check=True, backend="sample_kernels:unscaled") as wrong:
        sdpa(X, X, X, real)
    assert (result.judged, wrong.cases, result.cases[0] in str(raised.value)) == (1, result.cases, True)


CACHE = torch.zeros(1, 2, 1200, 8)
LOOPS = {
    "a growing cache": lambda length: (CACHE[:, :, :length].contiguous(), None),
    "a view of a cache": lambda length: (CACHE[:, :, :length], torch.arange(length)[None] >= 2),
    "a static cache": lambda length: (CACHE, torch.arange(1200)[None] < length),
}


def decode(loop, lengths):
    for length in lengths:
        keys, mask = LOOPS[loop](length)
        sdpa(CACHE[:, :, :1], keys, keys, mask)


def lengths_in(path):
    def length(inputs):
        mask = inputs.options.get("attn_mask")
        return inputs.k.shape[2] if mask is None else int(mask.nonzero()[:, -1].max()) + 1

    return sorted(length(case.inputs()) for case in suite(path))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_decode_loop_keeps_its_first_and_last_lengths_and_those_at_tiles_edges(loop, path):
    with capture(path) as result:
        decode(loop, range(5, 1100))
    lengths = lengths_in(path)
    assert (result.exit_code, result.seen, len(lengths) < 80) == (0, 1095, True)
    assert set(lengths) >= {5, 1099, *(edge + off for edge in (16, 64, 128, 192, 256, 512, 1024) for off in (-1, 0, 1))}


def test_longer_steps_keep_a_length_on_each_side_of_an_edge(path):
    with capture(path):
        decode("a growing cache", range(3, 600, 5))
    assert [length for length in lengths_in(path) if 450 < length < 590] == [453, 513]


def test_a_shorter_loop_does_not_displace_the_longest_length(path):
    with capture(path):
        decode("a growing cache", [*range(1, 300), *range(1, 42)])
    assert lengths_in(path)[-1] == 299


def test_a_loop_whose_masks_are_drawn_is_folded(path):
    keys = torch.arange(1200)[None]
    with capture(path) as result:
        for length in range(5, 600):
            sdpa(CACHE[:, :, :1], CACHE, CACHE, (keys < length) & ((keys < 4) | (keys > length // 2)))
    assert len(result.cases) < 80


def test_each_backward_of_a_loop_is_kept(path):
    with capture(path):
        for length in range(33, 62):
            sdpa(*[torch.ones(1, 1, length, 8, requires_grad=True)] * 3).sum().backward()
    assert [case.problem.kv_len for case in suite(path) if case.problem.grads] == list(range(33, 62))


def test_a_window_that_moves_through_a_cache_is_folded(path):
    with capture(path) as result:
        for start in range(1000):
            sdpa(CACHE[:, :, :1], *[CACHE[:, :, start : start + 32]] * 2)
    assert len(result.cases) < 80


def test_lengths_that_are_no_loop_are_all_kept(path):
    lengths = random.Random(0).sample(range(1, 200), 150)
    with capture(path):
        decode("a growing cache", lengths)
    assert lengths_in(path) == sorted(lengths)


def test_every_step_of_a_loop_is_judged(path):
    with capture(path, check=True) as result:
        decode("a growing cache", range(1, 30))
    assert (result.judged, len(result.cases) < 15) == (29, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_length_at_which_a_program_dies_is_kept(path):
    def program(draft_path):
        with recording(files.Draft(draft_path), values=False, check=False, keep_going=False, sample=1, backend=None):
            decode("a static cache", range(1, 42))
            os._exit(1)

    with files.writing(path) as (draft, _):
        process = multiprocessing.get_context("fork").Process(target=program, args=(draft.path,))
        process.start()
        process.join()
    assert lengths_in(path)[-2:] == [33, 41]


def test_calls_that_find_no_room_are_counted_and_are_not_ok(path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_CASES", 3)
    with capture(path) as result:
        decode("a growing cache", [50, 30, 90, 10, 70])
    assert (result.exit_code, result.reasons["the capture is full"], len(result.cases)) == (2, 2, 3)
