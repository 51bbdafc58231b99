# Measures what the fine-tune in sft.yaml made the model forget, on two multiple-choice benchmarks.
# The prompts are lm-eval's for ARC and PIQA.
extends: sft.yaml

params:
  science: data/science.jsonl
  everyday: data/everyday.jsonl

stages:
  science_rows:
    op: data.load
    with: {source: "${science}"}
  science_questions:
    op: data.map
    inputs: {data: science_rows}
    with:
      columns:
        prompt: "Question: {{ question }}\nAnswer:"
        choices: "{{ choices.text }}"
        answer: "{{ choices.text[choices.label.index(answerKey)] }}"
  science_eval:
    op: eval.choices
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: science_questions}
  science_change:
    op: eval.compare
    inputs: {results: science_eval}
    with: {column: correct_norm, on: [prompt, choices]}

  everyday_rows:
    op: data.load
    with: {source: "${everyday}"}
  everyday_questions:
    op: data.map
    inputs: {data: everyday_rows}
    with:
      columns:
        prompt: "Question: {{ goal }}\nAnswer:"
        choices: ["{{ sol1 }}", "{{ sol2 }}"]
        answer: "{{ [sol1, sol2][label] }}"
  everyday_eval:
    op: eval.choices
    matrix: {by: [base, sft]}
    inputs: {model: "${by}", data: everyday_questions}
  everyday_change:
    op: eval.compare
    inputs: {results: everyday_eval}
    with: {column: correct_norm, on: [prompt, choices]}
