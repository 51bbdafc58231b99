# The reflection paper at full size. It needs a GPU, OPENAI_API_KEY, TAVILY_API_KEY, and a server for the
# teacher: `ollama pull deepseek-r1:14b`. docs/guides/reflection-qa.md says which stage gives each figure.
version: 1
seed: 0

params:
  model: Qwen/Qwen2.5-0.5B
  hotpotqa: hf://datasets/hotpotqa/hotpot_qa/distractor/train-*.parquet
  sciqag: https://raw.githubusercontent.com/MasterAI-EAM/SciQAG/7a131b3481dca835d668dc1a4af58e3137367ae2/data/test_qas_8531.json

  judge: gpt-4o-mini    # scores the training answers
  judge_url: null       # defaults to OpenAI
  teacher: deepseek-r1:14b   # writes comments, and grades the test answers
  teacher_url: http://localhost:11434/v1
  search_url: null      # defaults to Tavily

  train_count: null     # the maximum number of questions per mixture
  test_count: null
  epochs: 3
  evaluator_epochs: 10
  ppo_steps: 2000       # about two passes over the questions
  objective: ppo        # `paper` selects the loss that the paper calls PPO
  max_new_tokens: 100
  comment_tokens: 768

  prompt: "Question: {{ question }}\nAnswer:"
  evaluator_prompt: |
    Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.

    ### Instruction:
    You are a knowledgeable analyst who has world knowledge and is skilled at evaluating question-answer pairs. Please provide a comment on the input.

    ### Input:
    Question: {{ question }}
    Answer: {{ completion | trim }}

    ### Comment:

x-mixtures: &mixtures
  mixture:
    "411": {bridge: 4, comparison: 1, factual: 1}
    "111": {bridge: 1, comparison: 1, factual: 1}
x-sampling: &sampling {max_new_tokens: "${max_new_tokens}", temperature: 0.7, top_p: 0.9}
x-gate: &gate {prompt: "${evaluator_prompt}", max_new_tokens: "${comment_tokens}"}
x-sweep: &sweep {thresholds: [0, 0.2, 0.4, 0.6, 0.8, 1]}
x-tavily: &tavily {provider: tavily, url: "${search_url}", include_answer: true}

