# Reflection-gated QA with a 1.7B model as both generator and teacher, and every kind of gate.
# See docs/guides/reflection-qa.md.
version: 1
seed: 0

params:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  student: HuggingFaceTB/SmolLM2-135M-Instruct
  questions: data/questions.jsonl   # a file or glob with `question`, `answer` and `type`
  corpus: data/corpus.jsonl         # with `text`, and optionally `title`
  sft_count: 180
  practice_count: 480               # questions that the gates learn from
  held_out_count: 480

  prompt: "Question: {{ question }}\nShort answer:"
  search_prompt: "{% for passage in passages %}{{ passage.title }}: {{ passage.text }}\n{% endfor %}\nQuestion: {{ question }}\nShort answer:"
  evaluator_prompt: "Question: {{ question }}\nAnswer: {{ completion | trim }}\nMark:\n"
  # The examples in these two prompts are model-written.
  teacher_prompt: |-
    A teacher marks a quiz.

    Question: Are Lyon and Porto both in France?
    Answer: no
    Mark: correct

    Question: Who directed the film that made Sigourney Weaver famous in 1979?
    Answer: John Carpenter
    Mark: wrong

    Question: Which organ produces insulin?
    Answer: pancreas
    Mark: correct

    Question: Who was born first, Verdi or Bach?
    Answer: Verdi
    Mark: wrong

    Question: {{ question }}
    Answer: {{ completion | trim }}
    Mark:
  informed_prompt: |-
    Do the two answers name the same thing?

    Ridley Scott | John Carpenter: different
    no | no: same
    1912 | 1908: different
    the pancreas | Pancreas: same
    yes | no: different
    mitosis | meiosis: different
    Paris | Paris, France: same
    rock | jazz: different
    {{ completion_searched | trim }} | {{ completion | trim }}:

x-short: &short {max_new_tokens: 16, stop: ["\n"]}
x-greedy: &greedy {<<: *short, temperature: 0}
x-f1: &f1 {grader: {use: f1, normalize: squad}, by: [type]}
x-passages: &with_passages {columns: {prompt: "${search_prompt}"}}
x-lora: &lora {rank: 16, alpha: 32, targets: all-linear}

