"""A transformers model with random weights, generating under reduce-overhead."""

import hashlib
import json

import torch
from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    eos_token_id=None,
)
model = LlamaForCausalLM(config).cuda().eval()
for _ in range(3):
    output = model.generate(
        torch.randint(128, (1, 6), device="cuda"),
        max_new_tokens=10,
        do_sample=False,
        cache_implementation="static",
        compile_config=CompileConfig(mode="reduce-overhead"),
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.stack(output.logits).cpu().numpy().tobytes()
    print(json.dumps([output.sequences.tolist(), hashlib.sha256(logits).hexdigest()]))
