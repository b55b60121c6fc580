"""A team's own small models, and patches of them: some right, some wrong, some that cannot be undone."""

import contextlib
import functools
import os
import random
import time
import types
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sdpa_harness import supports

SDPA = F.scaled_dot_product_attention
LENGTH, WIDTH, HEADS, VOCABULARY = 40, 32, 2, 50


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), dropout

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q.contiguous(), k.contiguous(), v, mask).transpose(1, 2).flatten(2))

    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=self.dropout)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([Attention(dropout) for _ in range(3)])

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(F.layer_norm(x, (WIDTH,)), mask)
        return self.head(x)

    def generate(self, tokens, padding, steps=4):
        """Pads on the left, with a finite fill. The queries of the padding see no key."""
        for _ in range(steps):
            at = torch.arange(tokens.shape[1], device=tokens.device)
            visible = (at <= at[:, None]) & (at >= padding.view(-1, 1, 1, 1))
            mask = (~visible).to(self.head.weight.dtype) * torch.finfo(self.head.weight.dtype).min
            tokens = torch.cat([tokens, self(tokens, mask)[:, -1:].argmax(-1)], dim=1)
        return tokens


def encoder(device, dtype=torch.float32, dropout=0.0):
    tokens = torch.randint(VOCABULARY, (2, LENGTH), device=device)
    mask = torch.arange(LENGTH, device=device) < torch.tensor([LENGTH, LENGTH - 3], device=device).view(2, 1, 1, 1)
    return Encoder(dropout).to(device, dtype), (tokens, mask)


bf16_encoder = functools.partial(encoder, dtype=torch.bfloat16)
fp64_encoder = functools.partial(encoder, dtype=torch.float64)


def long_encoder(device):
    """Hides only 3 of 512 keys, which changes less than bf16's rounding does."""
    mask = torch.arange(512, device=device) < torch.tensor([512, 509], device=device).view(2, 1, 1, 1)
    return Encoder().to(device, torch.bfloat16), (torch.randint(VOCABULARY, (2, 512), device=device), mask)


def with_a_hidden_item(device):
    model, (tokens, mask) = encoder(device)
    return model, (tokens, mask & torch.tensor([True, False]).view(2, 1, 1, 1))


def with_a_plain_object_as_output(device):
    return *encoder(device), lambda model, *inputs: types.SimpleNamespace(logits=model(*inputs))


def without_an_output(device):
    return *encoder(device), lambda model, *inputs: print(model(*inputs).shape)


def left_on_the_cpu(device):
    return encoder("cpu")


def generating(device):
    model, (tokens, _) = bf16_encoder(device)
    return model.generate, {"tokens": tokens, "padding": torch.tensor([0, 9], device=device)}


def _train(model, tokens, mask):
    loss = F.cross_entropy(model(tokens, mask).flatten(0, 1).float(), tokens.flatten())
    loss.backward()
    return loss


def training(device):
    return *bf16_encoder(device), _train


