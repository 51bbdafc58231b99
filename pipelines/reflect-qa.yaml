# Reflection-gated question answering: a generator answers, an evaluator comments, and the system
# searches if the comment is negative. It needs no API key or server. See docs/guides/reflection-qa.md.
version: 1
seed: 0

params:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  questions: data/questions.jsonl   # a file or glob with `question`, `answer` and `type`
  corpus: data/corpus.jsonl         # with `text`, and optionally `title`
  mixture: null                     # equal shares of each type; or {bridge: 4, comparison: 1, factual: 1}
  train_count: 1000
  held_out_count: 480
  ppo_steps: 24
  comment_samples: 128              # comments sampled per answer; the confidence is their mean sentiment
  max_search_rate: 0.7
  practice_count: 1100              # questions that the trained gate learns from

  prompt: "Question: {{ question }}\nShort answer:"
  search_prompt: "{% for passage in passages %}{{ passage.title }}: {{ passage.text }}\n{% endfor %}\nQuestion: {{ question }}\nShort answer:"
  revise_prompt: "Question: {{ question }}\nFirst answer: {{ completion | trim }}\nComment: {{ comment }}\nShort answer:"

x-short: &short {max_new_tokens: 16, stop: ["\n"]}
x-greedy: &greedy {<<: *short, temperature: 0}
x-f1: &f1 {grader: {use: f1, normalize: squad}, by: [type]}
x-gold: &gold {columns: {completion: " {{ answer }}", score: 1}}
x-lora: &lora {rank: 16, alpha: 32, targets: all-linear}
x-gate: &gate {samples: "${comment_samples}", temperature: 0.6, max_new_tokens: 48}
x-sweep: &sweep {max_search_rate: "${max_search_rate}", validation: 0.25}

