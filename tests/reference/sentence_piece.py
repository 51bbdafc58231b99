"""The ids that transformers gives with tokenizers like Llama 2's, for sentence_piece.rs."""

import json
import sys
from pathlib import Path

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

request = json.loads(sys.argv[1])
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}:\n"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def train_bpe():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    words = "a b yes no Answer the answer is Say".split()
    learner.train_from_iterator(words, trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + list(learned["vocab"])
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in learned["merges"]]
    return models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)


def save(folder, variant):
    tokenizer = Tokenizer(train_bpe())
    if variant["file"] == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | variant["settings"]))
    (folder / "config.json").write_text(json.dumps({"model_type": variant["model_type"]}))


def encode(index, variant):
    folder = Path(request["root"]) / str(index)
    save(folder, variant)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return {
        "pairs": [tokenizer.encode("".join(pair)) + [2] for pair in request["pairs"]],
        "chat": tokenizer.apply_chat_template(request["messages"], return_dict=False),
    }


print(json.dumps([encode(*numbered) for numbered in enumerate(request["variants"])]))
