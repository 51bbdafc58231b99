//! Holds the model's tests, and the tiny models and helpers that the trainers' tests also use.

mod config;
mod families;
pub mod family_configs;
mod generation;
mod gradients;
mod kernels;
mod logits;
mod sampling;
mod text;
#[path = "../../../tests/common/tiny.rs"]
mod tiny;

use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use rand::Rng;
use tempfile::TempDir;

use super::adapter::LoraAdapter;
use super::backend::candle::CandleBackend;
use super::backend::candle::composed::ComposedOps;
use super::backend::candle::fused::{Emulator, FusedKernels};
use super::backend::cpu::CpuBackend;
use super::decoder::Decoder;
use super::files::ModelFiles;
use super::network::Network;
use super::pack::{PackLimits, TokenSequence};
use super::safetensors::Tensors;
use super::{Device, Model, Precision, StoredModel, TensorOps};
use crate::random::Seed;

/// A tiny model with random weights, stored in a temporary folder.
pub struct TinyModel(TempDir);

impl TinyModel {
    pub fn new(family: &str) -> Self {
        let folder = TempDir::new().unwrap();
        tiny::write(folder.path(), &tiny::config(family));
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn stored(&self) -> StoredModel {
        open_model(&[self.folder()])
    }

    pub fn model(&self) -> Model {
        self.stored().load(test_device(), Precision::Bf16).unwrap()
    }

    /// Loads the model on tunegraph's own CPU kernels, which alone promise byte-identical results.
    fn cpu_model(&self) -> Model {
        self.stored().load(Device::Cpu, Precision::Bf16).unwrap()
    }

    /// Returns an adapter on every projection. Its B is not zero, so it changes the model.
    pub fn adapter(&self) -> LoraAdapter {
        let mut adapter = LoraAdapter::new(
            &self.stored().config,
            3,
            6.0,
            &["all-linear".to_owned()],
            Seed::new(0),
        )
        .unwrap();
        for (name, tensor) in &mut adapter.tensors {
            *tensor = (random_tensor(name, tensor.dims()) * 0.1).unwrap();
        }
        adapter
    }

    /// Loads the model in f32 on an emulated card, where any larger allocation fails.
    pub fn on_small_card(&self, max_allocation_bytes: usize) -> Box<dyn Network> {
        let kernels = FusedKernels::emulated(
            Emulator { max_allocation_bytes, ..Emulator::default() },
            Precision::F32,
        );
        let StoredModel { config, base_weights, .. } = self.stored();
        Box::new(
            Decoder::load(
                CandleBackend::new(Arc::new(kernels)),
                &config,
                Precision::F32,
                &base_weights,
            )
            .unwrap(),
        )
    }

    /// Loads `weights` on candle's own operations, on the emulated kernels, on a GPU if there is one,
    /// and on each instruction set of this CPU.
    fn networks(&self, weights: &Tensors, precision: Precision) -> Vec<Box<dyn Network>> {
        let config = self.stored().config;
        let source = |name: &str| Ok(weights[name].clone());
        let devices =
            [Device::Portable, Device::Auto].map(|device| device.tensor_ops(precision).unwrap());
        let mut networks: Vec<Box<dyn Network>> = vec![];
        for ops in [composed_ops()].into_iter().chain(devices.into_iter().flatten()) {
            networks.push(Box::new(
                Decoder::load(CandleBackend::new(ops), &config, precision, &source).unwrap(),
            ));
        }
        for cpu in CpuBackend::all_supported() {
            networks.push(Box::new(Decoder::load(cpu, &config, precision, &source).unwrap()));
        }
        networks
    }

    fn f32_networks(&self) -> Vec<Box<dyn Network>> {
        self.networks(&self.stored().merged_weights().unwrap(), Precision::F32)
    }
}

/// Returns the steps that Metal runs, on the CPU.
fn composed_ops() -> Arc<dyn TensorOps> {
    Arc::new(ComposedOps::new(candle_core::Device::Cpu).unwrap())
}

/// Returns every way in which a device runs its steps: the emulated kernels with their threads in both
/// orders, those of a card without bf16, those of a GPU if there is one, and candle's own operations.
pub fn device_ops(precision: Precision) -> Vec<Arc<dyn TensorOps>> {
    let usual = Emulator::default();
    let mut emulators = vec![usual, Emulator { is_reversed: true, ..usual }];
    emulators.extend(
        precision.rounds_activations().then_some(Emulator { multiplies_bf16: false, ..usual }),
    );
    let emulated = emulators
        .into_iter()
        .map(|emulator| Arc::new(FusedKernels::emulated(emulator, precision)) as _);
    emulated.chain(Device::Auto.tensor_ops(precision).unwrap()).chain([composed_ops()]).collect()
}

/// Returns the device that `TUNEGRAPH_DEVICE` names, or the CPU, so that the tests can run on any
/// device.
pub fn test_device() -> Device {
    std::env::var("TUNEGRAPH_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap())
}

/// Returns a precision at which decoding and a full pass agree closely on `test_device`. With a GPU's
/// bf16 activations they round differently.
pub fn exact_precision() -> Precision {
    if test_device() == Device::Cpu { Precision::Bf16 } else { Precision::F32 }
}

/// Opens the model that the files of these folders make together.
pub fn open_model(folders: &[&Path]) -> StoredModel {
    StoredModel::open(&files_in(folders)).unwrap()
}

pub fn files_in(folders: &[&Path]) -> ModelFiles {
    let entries =
        folders.iter().flat_map(|folder| std::fs::read_dir(folder).unwrap()).map(Result::unwrap);
    let files = entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path()));
    ModelFiles(files.collect())
}

/// Returns a tensor that is uniform from -1 to 1, and is seeded by `name`.
pub fn random_tensor(name: &str, shape: &[usize]) -> Tensor {
    let mut rng = Seed::new(0).derive(name).rng();
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-1.0..1.0f32));
    Tensor::from_iter(values, &candle_core::Device::Cpu).unwrap().reshape(shape).unwrap()
}

/// Returns random tokens of the tiny vocabulary, none of which is a special token.
pub fn random_tokens(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = Seed::new(seed).rng();
    (0..length).map(|_| rng.random_range(4..100)).collect()
}

/// Returns a sequence whose targets are the tokens of `completion`.
pub fn completion_sequence(prompt: &[u32], completion: &[u32]) -> TokenSequence {
    let mut sequence = TokenSequence::default();
    sequence.push(prompt, false);
    sequence.push(completion, true);
    sequence
}

pub fn flat_values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// Asserts that no value is off by more than `tolerance` times the largest expected magnitude.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * largest,
            "value {index} is {actual}, not {expected}"
        );
    }
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}
