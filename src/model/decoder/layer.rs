//! Implements the forward and backward pass of one transformer layer.
//!
//! The layer is two residual blocks. `mod.rs` defines the symbols.
//!
//! ```text
//! attention block                                     MLP block
//! normed   = attention_norm(x)       [T, D]           normed = mlp_norm(x)             [T, D]
//! q        = q_proj(normed)          [T, Hq·Dh]       gate   = gate_proj(normed)       [T, F]
//! k, v     = k_proj, v_proj(normed)  [T, Hkv·Dh]      up     = up_proj(normed)         [T, F]
//! q, k     = q_norm(q), k_norm(k)    if present       gated  = silu(gate) * up         [T, F]
//! q, k     = rope(q), rope(k)                         x      = x + down_proj(gated)    [T, D]
//! attended = attention(q, k, v)      [T, Hq·Dh]
//! x        = x + o_proj(attended)    [T, D]
//! ```
//!
//! The backward pass takes these lines in reverse. It recomputes `normed` and `gated`, which are
//! cheap, and only when a trainable projection needs them.

use anyhow::Result;

use super::linear::Linear;
use super::loader::WeightLoader;
use super::norm::{PerHeadNorm, RmsNorm};
use super::pass::PassContext;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::{Backend, KvCache};
use crate::model::config::ModelConfig;
use crate::model::safetensors::Tensors;

/// These are the directions for `apply_rope`. The gradient of a rotation is the opposite rotation.
const ROPE_FORWARD: f32 = 1.0;
const ROPE_BACKWARD: f32 = -1.0;

/// The weights of one transformer layer.
pub struct DecoderLayer<B: Backend> {
    /// The layer's position in the decoder, which selects its part of the KV cache.
    index: usize,
    attention_norm: RmsNorm<B>,
    q_proj: Linear<B>,
    k_proj: Linear<B>,
    v_proj: Linear<B>,
    /// The query norm and the key norm, in the families that have them.
    qk_norms: Option<[PerHeadNorm<B>; 2]>,
    o_proj: Linear<B>,
    mlp_norm: RmsNorm<B>,
    gate_proj: Linear<B>,
    up_proj: Linear<B>,
    down_proj: Linear<B>,
}

/// The result of a forward pass through a layer or one of its blocks.
pub struct LayerOutput<B: Backend, Activations> {
    /// The residual stream after the layer or block, `[T, D]`.
    pub hidden: B::Matrix,
    pub activations: Activations,
}

/// The values from a layer's forward pass that its backward pass needs and cannot cheaply
/// recompute.
pub struct LayerActivations<B: Backend> {
    attention: AttentionActivations<B>,
    mlp: MlpActivations<B>,
}

/// The activations that are saved from the attention block.
struct AttentionActivations<B: Backend> {
    input: B::Matrix,
    /// The inputs of the query and key norms, if the layer has them.
    qk_before_norms: Option<[B::Matrix; 2]>,
    /// The inputs of attention, after the norms and RoPE.
    qkv: [B::Matrix; 3],
    /// The output of attention, which is kept only if `o_proj` is trainable.
    attended: Option<B::Matrix>,
}

/// The inputs of attention, and those of the query and key norms if the layer has them.
struct ProjectedQkv<B: Backend> {
    qkv: [B::Matrix; 3],
    qk_before_norms: Option<[B::Matrix; 2]>,
}

/// The activations that are saved from the MLP block.
struct MlpActivations<B: Backend> {
    input: B::Matrix,
    gate: B::Matrix,
    up: B::Matrix,
}

impl<B: Backend> LayerActivations<B> {
    /// Frees everything but the layer's input.
    pub fn into_input(self) -> B::Matrix {
        self.attention.input
    }
}

