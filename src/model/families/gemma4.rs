//! Gemma 4 differs from Gemma 3 by a norm on values, and by wider heads in the layers with full
//! attention. Its small models also give each layer an embedding of its own, and their upper layers
//! attend to the keys and values of lower ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::gemma2;
use super::hugging_face::{HuggingFaceConfig, SLIDING_ATTENTION};
use crate::model::config::{AttentionConfig, KvSource, ModelConfig, QkNorm, Rope};

/// Without `layer_types`, each layer whose number this divides has full attention.
const WINDOW_PATTERN: usize = 6;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    // In this family transformers reads a base only from `rope_parameters`.
    let config = with_defaults(config).with_overrides(&json!({"rope_theta": 10_000.0}));
    // The other value, `vision`, applies only to the tokens of images.
    let bidirectional: Option<String> = config.get("use_bidirectional_attention")?;
    ensure!(bidirectional.as_deref() != Some("all"), gemma2::IS_ENCODER);

    let mut model = gemma2::four_norm_decoder(&config)?;
    model.per_layer_input_size = per_layer_input_size(&config)?;
    model.layers.iter_mut().for_each(|layer| layer.has_output_scale = true);
    let num_layers = model.layers.len();
    let first_shared = num_layers.saturating_sub(config.require("num_kv_shared_layers")?);
    // These are the latest full layer and the latest sliding one that have their own keys and values.
    let mut latest_cached: [Option<(usize, AttentionConfig)>; 2] = [None; 2];
    for (index, (attention, mlp)) in model.blocks_mut().enumerate() {
        let number = index + 1;
        let slides = number < num_layers
            && config.is_layer_of_type(index, SLIDING_ATTENTION, number % WINDOW_PATTERN != 0)?;
        attention.heads = AttentionConfig {
            scale: 1.0,
            sliding_window: slides.then(|| config.size("sliding_window")).transpose()?,
            ..config.with_overrides(&layer_overrides(&config, index, slides)?).attention_heads()?
        };
        let rope = if slides { config.sliding_rope("rope_theta")? } else { config.rope()? };
        attention.rope = Some(Rope::new(&rope, attention.heads.head_dim)?);
        attention.qk_norm = Some(QkNorm::EachHead);
        attention.has_value_norm = true;

        let latest = &mut latest_cached[usize::from(slides)];
        if index < first_shared {
            *latest = Some((index, attention.heads));
            if !slides && config.flag("attention_k_eq_v")? {
                attention.kv_source = KvSource::KeyProjection;
            }
            continue;
        }
        let (source, _) = latest.filter(|(_, heads)| *heads == attention.heads).with_context(|| {
            format!("`num_kv_shared_layers` leaves layer {index} no layer of its kind to share keys with")
        })?;
        attention.kv_source = KvSource::Layer(source);
        if config.flag("use_double_wide_mlp")? {
            mlp.intermediate_size *= 2;
        }
    }
    Ok(model)
}

fn with_defaults(config: HuggingFaceConfig) -> HuggingFaceConfig {
    config.with_defaults(json!({
        "vocab_size": 262_144,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "rope_parameters": {"full_attention": {
            "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0,
        }},
    }))
}

fn per_layer_input_size(config: &HuggingFaceConfig) -> Result<Option<usize>> {
    const SIZE: &str = "hidden_size_per_layer_input";
    if config.get::<usize>(SIZE)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    ensure!(
        config.size("vocab_size_per_layer_input")? == config.size("vocab_size")?,
        "a `vocab_size_per_layer_input` that differs from `vocab_size` is not supported"
    );
    config.size(SIZE).map(Some)
}

/// Returns the fields in which a layer differs from the model. transformers saves them by layer in
/// `per_layer_config`, and the published configs give them once for all layers with full attention.
fn layer_overrides(config: &HuggingFaceConfig, layer: usize, slides: bool) -> Result<Value> {
    if let Some(by_layer) = config.get::<BTreeMap<String, Value>>("per_layer_config")? {
        let own = by_layer.into_iter().find(|(index, _)| index.parse() == Ok(layer));
        let fields = own.map(|(_, fields)| fields).unwrap_or_default();
        for name in fields.as_object().into_iter().flat_map(|fields| fields.keys()) {
            ensure!(
                ["head_dim", "num_key_value_heads"].contains(&name.as_str()),
                "`{name}` in `per_layer_config` is not supported"
            );
        }
        return Ok(fields);
    }
    if slides {
        return Ok(Value::Null);
    }
    let mut fields = json!({"head_dim": config.size("global_head_dim")?});
    if config.flag("attention_k_eq_v")?
        && let Some(heads) = config.get::<usize>("num_global_key_value_heads")?
    {
        fields["num_key_value_heads"] = heads.into();
    }
    Ok(fields)
}
