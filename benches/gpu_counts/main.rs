//! Counts what one step asks of a GPU, without one. A binary that was built with the `cuda` feature runs
//! on the stand-in driver of `driver.c`. `docs/results/gpu.md` has the method.

#![expect(clippy::print_stdout, reason = "the table is what it is for")]

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../speed/random_models.rs"]
#[expect(dead_code, reason = "only one of the models is used")]
mod random_models;

use std::process::Command;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use self::common::{Project, assert_says, finish};

const LAYERS: f64 = 24.0;
const PIPELINE: &str = "
    base: {op: model.load, with: {source: ./model}}
    rows: {op: data.load, with: {source: rows.jsonl}}
    some: {op: data.sample, inputs: {data: rows}, with: {count: 8}}
    lora: {op: train.sft, inputs: {model: base, data: some}, with: {batch_size: 4}}
    full: {op: train.sft, inputs: {model: base, data: some}, with: {batch_size: 4, lora: false}}
    prompts: {op: data.load, with: {source: prompts.jsonl}}
    decode: {op: model.generate, inputs: {model: base, data: prompts}, with: &how {temperature: 0.6, top_k: 20, top_p: 0.95}}
    decode_lora: {op: model.generate, inputs: {model: lora, data: prompts}, with: *how}";

fn main() {
    let project = Project::new(PIPELINE);
    write_inputs(&project);
    build_driver(&project);
    println!(
        "{:32}{:>9}{:>9}{:>11}{:>18}{:>18}",
        "one step", "launches", "a layer", "GB moved", "uploads, kB", "downloads, kB"
    );
    for (name, stage, setting, [fewer, more], compute_capability) in [
        ("LoRA, 4 rows of 1,024", "lora", "some.count", [8, 12], "9"),
        ("all weights, 4 rows of 1,024", "full", "some.count", [8, 12], "9"),
        ("decoding 256 sequences", "decode", "decode.max_new_tokens", [16, 17], "9"),
        ("the same with an adapter", "decode_lora", "decode_lora.max_new_tokens", [16, 17], "9"),
        ("LoRA on a card without bf16", "lora", "some.count", [8, 12], "7"),
    ] {
        // The difference between two runs leaves out loading, the first step and saving.
        let [before, after] = [fewer, more].map(|amount| {
            let mut run =
                on_driver(&project, &format!("{stage} --force {stage} --set {setting}={amount}"));
            finish(run.env("COMPUTE_CAPABILITY", compute_capability), 0);
            counts(&project)
        });
        let [launches, bytes, uploads, uploaded, downloads, downloaded] =
            std::array::from_fn(|index| after[index] - before[index]);
        println!(
            "{name:32}{launches:9}{:9.1}{:11.2}{uploads:8}{:10.1}{downloads:8}{:10.1}",
            launches / LAYERS,
            bytes / 1e9,
            uploaded / 1e3,
            downloaded / 1e3,
        );
    }
    check_a_full_card(&project);
    println!(
        "\nA stage that ran out of memory said what to change, and went on from its checkpoint."
    );
}

fn write_inputs(project: &Project) {
    random_models::write_qwen2_half_b(&project.path("model"));
    // The driver's zeros make one of the first tokens the sample, so none of those may end the text.
    let mut config: Value = serde_json::from_slice(&project.read("model/config.json")).unwrap();
    config["eos_token_id"] = 5000.into();
    project.write("model/config.json", config.to_string());
    project.write("model/tokenizer_config.json", "{}");
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut letters = |count| String::from_iter((0..count).map(|_| rng.random_range('A'..='Z')));
    let rows = ('a'..='l').map(
        |first| json!({"prompt": format!("{first}{}", letters(23)), "completion": letters(1000)}),
    );
    project.write_rows("rows.jsonl", rows);
    project.write_rows("prompts.jsonl", (0..256).map(|_| json!({"prompt": letters(146)})));
}

/// Builds `driver.c`. Every other function of CUDA that the binary calls does nothing, and succeeds.
fn build_driver(project: &Project) {
    let mut nm = Command::new("nm");
    let symbols = finish(
        nm.args(["--dynamic", "--undefined-only"]).arg(project.command("").get_program()),
        0,
    )
    .0;
    let names = symbols
        .split([' ', '\n', '@'])
        .filter(|word| word.trim_start_matches('_').starts_with("cu"));
    let stubs: String = names
        .map(|name| format!("__attribute__((weak)) long {name}(void) {{ return 0; }}\n"))
        .collect();
    assert!(!stubs.is_empty(), "the binary has no CUDA; add `--features cuda`");
    project.write("stubs.c", stubs);
    project.write("driver.c", include_str!("driver.c"));
    let mut cc = Command::new("cc");
    finish(
        cc.args(
            "-shared -fPIC -O2 -Wl,-soname,libcuda.so.1 driver.c stubs.c -o driver.so".split(' '),
        )
        .current_dir(project.path("")),
        0,
    );
}

fn on_driver(project: &Project, arguments: &str) -> Command {
    let mut command = project.command(&format!("run p.yaml {arguments} --device cuda:0"));
    command.env("LD_PRELOAD", project.path("driver.so"));
    command
}

fn counts(project: &Project) -> [f64; 6] {
    serde_json::from_slice(&project.read("counts.json")).unwrap()
}

/// Fills the card after the first of three steps.
fn check_a_full_card(project: &Project) {
    let three_steps = "lora --set some.count=12 --set lora.lr=0.5 --checkpoint-every 0s";
    finish(&mut on_driver(project, "lora --force lora --set some.count=12"), 0);
    let halfway = (counts(project)[0] / 2.0).round().to_string();
    let failed = finish(on_driver(project, three_steps).env("FULL_AFTER_LAUNCHES", halfway), 1).1;
    assert_says(&failed, &["the GPU ran out of memory"]);
    assert_says(&finish(&mut on_driver(project, three_steps), 0).1, &["going on after step 1"]);
}