class Checkpointed(Attention):
    """Its convolution refuses mixed dtypes, and its recomputation ends in the SDPA call."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(LENGTH, LENGTH, 1)

    def forward(self, x, mask):
        def core(x):
            return self.attend(*self.qkv(self.mix(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4), mask)

        return self.out(checkpoint(core, x, use_reentrant=False).transpose(1, 2).flatten(2))


def checkpointed(device):
    model, inputs = encoder(device)
    model.layers = nn.ModuleList([Checkpointed(), Checkpointed()])
    return model.to(device, torch.bfloat16), inputs, _train


def changing_its_output_in_place(device):
    model, inputs = encoder(device)
    model.layers[0].attend = lambda q, k, v, mask: SDPA(q, k, v, mask).mul_(2)
    return model, inputs, _train


def summing_over_padding(device):
    model, (tokens, mask) = with_a_hidden_item(device)
    return model, (tokens, ~mask * torch.finfo(torch.float32).min), lambda model, *inputs: model(*inputs).square().sum()


def training_on_padding(device):
    """Its loss includes queries that see no key, and only the gradients leave the run."""
    return *with_a_hidden_item(device), lambda model, *inputs: model(*inputs).square().sum().backward()


def training_in_fp64(device):
    return *fp64_encoder(device), _train


def training_with_dropout(device):
    return *encoder(device, dropout=0.25), _train


def drawn_by_every_generator(device):
    model, inputs = encoder(device)
    model.head.bias.data += random.random() + np.random.rand() + np.random.default_rng().random()
    return model, inputs


def drawn_from_the_clock(device):
    torch.manual_seed(time.time_ns())
    return encoder(device)


class Remembering(Encoder):
    """Keeps earlier inputs, as a model with its own KV cache does."""

    def __init__(self):
        super().__init__()
        self.seen, self.steps = [], 0
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, tokens, mask):
        self.seen.append(tokens)
        self.steps += 1
        self.shift += 1
        return super().forward(tokens.add_(1).remainder_(VOCABULARY), mask) * len(self.seen) * self.steps + self.shift


def remembering(device):
    return Remembering().to(device), encoder(device)[1]


def with_hidden_state(device):
    model, inputs = encoder(device)
    generator = torch.Generator()
    return model, inputs, lambda model, *inputs: model(*inputs) + torch.randn(VOCABULARY, generator=generator)


class Pipeline:
    """Is no module, draws its own noise in the model's dtype, and returns an image."""

    def __init__(self):
        self.layer = Attention().bfloat16()

    def __call__(self, steps):
        x = torch.randn(2, LENGTH, WIDTH, dtype=torch.bfloat16)
        for _ in range(steps):
            x = x + self.layer(x, torch.arange(LENGTH).view(1, 1, 1, -1) < 30)
        return {"images": (x.float().sigmoid() * 255).byte().numpy(), "text": "done"}


def pipeline(device):
    return Pipeline(), {"steps": 3}


def compiled(device):
    model, inputs = encoder(device)
    return torch.compile(model, backend="eager", fullgraph=True), inputs


def falling_to_math(device):
    """The layers that FALLING names get a V whose last stride is not 1, which no fused kernel takes."""
    model, inputs = encoder(device)
    for number in os.environ["FALLING"]:
        model.layers[int(number)].attend = lambda q, k, v, mask: SDPA(q, k, v.mT.contiguous().mT, mask)
    return model, inputs


def without_attention(device):
    return nn.Linear(4, 4), (torch.ones(4),)


def missing_its_weights(device):
    return _read_weights()


def _read_weights():
    raise FileNotFoundError("no weights.bin")


def with_wrong_inputs(device):
    model, (tokens, mask) = encoder(device)
    return model, (tokens, mask[..., :7])


def returning_only_the_model(device):
    return Encoder()


def with_nan_weights(device):
    model, inputs = encoder(device)
    model.layers[1].qkv.bias.data.fill_(torch.nan)
    return model, inputs


def _layers(model):
    return [each for each in getattr(model, "layer", model).modules() if isinstance(each, Attention)]


def _replacing_attend(attend):
    def patch(model):
        for layer in _layers(model):
            layer.attend = attend

    return patch


contiguous = _replacing_attend(lambda q, k, v, mask: SDPA(q, k, v.contiguous(), mask))
drop_mask = _replacing_attend(lambda q, k, v, mask: SDPA(q, k, v))
drop_mask_in_bf16 = _replacing_attend(lambda q, k, v, mask: SDPA(q, k, v, None if q.dtype == torch.bfloat16 else mask))
fold_scale = _replacing_attend(lambda q, k, v, mask: SDPA(q * 0.3, k, v, mask, scale=0.25 / 0.3))
wrong_scale = _replacing_attend(lambda q, k, v, mask: SDPA(q, k, v, mask, scale=0.3))
detach_keys = _replacing_attend(lambda q, k, v, mask: SDPA(q, k.detach(), v, mask))
downcast = _replacing_attend(lambda q, k, v, mask: SDPA(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask).to(q))
unmask_hidden_rows = _replacing_attend(lambda q, k, v, mask: SDPA(q, k, v, mask * (mask == 0).any(-1, keepdim=True)))
without_sdpa = _replacing_attend(
    lambda q, k, v, mask: (q @ k.mT * 0.3 / 1.2).masked_fill(~mask, -torch.inf).softmax(-1) @ v
)
raising_in_the_forward = _replacing_attend(lambda q, k, v, mask: {}["window"])
crashing = _replacing_attend(lambda q, k, v, mask: os.abort())


