// The steps of attention that lie between its matrix products. `attention.rs` has the shapes.
// A padded tensor is [tiles, heads, length, head_dim], which is taken here as rows of head_dim.

// Writes each token's key and value to its row of the pools.
KERNEL store_kv(Matrix keys, Matrix values, Matrix k, Matrix v, const int *rows) {
  put4(row_of(keys, rows[blockIdx.x]), OWN_COLUMN, get_own(k));
  put4(row_of(values, rows[blockIdx.x]), OWN_COLUMN, get_own(v));
}

// Returns one head of the padded token at `index`, which counts through all tiles.
DEVICE Row padded_head(Matrix padded, int index, int head, int heads, int length) {
  return row_of(padded, (index / length * heads + head) * length + index % length);
}

// A block copies the heads of one padded token.
KERNEL gather_heads(Matrix padded, Matrix x, const int *rows, int length) {
  int head_dim = padded.columns, heads = x.columns / head_dim, quads = (head_dim + 3) / 4;
  Row token = row_or_zeros(x, rows[blockIdx.x]);
  for (int index = THREAD; index < heads * quads; index += THREADS) {
    int head = index / quads, column = index % quads * 4;
    put4(padded_head(padded, blockIdx.x, head, heads, length), column, get4(part_of(token, head, head_dim), column));
  }
}

// A block adds the padded tokens sources[starts[n]..starts[n + 1]] to the row targets[n] of y.
KERNEL scatter_heads(Matrix y, Matrix padded, const int *targets, const int *starts, const int *sources, int length) {
  int head_dim = padded.columns, heads = y.columns / head_dim, quads = (head_dim + 3) / 4;
  for (int index = THREAD; index < heads * quads; index += THREADS) {
    int head = index / quads, column = index % quads * 4;
    Row target = part_of(row_of(y, targets[blockIdx.x]), head, head_dim);
    Quad sum = get4(target, column);
    for (int source = starts[blockIdx.x]; source < starts[blockIdx.x + 1]; source++) {
      sum = mix4(1, sum, 1, get4(padded_head(padded, sources[source], head, heads, length), column));
    }
    put4(target, column, sum);
  }
}

// One query's scores, of which it sees those from `first` up to `end`.
typedef struct {
  Row scores;
  int first, end;
  float scale, cap;
} MaskedRow;

// `visible` has the first and the end for each padded query.
DEVICE MaskedRow own_scores(Matrix scores, const int *visible, int heads, int length, float scale, float cap) {
  const int *keys = visible + 2 * (blockIdx.x / (heads * length) * length + blockIdx.x % length);
  MaskedRow row = {row_of(scores, blockIdx.x), keys[0], keys[1], scale, cap};
  return row;
}

// Returns four scores after the scale and the cap. Those that are masked are minus infinity.
DEVICE Quad masked_scores(MaskedRow row, int column) {
  Quad scores = column < row.end && column + 4 > row.first ? get4(row.scores, column) : zeros4();
  FOR_4(i) {
    int is_visible = column + i >= row.first && column + i < row.end;
    scores.at[i] = is_visible ? capped(row.scale * scores.at[i], row.cap) : -INFINITY;
  }
  return scores;
}

DEVICE float masked_normalizer(MaskedRow row) {
  ExpSum total = empty_exp_sum();
  FOR_QUADS(column, row.end) total = add_exps(total, masked_scores(row, column));
  return block_log_sum_exp(total);
}

DEVICE Quad to_probs(Quad scores, float normalizer) {
  FOR_4(i) scores.at[i] = expf(scores.at[i] - normalizer);
  return scores;
}

// A block has one row of scores.
KERNEL masked_softmax(Matrix probs, Matrix scores, const int *visible, int heads, int length, float scale, float cap) {
  MaskedRow row = own_scores(scores, visible, heads, length, scale, cap);
  float normalizer = masked_normalizer(row);
  FOR_QUADS(column, scores.columns) {
    put4(row_of(probs, blockIdx.x), column, to_probs(masked_scores(row, column), normalizer));
  }
}

// Recomputes probs, and writes d_scores = (d_probs - dot(d_probs, probs)) * probs * scale.
KERNEL masked_softmax_backward(Matrix probs, Matrix d_scores, Matrix scores, Matrix d_probs, const int *visible,
                               int heads, int length, float scale, float cap) {
  MaskedRow row = own_scores(scores, visible, heads, length, scale, cap);
  Row grads = row_of(d_probs, blockIdx.x);
  float normalizer = masked_normalizer(row), overlap = 0;
  FOR_QUADS(column, row.end) overlap += dot4(get4(grads, column), to_probs(masked_scores(row, column), normalizer));
  overlap = block_sum(overlap);
  FOR_QUADS(column, scores.columns) {
    Quad masked = masked_scores(row, column), weights = to_probs(masked, normalizer);
    Quad grad = column < row.end ? get4(grads, column) : zeros4();
    FOR_4(i) {
      float through_softmax = (grad.at[i] - overlap) * weights.at[i] * scale;
      grad.at[i] = masked.at[i] == -INFINITY ? 0 : through_softmax * cap_grad(masked.at[i], cap);
    }
    put4(row_of(probs, blockIdx.x), column, weights);
    put4(row_of(d_scores, blockIdx.x), column, grad);
  }
}
