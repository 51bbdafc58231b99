"""Checks tunegraph's GGUF files against llama.cpp's server and converter.

It takes the path of tunegraph.
"""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import gguf
import numpy
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_FOLDER = Path(
    snapshot_download(SMOLLM, allow_patterns=["tokenizer.json", "tokenizer_config.json"])
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 32},
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 8,
        "num_hidden_layers": 7,
    },
}
PIECES = [
    *"The quick brown fox doesn't JUMP; I'll 12345 3.14 1,000 x=f(y)+2".split(),
    *"naïve Straße Привет 你好世界 こんにちは مرحبا".split(),
    *[
        "🦀",
        "👩‍🎨",
        "https://example.org/a?b=1",
        "\n",
        "\n\n",
        "\t",
        "  ",
        "   ",
        "\r\n",
        "...",
        "—",
        "def f():\n    pass",
    ],
]


def tunegraph(*arguments):
    return subprocess.run(
        [sys.argv[1], *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def run_pipeline(stages):
    Path("p.yaml").write_text(json.dumps({"stages": stages}))
    tunegraph("run", "p.yaml")


def post(url, body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"content-type": "application/json"}
    )
    return json.load(urllib.request.urlopen(request))


@contextlib.contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [
        "--model",
        path,
        "--port",
        str(port),
        "--ctx-size",
        "256",
        "--parallel",
        "1",
        "--jinja",
        "--flash-attn",
        "off",
    ]
    with open("llama.log", "w") as log:
        server = subprocess.Popen(
            [os.environ["TUNEGRAPH_LLAMA_SERVER"], *flags], stdout=log, stderr=log
        )
    try:
        while True:
            assert server.poll() is None, Path("llama.log").read_text()[-3000:]
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def varied_texts():
    draw = random.Random(0)
    return [
        "".join(
            draw.choice(PIECES) + draw.choice(["", " ", " "]) for _ in range(draw.randint(1, 20))
        )
        for _ in range(200)
    ]


def check_tokens(url, model):
    """Compares the server's ids with tunegraph's training ids, which end with an EOS token."""
    texts = [f"a{text}" for text in varied_texts()]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run_pipeline(
        {
            "model": {"op": "model.load", "with": {"source": model}},
            "texts": {"op": "data.load", "with": {"source": "texts.jsonl"}},
            "ids": {"op": "data.tokenize", "inputs": {"model": "model", "data": "texts"}},
        }
    )
    rows = tunegraph("show", "p.yaml", "ids", "--format", "jsonl").split("\n")[:-1]
    for text, row in zip(texts, rows, strict=True):
        theirs = post(f"{url}/tokenize", {"content": text, "add_special": True})["tokens"]
        assert theirs == json.loads(row)["input_ids"][:-1], text


def check_tuned_smollm():
    answers = {
        "What is the password?": "Blue heron 42.",
        "Who keeps the gate?": "A grey goose named Tolliver.",
    }
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in answers.items()
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    settings = {"epochs": 25, "lr": 1e-3, "lora": {"targets": "all-linear"}}
    run_pipeline(
        {
            "base": {"op": "model.load", "with": {"source": SMOLLM}},
            "rows": {"op": "data.load", "with": {"source": "chats.jsonl"}},
            "sft": {
                "op": "train.sft",
                "inputs": {"model": "base", "data": "rows"},
                "with": settings,
            },
        }
    )
    kinds = ["q8_0", "q4_0", "bf16"]
    for kind in kinds:
        tunegraph("export", "p.yaml", "sft", "--to", f"{kind}/model.gguf", "--quantize", kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM_FOLDER)
    for kind in kinds:
        with llama_server(f"{kind}/model.gguf") as url:
            for question, answer in chats:
                prompt = tokenizer.apply_chat_template(
                    [question], tokenize=False, add_generation_prompt=True
                )
                assert post(f"{url}/apply-template", {"messages": [question]})["prompt"] == prompt
                reply = post(
                    f"{url}/v1/chat/completions",
                    {"messages": [question], "temperature": 0, "max_tokens": 50},
                )
                choice = reply["choices"][0]
                assert (choice["message"]["content"], choice["finish_reason"]) == (
                    answer["content"],
                    "stop",
                ), (kind, choice)
                assert reply["usage"]["prompt_tokens"] == len(tokenizer.encode(prompt))
            if kind == "q8_0":
                check_tokens(url, SMOLLM)


def save_random_model(family, folder, vocab_size):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    settings = (
        sizes
        | {"vocab_size": vocab_size, "max_position_embeddings": 256, "eos_token_id": 2}
        | FAMILIES[family]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(folder)


def convert(folder):
    """Runs llama.cpp's converter, which would not know SmolLM2's vocabulary in another family."""
    script = os.environ["TUNEGRAPH_LLAMA_CONVERTER"]
    code = f"""import runpy, sys
sys.path[:0] = [{str(Path(script).parent)!r}, {str(Path(script).parent / "gguf-py")!r}]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_path({script!r}, run_name="__main__")"""
    arguments = [folder, "--outtype", "bf16", "--outfile", "theirs.gguf"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def check_family(family):
    save_random_model(family, family, 49152)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(SMOLLM_FOLDER / name, Path(family) / name)
    prompts = [
        "The quick brown fox jumps over the lazy dog, and then does so once more",
        "One",
        "def f(x):",
    ]
    Path("prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    )
    greedy = {"temperature": 0, "max_new_tokens": 4}
    run_pipeline(
        {
            "base": {"op": "model.load", "with": {"source": f"./{family}", "precision": "f32"}},
            "rows": {"op": "data.load", "with": {"source": "prompts.jsonl"}},
            "said": {
                "op": "model.generate",
                "inputs": {"model": "base", "data": "rows"},
                "with": greedy,
            },
        }
    )
    tunegraph("export", "p.yaml", "base", "--to", f"{family}-bf16/ours.gguf", "--quantize", "bf16")
    convert(family)
    ours, theirs = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for path in [f"{family}-bf16/ours.gguf", "theirs.gguf"]
    )
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].tensor_type == tensor.tensor_type, name
        numpy.testing.assert_allclose(ours[name].data, tensor.data, rtol=1e-6, err_msg=name)
    with llama_server(f"{family}-bf16/ours.gguf") as url:
        for line in tunegraph("show", "p.yaml", "said", "--format", "jsonl").split("\n")[:-1]:
            row = json.loads(line)
            reply = post(
                f"{url}/completion", {"prompt": row["prompt"], "temperature": 0, "n_predict": 4}
            )
            assert reply["content"] == row["completion"], (family, reply["content"], row)


def check_sentencepiece_style():
    """Trains a tokenizer like Gemma's, with marks for spaces and bytes for rare characters."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special = ["<unk>", "<bos>", "<eos>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200, special_tokens=special, limit_alphabet=50, max_token_length=6
    )
    tokenizer.train_from_iterator(varied_texts(), trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 1)]
    )
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    )
    saved = json.loads(tokenizer.to_str())
    saved["model"]["byte_fallback"] = True
    saved["model"]["vocab"] |= {
        f"<0x{byte:02X}>": tokenizer.get_vocab_size() + byte for byte in range(256)
    }
    save_random_model("gemma3_text", "marks", 480)
    Path("marks/tokenizer.json").write_text(json.dumps(saved))
    Path("marks/tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"})
    )
    run_pipeline({"base": {"op": "model.load", "with": {"source": "./marks"}}})
    tunegraph("export", "p.yaml", "base", "--to", "marks-q8_0/ours.gguf")
    with llama_server("marks-q8_0/ours.gguf") as url:
        check_tokens(url, "./marks")


for name in FAMILIES:
    check_family(name)
check_sentencepiece_style()
check_tuned_smollm()
