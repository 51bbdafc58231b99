# Fine-tune on your own examples, and compare with the base model on held-out examples.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-135M
  data: data/examples.csv
  prompt: "Input: {{ prompt }}\nOutput:"   # each {{ … }} names a column of the file
  completion: " {{ completion }}"
  max_new_tokens: 64
  stop: ["\n"]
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
    with:
      columns:
        prompt: ${prompt}
        completion: ${completion}
        answer: ${completion}   # the reference answer for grading
  split:
    op: data.split
    inputs: {data: examples}
    with: {parts: {train: 0.8, test: 0.2}, group_by: [prompt]}
  sft:
    op: train.sft
    inputs: {model: base, data: split.train, validation: split.test}
    with:
      lr: ${lr}
      batch_size: 4
      lora: {rank: 16, targets: all-linear}
  answers:
    op: model.generate
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: split.test}
    with: {temperature: 0, max_new_tokens: "${max_new_tokens}", stop: "${stop}"}
  eval:
    op: eval.grade
    inputs: {data: answers}
    with: {grader: f1}
  compare:
    op: eval.compare
    inputs: {results: eval}
