//! Randomness is derived from what it is for, never carried from one use to the next, so no result
//! depends on the order in which work was scheduled.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// A seed that can be narrowed to a purpose, a step or a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seed([u8; 32]);

impl Seed {
    pub fn new(seed: u64) -> Self {
        Self(blake3::hash(&seed.to_le_bytes()).into())
    }

    pub fn derive(self, purpose: impl AsRef<[u8]>) -> Self {
        Self(blake3::keyed_hash(&self.0, purpose.as_ref()).into())
    }

    pub fn at(self, index: usize) -> Self {
        self.derive((index as u64).to_le_bytes())
    }

    pub fn rng(self) -> ChaCha8Rng {
        ChaCha8Rng::from_seed(self.0)
    }

    pub fn bits(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.0[i]))
    }
}
