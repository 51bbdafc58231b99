//! Implements a layer's self-attention, forwards and backwards. `mod.rs` defines the symbols.
//!
//! ```text
//! q        = q_proj(block_input)                         [T, Hq·Dh]
//! k, v     = k_proj(block_input), v_proj(block_input)    [T, Hkv·Dh]
//! q, k     = q_norm(q), k_norm(k)                        if the layer has these norms
//! q, k     = rope(q), rope(k)                            if the layer has RoPE
//! attended = attention(q, k, v)                          [T, Hq·Dh]
//! output   = o_proj(attended)                            [T, D]
//! ```
//!
//! The backward pass takes these lines in reverse. It recomputes `block_input`, which is cheap, and
//! only when a trainable projection needs it.

use anyhow::Result;

use super::input_projections::InputProjections;
use super::linear::Linear;
use super::loader::WeightLoader;
use super::norm::HeadNorm;
use super::pass::PassContext;
use super::residual::{BlockOutput, Residual};
use super::saved::SavedActivation;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::{Backend, KvCache};
use crate::model::safetensors::Tensors;

/// These are the directions for `apply_rope`. The gradient of a rotation is the opposite rotation.
const ROPE_FORWARD: f32 = 1.0;
const ROPE_BACKWARD: f32 = -1.0;

/// The weights of an attention block.
#[derive(Clone)]
pub struct AttentionBlock<B: Backend> {
    /// The layer's position in the decoder, which selects its part of the KV cache.
    layer: usize,
    residual: Residual<B>,
    qkv: InputProjections<B, 3>,
    qk_norms: Option<[HeadNorm<B>; 2]>,
    /// The index of the layer's RoPE among the decoder's, if it has one.
    rope: Option<usize>,
    head_dim: usize,
    o_proj: Linear<B>,
}

/// What the block's forward pass saves for its backward pass.
pub struct AttentionActivations<B: Backend> {
    input: B::Matrix,
    /// Queries are kept whole, so that the recomputed probabilities are those of the forward pass.
    q: B::Matrix,
    k: SavedActivation<B>,
    v: SavedActivation<B>,
    qk_before_norms: Option<[SavedActivation<B>; 2]>,
    /// The output of attention, which is kept only if `o_proj` is trainable.
    attended: Option<SavedActivation<B>>,
    post_norm_input: Option<B::Matrix>,
}

/// The inputs of attention, and those of the query and key norms if the layer has them.
struct ProjectedQkv<B: Backend> {
    qkv: [B::Matrix; 3],
    qk_before_norms: Option<[B::Matrix; 2]>,
}

