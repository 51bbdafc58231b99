//! The fused back end for CPUs. All of the crate's `unsafe` is in this folder.

#![allow(unsafe_code)]

mod attention;
mod attention_backward;
#[cfg(test)]
mod emulated;
mod isa;
mod matrix;
mod pages;
mod product;
pub mod rows;
mod sample;
mod spread;
mod strip;
mod tile;
mod weight;
#[cfg(target_arch = "x86_64")]
mod x86;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use half::bf16;
use rayon::prelude::*;

use self::attention::TiledAttention;
use self::isa::Isa;
use self::matrix::Matrix;
use self::product::{Left, Product, Right};
use self::spread::Spread;
use self::weight::Weight;
use crate::model::backend::{Backend, BatchLimits, DropoutMask, Precision};
use crate::model::config::AttentionConfig;
use crate::model::generate::{SampleRequests, SampledToken};

#[derive(Clone, Copy)]
pub struct CpuBackend(Isa);

impl CpuBackend {
    pub fn fastest() -> Self {
        Self(Isa::extensions().pop().unwrap_or(Isa::PLAIN))
    }

    pub fn name(&self) -> &'static str {
        self.0.name
    }

    #[cfg(test)]
    pub fn every() -> Vec<Self> {
        Isa::extensions().into_iter().chain([Isa::PLAIN, Isa::EMULATED]).map(Self).collect()
    }
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

impl Backend for CpuBackend {
    type Matrix = Matrix;
    type Weight = Weight;
    type KvCache = TiledAttention;

