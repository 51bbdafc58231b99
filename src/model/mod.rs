//! Loads language models, and runs them for scoring, training and generation.
//!
//! - `config` describes a model layer by layer, and `families` fills that in for each architecture.
//! - `files`, `safetensors` and `adapter` read a Hugging Face folder.
//! - `text` turns text into tokens, which `pack` and `batch` lay out for the decoder.
//! - `decoder` is the forward and backward pass, written in the operations of `backend`.
//! - `network` is the decoder's interface, on which `score`, `likelihood` and `generate` are built.
//! - `gguf` writes a model for llama.cpp, and `fidelity` measures what rounding did to it.

pub mod adapter;
mod backend;
mod batch;
pub mod classifier;
pub mod config;
mod decoder;
mod device;
mod distilbert;
mod families;
pub mod fidelity;
pub mod files;
pub mod generate;
pub mod gguf;
pub mod likelihood;
pub mod memory;
pub mod network;
pub mod pack;
mod prefix_tree;
pub mod safetensors;
pub mod score;
#[cfg(test)]
pub mod tests;
pub mod text;
mod weight_source;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use self::adapter::LoraAdapter;
pub use self::backend::candle::ops::{AdamStepScalars, TensorOps};
pub use self::backend::{OutOfDeviceMemory, Precision};
use self::config::{LM_HEAD, ModelConfig, NESTED_TEXT_MODEL};
pub use self::device::Device;
use self::files::{ADAPTER_CONFIG, CONFIG, ModelFiles, WEIGHTS};
use self::network::Network;
use self::safetensors::{SafetensorsReader, Tensors};
use self::text::tokenizer::Tokenizer;

/// A model whose files have been checked, and whose base weights are still on disk.
pub struct StoredModel {
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub adapter: Option<LoraAdapter>,
    base_weights: SafetensorsReader,
}

/// A model whose weights are loaded on a device, ready to run.
pub struct Model {
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub network: Box<dyn Network>,
}

impl Model {
    fn kv_bytes_per_token(&self) -> usize {
        memory::kv_bytes_per_token(&self.config, self.network.precision()).max(1)
    }

    /// Returns how many tokens' keys and values fit in the memory that generation may use.
    fn max_kv_tokens(&self) -> usize {
        self.network.max_cache_bytes() / self.kv_bytes_per_token()
    }

    /// Returns how many tokens' keys and values take the memory of one slot's recurrent states.
    /// It is 0 if the model has no such states.
    fn kv_tokens_per_state(&self) -> usize {
        self.config.recurrent_state_bytes().div_ceil(self.kv_bytes_per_token())
    }
}

