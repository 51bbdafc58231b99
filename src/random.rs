//! Seeds from which all randomness is derived.
//!
//! Each use derives its own seed from its purpose, and no generator is carried from one use to the
//! next. No result therefore depends on the order in which work was scheduled.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// A 256-bit seed, from which independent seeds are derived for each purpose, step or prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seed([u8; 32]);

impl Seed {
    pub fn new(seed: u64) -> Self {
        Self(blake3::hash(&seed.to_le_bytes()).into())
    }

    /// Derives the seed for `purpose`. Changing a purpose changes the results that depend on it.
    pub fn derive(self, purpose: impl AsRef<[u8]>) -> Self {
        Self(blake3::keyed_hash(&self.0, purpose.as_ref()).into())
    }

    /// Derives the seed for one item of a sequence, such as a step or a sample.
    pub fn at(self, index: usize) -> Self {
        self.derive((index as u64).to_le_bytes())
    }

    pub fn rng(self) -> ChaCha8Rng {
        ChaCha8Rng::from_seed(self.0)
    }

    /// Returns the first 64 bits, for uses that take an integer.
    pub fn to_u64(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.0[i]))
    }
}
