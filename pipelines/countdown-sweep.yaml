# Six learning rates over three seeds on Countdown. The best is chosen on validation problems,
# trained further, and tested on others.
extends: countdown.yaml

params:
  examples: 128        # for each arm
  more_examples: 640   # for the winner

stages:
  sft:
    matrix:
      lr: [1e-4, 3e-4, 1e-3, 2e-3, 5e-3, 1e-2]
      seed: [0, 1, 2]
    seed: ${seed}

  validation_problems:
    op: data.sample
    inputs: {data: split.validation}
    with: {count: 100}
  validation:
    op: data.map
    inputs: {data: validation_problems}
    with:
      columns: {prompt: "${prompt}"}
  eval_sft:
    inputs: {data: validation}
    with: {strategies: [single]}
  compare:
    inputs: {results: eval_sft}
    with: {over: [seed], baseline: best}
  best:
    op: select.best
    inputs: {candidates: sft, results: eval_sft}
    with: {metric: single/accuracy, over: [seed]}

  more_examples:
    op: data.sample
    seed: 1
    inputs: {data: train}
    with: {count: "${more_examples}"}
  more_traces:
    op: countdown.traces
    inputs: {data: more_examples}
  further:
    op: train.sft
    inputs: {model: best, data: more_traces}
    with: {lr: 1e-3, batch_size: 4, lora: {rank: 16, alpha: 32, targets: all-linear}}
  eval_further:
    op: eval.strategies
    inputs: {model: further, data: test}
    with:
      strategies: [single, parse_multiple, self_consistency, rerank]
      max_new_tokens: 128
      stop: ["</answer>"]
  result:
    op: eval.compare
    inputs: {results: eval_further}

  within_reach: null
  rloo: null
  gain_problems: null
  gain_test: null
  eval_single: null
  eval_rloo: null
  strategies: null
