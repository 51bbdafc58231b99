//! Writes a model as one GGUF file, which llama.cpp and Ollama load.
//!
//! candle writes the container. `architecture` and `vocabulary` give its metadata, and `tensors` the
//! names and layouts that llama.cpp expects. `modelfile` is for Ollama.

mod architecture;
mod modelfile;
mod tensors;
mod vocabulary;

use std::io::{BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use candle_core::Tensor;
use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::quantized::{GgmlDType, QTensor};

use self::architecture::Architecture;
pub use self::modelfile::modelfile;
use self::tensors::TensorLayout;
use super::files::ModelFiles;
use super::network::Network;
use super::{Device, Precision, StoredModel};

/// The entries of a file's metadata, in order.
type Metadata = Vec<(String, Value)>;

/// How the matrices are stored. Norms and biases are always f32.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Quantization {
    /// 8.5 bits for each weight
    #[value(name = "q8_0")]
    Q8,
    /// 4.5 bits for each weight, and 8.5 in the embedding and the LM head
    #[value(name = "q4_0")]
    Q4,
    /// 16 bits for each weight
    Bf16,
}

/// A model that llama.cpp can run, with the metadata that describes it there.
pub struct GgufModel<'a> {
    model: &'a StoredModel,
    architecture: Architecture,
    metadata: Metadata,
}

impl<'a> GgufModel<'a> {
    /// Fails, and says why, if llama.cpp would not compute what the model does.
    pub fn new(model: &'a StoredModel, files: &ModelFiles, name: &str) -> Result<Self> {
        let architecture = Architecture::of(files)?;
        let mut metadata = architecture.metadata(&model.config)?;
        metadata.push(("general.name".to_owned(), Value::String(name.to_owned())));
        metadata.extend(vocabulary::metadata(&model.tokenizer, model.config.vocab_size)?);
        Ok(Self { model, architecture, metadata })
    }

    /// Returns how llama.cpp may tokenize otherwise, if it is known to.
    pub fn caveat(&self) -> Option<&'static str> {
        let tokenizer = &self.model.tokenizer;
        (tokenizer.has_dummy_prefix && tokenizer.has_chat_template()).then_some(
            "with this kind of tokenizer, llama.cpp puts a space after each special token, so a chat may get other ids there",
        )
    }

    pub fn write(&self, path: &Path, quantization: Quantization) -> Result<()> {
        let config = &self.model.config;
        let mut tensors = vec![];
        if let Some(divisors) = architecture::rope_divisors(config) {
            let divisors = Tensor::new(divisors, &candle_core::Device::Cpu)?;
            tensors.push((
                "rope_freqs.weight".to_owned(),
                QTensor::quantize(&divisors, GgmlDType::F32)?,
            ));
        }
        for (name, _) in config.tensor_shapes() {
            let layout = TensorLayout::new(self.architecture, config, &name)?;
            let weight =
                layout.convert(&self.model.merged_weight(&name, candle_core::DType::F32)?)?;
            let dtype = quantization.dtype_of(&layout.name, weight.dims());
            tensors.push((layout.name, QTensor::quantize(&weight, dtype)?));
        }
        let (file_type, version) = (Value::U32(quantization.file_type()), Value::U32(2));
        let mut metadata: Vec<_> =
            self.metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
        metadata.extend([
            ("general.file_type", &file_type),
            ("general.quantization_version", &version),
        ]);
        let tensors: Vec<_> =
            tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let mut file = BufWriter::new(fs_err::File::create(path)?);
        gguf_file::write(&mut file, &metadata, &tensors)?;
        Ok(file.flush()?)
    }

    /// Loads the weights that `write` put in the file at `path`.
    pub fn read_back(
        &self,
        path: &Path,
        device: Device,
        precision: Precision,
    ) -> Result<Box<dyn Network>> {
        let mut file = BufReader::new(fs_err::File::open(path)?);
        let content = Content::read(&mut file)?;
        let file = Mutex::new(file);
        device.load(&self.model.config, precision, &|name: &str| {
            let layout = TensorLayout::new(self.architecture, &self.model.config, name)?;
            let cpu = candle_core::Device::Cpu;
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            layout.restore(&content.tensor(&mut *file, &layout.name, &cpu)?.dequantize(&cpu)?)
        })
    }
}

impl Quantization {
    /// Returns llama.cpp's number for a file that is mostly of this type.
    fn file_type(self) -> u32 {
        match self {
            Self::Q4 => 2,
            Self::Q8 => 7,
            Self::Bf16 => 32,
        }
    }

    fn dtype_of(self, name: &str, shape: &[usize]) -> GgmlDType {
        match (self, shape) {
            (_, [_]) => GgmlDType::F32,
            (Self::Bf16, _) => GgmlDType::BF16,
            (_, [_, width]) if !width.is_multiple_of(GgmlDType::Q8_0.block_size()) => {
                GgmlDType::F16
            }
            (Self::Q4, _) if name.starts_with("blk.") => GgmlDType::Q4_0,
            _ => GgmlDType::Q8_0,
        }
    }
}