eager_with_dropout = _replacing_attend(
    lambda q, k, v, mask: F.dropout((q @ k.mT * 0.3 / 1.2).masked_fill(~mask, -torch.inf).softmax(-1), 0.25) @ v
)
wrong_when_decoding_in_bf16 = _replacing_attend(
    lambda q, k, v, mask: SDPA(q, k, -v if q.shape[2] > LENGTH and q.dtype == torch.bfloat16 else v, mask)
)


wrong_late_in_bf16 = _replacing_attend(
    lambda q, k, v, mask: SDPA(q, k, -v if q.shape[2] > LENGTH + 12 and q.dtype == torch.bfloat16 else v, mask)
)


def generating_longer(device):
    generate, inputs = generating(device)
    return generate, inputs | {"steps": 16}


def fold_scale_into_weights(model):
    for layer in _layers(model):
        layer.qkv.weight.data[:WIDTH] *= 0.3
        layer.qkv.bias.data[:WIDTH] *= 0.3
        layer.attend = lambda q, k, v, mask: SDPA(q, k, v, mask, scale=0.25 / 0.3)


def zero_the_head(model):
    model.head.weight.data.zero_()


def by_mock(model):
    return mock.patch.object(Attention, "attend", lambda self, q, k, v, mask: SDPA(q, k, v.contiguous(), mask))


def returning_what_it_replaced(model):
    contiguous(model)
    return Attention.attend


def only_on_rocm(model):
    if torch.version.hip:
        contiguous(model)


def upcast(model):
    return model.float()


def global_and_for_good(model):
    """Doubles Q and halves the scale, so it is right once, and wrong if it reaches a call twice."""
    inner = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, v, mask, **_: inner(2 * q, k, v.contiguous(), mask, scale=0.125)


def breaking_torch(model):
    torch.exp = torch.softmax = torch.Tensor.softmax = torch.Tensor.exp = lambda tensor, *args, **kwargs: tensor


@contextlib.contextmanager
def while_entered(model):
    original = Attention.attend
    Attention.attend = lambda self, q, k, v, mask: SDPA(q, k, v.contiguous(), mask)
    yield
    Attention.attend = original


def by_a_wrapper(model):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, tokens, mask):
            return self.inner(tokens, mask) + 1

    return Wrapper()


def returning_its_undo(model):
    contiguous(model)
    return lambda: None


def turn_off_fused_kernels(model):
    torch.backends.cuda.enable_flash_sdp(False)


def raising(model):
    return model.config.sliding_window


def forgetting_the_decorator(model):
    yield


def upcasting_decorator(attention):
    return lambda q, k, v, **options: attention(q.double(), k.double(), v.double(), **options).to(q.dtype)


def mask_dropping_decorator(attention):
    return lambda q, k, v, **options: attention(q, k, v)


def grad_out_copying_decorator(attention):
    def guarded(q, k, v, **options):
        out = attention(q, k, v, **options)
        if out.requires_grad:
            out.register_hook(torch.Tensor.contiguous)
        return out

    return guarded


def chunking_decorator(attention):
    """Cuts only a call of more than 2,000 scores into chunks of queries."""

    def guarded(q, k, v, **options):
        rows = max(1, 2000 // (q.shape[0] * q.shape[1] * k.shape[2]))
        return torch.cat([attention(chunk, k, v, **options) for chunk in q.split(rows, dim=2)], dim=2)

    return guarded


def wrong_on_a_strided_value(query, key, value, **options):
    """A kernel that is right for the first tile of keys alone, unless V has K's row stride."""
    if value.stride(-2) != key.stride(-2):
        value = torch.cat([value[:, :, :32], value[:, :, 32:].roll(1, -1)], dim=2)
    return SDPA(query, key, value, **options)


def with_wrong_value_gradient(query, key, value, **options):
    return SDPA(query, key, 2 * value - value.detach(), **options)


@supports(empty_rows="undefined")
def with_nan_in_empty_rows(query, key, value, attn_mask):
    return SDPA(query, key, value, attn_mask).masked_fill(~attn_mask.any(-1, keepdim=True), torch.nan)


def declining_everything(query, key, value, **options):
    raise NotImplementedError("not today")


def aborting(query, key, value, **options):
    os.abort()
