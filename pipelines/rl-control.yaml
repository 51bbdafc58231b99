# Checks that each trainer can raise an easy reward. A barely trained model earns 1 for any
# well-formed answer that uses the right numbers, even if it misses the target.
version: 1

x-scores: &scores {scores: {right: 1, right_numbers: 1, wrong: 0, missing: 0}}
x-sampled: &sampled {temperature: 1, max_new_tokens: 24, stop: ["</answer>"]}
x-rl: &rl
  <<: [*scores, *sampled]
  steps: 10
  batch_size: 8
  samples: 4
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
    with: &prompt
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
  grpo:
    op: train.grpo
    inputs: {model: sft, data: split.rl}
    with: *rl

  # DPO gets as many samples as the other trainers.
  to_sample: {op: data.sample, inputs: {data: split.rl}, with: {count: 80}}
  samples: {op: model.generate, inputs: {model: sft, data: to_sample}, with: {<<: *sampled, samples: 4}}
  graded: {op: eval.grade, inputs: {data: samples}, with: *scores}
  pairs: {op: data.pairs, inputs: {data: graded}}
  dpo:
    op: train.dpo
    inputs: {model: sft, data: pairs}
    with: {lr: 2e-4}

  more: {op: countdown.generate, with: {count: 400, numbers: 3}}
  unseen: {op: data.exclude, inputs: {data: more, other: problems}}
  test: {op: data.map, inputs: {data: unseen}, with: *prompt}
  tried:
    op: model.generate
    matrix: {model: [sft, grpo, dpo]}
    inputs: {model: "${model}", data: test}
    with: *sampled
  scored: {op: eval.grade, inputs: {data: tried}, with: *scores}
  gains: {op: eval.compare, inputs: {results: scored}, with: {column: score}}
