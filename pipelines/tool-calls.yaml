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
  # `tunegraph show FILE tokens` marks the text that is trained on.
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
  # A test is a conversation up to its first trained reply. The answer is that reply's calls, if any.
  first_replies:
    op: data.map
    inputs: {data: split.test}
    with:
      columns:
        reply: "{{ messages[1:] | selectattr('role', 'in', ['assistant', 'gpt']) | rejectattr('weight', 'eq', 0) | first }}"
  tests:
    op: data.map
    inputs: {data: first_replies}
    with:
      columns:
        answer: "{{ reply.get('tool_calls') or [] }}"
        messages: "{{ messages[:messages.index(reply)] }}"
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
