//! The one decoder, for Llama, Qwen2 and Qwen3, that training, scoring and generation all run.

mod layer;
mod linear;
mod output;

use std::collections::btree_map::Entry;

use anyhow::Result;
use candle_core::Tensor;

use self::layer::{Layer, Tape};
use self::linear::Norm;
use super::adapter::Adapter;
use super::backend::{Backend, BatchLimits, KvCache, Precision};
use super::batch::Batch;
use super::config::{EMBEDDING, FINAL_NORM, HEAD, ModelConfig};
use super::generate::{SampleRequests, SampledToken};
use super::network::{BackwardOptions, DecodeSession, Dropout, Network, TensorSource};
use super::pack::{PackedBatch, TargetToken};
use super::safetensors::Tensors;

pub struct Decoder<B: Backend> {
    backend: B,
    config: ModelConfig,
    embedding: B::Weight,
    layers: Vec<Layer<B>>,
    norm: Norm<B>,
    /// Absent where the embedding doubles as the output layer.
    head: Option<B::Weight>,
}

struct Loader<'a, B> {
    backend: &'a B,
    config: &'a ModelConfig,
    precision: Precision,
    source: TensorSource<'a>,
}

impl<B: Backend> Loader<'_, B> {
    fn weight(&self, name: &str) -> Result<B::Weight> {
        self.backend.pack_weight(&(self.source)(name)?, self.precision)
    }

    fn row(&self, name: &str) -> Result<B::Matrix> {
        self.backend.to_matrix(&(self.source)(name)?.unsqueeze(0)?)
    }
}

/// What every layer needs to know of the pass that it is part of.
struct Pass<'a, B> {
    backend: &'a B,
    batch: &'a Batch,
    all_weights: bool,
    dropout: Option<Dropout>,
}

enum Kept<B: Backend> {
    Tape(Tape<B>),
    Input(B::Matrix),
}

fn accumulate(gradients: &mut Tensors, name: String, gradient: Tensor) -> Result<()> {
    match gradients.entry(name) {
        Entry::Occupied(mut sum) => *sum.get_mut() = (sum.get() + gradient)?,
        Entry::Vacant(place) => drop(place.insert(gradient)),
    }
    Ok(())
}

impl<B: Backend> Decoder<B> {
    pub fn load(
        backend: B,
        config: &ModelConfig,
        precision: Precision,
        source: TensorSource,
    ) -> Result<Self> {
        let loader = Loader { backend: &backend, config, precision, source };
        // On this thread alone: CUDA orders its work per thread.
        let layers = (0..config.num_layers).map(|index| Layer::load(&loader, index));
        Ok(Self {
            embedding: loader.weight(EMBEDDING)?,
            head: (!config.tie_word_embeddings).then(|| loader.weight(HEAD)).transpose()?,
            layers: layers.collect::<Result<_>>()?,
            norm: Norm::load(&loader, FINAL_NORM.to_owned())?,
            config: config.clone(),
            backend,
        })
    }

    fn head(&self) -> (&'static str, &B::Weight) {
        self.head.as_ref().map_or((EMBEDDING, &self.embedding), |head| (HEAD, head))
    }

    fn attention(&self) -> B::KvCache {
        self.backend.new_kv_cache(&self.config.attention, self.config.num_layers)
    }

    fn inference<'a>(&'a self, batch: &'a Batch) -> Pass<'a, B> {
        Pass { backend: &self.backend, batch, all_weights: false, dropout: None }
    }

    /// Embeds the batch and runs the first `layers` layers, keeping nothing for a backward pass.
    fn run(&self, pass: &Pass<B>, attention: &mut B::KvCache, layers: usize) -> Result<B::Matrix> {
        attention.prepare(pass.batch)?;
        let embedded = self.backend.embed(&self.embedding, &pass.batch.tokens)?;
        self.layers[..layers]
            .iter()
            .try_fold(embedded, |x, layer| Ok(layer.forward(pass, attention, x)?.0))
    }
}

impl<B: Backend> Network for Decoder<B> {
    fn limits(&self) -> BatchLimits {
        self.backend.limits()
    }

    fn free_bytes(&self) -> Option<u64> {
        self.backend.free_bytes()
    }

    fn set_adapter(&mut self, adapter: &Adapter) -> Result<()> {
        self.layers.iter_mut().try_for_each(|layer| layer.adapt(&self.backend, adapter))
    }

