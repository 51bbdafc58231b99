//! Parses `--device`, and loads a model on the back end that it stands for.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::utils::{cuda_is_available, metal_is_available};

use super::backend::Precision;
use super::backend::candle::ops::TensorOps;
use super::backend::candle::{CandleBackend, tensor_ops};
use super::backend::cpu::CpuBackend;
use super::backend::free_memory::device_free_bytes;
use super::config::ModelConfig;
use super::decoder::Decoder;
use super::network::Network;
use super::weight_source::WeightSource;

/// Where a model runs, as the user names it in `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// A GPU if this build and this machine have one, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU, with tunegraph's own kernels.
    Cpu,
    /// The CPU, emulating the kernels that a CUDA card runs.
    Portable,
    Cuda(usize),
    Metal,
}

thread_local! {
    /// The GPUs that this thread has opened. A stage's tensors must share one handle, and each thread
    /// has its own because CUDA orders work per thread.
    static OPEN_GPUS: RefCell<Vec<OpenGpu>> = const { RefCell::new(vec![]) };
}

/// A GPU, and candle's handle to it.
struct OpenGpu {
    gpu: Device,
    handle: candle_core::Device,
}

impl Device {
    /// Returns the GPUs that this device stands for: all of them for `Auto`, and none for a CPU.
    pub fn gpus(self) -> Vec<Self> {
        match self {
            Self::Auto if metal_is_available() => vec![Self::Metal],
            Self::Auto => (0..cuda_count()).map(Self::Cuda).collect(),
            Self::Cpu | Self::Portable => vec![],
            gpu => vec![gpu],
        }
    }

    /// Opens the device in candle. Returns `None` if models run on `CpuBackend` instead.
    pub fn open_in_candle(self) -> Result<Option<candle_core::Device>> {
        let Some(&gpu) = self.gpus().first() else {
            return Ok((self == Self::Portable).then_some(candle_core::Device::Cpu));
        };
        OPEN_GPUS.with_borrow_mut(|open_gpus| {
            if let Some(open) = open_gpus.iter().find(|open| open.gpu == gpu) {
                return Ok(Some(open.handle.clone()));
            }
            let handle = match gpu {
                Self::Cuda(index) => candle_core::Device::new_cuda(index),
                _ => candle_core::Device::new_metal(0),
            };
            let handle = handle.with_context(|| {
                format!("could not open {gpu}; use another --device, such as cpu")
            })?;
            open_gpus.push(OpenGpu { gpu, handle: handle.clone() });
            Ok(Some(handle))
        })
    }

    /// Returns the steps that run on this device, or `None` if models run on `CpuBackend` instead.
    pub fn tensor_ops(self, precision: Precision) -> Result<Option<Arc<dyn TensorOps>>> {
        self.open_in_candle()?.map(|device| tensor_ops(device, precision)).transpose()
    }

    /// Returns the device's free memory, or `None` if it cannot be opened or does not report it.
    pub fn free_bytes(self) -> Option<u64> {
        device_free_bytes(&self.open_in_candle().ok()?.unwrap_or(candle_core::Device::Cpu))
    }

    /// Builds the decoder on this device, from the tensors that `source` gives by name.
    pub fn load(
        self,
        config: &ModelConfig,
        precision: Precision,
        source: &dyn WeightSource,
    ) -> Result<Box<dyn Network>> {
        let Some(ops) = self.tensor_ops(precision)? else {
            return Ok(Box::new(Decoder::load(CpuBackend::fastest(), config, precision, source)?));
        };
        let decoder = Decoder::load(CandleBackend::new(ops.clone()), config, precision, source)?;
        // Another thread may use the weights, and CUDA orders work only within a thread.
        ops.device().synchronize()?;
        Ok(Box::new(decoder))
    }
}

fn cuda_count() -> usize {
    #[cfg(feature = "cuda")]
    return candle_core::cuda::cudarc::driver::CudaContext::device_count()
        .map_or(0, |count| count as usize);
    #[cfg(not(feature = "cuda"))]
    0
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let cuda_index = match name {
            "auto" => return Ok(Self::Auto),
            "cpu" => return Ok(Self::Cpu),
            "portable" => return Ok(Self::Portable),
            "metal" if metal_is_available() => return Ok(Self::Metal),
            "metal" => {
                return Err(
                    "this build has no Metal; on a Mac, get one with `cargo install --path . --features metal`",
                );
            }
            "cuda" => Some(0),
            _ => name.strip_prefix("cuda:").and_then(|index| index.parse().ok()),
        };
        match cuda_index {
            Some(index) if cuda_is_available() => Ok(Self::Cuda(index)),
            Some(_) => {
                Err("this build has no CUDA; get one with `cargo install --path . --features cuda`")
            }
            None => Err("choose from auto, cpu, cuda:N, metal and portable"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cuda(index) => write!(out, "cuda:{index}"),
            other => out.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}
