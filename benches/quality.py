"""Measures what int8 and int4 cost in perplexity, beside llama.cpp, and in a fine-tune.

`docs/results/performance.md` has the method.
"""

import json
import math
import re
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import transformers

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WINDOW = 256
WINDOWS = 24
TRAINING_ROWS = 24
VALIDATION_ROWS = 12

Metrics = dict[str, dict[str, float]]


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def load_stage(folder: Path, name: str, rows: list[dict[str, str]]) -> dict[str, Any]:
    (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return {"op": "data.load", "with": {"source": name}}


def run(options: Namespace, folder: Path, precision: str, stages: dict[str, Any]) -> Metrics:
    base = {"op": "model.load", "with": {"source": MODEL, "precision": precision}}
    (folder / "p.yaml").write_text(json.dumps({"stages": {"base": base, **stages}}))
    command = [options.tunegraph.resolve(), "run", "p.yaml", "--json", "--cache-dir", "cache"]
    report = json.loads(subprocess.check_output(command, cwd=folder))
    return {stage["name"]: stage["metrics"] for stage in report["stages"]}


def llama_perplexity(options: Namespace, folder: Path, quantization: str) -> float:
    gguf = folder / f"{quantization}.gguf"
    quantize = [options.llama / "llama-quantize", options.gguf, gguf, quantization]
    subprocess.run(quantize, check=True, capture_output=True)
    command = [options.llama / "llama-perplexity", "-m", gguf, "-f", folder / "text.txt"]
    command += ["-c", str(WINDOW), "--chunks", str(WINDOWS), "--no-escape"]
    log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def compare_perplexity(options: Namespace, folder: Path) -> None:
    text = "\n\n".join(row["text"] for row in read_rows(options.text)[:400])
    (folder / "text.txt").write_text(text, encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer.encode(text, verbose=False)
    # These are the tokens that llama-perplexity scores: those after the middle of each window.
    rows = []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        middle = start + WINDOW // 2 + 1
        prompt, completion = ids[start:middle], ids[middle : start + WINDOW]
        rows.append(
            {"prompt": tokenizer.decode(prompt), "completion": tokenizer.decode(completion)}
        )
    stages = {
        "rows": load_stage(folder, "windows.jsonl", rows),
        "score": {"op": "model.score", "inputs": {"model": "base", "data": "rows"}},
    }
    results = {
        precision: run(options, folder, precision, stages)["score"]["perplexity"]
        for precision in options.precisions
    }
    if options.llama:
        results |= {name: llama_perplexity(options, folder, name) for name in ["Q8_0", "Q4_0"]}
    for name, value in results.items():
        print(f"{name:6} perplexity {value:.3f}", flush=True)


def compare_fine_tunes(options: Namespace, folder: Path) -> None:
    problems = read_rows(options.problems)[: TRAINING_ROWS + VALIDATION_ROWS]
    rows = [{"prompt": f"{row['question']}\n", "completion": row["answer"]} for row in problems]
    stages = {
        "train": load_stage(folder, "train.jsonl", rows[:TRAINING_ROWS]),
        "validation": load_stage(folder, "validation.jsonl", rows[TRAINING_ROWS:]),
        "sft": {
            "op": "train.sft",
            "inputs": {"model": "base", "data": "train"},
            "with": {"lr": 5e-4, "batch_size": 2, "lora": {"rank": 8, "targets": "all-linear"}},
        },
        "after": {"op": "model.score", "inputs": {"model": "sft", "data": "validation"}},
    }
    before = {"op": "model.score", "inputs": {"model": "base", "data": "validation"}}
    for precision in options.precisions:
        own = {"before": before} if precision == "int8" else {}
        for stage, metrics in run(options, folder, precision, stages | own).items():
            if "perplexity" in metrics:
                loss = math.log(metrics["perplexity"])
                print(f"{precision:6} validation loss {stage} training {loss:.4f}", flush=True)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tunegraph", type=Path)
    parser.add_argument("--text", type=Path, help="JSON Lines with `text`")
    parser.add_argument("--problems", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, help="the model in bf16, for llama.cpp")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "int8", "int4"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.text:
            compare_perplexity(options, Path(folder))
        if options.problems:
            compare_fine_tunes(options, Path(folder))