stages:
  base:
    op: model.load
    with: {source: "${model}", precision: f32}
  judge:
    op: model.remote
    with: {model: "${judge}", url: "${judge_url}"}
  teacher:
    op: model.remote
    with: {model: "${teacher}", url: "${teacher_url}"}

  hotpotqa_rows: {op: data.load, with: {source: "${hotpotqa}"}}
  hotpotqa: {op: data.format, inputs: {data: hotpotqa_rows}, with: {from: hotpotqa}}
  sciqag_rows: {op: data.load, with: {source: "${sciqag}"}}
  sciqag: {op: data.format, inputs: {data: sciqag_rows}, with: {from: sciqag}}
  asked:
    op: data.map
    matrix: {set: [hotpotqa, sciqag]}
    inputs: {data: "${set}"}
    with: {columns: {prompt: "${prompt}"}, keep: [question, answer, type]}
  questions:
    op: data.mix
    inputs: {data: [asked@set=hotpotqa, asked@set=sciqag]}
  split:
    op: data.split
    inputs: {data: questions}
    with: {parts: {train: 0.7, test: 0.3}, group_by: [question], stratify: [type]}

  # The two mixtures, at the paper's sizes.
  train_mix:
    op: data.mix
    matrix: *mixtures
    inputs: {data: [split.train]}
    with: {by: type, weights: "${mixture}"}
  train_411: {op: data.sample, inputs: {data: train_mix@mixture=411}, with: {count: 4187}}
  train_111: {op: data.sample, inputs: {data: train_mix@mixture=111}, with: {count: 3149}}
  train:
    op: data.sample
    matrix: {mix: [411, 111]}
    inputs: {data: "train_${mix}"}
    with: {count: "${train_count}"}

  # All models share one test set, which combines both mixtures.
  test_mix:
    op: data.mix
    matrix: *mixtures
    inputs: {data: [split.test]}
    with: {by: type, weights: "${mixture}"}
  test_411: {op: data.sample, inputs: {data: test_mix@mixture=411}, with: {count: 1795}}
  others: {op: data.exclude, inputs: {data: test_mix@mixture=111, other: test_411}}
  test_111: {op: data.sample, inputs: {data: others}, with: {count: 1349}}
  both: {op: data.mix, inputs: {data: [test_411, test_111]}}
  test: {op: data.sample, inputs: {data: both}, with: {count: "${test_count}"}}

  # The generator.
  attempts: {op: model.generate, inputs: {model: base, data: train}, with: *sampling}
  judged: {op: eval.grade, inputs: {data: attempts, judge: judge}}
  gold:
    op: data.map
    inputs: {data: train}
    with: {columns: {completion: " {{ answer }}", score: 1}}
  all_answers: {op: data.mix, inputs: {data: [judged, gold]}}
  scored: {op: data.filter, inputs: {data: all_answers}, with: {where: score is not none}}
  good: {op: data.filter, inputs: {data: scored}, with: {where: score >= 0.7}}
  sft:
    op: train.sft
    inputs: {model: base, data: good}
    with: {lora: false, lr: 5e-5, batch_size: 4, grad_accum: 4, epochs: "${epochs}", warmup: 0.1, max_length: 512}
  reward:
    op: train.reward
    inputs: {model: base, data: scored}
    with: {lr: 2e-5, batch_size: 8, epochs: 5, validation: 0.2, patience: 3, dropout: 0.1, max_length: 512}
  ppo:
    op: train.ppo
    inputs: {model: sft, data: train, reward: reward}
    with:
      <<: *sampling
      objective: ${objective}
      steps: ${ppo_steps}
      lora: false
      lr: 1e-7
      batch_size: 4
      samples: 1
      ppo_epochs: 1
      kl: 0.2
      max_grad_norm: 0.5

  answers:
    op: model.generate
    matrix: {generator: [sft, ppo]}
    inputs: {model: "${generator}", data: test}
    with: *sampling
  base_answers: {op: model.generate, inputs: {model: base, data: test}, with: *sampling}
  eval: {op: eval.grade, inputs: {data: answers, judge: teacher}, with: {by: [type]}}
  eval_base: {op: eval.grade, inputs: {data: base_answers, judge: teacher}, with: {by: [type]}}
  accuracy: {op: eval.compare, inputs: {results: [eval_base, eval]}}
  rewarded: {op: eval.grade, inputs: {data: answers, reward: reward}}
  reward_gain: {op: eval.compare, gather: [generator], inputs: {results: rewarded}}

  # The evaluator, with and without the teacher's reasoning traces.
  comments:
    op: distill.comments
    inputs: {data: all_answers, teacher: teacher}
  comment_examples:
    op: distill.examples
    matrix: {thinking: [false, true]}
    inputs: {data: comments, model: base}
    with: {thinking: "${thinking}", prompt: "${evaluator_prompt}", max_length: 1024}
  evaluator:
    op: train.sft
    inputs: {model: base, data: comment_examples}
    with:
      lr: 1e-3
      batch_size: 2
      grad_accum: 4
      epochs: ${evaluator_epochs}
      max_length: 1024
      lora: {rank: 16, alpha: 16, targets: all-linear}

  # After a search, the search result itself is the answer.
  search: {op: search.query, inputs: {data: test}, with: *tavily}
  retrieved:
    op: data.map
    inputs: {data: search}
    with:
      columns: {completion: "{{ search_answer or (passages[0].text if passages else '') }}"}
  eval_searched: {op: eval.grade, inputs: {data: retrieved, judge: teacher}, with: {by: [type]}}

  confidence:
    op: qa.confidence
    inputs: {data: eval@generator=ppo, evaluator: evaluator, sentiment: base}
    with: *gate
  sweep:
    op: eval.threshold_sweep
    inputs: {direct: confidence, searched: eval_searched}
    with: *sweep
  teacher_confidence:
    op: qa.confidence
    inputs: {data: eval@generator=ppo, evaluator: teacher}
    with: {method: judge, max_new_tokens: 2048}
  teacher_sweep:
    op: eval.threshold_sweep
    inputs: {direct: teacher_confidence, searched: eval_searched}
    with: *sweep

  system:
    op: qa.system
    inputs: {generator: ppo, choice: sweep.choice, evaluator: evaluator, sentiment: base}
    with:
      <<: *tavily
      prompt: ${prompt}
      max_new_tokens: ${max_new_tokens}
      gate: *gate
      after_search: retrieval
