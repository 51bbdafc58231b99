//! The dropout mask that every back end computes in the same way.

/// A dropout mask that is computed from an element's row and column, and never stored.
#[derive(Clone, Copy)]
pub struct DropoutMask {
    /// The probability that an element is dropped.
    pub rate: f32,
    pub seed: u64,
}

impl DropoutMask {
    /// Returns whether each element of a row is kept, from its first column on.
    #[inline(always)]
    pub fn kept_in_row(self, row: usize) -> impl Iterator<Item = bool> {
        let threshold = self.threshold();
        let key =
            split_mix(self.seed.wrapping_add((row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let (low, high) = (key as u32, (key >> 32) as u32);
        (0..u32::MAX).map(move |column| murmur_mix(murmur_mix(column ^ low) ^ high) >= threshold)
    }

    /// Returns the smallest hash of an element that is kept.
    pub fn threshold(self) -> u32 {
        (f64::from(self.rate) * 2f64.powi(32)) as u32
    }

    /// Returns the factor for kept elements that leaves the mean unchanged.
    pub fn keep_scale(self) -> f32 {
        (1.0 - self.rate).recip()
    }
}

/// The output function of SplitMix64.
#[inline(always)]
fn split_mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// The output function of MurmurHash3, whose 32-bit products vectorise.
#[inline(always)]
fn murmur_mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_dropped_independently() {
        let (rows, columns) = (768, 576);
        let mask = DropoutMask { rate: 0.1, seed: 0 };
        let by_row: Vec<Vec<bool>> =
            (0..rows).map(|row| mask.kept_in_row(row).take(columns).collect()).collect();
        let by_column: Vec<Vec<bool>> =
            (0..columns).map(|column| by_row.iter().map(|row| row[column]).collect()).collect();
        for lines in [by_row, by_column] {
            let share_dropped = |a: &[bool], b: &[bool]| {
                a.iter().zip(b).filter(|(a, b)| !**a && !**b).count() as f64 / a.len() as f64
            };
            for (index, line) in lines.iter().enumerate() {
                // Both bounds are at least five standard deviations from 10% and from 1%.
                assert!((0.035..0.165).contains(&share_dropped(line, line)));
                assert!(lines[..index].iter().all(|other| share_dropped(line, other) < 0.045));
            }
        }
    }
}
