// Attention for single tokens, straight from the pages of the KV cache.
//
// A block has one head of one query, and takes as many keys at a time as it has threads. Each thread
// first scores one key. The threads then form teams that are as wide as a head, and each team sums
// its share of the values.

// `queries` has three numbers for each query: its row, and the start and the end of its pages.
// `pages` has two for each page: the pool row of its first visible token, and how many there are.
KERNEL paged_attention(Matrix y, Matrix q, Matrix keys, Matrix values, const int *queries, const int *pages,
                       int page_tokens, int head_dim, float scale, float cap) {
  __shared__ Quad query[MAX_THREADS], sums[MAX_THREADS];
  __shared__ float weights[MAX_THREADS];
  __shared__ int rows[MAX_THREADS];
  const int *own = queries + 3 * blockIdx.x;
  int head = blockIdx.y, kv_head = head / (q.columns / keys.columns);
  int quads = (head_dim + 3) / 4, teams = THREADS / quads, team = THREAD / quads, column = THREAD % quads * 4;
  if (team == 0) query[THREAD] = get4(part_of(row_of(q, own[0]), head, head_dim), column);
  __syncthreads();

  Quad sum = zeros4();
  float max = LOWEST, own_mass = 0;
  for (int first = own[1] * page_tokens; first < own[2] * page_tokens; first += THREADS) {
    int page = (first + THREAD) / page_tokens, offset = (first + THREAD) % page_tokens;
    int row = page < own[2] && offset < pages[2 * page + 1] ? pages[2 * page] + offset : -1;
    float score = -INFINITY;
    if (row >= 0) {
      Row key = part_of(row_of(keys, row), kv_head, head_dim);
      float dot = 0;
      for (int quad = 0; quad < quads; quad++) dot += dot4(query[quad], get4(key, 4 * quad));
      score = capped(scale * dot, cap);
    }
    float new_max = fmaxf(max, block_max(score)), rescale = expf(max - new_max);
    max = new_max;
    weights[THREAD] = expf(score - max);
    rows[THREAD] = row;
    own_mass = own_mass * rescale + weights[THREAD];
    __syncthreads();
    FOR_4(i) sum.at[i] *= rescale;
    for (int key = team; team < teams && key < THREADS; key += teams) {
      Row value = part_of(row_or_zeros(values, rows[key]), kv_head, head_dim);
      sum = mix4(1, sum, weights[key], get4(value, column));
    }
    __syncthreads();
  }

  float inv_mass = 1 / block_sum(own_mass);
  sums[THREAD] = sum;
  __syncthreads();
  if (team != 0) return;
  sum = zeros4();
  for (int other = 0; other < teams; other++) sum = mix4(1, sum, inv_mass, sums[other * quads + THREAD]);
  put4(part_of(row_of(y, own[0]), head, head_dim), column, sum);
}
