//! Gives the decoder its base weights by name, from files or from memory.

use anyhow::Result;
use candle_core::Tensor;

use super::safetensors::{SafetensorsReader, StoredRows};

/// Where a model's base weights come from. Any function from a name to a tensor is one.
pub trait WeightSource: Sync {
    fn tensor(&self, name: &str) -> Result<Tensor>;

    /// Returns a matrix of which a pass needs only a few rows.
    fn lookup_table(&self, name: &str) -> Result<LookupTable> {
        self.tensor(name).map(LookupTable::InMemory)
    }
}

/// A table with a row for each token.
pub enum LookupTable {
    InMemory(Tensor),
    OnDisk(StoredRows),
}

impl<F: Fn(&str) -> Result<Tensor> + Sync> WeightSource for F {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self(name)
    }
}

impl WeightSource for SafetensorsReader {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.read(name)
    }

    fn lookup_table(&self, name: &str) -> Result<LookupTable> {
        self.open_rows(name).map(LookupTable::OnDisk)
    }
}

impl LookupTable {
    pub fn rows(&self, tokens: &[u32]) -> Result<Tensor> {
        match self {
            Self::InMemory(table) => {
                Ok(table.index_select(&Tensor::new(tokens, table.device())?, 0)?)
            }
            Self::OnDisk(table) => table.read(tokens),
        }
    }
}
