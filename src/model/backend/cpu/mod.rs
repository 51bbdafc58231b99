//! The back end for CPUs, on tunegraph's own kernels.
//!
//! `kernels` has the arithmetic, and `support` the buffers, threads and instruction sets that it is
//! built on. This file connects each operation of [`Backend`] to its kernel.

#![allow(unsafe_code)]

mod kernels;
mod support;
mod weight;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use self::kernels::attention::{AttentionKernels, CpuKvCache};
pub use self::kernels::candidates::Candidates;
use self::kernels::delta_net::CpuRecurrentCache;
use self::kernels::gemm::{Gemm, GemmLhs, GemmRhs};
use self::kernels::microkernel::InstructionSet;
pub use self::kernels::quantized;
use self::kernels::{activation, rowwise, sample};
use self::support::matrix::Matrix;
use self::support::threads::ParForEach;
use self::weight::CpuWeight;
pub use self::weight::quantize;
use super::recurrent::RecurrentCache;
use super::sampling::{SampleRequests, SampledToken};
use super::{Backend, BatchLimits, DropoutMask, Precision};
use crate::model::batch::RowToken;
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig};
use crate::platform::host_free_bytes;

/// Runs a model on the CPU, with the microkernels of one instruction set.
#[derive(Clone, Copy)]
pub struct CpuBackend {
    isa: InstructionSet,
}

impl CpuBackend {
    /// Returns the back end for this CPU's fastest instruction set.
    pub fn fastest() -> Self {
        Self { isa: InstructionSet::detect_all().pop().unwrap_or(InstructionSet::PLAIN) }
    }

    /// Returns the name of the instruction set, such as `AVX2`.
    pub fn instruction_set_name(&self) -> &'static str {
        self.isa.name
    }

    /// Returns a back end for every instruction set that this CPU can run or emulate.
    #[cfg(test)]
    pub fn all_supported() -> Vec<Self> {
        InstructionSet::detect_all()
            .into_iter()
            .chain(InstructionSet::EMULATED)
            .map(|isa| Self { isa })
            .collect()
    }
}

/// A matrix of this many `columns`, with two bf16 in each word.
pub struct Bf16Matrix {
    words: Matrix,
    columns: usize,
}

