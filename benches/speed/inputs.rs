//! Writes the rows and the models that `speed.yaml` reads.

use std::collections::HashMap;
use std::path::Path;

use candle_core::DType;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::common::{Project, tiny};
use crate::workloads::{QWEN2_HALF_B, QWEN3_8B, TUNED, Workload};

pub fn project(rows: Option<&Path>) -> Project {
    let project = Project::new("");
    project.write("p.yaml", include_str!("speed.yaml"));
    // A digit is one token in every tokenizer here, so these rows have exact lengths.
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut digits = |count| String::from_iter((0..count).map(|_| rng.random_range('0'..='9')));
    let shared = digits(46);
    let long = (0..16)
        .map(|_| json!({"prompt": shared.clone() + &digits(100), "completion": digits(345)}));
    project.write_rows("long.jsonl", long);
    let prompts = (0..32).map(|_| json!({"prompt": shared.clone() + &digits(100)}));
    project.write_rows("prompts.jsonl", prompts);
    let letters = ('a'..='z').chain('A'..='F');
    let distinct = letters.map(|first| json!({"prompt": format!("{first}{}", digits(63))}));
    project.write_rows("distinct.jsonl", distinct);
    for (name, rows, tokens) in
        [("512", 1, 512), ("4096", 1, 4096), ("8192", 1, 8192), ("many", 256, 1024)]
    {
        let rows =
            (0..rows).map(|_| json!({"prompt": digits(24), "completion": digits(tokens - 25)}));
        project.write_rows(&format!("{name}.jsonl"), rows);
    }
    project.write_rows("many_prompts.jsonl", (0..256).map(|_| json!({"prompt": digits(146)})));

    // A run checks every source of the file, so files that are created later need a placeholder.
    project.write("short.jsonl", "");
    project.run("traces");
    project.write_rows("short.jsonl", project.rows("traces"));
    if let Some(folder) = rows {
        for name in ["short.jsonl", "long.jsonl", "prompts.jsonl"] {
            project.write(name, std::fs::read(folder.join(name)).unwrap());
        }
    }
    project.run("few_rows");
    project.write_rows("few.jsonl", project.rows("few_rows"));
    project
}

/// Creates or downloads the workload's model.
pub fn prepare_model(project: &Project, workload: &Workload) {
    let folder = project.path(workload.model);
    match workload.model {
        _ if folder.exists() => {}
        TUNED => {
            project.run("warm_up");
            project.succeed(&format!("export p.yaml warm_up --to {TUNED} --merge"));
        }
        QWEN2_HALF_B => {
            let shape = json!({
                "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864,
                "num_attention_heads": 14,
            });
            write_random_model(&folder, "qwen2", shape, 24);
        }
        QWEN3_8B => {
            let shape = json!({
                "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12288,
                "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
                "tie_word_embeddings": false,
            });
            write_random_model(&folder, "qwen3", shape, 36);
        }
        _ => {}
    }
    project.run(&format!("base {}", workload.settings()));
}

/// Writes a model in bf16 whose layers are all the same, so that only one is ever in memory.
fn write_random_model(folder: &Path, family: &str, shape: Value, layers: usize) {
    let mut config = tiny::config(family);
    tiny::write(folder, &config);
    config.as_object_mut().unwrap().extend(shape.as_object().unwrap().clone());
    config["max_position_embeddings"] = 2048.into();
    config["num_hidden_layers"] = 1.into();
    let mut tensors = HashMap::new();
    for (name, tensor) in tiny::weights(&config) {
        let tensor = tensor.to_dtype(DType::BF16).unwrap();
        for layer in 0..layers {
            tensors.insert(name.replace(".0.", &format!(".{layer}.")), tensor.clone());
        }
    }
    candle_core::safetensors::save(&tensors, folder.join("model.safetensors")).unwrap();
    config["num_hidden_layers"] = layers.into();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
}
