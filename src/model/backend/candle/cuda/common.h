// What all kernels share. They are written in the C that both nvcc and a plain C compiler accept.
//
// A block has a multiple of 32 threads along x alone. Values are f32 or bf16 in memory, and always
// f32 in registers. bf16 is converted with integer operations, so that every card can store it.

#ifdef __CUDACC__
#include <math.h>
#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
#define DEVICE static __device__ __forceinline__
#define ALIGNED(bytes) __align__(bytes)
#define UNROLL _Pragma("unroll")
#define in_bounds(index, length) 1
#else
#include "emulator.h"
#endif

#define MAX_THREADS 512
#define WARP 32
#define THREAD ((int)threadIdx.x)
#define THREADS ((int)blockDim.x)
#define LANE (THREAD % WARP)
#define LOWEST (-3.0e38f)

// The four columns of this thread, in a grid that has a row for each blockIdx.x.
#define OWN_COLUMN (4 * ((int)blockIdx.y * THREADS + THREAD))
// Shares the columns of a row among the threads of a block, four at a time.
#define FOR_QUADS(column, length) for (int column = 4 * THREAD; column < (length); column += 4 * THREADS)
#define FOR_4(i) UNROLL for (int i = 0; i < 4; i++)

typedef unsigned long long uint64;

// An optional matrix that is absent has no data. It reads as zeros, and ignores writes.
// This must have the layout of `MatrixArgument` in `fused/launch.rs`.
typedef struct {
  char *data;
  int rows, columns, stride, is_bf16;
} Matrix;

typedef struct {
  char *data;
  int length, is_bf16;
} Row;

// Four neighbouring values, which are read or written with one instruction where they are aligned.
typedef struct ALIGNED(16) {
  float at[4];
} Quad;

typedef struct ALIGNED(8) {
  unsigned low, high;
} Bf16Quad;

DEVICE int smaller(int a, int b) { return a < b ? a : b; }

DEVICE char *address(Row row, size_t index) { return row.data + index * (row.is_bf16 ? 2 : 4); }

DEVICE Row row_of(Matrix matrix, int index) {
  Row row = {matrix.data, 0, matrix.is_bf16};
  if (matrix.data && in_bounds(index, matrix.rows)) {
    row.data = address(row, (size_t)index * matrix.stride);
    row.length = matrix.columns;
  }
  return row;
}

// A negative index stands for padding, and gives a row that reads as zeros.
DEVICE Row row_or_zeros(Matrix matrix, int index) {
  if (index < 0) matrix.data = 0;
  return row_of(matrix, index);
}

// Returns the part at `index` of a row that is cut into parts of `length`, such as heads.
DEVICE Row part_of(Row row, int index, int length) {
  Row part = {row.data, 0, row.is_bf16};
  if (row.data && in_bounds((index + 1) * length - 1, row.length)) {
    part.data = address(row, (size_t)index * length);
    part.length = length;
  }
  return part;
}

// Rounds to the nearest, with ties to even.
DEVICE unsigned to_bf16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float get(Row row, int index) {
  if (!row.data || !in_bounds(index, row.length)) return 0;
  if (row.is_bf16) return __uint_as_float((unsigned)((unsigned short *)row.data)[index] << 16);
  return ((float *)row.data)[index];
}

DEVICE void put(Row row, int index, float value) {
  if (!row.data || !in_bounds(index, row.length)) return;
  if (row.is_bf16) {
    ((unsigned short *)row.data)[index] = (unsigned short)to_bf16(value);
  } else {
    ((float *)row.data)[index] = value;
  }
}

DEVICE int is_whole_quad(Row row, int first) {
  return first + 4 <= row.length && ((size_t)row.data & (row.is_bf16 ? 7 : 15)) == 0;
}

// `first` is a multiple of four. What lies past the row's end reads as zeros.
DEVICE Quad get4(Row row, int first) {
  Quad quad;
  if (!is_whole_quad(row, first)) {
    FOR_4(i) quad.at[i] = first + i < row.length ? get(row, first + i) : 0;
  } else if (row.is_bf16) {
    Bf16Quad bits = *(Bf16Quad *)address(row, first);
    quad.at[0] = __uint_as_float(bits.low << 16);
    quad.at[1] = __uint_as_float(bits.low & 0xffff0000u);
    quad.at[2] = __uint_as_float(bits.high << 16);
    quad.at[3] = __uint_as_float(bits.high & 0xffff0000u);
  } else {
    quad = *(Quad *)address(row, first);
  }
  return quad;
}

