//! What bf16 costs on a real model.

use crate::common::*;

#[test]
#[ignore = "needs the hub"]
#[expect(clippy::print_stdout, reason = "the docs quote the figure")]
fn the_loss_in_bf16_stays_within_two_percent_of_f32_for_fifty_steps() {
    let project = Project::new(
        "half: {op: model.load, with: {source: HuggingFaceTB/SmolLM2-135M}}
         full: {op: model.load, with: {source: HuggingFaceTB/SmolLM2-135M, precision: f32}}
         problems: {op: countdown.generate, with: {count: 200, numbers: 3}}
         asked: {op: data.map, inputs: {data: problems}, with: {columns: {prompt: 'Make {{ target }} from {{ nums }}: '}}}
         traces: {op: countdown.traces, inputs: {data: asked}}
         bf16: {op: train.sft, inputs: {model: half, data: traces}, with: &sft {lr: 1e-3, batch_size: 4}}
         f32: {op: train.sft, inputs: {model: full, data: traces}, with: *sft}",
    );
    project.run("");
    let [bf16, f32] = ["bf16.log", "f32.log"]
        .map(|log| serde_json::from_value::<Vec<f64>>(project.column(log, "loss")).unwrap());
    assert_eq!(f32.len(), 50);
    let gaps = bf16.iter().zip(&f32).map(|(bf16, f32)| (bf16 / f32 - 1.0).abs());
    let largest = gaps.fold(0.0, f64::max);
    println!("loss {:.3} to {:.3}, largest gap {:.2}%", f32[0], f32[49], 100.0 * largest);
    // This model is stored in bf16, so only the kernel that rounds activations too can differ at all.
    project.succeed("lock p.yaml");
    let rounds = String::from_utf8(project.read("p.lock")).unwrap().contains("AVX-512 BF16");
    assert!((largest > 0.0) == rounds && largest < 0.02);
}
