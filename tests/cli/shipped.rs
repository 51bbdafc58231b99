//! The pipelines and the reference that come with the project.

use crate::common::*;

#[test]
fn every_shipped_pipeline_has_no_mistakes() {
    let project = Project::new("");
    for entry in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines/**/*.yaml")).unwrap() {
        assert_says(&finish(project.command("check").arg(entry.unwrap()), 0).0, &["no mistakes"]);
    }
}

#[test]
fn countdown_runs_whole_and_reruns_only_what_a_setting_reaches() {
    let project = Project::with_model("");
    project.write("p.yaml", include_str!("../../pipelines/countdown.yaml"));
    let small = "--set model=model --set problems.count=200 --set examples=8 --set test_count=4 --set rl_steps=1";
    assert_says(
        &project.succeed(&format!("run p.yaml {small}")),
        &["eval_sft", "alt_verifier", "eval_rloo", "tokens"],
    );
    let strategy = project.run(&format!("{small} --set eval_sft.strategies=[single,rerank]"));
    assert_eq!(strategy.ran(), "compare eval_sft");
    let rate = project.plan(&format!("{small} --set rloo.lr=0.5"));
    assert_eq!([rate.with("stale"), rate.with("waiting")], ["rloo", "compare eval_rloo"]);
}

#[test]
fn the_operator_reference_is_up_to_date() {
    let printed = Project::new("").succeed("ops --markdown");
    assert!(
        printed == include_str!("../../docs/operators.md"),
        "run `tunegraph ops --markdown > docs/operators.md`"
    );
}
