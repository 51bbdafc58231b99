use std::fs;
use std::process::Command;

use serde_json::json;

use crate::common::*;

const CHAIN: &str = "rows: {op: data.load, with: {source: rows.jsonl}}
    large: {op: data.filter, inputs: {data: rows}, with: {where: n > 1}}
    some: {op: data.sample, inputs: {data: large}, with: {count: 2}}
    other: {op: countdown.generate, with: {count: 3}}";

fn chain() -> Project {
    let project = Project::new(CHAIN);
    project.write_rows("rows.jsonl", [1, 5, 6, 7].map(|n| json!({"n": n})));
    project
}

#[test]
fn rewriting_a_file_without_changing_its_meaning_runs_nothing() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 1e-5, epochs: 2}}",
    );
    project.write_rows("rows.jsonl", [json!({"text": "hello"})]);
    assert_eq!(project.run("").ran(), "base rows sft");
    project.pipeline(
        "# Renamed and reordered.
         tuned: {with: {epochs: 2, lora: {targets: [v_proj, q_proj], alpha: 32.0}, lr: 0.00001, batch_size: 8}, inputs: {data: texts.data, model: tiny}, op: train.sft}
         tiny: {op: model.load, with: {source: model/, precision: bf16}, resources: {cpus: 1}}
         texts: {op: data.load, with: {source: './*.jsonl'}, seed: 7}",
    );
    assert_eq!(project.run("").ran(), "");
    assert_eq!(project.run("--set tuned.lr=1e-5 --set tuned.lora=true").ran(), "");
}

#[test]
fn a_change_reruns_what_it_reaches_and_says_why_and_changing_it_back_runs_nothing() {
    let project = chain();
    project.run("");
    let changed = project.run("--set large.where=n>5");
    assert_eq!(changed.ran(), "large some");
    assert_eq!(
        [changed.reason("large"), changed.reason("some")],
        ["where: \"n > 1\" → \"n>5\"", "`large` changed"]
    );
    assert_eq!(project.run("").ran(), "");
    assert_eq!(
        project.run("--set large.where=n>2").ran(),
        "large",
        "the same rows must stop the rerun"
    );
    assert_eq!(project.run("--force large").ran(), "large");
}

#[test]
fn things_that_look_alike_have_different_keys() {
    let project = Project::new(
        "a: {op: countdown.generate, with: {count: 1}}
         b: {op: countdown.generate, with: {count: 2}}
         reseeded: {op: countdown.generate, with: {count: 2}, seed: 1}
         ab: {op: data.mix, inputs: {data: [a, b]}}
         ba: {op: data.mix, inputs: {data: [b, a]}}
         a_less_b: {op: data.exclude, inputs: {data: a, other: b}}
         b_less_a: {op: data.exclude, inputs: {data: b, other: a}}
         x: {op: data.map, inputs: {data: a}, with: {columns: {x: [a-b]}}}
         y: {op: data.map, inputs: {data: a}, with: {columns: {y: [a-b]}}}
         two: {op: data.map, inputs: {data: a}, with: {columns: {x: [a, b]}}}
         dotted: {op: data.map, inputs: {data: a}, with: {columns: {x.y: 1}}}
         nested: {op: data.map, inputs: {data: a}, with: {columns: {x: {y: 1}}}}
         text: {op: data.map, inputs: {data: a}, with: {columns: {x: {y: '1'}}}}",
    );
    assert_eq!(std::collections::HashSet::<_>::from_iter(project.run("").keys()).len(), 13);
}

