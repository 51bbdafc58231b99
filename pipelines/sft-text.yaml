# Fine-tunes on plain text, and compares its likelihood before and after on texts that are held out.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-135M
  data: data/corpus.jsonl
  text: "{{ text }}"   # each {{ … }} names a column of the file
  lr: 1e-3

stages:
  base:
    op: model.load
    with: {source: "${model}"}
  rows:
    op: data.load
    with: {source: "${data}"}
  examples:
    op: data.map
    inputs: {data: rows}
    with: {columns: {text: "${text}"}, keep: []}
  split:
    op: data.split
    inputs: {data: examples}
    with: {parts: {train: 0.8, test: 0.2}, group_by: [text]}
  sft:
    op: train.sft
    inputs: {model: base, data: split.train}
    with:
      lr: ${lr}
      batch_size: 4
      lora: {rank: 16, targets: all-linear}
  eval:
    op: model.score
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: split.test}
  compare:
    op: eval.compare
    inputs: {results: eval}
    with: {column: logprob}
