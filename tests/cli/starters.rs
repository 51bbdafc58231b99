//! The pipelines that `init` writes, run on a tiny model.

use crate::common::*;

const TINY: &str = "--set model=model";

fn start(arguments: &str) -> Project {
    let project = Project::with_model("");
    project.succeed(&format!("init {arguments}"));
    project
}

fn run(project: &Project, arguments: &str) -> Report {
    Report::parse(&project.succeed(&format!("run {arguments} {TINY} --json")))
}

#[test]
fn classify_invents_no_label() {
    let report = run(&start("classify"), "classify.yaml --set epochs=1");
    for arm in ["eval@by=base", "eval@by=sft"] {
        assert_eq!(["rows", "invented"].map(|name| report.metric(arm, name)), [24.0, 0.0]);
    }
}

#[test]
fn benchmarks_compares_the_models_row_by_row() {
    let project = start("benchmarks");
    let printed = project.succeed(&format!("run benchmarks.yaml {TINY} --set max_new_tokens=2"));
    assert_says(&printed, &["science_change", "everyday_change", "difference"]);
}

#[test]
fn math_runs_whole_and_shows_no_test_problem_as_an_example() {
    let project = start("math");
    // So small a model solves nothing, which would leave rejection sampling no rows.
    let small = "--set accepted.where='true' --set shots=1 --set problems=4 --set test_count=4 --set steps=1 --set max_new_tokens=4";
    let report = run(&project, &format!("math.yaml {small}"));
    assert_eq!(report.metric("eval@by=grpo", "rows"), 4.0);
    let table = |stage: &str| {
        project.succeed(&format!("show math.yaml {stage} {TINY} {small} --format jsonl"))
    };
    let shown = table("train_prompts");
    for line in table("test_examples").lines() {
        assert!(
            !shown
                .contains(line.parse::<serde_json::Value>().unwrap()["question"].as_str().unwrap())
        );
    }
}

#[test]
fn conversations_with_tools_get_the_pipeline_for_tool_calls() {
    let openai = r#"{"messages": [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "N?"},
        {"role": "assistant", "content": "No", "weight": 0}, {"role": "user", "content": "Do"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}], "tools": [{"name": "f"}]}"#;
    let sharegpt = r#"{"conversations": [{"from": "human", "value": "N?"}, {"from": "gpt", "value": "No", "weight": 0},
        {"from": "human", "value": "Do"}, {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {}}"},
        {"from": "observation", "value": "4"}], "tools": "[{\"name\": \"f\"}]"}"#;
    for row in [openai, sharegpt] {
        let project = Project::with_model("");
        project.write(
            "mine.json",
            (0..10).map(|n| row.replace("N?", &format!("{n}?"))).collect::<String>(),
        );
        project.succeed("init --data mine.json");
        run(&project, "tool-calls.yaml --set replies.max_new_tokens=2");
        let show = |stage: &str| {
            project.succeed(&format!("show tool-calls.yaml {stage} {TINY} --format jsonl"))
        };
        assert_says(
            &show("tokens"),
            &[r#""trained":["<tool_call>\n{\"name\": \"f\", \"arguments\": {}}"#],
        );
        assert_says(&show("tests"), &[r#""content":"Do"}],"#, r#""answer":[{"#]);
    }
}

#[test]
fn a_users_file_gives_a_pipeline_that_runs() {
    let lines = |line: fn(usize) -> String| (0..30).map(line).collect::<String>();
    let reviews =
        lines(|n| format!("{n};this is review number {n};{}\r\n", ["good", "bad"][n % 2]));
    let reviews = format!("\u{feff}ID;Review Text;Sentiment\r\n{reviews}31;unlabelled;\r\n");
    let chats = lines(|n| {
        format!(
            r#"{{"messages": [{{"role": "user", "content": "{n}?"}}, {{"role": "assistant", "content": "{n}!"}}]}}"#
        ) + "\n"
    });
    let alpaca =
        lines(|n| format!(r#"{{"instruction": "Say {n}", "input": "", "output": "{n}"}}"#) + "\n");
    let texts = lines(|n| format!(r#"{{"text": "Story {n}."}}"#) + "\n");
    for (template, name, text) in [
        ("classify", "my reviews.csv", reviews.clone()),
        ("sft", "reviews.csv", reviews),
        ("sft", "chats.jsonl", chats),
        ("sft", "alpaca.jsonl", alpaca),
        ("sft", "texts.jsonl", texts),
    ] {
        let project = Project::with_model("");
        project.write(name, text);
        finish(project.command(&format!("init {template} --data")).arg(name), 0);
        let report = run(&project, &format!("{template}.yaml"));
        assert_eq!(report.metric("examples", "rows"), 30.0, "{name}");
        assert_eq!(report.0["compare"]["status"], "ran", "{name}");
    }
}
