//! Reflection-gated QA: its data, its evaluator's examples, its gates, and the whole.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

const LOAD: &str = "rows: {op: data.load, with: {source: rows.jsonl}}";

#[test]
fn each_data_set_gives_a_question_an_answer_and_a_type() {
    let project = Project::new(&format!(
        "{LOAD}\nasked: {{op: data.format, inputs: {{data: rows}}, with: {{from: sciq}}}}"
    ));
    for (shape, row, kind) in [
        (
            "hotpotqa",
            json!({"_id": "1", "question": "q", "answer": "a", "type": "comparison", "context": [["T", ["s"]]]}),
            "comparison",
        ),
        (
            "hotpotqa",
            json!({"id": "1", "question": "q", "answer": "a", "type": "bridge", "context": {"title": ["T"]}}),
            "bridge",
        ),
        ("sciq", json!({"question": "q", "correct_answer": "a", "distractor1": "b"}), "factual"),
        ("sciqag", json!({"Q": "q", "A": "a"}), "factual"),
    ] {
        project.write_rows("rows.jsonl", [row]);
        let set = format!("--set asked.from={shape}");
        project.run(&set);
        let row = &project.rows(&format!("asked {set}"))[0];
        assert_eq!([&row["question"], &row["answer"], &row["type"]], ["q", "a", kind]);
    }
}

#[test]
fn a_long_trace_is_shortened_and_a_comment_never() {
    let project = Project::with_model(&format!(
        "{LOAD}\nexamples: {{op: distill.examples, inputs: {{data: rows, model: base}}, \
         with: {{thinking: true, prompt: 'Q:', max_length: 30}}}}"
    ));
    let rows = [
        ("ab", json!("Good")),
        ("abcdefghijklm", json!("Bad")),
        ("", json!("x".repeat(40))),
        ("a", Value::Null),
    ];
    project.write_rows(
        "rows.jsonl",
        rows.map(|(trace, comment)| json!({"trace": trace, "comment": comment})),
    );
    let report = project.run("");
    assert_eq!(["shortened", "dropped"].map(|name| report.metric("examples", name)), [1.0, 2.0]);
    assert_eq!(
        project.column("examples", "completion"),
        json!(["<think>\nab\n</think>\nGood", "<think>\nabcdef\n</think>\nBad"])
    );
    project.run("--set examples.thinking=false");
    assert_eq!(
        project.column("examples --set examples.thinking=false", "completion"),
        json!(["Good", "Bad"])
    );
}

#[test]
fn no_gate_sees_the_gold_answer() {
    let server = Server::new(|heard, _| match heard.prompt() {
        prompt if prompt.contains("reviewer") => Reply::saying("0.25"),
        prompt if prompt.contains("odd") => Reply::saying(""),
        _ => Reply::saying("<think>hm</think>Doubtful. Score: 0.5"),
    });
    let project = Project::new(&format!(
        "{LOAD}
         far: {{op: model.remote, with: {{model: m, url: '{}'}}}}
         gate: {{op: qa.confidence, inputs: {{data: rows, evaluator: far}}}}",
        server.url
    ));
    let row = |question| json!({"question": question, "completion": "guess", "answer": "secret", "score": 1});
    project.write_rows("rows.jsonl", ["plain", "odd"].map(row));
    assert_eq!(project.run("").metric("gate", "unusable"), 1.0);
    assert_eq!(project.column("gate", "confidence"), json!([0.25, null]));
    project.run("--set gate.method=judge");
    assert_eq!(project.column("gate --set gate.method=judge", "confidence"), json!([0.5, null]));
    assert!(server.heard().iter().all(|one| !one.body.to_string().contains("secret")));
    for column in ["answer", "score"] {
        let peek = format!("check p.yaml --set gate.prompt=a{{{{{column}}}}}");
        assert_says(&project.fail(&peek, 2), &["never sees the gold answer"]);
    }
}

