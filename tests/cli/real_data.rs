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
