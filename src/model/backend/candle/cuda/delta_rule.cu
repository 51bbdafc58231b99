// The gated delta rule, which `backend/recurrent.rs` defines, forwards and backwards.
//
// The columns of a head's state do not affect each other, so a warp keeps one in its registers and
// runs through a segment. Once the updates and their gradients are known, the same holds for the
// rows, which give the gradients of the queries, the keys and the decays.
//
// A stored state is one row of [value_size, key_head_dim]. The backward pass keeps a state for each
// chunk of 32 tokens.

// A row or a column of a state, of up to 256 values. A lane has four of each half.
typedef struct {
  Quad low, high;
} Strip;

#define STRIP_HALF (4 * WARP)

DEVICE Strip get_strip(Row row) {
  Strip strip = {get4(row, 4 * LANE), zeros4()};
  if (row.length > STRIP_HALF) strip.high = get4(row, STRIP_HALF + 4 * LANE);
  return strip;
}

DEVICE void put_strip(Row row, Strip strip) {
  put4(row, 4 * LANE, strip.low);
  put4(row, STRIP_HALF + 4 * LANE, strip.high);
}

DEVICE Strip head_strip(Matrix matrix, int row, int head, int head_dim) {
  return get_strip(part_of(row_or_zeros(matrix, row), head, head_dim));
}

// Returns the row `index` of one head's stored state.
DEVICE Strip state_row(Matrix states, int state, int head, int index, int key_dim, int value_dim) {
  Row own = part_of(row_or_zeros(states, state), head, key_dim * value_dim);
  Strip strip;
  FOR_4(i) {
    int low = 4 * LANE + i, high = low + STRIP_HALF;
    strip.low.at[i] = low < value_dim ? get(own, low * key_dim + index) : 0;
    strip.high.at[i] = high < value_dim ? get(own, high * key_dim + index) : 0;
  }
  return strip;
}

// Returns `a * x + b * y`.
DEVICE Strip mix_strips(float a, Strip x, float b, Strip y) {
  Strip mixed = {mix4(a, x.low, b, y.low), mix4(a, x.high, b, y.high)};
  return mixed;
}

DEVICE float dot_strips(Strip x, Strip y) { return warp_sum(dot4(x.low, y.low) + dot4(x.high, y.high)); }

DEVICE int own_warp(void) { return (blockIdx.y * THREADS + THREAD) / WARP; }

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

KERNEL delta_gates(Matrix decays, Matrix betas, Matrix a, Matrix b, Matrix a_log, Matrix dt_bias) {
  Quad decay = get_own(a), beta = get_own(b);
  Quad log_rates = get4(row_of(a_log, 0), OWN_COLUMN), biases = get4(row_of(dt_bias, 0), OWN_COLUMN);
  FOR_4(i) {
    decay.at[i] = expf(-expf(log_rates.at[i]) * softplus(decay.at[i] + biases.at[i]));
    beta.at[i] = sigmoid(beta.at[i]);
  }
  put_own(decays, decay);
  put_own(betas, beta);
}

// A warp has one column for one segment. The parents of `segments` must have run before.
// The forward pass wants only `y`, and the backward pass only `errors` and `chunk_states`.
KERNEL delta_rule(Matrix y, Matrix errors, Matrix chunk_states, Matrix states, Matrix q, Matrix k, Matrix v,
                  Matrix decays, Matrix betas, const int *segments, int key_dim, int value_dim, int groups) {
  Segment segment = ((const Segment *)segments)[blockIdx.x];
  int column = own_warp(), head = column / value_dim;
  if (column >= v.columns) return;
  Strip state = head_strip(states, segment.previous_slot, column, key_dim);
  for (int row = segment.first_row; row < segment.end_row; row++) {
    int token = row - segment.first_row;
    if (chunk_states.data && token % WARP == 0) {
      put_strip(part_of(row_of(chunk_states, segment.first_chunk + token / WARP), column, key_dim), state);
    }
    Strip key = head_strip(k, row, head / groups, key_dim);
    float decay = get(row_of(decays, row), head);
    float error = get(row_of(v, row), column) - decay * dot_strips(state, key);
    state = mix_strips(decay, state, get(row_of(betas, row), head) * error, key);
    float output = y.data ? dot_strips(state, head_strip(q, row, head / groups, key_dim)) : 0;
    if (LANE == 0) {
      put(row_of(y, row), column, output);
      put(row_of(errors, row), column, error);
    }
  }
  put_strip(part_of(row_of(states, segment.slot), column, key_dim), state);
}

// A warp has one column for one segment, whose children must have run before. It writes the gradient
// of each update, and that of the segment's first state.
KERNEL delta_update_grads(Matrix d_updates, Matrix d_states, Matrix q, Matrix k, Matrix dy, Matrix decays, Matrix betas,
                          const int *segments, const int *children, int key_dim, int value_dim, int groups) {
  Segment segment = ((const Segment *)segments)[blockIdx.x];
  int column = own_warp(), head = column / value_dim;
  if (column >= dy.columns) return;
  Strip grad = {zeros4(), zeros4()};
  for (int child = segment.first_child; child < segment.end_child; child++) {
    grad = mix_strips(1, grad, 1, head_strip(d_states, children[child], column, key_dim));
  }
  for (int row = segment.end_row - 1; row >= segment.first_row; row--) {
    Strip key = head_strip(k, row, head / groups, key_dim);
    grad = mix_strips(1, grad, get(row_of(dy, row), column), head_strip(q, row, head / groups, key_dim));
    float d_update = dot_strips(grad, key), decay = get(row_of(decays, row), head);
    if (LANE == 0) put(row_of(d_updates, row), column, d_update);
    grad = mix_strips(decay, grad, -decay * get(row_of(betas, row), head) * d_update, key);
  }
  put_strip(part_of(row_of(d_states, segment.slot), column, key_dim), grad);
}

