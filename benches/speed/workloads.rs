//! What is timed: a stage of `speed.yaml`, its rows, and the peer's form of the same job.

use std::path::Path;

use clap::ValueEnum;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::common::{Project, Report, tiny};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    Short,
    Long,
    Sampling,
    Rloo,
    Decode32,
    Decode1,
    Prefill,
    Large,
    LargeMany,
    LargeSampling,
}

pub enum Peer {
    PyTorch(&'static str),
    Llama { sequences: usize, field: &'static str },
}

impl Workload {
    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }

    /// On a model of Qwen2.5-0.5B's shape. All but the first are sized for a GPU.
    pub fn is_large(self) -> bool {
        matches!(self, Self::Large | Self::LargeMany | Self::LargeSampling)
    }

    pub fn peer(self) -> Peer {
        match self {
            Self::Short => Peer::PyTorch("sft-loop short.jsonl --batch-size 8"),
            Self::Long => Peer::PyTorch("sft-loop long.jsonl --batch-size 4"),
            Self::Sampling => Peer::PyTorch("generate prompts.jsonl"),
            Self::Rloo => {
                Peer::PyTorch("rloo short.jsonl --model tuned --max-new-tokens 100 --steps 2")
            }
            Self::Decode32 => Peer::Llama { sequences: 32, field: "speed_tg" },
            Self::Decode1 => Peer::Llama { sequences: 1, field: "speed_tg" },
            Self::Prefill => Peer::Llama { sequences: 32, field: "speed_pp" },
            // PyTorch's memory grows with the batch, and ours does not.
            Self::Large => Peer::PyTorch("sft-loop large.jsonl --model large --batch-size 1"),
            Self::LargeMany => Peer::PyTorch("sft-loop many.jsonl --model large --batch-size 4"),
            Self::LargeSampling => {
                Peer::PyTorch("generate many_prompts.jsonl --model large --batch-size 256")
            }
        }
    }

    pub fn rate(self, report: &Report) -> f64 {
        let metric = |name| report.metric(&self.name(), name);
        match self {
            Self::Decode32 | Self::Decode1 => metric("decoding_tokens_per_second"),
            Self::Prefill => {
                metric("tokens_per_second") * metric("prompt_tokens") / metric("tokens")
            }
            _ => metric("tokens_per_second"),
        }
    }

    /// Creates the model that the workload needs, and downloads the base model.
    pub fn prepare(self, project: &Project) {
        project.run("base");
        if self == Self::Rloo {
            project.run("warm_up");
            project.succeed("export p.yaml warm_up --to tuned --merge");
        } else if self.is_large() {
            let mut config = tiny::config("qwen2");
            let qwen = json!({
                "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864,
                "num_hidden_layers": 24, "num_attention_heads": 14, "max_position_embeddings": 2048,
            });
            config.as_object_mut().unwrap().extend(qwen.as_object().unwrap().clone());
            tiny::write(&project.path("large"), &config);
        }
    }
}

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
    project.write_rows(
        "prompts.jsonl",
        (0..32).map(|_| json!({"prompt": shared.clone() + &digits(100)})),
    );
    let letters = ('a'..='z').chain('A'..='F');
    project.write_rows(
        "distinct.jsonl",
        letters.map(|first| json!({"prompt": format!("{first}{}", digits(63))})),
    );
    project.write_rows(
        "large.jsonl",
        (0..4).map(|_| json!({"prompt": digits(24), "completion": digits(999)})),
    );
    project.write_rows(
        "many.jsonl",
        (0..256).map(|_| json!({"prompt": digits(24), "completion": digits(999)})),
    );
    project.write_rows("many_prompts.jsonl", (0..256).map(|_| json!({"prompt": digits(146)})));
    // A run checks every source of the file, so files that are created later need a placeholder.
    ["short.jsonl", "tuned/empty", "large/empty"].iter().for_each(|name| project.write(name, ""));
    project.run("traces");
    project.write_rows("short.jsonl", project.rows("traces"));
    if let Some(folder) = rows {
        for name in ["short.jsonl", "long.jsonl", "prompts.jsonl"] {
            project.write(name, std::fs::read(folder.join(name)).unwrap());
        }
    }
    project
}
