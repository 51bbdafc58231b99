//! LoRA adapters, in the files and under the names that PEFT uses.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use rand::Rng;
use serde_json::{Value, json};

use super::config::ModelConfig;
use super::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles};
use super::safetensors::{self, SafetensorsReader, Tensors};
use crate::random::Seed;
use crate::text::suggest;

/// PEFT settings that change what an adapter computes, and that the decoder does not implement.
const UNSUPPORTED: [&str; 12] = [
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

#[derive(Clone)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    /// A `[rank, inputs]` and a `[outputs, rank]` tensor for each adapted projection, in f32.
    pub tensors: Tensors,
}

/// The names of a projection's A and B tensors.
pub fn tensor_names(projection: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("base_model.model.{projection}.lora_{half}.weight"))
}

impl Adapter {
    /// An adapter that changes nothing yet. A target is the end of a projection's name, or `all-linear`.
    pub fn new(
        config: &ModelConfig,
        rank: usize,
        alpha: f64,
        targets: &[String],
        seed: Seed,
    ) -> Result<Self> {
        let mut tensors = Tensors::new();
        for target in targets {
            let ending = format!(".{target}");
            let mut matched = config
                .all_projections()
                .filter(|projection| {
                    target == "all-linear"
                        || projection.name == *target
                        || projection.name.ends_with(&ending)
                })
                .peekable();
            if matched.peek().is_none() {
                let known =
                    config.projections(0).map(|projection| last_part(&projection.name).to_owned());
                bail!("the LoRA target `{target}` matches no layer; {}", suggest(target, known));
            }
            for projection in matched {
                let bound = (projection.in_features as f32).sqrt().recip();
                let mut rng = seed.derive(&projection.name).rng();
                let a = (0..rank * projection.in_features).map(|_| rng.random_range(-bound..bound));
                let a =
                    Tensor::from_iter(a, &Device::Cpu)?.reshape((rank, projection.in_features))?;
                let b = Tensor::zeros((projection.out_features, rank), DType::F32, &Device::Cpu)?;
                tensors.extend(tensor_names(&projection.name).into_iter().zip([a, b]));
            }
        }
        Ok(Self { rank, alpha, tensors })
    }

    pub fn read(files: &ModelFiles, config: &ModelConfig) -> Result<Self> {
        let (rank, alpha) = rank_and_alpha(&files.json(ADAPTER_CONFIG)?).context(ADAPTER_CONFIG)?;
        let stored = SafetensorsReader::open([files.require(ADAPTER_WEIGHTS)?])?;
        let mut unused: BTreeSet<&str> = stored.names().collect();
        let mut tensors = Tensors::new();
        for projection in config.all_projections() {
            let names = tensor_names(&projection.name);
            if !names.iter().any(|name| unused.contains(name.as_str())) {
                continue;
            }
            let shapes = [[rank, projection.in_features], [projection.out_features, rank]];
            for (name, shape) in names.into_iter().zip(shapes) {
                let tensor = stored.read(&name)?.to_dtype(DType::F32)?;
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

    /// Writes PEFT's two files. `base` is the base model's name and commit, where those are wanted.
    pub fn write(&self, folder: &Path, base: Option<(String, Option<String>)>) -> Result<()> {
        let (name, commit) = base.unzip();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": commit.flatten(),
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.targets(),
            "inference_mode": true,
        });
        fs_err::write(folder.join(ADAPTER_CONFIG), format!("{config:#}\n"))?;
        safetensors::save(&self.tensors, &folder.join(ADAPTER_WEIGHTS))
    }

    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// The kinds of projection that are adapted, such as `q_proj`.
    pub fn targets(&self) -> BTreeSet<&str> {
        let projections =
            self.tensors.keys().filter_map(|name| name.strip_suffix(".lora_A.weight"));
        projections.map(last_part).collect()
    }

    pub fn pair(&self, projection: &str) -> Option<(&Tensor, &Tensor)> {
        let [a, b] = tensor_names(projection);
        self.tensors.get(&a).zip(self.tensors.get(&b))
    }

    /// The base tensor `name` in f32, with this adapter's change to it added in.
    pub fn merged(&self, name: &str, base: &Tensor) -> Result<Tensor> {
        let base = base.to_dtype(DType::F32)?;
        match name.strip_suffix(".weight").and_then(|projection| self.pair(projection)) {
            Some((a, b)) => Ok((base + (b.matmul(a)? * self.scale())?)?),
            None => Ok(base),
        }
    }
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

fn rank_and_alpha(config: &Value) -> Result<(usize, f64)> {
    let method = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(method == "LORA", "`peft_type` is {method}; only LORA is supported");
    let is_off = |value: &Value| [json!(null), json!(false), json!([]), json!({})].contains(value);
    if let Some(setting) = UNSUPPORTED.iter().find(|&setting| !is_off(&config[setting])) {
        bail!(
            "`{setting}` is not supported; merge the adapter with PEFT and load the merged model"
        );
    }
    let bias = config["bias"].as_str().unwrap_or("none");
    ensure!(bias == "none", "`bias: {bias}` is not supported; merge the adapter with PEFT");
    // These initialisations also change the base weights, so the adapter alone is not the model.
    let start = config["init_lora_weights"].as_str().unwrap_or_default();
    ensure!(
        !["pissa", "olora", "corda", "loftq"].iter().any(|method| start.starts_with(method)),
        "`init_lora_weights: {start}` is not supported; merge the adapter with PEFT"
    );
    let rank = config["r"].as_u64().unwrap_or(8) as usize;
    ensure!(rank > 0, "`r` is 0");
    let alpha = config["lora_alpha"].as_f64().unwrap_or(8.0);
    // Rank-stabilised LoRA scales by alpha/√r, which is plain LoRA with another alpha.
    let boost = if config["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
    Ok((rank, alpha * boost))
}
