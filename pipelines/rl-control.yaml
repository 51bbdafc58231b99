# Does each trainer raise a reward that is within reach? A barely trained model earns 1 for a
# well-formed answer that uses the right numbers, whatever it comes to.
version: 1

x-rl: &rl
  scores: {right: 1, right_numbers: 1, wrong: 0, missing: 0}
  steps: 10
  batch_size: 8
  samples: 4
  temperature: 1
  max_new_tokens: 24
  stop: ["</answer>"]
  lr: 2e-4
  kl: 0.01

stages:
  base:
    op: model.load
    with: {source: HuggingFaceTB/SmolLM2-135M}
  problems:
    op: countdown.generate
    with: {count: 200, numbers: 3}
  prompts:
    op: data.map
    inputs: {data: problems}
    with:
      columns:
        prompt: "Make {{ target }} from {{ nums | join(', ') }}.\n"
  split:
    op: data.split
    inputs: {data: prompts}
    with: {parts: {sft: 0.12, rl: 0.88}}
  traces:
    op: countdown.traces
    inputs: {data: split.sft}
  answers:
    op: data.map
    inputs: {data: traces}
    with:
      columns:
        completion: "{{ completion.split('\\n')[-1] }}"
  sft:
    op: train.sft
    inputs: {model: base, data: answers}
    with:
      lr: 1e-3
      batch_size: 2
      lora: {rank: 16, targets: all-linear}

  rloo:
    op: train.rloo
    inputs: {model: sft, data: split.rl}
    with: *rl
  ppo:
    op: train.ppo
    inputs: {model: sft, data: split.rl}
    with: {<<: *rl, ppo_epochs: 2}
  paper:
    op: train.ppo
    inputs: {model: sft, data: split.rl}
    with: {<<: *rl, ppo_epochs: 2, objective: paper}
