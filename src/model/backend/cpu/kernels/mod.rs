//! The CPU's kernels.
//!
//! | To add or change                                     | Go to                      |
//! |------------------------------------------------------|----------------------------|
//! | A norm, a softmax, or other work on a single row     | `rowwise`                  |
//! | An activation function, or the soft cap              | `activation`               |
//! | How a matrix product is blocked and threaded         | `gemm`                     |
//! | The GEMM's inner loop, or an instruction set for it  | `microkernel`              |
//! | How weights are laid out for the GEMM                | `packed_weight`, `panel`   |
//! | int8 and int4 weights, and their products            | `quantized`                |
//! | How both kinds of product use Intel's AMX            | `amx`                      |
//! | Attention, or the KV cache                           | `attention`                |
//! | Gated DeltaNet's convolution and delta rule          | `delta_net`                |
//! | Sampling                                             | `sample` and `candidates`  |
//!
//! A kernel must give the same bytes on any number of threads. In the forward pass, a row's result
//! must also not depend on the other rows of its batch.

pub mod activation;
mod amx;
pub mod attention;
pub mod candidates;
pub mod delta_net;
pub mod gemm;
pub mod microkernel;
pub mod packed_weight;
mod panel;
pub mod quantized;
pub mod rowwise;
pub mod sample;
