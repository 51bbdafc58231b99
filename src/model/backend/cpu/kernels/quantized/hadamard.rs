//! The rotation of quantised weights and activations: fixed random signs, and then a Walsh-Hadamard
//! transform. It keeps dot products, and leaves values close to normally distributed.
//!
//! A group has up to `GROUP` values, and a multiple of `PADDING`. One whose length is no power of two
//! is rotated in equal parts that are.

use std::array::from_fn;

use super::GROUP;

/// The signs keep a constant row from landing on one coordinate. They come from a xorshift generator.
const SIGNS: [f32; GROUP] = {
    let mut signs = [1.0; GROUP];
    let mut state = 0x9e37_79b9_u32;
    let mut index = 0;
    while index < GROUP {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        signs[index] = if state >> 31 == 1 { -1.0 } else { 1.0 };
        index += 1;
    }
    signs
};

/// Replaces `group` with `group · Rᵀ`.
#[inline(always)]
pub fn rotate(group: &mut [f32]) {
    apply_signs(group);
    transform(group);
}

/// Undoes `rotate`.
#[inline(always)]
pub fn unrotate(group: &mut [f32]) {
    transform(group);
    apply_signs(group);
}

/// Multiplies by the signs, and by the factor that makes the transform keep lengths.
#[inline(always)]
pub fn apply_signs(group: &mut [f32]) {
    let factor = ((1usize << group.len().trailing_zeros()) as f32).sqrt().recip();
    for (value, sign) in group.iter_mut().zip(&SIGNS) {
        *value *= sign * factor;
    }
}

#[inline(always)]
fn transform(group: &mut [f32]) {
    let parts = group.as_chunks_mut::<64>().0;
    for part in parts.iter_mut() {
        let vectors: &mut [[f32; 8]; 8] = bytemuck::cast_mut(part);
        let mut values = *vectors;
        for vector in &mut values {
            *vector = within_vector::<4>(within_vector::<2>(within_vector::<1>(*vector)));
        }
        *vectors = across_vectors::<4>(across_vectors::<2>(across_vectors::<1>(values)));
    }
    let mut stride = 64;
    while group.len().is_multiple_of(2 * stride) {
        for pair in group.chunks_exact_mut(2 * stride) {
            let (first, second) = pair.split_at_mut(stride);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
        stride *= 2;
    }
}

/// Replaces each pair of values that are `STRIDE` apart with their sum and their difference.
#[inline(always)]
fn within_vector<const STRIDE: usize>(x: [f32; 8]) -> [f32; 8] {
    from_fn(|lane| x[lane ^ STRIDE] + if lane & STRIDE == 0 { x[lane] } else { -x[lane] })
}

/// Does what `within_vector` does, to whole vectors.
#[inline(always)]
fn across_vectors<const STRIDE: usize>(mut x: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    for first in 0..8 {
        if first & STRIDE == 0 {
            let (a, b) = (x[first], x[first + STRIDE]);
            x[first] = from_fn(|lane| a[lane] + b[lane]);
            x[first + STRIDE] = from_fn(|lane| a[lane] - b[lane]);
        }
    }
    x
}
