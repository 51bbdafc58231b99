// Gradient clipping and AdamW. `train/adamw.rs` has the formulas.

// Each block sums the squares of its share of `grad`, into its own row of `sums` at `column`.
KERNEL sum_squares(Matrix sums, int column, Matrix grad) {
  int span = 4 * THREADS, spans_per_row = (grad.columns + span - 1) / span;
  float sum = 0;
  for (int index = blockIdx.x; index < grad.rows * spans_per_row; index += gridDim.x) {
    Quad values = get4(row_of(grad, index / spans_per_row), index % spans_per_row * span + 4 * THREAD);
    sum += dot4(values, values);
  }
  sum = block_sum(sum);
  if (THREAD == 0) put(row_of(sums, blockIdx.x), column, sum);
}

// The moments are updated in place.
KERNEL adamw(Matrix new_weight, Matrix exp_avg, Matrix exp_avg_sq, Matrix weight, Matrix grad, float clip_coef,
             float step_size, float decay_factor, float one_minus_beta1, float one_minus_beta2,
             float bias_correction2_sqrt, float eps) {
  Quad weights = get_own(weight), grads = get_own(grad), mean = get_own(exp_avg), square = get_own(exp_avg_sq);
  FOR_4(i) {
    float clipped = grads.at[i] * clip_coef;
    mean.at[i] += one_minus_beta1 * (clipped - mean.at[i]);
    square.at[i] += one_minus_beta2 * (clipped * clipped - square.at[i]);
    float denominator = sqrtf(square.at[i]) / bias_correction2_sqrt + eps;
    weights.at[i] = weights.at[i] * decay_factor - step_size * mean.at[i] / denominator;
  }
  put_own(new_weight, weights);
  put_own(exp_avg, mean);
  put_own(exp_avg_sq, square);
}