#[test]
fn the_generator_gives_its_own_margin_entropy_and_agreement() {
    let project = Project::with_model(&format!(
        "{LOAD}
         said: {{op: model.generate, inputs: {{model: base, data: rows}}, with: {{temperature: 0, max_new_tokens: 6}}}}
         read: {{op: qa.confidence, matrix: {{method: [margin, entropy]}}, inputs: {{data: rows, generator: base}}, with: {{method: '${{method}}'}}}}
         asked: {{op: qa.confidence, inputs: {{data: said, generator: base}}, with: {{method: agreement, samples: 3, temperature: 0, max_new_tokens: 6}}}}"
    ));
    let long = "x".repeat(20);
    let completions =
        [json!(long), json!(long.clone() + "yz"), json!("yz"), json!(""), Value::Null];
    project.write_rows(
        "rows.jsonl",
        completions.map(|text| json!({"prompt": "Why?", "completion": text})),
    );
    let exact = exact_precision();
    project.run(exact);
    for method in ["margin", "entropy"] {
        let rows = project.rows(&format!("read@method={method} {exact}"));
        let [first, longer, other] = [0, 1, 2].map(|row| rows[row]["confidence"].as_f64().unwrap());
        assert!(0.0 < first && first < 1.0 && first != other);
        assert!((first - longer).abs() < 1e-5, "only the first 20 tokens count");
        assert!(rows[3..].iter().all(|row| row["confidence_error"] == "the answer is empty"));
    }
    assert_eq!(project.rows(&format!("asked {exact}"))[0]["confidence"], 1.0);
    assert_says(
        &project.fail("check p.yaml --set asked.method=logprob", 2),
        &["input `generator`"],
    );
}

/// Of 200 questions the even ones are right at once and trusted; a search puts the odd ones right.
fn swept() -> Project {
    let project = Project::new(&format!(
        "{LOAD}
         searched: {{op: data.load, with: {{source: searched.jsonl}}}}
         sweep: {{op: eval.threshold_sweep, inputs: {{direct: rows, searched: searched}}, with: {{thresholds: [0, 0.25, 0.75]}}}}"
    ));
    let direct =
        |n: usize| json!({"question": n, "score": 1 - n % 2, "confidence": ([0.75, 0.25][n % 2])});
    project.write_rows("rows.jsonl", (0..200).map(direct));
    project.write_rows(
        "searched.jsonl",
        (0..200).rev().map(|n| json!({"question": n, "score": n % 2})),
    );
    project
}

#[test]
fn a_sweep_searches_below_the_threshold_beside_random_and_oracle_gates() {
    let project = swept();
    let report = project.run("");
    let curve = |gate: &str| {
        let rows = project.rows("sweep").into_iter().filter(|row| row["gate"] == gate);
        Value::from_iter(
            rows.map(|row| json!([row["threshold"], row["search_rate"], row["accuracy"]])),
        )
    };
    assert_eq!(
        curve("given"),
        json!([[0.0, 0.0, 0.5], [0.25, 0.0, 0.5], [0.75, 0.5, 1.0], [null, 1.0, 0.5]])
    );
    assert_eq!([&curve("random")[2][2], &curve("oracle")[2][2]], [0.5, 1.0]);
    let figures = ["threshold", "n", "validation/n", "accuracy", "auroc"];
    assert_eq!(figures.map(|name| report.metric("sweep", name)), [0.75, 140.0, 60.0, 1.0, 1.0]);
    assert!(report.metric("sweep", "gain_low") > 0.4);
    let capped = project.run("--set sweep.max_search_rate=0.1");
    assert_eq!((&*capped.ran(), capped.metric("sweep", "search_rate")), ("sweep", 0.0));
}

#[test]
fn a_sweep_needs_each_question_answered_both_ways() {
    let project = swept();
    project.write_rows("searched.jsonl", [json!({"question": 0, "score": 1})]);
    assert_says(&project.fail("run p.yaml", 1), &["row 2 of `rows`", "no row for this question"]);
}

const QUESTION_TYPES: [&str; 3] = ["factual", "bridge", "comparison"];

