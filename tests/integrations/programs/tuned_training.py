"""Trains transformers' GPT-2 under torch.compile, and prints its bits and how often it timed.

Arguments: the mode of torch.compile, and the number of layers. Nothing in it uses atomics, so only
a tuner's choice can change the bits.
"""

import hashlib
import json
import sys

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from transformers import GPT2Config, GPT2LMHeadModel

timings = []
real = type(benchmarker).benchmark_gpu
type(benchmarker).benchmark_gpu = lambda *a, **k: timings.append(1) or real(*a, **k)

torch.manual_seed(0)
sizes = {"n_layer": int(sys.argv[2]), "n_embd": 768, "n_head": 12, "vocab_size": 5003}
config = GPT2Config(**sizes, use_cache=False, attn_implementation="eager")
model = GPT2LMHeadModel(config).cuda().bfloat16()
model.transformer.wpe.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
compiled = torch.compile(model, mode=sys.argv[1])
for _ in range(3):
    x = torch.randn(8, 256, 768, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(5003, (8, 256), device="cuda")
    loss = compiled(inputs_embeds=x, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

weights = torch.cat([p.detach().flatten() for p in model.parameters()]).view(torch.int16)
bits = hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()
print(json.dumps({"bits": bits, "timings": len(timings)}))
