# reflect-qa.yaml, with the evaluator distilled from a teacher's comments. For a teacher on a server,
# make `teacher` a model.remote stage. See docs/guides/reflection-qa.md.
extends: reflect-qa.yaml

params:
  comment_samples: 4   # free-form comments all differ, so each must be generated and scored separately

stages:
  teacher:
    op: model.load
    with: {source: HuggingFaceTB/SmolLM2-360M-Instruct}
  comments:
    inputs: {teacher: teacher}
    with: {max_new_tokens: 40}
  evaluator:
    with: {epochs: 1}
  by_judge:
    inputs: {evaluator: teacher}

  # This teacher writes no reasoning traces.
  trace_examples: null
  thinking_evaluator: null
  by_thinking: null
  other_sweeps:
    matrix: {by: [classifier, judge, logprob, type]}
