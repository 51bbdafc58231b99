//! What is timed: a stage of `speed.yaml` on some model, and the peer's form of the same job.

use crate::common::Report;

pub const SMALL: &str = "HuggingFaceTB/SmolLM2-135M";
pub const HEADLINE: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
/// These are folders that `inputs.rs` fills.
pub const TUNED: &str = "./tuned";
pub const QWEN2_HALF_B: &str = "./qwen2.5-0.5b";
pub const QWEN3_8B: &str = "./qwen3-8b";
pub const QWEN3_5: &str = "./qwen3.5-0.8b";
pub const GEMMA4: &str = "./gemma4-e2b";

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub stage: &'static str,
    pub model: &'static str,
    pub precision: &'static str,
    pub peer: Option<Peer>,
    /// Whether it runs when no workload is named.
    pub is_default: bool,
}

#[derive(Clone, Copy)]
pub enum Peer {
    /// The arguments of `peer.py`.
    PyTorch(&'static str),
    Llama {
        sequences: usize,
        field: &'static str,
    },
}

pub fn all() -> Vec<Workload> {
    let torch = |job| Some(Peer::PyTorch(job));
    let llama = |sequences, field| Some(Peer::Llama { sequences, field });
    let headline = [
        ("sft", torch("sft-loop few.jsonl --batch-size 8")),
        ("decode1", llama(1, "speed_tg")),
        ("decode32", llama(32, "speed_tg")),
        ("prefill", llama(32, "speed_pp")),
    ];
    let mut workloads = vec![];
    for (stage, peer) in headline {
        for precision in ["bf16", "int8", "int4"] {
            let name = format!("{stage}-{precision}");
            let is_default = stage == "sft" || precision != "bf16";
            workloads.push(Workload { name, stage, model: HEADLINE, precision, peer, is_default });
        }
    }
    for (family, model) in [("qwen3.5", QWEN3_5), ("gemma4", GEMMA4)] {
        for (job, stage, peer) in [
            ("sft", "sft8", torch("sft-loop eight.jsonl --batch-size 2")),
            ("sampling", "sampling8", torch("generate eight_prompts.jsonl")),
        ] {
            for precision in ["bf16", "int8"] {
                let name = format!("{family}-{job}-{precision}");
                workloads.push(Workload { name, stage, model, precision, peer, is_default: false });
            }
        }
    }
    let others = [
        ("short", SMALL, torch("sft-loop short.jsonl --batch-size 8")),
        ("long", SMALL, torch("sft-loop long.jsonl --batch-size 4")),
        ("sampling", SMALL, torch("generate prompts.jsonl")),
        ("rloo", TUNED, torch("rloo short.jsonl --max-new-tokens 100 --steps 2")),
        ("row-4096", SMALL, None),
        ("row-8192", SMALL, None),
        ("step-8b", QWEN3_8B, None),
        // These two are sized for a GPU.
        ("large-many", QWEN2_HALF_B, torch("sft-loop many.jsonl --batch-size 4")),
        ("large-sampling", QWEN2_HALF_B, torch("generate many_prompts.jsonl --batch-size 256")),
    ];
    workloads.extend(others.map(|(stage, model, peer)| Workload {
        name: stage.to_owned(),
        stage,
        model,
        precision: if model == QWEN3_8B { "int4" } else { "bf16" },
        peer,
        is_default: model != QWEN2_HALF_B,
    }));
    workloads
}

impl Workload {
    /// Returns the arguments that make `speed.yaml` use this workload's model.
    pub fn settings(&self) -> String {
        format!("--set base.source={} --set base.precision={}", self.model, self.precision)
    }

    pub fn rate(&self, report: &Report) -> f64 {
        let metric = |name| report.metric(self.stage, name);
        match self.stage {
            "decode32" | "decode1" => metric("decoding_tokens_per_second"),
            "prefill" => metric("tokens_per_second") * metric("prompt_tokens") / metric("tokens"),
            _ => metric("tokens_per_second"),
        }
    }
}