// `first` is a multiple of four. What lies past the row's end is not written.
DEVICE void put4(Row row, int first, Quad quad) {
  if (!is_whole_quad(row, first)) {
    FOR_4(i) if (first + i < row.length) put(row, first + i, quad.at[i]);
  } else if (row.is_bf16) {
    Bf16Quad bits = {to_bf16(quad.at[0]) | to_bf16(quad.at[1]) << 16,
                     to_bf16(quad.at[2]) | to_bf16(quad.at[3]) << 16};
    *(Bf16Quad *)address(row, first) = bits;
  } else {
    *(Quad *)address(row, first) = quad;
  }
}

DEVICE Quad get_own(Matrix matrix) { return get4(row_of(matrix, blockIdx.x), OWN_COLUMN); }

DEVICE void put_own(Matrix matrix, Quad quad) { put4(row_of(matrix, blockIdx.x), OWN_COLUMN, quad); }

DEVICE Quad zeros4(void) {
  Quad zeros = {{0, 0, 0, 0}};
  return zeros;
}

// Returns `a * x + b * y`.
DEVICE Quad mix4(float a, Quad x, float b, Quad y) {
  FOR_4(i) x.at[i] = a * x.at[i] + b * y.at[i];
  return x;
}

// Returns `sum + x * y`.
DEVICE Quad add_product4(Quad sum, Quad x, Quad y) {
  FOR_4(i) sum.at[i] += x.at[i] * y.at[i];
  return sum;
}

DEVICE float dot4(Quad x, Quad y) {
  float sum = 0;
  FOR_4(i) sum += x.at[i] * y.at[i];
  return sum;
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// A cap of 0 stands for none.
DEVICE float capped(float x, float cap) { return cap > 0 ? cap * tanhf(x / cap) : x; }

// Returns the derivative of `capped`, from its result.
DEVICE float cap_grad(float y, float cap) { return cap > 0 ? 1 - (y / cap) * (y / cap) : 1; }

DEVICE float merge(float a, float b, int is_max) { return is_max ? fmaxf(a, b) : a + b; }

DEVICE float warp_reduce(float value, int is_max) {
  UNROLL for (int mask = WARP / 2; mask > 0; mask /= 2) {
    value = merge(value, __shfl_xor_sync(0xffffffffu, value, mask), is_max);
  }
  return value;
}

// Every thread gets the same result. This is not always a barrier, as a block of one warp skips the waits.
DEVICE float block_reduce(float value, int is_max) {
  __shared__ float by_warp[MAX_THREADS / WARP];
  value = warp_reduce(value, is_max);
  if (THREADS == WARP) return value;
  __syncthreads();
  if (LANE == 0) by_warp[THREAD / WARP] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < THREADS / WARP; warp++) value = merge(value, by_warp[warp], is_max);
  return value;
}

DEVICE float warp_sum(float value) { return warp_reduce(value, 0); }
DEVICE float block_sum(float value) { return block_reduce(value, 0); }
DEVICE float block_max(float value) { return block_reduce(value, 1); }

// A sum of exponentials that is taken in one pass: `sum` adds up `exp(x - max)`.
typedef struct {
  float max, sum;
} ExpSum;

DEVICE ExpSum empty_exp_sum(void) {
  ExpSum empty = {LOWEST, 0};
  return empty;
}

DEVICE ExpSum add_exps(ExpSum total, Quad x) {
  float max = total.max;
  FOR_4(i) max = fmaxf(max, x.at[i]);
  total.sum *= expf(total.max - max);
  FOR_4(i) total.sum += expf(x.at[i] - max);
  total.max = max;
  return total;
}

// Returns the logarithm of the sum over all the threads of the block.
DEVICE float block_log_sum_exp(ExpSum own) {
  float max = block_max(own.max);
  return max + logf(block_sum(own.sum * expf(own.max - max)));
}
