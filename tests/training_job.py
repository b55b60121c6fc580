"""Trains a small BERT with dropout under torch.compile, on the ranks of torchrun, and prints each rank's losses."""

import argparse

import torch
import torch.distributed as dist
from transformers import BertConfig, BertForMaskedLM

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--compiler", default="aot_eager")
parser.add_argument("--dtype", default="float32")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
config = BertConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
model = BertForMaskedLM(config).to(options.device, getattr(torch, options.dtype))
# The last layer gets a head dim of its own, so that a fault of one code path is a fault of one layer.
attention = model.bert.encoder.layer[1].attention.self
attention.num_attention_heads, attention.attention_head_size = 4, 16
model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend=options.compiler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(1 + dist.get_rank())
losses = []
for _ in range(3):
    tokens = torch.randint(64, (2, 24)).to(options.device)
    padding = (torch.arange(24) < torch.tensor([[24], [15]])).to(options.device)
    loss = model(tokens, padding, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
print(f"losses of rank {dist.get_rank()}: {' '.join(losses)}\n", end="", flush=True)
dist.destroy_process_group()
