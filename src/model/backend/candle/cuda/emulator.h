// Lets a C compiler build the kernels for the host. `fused/emulator.rs` runs each thread of a block
// as a fibre, and switches between them at barriers and shuffles.

#include <math.h>
#include <stddef.h>
#include <string.h>

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#define ALIGNED(bytes) __declspec(align(bytes))
#else
#define THREAD_LOCAL _Thread_local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#endif

// AddressSanitizer does not guard thread-local arrays, so its build runs one launch at a time.
#ifdef SANITIZED
#define __shared__ static
#else
#define __shared__ static THREAD_LOCAL
#endif

#define KERNEL static void
#define DEVICE static inline
#define UNROLL

enum { AT_BARRIER = 1, AT_SHUFFLE = 2 };

typedef struct {
  int x, y;
} Index;

// This must have the layout of `EmulatedThread` in `fused/emulator.rs`.
typedef struct {
  Index thread_index, block_index, block_size, grid_size;
  int kernel;
  void **arguments;
  // A warp's shuffles take turns between two rows, so that each needs only one switch.
  float (*exchange)[32];
  int exchange_row;
  int is_out_of_bounds;
  void (*pause)(const void *fibre, int reason);
  const void *fibre;
} Thread;

static THREAD_LOCAL Thread *current;

#define threadIdx (current->thread_index)
#define blockIdx (current->block_index)
#define blockDim (current->block_size)
#define gridDim (current->grid_size)

static inline void pause_thread(int reason) {
  Thread *self = current;
  self->pause(self->fibre, reason);
  current = self;
}

static inline void __syncthreads(void) { pause_thread(AT_BARRIER); }

static inline float __shfl_xor_sync(unsigned lanes, float value, int mask) {
  (void)lanes;
  float *row = current->exchange[current->exchange_row ^= 1];
  row[threadIdx.x % 32] = value;
  pause_thread(AT_SHUFFLE);
  return row[threadIdx.x % 32 ^ mask];
}

static inline unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// An access outside a matrix is skipped, and fails the launch.
static inline int in_bounds(int index, int length) {
  int is_inside = index >= 0 && index < length;
  current->is_out_of_bounds |= !is_inside;
  return is_inside;
}
