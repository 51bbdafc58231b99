// RMSNorm, with the addition to the residual stream or to its gradient.
// A block has one part of one row, which is as wide as the weight.

DEVICE Row own_part(Matrix matrix, int size) {
  return part_of(row_of(matrix, blockIdx.x), blockIdx.y, size);
}

DEVICE float inverse_rms(Row x, float eps) {
  float squares = 0;
  FOR_QUADS(column, x.length) {
    Quad values = get4(x, column);
    squares += dot4(values, values);
  }
  return 1 / sqrtf(block_sum(squares) / x.length + eps);
}

KERNEL rms_norm(Matrix y, Matrix x, Matrix weight, float eps, Matrix add_to) {
  int size = weight.columns;
  Row inputs = own_part(x, size);
  float inv_rms = inverse_rms(inputs, eps);
  FOR_QUADS(column, size) {
    Quad weighted = add_product4(zeros4(), get4(inputs, column), get4(row_of(weight, 0), column));
    put4(own_part(y, size), column, mix4(inv_rms, weighted, 1, get4(own_part(add_to, size), column)));
  }
}

// dx = (dy * weight - x * mean(x * weight * dy) * inv_rms²) * inv_rms
KERNEL rms_norm_backward(Matrix dx, Matrix x, Matrix weight, float eps, Matrix dy, Matrix add_to) {
  int size = weight.columns;
  Row inputs = own_part(x, size), grads = own_part(dy, size), weights = row_of(weight, 0);
  float inv_rms = inverse_rms(inputs, eps), overlap = 0;
  FOR_QUADS(column, size) {
    overlap += dot4(get4(inputs, column), add_product4(zeros4(), get4(grads, column), get4(weights, column)));
  }
  float projection = block_sum(overlap) * inv_rms * inv_rms / size;
  FOR_QUADS(column, size) {
    Quad weighted = add_product4(zeros4(), get4(grads, column), get4(weights, column));
    Quad grad = mix4(inv_rms, weighted, -inv_rms * projection, get4(inputs, column));
    put4(own_part(dx, size), column, mix4(1, grad, 1, get4(own_part(add_to, size), column)));
  }
}
