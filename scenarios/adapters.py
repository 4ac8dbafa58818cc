"""What do peft's adapters cost in time and memory beside full fine-tuning? On a Llama decoder.

tracekit record scenarios/adapters.py
"""

import torch
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from tracekit import phase, scenario

VOCABULARY = 8192


def build(adapter, width, layers, rank):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if adapter == "full":
        return model
    low_rank = {"r": rank, "target_modules": ["q_proj", "v_proj"]}
    configs = {
        "lora": LoraConfig(**low_rank, lora_alpha=rank),
        "dora": LoraConfig(**low_rank, lora_alpha=rank, use_dora=True),
        "lokr": LoKrConfig(**low_rank, alpha=rank),
        "loha": LoHaConfig(**low_rank, alpha=rank),
        "ia3": IA3Config(
            target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
        ),
    }
    return get_peft_model(model, configs[adapter])


@scenario(
    adapter=["full", "lora", "dora", "lokr", "loha", "ia3"],
    width=1024,
    layers=12,
    rank=8,
    batch=8,
    tokens=512,
    baseline={"adapter": "full"},
    small={"width": 256, "layers": 4, "batch": 2, "tokens": 128},
)
def finetune(device, adapter, width, layers, rank, batch, tokens):
    model = build(adapter, width, layers, rank).to(device)
    text = torch.randint(VOCABULARY, (batch, tokens), device=device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def step():
        optimizer.zero_grad()
        with phase("forward"):
            loss = model(input_ids=text, labels=text).loss
        with phase("backward"):
            loss.backward()
        optimizer.step()

    yield step
