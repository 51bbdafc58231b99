"""What transformers and PEFT make of a model, for models.rs."""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DistilBertForSequenceClassification,
    TokenizersBackend,
    pipeline,
)

request = json.loads(sys.argv[1])
folder = Path(request["folder"])


def logits(model):
    ids = tokenizer()(request["text"], return_tensors="pt").input_ids
    with torch.no_grad():
        return model(ids).logits.flatten().tolist()


def tokenizer():
    return TokenizersBackend.from_pretrained(folder / "base")


def save_base():
    if not request["random"]:
        AutoModelForCausalLM.from_pretrained(request["source"]).save_pretrained(folder / "base")
        AutoTokenizer.from_pretrained(request["source"]).save_pretrained(folder / "base")
        return
    config = AutoConfig.from_pretrained(request["source"])
    config.hidden_size, config.intermediate_size = 16 * config.num_attention_heads, 96
    config.num_hidden_layers = 2
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:2]
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        mean = 1.0 if "norm" in name else 0.0
        torch.nn.init.normal_(weight, mean, std=0.5 if name.endswith("bias") else 0.1)
    model.save_pretrained(folder / "base")
    for path in Path(request["source"]).glob("tokenizer*.json"):
        shutil.copy(path, folder / "base")


def loss(model, rows):
    encode = tokenizer()
    pairs = [
        (
            encode(row["prompt"]).input_ids,
            encode(row["completion"]).input_ids + [encode.eos_token_id],
        )
        for row in rows
    ]
    ids = pad_sequence(
        [torch.tensor(prompt + completion) for prompt, completion in pairs], batch_first=True
    )
    labels = [torch.tensor([-100] * len(prompt) + completion) for prompt, completion in pairs]
    return model(
        input_ids=ids, labels=pad_sequence(labels, batch_first=True, padding_value=-100)
    ).loss


def train():
    torch.manual_seed(0)
    save_base()
    model = AutoModelForCausalLM.from_pretrained(str(folder / "base"), dtype=torch.float32)
    result = {"base": logits(model), "losses": []}
    model = get_peft_model(
        model, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    model.save_pretrained(folder / "theirs")
    result["adapted"] = logits(model)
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
    return result


def load():
    return {
        "adapted": logits(
            AutoPeftModelForCausalLM.from_pretrained(folder / "ours", dtype=torch.float32)
        ),
        "merged": logits(AutoModelForCausalLM.from_pretrained(folder / "merged")),
    }


def classify():
    source = request["folder"]
    names = ["config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"]
    # As candle-transformers computes it.
    model = DistilBertForSequenceClassification.from_pretrained(
        source, activation="gelu_pytorch_tanh"
    )
    verdicts = pipeline("text-classification", model, tokenizer=source, top_k=None)(
        request["texts"]
    )
    return {
        "files": {name: hf_hub_download(source, name) for name in names},
        "positive": [one["score"] for row in verdicts for one in row if one["label"] == "POSITIVE"],
    }


def encode():
    own = AutoTokenizer.from_pretrained(folder)
    chats = [
        own.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in request["chats"]
    ]
    return [own.encode(text) for text in request["texts"]] + chats


jobs = {"train": train, "load": load, "classify": classify, "encode": encode}
print(json.dumps(jobs[request["job"]]()))
