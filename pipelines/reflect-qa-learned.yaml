# Beyond the reflection paper: a gate that learns when a search helps, and a second answer after
# reading the evaluator's comment. See docs/results/reflection-qa.md.
extends: reflect-qa.yaml

params:
  practice_count: 1100
  revise_prompt: "Question: {{ question }}\nFirst answer: {{ completion | trim }}\nComment: {{ comment }}\nShort answer:"

x-greedy: &greedy {max_new_tokens: 16, stop: ["\n"], temperature: 0}

stages:
  # Training questions that SFT did not use, each answered with and without search.
  untaught: {op: data.exclude, inputs: {data: split.train, other: halves.sft}}
  practice: {op: data.sample, inputs: {data: untaught}, with: {count: "${practice_count}"}}
  practice_answers: {op: model.generate, inputs: {model: ppo, data: practice}, with: *greedy}
  practice_direct: {op: eval.grade, inputs: {data: practice_answers}, with: {grader: {use: f1, normalize: squad}}}
  practice_search: {op: search.query, inputs: {data: practice, index: index}}
  practice_prompts:
    op: data.map
    inputs: {data: practice_search}
    with: {columns: {prompt: "${search_prompt}"}}
  practice_second: {op: model.generate, inputs: {model: ppo, data: practice_prompts}, with: *greedy}
  practice_searched: {op: eval.grade, inputs: {data: practice_second}, with: {grader: {use: f1, normalize: squad}}}
  gate:
    op: train.gate
    inputs: {model: ppo, direct: practice_direct, searched: practice_searched}
  by_benefit: {op: qa.confidence, inputs: {data: eval_ppo, gate: gate}}
  benefit_sweep:
    op: eval.threshold_sweep
    inputs: {direct: by_benefit, searched: eval_searched}
    with: {max_search_rate: 0.5, validation: 0.25}
  benefit_system:
    op: qa.system
    inputs: {generator: ppo, choice: benefit_sweep.choice, gate: gate, index: index}
    with: {max_new_tokens: 16, stop: ["\n"], prompt: "${prompt}", search_prompt: "${search_prompt}"}

  # The reviser learns the gold answer from a first answer and a comment on it.
  revisions:
    op: data.map
    inputs: {data: comments}
    with: {columns: {prompt: "${revise_prompt}", completion: " {{ answer }}"}}
  reviser: {op: train.sft, inputs: {model: ppo, data: revisions}, with: {lr: 2e-4}}
  revise_prompts:
    op: data.map
    inputs: {data: confidence}
    with: {columns: {prompt: "${revise_prompt}"}}
  revised_answers: {op: model.generate, inputs: {model: reviser, data: revise_prompts}, with: *greedy}
  eval_revised: {op: eval.grade, inputs: {data: revised_answers}, with: {grader: {use: f1, normalize: squad}, by: [type]}}
  revision_gain: {op: eval.compare, inputs: {results: [eval_ppo, eval_revised]}}
