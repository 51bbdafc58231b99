//! What the CPU kernels are built on: buffers, threads and instruction sets. No arithmetic is here.

pub mod buffer;
pub mod isa;
pub mod matrix;
pub mod threads;