impl<B: Backend> DecoderLayer<B> {
    pub fn load(loader: &WeightLoader<B>, index: usize) -> Result<Self> {
        let config = loader.config;
        let [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj] =
            config.projections(index).map(|spec| Linear::load(loader, spec));
        let [attention_norm, mlp_norm] =
            ModelConfig::norm_names(index).map(|name| RmsNorm::load(loader, name));
        let qk_norms = match config.qk_norm_names(index) {
            Some([q_name, k_name]) => Some([
                PerHeadNorm::load(loader, q_name, config.attention.num_heads)?,
                PerHeadNorm::load(loader, k_name, config.attention.num_kv_heads)?,
            ]),
            None => None,
        };
        Ok(Self {
            index,
            attention_norm: attention_norm?,
            q_proj: q_proj?,
            k_proj: k_proj?,
            v_proj: v_proj?,
            qk_norms,
            o_proj: o_proj?,
            mlp_norm: mlp_norm?,
            gate_proj: gate_proj?,
            up_proj: up_proj?,
            down_proj: down_proj?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        let attention = [&mut self.q_proj, &mut self.k_proj, &mut self.v_proj, &mut self.o_proj];
        let mlp = [&mut self.gate_proj, &mut self.up_proj, &mut self.down_proj];
        attention.into_iter().chain(mlp).try_for_each(|linear| linear.set_adapter(backend, adapter))
    }

    /// Returns whether any weight of this layer gets a gradient in `pass`.
    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        let attention = [&self.q_proj, &self.k_proj, &self.v_proj, &self.o_proj];
        let mlp = [&self.gate_proj, &self.up_proj, &self.down_proj];
        attention.into_iter().chain(mlp).any(|linear| linear.is_trainable(pass))
    }

    /// Runs the layer on `input`, `[T, D]`, and adds the batch's keys and values to `kv_cache`.
    pub fn forward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<LayerOutput<B, LayerActivations<B>>> {
        let attention = self.attention_forward(pass, kv_cache, input)?;
        let mlp = self.mlp_forward(pass, attention.hidden)?;
        let activations =
            LayerActivations { attention: attention.activations, mlp: mlp.activations };
        Ok(LayerOutput { hidden: mlp.hidden, activations })
    }

    /// Adds the batch's keys and values to `kv_cache`, but returns only `rows` of the layer's output,
    /// or `None` if there are no `rows`. Nothing reads the last layer's output at other rows.
    pub fn forward_at_rows(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: &B::Matrix,
        rows: &[usize],
    ) -> Result<Option<B::Matrix>> {
        let projected = self.project_qkv(pass, kv_cache, input)?;
        let attended = kv_cache.attend(pass.batch, self.index, &projected.qkv)?;
        if rows.is_empty() {
            return Ok(None);
        }
        let attended = pass.backend.select_rows(&attended, rows)?;
        let residual = pass.backend.select_rows(input, rows)?;
        let hidden = self.o_proj.forward(pass, &attended, Some(residual))?;
        Ok(Some(self.mlp_forward(pass, hidden)?.hidden))
    }

    /// Adds the gradients of this layer's trainable weights to `grads`.
    /// Returns the gradient of the layer's input if `needs_input_grad`, and otherwise `None`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &B::KvCache,
        activations: LayerActivations<B>,
        grad_output: B::Matrix,
        needs_input_grad: bool,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let LayerActivations { attention, mlp } = activations;
        let grad_mlp_input = self.mlp_backward(pass, mlp, grad_output, grads)?;
        self.attention_backward(pass, kv_cache, attention, grad_mlp_input, needs_input_grad, grads)
    }

