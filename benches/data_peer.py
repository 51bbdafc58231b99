"""The work of benches/data/main.rs in Hugging Face's `datasets`, in its fast, batched form."""

from datasets import Dataset


def ask(batch: dict[str, list[str]]) -> dict[str, list[str]]:
    return {"prompt": [f"Question: {question}" for question in batch["question"]]}


def is_kept(scores: list[float]) -> list[bool]:
    return [score >= 0.1 for score in scores]


rows = Dataset.from_json("rows.jsonl", cache_dir="datasets")
kept = rows.map(ask, batched=True).filter(is_kept, input_columns="score", batched=True)
# `datasets` stores row indices for a filter or split. Unlike tunegraph, it writes no rows.
kept.train_test_split(test_size=0.1, seed=0)
