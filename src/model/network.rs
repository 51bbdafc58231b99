//! The decoder as the rest of the program sees it, whichever back end runs it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::adapter::Adapter;
use super::backend::{Limits, Precision};
use super::batch::Batch;
use super::checkpoint::Tensors;
use super::config::Config;
use super::cpu::Cpu;
use super::decoder::Decoder;
use super::pack::{Pack, Target};
use super::portable::Portable;
use crate::random::Seed;

pub trait Network: Send + Sync {
    fn limits(&self) -> Limits;
    /// Replaces the adapter, and leaves the base weights where they are.
    fn adapt(&mut self, adapter: &Adapter) -> Result<()>;
    /// Tells `visit` of each target, with its log-probability and the state that predicted it.
    fn score(
        &self,
        pack: &Pack,
        temperature: f32,
        visit: &mut dyn FnMut(&Target, f32, &[f32]),
    ) -> Result<()>;
    /// The logits that the output layer gives for rows of such states.
    fn logits(&self, states: &Tensor) -> Result<Tensor>;
    /// Adds the gradient of a loss to `gradients`, and returns each target's log-probability.
    fn learn(&self, pack: &Pack, learning: &Learning, gradients: &mut Tensors) -> Result<Vec<f32>>;
    /// An empty key and value cache, to decode with.
    fn session(&self) -> Box<dyn Session + '_>;
}

pub trait Session {
    /// Reads `batch`, and gives `visit` the logits of `rows` with the distance between two rows.
    fn step(
        &mut self,
        batch: &Batch,
        rows: &[usize],
        visit: &mut dyn FnMut(&[f32], usize),
    ) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Learning<'a> {
    /// Whether the base weights learn. The adapter's always do.
    pub all_weights: bool,
    pub dropout: Option<Dropout>,
    pub loss: Loss<'a>,
}

/// A loss, known by its derivatives. Probabilities are those of the logits over `temperature`.
#[derive(Clone, Copy)]
pub struct Loss<'a> {
    pub temperature: f32,
    /// The derivative by a target's log-probability, given that log-probability.
    pub slope: &'a dyn Fn(&Target, f32) -> f32,
    pub whole: Option<WholeLoss<'a>>,
}

/// A further term that reads some targets' whole distributions, and gives its gradient by their logits.
/// It must be the same for targets that share a row.
pub type WholeLoss<'a> = &'a dyn Fn(&[Target], &Tensor) -> Result<Tensor>;

/// Dropout on the input of each LoRA pair.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub rate: f32,
    pub seed: Seed,
}

pub type TensorSource<'a> = &'a (dyn Fn(&str) -> Result<Tensor> + Sync);

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// The first GPU if this build and this machine have one, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// The CPU through candle's own operations: the code that a GPU runs.
    Portable,
    Cuda(usize),
}

impl Device {
    pub fn load(
        self,
        config: &Config,
        precision: Precision,
        source: TensorSource,
    ) -> Result<Box<dyn Network>> {
        let device = match self {
            Self::Auto => candle_core::Device::new_cuda(0).ok(),
            Self::Cpu => None,
            Self::Portable => Some(candle_core::Device::Cpu),
            Self::Cuda(index) => Some(
                candle_core::Device::new_cuda(index)
                    .with_context(|| format!("could not open {self}"))?,
            ),
        };
        Ok(match device {
            Some(device) => {
                Box::new(Decoder::load(Portable::new(device), config, precision, source)?)
            }
            None => Box::new(Decoder::load(Cpu::fastest(), config, precision, source)?),
        })
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let gpu = match name {
            "auto" => return Ok(Self::Auto),
            "cpu" => return Ok(Self::Cpu),
            "portable" => return Ok(Self::Portable),
            "cuda" => Some(0),
            _ => name.strip_prefix("cuda:").and_then(|index| index.parse().ok()),
        };
        match gpu {
            Some(index) if cfg!(feature = "cuda") => Ok(Self::Cuda(index)),
            Some(_) => {
                Err("this build has no CUDA; get one with `cargo install --path . --features cuda`")
            }
            None => Err("choose from auto, cpu, cuda:N and portable"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(out, "auto"),
            Self::Cpu => write!(out, "cpu"),
            Self::Portable => write!(out, "portable"),
            Self::Cuda(index) => write!(out, "cuda:{index}"),
        }
    }
}
