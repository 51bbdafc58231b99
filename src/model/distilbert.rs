//! DistilBERT's encoder, in candle's operations.

use anyhow::{Result, ensure};
use candle_core::{D, Tensor};
use candle_nn::{Activation, Embedding, LayerNorm, Linear, VarBuilder, ops};
use serde::Deserialize;

const LAYER_NORM_EPS: f64 = 1e-12;

/// The settings in `config.json`.
#[derive(Deserialize)]
pub struct EncoderConfig {
    pub dim: usize,
    pub max_position_embeddings: usize,
    vocab_size: usize,
    n_layers: usize,
    n_heads: usize,
    hidden_dim: usize,
    activation: Activation,
}

pub struct Encoder {
    words: Embedding,
    positions: Embedding,
    input_norm: LayerNorm,
    layers: Vec<EncoderLayer>,
    num_heads: usize,
    activation: Activation,
}

struct EncoderLayer {
    qkv: [Linear; 3],
    output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    mlp_norm: LayerNorm,
}

impl Encoder {
    pub fn load(weights: &VarBuilder, config: &EncoderConfig) -> Result<Self> {
        let EncoderConfig { dim, hidden_dim, n_heads, .. } = *config;
        ensure!(n_heads > 0 && dim.is_multiple_of(n_heads), "`n_heads` does not divide `dim`");
        let norm = |path: &str| candle_nn::layer_norm(dim, LAYER_NORM_EPS, weights.pp(path));
        let table =
            |rows, name: &str| candle_nn::embedding(rows, dim, weights.pp("embeddings").pp(name));
        let load_layer = |index: usize| -> Result<EncoderLayer> {
            let layer = format!("transformer.layer.{index}");
            let linear =
                |from, to, name: &str| candle_nn::linear(from, to, weights.pp(&layer).pp(name));
            let square = |name: &str| linear(dim, dim, &format!("attention.{name}_lin"));
            Ok(EncoderLayer {
                qkv: [square("q")?, square("k")?, square("v")?],
                output: square("out")?,
                attention_norm: norm(&format!("{layer}.sa_layer_norm"))?,
                up: linear(dim, hidden_dim, "ffn.lin1")?,
                down: linear(hidden_dim, dim, "ffn.lin2")?,
                mlp_norm: norm(&format!("{layer}.output_layer_norm"))?,
            })
        };
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?,
            positions: table(config.max_position_embeddings, "position_embeddings")?,
            input_norm: norm("embeddings.LayerNorm")?,
            layers: (0..config.n_layers).map(load_layer).collect::<Result<_>>()?,
            num_heads: n_heads,
            // The tanh approximation stands in for GELU. The exact function would change stored results.
            activation: if config.activation == Activation::Gelu {
                Activation::NewGelu
            } else {
                config.activation
            },
        })
    }

    /// Returns the hidden states of one text, as `[tokens, dim]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let positions = Tensor::arange(0, ids.dim(0)? as u32, ids.device())?;
        let mut hidden = (ids.apply(&self.words)? + positions.apply(&self.positions)?)?
            .apply(&self.input_norm)?;
        for layer in &self.layers {
            hidden = (self.attend(layer, &hidden)? + hidden)?.apply(&layer.attention_norm)?;
            let mlp = hidden.apply(&layer.up)?.apply(&self.activation)?.apply(&layer.down)?;
            hidden = (mlp + hidden)?.apply(&layer.mlp_norm)?;
        }
        Ok(hidden)
    }

    fn attend(&self, layer: &EncoderLayer, hidden: &Tensor) -> Result<Tensor> {
        let (tokens, dim) = hidden.dims2()?;
        let head_dim = dim / self.num_heads;
        let [q, k, v] = layer.qkv.each_ref().map(|projection| {
            hidden
                .apply(projection)?
                .reshape((tokens, self.num_heads, head_dim))?
                .transpose(0, 1)?
                .contiguous()
        });
        let scores = (q? / (head_dim as f64).sqrt())?.matmul(&k?.t()?.contiguous()?)?;
        let heads = ops::softmax(&scores, D::Minus1)?.matmul(&v?)?;
        Ok(heads.transpose(0, 1)?.reshape((tokens, dim))?.apply(&layer.output)?)
    }
}