    fn score(
        &self,
        pack: &PackedBatch,
        temperature: f32,
        visit: &mut dyn FnMut(&TargetToken, f32, &[f32]),
    ) -> Result<()> {
        let pass = self.inference(&pack.batch);
        let hidden = self.run(&pass, &mut self.attention(), self.layers.len())?;
        self.chunks(&pass, &hidden, &pack.predictions(), temperature).try_for_each(|chunk| {
            let chunk = chunk?;
            self.backend.read_rows(&chunk.states, &mut |states, stride| {
                for ((targets, log_prob), state) in chunk.scored().zip(states.chunks(stride)) {
                    let state = &state[..self.config.hidden_size];
                    targets.iter().for_each(|target| visit(target, log_prob, state));
                }
            })
        })
    }

    fn logits(&self, states: &Tensor) -> Result<Tensor> {
        let backend = &self.backend;
        backend.to_tensor(&backend.linear(&backend.to_matrix(states)?, self.head().1, None)?)
    }

    fn forward_backward(
        &self,
        pack: &PackedBatch,
        learning: &BackwardOptions,
        gradients: &mut Tensors,
    ) -> Result<Vec<f32>> {
        let BackwardOptions {
            train_all_weights: all_weights,
            checkpointing: recompute,
            dropout,
            loss,
        } = *learning;
        let (backend, batch) = (&self.backend, &pack.batch);
        let pass = Pass { backend, batch, all_weights, dropout };
        let frozen = self.layers.iter().take_while(|layer| !layer.learns(&pass)).count();

        let mut attention = self.attention();
        let mut hidden = self.run(&pass, &mut attention, frozen)?;
        let mut tapes = vec![];
        for layer in &self.layers[frozen..] {
            let (output, tape) = layer.forward(&pass, &mut attention, hidden)?;
            hidden = output;
            tapes.push((layer, if recompute { Kept::Input(tape.input) } else { Kept::Tape(tape) }));
        }

        let (log_probs, d_states) =
            self.head_backward(&pass, &hidden, &pack.predictions(), loss, gradients)?;
        let zeros = backend.zeros(batch.tokens.len(), self.config.hidden_size)?;
        let mut dy = self.norm.backward(&pass, &hidden, &d_states, zeros, gradients)?;
        while let Some((layer, kept)) = tapes.pop() {
            let tape = match kept {
                Kept::Tape(tape) => tape,
                Kept::Input(input) => layer.forward(&pass, &mut attention, input)?.1,
            };
            let below = all_weights || !tapes.is_empty();
            match layer.backward(&pass, &attention, tape, dy, below, gradients)? {
                Some(dx) => dy = dx,
                None => return Ok(log_probs),
            }
        }
        let rows: Vec<usize> = batch.tokens.iter().map(|&token| token as usize).collect();
        let table = backend.add_rows(
            &dy,
            &rows,
            backend.zeros(self.config.vocab_size, self.config.hidden_size)?,
        )?;
        accumulate(gradients, EMBEDDING.to_owned(), backend.to_tensor(&table)?)?;
        Ok(log_probs)
    }

    fn decode_session(&self) -> Box<dyn DecodeSession + '_> {
        Box::new(Decoding { decoder: self, attention: self.attention() })
    }
}

struct Decoding<'a, B: Backend> {
    decoder: &'a Decoder<B>,
    attention: B::KvCache,
}

impl<B: Backend> Decoding<'_, B> {
    fn read(&mut self, batch: &Batch, rows: &[usize]) -> Result<B::Matrix> {
        let Decoder { backend, layers, norm, .. } = self.decoder;
        let pass = self.decoder.inference(batch);
        let hidden = self.decoder.run(&pass, &mut self.attention, layers.len())?;
        let normed = norm.forward(&pass, &backend.select_rows(&hidden, rows)?)?;
        backend.linear(&normed, self.decoder.head().1, None)
    }
}

impl<B: Backend> DecodeSession for Decoding<'_, B> {
    fn step(
        &mut self,
        batch: &Batch,
        rows: &[usize],
        asks: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        self.decoder.backend.sample(&self.read(batch, rows)?, asks)
    }

    #[cfg(test)]
    fn logits(&mut self, batch: &Batch, rows: &[usize]) -> Result<Tensor> {
        self.decoder.backend.to_tensor(&self.read(batch, rows)?)
    }
}