#[test]
fn a_file_counts_by_its_bytes_and_not_by_its_size_or_time() {
    let project = chain();
    project.run("");
    let file = fs::File::options().append(true).open(project.path("rows.jsonl")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(project.run("").ran(), "");
    project.write_rows("rows.jsonl", [1, 5, 6, 8].map(|n| json!({"n": n})));
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let report = project.run("");
    assert_eq!(
        (report.ran().as_str(), report.reason("rows")),
        ("large rows some", "rows.jsonl changed")
    );
}

#[test]
fn a_copy_elsewhere_has_the_same_keys_and_the_same_results() {
    let (project, copy) = (chain(), Project::new(""));
    let keys = project.run("--threads 2").keys();
    finish(Command::new("cp").arg("-R").arg(project.path(".")).arg(copy.path("")), 0);
    drop(project);
    for (arguments, ran) in [("", ""), ("--cache-dir empty", "large other rows some")] {
        let mut command = copy.command(&format!("run p.yaml --json --threads 1 {arguments}"));
        let report = Report::parse(&finish(command.env("HOME", copy.path("home")), 0).0);
        assert_eq!((report.keys(), report.ran().as_str()), (keys.clone(), ran));
    }
    assert_eq!(copy.read("cache/latest/p/large/data.jsonl"), b"{\"n\":5}\n{\"n\":6}\n{\"n\":7}\n");
}

#[test]
fn one_rerun_heals_a_missing_or_damaged_blob() {
    let project = chain();
    let blob = fs::canonicalize(project.path(project.run("").output("large", "data"))).unwrap();
    let whole = fs::read(&blob).unwrap();
    for damage in [None, Some(String::from_utf8_lossy(&whole).replace('5', "4"))] {
        fs::remove_file(&blob).unwrap();
        damage.iter().for_each(|bytes| fs::write(&blob, bytes).unwrap());
        let report = project.run("");
        assert_eq!(
            (report.ran().as_str(), report.reason("large")),
            ("large", "its stored result is missing or damaged")
        );
        assert_eq!(
            (fs::read(&blob).unwrap(), project.run("").ran()),
            (whole.clone(), String::new())
        );
    }
}

#[test]
fn a_rerun_that_gives_other_bytes_replaces_the_record() {
    let project = chain();
    let key = project.run("").0["other"]["key"].as_str().unwrap().to_owned();
    // As if the stage had given other bytes the first time, and those were then lost.
    let path = format!("cache/v1/records/{}/{}", &key[..2], &key[2..]);
    let mut record: serde_json::Value = serde_json::from_slice(&project.read(&path)).unwrap();
    record["outputs"]["data"]["files"]["rows.jsonl"]["hash"] = "0".repeat(64).into();
    project.write(&path, record.to_string());
    assert_eq!([project.run("").ran(), project.run("").ran()], ["other", ""]);
}

#[test]
fn every_definite_prediction_of_a_plan_comes_true() {
    let project = chain();
    for (arguments, stale, waiting) in
        [("", "other rows", "large some"), ("", "", ""), ("--set large.where=n>6", "large", "some")]
    {
        let (plan, run) = (project.plan(arguments), project.run(arguments));
        assert_eq!(
            [plan.with("stale"), plan.with("waiting"), plan.with("cached")],
            [stale, waiting, &run.with("cached")]
        );
        for stage in stale.split_whitespace() {
            assert_eq!(
                (plan.reason(stage), &plan.0[stage]["key"]),
                (run.reason(stage), &run.0[stage]["key"])
            );
        }
    }
}

/// A walk that visited each path would never end.
#[test]
fn ten_thousand_stages_in_stacked_diamonds_are_planned_and_run() {
    let diamonds = (1..=3333).map(|n| {
        let side = format!("{{op: data.sample, inputs: {{data: s{}}}, with: {{count: 1}}}}", n - 1);
        format!(
            "l{n}: {side}\nr{n}: {side}\ns{n}: {{op: data.mix, inputs: {{data: [l{n}, r{n}]}}}}\n"
        )
    });
    let project = Project::new(&format!(
        "{}s0: {{op: countdown.generate, with: {{count: 1}}}}",
        diamonds.rev().collect::<String>()
    ));
    assert_eq!(project.plan("s3333").with("stale"), "s0");
    assert_eq!(project.run("").0.len(), 10_000);
    assert_eq!(project.plan("").with("cached").split(' ').count(), 10_000);
}

#[test]
fn a_failure_stops_the_run_unless_it_is_to_keep_going() {
    let project = chain();
    for (flag, ran, skipped) in [("", "rows", "other some"), ("--keep-going", "other", "some")] {
        let (out, error) = finish(
            &mut project
                .command(&format!("run p.yaml --json --jobs 1 --set large.where=m>1 {flag}")),
            1,
        );
        let report = Report::parse(&out);
        assert_eq!(
            [report.ran(), report.with("failed"), report.with("skipped")],
            [ran, "large", skipped]
        );
        assert_says(&error, &["row 1 of `rows`", "there is no column `m`"]);
    }
}

#[test]
fn of_two_stages_that_are_the_same_the_plan_calls_only_one_stale() {
    let project = Project::new("a: {op: countdown.generate}\nb: {op: countdown.generate}");
    assert_eq!(project.plan("").with("stale"), "a");
    assert_eq!(project.run("--jobs 1").ran(), "a");
}