    fn project_qkv(
        &self,
        pass: &PassContext<B>,
        kv_cache: &B::KvCache,
        input: &B::Matrix,
    ) -> Result<ProjectedQkv<B>> {
        let normed = self.attention_norm.forward(pass, input)?;
        let mut qk =
            [self.q_proj.forward(pass, &normed, None)?, self.k_proj.forward(pass, &normed, None)?];
        let v = self.v_proj.forward(pass, &normed, None)?;
        let mut qk_before_norms = None;
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            let [q, k] = qk;
            qk = [q_norm.forward(pass, &q)?, k_norm.forward(pass, &k)?];
            qk_before_norms = Some([q, k]);
        }
        let [q, k] = qk;
        let qkv = [kv_cache.apply_rope(q, ROPE_FORWARD)?, kv_cache.apply_rope(k, ROPE_FORWARD)?, v];
        Ok(ProjectedQkv { qkv, qk_before_norms })
    }

    fn attention_forward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<LayerOutput<B, AttentionActivations<B>>> {
        let ProjectedQkv { qkv, qk_before_norms } = self.project_qkv(pass, kv_cache, &input)?;
        let attended = kv_cache.attend(pass.batch, self.index, &qkv)?;
        let hidden = self.o_proj.forward(pass, &attended, Some(input.clone()))?;

        let attended = self.o_proj.is_trainable(pass).then_some(attended);
        let activations = AttentionActivations { input, qk_before_norms, qkv, attended };
        Ok(LayerOutput { hidden, activations })
    }

    fn mlp_forward(
        &self,
        pass: &PassContext<B>,
        input: B::Matrix,
    ) -> Result<LayerOutput<B, MlpActivations<B>>> {
        let normed = self.mlp_norm.forward(pass, &input)?;
        let gate = self.gate_proj.forward(pass, &normed, None)?;
        let up = self.up_proj.forward(pass, &normed, None)?;
        let gated = pass.backend.swiglu(&gate, &up)?;
        let hidden = self.down_proj.forward(pass, &gated, Some(input.clone()))?;
        Ok(LayerOutput { hidden, activations: MlpActivations { input, gate, up } })
    }

    /// Returns the gradient of the MLP block's input, to which the residual path adds
    /// `grad_output`.
    fn mlp_backward(
        &self,
        pass: &PassContext<B>,
        activations: MlpActivations<B>,
        grad_output: B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let MlpActivations { input, gate, up } = activations;

        let gated =
            self.down_proj.is_trainable(pass).then(|| backend.swiglu(&gate, &up)).transpose()?;
        self.down_proj.accumulate_weight_grads(pass, gated.as_ref(), &grad_output, grads)?;
        let [grad_gate, grad_up] = backend.swiglu_backward(
            gate,
            up,
            &self.down_proj.input_grad(pass, &grad_output, None)?,
        )?;

        let normed =
            recompute_normed(pass, &self.mlp_norm, &input, &[&self.gate_proj, &self.up_proj])?;
        self.gate_proj.accumulate_weight_grads(pass, normed.as_ref(), &grad_gate, grads)?;
        self.up_proj.accumulate_weight_grads(pass, normed.as_ref(), &grad_up, grads)?;
        drop(normed);

        let grad_normed = self.gate_proj.input_grad(pass, &grad_gate, None)?;
        let grad_normed = self.up_proj.input_grad(pass, &grad_up, Some(grad_normed))?;
        self.mlp_norm.backward(pass, &input, &grad_normed, grad_output, grads)
    }

    /// Returns the gradient of the attention block's input, if `needs_input_grad`.
    fn attention_backward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &B::KvCache,
        activations: AttentionActivations<B>,
        grad_output: B::Matrix,
        needs_input_grad: bool,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let AttentionActivations { input, qk_before_norms, qkv, attended } = activations;

        self.o_proj.accumulate_weight_grads(pass, attended.as_ref(), &grad_output, grads)?;
        let grad_attended = self.o_proj.input_grad(pass, &grad_output, None)?;
        let [grad_q, grad_k, grad_v] =
            kv_cache.attend_backward(pass.batch, &qkv, &grad_attended)?;
        let mut grad_q = kv_cache.apply_rope(grad_q, ROPE_BACKWARD)?;
        let mut grad_k = kv_cache.apply_rope(grad_k, ROPE_BACKWARD)?;
        if let Some([q_norm, k_norm]) = &self.qk_norms
            && let Some([q, k]) = qk_before_norms
        {
            grad_q = q_norm.backward(pass, &q, &grad_q, grads)?;
            grad_k = k_norm.backward(pass, &k, &grad_k, grads)?;
        }

        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let normed = recompute_normed(pass, &self.attention_norm, &input, &projections)?;
        self.q_proj.accumulate_weight_grads(pass, normed.as_ref(), &grad_q, grads)?;
        self.k_proj.accumulate_weight_grads(pass, normed.as_ref(), &grad_k, grads)?;
        self.v_proj.accumulate_weight_grads(pass, normed.as_ref(), &grad_v, grads)?;
        drop(normed);
        if !needs_input_grad {
            return Ok(None);
        }

        let grad_normed = self.q_proj.input_grad(pass, &grad_q, None)?;
        let grad_normed = self.k_proj.input_grad(pass, &grad_k, Some(grad_normed))?;
        let grad_normed = self.v_proj.input_grad(pass, &grad_v, Some(grad_normed))?;
        self.attention_norm.backward(pass, &input, &grad_normed, grad_output, grads).map(Some)
    }
}

/// Recomputes `norm(input)` if any of the `projections` that read it is trainable, and so needs it.
fn recompute_normed<B: Backend>(
    pass: &PassContext<B>,
    norm: &RmsNorm<B>,
    input: &B::Matrix,
    projections: &[&Linear<B>],
) -> Result<Option<B::Matrix>> {
    let is_needed = projections.iter().any(|linear| linear.is_trainable(pass));
    is_needed.then(|| norm.forward(pass, input)).transpose()
}
