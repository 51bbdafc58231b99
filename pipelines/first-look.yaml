# A first look: a few steps of fine-tuning teach a real model the format of a Countdown answer.
version: 1

params:
  lr: 2e-3

stages:
  base:
    op: model.load
    with: {source: HuggingFaceTB/SmolLM2-135M}
  problems:
    op: countdown.generate
    with: {count: 64, numbers: 3}
  prompts:
    op: data.map
    inputs: {data: problems}
    with:
      columns:
        prompt: "Make {{ target }} from {{ nums | sort | reverse | join(', ') }}.\n"
  split:
    op: data.split
    inputs: {data: prompts}
    with: {parts: {train: 0.75, test: 0.25}}
  traces:
    op: countdown.traces
    inputs: {data: split.train}
  sft:
    op: train.sft
    inputs: {model: base, data: traces}
    with:
      lr: ${lr}
      batch_size: 2
      lora: {rank: 16, targets: all-linear}
  eval:
    op: eval.strategies
    inputs: {model: sft, data: split.test}
    with: {strategies: [single, rerank], max_new_tokens: 128, stop: ["</answer>"]}
  compare:
    op: eval.compare
    inputs: {results: [eval]}