impl<B: Backend> AttentionBlock<B> {
    pub fn load(loader: &WeightLoader<B>, layer: usize) -> Result<Self> {
        let config = &loader.config.layers[layer].attention;
        let projections = loader.config.attention_projections(layer);
        let qk_norms = match loader.config.qk_norms(layer) {
            Some([q_norm, k_norm]) => Some([
                HeadNorm::load(loader, q_norm, config.heads.q_size())?,
                HeadNorm::load(loader, k_norm, config.heads.kv_size())?,
            ]),
            None => None,
        };
        Ok(Self {
            layer,
            residual: Residual::load(loader, layer, config.residual)?,
            qkv: InputProjections::load(loader, projections.inputs)?,
            qk_norms,
            rope: loader.ropes.iter().position(|rope| Some(rope) == config.rope.as_ref()),
            head_dim: config.heads.head_dim,
            o_proj: Linear::load(loader, projections.output)?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.qkv.set_adapter(backend, adapter)?;
        self.o_proj.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.qkv.is_trainable(pass) || self.o_proj.is_trainable(pass)
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, AttentionActivations<B>>> {
        let ProjectedQkv { qkv, qk_before_norms } = self.project(pass, &input)?;
        let attended = self.attend(pass, kv_cache, &qkv)?;
        let BlockOutput { hidden, activations: post_norm_input } =
            self.residual.add_output(pass, &self.o_proj, &attended, input.clone())?;

        let save = |x| SavedActivation::new(pass, x);
        let attended = self.o_proj.is_trainable(pass).then(|| save(attended)).transpose()?;
        let qk_before_norms =
            qk_before_norms.map(|[q, k]| anyhow::Ok([save(q)?, save(k)?])).transpose()?;
        let [q, k, v] = qkv;
        let (k, v) = (save(k)?, save(v)?);
        let activations =
            AttentionActivations { input, q, k, v, qk_before_norms, attended, post_norm_input };
        Ok(BlockOutput { hidden, activations })
    }

    pub fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        let attended = self.attend(pass, kv_cache, &self.project(pass, &input)?.qkv)?;
        Ok(self.residual.add_output(pass, &self.o_proj, &attended, input)?.hidden)
    }

    /// Caches the whole batch, but returns only `rows` of the stream, or `None` if there are none.
    pub fn forward_at_rows(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: &B::Matrix,
        rows: &[usize],
    ) -> Result<Option<B::Matrix>> {
        let attended = self.attend(pass, kv_cache, &self.project(pass, input)?.qkv)?;
        if rows.is_empty() {
            return Ok(None);
        }
        let attended = pass.backend.select_rows(&attended, rows)?;
        let input = pass.backend.select_rows(input, rows)?;
        Ok(Some(self.residual.add_output(pass, &self.o_proj, &attended, input)?.hidden))
    }

    /// Adds the gradients of the trainable weights to `grads`, and returns that of the input if
    /// `needs_input_grad`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &B::KvCache,
        activations: AttentionActivations<B>,
        grad_hidden: B::Matrix,
        needs_input_grad: bool,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let AttentionActivations { input, q, k, v, qk_before_norms, attended, post_norm_input } =
            activations;

        let grad_output = self.residual.output_grad(pass, post_norm_input, &grad_hidden, grads)?;
        if let Some(attended) = attended {
            self.o_proj.accumulate_weight_grads(
                pass,
                &attended.restore(pass)?,
                &grad_output,
                grads,
            )?;
        }
        let grad_attended = self.o_proj.input_grad(pass, &grad_output, None)?;
        drop(grad_output);
        let qkv = [q, k.restore(pass)?, v.restore(pass)?];
        let [grad_q, grad_k, grad_v] =
            kv_cache.attend_backward(pass.batch, self.layer, &qkv, &grad_attended)?;
        let mut grad_q = self.rotate(pass, grad_q, ROPE_BACKWARD)?;
        let mut grad_k = self.rotate(pass, grad_k, ROPE_BACKWARD)?;
        if let Some([q_norm, k_norm]) = &self.qk_norms
            && let Some([q, k]) = qk_before_norms
        {
            grad_q = q_norm.backward(pass, &q.restore(pass)?, &grad_q, grads)?;
            grad_k = k_norm.backward(pass, &k.restore(pass)?, &grad_k, grads)?;
        }
        let grad_qkv = self.qkv.output_grads(pass, [grad_q, grad_k, grad_v])?;

        if self.qkv.is_trainable(pass) {
            let block_input = self.residual.block_input(pass, &input)?;
            self.qkv.accumulate_weight_grads(pass, &block_input, &grad_qkv, grads)?;
        }
        if !needs_input_grad {
            return Ok(None);
        }
        let grad_block_input = self.qkv.input_grad(pass, &grad_qkv)?;
        self.residual.input_grad(pass, &input, &grad_block_input, grad_hidden, grads).map(Some)
    }

    fn attend(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        qkv: &[B::Matrix; 3],
    ) -> Result<B::Matrix> {
        let attended = kv_cache.attend(pass.batch, self.layer, qkv)?;
        if !pass.keeps_kv_cache {
            kv_cache.clear_layer(self.layer);
        }
        Ok(attended)
    }

    fn project(&self, pass: &PassContext<B>, input: &B::Matrix) -> Result<ProjectedQkv<B>> {
        let [q, k, v] = self.qkv.forward(pass, &*self.residual.block_input(pass, input)?)?;
        let ([q, k], qk_before_norms) = match &self.qk_norms {
            Some([q_norm, k_norm]) => {
                ([q_norm.forward(pass, &q)?, k_norm.forward(pass, &k)?], Some([q, k]))
            }
            None => ([q, k], None),
        };
        let qkv = [self.rotate(pass, q, ROPE_FORWARD)?, self.rotate(pass, k, ROPE_FORWARD)?, v];
        Ok(ProjectedQkv { qkv, qk_before_norms })
    }

    fn rotate(&self, pass: &PassContext<B>, x: B::Matrix, direction: f32) -> Result<B::Matrix> {
        let Some(rope) = self.rope else { return Ok(x) };
        pass.backend.apply_rope(x, &pass.rope_tables[rope], self.head_dim, direction)
    }
}
