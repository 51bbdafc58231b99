//! Compares `eval.choices` and `model.score` with lm-eval.

use serde_json::{Value, json};

use super::{ReferenceRun, assert_within, python};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M";

/// Runs the stage `scored` on `rows`, and lm-eval's `task` on the same file. Both read 64 tokens at once.
fn run_both(op: &str, rows: &[Value], task: Value) -> (ReferenceRun, Value) {
    let pipeline = format!(
        "stages:
  base: {{op: model.load, with: {{source: {MODEL}, precision: f32}}}}
  rows: {{op: data.load, with: {{source: rows.json}}}}
  scored: {{op: {op}, inputs: {{model: base, data: rows}}, with: {{max_length: 64}}}}"
    );
    let ours = ReferenceRun::new(&pipeline, rows);
    let request = json!({
        "model": MODEL,
        "dtype": "float32",
        "batch_size": 4,
        "max_length": 64,
        "file": ours.folder.path().join("rows.json"),
        "task": task,
    });
    let theirs = python("likelihood.py", &request);
    (ours, theirs)
}

#[test]
#[ignore = "downloads SmolLM2-135M, and needs Python with tests/reference/requirements.txt"]
fn multiple_choice_agrees_with_lm_eval() {
    let questions = include_str!("../../pipelines/data/science.jsonl").lines().take(16);
    let mut rows = Vec::from_iter(questions.map(|line| {
        let row: Value = serde_json::from_str(line).unwrap();
        let labels = row["choices"]["label"].as_array().unwrap();
        json!({
            "prompt": format!("Question: {}\nAnswer:", row["question"].as_str().unwrap()),
            "choices": row["choices"]["text"],
            "answer": labels.iter().position(|label| *label == row["answerKey"]),
        })
    }));
    // These have a prompt that ends in a space, one that is too long, and choices that start alike.
    // No digit follows the two spaces, because there transformers departs from the model's tokenizer.json.
    for prompt in ["Water boils at ".to_owned(), "One more word. ".repeat(40) + "Water boils at"] {
        let choices = ["about 100 °C", "about 100 °C or less, on a mountain", "night"];
        rows.push(json!({"prompt": prompt, "choices": choices, "answer": 1}));
    }
    let task = json!({
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    });
    let (ours, theirs) = run_both("eval.choices", &rows, task);

    let log_probs = ours
        .rows("scored")
        .into_iter()
        .flat_map(|row| serde_json::from_value::<Vec<f64>>(row["logprobs"].clone()).unwrap());
    assert_within("log-probabilities", log_probs, &theirs["log_probs"], 1e-3);
    let accuracies = ["accuracy", "accuracy_norm"].map(|name| ours.metric("scored", name));
    assert_within("accuracies", accuracies, &json!([theirs["acc"], theirs["acc_norm"]]), 1e-9);
}

#[test]
#[ignore = "downloads SmolLM2-135M, and needs Python with tests/reference/requirements.txt"]
fn perplexity_over_several_windows_agrees_with_lm_eval() {
    let rows = [include_str!("../../LICENSE"), " Ünïcode, and a short text.\n"];
    let task =
        json!({"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"});
    let (ours, theirs) = run_both("model.score", &rows.map(|text| json!({"text": text})), task);
    for name in ["word_perplexity", "byte_perplexity", "bits_per_byte"] {
        let ratio = ours.metric("scored", name) / theirs[name].as_f64().unwrap();
        assert_within(name, [ratio], &json!([1.0]), 1e-4);
    }
}
