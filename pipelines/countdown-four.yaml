# Countdown as the paper poses it, with three and four numbers. The model learns short traces, then
# arithmetic, then long traces. See docs/guides/countdown.md.
version: 1
seed: 0

params:
  model: HuggingFaceTB/SmolLM2-135M
  short_examples: 3600
  drill_examples: 24000   # about two thirds of these give a drill
  long_examples: 10000
  held_out: test          # use `validation` while tuning settings
  test_file: null         # a table of `nums` and `target`, to replace the held-out problems
  test_count: 500         # of each size

x-prompt: &prompt
  columns:
    prompt: "Make {{ target }} from {{ nums | sort | reverse | join(' ') }}\n"
  keep: [nums, target]
x-answer: &answer {max_new_tokens: 256, stop: ["</answer>"]}

stages:
  base: {op: model.load, with: {source: "${model}", precision: int8}}

  problems: {op: countdown.generate, with: {count: 60000, numbers: [3, 4, 4]}}
  split:
    op: data.split
    inputs: {data: problems}
    with: {parts: {short: 0.2, long: 0.7, validation: 0.05, test: 0.05}}
  candidates:
    op: data.load
    inputs: {fallback: "split.${held_out}"}
    with: {source: "${test_file}"}

  short_unseen: {op: data.exclude, inputs: {data: split.short, other: candidates}}
  short_problems: {op: data.sample, inputs: {data: short_unseen}, with: {count: "${short_examples}"}}
  short_prompts: {op: data.map, inputs: {data: short_problems}, with: *prompt}
  short_traces: {op: countdown.traces, inputs: {data: short_prompts}, with: {order: nearest, dead_ends: 1}}
  started:
    op: train.sft
    inputs: {model: base, data: short_traces}
    with: {lr: 1e-3, batch_size: 4, schedule: constant, lora: {rank: 16, alpha: 32, targets: all-linear}}

  # A drill asks for the result of one line of a trace. The target picks the operation.
  long_unseen: {op: data.exclude, inputs: {data: split.long, other: candidates}}
  drill_problems: {op: data.sample, inputs: {data: long_unseen}, with: {count: "${drill_examples}"}}
  drill_traces: {op: countdown.traces, inputs: {data: drill_problems}, with: {order: nearest}}
  lines:
    op: data.map
    inputs: {data: drill_traces}
    with:
      columns:
        line: >-
          {{ completion | regex_search('[0-9]+[' ~ '-+*/'[target % 4] ~ '][0-9]+=[0-9]+( needs [0-9]+)?') }}
  found: {op: data.filter, inputs: {data: lines}, with: {where: line is not none}}
  drills:
    op: data.map
    inputs: {data: found}
    with:
      columns: {prompt: "Work out\n{{ line.split('=')[0] }}=", completion: "{{ line.split('=')[1] }}"}
  drilled:
    op: train.sft
    inputs: {model: started, data: drills}
    with: {lr: 6e-4, batch_size: 32}

  long_problems: {op: data.sample, inputs: {data: long_unseen}, with: {count: "${long_examples}"}}
  long_prompts: {op: data.map, inputs: {data: long_problems}, with: *prompt}
  long_traces: {op: countdown.traces, inputs: {data: long_prompts}, with: {order: nearest, dead_ends: 8}}
  sft:
    op: train.sft
    inputs: {model: drilled, data: long_traces}
    with: {lr: 6e-4, warmup: 0.02}

  held_out: {op: data.map, inputs: {data: candidates}, with: *prompt}
  threes: {op: data.filter, inputs: {data: held_out}, with: {where: nums | length == 3}}
  fours: {op: data.filter, inputs: {data: held_out}, with: {where: nums | length == 4}}
  test_three: {op: data.sample, inputs: {data: threes}, with: {count: "${test_count}"}}
  test_four: {op: data.sample, inputs: {data: fours}, with: {count: "${test_count}"}}
  eval_three: &one_try
    op: eval.strategies
    inputs: {model: sft, data: test_three}
    with: {<<: *answer, max_new_tokens: 768, strategies: [single]}
  eval_four: {<<: *one_try, inputs: {model: sft, data: test_four}}
  # A sample that finds no answer costs no verifier call, so there can be more samples than calls.
  eval_search:
    op: eval.strategies
    inputs: {model: sft, data: test_four}
    with:
      <<: *answer
      strategies: [{use: rerank, samples: 32, temperature: 1, max_verifier_calls: 8}]

  three: {op: eval.compare, inputs: {results: [eval_three]}}
  four: {op: eval.compare, inputs: {results: [eval_four, eval_search]}}
  four_by_operations:
    op: eval.compare
    inputs: {results: [eval_four, eval_search]}
    with: {by: [strategy, operations]}
