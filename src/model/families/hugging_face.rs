//! Reads the fields of `config.json` that several families share, in both the layout of
//! transformers 4 and that of transformers 5.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::model::config::{
    Activation, AttentionConfig, ModelConfig, NESTED_TEXT_MODEL, RopeParameters,
};

// These limits are far above any real model. They keep a damaged config from exhausting memory.
const MAX_LAYERS: usize = 4096;
const MAX_HEAD_DIM: usize = 4096;
const MAX_SIZE: usize = 1 << 24;

const FULL_ATTENTION: &str = "full_attention";
pub const SLIDING_ATTENTION: &str = "sliding_attention";

/// The fields of `config.json`.
#[derive(Clone)]
pub struct HuggingFaceConfig(Map<String, Value>);

impl HuggingFaceConfig {
    pub fn new(json: &Value) -> Self {
        Self(json.as_object().cloned().unwrap_or_default())
    }

    /// Fills in the fields that are absent. A field that is null stays null, as in transformers.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (name, value) in Self::new(&defaults).0 {
            self.0.entry(name).or_insert(value);
        }
        self
    }

    /// Returns a copy in which `fields` replace the config's own.
    pub fn with_overrides(&self, fields: &Value) -> Self {
        Self(self.0.clone().into_iter().chain(Self::new(fields).0).collect())
    }

    /// Describes the text model inside a checkpoint that also reads images or audio.
    pub fn text_model(&self, describe: fn(Self) -> Result<ModelConfig>) -> Result<ModelConfig> {
        let model = describe(Self::new(&self.require("text_config")?))?;
        let tie_word_embeddings =
            self.get("tie_word_embeddings")?.unwrap_or(model.tie_word_embeddings);
        Ok(ModelConfig { root_module: NESTED_TEXT_MODEL, tie_word_embeddings, ..model })
    }

    /// Returns a field, or `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0.get(name).cloned().unwrap_or_default())
            .with_context(|| format!("`{name}`"))
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.with_context(|| format!("it has no `{name}`"))
    }

    /// Returns whether a field is true.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)? == Some(true))
    }

    /// Returns a count or a width.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.size_up_to(name, MAX_SIZE)
    }

    pub fn num_layers(&self) -> Result<usize> {
        self.size_up_to("num_hidden_layers", MAX_LAYERS)
    }

    pub fn size_up_to(&self, name: &str, max: usize) -> Result<usize> {
        let size = self.require(name)?;
        ensure!((1..=max).contains(&size), "`{name}` is {size}, and must be from 1 to {max}");
        Ok(size)
    }

    pub fn activation(&self) -> Result<Activation> {
        let name: Option<String> = self.get("hidden_activation")?.or(self.get("hidden_act")?);
        match name.as_deref().unwrap_or("silu") {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            other => bail!("the activation `{other}` is not supported"),
        }
    }

    /// Returns plain causal attention, with the config's numbers of heads.
    pub fn attention_heads(&self) -> Result<AttentionConfig> {
        let num_heads = self.size("num_attention_heads")?;
        let num_kv_heads = self.get("num_key_value_heads")?.unwrap_or(num_heads);
        ensure!(
            num_heads.is_multiple_of(num_kv_heads),
            "{num_heads} attention heads cannot share {num_kv_heads} key heads"
        );
        let head_dim = self.get("head_dim")?.unwrap_or(self.size("hidden_size")? / num_heads);
        ensure!(head_dim <= MAX_HEAD_DIM, "a head may be {MAX_HEAD_DIM} wide, not {head_dim}");
        let scale = (head_dim as f32).sqrt().recip();
        Ok(AttentionConfig {
            num_heads,
            num_kv_heads,
            head_dim,
            scale,
            softcap: None,
            sliding_window: None,
        })
    }

    /// Returns whether a layer is of the `other_type` that its family has beside full attention.
    /// `by_default` is the family's rule for a config without `layer_types`.
    pub fn is_layer_of_type(
        &self,
        layer: usize,
        other_type: &str,
        by_default: bool,
    ) -> Result<bool> {
        let Some(types) = self.0.get("layer_types").filter(|types| !types.is_null()) else {
            return Ok(by_default);
        };
        match types[layer].as_str() {
            Some(FULL_ATTENTION) => Ok(false),
            Some(name) if name == other_type => Ok(true),
            Some(name) => bail!("layers of type `{name}` are not supported"),
            None => bail!("`layer_types` has no entry for layer {layer}"),
        }
    }

    /// Returns the sliding window of a layer, if it has one. `slides_by_default` is the family's
    /// rule for a config without `layer_types`.
    pub fn sliding_window(&self, layer: usize, slides_by_default: bool) -> Result<Option<usize>> {
        let slides = self.is_layer_of_type(layer, SLIDING_ATTENTION, slides_by_default)?;
        let window = self.get("sliding_window")?.filter(|_| slides);
        ensure!(window != Some(0), "`sliding_window` is 0, and must be at least 1 or null");
        Ok(window)
    }

    /// Returns the RoPE of all layers, or that of the layers with full attention if they differ.
    pub fn rope(&self) -> Result<RopeParameters> {
        let parameters = self.get::<Value>("rope_parameters")?.unwrap_or_default();
        let scaling = self.get::<Value>("rope_scaling")?.unwrap_or_default();
        let agrees = |(name, value): (&String, &Value)| {
            parameters[if name == "type" { "rope_type" } else { name }] == *value
        };
        ensure!(
            parameters.is_null()
                || scaling == parameters
                || scaling.as_object().into_iter().flatten().all(agrees),
            "`rope_scaling` and `rope_parameters` disagree, and releases of transformers differ in which they use; keep one"
        );
        let theta = self.get("rope_theta")?.unwrap_or(10_000.0);
        self.merge_rope(theta, &[parameters.get(FULL_ATTENTION).unwrap_or(&parameters), &scaling])
    }

    /// Returns the RoPE of the sliding layers, in a family that does not scale theirs.
    /// `theta_field` is where transformers 4 kept its base.
    pub fn sliding_rope(&self, theta_field: &str) -> Result<RopeParameters> {
        let parameters = self.get::<Value>("rope_parameters")?.unwrap_or_default();
        self.merge_rope(self.require(theta_field)?, &[&parameters[SLIDING_ATTENTION]])
    }

    /// Applies each of `overrides` in turn to an unscaled RoPE with the base `theta`.
    fn merge_rope(&self, theta: f64, overrides: &[&Value]) -> Result<RopeParameters> {
        const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
        let max_length: usize = self.require("max_position_embeddings")?;
        let mut merged = json!({
            "rope_type": "default",
            "rope_theta": theta,
            "partial_rotary_factor": self.0.get("partial_rotary_factor"),
            ORIGINAL_LENGTH: max_length,
        });
        for fields in overrides.iter().filter_map(|fields| fields.as_object()) {
            for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
                let is_old_type = name == "type" && !fields.contains_key("rope_type");
                merged[if is_old_type { "rope_type" } else { name }] = value.clone();
            }
        }
        merged["max_position_embeddings"] = max_length.into();
        if let Some(length) = self.get::<usize>(ORIGINAL_LENGTH)? {
            merged[ORIGINAL_LENGTH] = length.into();
        }
        serde_json::from_value(merged).context("its rotary scaling")
    }
}
