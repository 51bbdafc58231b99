// Log-probabilities and their gradient. Probabilities are recomputed from the logits and each row's
// normalizer, so no matrix of them is ever written.

// Returns `log(sum(exp(scale * logits)))` to every thread of the block.
DEVICE float row_log_sum_exp(Row logits, float scale) {
  ExpSum total = empty_exp_sum();
  FOR_QUADS(column, logits.length) {
    Quad values = get4(logits, column);
    FOR_4(i) values.at[i] = column + i < logits.length ? scale * values.at[i] : -INFINITY;
    total = add_exps(total, values);
  }
  return block_log_sum_exp(total);
}

// A block has one row.
KERNEL log_sum_exp(Matrix normalizers, Matrix logits, float scale) {
  float normalizer = row_log_sum_exp(row_of(logits, blockIdx.x), scale);
  if (THREAD == 0) put(row_of(normalizers, blockIdx.x), 0, normalizer);
}

// A thread has one entry of `picks`, which is a row and a token.
KERNEL gather_log_probs(Matrix log_probs, Matrix logits, Matrix normalizers, float scale, const int *picks) {
  int index = blockIdx.x * THREADS + THREAD;
  if (index >= log_probs.columns) return;
  const int *pick = picks + 2 * index;
  float logit = get(row_of(logits, pick[0]), pick[1]);
  put(row_of(log_probs, 0), index, scale * logit - get(row_of(normalizers, pick[0]), 0));
}

// dx = dy * (one_hot(token) - probabilities). A negative token has no column.
KERNEL log_probs_backward(Matrix dx, Matrix logits, Matrix normalizers, float scale, const int *tokens, Matrix dy) {
  float normalizer = get(row_of(normalizers, blockIdx.x), 0), grad = get(row_of(dy, 0), blockIdx.x);
  Quad values = get_own(logits);
  FOR_4(i) {
    values.at[i] = grad * ((OWN_COLUMN + i == tokens[blockIdx.x]) - expf(scale * values.at[i] - normalizer));
  }
  put_own(dx, values);
}
