# PPO and a reward model on Countdown. Up to `sft` this is countdown.yaml, whose results it reuses.
version: 1
seed: 0

params:
  held_out: test     # `validation` while you choose settings

x-prompt: &prompt
  columns:
    prompt: "Make {{ target }} from {{ nums | sort | reverse | join(', ') }}.\n"
  keep: [nums, target]

x-answer: &answer
  max_new_tokens: 128
  stop: ["</answer>"]

stages:
  base:
    op: model.load
    with: {source: HuggingFaceTB/SmolLM2-135M}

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
    with: {count: 2100}
  traces:
    op: countdown.traces
    inputs: {data: examples}

  sft:
    op: train.sft
    inputs: {model: base, data: traces}
    with:
      lr: 1e-3
      batch_size: 4
      lora: {rank: 16, alpha: 32, targets: all-linear}

  within_reach:
    op: data.filter
    inputs: {data: train}
    with:
      where: (nums | sum - target) / 2 in nums + [0] or (nums | sum + target) / 2 in nums
  ppo:
    op: train.ppo
    inputs: {model: sft, data: within_reach}
    with:
      <<: *answer
      max_new_tokens: 80
      steps: 70
      scores: {right: 1, wrong: 0, missing: 0}
      batch_size: 32
      samples: 4
      temperature: 1
      ppo_epochs: 1      # fresh samples cost less than a second pass
      minibatches: 2
      gae_lambda: 1
      lr: 7e-5
      kl: 0

  chosen:
    op: data.sample
    inputs: {data: "split.${held_out}"}
    with: {count: 1000}
  test:
    op: data.map
    inputs: {data: chosen}
    with: *prompt
  eval_sft:
    op: eval.strategies
    inputs: {model: sft, data: test}
    with: &strategies
      <<: *answer
      strategies: [single, parse_multiple]
  eval_ppo:
    op: eval.strategies
    inputs: {model: ppo, data: test}
    with: *strategies
  compare:
    op: eval.compare
    inputs: {results: [eval_sft, eval_ppo]}

  asked:
    op: data.sample
    seed: 1
    inputs: {data: train}
    with: {count: 300}
  samples:
    op: model.generate
    inputs: {model: sft, data: asked}
    with: {<<: *answer, samples: 4}
  graded:
    op: eval.grade
    inputs: {data: samples}
  reward:
    op: train.reward
    inputs: {model: sft, data: graded}
