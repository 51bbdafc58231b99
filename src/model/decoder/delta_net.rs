//! Implements a Gated DeltaNet block, forwards and backwards. `backend/recurrent.rs` defines its
//! convolution and its delta rule.
//!
//! ```text
//! mixed, z, b, a = the four projections of block_input
//! q, k, v        = the parts of convolve(mixed)
//! q, k           = each head of q and of k at length 1, and q then divided by √key_head_dim
//! recalled       = delta_rule(q, k, v, a, b)                   [T, value_size]
//! gated          = silu(z) * norm(recalled)                    [T, value_size]
//! output         = out_proj(gated)                             [T, D]
//! ```
//!
//! The backward pass takes these lines in reverse, and recomputes `q`, `k` and `v` from `mixed`.

use anyhow::Result;
use candle_core::Tensor;

use super::cache::DecoderCache;
use super::input_projections::{InputProjections, into_array};
use super::linear::Linear;
use super::loader::WeightLoader;
use super::norm::RmsNorm;
use super::pass::{PassContext, accumulate_grad};
use super::residual::{BlockOutput, Residual};
use super::saved::SavedActivation;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::backend::recurrent::{ConvLayout, DeltaRuleInputs, RecurrentCache};
use crate::model::config::{Activation, DeltaNetConfig};
use crate::model::safetensors::Tensors;

/// This is added to a head's squared length before it is divided by its length.
const L2_NORM_EPS: f32 = 1e-6;

/// The weights of a Gated DeltaNet block.
#[derive(Clone)]
pub struct DeltaNetBlock<B: Backend> {
    /// The layer's position in the decoder, which selects its recurrent states.
    layer: usize,
    config: DeltaNetConfig,
    residual: Residual<B>,
    projections: InputProjections<B>,
    /// This is `[conv_kernel_size, conv_size]`, which is the stored weight transposed.
    conv: NamedMatrix<B>,
    a_log: NamedMatrix<B>,
    dt_bias: NamedMatrix<B>,
    qk_norms: [RmsNorm<B>; 2],
    norm: RmsNorm<B>,
    out_proj: Linear<B>,
}

/// A weight, with the name that it has in a checkpoint.
#[derive(Clone)]
struct NamedMatrix<B: Backend> {
    name: String,
    values: B::Matrix,
}

/// What the block's forward pass saves for its backward pass.
pub struct DeltaNetActivations<B: Backend> {
    input: B::Matrix,
    mixed: SavedActivation<B>,
    z: SavedActivation<B>,
    b: B::Matrix,
    a: B::Matrix,
    recalled: SavedActivation<B>,
}

/// The delta rule's queries, keys and values, and the first two as they were before their norms.
struct ConvolvedQkv<B: Backend> {
    qkv: [B::Matrix; 3],
    norm_inputs: [B::Matrix; 2],
}