impl StoredModel {
    /// Reads the config, the tokenizer and any adapter, and checks that they fit the weights.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let config = read_config(files)?;
        let base_weights = SafetensorsReader::open(files.base_weight_shards())?
            .renamed(|name| config.tensor_name(name));
        check_weight_shapes(&base_weights, &config)?;
        let mut tokenizer = Tokenizer::load(files)?;
        tokenizer.limit_vocab(config.vocab_size)?;
        let adapter =
            files.get(ADAPTER_CONFIG).map(|_| LoraAdapter::read(files, &config)).transpose()?;
        Ok(Self { config, tokenizer, adapter, base_weights })
    }

    /// Fails if the config ties the LM head to the embedding, and the weights hold another. Releases
    /// of transformers differ in which they use.
    pub fn check_tied_head(&self) -> Result<()> {
        if !self.config.tie_word_embeddings || self.base_weights.shape(LM_HEAD).is_err() {
            return Ok(());
        }
        let head = self.base_weights.read(LM_HEAD)?;
        let embedding =
            self.base_weights.read(&self.config.embedding_name())?.to_dtype(head.dtype())?;
        ensure!(
            head.shape() == embedding.shape()
                && head.ne(&embedding)?.max_all()?.to_scalar::<u8>()? == 0,
            "{CONFIG} has `tie_word_embeddings: true`, but the weights have an `{LM_HEAD}` that differs \
             from the embedding; set it to false to use that head"
        );
        Ok(())
    }

    /// Reads the base weights onto `device`, and attaches any adapter.
    pub fn load(self, device: Device, precision: Precision) -> Result<Model> {
        let base = self.load_base(device, precision)?;
        self.on_base(base)
    }

    pub fn load_base(&self, device: Device, precision: Precision) -> Result<Box<dyn Network>> {
        device.load(&self.config, precision, &self.base_weights)
    }

    /// Attaches any adapter to `network`, which must hold this model's base weights and no adapter.
    pub fn on_base(self, mut network: Box<dyn Network>) -> Result<Model> {
        if let Some(adapter) = &self.adapter {
            network.set_adapter(adapter)?;
        }
        Ok(Model { config: self.config, tokenizer: self.tokenizer, network })
    }

    /// Returns one weight with any adapter merged into it.
    pub fn merged_weight(&self, name: &str, dtype: DType) -> Result<Tensor> {
        let mut weight = self.base_weights.read(name)?;
        if let Some(adapter) = &self.adapter {
            weight = adapter.merge_into(name, weight)?;
        }
        Ok(weight.to_dtype(dtype)?)
    }

    /// Returns every weight in f32, with any adapter merged into it.
    pub fn merged_weights(&self) -> Result<Tensors> {
        self.merged_weights_as(DType::F32)
    }

    pub fn merged_weights_as(&self, dtype: DType) -> Result<Tensors> {
        let merge = |name: String| Ok((name.clone(), self.merged_weight(&name, dtype)?));
        self.config.tensor_shapes().into_iter().map(|(name, _)| merge(name)).collect()
    }
}

/// Reads the model's `config.json`.
pub fn read_config(files: &ModelFiles) -> Result<ModelConfig> {
    families::describe(&files::read_json(files.require(CONFIG)?)?).context(CONFIG)
}

/// Fails unless `weights` has every tensor that `config` calls for, in the right shape.
fn check_weight_shapes(weights: &SafetensorsReader, config: &ModelConfig) -> Result<()> {
    for (name, expected) in config.tensor_shapes() {
        let actual = weights.shape(&name)?;
        ensure!(
            actual == expected,
            "`{name}` has shape {actual:?}, but config.json says {expected:?}"
        );
    }
    Ok(())
}

/// Returns this CPU's architecture and instruction set, such as `x86_64 AVX2`.
/// CPUs with the same description compute byte-identical results.
pub fn cpu_description() -> String {
    format!(
        "{} {}",
        std::env::consts::ARCH,
        backend::cpu::CpuBackend::fastest().instruction_set_name()
    )
}

/// Writes `weights`, all f32 or all bf16, to `folder`, with a copy of the config of `original` that
/// names their dtype.
pub fn write_weights(original: &ModelFiles, weights: &Tensors, folder: &Path) -> Result<()> {
    let mut config = original.json(CONFIG)?;
    let is_bf16 = weights.values().any(|weight| weight.dtype() == DType::BF16);
    for name in ["torch_dtype", "dtype"] {
        if let Some(dtype) = config.get_mut(name) {
            *dtype = if is_bf16 { "bfloat16" } else { "float32" }.into();
        }
    }
    fs_err::write(folder.join(CONFIG), format!("{config:#}\n"))?;
    safetensors::save(&as_checkpoint(original, weights)?, &folder.join(WEIGHTS))
}

/// Returns `weights` under the names that `original` stores them by. A multimodal checkpoint also
/// keeps the tensors that are outside its text model, so that it stays whole.
fn as_checkpoint(original: &ModelFiles, weights: &Tensors) -> Result<Tensors> {
    let config = read_config(original)?;
    let is_multimodal = config.root_module == NESTED_TEXT_MODEL;
    let stored = SafetensorsReader::open(original.base_weight_shards())?;
    let mut tensors = Tensors::new();
    for stored_name in stored.names() {
        let name = config.tensor_name(stored_name);
        if let Some(weight) = weights.get(&name) {
            tensors.insert(stored_name.to_owned(), weight.clone());
        } else if is_multimodal && name != LM_HEAD {
            tensors.insert(stored_name.to_owned(), stored.read(stored_name)?);
        }
    }
    Ok(tensors)
}
