//! Implements the one transformer decoder that every model family uses for training, scoring and
//! generation.
//!
//! The files of this folder write shapes with these symbols:
//!
//! ```text
//! T    tokens in the batch, one row each     Hq   num_heads
//! D    hidden_size                           Hkv  num_kv_heads
//! F    intermediate_size                     Dh   head_dim
//! V    vocab_size                            r    the LoRA rank
//! P    predictions: the rows that need logits
//! ```
//!
//! The forward pass is:
//!
//! ```text
//! hidden = embedding[tokens] · embedding_scale    [T, D]
//! hidden = layer(hidden), for each layer          [T, D]    see layer.rs
//! states = final_norm(hidden[predicting rows])    [P, D]
//! logits = states · lm_headᵀ                      [P, V]    see lm_head.rs
//! ```
//!
//! The backward pass is written by hand, and starts in `backward.rs`. `grad_x` always means
//! `∂loss / ∂x`, and has the shape of `x`.

mod attention;
mod backward;
mod input_projections;
mod layer;
mod linear;
mod lm_head;
mod loader;
mod mlp;
mod norm;
mod pass;
mod residual;
mod saved;
mod session;

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;

use self::layer::DecoderLayer;
use self::loader::WeightLoader;
use self::norm::RmsNorm;
use self::pass::PassContext;
use self::session::CachedDecoder;
use super::adapter::LoraAdapter;
use super::backend::{Backend, BatchLimits, KvCache, Precision};
use super::batch::TokenBatch;
use super::config::{LM_HEAD, ModelConfig, Rope};
use super::network::{BackwardOptions, DecodeSession, Network, TensorSource};
use super::pack::{PackedBatch, TargetToken};
use super::safetensors::Tensors;

/// A decoder-only transformer whose weights are loaded into the back end `B`.
#[derive(Clone)]
pub struct Decoder<B: Backend> {
    backend: B,
    config: ModelConfig,
    precision: Precision,
    /// Clones share their weights and this, whose count tells whether any other clone is left.
    users: Arc<()>,
    /// The distinct RoPEs of the layers. A pass computes each one's table once.
    ropes: Vec<Rope>,
    embedding: B::Weight,
    layers: Vec<DecoderLayer<B>>,
    final_norm: RmsNorm<B>,
    /// This is `None` with `tie_word_embeddings`, where `embedding` doubles as the LM head.
    untied_lm_head: Option<B::Weight>,
}

impl<B: Backend> Decoder<B> {
    pub fn load(
        backend: B,
        config: &ModelConfig,
        precision: Precision,
        source: TensorSource,
    ) -> Result<Self> {
        let mut ropes: Vec<Rope> = vec![];
        for rope in config.layers.iter().filter_map(|layer| layer.attention.rope.as_ref()) {
            if !ropes.contains(rope) {
                ropes.push(rope.clone());
            }
        }
        let loader = WeightLoader { backend: &backend, config, ropes: &ropes, precision, source };
        // The layers are not loaded in parallel, because CUDA orders its work per thread.
        let layers = (0..config.layers.len()).map(|index| DecoderLayer::load(&loader, index));
        Ok(Self {
            embedding: loader.load_embedding(&config.embedding_name())?,
            untied_lm_head: (!config.tie_word_embeddings)
                .then(|| loader.load_embedding(LM_HEAD))
                .transpose()?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: RmsNorm::load(&loader, config.final_norm())?,
            config: config.clone(),
            precision,
            users: Arc::new(()),
            ropes,
            backend,
        })
    }

    fn new_kv_cache(&self) -> B::KvCache {
        let heads = self.config.layers.iter().map(|layer| layer.attention.heads);
        self.backend.new_kv_cache(heads.collect(), self.precision)
    }

    fn start_pass<'a>(&'a self, batch: &'a TokenBatch) -> Result<PassContext<'a, B>> {
        PassContext::new(&self.backend, &self.ropes, batch)
    }

    /// Embeds the batch and runs `layers`, keeping no activations. Returns the hidden states,
    /// `[T, D]`.
    fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        layers: &[DecoderLayer<B>],
    ) -> Result<B::Matrix> {
        kv_cache.prepare(pass.batch)?;
        let embedded = self.backend.embed(&self.embedding, &pass.batch.tokens)?;
        let mut hidden = pass.scale(embedded, self.config.embedding_scale)?;
        for layer in layers {
            hidden = layer.forward_no_grad(pass, kv_cache, hidden)?;
        }
        Ok(hidden)
    }
}

impl<B: Backend> Network for Decoder<B> {
    fn limits(&self) -> BatchLimits {
        self.backend.limits()
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn max_short_context(&self) -> usize {
        self.config.max_short_context()
    }

    fn free_bytes(&self) -> Option<u64> {
        self.backend.free_bytes()
    }

    fn set_adapter(&mut self, adapter: &LoraAdapter) -> Result<()> {
        self.layers.iter_mut().try_for_each(|layer| layer.set_adapter(&self.backend, adapter))
    }

    fn share(&self) -> Box<dyn Network> {
        Box::new(self.clone())
    }

    fn is_shared(&self) -> bool {
        Arc::strong_count(&self.users) > 1
    }

    fn score(
        &self,
        pack: &PackedBatch,
        temperature: f32,
        visit: &mut dyn FnMut(&TargetToken, f32, &[f32]),
    ) -> Result<()> {
        let pass = PassContext { keeps_kv_cache: false, ..self.start_pass(&pack.batch)? };
        let hidden = self.forward_no_grad(&pass, &mut self.new_kv_cache(), &self.layers)?;
        let predictions = pack.predictions();
        for chunk in self.split_into_chunks(&predictions) {
            let scored = self.score_chunk(&pass, &hidden, chunk, temperature)?;
            self.backend.read_rows(&scored.states, &mut |states, stride| {
                for (index, (targets, &log_prob)) in chunk.iter().zip(&scored.log_probs).enumerate()
                {
                    let state = &states[index * stride..][..self.config.hidden_size];
                    for target in *targets {
                        visit(target, log_prob, state);
                    }
                }
            })?;
        }
        Ok(())
    }

    fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let logits = self.apply_lm_head(&self.backend.to_matrix(hidden_states)?)?;
        self.backend.to_tensor(&logits)
    }

    fn forward_backward(
        &self,
        pack: &PackedBatch,
        options: &BackwardOptions,
        grads: &mut Tensors,
    ) -> Result<Vec<f32>> {
        self.compute_grads(pack, options, grads)
    }

    fn decode_session(&self) -> Box<dyn DecodeSession + '_> {
        Box::new(CachedDecoder::new(self))
    }
}
