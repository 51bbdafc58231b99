// Stands in for CUDA's driver and cuBLAS. It computes nothing, and counts what it is asked to do.
//
// A launch is a kernel, a product, a copy within the device or a fill. Its bytes are those of every
// buffer that it is given, once each. A gather therefore counts its whole table, and a buffer that
// is updated in place counts once. Memory that is downloaded reads as zeros.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CARD_BYTES (80ull << 30)
#define OUT_OF_MEMORY 2
#define MAX_PARAMETERS 32

typedef struct {
  uint64_t start, bytes;
  int is_freed;
} Allocation;

// The size in bytes of each of a kernel's parameters, as its PTX declares them.
typedef struct {
  int count, sizes[MAX_PARAMETERS];
} Function;

// This is `Matrix` of the kernels' `common.h`.
typedef struct {
  uint64_t data;
  int rows, columns, stride, is_bf16;
} Matrix;

static Allocation *allocations;
static size_t num_allocations;
static uint64_t next_address = 1ull << 44, live_bytes;
static uint64_t launches, device_bytes, uploads, uploaded_bytes, downloads, downloaded_bytes;

static uint64_t setting(const char *name, uint64_t otherwise) {
  return getenv(name) ? strtoull(getenv(name), 0, 10) : otherwise;
}

// Addresses are never reused, so the allocations are in their order.
static Allocation *allocation_at(uint64_t address) {
  size_t low = 0, high = num_allocations;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (allocations[middle].start + allocations[middle].bytes <= address) low = middle + 1;
    else high = middle;
  }
  return low < num_allocations && allocations[low].start <= address ? &allocations[low] : 0;
}

// Ends the run unless these bytes lie within one live allocation.
static void check_extent(uint64_t address, uint64_t bytes) {
  Allocation *own = allocation_at(address);
  if (own && !own->is_freed && address + bytes <= own->start + own->bytes) return;
  fprintf(stderr, "a launch was given memory that is not allocated\n");
  abort();
}

static int count_launch(uint64_t bytes) {
  launches++;
  device_bytes += bytes;
  return 0;
}

__attribute__((destructor)) static void write_counts(void) {
  FILE *file = fopen("counts.json", "w");
  fprintf(file, "[%lu, %lu, %lu, %lu, %lu, %lu]", launches, device_bytes, uploads, uploaded_bytes, downloads,
          downloaded_bytes);
  fclose(file);
}

int cuMemAllocAsync(uint64_t *address, size_t bytes) {
  if (live_bytes + bytes > CARD_BYTES || launches > setting("FULL_AFTER_LAUNCHES", UINT64_MAX)) return OUT_OF_MEMORY;
  if (num_allocations % 4096 == 0) allocations = realloc(allocations, (num_allocations + 4096) * sizeof *allocations);
  allocations[num_allocations++] = (Allocation){*address = next_address, bytes, 0};
  next_address += bytes / 256 * 256 + 512;
  live_bytes += bytes;
  return 0;
}

int cuMemFreeAsync(uint64_t address) {
  Allocation *own = allocation_at(address);
  if (own) own->is_freed = 1, live_bytes -= own->bytes;
  return 0;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = (*total_bytes = CARD_BYTES) - live_bytes;
  return 0;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t bytes) {
  uploads++, uploaded_bytes += bytes;
  return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes) {
  downloads++, downloaded_bytes += bytes;
  memset(to, 0, bytes);
  return 0;
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes) { return count_launch(2 * bytes); }

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t bytes) { return count_launch(bytes); }

int cuModuleLoadData(char **module, const char *ptx) { return !(*module = strdup(ptx)); }

// A parameter is declared as `.param .u64 name`, or as `.param .align 8 .b8 name[24]`.
int cuModuleGetFunction(Function **function, const char *ptx, const char *name) {
  char entry[256];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  const char *at = strstr(ptx, entry);
  if (!at) return 1;
  const char *end = strchr(at, ')');
  Function *own = *function = calloc(1, sizeof *own);
  while ((at = strstr(at + 1, ".param .")) && at < end) {
    own->sizes[own->count++] = at[8] == 'a' ? atoi(strchr(at, '[') + 1) : atoi(at + 9) / 8;
  }
  return 0;
}

static uint64_t matrix_bytes(const Matrix *matrix) {
  if (!matrix->data) return 0;
  uint64_t size = matrix->is_bf16 ? 2 : 4;
  check_extent(matrix->data, ((uint64_t)(matrix->rows - 1) * matrix->stride + matrix->columns) * size);
  return (matrix->stride ? matrix->rows : 1) * size * matrix->columns;
}

int cuLaunchKernel(Function *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream, void **arguments) {
  uint64_t bytes = 0;
  for (int index = 0; index < function->count; index++) {
    if (function->sizes[index] == sizeof(Matrix)) bytes += matrix_bytes(arguments[index]);
    if (function->sizes[index] != 8) continue;
    uint64_t address = *(uint64_t *)arguments[index];
    Allocation *own = allocation_at(address);
    if (own) bytes += own->start + own->bytes - address;
  }
  return count_launch(bytes);
}

// The operand is `batch` column-major matrices, each of which is stored transposed if `is_transposed`.
static uint64_t operand_bytes(uint64_t address, int type, int is_transposed, uint64_t rows, uint64_t columns,
                              uint64_t leading_dim, uint64_t batch_stride, int batch) {
  uint64_t size = type == 0 ? 4 : 2, height = is_transposed ? columns : rows, width = is_transposed ? rows : columns;
  check_extent(address, ((batch - 1) * batch_stride + (width - 1) * leading_dim + height) * size);
  return batch * rows * columns * size;
}

int cublasGemmStridedBatchedEx(void *handle, int transposes_a, int transposes_b, int m, int n, int k, float *alpha,
                               uint64_t a, int a_type, int lda, long long a_stride, uint64_t b, int b_type, int ldb,
                               long long b_stride, float *beta, uint64_t c, int c_type, int ldc, long long c_stride,
                               int batch) {
  return count_launch(operand_bytes(a, a_type, transposes_a, m, k, lda, a_stride, batch) +
                      operand_bytes(b, b_type, transposes_b, k, n, ldb, b_stride, batch) +
                      operand_bytes(c, c_type, 0, m, n, ldc, c_stride, batch) * (*beta == 0 ? 1 : 2));
}

// Attribute 75 is the major compute capability. All others, such as having memory pools, are 1.
int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == 75 ? setting("COMPUTE_CAPABILITY", 9) : 1;
  return 0;
}

int cuGetErrorString(int error, const char **text) { return !(*text = "an error of the stand-in driver"); }

// These write one result, which may be anything.
#define GIVES(name, type, value) int name(type *result) { return *result = value, 0; }
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDevicePrimaryCtxRetain, uint64_t, 1)
GIVES(cuCtxGetCurrent, uint64_t, 1)
GIVES(cuEventCreate, uint64_t, 1)
GIVES(cuDeviceGetMemPool, uint64_t, 1)
GIVES(cublasCreate_v2, uint64_t, 1)
GIVES(curandCreateGenerator, uint64_t, 1)

int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }
