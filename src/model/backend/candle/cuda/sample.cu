// Samples tokens as `cpu/kernels/candidates.rs` does, with a block for each request.
//
// A token's weight is `exp((logit - max_logit) * inv_temperature)`, and a mass is a sum of weights.
// Top-k and top-p sort nothing. They gather the few tokens that can be kept, and bisect on those.

// The columns of `requests` and of `results`, which `fused/logits.rs` writes and reads.
enum { REQUEST_ROW, REQUEST_INV_TEMPERATURE, REQUEST_TOP_K, REQUEST_TOP_P, REQUEST_UNIFORM };
enum { RESULT_TOKEN, RESULT_LOGIT, RESULT_NORMALIZER, RESULT_TEMPERED_NORMALIZER, RESULT_MEAN_LOGIT };

typedef struct {
  Row logits;
  float max_logit, inv_temperature;
  // These are the tokens that may be kept, in no particular order.
  int *candidates;
  int num_candidates;
} Distribution;

// The candidates whose rank keys are at least `floor`. After a bisection, only the least likely of
// them is below `ceiling`.
typedef struct {
  uint64 floor, ceiling;
  float count, mass;
} Likeliest;

DEVICE float weight_of(Distribution from, float logit) {
  return expf((logit - from.max_logit) * from.inv_temperature);
}

