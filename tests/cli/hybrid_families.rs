//! Qwen3.5 and Gemma 4 through every trainer and precision, `serve` and `export`.

use serde_json::json;

use crate::common::*;
use crate::serve::Serving;

const FAMILIES: [&str; 2] = ["qwen3_5_text", "gemma4_text"];

fn project(family: &str) -> Project {
    let project = Project::new(
        "base: {op: model.load, with: {source: ./tiny}}
         rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 1e-2, epochs: 60, lora: {targets: all-linear}}}
         said: {op: model.generate, inputs: {model: sft, data: rows}, with: &greedy {temperature: 0, max_new_tokens: 5}}
         whole: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 1e-2, epochs: 40, lora: false}}
         whole_said: {op: model.generate, inputs: {model: whole, data: rows}, with: *greedy}
         reward: {op: train.reward, inputs: {model: sft, data: rows}, with: {epochs: 2}}
         dpo: {op: train.dpo, inputs: {model: base, data: rows}, with: {epochs: 10, lr: 1e-2}}
         rloo: {op: train.rloo, inputs: {model: base, data: rows, reward: reward}, with: &rl {steps: 2, batch_size: 2, max_new_tokens: 5}}
         grpo: {op: train.grpo, inputs: {model: base, data: rows, reward: reward}, with: *rl}
         ppo: {op: train.ppo, inputs: {model: base, data: rows, reward: reward}, with: *rl}",
    );
    tiny::write(&project.path("tiny"), &tiny::config(family));
    let rows = ["cat", "dog", "owl", "bee"].into_iter().zip(0..).map(|(word, score)| {
        let answer = word.to_uppercase();
        json!({"prompt": format!("{word}:"), "completion": answer, "chosen": answer, "rejected": word, "score": score})
    });
    project.write_rows("rows.jsonl", rows);
    project
}

#[test]
fn every_trainer_trains_them() {
    for family in FAMILIES {
        let project = project(family);
        project.run("");
        assert_eq!(project.column("whole_said", "completion"), json!(["CAT", "DOG", "OWL", "BEE"]));
        let losses = project.column("dpo.log", "loss");
        assert!(losses[9].as_f64().unwrap() < losses[0].as_f64().unwrap() / 2.0, "{losses}");
        for trainer in ["rloo", "grpo", "ppo"] {
            assert!(
                project.column(&format!("{trainer}.log"), "grad_norm")[1].as_f64().unwrap() > 0.0
            );
        }
    }
}

#[test]
fn what_they_learn_in_any_precision_is_generated_served_and_exported() {
    let taught = json!(["CAT", "DOG", "OWL", "BEE"]);
    for family in FAMILIES {
        let project = project(family);
        for precision in ["bf16", "f32", "int8", "int4"] {
            let said = format!("said --set base.precision={precision}");
            project.run(&said);
            assert_eq!(project.column(&said, "completion"), taught, "{family} in {precision}");
        }
        let request = json!({"model": "sft", "prompt": "owl:", "temperature": 0});
        assert_eq!(
            Serving::new(&project, "sft").post("completions", &request)["choices"][0]["text"],
            "OWL"
        );

        assert_says(&project.fail("export p.yaml sft --to m.gguf", 1), &[family, "--merge"]);
        project.succeed("export p.yaml sft --to adapter");
        project.succeed("export p.yaml sft --to merged --merge");
        for folder in ["adapter", "merged"] {
            project.pipeline(&format!(
                "loaded: {{op: model.load, with: {{source: ./{folder}}}}}
                 rows: {{op: data.load, with: {{source: rows.jsonl}}}}
                 said: {{op: model.generate, inputs: {{model: loaded, data: rows}}, with: {{temperature: 0}}}}"
            ));
            project.run("");
            assert_eq!(project.column("said", "completion"), taught);
        }
    }
}
