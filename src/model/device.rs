//! Where a model runs.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use candle_core::utils::{cuda_is_available, metal_is_available};

use super::backend::Precision;
use super::backend::candle::CandleBackend;
use super::backend::cpu::CpuBackend;
use super::config::ModelConfig;
use super::decoder::Decoder;
use super::network::{Network, TensorSource};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// A GPU if this build and this machine have one, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// The CPU through candle's own operations: the code that a GPU runs.
    Portable,
    Cuda(usize),
    Metal,
}

thread_local! {
    /// A stage's tensors must share one handle, and CUDA orders its work per thread.
    static OPENED: RefCell<Vec<(Device, candle_core::Device)>> = const { RefCell::new(vec![]) };
}

impl Device {
    /// The GPUs that it stands for.
    pub fn gpus(self) -> Vec<Self> {
        match self {
            Self::Auto if metal_is_available() => vec![Self::Metal],
            Self::Auto => (0..cuda_count()).map(Self::Cuda).collect(),
            Self::Cpu | Self::Portable => vec![],
            gpu => vec![gpu],
        }
    }

    /// `None` for tunegraph's own kernels on the CPU.
    pub fn candle(self) -> Result<Option<candle_core::Device>> {
        let Some(&gpu) = self.gpus().first() else {
            return Ok((self == Self::Portable).then_some(candle_core::Device::Cpu));
        };
        OPENED.with_borrow_mut(|opened| {
            if let Some((_, device)) = opened.iter().find(|(own, _)| *own == gpu) {
                return Ok(Some(device.clone()));
            }
            let device = match gpu {
                Self::Cuda(index) => candle_core::Device::new_cuda(index),
                _ => candle_core::Device::new_metal(0),
            };
            let device = device.with_context(|| {
                format!("could not open {gpu}; use another --device, such as cpu")
            })?;
            opened.push((gpu, device.clone()));
            Ok(Some(device))
        })
    }

    /// Of its own memory, where that can be told.
    pub fn free_bytes(self) -> Option<u64> {
        free_bytes(&self.candle().ok()?.unwrap_or(candle_core::Device::Cpu))
    }

    pub fn load(
        self,
        config: &ModelConfig,
        precision: Precision,
        source: TensorSource,
    ) -> Result<Box<dyn Network>> {
        Ok(match self.candle()? {
            Some(device) => {
                Box::new(Decoder::load(CandleBackend::new(device), config, precision, source)?)
            }
            None => Box::new(Decoder::load(CpuBackend::fastest(), config, precision, source)?),
        })
    }
}

pub(super) fn free_bytes(device: &candle_core::Device) -> Option<u64> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) => {
            Some(gpu.cuda_stream().context().mem_get_info().ok()?.0 as u64)
        }
        // Apple's GPUs share main memory.
        _ => super::memory::available(),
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
        let gpu = match name {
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
        match gpu {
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
