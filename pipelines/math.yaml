# Teaches a model to solve word problems: few-shot prompting, rejection sampling, and then GRPO.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/word-problems.jsonl
  test: null   # a file of test rows; without one, a fifth of `data` is held out
  question: "{{ question }}"   # each {{ … }} names a column of the file
  # A worked solution whose last line is `#### NUMBER`. The filter removes GSM8K's calculator notes.
  solution: "{{ answer | regex_replace('<<.*?>>', '') }}"
  shots: 2
  problems: 48   # how many problems rejection sampling tries
  test_count: 32
  steps: 10
  max_new_tokens: 64

x-columns: &columns
  columns: {question: "${question}", answer: "${solution}"}
  keep: []
x-prompt: &prompt
  columns:
    prompt: "{% for one in examples %}Question: {{ one.question }}\nSolution: {{ one.answer }}\n\n{% endfor %}Question: {{ question }}\nSolution:"
  keep: [question, answer]
x-sampling: &sampling
  temperature: 1.0
  max_new_tokens: ${max_new_tokens}
  stop: ["\n\n"]
x-reward: &reward
  - {use: number, name: right}
  - {use: regex, name: format, pattern: '#### -?[\d,.]+\s*$', weight: 0.5}

stages:
  base:
    op: model.load
    with: {source: "${model}"}

  # Data
  rows:
    op: data.load
    with: {source: "${data}"}
  holdout:
    op: data.split
    inputs: {data: rows}
    with: {parts: {rest: 0.8, test: 0.2}}
  test_rows:
    op: data.load
    inputs: {fallback: holdout.test}
    with: {source: "${test}"}
  examples: {op: data.map, inputs: {data: rows}, with: *columns}
  test_examples: {op: data.map, inputs: {data: test_rows}, with: *columns}
  unseen:
    op: data.exclude
    inputs: {data: examples, other: test_examples}
  test_sample:
    op: data.sample
    inputs: {data: test_examples}
    with: {count: "${test_count}"}

  # Every prompt starts with the same worked examples, which are training rows.
  train_shots: {op: data.few_shot, inputs: {data: unseen, examples: unseen}, with: {count: "${shots}"}}
  test_shots: {op: data.few_shot, inputs: {data: test_sample, examples: unseen}, with: {count: "${shots}"}}
  train_prompts: {op: data.map, inputs: {data: train_shots}, with: *prompt}
  test_prompts: {op: data.map, inputs: {data: test_shots}, with: *prompt}

  # Rejection sampling: train on the model's own right answers.
  to_solve:
    op: data.sample
    inputs: {data: train_prompts}
    with: {count: "${problems}"}
  samples:
    op: model.generate
    inputs: {model: base, data: to_solve}
    with: {<<: *sampling, temperature: 0.7, samples: 4}
  graded:
    op: eval.grade
    inputs: {data: samples}
    with: {grader: number}
  accepted:
    op: data.filter
    inputs: {data: graded}
    with: {where: "correct and finish_reason == 'stop'"}
  best:
    op: data.top
    inputs: {data: accepted}
    with: {by: question, order_by: logprob, count: 2}
  sft:
    op: train.sft
    inputs: {model: base, data: best}
    with:
      lr: 1e-4
      lora: {rank: 16, targets: all-linear}

  # Reinforcement learning
  grpo:
    op: train.grpo
    inputs: {model: sft, data: train_prompts}
    with:
      <<: *sampling
      grader: *reward
      steps: ${steps}
      lr: 2e-4
      kl: 0

  # Evaluation
  answers:
    op: model.generate
    matrix: {by: [base, sft, grpo]}
    inputs: {model: "${by}", data: test_prompts}
    with: *sampling
  eval:
    op: eval.grade
    inputs: {data: answers}
    with: {grader: *reward}
  total_reward:
    op: eval.compare
    inputs: {results: eval}
    with: {column: score, baseline: by=sft}
  right_number:
    op: eval.compare
    inputs: {results: eval}
    with: {column: right, baseline: by=sft}
