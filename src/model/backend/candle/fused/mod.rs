//! Each step as a launch of a kernel in `cuda/`, or as one product in cuBLAS.
//!
//! On a CUDA device the driver runs them. On the CPU, `emulator` runs the same source with the same
//! arguments and grids, so only `cuda.rs` is left untested by a machine without a card.

#![allow(unsafe_code)]

mod attention;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta_net;
mod emulated_blas;
mod emulator;
mod gemm;
mod launch;
mod logits;
mod matrix;
mod optimiser;
mod recurrent_layout;
mod rowwise;
#[cfg(test)]
mod tests;

use anyhow::Result;
use candle_core::{DType, Device};

use self::delta_net::FusedRecurrentCache;
pub use self::emulator::Emulator;
use super::DeviceMatrix;
use super::ops::TensorOps;
use crate::model::backend::Precision;
use crate::model::backend::recurrent::RecurrentCache;
use crate::model::config::DeltaNetConfig;

#[derive(Clone)]
pub struct FusedKernels {
    device: Device,
    /// The dtype of activations, and of the operands of every product.
    dtype: DType,
    executor: Executor,
}

/// What runs the kernels and the products.
#[derive(Clone)]
enum Executor {
    Emulator(Emulator),
    #[cfg(feature = "cuda")]
    Cuda(std::sync::Arc<cuda::CudaExecutor>),
}

impl FusedKernels {
    /// `device` is a CUDA device or the CPU.
    pub fn new(device: Device, precision: Precision) -> Result<Self> {
        match &device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                let executor = cuda::CudaExecutor::new(gpu)?;
                let dtype = activation_dtype(precision, executor.multiplies_bf16()?);
                Ok(Self { device, dtype, executor: Executor::Cuda(executor.into()) })
            }
            Device::Cpu => Ok(Self::emulated(Emulator::default(), precision)),
            other => anyhow::bail!("the kernels cannot run on {other:?}"),
        }
    }

    pub fn emulated(emulator: Emulator, precision: Precision) -> Self {
        let dtype = activation_dtype(precision, emulator.multiplies_bf16);
        Self { device: Device::Cpu, dtype, executor: Executor::Emulator(emulator) }
    }
}

/// A card that cannot multiply bf16, such as a T4, computes in f32 and still stores its weights and
/// its KV cache in bf16. f16 would be faster there, but overflows in Gemma and loses small gradients.
fn activation_dtype(precision: Precision, multiplies_bf16: bool) -> DType {
    if precision.rounds_activations() && multiplies_bf16 { DType::BF16 } else { DType::F32 }
}

impl TensorOps for FusedKernels {
    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<DeviceMatrix>> {
        Box::new(FusedRecurrentCache::new(self.clone(), config))
    }
}
