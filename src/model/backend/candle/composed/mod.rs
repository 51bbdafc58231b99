//! Each step in candle's own operations, with f32 activations. Metal runs these, as it cannot run
//! the kernels in `cuda/`. The tests run them on the CPU.

mod attention;
mod logits;
mod matrix;
mod optimiser;
mod recurrent;
mod rowwise;
mod sample;

use anyhow::Result;
use candle_core::{Device, Tensor};

use self::recurrent::RecurrentCacheOnHost;
use super::DeviceMatrix;
use super::ops::TensorOps;
use crate::model::backend::cpu::quantized::GROUP;
use crate::model::backend::recurrent::RecurrentCache;
use crate::model::config::DeltaNetConfig;

pub struct ComposedOps {
    device: Device,
    /// The Walsh-Hadamard transform of one group. Each smaller one is its top left corner.
    hadamard: Tensor,
}

impl ComposedOps {
    pub fn new(device: Device) -> Result<Self> {
        let sign =
            |index: usize| (-1f32).powi(((index / GROUP) & (index % GROUP)).count_ones() as i32);
        let hadamard =
            Tensor::from_iter((0..GROUP * GROUP).map(sign), &device)?.reshape((GROUP, GROUP))?;
        Ok(Self { device, hadamard })
    }
}

impl TensorOps for ComposedOps {
    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<DeviceMatrix>> {
        Box::new(RecurrentCacheOnHost::new(config, self.device.clone()))
    }
}

fn add_optional(x: Tensor, other: Option<&Tensor>) -> Result<Tensor> {
    match other {
        Some(other) => Ok(x.broadcast_add(other)?),
        None => Ok(x),
    }
}
