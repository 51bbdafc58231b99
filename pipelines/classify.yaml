# Trains a model to label texts, and compares it with the base model on held-out rows.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-135M
  data: data/tickets.csv
  test: null   # a file of test rows; without one, a fifth of `data` is held out
  text: "{{ text }}"   # each {{ … }} names a column of the file
  label: "{{ label | trim }}"
  epochs: 2
  batch_size: 8
  lr: 1e-3

x-columns: &columns
  columns:
    prompt: "${text}\nLabel:"
    completion: " ${label}"
    answer: ${label}

stages:
  base:
    op: model.load
    with: {source: "${model}"}
  rows:
    op: data.load
    with: {source: "${data}"}
  holdout:
    op: data.split
    inputs: {data: rows}
    with: {parts: {rest: 0.8, test: 0.2}}
  test_rows:
    op: data.load
    inputs: {fallback: holdout.test}
    with: {source: "${test}"}
  examples: {op: data.map, inputs: {data: rows}, with: *columns}
  test_examples: {op: data.map, inputs: {data: test_rows}, with: *columns}
  # No test text is trained on, even if it occurs twice.
  unseen:
    op: data.exclude
    inputs: {data: examples, other: test_examples}
    with: {on: prompt}
  split:
    op: data.split
    inputs: {data: unseen}
    with: {parts: {train: 0.96, validation: 0.04}}
  sft:
    op: train.sft
    inputs: {model: base, data: split.train, validation: split.validation}
    with:
      lr: ${lr}
      epochs: ${epochs}
      batch_size: ${batch_size}
      keep: best
      lora: {rank: 16, targets: all-linear}
  # The model can only write one of the labels that it was trained on.
  predictions:
    op: model.generate
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: test_examples, choices: split.train}
    with: {temperature: 0}
  eval:
    op: eval.classification
    inputs: {data: predictions}
    with: {prediction: completion}
  compare:
    op: eval.compare
    inputs: {results: eval}
    with: {on: prompt}
