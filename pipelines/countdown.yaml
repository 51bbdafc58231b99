# Test-time strategies on Countdown: fine-tune on search traces, train with RLOO, and compare.
version: 1
seed: 0

params:
  model: HuggingFaceTB/SmolLM2-135M
  examples: 2100     # traces to fine-tune on
  lr: 1e-3
  rl_steps: 90
  rl_seed: 0
  held_out: test     # use `validation` while tuning settings
  test_file: null    # a table of `nums` and `target`, to replace the held-out problems
  test_count: 200    # problems that the strategies are compared on
  gain_count: 1000   # problems that RLOO's gain is measured on
  prompt: "Make {{ target }} from {{ nums | sort | reverse | join(', ') }}.\n"

x-prompt: &prompt
  columns: {prompt: "${prompt}"}
  keep: [nums, target]

x-answer: &answer
  max_new_tokens: 128
  stop: ["</answer>"]

stages:
  base:
    op: model.load
    with: {source: "${model}"}

  problems:
    op: countdown.generate
    with: {count: 20000, numbers: 3}
  split:
    op: data.split
    inputs: {data: problems}
    with: {parts: {train: 0.9, validation: 0.05, test: 0.05}}

  train:
    op: data.map
    inputs: {data: split.train}
    with: *prompt
  examples:
    op: data.sample
    inputs: {data: train}
    with: {count: "${examples}"}
  traces:
    op: countdown.traces
    inputs: {data: examples}

  candidates:
    op: data.load
    inputs: {fallback: "split.${held_out}"}
    with: {source: "${test_file}"}
  three_numbers:
    op: data.filter
    inputs: {data: candidates}
    with: {where: nums | length == 3}
  unseen:
    op: data.exclude
    inputs: {data: three_numbers, other: split.train}
  chosen:
    op: data.sample
    inputs: {data: unseen}
    with: {count: "${test_count}"}
  test:
    op: data.map
    inputs: {data: chosen}
    with: *prompt

  sft:
    op: train.sft
    inputs: {model: base, data: traces}
    with:
      lr: ${lr}
      batch_size: 4
      lora: {rank: 16, alpha: 32, targets: all-linear}
  eval_sft:
    op: eval.strategies
    inputs: {model: sft, data: test}
    with: *answer

  # RLOO skips problems that need × or ÷. They are rarely solved, so they cost many tokens and teach little.
  within_reach:
    op: data.filter
    inputs: {data: train}
    with:
      where: (nums | sum - target) / 2 in nums + [0] or (nums | sum + target) / 2 in nums
  rloo:
    op: train.rloo
    seed: ${rl_seed}
    inputs: {model: sft, data: within_reach}
    with:
      <<: *answer
      max_new_tokens: 80   # enough to try every sum and difference
      steps: ${rl_steps}
      scores: {right: 1, wrong: 0, missing: 0}
      batch_size: 32
      samples: 4
      temperature: 1
      lr: 1e-4
      kl: 0

  gain_problems:
    op: data.sample
    inputs: {data: unseen}
    with: {count: "${gain_count}"}
  gain_test:
    op: data.map
    inputs: {data: gain_problems}
    with: *prompt
  eval_single: &single
    op: eval.strategies
    inputs: {model: sft, data: gain_test}
    with:
      <<: *answer
      strategies: [single, parse_multiple]
  eval_rloo:
    <<: *single
    inputs: {model: rloo, data: gain_test}

  strategies:
    op: eval.compare
    inputs: {results: [eval_sft]}
  compare:
    op: eval.compare
    inputs: {results: [eval_single, eval_rloo]}