// A likelier token has a larger key, and so has the first of two equally likely ones.
DEVICE uint64 rank_key(float logit, int token) {
  unsigned bits = __float_as_uint(logit);
  return (uint64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (unsigned)~token;
}

DEVICE Likeliest likeliest_from(Distribution from, uint64 floor) {
  Likeliest kept = {floor, 0, 0, 0};
  for (int index = THREAD; index < from.num_candidates; index += THREADS) {
    float logit = get(from.logits, from.candidates[index]);
    if (rank_key(logit, from.candidates[index]) < floor) continue;
    kept.count += 1;
    kept.mass += weight_of(from, logit);
  }
  kept.count = block_sum(kept.count);
  kept.mass = block_sum(kept.mass);
  return kept;
}

// Returns the fewest of `kept` that reach both `count` and `mass`, or else all of them.
DEVICE Likeliest fewest_reaching(Distribution from, Likeliest kept, float count, float mass) {
  uint64 ceiling = rank_key(from.max_logit, 0) + 1;
  float count_above = 0;
  while (kept.count - count_above > 1 && ceiling - kept.floor > 1) {
    Likeliest upper = likeliest_from(from, kept.floor + (ceiling - kept.floor) / 2);
    if (upper.count >= count && upper.mass >= mass) {
      kept = upper;
    } else {
      ceiling = upper.floor;
      count_above = upper.count;
    }
  }
  kept.ceiling = ceiling;
  return kept;
}

// Gives every thread the `value` of each, in shared memory.
DEVICE const float *share(float value) {
  __shared__ float values[MAX_THREADS];
  __syncthreads();
  values[THREAD] = value;
  __syncthreads();
  return values;
}

// At least `k` logits reach the k-th largest of the threads' own largest logits.
DEVICE float top_k_bound(float own_max, int k) {
  const float *maxima = share(own_max);
  int rank = 1;
  for (int other = 0; other < THREADS; other++) {
    rank += maxima[other] > own_max || (maxima[other] == own_max && other < THREAD);
  }
  return block_max(rank == k ? own_max : -INFINITY);
}

// Counts this thread's logits that reach `bound`, and writes their tokens to `out` if it is given.
DEVICE int collect(Row logits, float bound, int *out) {
  int count = 0;
  FOR_QUADS(column, logits.length) {
    Quad values = get4(logits, column);
    FOR_4(i) if (column + i < logits.length && values.at[i] >= bound) {
      if (out) out[count] = column + i;
      count++;
    }
  }
  return count;
}

// Fills `candidates`, and returns their number.
DEVICE int gather_candidates(Distribution from, float own_max, float bound) {
  int own_count = own_max >= bound ? collect(from.logits, bound, 0) : 0;
  const float *counts = share((float)own_count);
  int first = 0, total = 0;
  for (int other = 0; other < THREADS; other++) {
    if (other == THREAD) first = total;
    total += (int)counts[other];
  }
  if (own_count > 0) collect(from.logits, bound, from.candidates + first);
  __syncthreads();
  return total;
}

// Draws among the likeliest tokens, in descending order.
DEVICE int draw_filtered(Distribution from, float own_max, int top_k, float top_p, float uniform) {
  // Below this logit a token's probability rounds to nothing.
  float bound = from.max_logit - 30 / from.inv_temperature, row_mass = 0;
  if (top_k == 0) {
    // Tokens that are each rarer than this cannot add up to the mass that top-p cuts off.
    bound = from.max_logit + logf((1 - top_p) / from.logits.length) / from.inv_temperature;
    row_mass = expf(row_log_sum_exp(from.logits, from.inv_temperature) - from.max_logit * from.inv_temperature);
  } else {
    bound = fmaxf(bound, top_k_bound(own_max, top_k));
  }
  from.num_candidates = gather_candidates(from, own_max, bound);
  // The floor is lower than the bound, as -0 is ranked below 0.
  Likeliest kept = likeliest_from(from, rank_key(bound - 1, from.logits.length));
  if (top_k > 0 && kept.count > top_k) kept = fewest_reaching(from, kept, (float)top_k, 0);
  if (top_p < 1) kept = fewest_reaching(from, kept, 1, top_p * (top_k > 0 ? kept.mass : row_mass));
  kept = fewest_reaching(from, kept, 1, uniform * kept.mass);

  int token = 0;
  for (int index = THREAD; index < from.num_candidates; index += THREADS) {
    uint64 key = rank_key(get(from.logits, from.candidates[index]), from.candidates[index]);
    if (key >= kept.floor && key < kept.ceiling) token = from.candidates[index];
  }
  return (int)block_max((float)token);
}

// Draws from the whole row, in the order of the tokens. Each round cuts the remaining range into a
// part for each thread, and keeps the part in which the draw falls.
DEVICE int draw_unfiltered(Distribution from, float uniform) {
  int first = 0, end = from.logits.length;
  float target = 0;
  while (end - first > 1) {
    int size = (end - first + THREADS - 1) / THREADS, chosen = 0;
    float own_mass = 0, before = 0, through = 0;
    for (int token = first + THREAD * size; token < smaller(end, first + (THREAD + 1) * size); token++) {
      own_mass += weight_of(from, get(from.logits, token));
    }
    if (end - first == from.logits.length) target = uniform * block_sum(own_mass);
    const float *masses = share(own_mass);
    for (int part = 0; part < THREADS && (through == 0 || through < target); part++) {
      if (masses[part] == 0) continue;
      chosen = part;
      before = through;
      through += masses[part];
    }
    target -= before;
    first += chosen * size;
    end = smaller(end, first + size);
  }
  return first;
}

// Returns the mean of the logits, weighted by their probabilities.
DEVICE float mean_logit(Row logits, float inv_temperature, float normalizer) {
  float sum = 0;
  for (int token = THREAD; token < logits.length; token += THREADS) {
    float logit = get(logits, token);
    sum += logit * expf(logit * inv_temperature - normalizer);
  }
  return block_sum(sum);
}

// `candidates` has room for `vocab_size` tokens for each request, if any has a top-k or a top-p.
KERNEL sample(Matrix results, Matrix logits, Matrix requests, int *candidates, int vocab_size, int records_stats) {
  Row request = row_of(requests, blockIdx.x), result = row_of(results, blockIdx.x);
  Row all_logits = row_of(logits, (int)get(request, REQUEST_ROW));
  Distribution from = {part_of(all_logits, 0, vocab_size), 0, get(request, REQUEST_INV_TEMPERATURE), 0, 0};
  float normalizer = row_log_sum_exp(all_logits, 1), tempered = 0, mean = 0, own_max = -INFINITY;
  if (THREAD == 0) put(result, RESULT_NORMALIZER, normalizer);
  if (!isfinite(normalizer)) return;
  if (records_stats) {
    tempered = row_log_sum_exp(all_logits, from.inv_temperature);
    mean = mean_logit(all_logits, from.inv_temperature, tempered);
  }
  FOR_QUADS(column, vocab_size) {
    Quad values = get4(from.logits, column);
    FOR_4(i) if (column + i < vocab_size) own_max = fmaxf(own_max, values.at[i]);
  }
  from.max_logit = block_max(own_max);

  int top_k = (int)get(request, REQUEST_TOP_K), token;
  float top_p = get(request, REQUEST_TOP_P), uniform = get(request, REQUEST_UNIFORM);
  if (top_k > 0 || top_p < 1) {
    from.candidates = candidates + (size_t)blockIdx.x * vocab_size;
    token = draw_filtered(from, own_max, top_k, top_p, uniform);
  } else {
    token = draw_unfiltered(from, uniform);
  }
  if (THREAD != 0) return;
  put(result, RESULT_TOKEN, (float)token);
  put(result, RESULT_LOGIT, get(all_logits, token));
  put(result, RESULT_TEMPERED_NORMALIZER, tempered);
  put(result, RESULT_MEAN_LOGIT, mean);
}
