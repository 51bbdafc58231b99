# Teaches a model to call tools, from conversations in OpenAI's format, and grades it before and after.
version: 1

params:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  chat_template: data/tools.jinja   # SmolLM2's own template has no tools; null keeps a model's own
  data: data/tool-calls.jsonl
  epochs: 2
  lr: 1e-3

stages:
  base:
    op: model.load
    with: {source: "${model}", chat_template: "${chat_template}"}
  rows:
    op: data.load
    with: {source: "${data}"}
  split:
    op: data.split
    inputs: {data: rows}
    with: {parts: {train: 0.7, test: 0.3}}
  # `tunegraph show tool-calls.yaml tokens` marks the text that is trained on.
  tokens:
    op: data.tokenize
    inputs: {model: base, data: split.train}
  sft:
    op: train.sft
    inputs: {model: base, data: split.train}
    with:
      lr: ${lr}
      epochs: ${epochs}
      lora: {rank: 16, targets: all-linear}
  # A test is a conversation up to its first reply. The answer is that reply's calls, which may be none.
  tests:
    op: data.map
    inputs: {data: split.test}
    with:
      columns:
        answer: "{{ (messages | selectattr('role', 'eq', 'assistant') | first).tool_calls | default([], true) }}"
        messages: "{{ messages[:(messages | map(attribute='role') | list).index('assistant')] }}"
  replies:
    op: model.generate
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: tests}
    with: {temperature: 0, max_new_tokens: 128}
  eval:
    op: eval.grade
    inputs: {data: replies}
    with: {grader: tool_call}
  compare:
    op: eval.compare
    inputs: {results: eval}
