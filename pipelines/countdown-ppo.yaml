# PPO and a reward model on Countdown. The stages up to `sft` are shared with countdown.yaml.
extends: countdown.yaml

x-answer: &answer
  max_new_tokens: 128
  stop: ["</answer>"]

stages:
  rloo: null
  eval_rloo: null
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

  eval_sft: null
  strategies: null
  eval_ppo:
    op: eval.strategies
    inputs: {model: ppo, data: gain_test}
    with:
      <<: *answer
      strategies: [single, parse_multiple]
  compare:
    inputs: {results: [eval_single, eval_ppo]}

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