    fn limits(&self) -> BatchLimits {
        BatchLimits {
            max_tokens: 768,
            max_logit_rows: 192,
            max_sequences: 64,
            max_kv_cache_bytes: 2 << 30,
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        crate::model::memory::available()
    }

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<Weight> {
        let (kernel, (outputs, inputs)) = (self.0.kernel(precision), tensor.dims2()?);
        if tensor.dtype() == DType::BF16 {
            let values: Vec<bf16> = tensor.flatten_all()?.to_vec1()?;
            return Ok(Weight::new(kernel, outputs, inputs, |row, column| {
                values[row * inputs + column].to_f32()
            }));
        }
        let values = floats(tensor)?;
        Ok(Weight::new(kernel, outputs, inputs, |row, column| values[row * inputs + column]))
    }

    fn to_matrix(&self, tensor: &Tensor) -> Result<Matrix> {
        let (values, (rows, columns)) = (floats(tensor)?, tensor.dims2()?);
        let copy = |index: usize, row: &mut [f32]| {
            row.copy_from_slice(&values[index * columns..][..columns])
        };
        Ok(Matrix::scratch(rows, columns).each_row(copy))
    }

    fn to_tensor(&self, matrix: &Matrix) -> Result<Tensor> {
        Ok(Tensor::from_vec(matrix.to_vec(), (matrix.rows(), matrix.columns()), &Device::Cpu)?)
    }

    fn read_rows(&self, matrix: &Matrix, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()> {
        visit(matrix.data(), matrix.stride());
        Ok(())
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix::zeros(rows, columns))
    }

    fn reshape(&self, x: &Matrix, columns: usize) -> Result<Matrix> {
        let (before, piece) = (x.columns(), columns.min(x.columns()));
        Ok(Matrix::scratch(x.rows() * before / columns, columns).each_row(|index, row| {
            for (part, start) in row.chunks_mut(piece).zip((index * columns..).step_by(piece)) {
                part.copy_from_slice(&x.row(start / before)[start % before..][..piece]);
            }
        }))
    }

    fn embed(&self, table: &Weight, tokens: &[u32]) -> Result<Matrix> {
        Ok(table.rows(tokens))
    }

    fn select_rows(&self, x: &Matrix, rows: &[usize]) -> Result<Matrix> {
        Ok(Matrix::scratch(rows.len(), x.columns())
            .each_row(|index, row| row.copy_from_slice(x.row(rows[index]))))
    }

    fn add_rows(&self, x: &Matrix, places: &[usize], mut onto: Matrix) -> Result<Matrix> {
        for (index, &place) in places.iter().enumerate() {
            rows::add(onto.row_mut(place), x.row(index));
        }
        Ok(onto)
    }

    fn add_bias(&self, x: Matrix, bias: &Matrix) -> Result<Matrix> {
        Ok(x.each_row(|_, row| rows::add(row, bias.row(0))))
    }

    fn dropout(&self, x: &Matrix, mask: DropoutMask, onto: Option<Matrix>) -> Result<Matrix> {
        let (places, gain) = (mask.column_values(x.columns()), mask.keep_scale());
        Ok(onto.unwrap_or_else(|| Matrix::zeros(x.rows(), x.columns())).each_row(|index, row| {
            let [offset, slope] = mask.row_coefficients(index);
            for ((sum, x), place) in row.iter_mut().zip(x.row(index)).zip(&places) {
                let height = slope * place + offset;
                // It is small and not negative, so this is its fraction, without a call to `floor`.
                *sum += if height - ((height as i32) as f32) < mask.rate { 0.0 } else { x * gain };
            }
        }))
    }

    fn linear(&self, x: &Matrix, weight: &Weight, onto: Option<Matrix>) -> Result<Matrix> {
        Ok(weight.forward(x, onto))
    }

    fn linear_backward(
        &self,
        dy: &Matrix,
        weight: &Weight,
        onto: Option<Matrix>,
    ) -> Result<Matrix> {
        Ok(weight.backward(dy, onto))
    }

    fn weight_grad(&self, dy: &Matrix, x: &Matrix) -> Result<Tensor> {
        let mut gradient = Matrix::scratch(dy.columns(), x.columns());
        let kernel = self.0.kernel(Precision::F32);
        Product::into_matrix(kernel, Left::of(dy).transposed(), Right::of(x), &mut gradient)
            .run_parallel();
        self.to_tensor(&gradient)
    }

    fn rms_norm(&self, x: &Matrix, gain: &Matrix, epsilon: f32) -> Result<Matrix> {
        let out = Matrix::scratch(x.rows(), x.columns());
        Ok(out.each_row(|index, row| rows::rms_norm(row, x.row(index), gain.row(0), epsilon)))
    }

    fn rms_norm_backward(
        &self,
        x: &Matrix,
        gain: &Matrix,
        epsilon: f32,
        dy: &Matrix,
        onto: Matrix,
    ) -> Result<Matrix> {
        Ok(onto.each_row(|index, row| {
            rows::rms_norm_backward(row, x.row(index), gain.row(0), epsilon, dy.row(index))
        }))
    }

    fn swiglu(&self, gate: &Matrix, up: &Matrix) -> Result<Matrix> {
        let out = Matrix::scratch(gate.rows(), gate.columns());
        Ok(out.each_row(|index, row| rows::swiglu(row, gate.row(index), up.row(index))))
    }

    fn swiglu_backward(
        &self,
        mut gate: Matrix,
        mut up: Matrix,
        dy: &Matrix,
    ) -> Result<[Matrix; 2]> {
        let pairs = gate.par_rows().zip(up.par_rows()).enumerate();
        pairs.spread(|(index, (gate, up))| rows::swiglu_backward(gate, up, dy.row(index)));
        Ok([gate, up])
    }

    fn log_probs(
        &self,
        mut logits: Matrix,
        tokens: &[u32],
        sharpness: f32,
    ) -> Result<(Vec<f32>, Matrix)> {
        let mut chosen = vec![0.0; tokens.len()];
        logits.par_rows().zip(tokens).zip(&mut chosen).spread(|((row, &token), chosen)| {
            let logit = row[token as usize];
            *chosen = logit * sharpness - rows::softmax(row, sharpness);
        });
        Ok((chosen, logits))
    }

    fn log_probs_backward(
        &self,
        probabilities: Matrix,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Matrix> {
        Ok(probabilities.each_row(|index, row| {
            row[tokens[index] as usize] -= 1.0;
            rows::scale(row, -dy[index]);
        }))
    }

    fn sample(&self, logits: &Matrix, asks: &SampleRequests) -> Result<Option<Vec<SampledToken>>> {
        Ok(sample::sample(logits, asks))
    }

    fn new_kv_cache(&self, heads: &AttentionConfig, layers: usize) -> TiledAttention {
        TiledAttention::new(self.0.kernel(Precision::F32), heads.clone(), layers)
    }
}
