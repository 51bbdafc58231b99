# math.yaml on GSM8K (Cobbe et al., MIT licence), with a larger model.
extends: math.yaml

params:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  data: hf://datasets/openai/gsm8k
  test: hf://datasets/openai/gsm8k
  problems: 64
  test_count: 300
  steps: 12
  max_new_tokens: 160

stages:
  rows:
    with: {subset: main, split: train}
  test_rows:
    with: {subset: main, split: test}
