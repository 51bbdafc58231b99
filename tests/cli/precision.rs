//! What each precision changes.

use serde_json::json;

use crate::common::*;

fn project_with_rows(stages: &str) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}\n{stages}"
    ));
    let rows = ["cat", "dog", "owl", "bee"]
        .map(|word| json!({"prompt": format!("{word}:"), "completion": word.to_uppercase()}));
    project.write_rows("rows.jsonl", rows);
    project
}

#[test]
fn a_quantized_model_trains_scores_and_generates_at_its_own_precision() {
    let project = project_with_rows(
        "before: {op: model.score, inputs: {model: base, data: rows}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 1e-2, epochs: 60, lora: {targets: all-linear}}}
         after: {op: model.score, inputs: {model: sft, data: rows}}
         said: {op: model.generate, inputs: {model: sft, data: rows}, with: {temperature: 0, max_new_tokens: 5}}",
    );
    let stored = project.run("before --set base.precision=f32").metric("before", "perplexity");
    for (precision, tolerance) in [("int8", 0.05), ("int4", 0.3)] {
        let set = format!("--set base.precision={precision}");
        let report = project.run(&set);
        let change = (report.metric("before", "perplexity") / stored - 1.0).abs();
        assert!(change > 0.0 && change < tolerance, "{precision}: {change}");
        assert!(report.metric("after", "perplexity") < 1.5);
        let said = project.column(&format!("said {set}"), "completion");
        assert_eq!(said, json!(["CAT", "DOG", "OWL", "BEE"]));

        let mut export =
            project.command(&format!("export p.yaml sft --to {precision} --merge {set}"));
        assert_says(&finish(&mut export, 0).1, &[&format!("in {precision}"), "stored weights"]);
    }
}

#[test]
fn full_fine_tuning_says_that_it_does_not_quantize() {
    let project = project_with_rows(
        "sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lora: false}}",
    );
    assert_says(&project.run("--set base.precision=int8").notes("sft"), &["not quantised"]);
}

#[test]
fn arms_that_share_a_base_give_what_each_gives_alone() {
    let project = project_with_rows(
        "sft: {op: train.sft, matrix: {lr: [1e-2, 1e-3]}, inputs: {model: base, data: rows}, with: {lr: '${lr}'}}
         tuned: {op: model.score, inputs: {model: sft, data: rows}}
         plain: {op: model.score, inputs: {model: base, data: rows}}",
    );
    let stages = project.run("--jobs 2").0;
    let together = project.hashes();
    assert_eq!(stages.len(), 7);
    for stage in stages.keys() {
        assert_eq!(project.run(&format!("{stage} --force {stage}")).ran(), *stage);
        assert!(project.hashes().iter().all(|(name, outputs)| together[name] == *outputs));
    }
}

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
    // The KV cache is rounded on every CPU, so the two always differ.
    assert!(largest > 0.0 && largest < 0.02);
}
