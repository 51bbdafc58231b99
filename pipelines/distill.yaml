# Fine-tunes a larger model as a teacher. Then compares a small model that learns from the teacher's
# probabilities with one that learns from the labels of the same rows.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-135M
  teacher: HuggingFaceTB/SmolLM2-360M
  data: data/tickets.csv
  text: "{{ text }}"   # each {{ … }} names a column of the file
  label: "{{ label | trim }}"
  epochs: 2

x-training: &training
  lr: 1e-3
  epochs: ${epochs}
  lora: {rank: 16, targets: all-linear}

stages:
  base: {op: model.load, with: {source: "${model}"}}
  large: {op: model.load, with: {source: "${teacher}"}}
  rows: {op: data.load, with: {source: "${data}"}}
  examples:
    op: data.map
    inputs: {data: rows}
    with:
      columns: {prompt: "${text}\nLabel:", completion: " ${label}", answer: "${label}"}
  split:
    op: data.split
    inputs: {data: examples}
    with: {parts: {train: 0.7, test: 0.3}, group_by: [prompt]}
  teacher: {op: train.sft, inputs: {model: large, data: split.train}, with: *training}
  sft: {op: train.sft, inputs: {model: base, data: split.train}, with: *training}
  distilled:
    op: train.distill
    inputs: {model: base, teacher: teacher, data: split.train}
    with: {<<: *training, temperature: 2}
  predictions:
    op: model.generate
    matrix: {by: [sft, distilled, teacher, base]}
    inputs: {model: "${by}", data: split.test, choices: split.train}
    with: {temperature: 0}
  eval:
    op: eval.classification
    inputs: {data: predictions}
    with: {prediction: completion}
  compare:
    op: eval.compare
    inputs: {results: eval}
    with: {on: prompt}
