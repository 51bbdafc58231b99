//! `eval.strategies` on tasks other than Countdown.

use serde_json::{Value, json};

use crate::common::*;

/// Has the stage `tried`, in which the answer is the first letter of a few random characters.
fn trying(with: &str) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         tried: {{op: eval.strategies, inputs: {{model: base, data: rows}}, with: {{max_new_tokens: 3, {with}}}}}"
    ));
    write_problems(&project, "a");
    project
}

fn write_problems(project: &Project, answer: &str) {
    let problem =
        |n: u32| json!({"prompt": format!("{} is", n * 37), "answer": answer, "trace": answer});
    project.write_rows("rows.jsonl", (0..24).map(problem));
}

#[test]
fn strategies_that_ask_a_verifier_find_what_it_accepts_and_pass_at_k_is_a_ceiling() {
    let capital = "{use: regex, pattern: '[A-Z]'}";
    let project = trying(&format!(
        "grader: {capital}, verifier: {capital}, pass_at: [1, 8], \
         strategies: [single, {{use: rerank, samples: 8}}, {{use: revise, samples: 8}}]"
    ));
    let report = project.run("");
    let accuracy = |strategy: &str| report.metric("tried", &format!("{strategy}/accuracy"));
    assert!(accuracy("rerank") > accuracy("single") && accuracy("revise") > accuracy("single"));
    assert_eq!(accuracy("rerank"), report.metric("tried", "pass@8"));
    assert_eq!(report.metric("tried", "single/verifier_calls"), 0.0);
    assert_says(&report.0["tried"]["notes"].to_string(), &["ceiling"]);
}

#[test]
fn a_threshold_lets_a_verifier_with_partial_scores_accept() {
    let calls = |threshold: &str| {
        let project = trying(&format!(
            "grader: match, verifier: {{use: expression, score: '0.7'{threshold}}}, \
             strategies: [{{use: revise, samples: 3}}]"
        ));
        project.run("").metric("tried", "revise/verifier_calls")
    };
    assert!(calls("") > 1.0);
    assert_eq!(calls(", threshold: 0.5"), 1.0);
}

#[test]
fn a_sum_that_comes_to_1_is_not_taken_for_a_right_answer() {
    let project = trying("grader: [match, {use: regex, pattern: ''}], strategies: [single]");
    write_problems(&project, "too long to be written");
    assert_eq!(project.run("").metric("tried", "single/reward"), 1.0);
    assert!(project.rows("tried").iter().all(|row| row.get("correct").is_none()));
}

#[test]
fn no_strategys_choice_depends_on_the_gold_answer() {
    let project = trying(
        "grader: {use: match, extract: {regex: '[a-z]'}}, verifier: {use: command, run: [sh, verify.sh]}, \
         strategies: [self_consistency, self_consistency_verified, confidence, rerank, revise]",
    );
    project
        .write("verify.sh", r#"while read -r row; do printf '%s\n' "$row" >> heard; echo 0; done"#);
    let choices = |answer: &str| {
        write_problems(&project, answer);
        project.run("--allow-commands");
        project.column("tried", "completion")
    };
    assert_eq!(choices("GOLD"), choices("e"));
    let heard = String::from_utf8(project.read("heard")).unwrap();
    assert!(heard.contains("completion") && !heard.contains("GOLD"));
}

#[test]
fn votes_are_on_the_extracted_answer() {
    // Most samples have no digit, and so no vote. Without extraction the empty-handed could win.
    let project = trying(
        "grader: {use: number, extract: {regex: '[0-9]'}}, \
         strategies: [{use: single, temperature: 0.8}, {use: self_consistency, samples: 16}]",
    );
    write_problems(&project, "1");
    project.run("");
    let answered = |strategy: &str| {
        let has_answer = |row: &&Value| row["strategy"] == strategy && !row["extracted"].is_null();
        project.rows("tried").iter().filter(has_answer).count()
    };
    assert!(answered("self_consistency") > answered("single"));
}

#[test]
fn check_refuses_a_strategy_that_could_not_work_or_would_see_the_answer() {
    for (with, message) in [
        ("grader: number, strategies: [rerank]", "needs a `verifier`"),
        ("grader: number, strategies: [tree_search]", "only suits Countdown"),
        ("grader: number, verifier: number", "a verifier cannot read `answer`"),
        (
            "grader: number, verifier: {use: expression, score: 'answer in completion'}",
            "cannot read `answer`",
        ),
        (
            "grader: {use: number, answer_column: gold}, verifier: {use: expression, score: gold}",
            "cannot read `gold`",
        ),
    ] {
        assert_says(&trying(with).fail("check p.yaml", 2), &[message]);
    }
}
