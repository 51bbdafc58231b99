//! Public data that cannot be part of the project. `TUNEGRAPH_DATA` names its folder.

use crate::common::*;

#[test]
#[ignore = "needs TUNEGRAPH_DATA"]
fn the_verifier_agrees_with_the_verdicts_on_real_generations() {
    let project = Project::new(&format!(
        "rows: {{op: data.load, with: {{source: '{}/countdown/graded_outputs.jsonl'}}}}
         graded: {{op: eval.grade, inputs: {{data: rows}}}}
         disputed: {{op: data.filter, inputs: {{data: graded}}, with: {{where: correct != (upstream_score == 1)}}}}",
        std::env::var("TUNEGRAPH_DATA").unwrap()
    ));
    assert_eq!(project.run("").metric("graded", "rows"), 1600.0);
    assert_eq!(project.column("disputed", "completion"), serde_json::json!([]));
}

#[test]
#[ignore = "needs TUNEGRAPH_DATA"]
fn files_in_the_shapes_that_people_bring_load_and_train() {
    let shapes = [
        ("alpaca.csv", "data.format, with: {from: alpaca}"),
        ("alpaca_tiny.json", "data.format, with: {from: alpaca_chat}"),
        ("chat_tiny.json", "data.format, with: {from: sharegpt}"),
        ("chatml.jsonl", "data.map"),
        ("hh_rlhf_tiny.json", "data.map, with: {columns: {messages: '{{ chosen }}'}}"),
    ];
    for (file, shape) in shapes {
        let project = Project::with_model(&format!(
            "rows: {{op: data.load, with: {{source: '{}/formats/{file}'}}}}
             shaped: {{inputs: {{data: rows}}, op: {shape}}}
             sft: {{op: train.sft, inputs: {{model: base, data: shaped}}}}",
            std::env::var("TUNEGRAPH_DATA").unwrap()
        ));
        assert!(project.run("").metric("sft", "loss") > 0.0, "{file}");
    }
}

#[test]
#[ignore = "needs TUNEGRAPH_DATA"]
fn a_preference_file_trains_as_it_is() {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: '{}/formats/hh_rlhf_tiny.json'}}}}
         dpo: {{op: train.dpo, inputs: {{model: base, data: rows}}, with: {{epochs: 2, lr: 1e-3}}}}",
        std::env::var("TUNEGRAPH_DATA").unwrap()
    ));
    assert_eq!(project.run("").metric("dpo", "accuracy"), 1.0);
}

#[test]
#[ignore = "needs TUNEGRAPH_DATA"]
fn question_sets_in_their_own_shapes_give_questions_with_types() {
    for (file, shape, rows) in
        [("hotpotqa_hub_shape.jsonl", "hotpotqa", 40.0), ("sciqag.json", "sciqag", 1000.0)]
    {
        let project = Project::new(&format!(
            "rows: {{op: data.load, with: {{source: '{}/qa/{file}'}}}}
             asked: {{op: data.format, inputs: {{data: rows}}, with: {{from: {shape}}}}}
             whole: {{op: data.filter, inputs: {{data: asked}}, with: {{where: question and answer and type}}}}",
            std::env::var("TUNEGRAPH_DATA").unwrap()
        ));
        assert_eq!(project.run("").metric("whole", "rows"), rows);
    }
}
