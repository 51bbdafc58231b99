// Turns rows of an int8 or int4 weight back into plain values. `weight.rs` has the format.
// A block has one group of one row, and undoes its rotation in shared memory.

#define GROUP 256
#define CODES_PER_SCALE 32
#define ZERO_POINT 128

// Row n of y is row rows[n] of the weight, or without `rows` row first_row + n. Only int4 has `mins`
// and `scales`. `width` is the padded length of a row.
KERNEL dequantize(Matrix y, const unsigned char *codes, const unsigned char *mins, const unsigned char *scales,
                  Matrix row_scales, Matrix column_factors, const int *rows, int first_row, int width) {
  __shared__ float values[GROUP];
  int row = rows ? rows[blockIdx.x] : first_row + (int)blockIdx.x;
  int first = blockIdx.y * GROUP, length = smaller(GROUP, width - first);
  for (int index = THREAD; index < length; index += THREADS) {
    size_t at = (size_t)row * width + first + index, block = at / CODES_PER_SCALE;
    int code = mins ? mins[block] + scales[block] * (codes[at / 2] >> at % 2 * 4 & 15) : codes[at];
    values[index] = (float)(code - ZERO_POINT);
  }
  __syncthreads();
  for (int stride = 1; length % (2 * stride) == 0; stride *= 2) {
    for (int pair = THREAD; pair < length / 2; pair += THREADS) {
      int low = 2 * pair - (pair & (stride - 1));
      float a = values[low], b = values[low + stride];
      values[low] = a + b;
      values[low + stride] = a - b;
    }
    __syncthreads();
  }
  float row_scale = get(row_of(row_scales, row), 0);
  for (int index = THREAD; index < smaller(length, y.columns - first); index += THREADS) {
    float factor = row_scale * get(row_of(column_factors, 0), first + index);
    put(row_of(y, blockIdx.x), first + index, values[index] * factor);
  }
}
