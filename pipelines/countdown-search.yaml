# Beyond the Countdown paper: shorter traces, revision, tree search, a learned verifier, GRPO and DPO.
# See docs/guides/countdown.md.
version: 1
seed: 0

params:
  model: HuggingFaceTB/SmolLM2-135M
  examples: 7500     # three-number traces to fine-tune on
  held_out: test     # use `validation` while tuning settings
  test_file: null    # a table of `nums` and `target`, to replace the held-out problems
  test_count: 1000   # for `single` and `tree_search`
  compared_count: 200
  four_count: 60

x-prompt: &prompt
  columns:
    prompt: "Make {{ target }} from {{ nums | sort | reverse | join(' ') }}\n"
  keep: [nums, target]
x-answer: &answer {max_new_tokens: 112, stop: ["</answer>"]}
x-rerank: &rerank {use: rerank, samples: 8, temperature: 1}
x-revise: &revise {use: revise, samples: 8}

stages:
  base:
    op: model.load
    with: {source: "${model}"}

  problems:
    op: countdown.generate
    with: {count: 40000, numbers: [3, 3, 3, 4]}
  split:
    op: data.split
    inputs: {data: problems}
    with: {parts: {train: 0.8, feedback: 0.1, validation: 0.05, test: 0.05}}
  candidates:
    op: data.load
    inputs: {fallback: "split.${held_out}"}
    with: {source: "${test_file}"}
  held_out: {op: data.map, inputs: {data: candidates}, with: *prompt}
  unseen: {op: data.exclude, inputs: {data: split.train, other: candidates}}
  train: {op: data.map, inputs: {data: unseen}, with: *prompt}

  # Problems that need × or ÷ are a third of the data, and much harder to learn.
  traces:
    op: countdown.traces
    inputs: {data: train}
    with: {order: greedy, miss_rate: 0, revision_rate: 0.07}
  three_traces: {op: data.filter, inputs: {data: traces}, with: {where: nums | length == 3}}
  three_examples:
    op: data.mix
    inputs: {data: [three_traces]}
    with: {by: operations, weights: {sums: 2, products: 3}, count: "${examples}"}
  four_traces: {op: data.filter, inputs: {data: traces}, with: {where: nums | length == 4}}
  four_examples: {op: data.sample, inputs: {data: four_traces}, with: {count: 500}}
  examples: {op: data.mix, inputs: {data: [three_examples, four_examples]}}
  sft:
    op: train.sft
    inputs: {model: base, data: examples}
    with:
      lr: 1e-3
      lora: {rank: 16, alpha: 32, targets: all-linear}

  # The learned verifier is fitted to the model's own graded samples.
  new: {op: data.exclude, inputs: {data: split.feedback, other: candidates}}
  new_threes: {op: data.filter, inputs: {data: new}, with: {where: nums | length == 3}}
  feedback: {op: data.map, inputs: {data: new_threes}, with: *prompt}
  to_sample: {op: data.sample, inputs: {data: feedback}, with: {count: 400}}
  samples:
    op: model.generate
    inputs: {model: sft, data: to_sample}
    with: {<<: *answer, samples: 4}
  graded: {op: eval.grade, inputs: {data: samples}, with: {scores: {wrong: 0}}}
  reward: {op: train.reward, inputs: {model: sft, data: graded}}

  threes: {op: data.filter, inputs: {data: held_out}, with: {where: nums | length == 3}}
  test: {op: data.sample, inputs: {data: threes}, with: {count: "${test_count}"}}
  eval_three:
    op: eval.strategies
    inputs: {model: sft, data: test}
    with: {<<: *answer, strategies: [single, tree_search]}

  compared: {op: data.sample, inputs: {data: test}, with: {count: "${compared_count}"}}
  eval_all:
    op: eval.strategies
    inputs: {model: sft, data: compared, reward: reward}
    with:
      <<: *answer
      pass_at: [1, 2, 4, 8]
      strategies:
        - single
        - parse_multiple
        - {use: self_consistency, samples: 8, temperature: 0.6}
        - {use: confidence, samples: 8}
        - {use: learned_verifier, samples: 8}
        - {use: self_consistency_verified, samples: 8, temperature: 0.6}
        - confidence_temperature
        - alt_verifier
        - *rerank
        - *revise
        - tree_search

  fours: {op: data.filter, inputs: {data: held_out}, with: {where: nums | length == 4}}
  test_four: {op: data.sample, inputs: {data: fours}, with: {count: "${four_count}"}}
  eval_four:
    op: eval.strategies
    inputs: {model: sft, data: test_four}
    with: {<<: *answer, strategies: [single, *rerank, tree_search]}

  three: {op: eval.compare, inputs: {results: [eval_three]}}
  three_by_operations: &apart
    op: eval.compare
    inputs: {results: [eval_three]}
    with: {by: [strategy, operations]}
  all_strategies: {op: eval.compare, inputs: {results: [eval_all]}}
  four_by_operations: {<<: *apart, inputs: {results: [eval_four]}}

  # Do GRPO and DPO improve the fine-tuned model?
  grpo:
    op: train.grpo
    inputs: {model: sft, data: feedback}
    with:
      <<: *answer
      scores: {wrong: 0}
      steps: 16
      batch_size: 32
      lr: 1e-4
      kl: 0

  pairs: {op: data.pairs, inputs: {data: graded}}
  dpo:
    op: train.dpo
    inputs: {model: sft, data: pairs}
    with: {lr: 3e-5}

  eval_sft: {op: data.filter, inputs: {data: eval_three}, with: {where: strategy == 'single'}}
  eval_grpo: &single
    op: eval.strategies
    inputs: {model: grpo, data: test}
    with: {<<: *answer, strategies: [single]}
  eval_dpo: {<<: *single, inputs: {model: dpo, data: test}}
  gains: {op: eval.compare, inputs: {results: [eval_sft, eval_grpo, eval_dpo]}}
