//! Language models: their files, tokenizer, decoder, adapters and generation.

pub mod adapter;
mod backend;
mod batch;
pub mod classifier;
pub mod config;
mod decoder;
mod device;
pub mod files;
pub mod generate;
pub mod memory;
pub mod network;
pub mod pack;
mod prefix_tree;
pub mod safetensors;
pub mod score;
#[cfg(test)]
pub mod tests;
pub mod text;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use self::adapter::Adapter;
pub use self::backend::Precision;
use self::config::ModelConfig;
pub use self::device::Device;
use self::files::{ADAPTER_CONFIG, CONFIG, ModelFiles, WEIGHTS};
use self::network::Network;
use self::safetensors::{SafetensorsReader, Tensors};
use self::text::tokenizer::Tokenizer;

/// A model whose files have been checked, and whose base weights are still on disk.
pub struct StoredModel {
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub adapter: Option<Adapter>,
    checkpoint: SafetensorsReader,
}

/// A model that is ready to run.
pub struct Model {
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub network: Box<dyn Network>,
}

impl StoredModel {
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let config =
            ModelConfig::parse(&files::read_json(files.require(CONFIG)?)?).context(CONFIG)?;
        let shards = files.0.iter().filter(|(name, _)| files::is_base_weights(name));
        let checkpoint = SafetensorsReader::open(shards.map(|(_, path)| path.as_path()))?;
        checkpoint.check(&config)?;
        let tokenizer = Tokenizer::load(files)?;
        ensure!(
            tokenizer.vocab_size() <= config.vocab_size,
            "the tokenizer has {} tokens, but the model has embeddings for only {}",
            tokenizer.vocab_size(),
            config.vocab_size
        );
        let adapter =
            files.get(ADAPTER_CONFIG).map(|_| Adapter::read(files, &config)).transpose()?;
        Ok(Self { config, tokenizer, adapter, checkpoint })
    }

    pub fn load(self, device: Device, precision: Precision) -> Result<Model> {
        let mut network =
            device.load(&self.config, precision, &|name| self.checkpoint.read(name))?;
        if let Some(adapter) = &self.adapter {
            network.set_adapter(adapter)?;
        }
        Ok(Model { config: self.config, tokenizer: self.tokenizer, network })
    }

    /// Every weight in f32, with the adapter added in.
    pub fn merged_weights(&self) -> Result<Tensors> {
        let merge = |name: &str| -> Result<Tensor> {
            let base = self.checkpoint.read(name)?;
            match &self.adapter {
                Some(adapter) => adapter.merged(name, &base),
                None => Ok(base.to_dtype(DType::F32)?),
            }
        };
        self.config
            .tensor_shapes()
            .into_iter()
            .map(|(name, _)| Ok((name.clone(), merge(&name)?)))
            .collect()
    }
}

/// Such as `x86_64 AVX2`. CPUs of one kind give the same bytes.
pub fn cpu_description() -> String {
    format!("{} {}", std::env::consts::ARCH, backend::cpu::CpuBackend::fastest().name())
}

/// Writes f32 `weights` in place of those of `original`, with a config that says so.
pub fn write_weights(original: &ModelFiles, weights: &Tensors, folder: &Path) -> Result<()> {
    let mut config = original.json(CONFIG)?;
    for name in ["torch_dtype", "dtype"] {
        if let Some(dtype) = config.get_mut(name) {
            *dtype = "float32".into();
        }
    }
    fs_err::write(folder.join(CONFIG), format!("{config:#}\n"))?;
    safetensors::save(weights, &folder.join(WEIGHTS))
}
