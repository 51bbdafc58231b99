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
//! states = final_norm(hidden)                     [P, D]
//! logits = states · lm_headᵀ                      [P, V]    see lm_head.rs
//! ```
//!
//! `hidden` goes from `T` rows to `P` after the last block that caches anything. In most models the
//! other rows then skip the last MLP. They also skip any upper layers that share keys and values.
//!
//! The backward pass is written by hand, and starts in `backward.rs`. `grad_x` always means
//! `∂loss / ∂x`, and has the shape of `x`.

mod attention;
mod backward;
mod cache;
mod delta_net;
mod input_projections;
mod layer;
mod linear;
mod lm_head;
mod loader;
mod mlp;
mod norm;
mod pass;
mod per_layer_input;
mod qkv;
mod residual;
mod saved;
mod session;

use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;

use self::cache::DecoderCache;
use self::layer::DecoderLayer;
use self::loader::WeightLoader;
use self::norm::RmsNorm;
use self::pass::{PassContext, PassSettings};
use self::per_layer_input::PerLayerEmbedding;
use self::session::CachedDecoder;
use super::adapter::LoraAdapter;
use super::backend::{Backend, BatchLimits, Precision};
use super::batch::TokenBatch;
use super::config::{LM_HEAD, ModelConfig, Rope};
use super::network::{BackwardOptions, DecodeSession, Network};
use super::pack::{PackedBatch, TargetToken};
use super::safetensors::Tensors;
use super::weight_source::WeightSource;

/// A decoder-only transformer whose weights are loaded into the back end `B`.
#[derive(Clone)]
pub struct Decoder<B: Backend> {
    backend: B,
    config: ModelConfig,
    precision: Precision,
    /// Its reference count is the number of clones that share these weights.
    users: Arc<()>,
    /// The distinct RoPEs of the layers. A pass computes each one's table once.
    ropes: Vec<Rope>,
    embedding: B::Weight,
    per_layer_embedding: Option<PerLayerEmbedding<B>>,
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
        source: &dyn WeightSource,
    ) -> Result<Self> {
        let mut ropes: Vec<Rope> = vec![];
        for rope in config.ropes() {
            if !ropes.contains(rope) {
                ropes.push(rope.clone());
            }
        }
        let loader = WeightLoader { backend: &backend, config, ropes: &ropes, precision, source };
        // The layers are not loaded in parallel, because CUDA orders its work per thread.
        let layers = (0..config.layers.len()).map(|index| DecoderLayer::load(&loader, index));
        Ok(Self {
            embedding: loader.load_embedding(&config.embedding_name())?,
            per_layer_embedding: PerLayerEmbedding::load(&loader)?,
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

    fn new_cache(&self) -> DecoderCache<B> {
        DecoderCache::new(&self.backend, &self.config, self.precision)
    }

    /// Prepares `cache` for the batch. Returns the pass, and the input of the first layer.
    fn start_pass<'a>(
        &'a self,
        cache: &mut DecoderCache<B>,
        batch: &'a TokenBatch,
        output_rows: &'a [usize],
        settings: PassSettings,
    ) -> Result<(PassContext<'a, B>, B::Matrix)> {
        cache.prepare(batch)?;
        let backend = &self.backend;
        let rope_tables = self.ropes.iter().map(|rope| backend.rope_table(rope, batch));
        let rope_tables = rope_tables.collect::<Result<_>>()?;
        let mut pass = PassContext {
            backend,
            batch,
            output_rows,
            rope_tables,
            per_layer_inputs: vec![],
            settings,
        };
        let embedded = self.embed(&pass)?;
        if let Some(per_layer) = &self.per_layer_embedding {
            pass.per_layer_inputs = per_layer.forward(&pass, &embedded)?;
        }
        Ok((pass, embedded))
    }

    fn embed(&self, pass: &PassContext<B>) -> Result<B::Matrix> {
        pass.scale(
            self.backend.embed(&self.embedding, &pass.batch.tokens)?,
            self.config.embedding_scale,
        )
    }
}

/// Runs `layers` on the residual stream, and keeps no activations.
fn run_layers<B: Backend>(
    pass: &PassContext<B>,
    cache: &mut DecoderCache<B>,
    layers: &[DecoderLayer<B>],
    hidden: B::Matrix,
) -> Result<B::Matrix> {
    layers.iter().try_fold(hidden, |hidden, layer| layer.forward_no_grad(pass, cache, hidden))
}

impl<B: Backend> Network for Decoder<B> {
    fn config(&self) -> &ModelConfig {
        &self.config
    }

    fn limits(&self) -> BatchLimits {
        self.backend.limits()
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn free_bytes(&self) -> Option<u64> {
        self.backend.free_bytes()
    }

    fn max_cache_bytes(&self) -> usize {
        self.backend.max_cache_bytes()
    }

    fn set_adapter(&mut self, adapter: &LoraAdapter) -> Result<()> {
        if let Some(per_layer) = &mut self.per_layer_embedding {
            per_layer.set_adapter(&self.backend, adapter)?;
        }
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
        wants_states: bool,
        visit: &mut dyn FnMut(&TargetToken, f32, &[f32]),
    ) -> Result<()> {
        let output_rows = pack.predicting_rows();
        let mut cache = self.new_cache();
        let (pass, hidden) =
            self.start_pass(&mut cache, &pack.batch, &output_rows, PassSettings::default())?;
        let hidden = run_layers(&pass, &mut cache, &self.layers, hidden)?;
        let predictions = pack.predictions();
        for chunk in self.split_into_chunks(&predictions) {
            let scored = self.score_chunk(&pass, &hidden, chunk, temperature)?;
            let state_size = if wants_states { self.config.hidden_size } else { 0 };
            let mut visit_chunk = |states: &[f32], stride: usize| {
                for (index, (targets, &log_prob)) in chunk.iter().zip(&scored.log_probs).enumerate()
                {
                    for target in *targets {
                        visit(target, log_prob, &states[index * stride..][..state_size]);
                    }
                }
            };
            if wants_states {
                self.backend.read_rows(&scored.states, &mut visit_chunk)?;
            } else {
                visit_chunk(&[], 0);
            }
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
