//! The pipelines that come with the project.

use crate::common::*;

#[test]
fn every_shipped_pipeline_has_no_mistakes() {
    let project = Project::new("");
    for entry in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines/**/*.yaml")).unwrap() {
        assert_says(&finish(project.command("check").arg(entry.unwrap()), 0).0, &["no mistakes"]);
    }
}

#[test]
fn copies_of_released_variants_still_extend_the_shipped_pipelines() {
    let project = Project::new("");
    project.succeed("init countdown");
    project.succeed("init qa");
    for copy in [
        include_str!("../fixtures/released-pipelines/countdown-feedback.yaml"),
        include_str!("../fixtures/released-pipelines/reflect-qa-learned.yaml"),
        include_str!("../fixtures/released-pipelines/reflect-qa-teacher.yaml"),
    ] {
        project.write("p.yaml", copy);
        assert_says(&project.succeed("check p.yaml"), &["no mistakes"]);
    }
}

#[test]
fn countdown_runs_whole_and_reruns_only_what_a_setting_reaches() {
    let project = Project::with_model("");
    project.write("p.yaml", include_str!("../../pipelines/countdown.yaml"));
    let small = "--set model=model --set problems.count=200 --set examples=8 --set test_count=4 --set gain_count=4 --set rl_steps=1";
    assert_says(
        &project.succeed(&format!("run p.yaml {small}")),
        &["eval_single", "alt_verifier", "eval_rloo", "tokens"],
    );
    let strategy = project.run(&format!("{small} --set eval_sft.strategies=[single,rerank]"));
    assert_eq!(strategy.ran(), "eval_sft strategies");
    let rate = project.plan(&format!("{small} --set rloo.lr=0.5"));
    assert_eq!([rate.with("stale"), rate.with("waiting")], ["rloo", "compare eval_rloo"]);
}

#[test]
fn the_search_pipeline_runs_whole_and_trains_on_no_test_problem() {
    let project = Project::with_model("");
    project.write("countdown-search.yaml", include_str!("../../pipelines/countdown-search.yaml"));
    project.write("p.yaml", "extends: countdown-search.yaml\n");
    let mut small = "--set model=model --set problems.count=200 --set examples=10 --set four_examples.count=2 \
        --set test_count=2 --set four_count=1 --set to_sample.count=12 --set grpo.steps=1 --set grpo.batch_size=2"
        .to_owned();
    project.run(&format!("split {small}"));
    let seen = project.rows(&format!("split.train {small}"))[..20].to_vec();
    project.write_rows("test.jsonl", seen.clone());
    small += " --set test_file=test.jsonl";
    // So small a model solves nothing, which would leave the reward model and DPO nothing to learn.
    project.write(
        "p.yaml",
        String::from_utf8(project.read("p.yaml")).unwrap()
            + "stages:\n  graded: {op: data.map, with: {scores: null, columns: {score: '{{ sample }}'}}}\n",
    );
    let printed = project.succeed(&format!("run p.yaml {small}"));
    assert_says(&printed, &["tree_search", "learned_verifier", "revise", "eval_grpo", "eval_dpo"]);
    let is_tested = |row: &serde_json::Value| {
        seen.iter().any(|one| one["nums"] == row["nums"] && one["target"] == row["target"])
    };
    assert!(!project.rows(&format!("traces {small}")).iter().any(is_tested));
}

#[test]
fn rloo_on_the_four_number_model_runs_whole_and_counts_repeated_attempts() {
    let project = Project::with_model("");
    project.write("countdown-four.yaml", include_str!("../../pipelines/countdown-four.yaml"));
    let pipeline = include_str!("../../pipelines/countdown-rloo.yaml");
    project.write("p.yaml", pipeline);
    let small = "--set model=model --set problems.count=200 --set short_examples=4 --set drill_examples=24 \
        --set long_examples=4 --set gain_count=2 --set rl_steps=1 --set rloo.batch_size=2 \
        --set rloo.max_new_tokens=8 --set before.max_new_tokens=8 --set after.max_new_tokens=8";
    assert_eq!(
        project.run(&format!("gain gain_by_operations {small}")).metric("rloo", "repeats"),
        0.0
    );

    let repeats = pipeline.lines().find_map(|line| line.trim().strip_prefix("score: ")).unwrap();
    project.pipeline(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         graded: {{op: eval.grade, inputs: {{data: rows}}, with: {{grader: {{use: expression, score: \"{repeats}\"}}}}}}"
    ));
    let completion = "9-5=4\n4-3=1 no\n9-5=4\n4*3=12 no\n9-5=4\n4-3=1 no\n4+3=7 yes";
    project.write_rows("rows.jsonl", [serde_json::json!({"completion": completion})]);
    assert_eq!(project.run("").metric("graded", "score"), 1.0);
}

#[test]
fn the_four_number_pipeline_runs_whole_and_splits_lines_into_drills() {
    let project = Project::with_model("");
    project.write("p.yaml", include_str!("../../pipelines/countdown-four.yaml"));
    let small = "--set model=model --set problems.count=200 --set short_examples=4 --set drill_examples=24 \
        --set long_examples=4 --set test_count=1 --set eval_search.max_new_tokens=8 \
        --set eval_three.max_new_tokens=8 --set eval_four.max_new_tokens=8";
    assert_says(
        &project.succeed(&format!("run p.yaml {small}")),
        &["four_by_operations", "rerank"],
    );
    let drills = project.rows(&format!("drills {small}"));
    assert!(drills.len() > 8);
    for drill in drills {
        let [prompt, completion] =
            ["prompt", "completion"].map(|name| drill[name].as_str().unwrap());
        assert_eq!(
            format!("{prompt}{completion}"),
            format!("Work out\n{}", drill["line"].as_str().unwrap())
        );
    }
}