/// Writes 60 questions, and a passage for each, where the shipped pipelines look for them.
fn write_questions_and_corpus(project: &Project) {
    let question = |n: usize| json!({"question": format!("Is w{n} so?"), "answer": n % 2, "type": QUESTION_TYPES[n % 3]});
    project.write_rows("data/questions.jsonl", (0..60).map(question));
    project.write_rows(
        "data/corpus.jsonl",
        (0..60).map(|n| json!({"title": "T", "text": format!("w{n} is.")})),
    );
}

#[test]
fn the_shipped_pipeline_runs_whole_and_the_system_answers_as_its_stages_did() {
    let project = Project::with_model("");
    // The classifier would need the hub; a language model takes its place.
    let pipeline = include_str!("../../pipelines/reflect-qa.yaml");
    project.write(
        "p.yaml",
        pipeline.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "./model"),
    );
    write_questions_and_corpus(&project);
    // Two comments would be equally near their mean, and rounding would decide which is shown.
    let small = &format!(
        "--set model=./model --set ppo_steps=1 --set comment_samples=3 {}",
        exact_precision()
    );
    let report = project.run(small);
    assert!(report.metric("eval_sft", "bridge/score").is_finite());
    assert!(report.metric("benefit_sweep", "validation/search_rate") <= 0.5);
    assert_says(
        &project.succeed(&format!("ask p.yaml benefit_system Why? {small}")),
        &["confidence    0."],
    );
    assert_eq!(project.rows(&format!("comments {small}"))[0]["comment_by"], "rule");

    let always = format!(
        "{small} --set max_search_rate=1 --set sweep.thresholds=[2] --set sweep.validation=0.5"
    );
    assert!(
        project
            .run(&always)
            .ran()
            .split(' ')
            .all(|name| name.contains("sweep") || name == "system")
    );
    let [first, second] = ["confidence", "eval_searched"]
        .map(|stage| project.rows(&format!("{stage} {small}")).remove(0));
    let mut ask = project.command(&format!("ask p.yaml system --json {always}"));
    let answer: Value = finish(ask.arg(first["question"].as_str().unwrap()), 0).0.parse().unwrap();
    let trimmed = |row: &Value| row["completion"].as_str().unwrap().trim().to_owned();
    assert_eq!([&answer["first_answer"], &answer["answer"]], [&trimmed(&first), &trimmed(&second)]);
    assert_eq!([&answer["comment"], &answer["sources"]], [&first["comment"], &second["passages"]]);
    assert!(
        (answer["confidence"].as_f64().unwrap() - first["confidence"].as_f64().unwrap()).abs()
            < 1e-4
    );

    project.write("questions.txt", "\u{feff}Is w1 so?\r\n\r\nIs w2 so?\r\n");
    let question = json!({"messages": [{"role": "user", "content": "Why?"}]});
    let served = crate::serve::Serving::new(&project, &format!("system {always}"))
        .post("chat/completions", &question);
    let asked: Value =
        project.succeed(&format!("ask p.yaml system Why? --json {always}")).parse().unwrap();
    assert_eq!(
        [&served["qa"], &served["choices"][0]["message"]["content"]],
        [&asked, &asked["answer"]]
    );

    let mut many = project.command(&format!("ask p.yaml system {always}"));
    let said = finish(many.stdin(std::fs::File::open(project.path("questions.txt")).unwrap()), 0).0;
    assert_eq!(said.matches("searched      yes").count(), 2, "{said}");

    let mixed = format!("{small} --set mixture={{\"bridge\":4,\"comparison\":1,\"factual\":1}}");
    project.run(&format!("train {mixed}"));
    let kinds = project.column(&format!("train {mixed}"), "type").to_string();
    assert_eq!(QUESTION_TYPES.map(|kind| kinds.matches(kind).count()), [3, 14, 4]);
}

