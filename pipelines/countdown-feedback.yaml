# Tests whether GRPO and DPO improve the fine-tuned model of countdown-search.yaml, reusing its cached results.
extends: countdown-search.yaml

x-answer: &answer {max_new_tokens: 112, stop: ["</answer>"]}

stages:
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