impl<B: Backend> DeltaNetBlock<B> {
    pub fn load(loader: &WeightLoader<B>, layer: usize, config: DeltaNetConfig) -> Result<Self> {
        let projections = loader.config.mixer_projections(layer);
        let names = loader.config.delta_net_tensors(layer, &config);
        let conv = loader.source.tensor(&names.conv)?.squeeze(1)?.t()?.contiguous()?;
        let load_vector = |name: String| {
            anyhow::Ok(NamedMatrix { values: loader.load_vectors([name.clone()])?, name })
        };
        // An RMSNorm gives a head the length √width, so its factor makes up the difference.
        let width = config.key_head_dim as f32;
        let l2_norm = |factor| {
            RmsNorm::constant(loader.backend, config.key_head_dim, factor, L2_NORM_EPS / width)
        };
        Ok(Self {
            layer,
            config,
            residual: Residual::load(loader, layer, config.residual)?,
            projections: InputProjections::load(loader, &projections.inputs)?,
            conv: NamedMatrix { name: names.conv, values: loader.backend.to_matrix(&conv)? },
            a_log: load_vector(names.a_log)?,
            dt_bias: load_vector(names.dt_bias)?,
            qk_norms: [l2_norm(width.recip())?, l2_norm(width.sqrt().recip())?],
            norm: RmsNorm::load(loader, names.norm)?,
            out_proj: Linear::load(loader, projections.output)?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.projections.set_adapter(backend, adapter)?;
        self.out_proj.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.projections.is_trainable(pass) || self.out_proj.is_trainable(pass)
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, DeltaNetActivations<B>>> {
        let [mixed, z, b, a] =
            into_array(self.projections.forward(pass, &self.residual, &input)?)?;
        let recalled = self.recall(pass, cache, &mixed, &a, &b)?;
        let hidden = self.add_output(pass, &z, &recalled, input.clone())?;
        let save = |x| SavedActivation::new(pass, x);
        let (mixed, z, recalled) = (save(mixed)?, save(z)?, save(recalled)?);
        Ok(BlockOutput {
            hidden,
            activations: DeltaNetActivations { input, mixed, z, b, a, recalled },
        })
    }

    pub fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        let [mixed, z, b, a] =
            into_array(self.projections.forward(pass, &self.residual, &input)?)?;
        self.add_output(pass, &z, &self.recall(pass, cache, &mixed, &a, &b)?, input)
    }

    /// Adds the gradients of the trainable weights to `grads`, and returns that of the input if
    /// `needs_input_grad`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        activations: DeltaNetActivations<B>,
        grad_hidden: B::Matrix,
        needs_input_grad: bool,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let backend = pass.backend;
        let DeltaNetActivations { input, mixed, z, b, a, recalled } = activations;
        let (mixed, z, recalled) =
            (mixed.restore(pass)?, z.restore(pass)?, recalled.restore(pass)?);

        let normed = self.norm.forward(pass, &recalled, None)?;
        let gated = || backend.glu(Activation::Silu, &z, &normed);
        let grad_gated = self.out_proj.backward(pass, gated, &grad_hidden, grads)?;
        let [grad_z, grad_normed] =
            backend.glu_backward(Activation::Silu, z, normed, grad_gated)?;
        let grad_recalled = self.norm.backward(pass, &recalled, &grad_normed, None, grads)?;

        let states = cache.recurrent()?;
        let ConvolvedQkv { qkv, norm_inputs } = self.convolve(pass, states, &mixed)?;
        let mut grad =
            states.delta_rule_backward(pass.batch, self.inputs(&qkv, &a, &b), &grad_recalled)?;
        states.clear_layer(self.layer);
        for ((norm, x), grad) in self.qk_norms.iter().zip(norm_inputs).zip(&mut grad.qkv) {
            *grad = norm.backward(pass, &x, grad, None, grads)?;
        }
        let [grad_sums, grad_mixed] = states.convolve_backward(
            &mixed,
            &self.conv.values,
            backend.concat_columns(&grad.qkv)?,
        )?;
        if pass.settings.train_all_weights {
            accumulate_grad(
                grads,
                self.conv.name.clone(),
                self.conv_grad(pass, &mixed, &grad_sums)?,
            )?;
            accumulate_grad(grads, self.a_log.name.clone(), backend.sum_rows(&grad.a_log, None)?)?;
            accumulate_grad(grads, self.dt_bias.name.clone(), backend.sum_rows(&grad.a, None)?)?;
        }
        let grad_projected = vec![grad_mixed, grad_z, grad.b, grad.a];
        let grad_hidden = needs_input_grad.then_some(grad_hidden);
        self.projections.backward(pass, &self.residual, &input, grad_projected, grad_hidden, grads)
    }

    fn convolve(
        &self,
        pass: &PassContext<B>,
        states: &mut dyn RecurrentCache<B::Matrix>,
        mixed: &B::Matrix,
    ) -> Result<ConvolvedQkv<B>> {
        let convolved = states.convolve(pass.batch, self.layer, mixed, &self.conv.values)?;
        let widths = [self.config.key_size(), self.config.key_size(), self.config.value_size()];
        let [q, k, v] = into_array(pass.backend.split_columns(convolved, &widths)?)?;
        let [q_norm, k_norm] = &self.qk_norms;
        let qkv = [q_norm.forward(pass, &q, None)?, k_norm.forward(pass, &k, None)?, v];
        Ok(ConvolvedQkv { qkv, norm_inputs: [q, k] })
    }

    fn inputs<'a>(
        &'a self,
        qkv: &'a [B::Matrix; 3],
        a: &'a B::Matrix,
        b: &'a B::Matrix,
    ) -> DeltaRuleInputs<'a, B::Matrix> {
        DeltaRuleInputs { qkv, a, b, a_log: &self.a_log.values, dt_bias: &self.dt_bias.values }
    }

    fn recall(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        mixed: &B::Matrix,
        a: &B::Matrix,
        b: &B::Matrix,
    ) -> Result<B::Matrix> {
        let states = cache.recurrent()?;
        let qkv = self.convolve(pass, states, mixed)?.qkv;
        let recalled = states.delta_rule(pass.batch, self.layer, self.inputs(&qkv, a, b))?;
        if !pass.settings.keeps_cache {
            states.clear_layer(self.layer);
        }
        Ok(recalled)
    }

    fn add_output(
        &self,
        pass: &PassContext<B>,
        z: &B::Matrix,
        recalled: &B::Matrix,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        let gated =
            pass.backend.glu(Activation::Silu, z, &self.norm.forward(pass, recalled, None)?)?;
        Ok(self.residual.add_output(pass, &self.out_proj, &gated, input)?.hidden)
    }

    /// Returns the gradient of the convolution's weight, in its stored shape.
    fn conv_grad(
        &self,
        pass: &PassContext<B>,
        mixed: &B::Matrix,
        grad_sums: &B::Matrix,
    ) -> Result<Tensor> {
        let backend = pass.backend;
        let layout = ConvLayout::new(pass.batch, self.config.conv_kernel_size);
        let tap_grad = |tap| {
            let (rows, inputs) = layout.rows_at_tap(tap);
            if rows.is_empty() {
                return backend.sum_rows(&backend.zeros(1, self.config.conv_size())?, None);
            }
            backend.sum_rows(
                &backend.select_rows(grad_sums, &rows)?,
                Some(&backend.select_rows(mixed, &inputs)?),
            )
        };
        let taps: Vec<Tensor> =
            (0..self.config.conv_kernel_size).map(tap_grad).collect::<Result<_>>()?;
        Ok(Tensor::stack(&taps, 1)?.unsqueeze(1)?.contiguous()?)
    }
}