#[test]
fn a_trained_gate_searches_where_that_helps_and_not_where_the_answer_is_merely_wrong() {
    let project = Project::with_model(&format!(
        "{LOAD}
         searched: {{op: data.load, with: {{source: searched.jsonl}}}}
         split: {{op: data.split, inputs: {{data: rows}}, with: {{parts: {{train: 0.5, test: 0.5}}}}}}
         gate: {{op: train.gate, inputs: {{model: base, direct: split.train, searched: searched}}}}
         trust: {{op: qa.confidence, inputs: {{data: split.test, gate: gate}}}}
         sweep: {{op: eval.threshold_sweep, inputs: {{direct: trust, searched: searched}}, with: {{thresholds: [0.3]}}}}"
    ));
    // A likely answer is right. Of the others, a search helps only where the answer was `a`.
    let direct = |n: usize| {
        let (completion, is_right) = (["a", "b"][n % 2], n % 4 > 1);
        json!({"question": n, "completion": completion, "logprob": if is_right { -0.1 } else { -3.0 }, "score": u8::from(is_right)})
    };
    project.write_rows("rows.jsonl", (0..400).map(direct));
    project.write_rows(
        "searched.jsonl",
        (0..400).map(|n| json!({"question": n, "score": u8::from(n % 4 != 1)})),
    );
    let report = project.run("");
    assert!(report.metric("gate", "r2") > 0.8);
    assert_eq!(report.metric("sweep", "accuracy"), report.metric("sweep", "always/accuracy"));
    assert!(report.metric("sweep", "search_rate") < 0.35);

    project.write_rows("rows.jsonl", (0..4).map(direct));
    assert_says(&project.fail("run p.yaml", 1), &["too few questions"]);
}

#[test]
fn a_system_that_does_not_search_answers_again_after_the_comment() {
    let server = Server::new(|heard, _| match heard.prompt() {
        prompt if prompt.contains("reviewer") => Reply::saying("0.9"),
        prompt if prompt.contains("First answer: five\nComment: One too many.") => {
            Reply::saying("four")
        }
        prompt if prompt.contains("Comment on") => Reply::saying("One too many."),
        _ => Reply::saying("five"),
    });
    let project = Project::new(&format!(
        "{LOAD}
         far: {{op: model.remote, with: {{model: m, url: '{}'}}}}
         index: {{op: search.index, inputs: {{data: rows}}}}
         system: {{op: qa.system, inputs: {{generator: far, choice: rows, evaluator: far, reviser: far, index: index}}}}",
        server.url
    ));
    project.write_rows("rows.jsonl", [json!({"threshold": 0.5, "text": "Nothing."})]);
    project.run("");
    let answer: Value = project.succeed("ask p.yaml system 2+2 --json").parse().unwrap();
    assert_eq!(
        json!([answer["first_answer"], answer["searched"], answer["answer"]]),
        json!(["five", false, "four"])
    );
}

#[test]
fn the_teacher_pipeline_runs_whole_and_a_system_can_gate_by_its_generator() {
    let project = Project::with_model("");
    // The tiny model has a token for each character, and too short a context for the examples in the prompts.
    project.write("shipped.yaml", include_str!("../../pipelines/reflect-qa-teacher.yaml"));
    project.write(
        "p.yaml",
        "extends: shipped.yaml
params: {model: ./model, student: ./model, sft_count: 9, teacher_prompt: '{{ completion }}:', informed_prompt: '{{ completion_searched }}:'}
stages:
  by_margin_system:
    op: qa.system
    inputs: {generator: generator, choice: sweep.choice@by=margin, index: index}
    with: {max_new_tokens: 16, stop: [\"\\n\"], gate: {method: margin}}",
    );
    write_questions_and_corpus(&project);
    let exact = &exact_precision().replace("base", "teacher");
    let report = project.run(exact);
    for gate in ["teacher", "imitator", "evaluator", "margin", "entropy", "agreement", "benefit"] {
        assert!(report.metric(&format!("sweep@by={gate}"), "validation/search_rate") <= 0.5);
    }
    assert_eq!(project.rows(&format!("comments {exact}"))[0]["comment_by"], "teacher");

    let row = project.rows(&format!("by_margin {exact}")).remove(0);
    let mut ask = project.command(&format!("ask p.yaml by_margin_system --json {exact}"));
    let answer: Value = finish(ask.arg(row["question"].as_str().unwrap()), 0).0.parse().unwrap();
    let [asked, staged] = [&answer, &row].map(|one| one["confidence"].as_f64().unwrap());
    assert!((asked - staged).abs() < 1e-3);
}
