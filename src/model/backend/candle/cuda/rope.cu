// Rotary position embeddings. A block has one token.

// `tokens` has two numbers for each token: its position, and its row of `inv_freq`.
KERNEL rope_table(Matrix cos_sin, const int *tokens, Matrix inv_freq, float factor) {
  const int *token = tokens + 2 * blockIdx.x;
  Row out = row_of(cos_sin, blockIdx.x);
  for (int pair = THREAD; pair < inv_freq.columns; pair += THREADS) {
    float angle = token[0] * get(row_of(inv_freq, token[1]), pair);
    put(out, pair, factor * cosf(angle));
    put(out, inv_freq.columns + pair, factor * sinf(angle));
  }
}

// The blocks with blockIdx.y = 1 turn the keys, and the others the queries.
KERNEL rope(Matrix q_out, Matrix k_out, Matrix q, Matrix k, Matrix cos_sin, int head_dim, float direction) {
  Row x = blockIdx.y ? row_of(k, blockIdx.x) : row_of(q, blockIdx.x);
  Row y = blockIdx.y ? row_of(k_out, blockIdx.x) : row_of(q_out, blockIdx.x);
  Row table = row_of(cos_sin, blockIdx.x);
  int pairs = cos_sin.columns / 2;
  for (int column = THREAD; column < x.length; column += THREADS) {
    int index = column % head_dim;
    if (index < pairs) {
      float cosine = get(table, index), sine = direction * get(table, pairs + index);
      float first = get(x, column), second = get(x, column + pairs);
      put(y, column, first * cosine - second * sine);
      put(y, column + pairs, second * cosine + first * sine);
    } else if (index >= 2 * pairs) {
      put(y, column, get(x, column));
    }
  }
}