fn to_f32_vec(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

impl Backend for CpuBackend {
    type Matrix = Matrix;
    type Bf16Matrix = Bf16Matrix;
    type Weight = CpuWeight;
    /// These are the probabilities.
    type Softmax = Matrix;
    type KvCache = CpuKvCache;

    fn limits(&self) -> BatchLimits {
        BatchLimits {
            max_tokens: 768,
            max_activation_bytes: 640 << 20,
            max_logit_rows: 192,
            max_sequences: 64,
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        host_free_bytes()
    }

    fn max_cache_bytes(&self) -> usize {
        2 << 30
    }

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<Self::Weight> {
        CpuWeight::new(self.isa, tensor, precision)
    }

    fn to_matrix(&self, tensor: &Tensor) -> Result<Matrix> {
        let values = to_f32_vec(tensor)?;
        let (rows, columns) = tensor.dims2()?;
        Ok(Matrix::scratch(rows, columns)
            .update_rows(|index, row| row.copy_from_slice(&values[index * columns..][..columns])))
    }

    fn to_tensor(&self, matrix: &Matrix) -> Result<Tensor> {
        Ok(Tensor::from_vec(matrix.to_vec(), (matrix.rows(), matrix.columns()), &Device::Cpu)?)
    }

    fn read_rows(&self, matrix: &Matrix, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()> {
        visit(matrix.data(), matrix.stride());
        Ok(())
    }

    fn to_bf16(&self, x: &Matrix) -> Result<Bf16Matrix> {
        let words = Matrix::scratch(x.rows(), x.columns().div_ceil(2))
            .update_rows(|index, words| rowwise::to_bf16_pairs(words, x.row(index)));
        Ok(Bf16Matrix { words, columns: x.columns() })
    }

    fn widen_bf16(&self, Bf16Matrix { words, columns }: &Bf16Matrix) -> Result<Matrix> {
        Ok(Matrix::scratch(words.rows(), *columns)
            .update_rows(|index, row| rowwise::from_bf16_pairs(row, words.row(index))))
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix::zeros_in_parallel(rows, columns))
    }

    fn reshape(&self, x: Matrix, columns: usize) -> Result<Matrix> {
        // Rows are padded, so the values are copied, in chunks that lie within one row of each side.
        let old_columns = x.columns();
        let chunk_len = columns.min(old_columns);
        let out = Matrix::scratch(x.rows() * old_columns / columns, columns);
        Ok(out.update_rows(|index, row| {
            let flat_starts = (index * columns..).step_by(chunk_len);
            for (chunk, start) in row.chunks_mut(chunk_len).zip(flat_starts) {
                let old_row = x.row(start / old_columns);
                chunk.copy_from_slice(&old_row[start % old_columns..][..chunk_len]);
            }
        }))
    }

    fn embed(&self, table: &Self::Weight, tokens: &[u32]) -> Result<Matrix> {
        Ok(table.select_rows(tokens))
    }

    fn select_rows(&self, x: &Matrix, rows: &[usize]) -> Result<Matrix> {
        Ok(Matrix::scratch(rows.len(), x.columns())
            .update_rows(|index, row| row.copy_from_slice(x.row(rows[index]))))
    }

    fn add_rows(&self, x: &Matrix, rows: &[usize], mut add_to: Matrix) -> Result<Matrix> {
        for (index, &row) in rows.iter().enumerate() {
            rowwise::add(add_to.row_mut(row), x.row(index));
        }
        Ok(add_to)
    }

    fn split_columns(&self, x: Matrix, widths: &[usize]) -> Result<Vec<Matrix>> {
        let mut parts = vec![];
        let mut start = 0;
        for &width in widths {
            let part = Matrix::scratch(x.rows(), width);
            parts.push(part.update_rows(|index, row| {
                row.copy_from_slice(&x.row(index)[start..][..width]);
            }));
            start += width;
        }
        Ok(parts)
    }

    fn concat_columns(&self, parts: &[Matrix]) -> Result<Matrix> {
        let out = Matrix::scratch(parts[0].rows(), parts.iter().map(Matrix::columns).sum());
        Ok(out.update_rows(|index, row| {
            let mut start = 0;
            for part in parts {
                row[start..][..part.columns()].copy_from_slice(part.row(index));
                start += part.columns();
            }
        }))
    }

    fn add(&self, x: Matrix, y: &Matrix) -> Result<Matrix> {
        Ok(x.update_rows(|index, row| rowwise::add(row, y.row(index))))
    }

    fn scale(&self, x: Matrix, factor: f32) -> Result<Matrix> {
        Ok(x.update_rows(|_, row| rowwise::scale(row, factor)))
    }

    fn sum_rows(&self, x: &Matrix, factors: Option<&Matrix>) -> Result<Tensor> {
        let mut terms = self.to_tensor(x)?;
        if let Some(factors) = factors {
            terms = (terms * self.to_tensor(factors)?)?;
        }
        Ok(terms.sum(0)?)
    }

    fn add_bias(&self, x: Matrix, bias: &Matrix) -> Result<Matrix> {
        Ok(x.update_rows(|_, row| rowwise::add(row, bias.row(0))))
    }

    fn dropout(&self, x: &Matrix, mask: DropoutMask, add_to: Option<Matrix>) -> Result<Matrix> {
        let keep_scale = mask.keep_scale();
        let out = add_to.unwrap_or_else(|| Matrix::zeros_in_parallel(x.rows(), x.columns()));
        Ok(out.update_rows(|index, row| {
            for ((sum, x), is_kept) in row.iter_mut().zip(x.row(index)).zip(mask.kept_in_row(index))
            {
                *sum += if is_kept { x * keep_scale } else { 0.0 };
            }
        }))
    }

    fn linear(&self, x: &Matrix, weight: &Self::Weight, add_to: Option<Matrix>) -> Result<Matrix> {
        let accumulates = add_to.is_some();
        let mut y = add_to.unwrap_or_else(|| Matrix::scratch(x.rows(), weight.out_features()));
        CpuWeight::forward(x, &[weight], std::slice::from_mut(&mut y), accumulates);
        Ok(y)
    }

    fn linear_each(
        &self,
        x: &Matrix,
        weights: &[&Self::Weight],
        biases: Option<&Matrix>,
    ) -> Result<Vec<Matrix>> {
        let mut outputs: Vec<Matrix> =
            weights.iter().map(|weight| Matrix::scratch(x.rows(), weight.out_features())).collect();
        CpuWeight::forward(x, weights, &mut outputs, false);
        let Some(mut biases) = biases.map(|biases| biases.row(0)) else { return Ok(outputs) };
        let add_next_bias = |y: Matrix| {
            let bias = biases.split_off(..y.columns()).unwrap_or_default();
            y.update_rows(|_, row| rowwise::add(row, bias))
        };
        Ok(outputs.into_iter().map(add_next_bias).collect())
    }

    fn linear_backward(
        &self,
        dy: &Matrix,
        weight: &Self::Weight,
        add_to: Option<Matrix>,
    ) -> Result<Matrix> {
        Ok(weight.backward(dy, add_to))
    }

    fn weight_grad(&self, dy: &Matrix, x: &Matrix, scale: f64) -> Result<Tensor> {
        let mut grad = Matrix::scratch(dy.columns(), x.columns());
        let dy_transposed = GemmLhs::from_matrix(dy).transposed();
        Gemm::into_matrix(self.isa.f32, dy_transposed, GemmRhs::from_matrix(x), &mut grad)
            .run_parallel();
        self.to_tensor(&if scale == 1.0 { grad } else { self.scale(grad, scale as f32)? })
    }

    fn rms_norm(
        &self,
        x: &Matrix,
        weight: &Matrix,
        eps: f32,
        add_to: Option<Matrix>,
    ) -> Result<Matrix> {
        let size = weight.columns();
        let y = Matrix::scratch(x.rows(), x.columns()).update_rows(|index, row| {
            for (y, x) in row.chunks_mut(size).zip(x.row(index).chunks(size)) {
                rowwise::rms_norm(y, x, weight.row(0), eps);
            }
            if let Some(add_to) = &add_to {
                rowwise::add(row, add_to.row(index));
            }
        });
        Ok(y)
    }

    fn rms_norm_backward(
        &self,
        x: &Matrix,
        weight: &Matrix,
        eps: f32,
        dy: &Matrix,
        add_to: Option<Matrix>,
    ) -> Result<Matrix> {
        let size = weight.columns();
        let sums = add_to.unwrap_or_else(|| Matrix::zeros_in_parallel(x.rows(), x.columns()));
        Ok(sums.update_rows(|index, row| {
            let inputs = x.row(index).chunks(size).zip(dy.row(index).chunks(size));
            for (sum, (x, dy)) in row.chunks_mut(size).zip(inputs) {
                rowwise::rms_norm_backward(sum, x, weight.row(0), eps, dy);
            }
        }))
    }

    fn apply_rope(
        &self,
        q: Matrix,
        k: Option<Matrix>,
        cos_sin: &Matrix,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Matrix, Option<Matrix>)> {
        let rotate = |x: Matrix| {
            x.update_rows(|token, row| {
                rowwise::apply_rope(row, head_dim, cos_sin.row(token), direction)
            })
        };
        Ok((rotate(q), k.map(rotate)))
    }

    fn glu(&self, function: Activation, gate: &Matrix, up: &Matrix) -> Result<Matrix> {
        let y = Matrix::scratch(gate.rows(), gate.columns());
        Ok(y.update_rows(|index, row| {
            activation::glu(function, row, gate.row(index), up.row(index))
        }))
    }

    fn glu_backward(
        &self,
        function: Activation,
        mut gate: Matrix,
        mut up: Matrix,
        dy: Matrix,
    ) -> Result<[Matrix; 2]> {
        let rows = gate.par_rows_mut().zip(up.par_rows_mut()).enumerate();
        rows.par_for_each(|(index, (gate, up))| {
            activation::glu_backward(function, gate, up, dy.row(index))
        });
        Ok([gate, up])
    }

    fn softcap(&self, x: Matrix, cap: f32) -> Result<Matrix> {
        Ok(x.update_rows(|_, row| activation::softcap(row, 1.0, cap)))
    }

    fn softcap_backward(&self, y: &Matrix, cap: f32, dy: Matrix) -> Result<Matrix> {
        Ok(dy.update_rows(|index, row| activation::softcap_backward(y.row(index), cap, row)))
    }

    fn log_probs(
        &self,
        mut logits: Matrix,
        tokens: &[u32],
        inv_temperature: f32,
    ) -> Result<(Vec<f32>, Matrix)> {
        let mut log_probs = vec![0.0; tokens.len()];
        let rows = logits.par_rows_mut().zip(tokens).zip(&mut log_probs);
        rows.par_for_each(|((row, &token), log_prob)| {
            let logit = row[token as usize];
            *log_prob = logit * inv_temperature - rowwise::softmax(row, inv_temperature);
        });
        // The softmax was in place, so `logits` now holds the probabilities.
        Ok((log_probs, logits))
    }

    fn probabilities(&self, softmax: &Matrix) -> Result<Tensor> {
        self.to_tensor(softmax)
    }

    fn log_probs_backward(
        &self,
        probabilities: Matrix,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Matrix> {
        Ok(probabilities.update_rows(|index, row| {
            row[tokens[index] as usize] -= 1.0;
            rowwise::scale(row, -dy[index]);
        }))
    }

    fn gather_log_probs(&self, logits: &Matrix, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let mut log_normalizers = vec![0.0; logits.rows()];
        log_normalizers.par_iter_mut().enumerate().par_for_each(|(row, log_normalizer)| {
            *log_normalizer = rowwise::log_sum_exp(logits.row(row), 1.0);
        });
        let log_prob =
            |&RowToken { row, token }| logits.row(row)[token as usize] - log_normalizers[row];
        Ok(tokens.iter().map(log_prob).collect())
    }

    fn sample(
        &self,
        logits: &Matrix,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        Ok(sample::sample(logits, requests))
    }

    fn new_kv_cache(
        &self,
        layers: Vec<Option<AttentionConfig>>,
        precision: Precision,
    ) -> CpuKvCache {
        let cached = if precision.rounds_activations() { self.isa.widening } else { self.isa.f32 };
        CpuKvCache::new(AttentionKernels { cached, f32: self.isa.f32 }, layers)
    }

    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<Matrix>> {
        Box::new(CpuRecurrentCache::new(self.isa.f32, config))
    }
}
