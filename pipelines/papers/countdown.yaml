# The Countdown paper at full size. It needs a GPU. docs/guides/countdown.md says which stage gives each table.
version: 1
seed: 0

params:
  model: Qwen/Qwen2.5-0.5B
  traces: hf://datasets/Asap7772/cog_behav_all_strategies/data/train-*.parquet   # `query` and `completion`
  problems: hf://datasets/Jiayi-Pan/Countdown-Tasks-3to4/data/train-*.parquet    # `nums` and `target`
  examples: null     # all the traces
  epochs: 3
  rl_steps: 500
  rl_samples: 4
  rl_lr: 1e-5
  test_count: 200
  max_new_tokens: 1024

  # The prompt used in the SFT traces. RL and test prompts must match it.
  prompt: |-
    A conversation between User and Assistant. The user asks a question, and the Assistant solves it. The assistant first thinks about the reasoning process in the mind and then provides the user with the answer.
    User: Using the numbers [{{ nums | join(', ') }}], create an equation that equals {{ target }}. You can use basic arithmetic operations (+, -, *, /) and each number can only be used once. Show your work in <think> </think> tags. And return the final answer in <answer> </answer> tags, for example <answer> (1 + 2) / 3 </answer>.
    Assistant: Let me solve this step by step.

x-answer: &answer
  max_new_tokens: ${max_new_tokens}
  stop: ["</answer>"]
  scores: {right: 1.1, wrong: 0.1, missing: 0}

stages:
  base:
    op: model.load
    with: {source: "${model}"}

  traces:
    op: data.load
    with: {source: "${traces}", rename: {query: prompt}}
  examples:
    op: data.sample
    inputs: {data: traces}
    with: {count: "${examples}"}
  sft:
    op: train.sft
    inputs: {model: base, data: examples}
    with:
      lr: 5e-5
      schedule: constant
      warmup: 0
      epochs: ${epochs}
      batch_size: 4
      max_length: 1280   # 256 for the prompt, and 1,024 for the trace
      lora: {rank: 8, alpha: 32, dropout: 0.1, targets: [q_proj, v_proj]}

  problems:
    op: data.load
    with: {source: "${problems}"}
  prompted:
    op: data.map
    inputs: {data: problems}
    with:
      columns: {prompt: "${prompt}"}
      keep: [nums, target]
  split:
    op: data.split
    inputs: {data: prompted}
    with: {parts: {train: 0.9, test: 0.1}, group_by: [nums, target]}
  unseen:
    op: data.exclude
    inputs: {data: split.test, other: traces}
  test:
    op: data.sample
    inputs: {data: unseen}
    with: {count: "${test_count}"}

  rloo:
    op: train.rloo
    inputs: {model: sft, data: split.train}
    with:
      <<: *answer
      steps: ${rl_steps}
      samples: ${rl_samples}
      lr: ${rl_lr}
      schedule: constant
      warmup: 0
      batch_size: 8
      temperature: 0.8
      kl: 0.01

  eval_sft:
    op: eval.strategies
    inputs: {model: sft, data: test}
    with: *answer
  eval_rloo:
    op: eval.strategies
    inputs: {model: rloo, data: test}
    with: {<<: *answer, strategies: [single, parse_multiple]}

  accuracy:
    op: eval.compare
    inputs: {results: eval_sft}
  table_1:
    op: eval.compare
    inputs: {results: eval_sft}
    with: {column: score}
  one_sample:
    op: data.filter
    matrix: {policy: [sft, rloo]}
    inputs: {data: "eval_${policy}"}
    with: {where: "strategy in ['single', 'parse_multiple']"}
  table_2:
    op: eval.compare
    inputs: {results: one_sample}
    with: {column: score}
