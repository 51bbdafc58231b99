//! Implements a layer's self-attention, forwards and backwards. `mod.rs` defines the symbols.
//!
//! ```text
//! q, k, v  = the projections of block_input, after qkv.rs    [T, Hq·Dh] and [T, Hkv·Dh]
//! attended = attention(q, k, v)                              [T, Hq·Dh]
//! gated    = sigmoid(gate) * attended                        if the layer has an output gate
//! output   = o_proj(gated)                                   [T, D]
//! ```
//!
//! The backward pass takes these lines in reverse.

use anyhow::{Context, Result};

use super::cache::DecoderCache;
use super::input_projections::InputProjections;
use super::linear::Linear;
use super::loader::WeightLoader;
use super::pass::{PassContext, PassGrads};
use super::qkv::{Qkv, QkvTransform};
use super::residual::{BlockOutput, Residual};
use super::saved::SavedActivation;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::{Backend, KvCache};
use crate::model::config::{Activation, AttentionBlockConfig, KvSource};

/// The weights of an attention block.
#[derive(Clone)]
pub struct AttentionBlock<B: Backend> {
    /// The layer whose part of the KV cache this block attends to.
    kv_layer: usize,
    /// Whether a later layer attends to that part too.
    is_kv_shared: bool,
    q_size: usize,
    residual: Residual<B>,
    projections: InputProjections<B>,
    transform: QkvTransform<B>,
    o_proj: Linear<B>,
}

/// What the block's forward pass saves for its backward pass.
pub struct AttentionActivations<B: Backend> {
    input: B::Matrix,
    /// Queries are kept whole, so that the recomputed probabilities are those of the forward pass.
    q: B::Matrix,
    kv: Option<[SavedActivation<B>; 2]>,
    norm_inputs: Vec<SavedActivation<B>>,
    gate: Option<SavedActivation<B>>,
    /// The output of attention, which is kept only if there is a gate or `o_proj` is trainable.
    attended: Option<SavedActivation<B>>,
    post_norm_input: Option<B::Matrix>,
}

