//! Creates, reads, writes and merges LoRA adapters, using PEFT's files and tensor names.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use indexmap::IndexSet;
use rand::Rng;
use serde_json::{Value, json};

use super::config::{ModelConfig, NESTED_TEXT_MODEL, ProjectionSpec};
use super::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles, ModelLocation};
use super::safetensors::{self, SafetensorsReader, Tensors};
use crate::random::Seed;
use crate::text::suggest;

/// PEFT settings that change what an adapter computes, and that the decoder does not implement.
const UNSUPPORTED_SETTINGS: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "modules_to_save",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

/// A LoRA adapter, which changes the weight `W` of each adapted projection to
/// `W + alpha / rank · B · A`.
#[derive(Clone)]
pub struct LoraAdapter {
    pub rank: usize,
    pub alpha: f64,
    /// Each adapted projection has an f32 `A: [rank, in_features]` and `B: [out_features, rank]`
    /// here.
    pub tensors: Tensors,
}

/// The two matrices with which an adapter changes one projection.
pub struct LoraPair<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
}

/// What the decoder needs from a PEFT `adapter_config.json` whose other settings are all supported.
struct PeftConfig {
    rank: usize,
    alpha: f64,
}

/// Returns PEFT's names for a projection's A and B tensors.
pub fn lora_tensor_names(projection: &str) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("base_model.model.{projection}.lora_{matrix}.weight"))
}

impl LoraAdapter {
    /// Creates an adapter with a random A and a zero B, so that it changes nothing yet.
    /// Each of `targets` is the end of a projection's name, such as `q_proj`, or is `all-linear`.
    /// A fused projection is adapted as a whole if any of its parts is a target.
    pub fn new(
        config: &ModelConfig,
        rank: usize,
        alpha: f64,
        targets: &[String],
        seed: Seed,
    ) -> Result<Self> {
        let mut tensors = Tensors::new();
        for target in targets {
            let mut matched = config
                .all_projections()
                .filter(|projection| is_targeted(projection, target))
                .peekable();
            if matched.peek().is_none() {
                let known: IndexSet<String> = (config.all_projections())
                    .map(|projection| module_name(&projection.name).to_owned())
                    .collect();
                bail!("the LoRA target `{target}` matches no layer; {}", suggest(target, known));
            }
            for projection in matched {
                let bound = (projection.in_features as f32).sqrt().recip();
                let mut rng = seed.derive(&projection.name).rng();
                let a = (0..rank * projection.in_features).map(|_| rng.random_range(-bound..bound));
                let a =
                    Tensor::from_iter(a, &Device::Cpu)?.reshape((rank, projection.in_features))?;
                let b = Tensor::zeros((projection.out_features, rank), DType::F32, &Device::Cpu)?;
                tensors.extend(lora_tensor_names(&projection.name).into_iter().zip([a, b]));
            }
        }
        Ok(Self { rank, alpha, tensors })
    }

    /// Reads PEFT's two files, and checks that the adapter fits the model that `config` describes.
    pub fn read(files: &ModelFiles, config: &ModelConfig) -> Result<Self> {
        let PeftConfig { rank, alpha } =
            parse_peft_config(&files.json(ADAPTER_CONFIG)?).context(ADAPTER_CONFIG)?;
        let reader = SafetensorsReader::open([files.require(ADAPTER_WEIGHTS)?])?
            .renamed(|name| config.tensor_name(name));
        let mut unused: BTreeSet<&str> = reader.names().collect();
        let mut tensors = Tensors::new();
        for projection in config.all_projections() {
            let names = lora_tensor_names(&projection.name);
            if !names.iter().any(|name| unused.contains(name.as_str())) {
                continue;
            }
            let shapes = [[rank, projection.in_features], [projection.out_features, rank]];
            for (name, shape) in names.into_iter().zip(shapes) {
                let tensor = reader.read(&name)?.to_dtype(DType::F32)?;
                ensure!(
                    tensor.dims() == shape,
                    "`{name}` has shape {:?}, not {shape:?}: was the adapter made for another base model?",
                    tensor.dims()
                );
                unused.remove(name.as_str());
                tensors.insert(name, tensor);
            }
        }
        if let Some(name) = unused.first() {
            bail!(
                "the adapter holds `{name}`, which is not LoRA on one of this model's projections"
            );
        }
        ensure!(!tensors.is_empty(), "{ADAPTER_WEIGHTS} holds no tensors");
        Ok(Self { rank, alpha, tensors })
    }

