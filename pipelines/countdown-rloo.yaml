# RLOO on top of countdown-four.yaml's model, which has already learned the arithmetic.
extends: countdown-four.yaml

params:
  rl_steps: 50
  rl_seed: 0
  gain_count: 1000

x-answer: &answer {max_new_tokens: 128, stop: ["</answer>"]}

stages:
  rl_problems: {op: data.filter, inputs: {data: long_unseen}, with: {where: nums | length == 3}}
  rl_prompts:
    op: data.map
    inputs: {data: rl_problems}
    with:
      columns:
        prompt: "Make {{ target }} from {{ nums | sort | reverse | join(' ') }}\n"
      keep: [nums, target]
  rloo:
    op: train.rloo
    seed: ${rl_seed}
    inputs: {model: sft, data: rl_prompts}
    with:
      <<: *answer
      steps: ${rl_steps}
      batch_size: 24
      samples: 4
      revisit: 0.5
      temperature: 0.8
      lr: 6e-5
      kl: 0
      # The model's commonest fault is to repeat a failed attempt. A wrong answer costs something too,
      # so that giving up early does not pay.
      scores: {right: 1, wrong: -0.3, missing: 0}
      grader:
        - countdown
        - use: expression
          name: repeats
          weight: -0.2
          score: completion | regex_findall('.+ no') | length - completion | regex_findall('.+ no') | unique | list | length

  gain_test: {op: data.sample, inputs: {data: threes}, with: {count: "${gain_count}"}}
  before: &single
    op: eval.strategies
    inputs: {model: sft, data: gain_test}
    with: {<<: *answer, strategies: [single]}
  after: {<<: *single, inputs: {model: rloo, data: gain_test}}
  gain: {op: eval.compare, inputs: {results: [before, after]}}
  gain_by_operations: {op: eval.compare, inputs: {results: [before, after]}, with: {by: [operations]}}
