// Kernels that work element by element. Each thread has four columns of one row.
// `backend/mod.rs` gives their formulas.

// y = scale * x + other
KERNEL combine(Matrix y, Matrix x, float scale, Matrix other) {
  put_own(y, mix4(scale, get_own(x), 1, get_own(other)));
}

KERNEL select_rows(Matrix y, Matrix x, const int *rows) {
  put_own(y, get4(row_of(x, rows[blockIdx.x]), OWN_COLUMN));
}

// Adds the rows sources[starts[n]..starts[n + 1]] of x to the row targets[n] of y.
KERNEL add_rows(Matrix y, Matrix x, const int *targets, const int *starts, const int *sources) {
  Row target = row_of(y, targets[blockIdx.x]);
  Quad sum = get4(target, OWN_COLUMN);
  for (int index = starts[blockIdx.x]; index < starts[blockIdx.x + 1]; index++) {
    sum = mix4(1, sum, 1, get4(row_of(x, sources[index]), OWN_COLUMN));
  }
  put4(target, OWN_COLUMN, sum);
}

// Each row of y is the sum of `count` rows of x, or of x * factors.
KERNEL sum_rows(Matrix y, Matrix x, Matrix factors, int count) {
  Quad sum = zeros4();
  for (int row = blockIdx.x * count; row < smaller(x.rows, (blockIdx.x + 1) * count); row++) {
    Quad term = get4(row_of(x, row), OWN_COLUMN);
    sum = factors.data ? add_product4(sum, term, get4(row_of(factors, row), OWN_COLUMN))
                       : mix4(1, sum, 1, term);
  }
  put_own(y, sum);
}

// These two give the mask of `backend/dropout.rs`.
DEVICE uint64 split_mix(uint64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

DEVICE unsigned murmur_mix(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

KERNEL dropout(Matrix y, Matrix x, Matrix add_to, uint64 seed, uint64 threshold, float keep_scale) {
  uint64 key = split_mix(seed + blockIdx.x * 0x9e3779b97f4a7c15ull);
  Quad kept = get_own(x);
  FOR_4(i) {
    unsigned bits = murmur_mix(murmur_mix((OWN_COLUMN + i) ^ (unsigned)key) ^ (unsigned)(key >> 32));
    if (bits < threshold) kept.at[i] = 0;
  }
  put_own(y, mix4(keep_scale, kept, 1, get_own(add_to)));
}

// These are in the order of `Activation`.
enum { SILU, GELU_TANH, SIGMOID };

typedef struct {
  float value, grad;
} Activated;

// SiLU and GELU are both `x * sigmoid(inner)`. For SiLU, `inner` is `x` itself.
DEVICE Activated activate(float x, int activation) {
  float linear = activation == GELU_TANH ? 1.595769f : 1;
  float cubic = activation == GELU_TANH ? 0.044715f * linear : 0;
  float gate = sigmoid(x * (linear + cubic * x * x));
  float gate_grad = gate * (1 - gate) * (linear + 3 * cubic * x * x);
  Activated alone = {gate, gate_grad}, times_x = {x * gate, gate + x * gate_grad};
  return activation == SIGMOID ? alone : times_x;
}

KERNEL glu(Matrix y, Matrix gate, Matrix up, int activation) {
  Quad gates = get_own(gate), ups = get_own(up);
  FOR_4(i) ups.at[i] *= activate(gates.at[i], activation).value;
  put_own(y, ups);
}

KERNEL glu_backward(Matrix d_gate, Matrix d_up, Matrix gate, Matrix up, Matrix dy, int activation) {
  Quad gates = get_own(gate), ups = get_own(up), grads = get_own(dy);
  FOR_4(i) {
    Activated activated = activate(gates.at[i], activation);
    gates.at[i] = grads.at[i] * ups.at[i] * activated.grad;
    ups.at[i] = grads.at[i] * activated.value;
  }
  put_own(d_gate, gates);
  put_own(d_up, ups);
}

KERNEL softcap(Matrix y, Matrix x, float cap) {
  Quad values = get_own(x);
  FOR_4(i) values.at[i] = capped(values.at[i], cap);
  put_own(y, values);
}

KERNEL softcap_backward(Matrix dx, Matrix y, Matrix dy, float cap) {
  Quad outputs = get_own(y), grads = get_own(dy);
  FOR_4(i) grads.at[i] *= cap_grad(outputs.at[i], cap);
  put_own(dx, grads);
}