stages:
  base:
    op: model.load
    with: {source: "${model}"}

  # The questions are split before they are mixed. The generator learns from half of the training
  # questions, so that its answers to the other half show how it does on new ones.
  questions:
    op: data.load
    with: {source: "${questions}"}
  asked:
    op: data.map
    inputs: {data: questions}
    with:
      columns: {prompt: "${prompt}"}
      keep: [question, answer, type]
  split:
    op: data.split
    inputs: {data: asked}
    with: {parts: {train: 0.7, held_out: 0.3}, group_by: [question], stratify: [type]}
  train_mix:
    op: data.mix
    inputs: {data: [split.train]}
    with: &mixture {by: type, weights: "${mixture}"}
  train:
    op: data.sample
    inputs: {data: train_mix}
    with: {count: "${train_count}"}
  halves:
    op: data.split
    inputs: {data: train}
    with: {parts: {sft: 0.5, feedback: 0.5}, group_by: [question], stratify: [type]}
  held_out_mix:
    op: data.mix
    inputs: {data: [split.held_out]}
    with: *mixture
  held_out:
    op: data.sample
    inputs: {data: held_out_mix}
    with: {count: "${held_out_count}"}

  corpus:
    op: data.load
    with: {source: "${corpus}"}
  index:
    op: search.index
    inputs: {data: corpus}

  # SFT data: the base model's good answers, the gold answers, and some gold answers with search results.
  attempts:
    op: model.generate
    inputs: {model: base, data: halves.sft}
    with: {<<: *short, temperature: 0.7}
  attempts_graded:
    op: eval.grade
    inputs: {data: attempts}
    with: *f1
  good_attempts:
    op: data.filter
    inputs: {data: attempts_graded}
    with: {where: score is not none and score >= 0.7}
  gold:
    op: data.map
    inputs: {data: halves.sft}
    with: *gold
  to_look_up:
    op: data.sample
    inputs: {data: gold}
    with: {count: 160}
  looked_up:
    op: search.query
    inputs: {data: to_look_up, index: index}
  gold_with_passages:
    op: data.map
    inputs: {data: looked_up}
    with: &with_passages
      columns: {prompt: "${search_prompt}"}
  examples:
    op: data.mix
    inputs: {data: [good_attempts, gold, gold_with_passages]}
  sft:
    op: train.sft
    inputs: {model: base, data: examples}
    with: {lr: 5e-4, lora: *lora}

  # Fit a reward model to graded samples and a few gold answers, then run PPO against it. Given all the
  # gold answers, the reward model would learn that improbable answers are correct.
  samples:
    op: model.generate
    inputs: {model: sft, data: halves.feedback}
    with: &sampled {<<: *short, temperature: 0.7, samples: 4}
  samples_graded:
    op: eval.grade
    inputs: {data: samples}
    with: *f1
  some_questions:
    op: data.sample
    inputs: {data: halves.feedback}
    with: {count: 40}
  some_gold:
    op: data.map
    inputs: {data: some_questions}
    with: *gold
  scored:
    op: data.mix
    inputs: {data: [samples_graded, some_gold]}
  reward:
    op: train.reward
    inputs: {model: sft, data: scored}
  ppo:
    op: train.ppo
    inputs: {model: sft, data: train, reward: reward}
    with:
      <<: *short
      steps: ${ppo_steps}
      batch_size: 16
      samples: 8
      ppo_epochs: 1
      gae_lambda: 1
      lr: 1e-4
      kl: 0.05

  # The three generators on the held-out questions.
  base_answers: {op: model.generate, inputs: {model: base, data: held_out}, with: *greedy}
  sft_answers: {op: model.generate, inputs: {model: sft, data: held_out}, with: *greedy}
  ppo_answers: {op: model.generate, inputs: {model: ppo, data: held_out}, with: *greedy}
  eval_base: {op: eval.grade, inputs: {data: base_answers}, with: *f1}
  eval_sft: {op: eval.grade, inputs: {data: sft_answers}, with: *f1}
  eval_ppo: {op: eval.grade, inputs: {data: ppo_answers}, with: *f1}

  # The reward model's score and F1 before and after PPO, with the sampling settings used in training.
  drawn:
    op: model.generate
    matrix: {generator: [sft, ppo]}
    inputs: {model: "${generator}", data: held_out}
    with: *sampled
  drawn_reward: {op: eval.grade, inputs: {data: drawn, reward: reward}}
  drawn_f1: {op: eval.grade, inputs: {data: drawn}, with: *f1}

  # Search once for every held-out question. All thresholds are evaluated from these results.
  search:
    op: search.query
    inputs: {data: held_out, index: index}
  search_prompts:
    op: data.map
    inputs: {data: search}
    with: *with_passages
  searched_answers: {op: model.generate, inputs: {model: ppo, data: search_prompts}, with: *greedy}
  eval_searched: {op: eval.grade, inputs: {data: searched_answers}, with: *f1}

  sft_gain: {op: eval.compare, inputs: {results: [eval_base, eval_sft]}}
  ppo_gain: {op: eval.compare, inputs: {results: [eval_sft, eval_ppo]}}
  reward_gain: {op: eval.compare, inputs: {results: drawn_reward}}
  drawn_f1_gain: {op: eval.compare, inputs: {results: drawn_f1}}
  search_gain: {op: eval.compare, inputs: {results: [eval_ppo, eval_searched]}}

  # The evaluator learns comments on the generator's answers and on some gold ones. No teacher is
  # connected, so the comments are written by rule from the grades.
  own_answers: {op: model.generate, inputs: {model: ppo, data: halves.feedback}, with: *greedy}
  own_graded: {op: eval.grade, inputs: {data: own_answers}, with: *f1}
  to_comment:
    op: data.mix
    inputs: {data: [own_graded, some_gold]}
  comments:
    op: distill.comments
    inputs: {data: to_comment}
  comment_examples:
    op: distill.examples
    inputs: {data: comments, model: base}
  evaluator:
    op: train.sft
    inputs: {model: base, data: comment_examples}
    with: &evaluator {lr: 1e-3, epochs: 3, lora: *lora}
  trace_examples:
    op: distill.examples
    inputs: {data: comments, model: base}
    with: {thinking: true}
  thinking_evaluator:
    op: train.sft
    inputs: {model: base, data: trace_examples}
    with: *evaluator

  # The paper's gate, and the system that `tunegraph ask` runs.
  confidence:
    op: qa.confidence
    inputs: {data: eval_ppo, evaluator: evaluator, sentiment: base}
    with: *gate
  sweep:
    op: eval.threshold_sweep
    inputs: {direct: confidence, searched: eval_searched}
    with: *sweep
  system:
    op: qa.system
    inputs: {generator: ppo, choice: sweep.choice, evaluator: evaluator, sentiment: base, index: index}
    with:
      <<: *short
      prompt: ${prompt}
      search_prompt: ${search_prompt}
      gate: *gate

  # Other gates, for comparison.
  classifier:
    op: model.load
    with: {source: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
  by_classifier:
    op: qa.confidence
    inputs: {data: eval_ppo, evaluator: evaluator, sentiment: classifier}
    with: *gate
  by_thinking:
    op: qa.confidence
    inputs: {data: eval_ppo, evaluator: thinking_evaluator, sentiment: base}
    with: {<<: *gate, samples: 12}   # each sample has its own reasoning trace, so it costs far more
  by_judge:
    op: qa.confidence
    inputs: {data: eval_ppo, evaluator: base}
    with: {method: judge}
  by_logprob:
    op: qa.confidence
    inputs: {data: eval_ppo}
    with: {method: logprob}
  by_type:
    op: qa.confidence
    inputs: {data: eval_ppo, graded: own_graded}
    with: {method: prior}
  other_sweeps:
    op: eval.threshold_sweep
    matrix: {by: [classifier, thinking, judge, logprob, type]}
    inputs: {direct: "by_${by}", searched: eval_searched}
    with: *sweep

  # Beyond the paper: a gate that learns when a search helps, from training questions that SFT did
  # not use, each answered with and without search.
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
