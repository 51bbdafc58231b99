//! Describes a model's architecture in llama.cpp's metadata, and refuses what it cannot express.

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::gguf_file::Value;

use super::Metadata;
use crate::model::config::{Activation, AttentionBlockConfig, LayerConfig, ModelConfig, Rope};
use crate::model::files::{CONFIG, ModelFiles};

/// In llama.cpp's Gemma 3, each layer whose number this divides has no sliding window.
const GEMMA_WINDOW_PATTERN: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Gemma3,
}

impl Architecture {
    pub fn of(files: &ModelFiles) -> Result<Self> {
        Ok(match files.json(CONFIG)?["model_type"].as_str().unwrap_or_default() {
            "llama" | "mistral" => Self::Llama,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            "gemma3" | "gemma3_text" => Self::Gemma3,
            other => bail!(
                "its family is `{other}`, and only llama, mistral, qwen2, qwen3 and gemma3 are written"
            ),
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Gemma3 => "gemma3",
        }
    }

    pub fn metadata(self, config: &ModelConfig) -> Result<Metadata> {
        config
            .layers
            .iter()
            .zip(1..)
            .try_for_each(|(layer, number)| self.check_layer(config, layer, number))?;
        let (attention, mlp) = (attention_of(&config.layers[0])?, &config.layers[0].mlp);
        let count = |value: usize| Value::U32(value as u32);
        let mut settings = vec![
            ("block_count", count(config.layers.len())),
            ("context_length", count(config.max_position_embeddings)),
            ("embedding_length", count(config.hidden_size)),
            ("feed_forward_length", count(mlp.intermediate_size)),
            ("vocab_size", count(config.vocab_size)),
            ("attention.head_count", count(attention.heads.num_heads)),
            ("attention.head_count_kv", count(attention.heads.num_kv_heads)),
            ("attention.key_length", count(attention.heads.head_dim)),
            ("attention.value_length", count(attention.heads.head_dim)),
            ("attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps)),
            ("rope.dimension_count", count(attention.heads.head_dim)),
        ];
        settings.extend(rope_settings(global_rope(config).context("it has no RoPE")?)?);
        if self == Self::Gemma3 {
            settings.extend(
                attention
                    .heads
                    .sliding_window
                    .map(|window| ("attention.sliding_window", count(window))),
            );
            settings.extend(
                attention
                    .rope
                    .iter()
                    .map(|rope| ("rope.freq_base_swa", Value::F32(rope.parameters.rope_theta))),
            );
            settings.extend(
                config.logits_softcap.map(|cap| ("final_logit_softcapping", Value::F32(cap))),
            );
        }
        let name = self.name();
        let settings = settings.into_iter().map(|(key, value)| (format!("{name}.{key}"), value));
        Ok([("general.architecture".to_owned(), Value::String(name.to_owned()))]
            .into_iter()
            .chain(settings)
            .collect())
    }

    /// Fails if layer `number`, counted from 1, has something that llama.cpp would ignore.
    fn check_layer(self, config: &ModelConfig, layer: &LayerConfig, number: usize) -> Result<()> {
        let (attention, mlp) = (attention_of(layer)?, &layer.mlp);
        let is_gemma = self == Self::Gemma3;
        let window = attention.heads.sliding_window;
        let has_usual_window = if is_gemma {
            window.is_none() == number.is_multiple_of(GEMMA_WINDOW_PATTERN)
        } else {
            window.is_none_or(|window| window >= config.max_position_embeddings)
        };
        let has_usual_biases = match self {
            Self::Llama => true,
            Self::Qwen2 => !attention.output_bias,
            Self::Qwen3 | Self::Gemma3 => !attention.qkv_bias && !attention.output_bias,
        };
        let is_local_scaled = is_gemma
            && window.is_some()
            && attention.rope.iter().any(|rope| rope.parameters.rope_type != "default");
        for (is_usual, what) in [
            (has_usual_window, "pattern of sliding windows"),
            (has_usual_biases, "attention biases"),
            ((mlp.activation == Activation::GeluTanh) == is_gemma, "activation"),
            (attention.heads.softcap.is_none(), "cap on attention scores"),
            (!is_local_scaled, "rotary scaling in sliding windows"),
        ] {
            ensure!(is_usual, "llama.cpp's `{}` would ignore its {what}", self.name());
        }
        Ok(())
    }
}

pub fn attention_of(layer: &LayerConfig) -> Result<&AttentionBlockConfig> {
    layer.attention().context("it has a layer without attention")
}

/// Returns the RoPE of the layers that have no sliding window, or else that of the first layer.
fn global_rope(config: &ModelConfig) -> Option<&Rope> {
    let blocks = || config.layers.iter().filter_map(LayerConfig::attention);
    let global = blocks().find(|attention| attention.heads.sliding_window.is_none());
    global.or(blocks().next())?.rope.as_ref()
}

/// Returns the tensor with which llama.cpp applies Llama 3's scaling, if the model has that.
pub fn rope_divisors(config: &ModelConfig) -> Option<Vec<f32>> {
    global_rope(config)
        .filter(|rope| rope.parameters.rope_type == "llama3")
        .map(Rope::frequency_divisors)
}

fn rope_settings(Rope { parameters, .. }: &Rope) -> Result<Vec<(&'static str, Value)>> {
    let mut settings = vec![("rope.freq_base", Value::F32(parameters.rope_theta))];
    match parameters.rope_type.as_str() {
        "default" | "llama3" => return Ok(settings),
        "linear" => {}
        "yarn" if !parameters.has_yarn_options() => {
            let original = Value::U32(parameters.original_max_position_embeddings as u32);
            settings.push(("rope.scaling.original_context_length", original));
        }
        other => bail!("its rotary scaling of type `{other}` has settings that are not written"),
    }
    settings.push(("rope.scaling.type", Value::String(parameters.rope_type.clone())));
    settings.push(("rope.scaling.factor", Value::F32(parameters.context_factor())));
    Ok(settings)
}
