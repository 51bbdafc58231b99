//! `eval.classification`, and generation that is held to a set of labels.

use serde_json::json;

use crate::common::*;

#[test]
fn metrics_and_confusions_are_counted_by_class() {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.csv}}
         scored: {op: eval.classification, inputs: {data: rows}}",
    );
    project.write("rows.csv", "answer,prediction\ncat,cat\ncat,dog\ndog, dog\ndog,dog\nfox,wolf\n");
    let report = project.run("");
    for (name, expected) in [
        ("accuracy", 0.6),
        ("macro_f1", (2.0 / 3.0 + 0.8) / 3.0),
        ("cat/recall", 0.5),
        ("dog/precision", 2.0 / 3.0),
        ("fox/f1", 0.0),
        ("invented", 1.0),
    ] {
        assert!((report.metric("scored", name) - expected).abs() < 1e-12, "{name}");
    }
    let confusion = project.rows("scored.confusion");
    assert!(confusion.contains(&json!({"answer": "dog", "prediction": "dog", "count": 2})));
    assert_eq!(confusion.iter().map(|row| row["count"].as_u64().unwrap()).sum::<u64>(), 5);
}

#[test]
fn generation_with_choices_writes_nothing_else() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         said: {op: model.generate, inputs: {model: base, data: rows}, with: {samples: 40, temperature: 5, choices: [card, card_fee, top up]}}",
    );
    let chat = json!({"messages": [{"role": "user", "content": "Which?"}]});
    project.write_rows("rows.jsonl", [json!({"prompt": "Label:"}), chat]);
    project.run("");
    let rows = project.rows("said");
    let mut said = Vec::from_iter(rows.iter().map(|row| row["completion"].as_str().unwrap()));
    said.sort_unstable();
    said.dedup();
    assert_eq!(said, ["card", "card_fee", "top up"]);
}