// Returns the sum of `value` over this lane and those after it.
DEVICE float sum_from_own_lane(float value) {
  float total = value;
  UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
    float other = __shfl_xor_sync(0xffffffffu, total, mask);
    if ((LANE & mask) == 0) value += other;
    total += other;
  }
  return value;
}

// A warp has one row of one head's state for one segment. It takes the chunks in reverse, and runs
// each forwards and then backwards, while lane n keeps the results for the chunk's token n.
//
// The outputs are [tokens, value heads * key_head_dim]. The gradient of a token's log_decay is
// dot(state, its gradient) just before the token, which is found from that at the chunk's end.
KERNEL delta_key_grads(Matrix dq, Matrix dk, Matrix d_log_decays, Matrix q, Matrix k, Matrix dy, Matrix decays,
                       Matrix betas, Matrix errors, Matrix d_updates, Matrix chunk_states, Matrix d_states,
                       const int *segments, const int *children, int key_dim, int value_dim, int groups) {
  Segment segment = ((const Segment *)segments)[blockIdx.x];
  int column = own_warp(), head = column / key_dim, index = column % key_dim;
  int key_column = head / groups * key_dim + index;
  if (column >= dq.columns) return;
  Strip grad = {zeros4(), zeros4()};
  for (int child = segment.first_child; child < segment.end_child; child++) {
    grad = mix_strips(1, grad, 1, state_row(d_states, children[child], head, index, key_dim, value_dim));
  }
  for (int chunk = (segment.end_row - segment.first_row - 1) / WARP; chunk >= 0; chunk--) {
    int first = segment.first_row + chunk * WARP, end = smaller(segment.end_row, first + WARP);
    float own_dq = 0, own_dk = 0, own_change = 0;
    Strip state = state_row(chunk_states, segment.first_chunk + chunk, head, index, key_dim, value_dim);
    for (int row = first; row < end; row++) {
      float decay = get(row_of(decays, row), head), beta = get(row_of(betas, row), head);
      float key = get(row_of(k, row), key_column);
      float d_read = -beta * decay * dot_strips(state, head_strip(d_updates, row, head, value_dim));
      state = mix_strips(decay, state, beta * key, head_strip(errors, row, head, value_dim));
      float d_query = dot_strips(state, head_strip(dy, row, head, value_dim));
      if (row - first != LANE) continue;
      own_dq = d_query;
      own_dk = d_read;
      own_change = get(row_of(q, row), key_column) * d_query + key * d_read;
    }
    float at_end = dot_strips(state, grad);
    for (int row = end - 1; row >= first; row--) {
      float decay = get(row_of(decays, row), head), beta = get(row_of(betas, row), head);
      float key = get(row_of(k, row), key_column);
      grad = mix_strips(1, grad, get(row_of(q, row), key_column), head_strip(dy, row, head, value_dim));
      float d_write = beta * dot_strips(grad, head_strip(errors, row, head, value_dim));
      grad = mix_strips(decay, grad, -decay * beta * key, head_strip(d_updates, row, head, value_dim));
      if (row - first != LANE) continue;
      own_dk += d_write;
      own_change -= key * d_write;
    }
    float d_log_decay = at_end + sum_from_own_lane(own_change);
    if (first + LANE >= end) continue;
    put(row_of(dq, first + LANE), column, own_dq);
    put(row_of(dk, first + LANE), column, own_dk);
    put(row_of(d_log_decays, first + LANE), column, d_log_decay);
  }
}

// A block of one warp has one key head of one token. It adds up what the two kernels above found.
KERNEL delta_input_grads(Matrix dq, Matrix dk, Matrix dv, Matrix da, Matrix db, Matrix da_log, Matrix dq_by_head,
                         Matrix dk_by_head, Matrix d_log_decays, Matrix d_updates, Matrix errors, Matrix betas,
                         Matrix a, Matrix a_log, Matrix dt_bias, int key_dim, int value_dim, int groups) {
  int row = blockIdx.x, key_head = blockIdx.y;
  Strip zeros = {zeros4(), zeros4()}, ones = {{{1, 1, 1, 1}}, {{1, 1, 1, 1}}}, d_query = zeros, d_key = zeros;
  for (int head = key_head * groups; head < (key_head + 1) * groups; head++) {
    d_query = mix_strips(1, d_query, 1, head_strip(dq_by_head, row, head, key_dim));
    d_key = mix_strips(1, d_key, 1, head_strip(dk_by_head, row, head, key_dim));
    float beta = get(row_of(betas, row), head);
    Strip d_update = head_strip(d_updates, row, head, value_dim);
    put_strip(part_of(row_of(dv, row), head, value_dim), mix_strips(beta, d_update, 0, zeros));
    float d_beta = dot_strips(d_update, head_strip(errors, row, head, value_dim));
    float d_log_decay = dot_strips(ones, head_strip(d_log_decays, row, head, key_dim));
    if (LANE != 0) continue;
    float rate = expf(get(row_of(a_log, 0), head));
    float shifted = get(row_of(a, row), head) + get(row_of(dt_bias, 0), head);
    put(row_of(da, row), head, -d_log_decay * rate * sigmoid(shifted));
    put(row_of(db, row), head, d_beta * beta * (1 - beta));
    put(row_of(da_log, row), head, -d_log_decay * rate * softplus(shifted));
  }
  put_strip(part_of(row_of(dq, row), key_head, key_dim), d_query);
  put_strip(part_of(row_of(dk, row), key_head, key_dim), d_key);
}
