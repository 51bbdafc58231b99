"""Runs one lm-eval task on a local file, and prints its metrics and the seconds that scoring took.

The request has `model`, `dtype`, `batch_size`, `file` and `task`, with lm-eval's own settings.
`benches/likelihood.rs` uses this script too.
"""

import json
import sys
import time

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

request = json.loads(sys.argv[1])
model = HFLM(
    request["model"],
    device="cpu",
    dtype=request["dtype"],
    batch_size=request["batch_size"],
    max_length=request.get("max_length"),
)
task = {
    "task": "local",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": request["file"]}},
    "test_split": "test",
    **request["task"],
}
# Indexing the built-in tasks takes many seconds, and is no part of scoring.
manager = TaskManager(include_defaults=False)
start = time.perf_counter()
output = lm_eval.simple_evaluate(
    model, tasks=[task], task_manager=manager, bootstrap_iters=0, log_samples=True
)
seconds = time.perf_counter() - start

metrics = {name.removesuffix(",none"): value for name, value in output["results"]["local"].items()}
samples = sorted(output["samples"]["local"], key=lambda sample: sample["doc_id"])
responses = [response for sample in samples for response in sample["filtered_resps"]]
log_probs = [one if isinstance(one, float) else one[0] for one in responses]
print(json.dumps({**metrics, "seconds": seconds, "log_probs": log_probs}))
