# benchmarks.yaml on all of ARC-Easy (Clark et al., CC BY-SA) and PIQA (Bisk et al., AFL-3.0).
extends: benchmarks.yaml

params:
  science: hf://datasets/allenai/ai2_arc
  everyday: hf://datasets/baber/piqa

stages:
  science_rows:
    with: {subset: ARC-Easy, split: test}
  everyday_rows:
    with: {split: validation}
