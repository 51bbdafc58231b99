//! Turns an attention block's projections into its queries, keys and values, forwards and backwards.
//!
//! ```text
//! q, gate = each head of q_proj's output, cut in two    if the layer has an output gate
//! v       = k                                           if the layer has no v_proj
//! q, k, v = q_norm(q), k_norm(k), v_norm(v)             as far as the layer has these norms
//! q, k    = rope(q), rope(k)                            if the layer has RoPE
//! ```
//!
//! A layer that shares another's keys and values has only queries. It is given only the pass's output
//! rows, and its queries at the other rows are zeros.

use anyhow::Result;

use super::input_projections::into_array;
use super::loader::WeightLoader;
use super::norm::RmsNorm;
use super::pass::PassContext;
use super::saved::SavedActivation;
use crate::model::backend::Backend;
use crate::model::config::{AttentionBlockConfig, AttentionConfig, KvSource};
use crate::model::safetensors::Tensors;

/// These are the directions for `apply_rope`. The gradient of a rotation is the opposite rotation.
const ROPE_FORWARD: f32 = 1.0;
const ROPE_BACKWARD: f32 = -1.0;

#[derive(Clone)]
pub struct QkvTransform<B: Backend> {
    heads: AttentionConfig,
    kv_source: KvSource,
    has_output_gate: bool,
    /// The norms of the queries, the keys and the values, in that order and as far as they exist.
    norms: Vec<RmsNorm<B>>,
    /// The index of the layer's RoPE among the decoder's, if it has one.
    rope: Option<usize>,
}

/// The inputs of attention, or their gradients.
pub struct Qkv<B: Backend> {
    pub q: B::Matrix,
    pub kv: Option<[B::Matrix; 2]>,
    pub gate: Option<B::Matrix>,
}

impl<B: Backend> QkvTransform<B> {
    pub fn load(
        loader: &WeightLoader<B>,
        layer: usize,
        config: &AttentionBlockConfig,
    ) -> Result<Self> {
        let norms =
            loader.config.qk_norms(layer).into_iter().map(|spec| RmsNorm::load(loader, spec));
        let mut norms: Vec<_> = norms.collect::<Result<_>>()?;
        if config.has_value_norm && norms.len() == 2 {
            let eps = loader.config.rms_norm_eps;
            norms.push(RmsNorm::constant(loader.backend, config.heads.head_dim, 1.0, eps)?);
        }
        Ok(Self {
            heads: config.heads,
            kv_source: config.kv_source,
            has_output_gate: config.has_output_gate,
            norms,
            rope: loader.ropes.iter().position(|rope| Some(rope) == config.rope.as_ref()),
        })
    }

    /// Returns the inputs of attention, and the input of each norm.
    pub fn forward(
        &self,
        pass: &PassContext<B>,
        mut parts: Vec<B::Matrix>,
    ) -> Result<(Qkv<B>, Vec<B::Matrix>)> {
        let backend = pass.backend;
        let mut gate = None;
        if self.has_output_gate {
            let (head_dim, q_size) = (self.heads.head_dim, self.heads.q_size());
            let by_head = backend.reshape(parts.remove(0), 2 * head_dim)?;
            let [q, gate_by_head] = into_array(backend.split_columns(by_head, &[head_dim; 2])?)?;
            parts.insert(0, backend.reshape(q, q_size)?);
            gate = Some(backend.reshape(gate_by_head, q_size)?);
        }
        if self.kv_source == KvSource::KeyProjection {
            parts.push(parts[1].clone());
        }
        let mut norm_inputs = vec![];
        for (norm, part) in self.norms.iter().zip(&mut parts) {
            let normed = norm.forward(pass, part, None)?;
            norm_inputs.push(std::mem::replace(part, normed));
        }
        let mut q = parts.remove(0);
        let kv = into_array(parts).ok();
        if kv.is_none() {
            q = pass.to_all_rows(q, self.heads.q_size())?;
        }
        Ok((self.rotate(pass, Qkv { q, kv, gate }, ROPE_FORWARD)?, norm_inputs))
    }

    /// Returns the gradient of each projection's output.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        grad: Qkv<B>,
        norm_inputs: Vec<SavedActivation<B>>,
        grads: &mut Tensors,
    ) -> Result<Vec<B::Matrix>> {
        let backend = pass.backend;
        let Qkv { q, kv, gate } = self.rotate(pass, grad, ROPE_BACKWARD)?;
        let mut parts = match kv {
            Some([k, v]) => vec![q, k, v],
            None => vec![pass.to_output_rows(q)?],
        };
        for ((norm, input), part) in self.norms.iter().zip(norm_inputs).zip(&mut parts) {
            *part = norm.backward(pass, &input.restore(pass)?, part, None, grads)?;
        }
        if self.kv_source == KvSource::KeyProjection {
            let [q, k, v] = into_array(parts)?;
            parts = vec![q, backend.add(k, &v)?];
        }
        if let Some(gate) = gate {
            let by_head = |x| backend.reshape(x, self.heads.head_dim);
            let joined = backend.concat_columns(&[by_head(parts.remove(0))?, by_head(gate)?])?;
            parts.insert(0, backend.reshape(joined, 2 * self.heads.q_size())?);
        }
        Ok(parts)
    }

    fn rotate(&self, pass: &PassContext<B>, qkv: Qkv<B>, direction: f32) -> Result<Qkv<B>> {
        let Some(rope) = self.rope else { return Ok(qkv) };
        let (k, v) = qkv.kv.map(|[k, v]| (k, v)).unzip();
        let (q, k) = pass.backend.apply_rope(
            qkv.q,
            k,
            &pass.rope_tables[rope],
            self.heads.head_dim,
            direction,
        )?;
        Ok(Qkv { q, kv: k.zip(v).map(Into::into), gate: qkv.gate })
    }
}
