"""The benchmark's PyTorch side. It prints the rate of one job, without imports and loading."""

import json
import os
import sys
import tempfile
import time
import timeit
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

Rows = list[dict[str, Any]]
# A prepared job. Calling it does the timed work, and returns the number of tokens processed.
Job = Callable[[], int]

WANTED = os.environ.get("TUNEGRAPH_DEVICE", "cpu")
DEVICE = {"auto": "cpu", "portable": "cpu", "metal": "mps"}.get(WANTED, WANTED)
LR = 1e-3
SAMPLES = 4
IGNORED = -100
LORA = peft.LoraConfig(
    task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"]
)


def batched(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def fine_tune(model: Any, tokenizer: Any, rows: Rows, options: Namespace) -> Job:
    adapted = peft.get_peft_model(model, LORA).train()
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr=LR)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=IGNORED)

    def encode(row: dict[str, Any]) -> dict[str, list[int]]:
        asked = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        return {"input_ids": asked + answer, "labels": [IGNORED] * len(asked) + answer}

    examples = [encode(row) for row in rows]
    batches = [collate(some).to(DEVICE) for some in batched(examples, options.batch_size)]

    def work() -> int:
        for batch in batches:
            # The padding comes last, so it needs no mask, and attention is faster without one.
            adapted(batch["input_ids"], labels=batch["labels"], use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
            optimiser.zero_grad()
        return sum(len(example["input_ids"]) for example in examples)

    return work


def sample(model: Any, tokenizer: Any, rows: Rows, options: Namespace) -> Job:
    end = tokenizer.eos_token_id
    settings = transformers.GenerationConfig(
        do_sample=True,
        temperature=0.6,
        top_k=20,
        top_p=0.95,
        num_return_sequences=SAMPLES,
        max_new_tokens=options.max_new_tokens,
        eos_token_id=end,
        pad_token_id=end,
    )

    def work() -> int:
        count = 0
        for some in batched([row["prompt"] for row in rows], options.batch_size // SAMPLES):
            asked = tokenizer(some, padding=True, padding_side="left", return_tensors="pt")
            written = model.generate(**asked.to(DEVICE), generation_config=settings)
            for new in written[:, asked["input_ids"].size(1) :].tolist():
                count += new.index(end) + 1 if end in new else len(new)
        return count

    return work


def reinforce(model: Any, tokenizer: Any, rows: Rows, options: Namespace) -> Job:
    # The other jobs also run where these two are not installed.
    import trl
    from datasets import Dataset

    lengths: list[int] = []

    # TRL does the same work whatever the rewards are.
    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [float("</answer>" in text) for text in completions]

    settings = trl.RLOOConfig(
        tempfile.mkdtemp(dir="."),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        num_generations=SAMPLES,
        max_completion_length=options.max_new_tokens,
        learning_rate=LR,
        temperature=0.8,
        beta=0.01,
        use_cpu=DEVICE == "cpu",
        # TRL turns both on, and on a CPU both cost time.
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_dict({"prompt": [row["prompt"] for row in rows]})
    trainer = trl.RLOOTrainer(
        model, reward, settings, prompts, processing_class=tokenizer, peft_config=LORA
    )

    def work() -> int:
        trainer.train()
        return sum(lengths)

    return work


def matmul_gflops(dtype: torch.dtype) -> float:
    size = 4096
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=5)
    return 2 * size**3 / min(seconds) / 1e9


def load(name: str, dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    # Gemma 4's per-layer table stays as it is stored. It is only looked up, and in f32 takes 9 GB.
    for weight_name, weight in model.named_parameters():
        if "embed_tokens_per_layer" not in weight_name:
            weight.data = weight.data.to(dtype)
    return model.to(DEVICE)


JOBS = {"sft-loop": fine_tune, "generate": sample, "rloo": reinforce}

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*JOBS, "matmul"])
    parser.add_argument("rows", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    for flag, default in [("--batch-size", 32), ("--max-new-tokens", 64), ("--steps", 2)]:
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    has_bf16 = sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    dtype = torch.bfloat16 if has_bf16 or DEVICE != "cpu" else torch.float32
    if options.job == "matmul":
        print(json.dumps({"gflops": matmul_gflops(dtype)}))
        sys.exit()
    model = load(options.model, dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [json.loads(line) for line in options.rows.read_text(encoding="utf-8").splitlines()]
    job = JOBS[options.job](model, tokenizer, rows, options)
    start = time.perf_counter()
    tokens = job()
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    print(json.dumps({"tokens_per_second": tokens / (time.perf_counter() - start)}))
