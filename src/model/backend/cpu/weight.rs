//! Weights packed once into the panels that the tiles read from start to end.

use std::sync::OnceLock;

use rayon::prelude::*;

use super::isa::vectorised;
use super::matrix::{LANES, Matrix};
use super::pages::Pages;
use super::product::{Left, Product, Right};
use super::spread::Spread;
use super::tile::{Format, Kernel};

pub struct Weight {
    forward: Panels,
    /// The transpose. Only training needs it.
    backward: OnceLock<Panels>,
}

impl Weight {
    /// `value(output, input)` gives each element.
    pub fn new(
        kernel: &'static Kernel,
        outputs: usize,
        inputs: usize,
        value: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        Self { forward: Panels::new(kernel, outputs, inputs, value), backward: OnceLock::new() }
    }

    pub fn rows(&self, outputs: &[u32]) -> Matrix {
        let get = self.forward.reader();
        Matrix::scratch(outputs.len(), self.forward.inner).each_row(|index, row| {
            for (input, value) in row.iter_mut().enumerate() {
                *value = get(outputs[index] as usize, input);
            }
        })
    }

    pub fn forward(&self, x: &Matrix, onto: Option<Matrix>) -> Matrix {
        self.forward.multiply(x, onto)
    }

    pub fn backward(&self, dy: &Matrix, onto: Option<Matrix>) -> Matrix {
        self.backward.get_or_init(|| self.forward.transposed()).multiply(dy, onto)
    }
}

struct Panels {
    kernel: &'static Kernel,
    columns: usize,
    inner: usize,
    pages: Pages,
}

impl Panels {
    fn new(
        kernel: &'static Kernel,
        columns: usize,
        inner: usize,
        value: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        let format = kernel.format;
        let panel_words = format.steps(inner) * format.words_per_step();
        let words = columns.div_ceil(LANES) * panel_words;
        let mut pages = Pages::zeroed(words);
        let panels = pages.floats_mut()[..words].par_chunks_mut(panel_words);
        panels.enumerate().spread(|(panel, words)| {
            let at = |lane: usize, index: usize| {
                let column = panel * LANES + lane;
                if column < columns && index < inner { value(column, index) } else { 0.0 }
            };
            let words = bytemuck::cast_slice_mut(words);
            match format {
                Format::F32 => fill::<LANES>(words, |lane, step| at(lane, step).to_bits()),
                Format::Bf16Columns => {
                    fill::<8>(words, |lane, step| pair(at(lane, step), at(lane + 8, step)));
                }
                Format::Bf16Pairs => fill::<LANES>(words, |lane, step| {
                    pair(at(lane, 2 * step), at(lane, 2 * step + 1))
                }),
            }
        });
        Self { kernel, columns, inner, pages }
    }

    fn transposed(&self) -> Self {
        let (&Self { kernel, columns, inner, .. }, get) = (self, self.reader());
        Self::new(kernel, inner, columns, move |index, column| get(column, index))
    }

    /// A function from a column and an inner index to that element.
    #[inline(always)]
    fn reader(&self) -> impl Fn(usize, usize) -> f32 + Sync {
        let words: &[u32] = bytemuck::cast_slice(self.pages.floats());
        let format = self.kernel.format;
        let steps = format.steps(self.inner);
        move |column, index| {
            let (first_step, lane) = (column / LANES * steps, column % LANES);
            let half = |word: u32, which: usize| word >> (16 * which) << 16;
            f32::from_bits(match format {
                Format::F32 => words[(first_step + index) * LANES + lane],
                Format::Bf16Columns => half(words[(first_step + index) * 8 + lane % 8], lane / 8),
                Format::Bf16Pairs => {
                    half(words[(first_step + index / 2) * LANES + lane], index % 2)
                }
            })
        }
    }

    fn multiply(&self, x: &Matrix, onto: Option<Matrix>) -> Matrix {
        assert_eq!(x.columns(), self.inner);
        let format = self.kernel.format;
        let paired = (format == Format::Bf16Pairs).then(|| in_pairs(x));
        let left = Left::of(paired.as_ref().unwrap_or(x));
        let panels = self.columns.div_ceil(LANES);
        let right = Right::packed(self.pages.floats(), panels, left.steps, format.words_per_step());
        let adds = onto.is_some();
        let mut out = onto.unwrap_or_else(|| Matrix::scratch(x.rows(), self.columns));
        let product = Product::into_matrix(self.kernel, left, right, &mut out);
        if adds { product.adding() } else { product }.run_parallel();
        out
    }
}

#[inline(always)]
fn fill<const WORDS: usize>(panel: &mut [u32], word: impl Fn(usize, usize) -> u32) {
    for (step, words) in panel.as_chunks_mut::<WORDS>().0.iter_mut().enumerate() {
        for (lane, place) in words.iter_mut().enumerate() {
            *place = word(lane, step);
        }
    }
}

/// Two values rounded to the nearest bf16, in one word.
#[inline(always)]
fn pair(low: f32, high: f32) -> u32 {
    let round = |value: f32| {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
    };
    round(low) | round(high) << 16
}

fn in_pairs(x: &Matrix) -> Matrix {
    Matrix::scratch(x.rows(), x.columns().div_ceil(2)).each_row(|index, words| {
        let (pairs, odd) = x.row(index).as_chunks::<2>();
        vectorised(
            #[inline(always)]
            || {
                for (word, [low, high]) in words.iter_mut().zip(pairs) {
                    *word = f32::from_bits(pair(*low, *high));
                }
            },
        );
        if let [last] = odd {
            words[pairs.len()] = f32::from_bits(pair(*last, 0.0));
        }
    })
}
