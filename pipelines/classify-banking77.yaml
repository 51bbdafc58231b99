# classify.yaml on Banking77 (Casanueva et al., CC BY 4.0): 13,083 customer queries with 77 intents.
extends: classify.yaml

params:
  data: hf://datasets/mteb/banking77
  test: hf://datasets/mteb/banking77
  label: "{{ label_text }}"
  batch_size: 16
  epochs: 1

stages:
  rows:
    with: {split: train}
  test_rows:
    with: {split: test}