impl<B: Backend> AttentionBlock<B> {
    pub fn load(
        loader: &WeightLoader<B>,
        layer: usize,
        config: &AttentionBlockConfig,
    ) -> Result<Self> {
        let projections = loader.config.mixer_projections(layer);
        let kv_layer = if let KvSource::Layer(source) = config.kv_source { source } else { layer };
        Ok(Self {
            kv_layer,
            is_kv_shared: loader.config.is_kv_shared(kv_layer),
            q_size: config.heads.q_size(),
            residual: Residual::load(loader, layer, config.residual)?,
            projections: InputProjections::load(loader, &projections.inputs)?,
            transform: QkvTransform::load(loader, layer, config)?,
            o_proj: Linear::load(loader, projections.output)?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.projections.set_adapter(backend, adapter)?;
        self.o_proj.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.projections.is_trainable(pass) || self.o_proj.is_trainable(pass)
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, AttentionActivations<B>>> {
        let (qkv, norm_inputs) = self.project(pass, &input)?;
        let attended = self.attend(pass, cache, &qkv)?;
        let BlockOutput { hidden, activations: post_norm_input } =
            self.add_output(pass, qkv.gate.as_ref(), &attended, input.clone())?;

        let save = |x| SavedActivation::new(pass, x);
        let keeps_attended = qkv.gate.is_some() || self.o_proj.is_trainable(pass);
        let activations = AttentionActivations {
            input,
            q: qkv.q,
            kv: qkv.kv.map(|[k, v]| anyhow::Ok([save(k)?, save(v)?])).transpose()?,
            norm_inputs: norm_inputs.into_iter().map(save).collect::<Result<_>>()?,
            gate: qkv.gate.map(save).transpose()?,
            attended: keeps_attended.then(|| save(attended)).transpose()?,
            post_norm_input,
        };
        Ok(BlockOutput { hidden, activations })
    }

    pub fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        let (qkv, _) = self.project(pass, &input)?;
        let attended = self.attend(pass, cache, &qkv)?;
        Ok(self.add_output(pass, qkv.gate.as_ref(), &attended, input)?.hidden)
    }

    /// Adds the gradients of the trainable weights to `grads`, and returns that of the input if
    /// `needs_input_grad`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        activations: AttentionActivations<B>,
        grad_hidden: B::Matrix,
        needs_input_grad: bool,
        grads: &mut PassGrads<B>,
    ) -> Result<Option<B::Matrix>> {
        let backend = pass.backend;
        let AttentionActivations { input, q, kv, norm_inputs, gate, attended, post_norm_input } =
            activations;

        let grad_output =
            self.residual.output_grad(pass, post_norm_input, &grad_hidden, grads.weights)?;
        let attended = || attended.context("attention's output was not saved")?.restore(pass);
        let (grad_attended, grad_gate) = match gate {
            None => (self.o_proj.backward(pass, attended, &grad_output, grads.weights)?, None),
            Some(gate) => {
                let (gate, attended) = (gate.restore(pass)?, attended()?);
                let gated = || backend.glu(Activation::Sigmoid, &gate, &attended);
                let grad_gated = self.o_proj.backward(pass, gated, &grad_output, grads.weights)?;
                let [grad_gate, grad_attended] =
                    backend.glu_backward(Activation::Sigmoid, gate, attended, grad_gated)?;
                (grad_attended, Some(grad_gate))
            }
        };
        drop(grad_output);

        let kv = kv.map(|[k, v]| anyhow::Ok([k.restore(pass)?, v.restore(pass)?])).transpose()?;
        let grad_qkv = Qkv {
            gate: grad_gate,
            ..self.attend_backward(pass, cache, q, kv, grad_attended, grads)?
        };
        let grad_projected = self.transform.backward(pass, grad_qkv, norm_inputs, grads.weights)?;
        let grad_hidden = needs_input_grad.then_some(grad_hidden);
        self.projections.backward(
            pass,
            &self.residual,
            &input,
            grad_projected,
            grad_hidden,
            grads.weights,
        )
    }

    fn project(
        &self,
        pass: &PassContext<B>,
        input: &B::Matrix,
    ) -> Result<(Qkv<B>, Vec<B::Matrix>)> {
        self.transform.forward(pass, self.projections.forward(pass, &self.residual, input)?)
    }

    fn attend(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        qkv: &Qkv<B>,
    ) -> Result<B::Matrix> {
        let Some(kv @ [k, v]) = &qkv.kv else {
            return pass.to_output_rows(cache.kv.attend(pass.batch, self.kv_layer, &qkv.q)?);
        };
        cache.kv.store(pass.batch, self.kv_layer, k, v)?;
        let attended = cache.kv.attend(pass.batch, self.kv_layer, &qkv.q)?;
        match (pass.settings.keeps_cache, self.is_kv_shared) {
            (true, _) => {}
            (false, true) => drop(cache.shared_kv.insert(self.kv_layer, kv.clone())),
            (false, false) => cache.kv.clear_layer(self.kv_layer),
        }
        Ok(attended)
    }

    /// The gradients of shared keys and values add up in `grads`, until the layer that owns them
    /// takes the sum.
    fn attend_backward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        q: B::Matrix,
        own_kv: Option<[B::Matrix; 2]>,
        mut grad_attended: B::Matrix,
        grads: &mut PassGrads<B>,
    ) -> Result<Qkv<B>> {
        if own_kv.is_none() {
            grad_attended = pass.to_all_rows(grad_attended, self.q_size)?;
        }
        let [k, v] = own_kv
            .as_ref()
            .or(cache.shared_kv.get(&self.kv_layer))
            .context("the shared keys were not saved")?;
        let [grad_q, mut grad_k, mut grad_v] =
            cache.kv.attend_backward(pass.batch, self.kv_layer, [&q, k, v], &grad_attended)?;
        if let Some([later_k, later_v]) = grads.shared_kv.remove(&self.kv_layer) {
            grad_k = pass.backend.add(grad_k, &later_k)?;
            grad_v = pass.backend.add(grad_v, &later_v)?;
        }
        if own_kv.is_some() {
            return Ok(Qkv { q: grad_q, kv: Some([grad_k, grad_v]), gate: None });
        }
        grads.shared_kv.insert(self.kv_layer, [grad_k, grad_v]);
        Ok(Qkv { q: grad_q, kv: None, gate: None })
    }

    fn add_output(
        &self,
        pass: &PassContext<B>,
        gate: Option<&B::Matrix>,
        attended: &B::Matrix,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, Option<B::Matrix>>> {
        let gated =
            gate.map(|gate| pass.backend.glu(Activation::Sigmoid, gate, attended)).transpose()?;
        self.residual.add_output(pass, &self.o_proj, gated.as_ref().unwrap_or(attended), input)
    }
}
