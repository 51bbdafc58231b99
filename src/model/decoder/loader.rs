//! Reads base weights by name, and converts them to a back end's formats.

use anyhow::Result;
use candle_core::{DType, Tensor};

use crate::model::backend::{Backend, Precision};
use crate::model::config::{ModelConfig, NormSpec, Rope};
use crate::model::weight_source::WeightSource;

/// Everything that a part of the decoder needs in order to load its weights.
pub struct WeightLoader<'a, B> {
    pub backend: &'a B,
    pub config: &'a ModelConfig,
    /// The distinct RoPEs of the layers.
    pub ropes: &'a [Rope],
    pub precision: Precision,
    pub source: &'a dyn WeightSource,
}

impl<B: Backend> WeightLoader<'_, B> {
    /// Loads the `[out_features, in_features]` matrices of projections that read one input.
    pub fn load_weights(&self, names: impl Iterator<Item = String>) -> Result<Vec<B::Weight>> {
        self.backend.pack_weights(&self.read_each(names)?, self.precision)
    }

    /// Loads the embedding or the LM head.
    pub fn load_embedding(&self, name: &str) -> Result<B::Weight> {
        self.backend.pack_weight(&self.source.tensor(name)?, self.precision.of_embeddings())
    }

    /// Loads vectors, such as biases, end to end as an f32 matrix with one row.
    pub fn load_vectors(&self, names: impl IntoIterator<Item = String>) -> Result<B::Matrix> {
        self.backend.to_matrix(&Tensor::cat(&self.read_each(names)?, 0)?.unsqueeze(0)?)
    }

    /// Loads a norm's weight as one row, and adds its offset to it.
    pub fn load_norm_weight(&self, spec: &NormSpec) -> Result<B::Matrix> {
        let stored = self.source.tensor(&spec.name)?.to_dtype(DType::F32)?.unsqueeze(0)?;
        self.backend.to_matrix(&(stored + f64::from(spec.offset))?)
    }

    fn read_each(&self, names: impl IntoIterator<Item = String>) -> Result<Vec<Tensor>> {
        names.into_iter().map(|name| self.source.tensor(&name)).collect()
    }
}
