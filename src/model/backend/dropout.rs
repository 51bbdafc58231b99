//! The dropout mask that every back end computes in the same way.

/// A dropout mask that is computed from an element's row and column, and never stored.
///
/// Each row has a random `offset` and `multiplier`, and each column a random `value`. An element is
/// dropped if `fract(multiplier * value + offset) < rate`. This needs few random numbers: a whole
/// mask would take longer to make and send to a GPU than the training step does.
#[derive(Clone, Copy)]
pub struct DropoutMask {
    /// The probability that an element is dropped.
    pub rate: f32,
    pub seed: u64,
}

impl DropoutMask {
    /// Returns the row's `[offset, multiplier]`.
    #[inline(always)]
    pub fn row_coefficients(self, row: usize) -> [f32; 2] {
        [self.uniform(3 * row), self.uniform(3 * row + 1) * 1024.0]
    }

    /// Returns each column's `value`.
    pub fn column_values(self, columns: usize) -> Vec<f32> {
        (0..columns).map(|column| self.uniform(3 * column + 2)).collect()
    }

    /// Returns the factor for kept elements that leaves the mean unchanged.
    pub fn keep_scale(self) -> f32 {
        (1.0 - self.rate).recip()
    }

    /// Hashes `index` to a number from 0 to 1, with the output function of SplitMix64.
    #[inline(always)]
    fn uniform(self, index: usize) -> f32 {
        let mut bits = self.seed.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 40) as f32 / (1 << 24) as f32
    }
}
