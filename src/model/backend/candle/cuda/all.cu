// All the kernels. A file may use the functions of those before it.

#include "common.h"

#include "elementwise.cu"
#include "norm.cu"
#include "rope.cu"
#include "logits.cu"
#include "sample.cu"
#include "attention.cu"
#include "paged_attention.cu"
#include "dequantize.cu"
#include "adamw.cu"
#include "conv.cu"
#include "delta_rule.cu"
