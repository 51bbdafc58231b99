"""What transformers and PEFT make of a tiny random model of each family, for families.rs."""

import json
import shutil
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    TokenizersBackend,
)

request = json.loads(sys.argv[1])
tokenizer = TokenizersBackend.from_pretrained(request["tokenizer"])
# Only the eager implementation applies Gemma 2's cap on attention scores.
EXACT = {"dtype": torch.float32, "attn_implementation": "eager"}


def logits_after(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


@torch.no_grad()
def logits(model):
    return logits_after(model, tokenizer.encode(request["text"])).flatten().tolist()


@torch.no_grad()
def greedy_log_prob(model, prompt):
    """Decodes with a full pass for each token."""
    ids, total = tokenizer.encode(prompt), 0.0
    for _ in range(16):
        log_prob, token = logits_after(model, ids)[-1].log_softmax(0)[: len(tokenizer)].max(0)
        ids.append(token.item())
        total += log_prob.item()
        if ids[-1] == tokenizer.eos_token_id:
            break
    return total


def loss(model, rows):
    """Runs each row alone, as LongRoPE would take padding for length."""
    losses = []
    for row in rows:
        targets = tokenizer.encode(row["completion"]) + [tokenizer.eos_token_id]
        predicted = logits_after(model, tokenizer.encode(row["prompt"]) + targets[:-1])
        losses.append(
            torch.nn.functional.cross_entropy(
                predicted[-len(targets) :], torch.tensor(targets), reduction="none"
            )
        )
    return torch.cat(losses).mean()


def reads_images(folder):
    return "vision_config" in json.loads((folder / "given/config.json").read_text())


def whole_model_class(folder):
    return AutoModelForImageTextToText if reads_images(folder) else AutoModelForCausalLM


def save_base(folder):
    config = AutoConfig.from_pretrained(folder / "given")
    model = whole_model_class(folder).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.randn_like(weight) * 0.15 + (weight if "norm" in name else 0))
            # Gemma 4 leaves the scale of its attention scores to this weight. Without one, the
            # softmax is so sharp that transformers' own two implementations differ by 5e-5.
            if "k_norm" in name and config.model_type.startswith("gemma4"):
                weight /= len(weight) ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
    model.save_pretrained(folder / "base")
    for path in Path(request["tokenizer"]).glob("tokenizer*.json"):
        shutil.copy(path, folder / "base")


def train(folder):
    torch.manual_seed(0)
    save_base(folder)
    model = AutoModelForCausalLM.from_pretrained(str(folder / "base"), **EXACT)
    result = {"base": logits(model), "losses": []}
    others = r".*(vision|audio|multi_modal).*"
    lora = LoraConfig(
        r=4,
        lora_alpha=16,
        target_modules="all-linear",
        exclude_modules=others,
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(model, lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    model.save_pretrained(folder / "theirs")
    result["greedy"] = [greedy_log_prob(model, row["prompt"]) for row in request["rows"]]
    optimiser = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], lr=1e-3
    )
    for first in (0, 2, 4):
        value = loss(model, request["rows"][first : first + 2])
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        result["losses"].append(value.item())
    model.save_pretrained(folder / "trained")
    return result


def load(folder):
    whole = whole_model_class(folder)
    if reads_images(folder):
        adapted = PeftModel.from_pretrained(
            whole.from_pretrained(folder / "base", **EXACT), folder / "ours"
        )
    else:
        adapted = AutoPeftModelForCausalLM.from_pretrained(folder / "ours", **EXACT)
    merged, loading = whole.from_pretrained(folder / "merged", output_loading_info=True, **EXACT)
    assert not any(loading.values()), loading
    return {"adapter": logits(adapted), "merged": logits(merged)}


job = {"train": train, "load": load}[request["job"]]
print(json.dumps({folder.name: job(folder) for folder in Path(request["root"]).iterdir()}))