    /// Writes PEFT's two files. If `base` is given, they record it as the base model.
    pub fn write(&self, folder: &Path, base: Option<&ModelLocation>) -> Result<()> {
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.map(|base| &base.name_or_path),
            "revision": base.and_then(|base| base.commit.as_ref()),
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.peft_target_modules(),
            "inference_mode": true,
        });
        fs_err::write(folder.join(ADAPTER_CONFIG), format!("{config:#}\n"))?;
        safetensors::save(&self.tensors, &folder.join(ADAPTER_WEIGHTS))
    }

    /// Returns the factor by which `B · A` is multiplied.
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// Returns the kinds of projection that are adapted, such as `q_proj`.
    pub fn target_modules(&self) -> BTreeSet<&str> {
        let projections =
            self.tensors.keys().filter_map(|name| name.strip_suffix(".lora_A.weight"));
        projections.map(module_name).collect()
    }

    /// Returns `target_modules` for PEFT. In a multimodal model it is a pattern, because the vision
    /// tower has projections of the same names.
    fn peft_target_modules(&self) -> Value {
        let modules = Vec::from_iter(self.target_modules());
        if self.tensors.keys().any(|name| name.contains(NESTED_TEXT_MODEL)) {
            return format!(r".*language_model\.(.*\.)?({})", modules.join("|")).into();
        }
        modules.into()
    }

    /// Returns the matrices for a projection, or `None` if it is not adapted.
    pub fn pair(&self, projection: &str) -> Option<LoraPair<'_>> {
        let [a, b] = lora_tensor_names(projection);
        Some(LoraPair { a: self.tensors.get(&a)?, b: self.tensors.get(&b)? })
    }

    /// Adds this adapter's change to the base tensor `name`, in f32, if it changes that tensor.
    pub fn merge_into(&self, name: &str, base: Tensor) -> Result<Tensor> {
        match name.strip_suffix(".weight").and_then(|projection| self.pair(projection)) {
            Some(LoraPair { a, b }) => {
                Ok((base.to_dtype(DType::F32)? + (b.matmul(a)? * self.scale())?)?)
            }
            None => Ok(base),
        }
    }
}

fn is_targeted(projection: &ProjectionSpec, target: &str) -> bool {
    target == "all-linear"
        || projection.name == target
        || projection.name.ends_with(&format!(".{target}"))
        || projection.fused_parts.iter().any(|(part, _)| *part == target)
}

/// Returns what follows the last dot of a projection's name, such as `q_proj`.
fn module_name(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

fn parse_peft_config(config: &Value) -> Result<PeftConfig> {
    let method = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(method == "LORA", "`peft_type` is {method}; only LORA is supported");
    let is_off = |value: &Value| [json!(null), json!(false), json!([]), json!({})].contains(value);
    if let Some(setting) = UNSUPPORTED_SETTINGS.iter().find(|&setting| !is_off(&config[setting])) {
        bail!(
            "`{setting}` is not supported; merge the adapter with PEFT and load the merged model"
        );
    }
    let bias = config["bias"].as_str().unwrap_or("none");
    ensure!(bias == "none", "`bias: {bias}` is not supported; merge the adapter with PEFT");
    // Most other initialisations also change the base weights, so the adapter alone is not the model.
    let init = config["init_lora_weights"].as_str().unwrap_or("gaussian");
    ensure!(
        ["gaussian", "eva", "orthogonal"].contains(&init.to_lowercase().as_str()),
        "`init_lora_weights: {init}` is not supported; merge the adapter with PEFT"
    );
    let rank = config["r"].as_u64().unwrap_or(8) as usize;
    ensure!(rank > 0, "`r` is 0");
    let alpha = config["lora_alpha"].as_f64().unwrap_or(8.0);
    // Rank-stabilised LoRA scales by alpha/√r, which is plain LoRA with another alpha.
    let rslora_factor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
    Ok(PeftConfig { rank, alpha: alpha * rslora_factor })
}
