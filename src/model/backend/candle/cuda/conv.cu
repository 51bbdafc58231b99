// Gated DeltaNet's short convolution, which `backend/recurrent.rs` defines.
//
// `inputs` has a number for each tap of each token. It is a row of x if it is not negative. -1 stands
// for zeros, and -2 - n for row n of `kept`, which holds each slot's last inputs.

// This must have the layout of the records that `fused/recurrent_layout.rs` uploads.
typedef struct {
  int first_row, end_row, previous_slot, slot, first_chunk, first_child, end_child;
} Segment;

DEVICE Quad conv_input(Matrix x, Matrix kept, int input) {
  return get4(input >= 0 ? row_of(x, input) : row_or_zeros(kept, -2 - input), OWN_COLUMN);
}

// Writes silu(sum), or with `dy` the gradient of the sum.
KERNEL convolve(Matrix out, Matrix x, Matrix kept, Matrix weight, const int *inputs, Matrix dy) {
  Quad sum = zeros4(), grads = get_own(dy);
  for (int tap = 0; tap < weight.rows; tap++) {
    Quad input = conv_input(x, kept, inputs[blockIdx.x * weight.rows + tap]);
    sum = add_product4(sum, input, get4(row_of(weight, tap), OWN_COLUMN));
  }
  FOR_4(i) {
    Activated activated = activate(sum.at[i], SILU);
    sum.at[i] = dy.data ? grads.at[i] * activated.grad : activated.value;
  }
  put_own(out, sum);
}

// A row of blocks has one segment, whose children must have run before, as they may read what it
// overwrites. The oldest input is written first, so a segment reads each of its own in time.
KERNEL keep_conv_inputs(Matrix kept, Matrix x, const int *inputs, const int *segments, int kernel_size) {
  Segment segment = ((const Segment *)segments)[blockIdx.x];
  for (int tap = 1; tap < kernel_size; tap++) {
    Quad input = conv_input(x, kept, inputs[(segment.end_row - 1) * kernel_size + tap]);
    put4(row_of(kept, segment.slot * (kernel_size - 1) + tap - 1), OWN_COLUMN, input);
  }
}

// The entries readers[starts[n]..starts[n + 1]] of `inputs` name row n.
KERNEL conv_input_grads(Matrix dx, Matrix d_sum, Matrix weight, const int *starts, const int *readers) {
  Quad sum = zeros4();
  for (int index = starts[blockIdx.x]; index < starts[blockIdx.x + 1]; index++) {
    Quad grad = get4(row_of(d_sum, readers[index] / weight.rows), OWN_COLUMN);
    sum = add_product4(sum, grad, get4(row_of(weight, readers[index] % weight.rows), OWN_COLUMN));
  }
  put_own(dx, sum);
}
