# The benchmark writes the files that this pipeline reads, and sets the model of `base`.
x-sft: &sft {lr: 1e-3, shuffle: false, lora: {rank: 8, alpha: 32, targets: [q_proj, v_proj]}}

stages:
  base: {op: model.load, with: {source: ./model}}

  problems: {op: countdown.generate, with: {count: 128, numbers: 3}}
  prompted:
    op: data.map
    inputs: {data: problems}
    with: {columns: {prompt: "Make {{ target }} from {{ nums | join(', ') }}.\n"}}
  traces: {op: countdown.traces, inputs: {data: prompted}, with: {order: sums_first, dead_ends: 3}}

  short_rows: {op: data.load, with: {source: short.jsonl}}
  short: {op: train.sft, inputs: {model: base, data: short_rows}, with: {<<: *sft, batch_size: 8}}
  few_rows: {op: data.sample, inputs: {data: short_rows}, with: {count: 16}}
  sft: {op: train.sft, inputs: {model: base, data: few_rows}, with: {<<: *sft, batch_size: 8}}

  long_rows: {op: data.load, with: {source: long.jsonl}}
  long: {op: train.sft, inputs: {model: base, data: long_rows}, with: {<<: *sft, batch_size: 4}}

  tokens-512: {op: data.load, with: {source: 512.jsonl}}
  step-8b: {op: train.sft, inputs: {model: base, data: tokens-512}, with: *sft}
  tokens-4096: {op: data.load, with: {source: 4096.jsonl}}
  row-4096: {op: train.sft, inputs: {model: base, data: tokens-4096}, with: {<<: *sft, max_length: 8192}}
  tokens-8192: {op: data.load, with: {source: 8192.jsonl}}
  row-8192: {op: train.sft, inputs: {model: base, data: tokens-8192}, with: {<<: *sft, max_length: 8192}}

  prompts: {op: data.load, with: {source: prompts.jsonl}}
  sampling:
    op: model.generate
    inputs: {model: base, data: prompts}
    with: &sampling {samples: 4, max_new_tokens: 64, temperature: 0.6, top_k: 20, top_p: 0.95}

  eight_rows: {op: data.sample, inputs: {data: short_rows}, with: {count: 8}}
  sft8: {op: train.sft, inputs: {model: base, data: eight_rows}, with: {<<: *sft, batch_size: 2}}
  eight_prompts: {op: data.sample, inputs: {data: prompts}, with: {count: 8}}
  sampling8: {op: model.generate, inputs: {model: base, data: eight_prompts}, with: *sampling}

  warm_up:
    op: train.sft
    inputs: {model: base, data: short_rows}
    with: {lr: 2e-3, batch_size: 4, lora: {rank: 16, targets: all-linear}}
  rloo:
    op: train.rloo
    inputs: {model: base, data: short_rows}
    with: {steps: 2, batch_size: 8, samples: 4, max_new_tokens: 100, lr: 1e-3, kl: 0.01, temperature: 0.8}

  distinct: {op: data.load, with: {source: distinct.jsonl}}
  one: {op: data.sample, inputs: {data: distinct}, with: {count: 1}}
  decode32: {op: model.generate, inputs: {model: base, data: distinct}, with: {max_new_tokens: 33, temperature: 0}}
  decode1: {op: model.generate, inputs: {model: base, data: one}, with: {max_new_tokens: 33, temperature: 0}}
  prefill: {op: model.generate, inputs: {model: base, data: distinct}, with: {max_new_tokens: 1, temperature: 0}}

  many: {op: data.load, with: {source: many.jsonl}}
  large-many: {op: train.sft, inputs: {model: base, data: many}, with: {<<: *sft, batch_size: 4}}
  many_prompts: {op: data.load, with: {source: many_prompts.jsonl}}
  large-sampling: {op: model.generate, inputs: {model: base, data: many_prompts}, with: *sampling}
