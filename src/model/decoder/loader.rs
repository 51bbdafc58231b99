//! Reads base weights by name, and converts them to a back end's formats.

use anyhow::Result;

use crate::model::backend::{Backend, Precision};
use crate::model::config::ModelConfig;
use crate::model::network::TensorSource;

/// Everything that a part of the decoder needs in order to load its weights.
pub struct WeightLoader<'a, B> {
    pub backend: &'a B,
    pub config: &'a ModelConfig,
    pub precision: Precision,
    pub source: TensorSource<'a>,
}

impl<B: Backend> WeightLoader<'_, B> {
    /// Loads an `[out_features, in_features]` matrix, in the loader's precision.
    pub fn load_weight(&self, name: &str) -> Result<B::Weight> {
        self.backend.pack_weight(&(self.source)(name)?, self.precision)
    }

    /// Loads a bias or a norm weight, as an f32 matrix with one row.
    pub fn load_vector(&self, name: &str) -> Result<B::Matrix> {
        self.backend.to_matrix(&(self.source)(name)?.unsqueeze(0)?)
    }
}
