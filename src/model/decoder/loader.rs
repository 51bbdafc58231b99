//! Reads base weights by name, and converts them to a back end's formats.

use anyhow::Result;
use candle_core::DType;

use crate::model::backend::{Backend, Precision};
use crate::model::config::{ModelConfig, Rope};
use crate::model::network::TensorSource;

/// Everything that a part of the decoder needs in order to load its weights.
pub struct WeightLoader<'a, B> {
    pub backend: &'a B,
    pub config: &'a ModelConfig,
    /// The distinct RoPEs of the layers.
    pub ropes: &'a [Rope],
    pub precision: Precision,
    pub source: TensorSource<'a>,
}

impl<B: Backend> WeightLoader<'_, B> {
    /// Loads an `[out_features, in_features]` matrix, in the loader's precision.
    pub fn load_weight(&self, name: &str) -> Result<B::Weight> {
        self.backend.pack_weight(&(self.source)(name)?, self.precision)
    }

    /// Loads the embedding or the LM head.
    pub fn load_embedding(&self, name: &str) -> Result<B::Weight> {
        self.backend.pack_weight(&(self.source)(name)?, self.precision.of_embeddings())
    }

    /// Loads a bias, as an f32 matrix with one row.
    pub fn load_vector(&self, name: &str) -> Result<B::Matrix> {
        self.backend.to_matrix(&(self.source)(name)?.unsqueeze(0)?)
    }

    /// Loads a norm's weight as `load_vector` does, and adds the model's offset to it.
    pub fn load_norm_weight(&self, name: &str) -> Result<B::Matrix> {
        let stored = (self.source)(name)?.to_dtype(DType::F32)?.unsqueeze(0)?;
        self.backend.to_matrix(&(stored + f64::from(self.config.norm_weight_offset))?)
    }
}
