//! Implements one layer, which is two or three blocks on the residual stream.
//!
//! A block has its own file, with its weights, its activations and both passes. `residual.rs` has
//! the norms and the addition that go around every kind of block.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};

use super::attention::{AttentionActivations, AttentionBlock};
use super::cache::DecoderCache;
use super::delta_net::{DeltaNetActivations, DeltaNetBlock};
use super::loader::WeightLoader;
use super::mlp::{MlpActivations, MlpBlock};
use super::pass::{PassContext, PassGrads};
use super::per_layer_input::{PerLayerActivations, PerLayerBlock};
use super::residual::BlockOutput;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::config::MixerConfig;

/// The weights of one layer.
#[derive(Clone)]
pub struct DecoderLayer<B: Backend> {
    hidden_size: usize,
    mixer: Mixer<B>,
    /// Whether only the pass's output rows go on after the mixer. No later block caches anything.
    drops_other_rows: bool,
    mlp: MlpBlock<B>,
    per_layer: Option<PerLayerBlock<B>>,
    output_scale: f32,
    output_scale_name: Option<String>,
}

/// The block that mixes tokens.
#[derive(Clone)]
enum Mixer<B: Backend> {
    Attention(AttentionBlock<B>),
    DeltaNet(DeltaNetBlock<B>),
}

/// The values from a layer's forward pass that its backward pass needs and cannot cheaply
/// recompute.
pub struct LayerActivations<B: Backend> {
    mixer: MixerActivations<B>,
    mlp: MlpActivations<B>,
    per_layer: Option<PerLayerActivations<B>>,
}

enum MixerActivations<B: Backend> {
    Attention(AttentionActivations<B>),
    DeltaNet(DeltaNetActivations<B>),
}

impl<B: Backend> DecoderLayer<B> {
    pub fn load(loader: &WeightLoader<B>, index: usize) -> Result<Self> {
        let config = loader.config;
        let output_scale_name = config.output_scale_name(index);
        let output_scale = match &output_scale_name {
            Some(name) => loader.source.tensor(name)?.to_dtype(DType::F32)?.to_vec1()?[0],
            None => 1.0,
        };
        Ok(Self {
            hidden_size: config.hidden_size,
            mixer: match &config.layers[index].mixer {
                MixerConfig::Attention(block) => {
                    Mixer::Attention(AttentionBlock::load(loader, index, block)?)
                }
                MixerConfig::DeltaNet(block) => {
                    Mixer::DeltaNet(DeltaNetBlock::load(loader, index, *block)?)
                }
            },
            drops_other_rows: index == config.last_caching_layer(),
            mlp: MlpBlock::load(loader, index)?,
            per_layer: PerLayerBlock::load(loader, index)?,
            output_scale,
            output_scale_name,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        match &mut self.mixer {
            Mixer::Attention(block) => block.set_adapter(backend, adapter)?,
            Mixer::DeltaNet(block) => block.set_adapter(backend, adapter)?,
        }
        self.mlp.set_adapter(backend, adapter)?;
        self.per_layer.iter_mut().try_for_each(|block| block.set_adapter(backend, adapter))
    }

    /// Returns whether any weight of this layer gets a gradient in `pass`.
    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        let in_mixer = match &self.mixer {
            Mixer::Attention(block) => block.is_trainable(pass),
            Mixer::DeltaNet(block) => block.is_trainable(pass),
        };
        in_mixer
            || self.mlp.is_trainable(pass)
            || self.per_layer.iter().any(|block| block.is_trainable(pass))
    }

    /// Runs the layer on the residual stream, and adds the batch to `cache`.
    pub fn forward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, LayerActivations<B>>> {
        let (hidden, mixer) = match &self.mixer {
            Mixer::Attention(block) => {
                let output = block.forward(pass, cache, input)?;
                (output.hidden, MixerActivations::Attention(output.activations))
            }
            Mixer::DeltaNet(block) => {
                let output = block.forward(pass, cache, input)?;
                (output.hidden, MixerActivations::DeltaNet(output.activations))
            }
        };
        let BlockOutput { hidden, activations: mlp } =
            self.mlp.forward(pass, self.remaining_rows(pass, hidden)?)?;
        let BlockOutput { hidden, activations: per_layer } = self.after_mlp(pass, hidden)?;
        Ok(BlockOutput { hidden, activations: LayerActivations { mixer, mlp, per_layer } })
    }

    /// Does what `forward` does, and saves nothing for a backward pass.
    pub fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        let hidden = self.remaining_rows(pass, self.mix_no_grad(pass, cache, input)?)?;
        Ok(self.after_mlp(pass, self.mlp.forward_no_grad(pass, hidden)?)?.hidden)
    }

    /// Runs only the mixer, which is all that adds to `cache`.
    pub fn mix_no_grad(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        match &self.mixer {
            Mixer::Attention(block) => block.forward_no_grad(pass, cache, input),
            Mixer::DeltaNet(block) => block.forward_no_grad(pass, cache, input),
        }
    }

    /// Adds the gradients of this layer's trainable weights to `grads`.
    /// Returns the gradient of the layer's input if `needs_input_grad`, and otherwise `None`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        cache: &mut DecoderCache<B>,
        LayerActivations { mixer, mlp, per_layer }: LayerActivations<B>,
        grad_output: B::Matrix,
        needs_input_grad: bool,
        grads: &mut PassGrads<B>,
    ) -> Result<Option<B::Matrix>> {
        if let Some(name) =
            self.output_scale_name.as_ref().filter(|_| pass.settings.train_all_weights)
        {
            // transformers never trains this number, and a zero gradient leaves it as it is.
            grads.weights.insert(name.clone(), Tensor::zeros(1, DType::F32, &Device::Cpu)?);
        }
        let mut grad = pass.scale(grad_output, self.output_scale)?;
        if let Some((block, saved)) = self.per_layer.as_ref().zip(per_layer) {
            grad = block.backward(pass, saved, grad, grads)?;
        }
        grad = self.mlp.backward(pass, mlp, grad, grads.weights)?;
        if self.drops_other_rows {
            grad = pass.to_all_rows(grad, self.hidden_size)?;
        }
        match (&self.mixer, mixer) {
            (Mixer::Attention(block), MixerActivations::Attention(saved)) => {
                block.backward(pass, cache, saved, grad, needs_input_grad, grads)
            }
            (Mixer::DeltaNet(block), MixerActivations::DeltaNet(saved)) => {
                block.backward(pass, cache, saved, grad, needs_input_grad, grads.weights)
            }
            _ => bail!("the activations are those of another layer"),
        }
    }

    fn remaining_rows(&self, pass: &PassContext<B>, hidden: B::Matrix) -> Result<B::Matrix> {
        if self.drops_other_rows { pass.to_output_rows(hidden) } else { Ok(hidden) }
    }

    fn after_mlp(
        &self,
        pass: &PassContext<B>,
        mut hidden: B::Matrix,
    ) -> Result<BlockOutput<B, Option<PerLayerActivations<B>>>> {
        let mut activations = None;
        if let Some(block) = &self.per_layer {
            let output = block.forward(pass, hidden)?;
            (hidden, activations) = (output.hidden, Some(output.activations));
        }
        Ok(BlockOutput { hidden: pass.scale(hidden, self.output_scale)?, activations })
    }
}
