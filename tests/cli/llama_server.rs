//! A judge and a teacher on a real llama.cpp server. `.ci/llama-server` starts one.

use serde_json::json;

use crate::common::*;

#[test]
#[ignore = "needs TUNEGRAPH_LLAMA_URL"]
fn a_real_server_judges_and_teaches() {
    let project = Project::new(&format!(
        "far: {{op: model.remote, with: {{model: any, url: '{0}'}}}}
         held: {{op: model.remote, with: {{model: any, url: '{0}', options: {{grammar: 'root ::= \"0.\" [1-9]'}}}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         free: {{op: eval.grade, inputs: {{data: rows, judge: far}}, with: {{max_new_tokens: 16}}}}
         graded: {{op: eval.grade, inputs: {{data: rows, judge: held}}}}
         comments: {{op: distill.comments, inputs: {{data: rows, teacher: far}}, with: {{max_new_tokens: 24}}}}
         said: {{op: model.generate, inputs: {{model: far, data: rows}}, with: {{temperature: 0, max_new_tokens: 16}}}}",
        std::env::var("TUNEGRAPH_LLAMA_URL").unwrap()
    ));
    let question = "What is the capital of France?";
    let row = |guess| json!({"question": question, "prompt": question, "answer": "Paris", "completion": guess});
    project.write_rows("rows.jsonl", ["Paris", "Rome"].map(row));
    let report = project.run("");

    // So small a model seldom keeps to the form of a score unless a grammar holds it to that.
    assert_eq!(report.metric("graded", "unusable"), 0.0);
    assert!((0.1..=0.9).contains(&report.metric("graded", "score")));
    assert!(
        project
            .rows("free")
            .iter()
            .all(|row| row["score"].is_null() != row["score_error"].is_null())
    );
    assert!(project.rows("comments").iter().all(|row| row["comment"].as_str().unwrap().len() > 3));
    assert!(report.metric("comments", "tokens") > 2.0);
    assert_says(project.rows("said")[0]["completion"].as_str().unwrap(), &["Paris"]);

    // The server's own cuts would leave at most 40 different first words at this temperature.
    let hot = "said --set said.temperature=5 --set said.samples=60 --set said.max_new_tokens=1";
    project.run(hot);
    let words = project.rows(hot).into_iter().map(|row| row["completion"].to_string());
    assert!(std::collections::BTreeSet::from_iter(words).len() > 40);

    project.write_rows("rows.jsonl", [row(&"far too long ".repeat(3000))]);
    assert_says(&project.fail("run p.yaml graded", 1), &["the server answered 400", "context"]);
}