stages:
  teacher: {op: model.load, with: {source: "${model}", precision: int8}}
  student: {op: model.load, with: {source: "${student}", precision: int8}}

  questions: {op: data.load, with: {source: "${questions}"}}
  asked:
    op: data.map
    inputs: {data: questions}
    with: {columns: {prompt: "${prompt}"}, keep: [question, answer, type]}
  split:
    op: data.split
    inputs: {data: asked}
    with: {parts: {train: 0.7, held_out: 0.3}, group_by: [question], stratify: [type]}
  train: {op: data.mix, inputs: {data: [split.train]}, with: {by: type}}
  held_out_mix: {op: data.mix, inputs: {data: [split.held_out]}, with: {by: type}}
  held_out: {op: data.sample, inputs: {data: held_out_mix}, with: {count: "${held_out_count}"}}
  corpus: {op: data.load, with: {source: "${corpus}"}}
  index: {op: search.index, inputs: {data: corpus}}

  # A little fine-tuning teaches the generator to answer briefly, with and without passages.
  taught: {op: data.sample, inputs: {data: train}, with: {count: "${sft_count}"}}
  gold: {op: data.map, inputs: {data: taught}, with: {columns: {completion: " {{ answer }}"}}}
  to_look_up: {op: data.sample, inputs: {data: gold}, with: {count: 24}}
  looked_up: {op: search.query, inputs: {data: to_look_up, index: index}}
  gold_with_passages: {op: data.map, inputs: {data: looked_up}, with: *with_passages}
  examples: {op: data.mix, inputs: {data: [gold, gold_with_passages]}}
  generator:
    op: train.sft
    inputs: {model: teacher, data: examples}
    with: {lr: 3e-4, lora: {rank: 8, alpha: 32, targets: all-linear}}

  # The practice and the held-out questions are each answered with and without search.
  untaught: {op: data.exclude, inputs: {data: train, other: taught}}
  practice: {op: data.sample, inputs: {data: untaught}, with: {count: "${practice_count}"}}
  practice_answers: {op: model.generate, inputs: {model: generator, data: practice}, with: *greedy}
  practice_direct: {op: eval.grade, inputs: {data: practice_answers}, with: *f1}
  practice_search: {op: search.query, inputs: {data: practice, index: index}}
  practice_prompts: {op: data.map, inputs: {data: practice_search}, with: *with_passages}
  practice_second: {op: model.generate, inputs: {model: generator, data: practice_prompts}, with: *greedy}
  practice_searched: {op: eval.grade, inputs: {data: practice_second}, with: *f1}

  answers: {op: model.generate, inputs: {model: generator, data: held_out}, with: *greedy}
  direct: {op: eval.grade, inputs: {data: answers}, with: *f1}
  search: {op: search.query, inputs: {data: held_out, index: index}}
  search_prompts: {op: data.map, inputs: {data: search}, with: *with_passages}
  second_answers: {op: model.generate, inputs: {model: generator, data: search_prompts}, with: *greedy}
  searched: {op: eval.grade, inputs: {data: second_answers}, with: *f1}
  search_gain: {op: eval.compare, inputs: {results: [direct, searched]}}

  # The teacher's own verdict, and a student that learns its probabilities.
  by_teacher:
    op: qa.confidence
    inputs: {data: direct, evaluator: teacher}
    with: &marked {method: judge, labels: [correct, wrong], prompt: "${teacher_prompt}"}
  to_mark:
    op: data.map
    inputs: {data: practice_answers}
    with: {columns: {prompt: "${teacher_prompt}", completion: " correct"}, keep: []}
  imitator:
    op: train.distill
    inputs: {model: student, teacher: teacher, data: to_mark}
    with: {lr: 5e-4, lora: *lora}
  by_imitator: {op: qa.confidence, inputs: {data: direct, evaluator: imitator}, with: *marked}

  # An informed teacher says whether each answer is the same as the one after a search. It sees no
  # gold answer. The evaluator learns these comments, and sees no search.
  both_answers:
    op: data.join
    inputs: {data: practice_answers, other: practice_second}
    with: {on: [question], suffix: _searched}
  comments:
    op: distill.comments
    inputs: {data: both_answers, teacher: teacher}
    with: {prompt: "${informed_prompt}", max_new_tokens: 3, stop: ["\n"]}
  comment_examples:
    op: distill.examples
    inputs: {data: comments, model: student}
    with: {prompt: "${evaluator_prompt}"}
  evaluator:
    op: train.sft
    inputs: {model: student, data: comment_examples}
    with: {lr: 3e-4, epochs: 2, lora: *lora}
  by_evaluator:
    op: qa.confidence
    inputs: {data: direct, evaluator: evaluator}
    with: &evaluated {method: judge, labels: [same, different], prompt: "${evaluator_prompt}"}
  large_evaluator:
    op: train.sft
    inputs: {model: generator, data: comment_examples}
    with: {lr: 2e-4}
  by_large_evaluator: {op: qa.confidence, inputs: {data: direct, evaluator: large_evaluator}, with: *evaluated}

  # Gates that read the generator, and one that is trained on what a search added to F1.
  by_logprob: {op: qa.confidence, inputs: {data: direct}, with: {method: logprob}}
  by_margin: {op: qa.confidence, inputs: {data: direct, generator: generator}, with: {method: margin}}
  by_entropy: {op: qa.confidence, inputs: {data: direct, generator: generator}, with: {method: entropy}}
  by_agreement:
    op: qa.confidence
    inputs: {data: direct, generator: generator}
    with: {<<: *short, method: agreement, samples: 5, temperature: 0.7}
  by_type: {op: qa.confidence, inputs: {data: direct, graded: practice_direct}, with: {method: prior}}
  gate: {op: train.gate, inputs: {model: student, direct: practice_direct, searched: practice_searched}}
  by_benefit: {op: qa.confidence, inputs: {data: direct, gate: gate}}

  sweep:
    op: eval.threshold_sweep
    matrix: {by: [teacher, imitator, evaluator, large_evaluator, logprob, margin, entropy, agreement, type, benefit]}
    inputs: {direct: "by_${by}", searched: searched}
    with: {max_search_rate: 0.5, validation: 0.25}
  system:
    op: qa.system
    inputs: {generator: generator, choice: sweep.choice@by=benefit, gate: gate, index: index}
    with: {<<: *short, prompt: "${prompt}", search_prompt: "${search_prompt}"}
