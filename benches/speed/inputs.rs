//! Writes the rows and the models that `speed.yaml` reads.

use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::common::Project;
use crate::random_models;
use crate::workloads::{GEMMA4, QWEN2_HALF_B, QWEN3_5, QWEN3_8B, TUNED, Workload};

pub fn project(rows: Option<&Path>) -> Project {
    let project = Project::with_model("");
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
    for (stage, file) in
        [("few_rows", "few"), ("eight_rows", "eight"), ("eight_prompts", "eight_prompts")]
    {
        project.run(stage);
        project.write_rows(&format!("{file}.jsonl"), project.rows(stage));
    }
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
        QWEN2_HALF_B => random_models::write_qwen2_half_b(&folder),
        QWEN3_8B => random_models::write_qwen3_8b(&folder),
        QWEN3_5 => random_models::write_qwen3_5(&folder),
        GEMMA4 => random_models::write_gemma4(&folder),
        _ => {}
    }
    project.run(&format!("base {}", workload.settings()));
}
