//! Feeds libFuzzer's input to the parser that `PARSER` names. `run` beside this file starts it.
//!
//! The parsers are private to the library, so their files are compiled in here.

#![no_main]
#![allow(
    dead_code,
    unused_imports,
    unfulfilled_lint_expectations,
    reason = "only the parsers are used"
)]

#[path = "../../src/tasks/countdown/expression.rs"]
mod expression;
#[path = "../../src/grading/extract.rs"]
mod extract;
#[path = "../../src/grading/judge_reply.rs"]
mod judge_reply;
#[path = "../../src/grading/numbers.rs"]
mod numbers;
#[path = "../../src/pipeline/mod.rs"]
mod pipeline;
#[path = "../../src/text.rs"]
mod text;
#[path = "../../src/model/text/thinking.rs"]
mod thinking;
#[path = "../../src/model/text/tool_call_syntax.rs"]
mod tool_call_syntax;
#[path = "../../src/model/text/tool_calls.rs"]
mod tool_calls;

#[path = "../../src/model/text/chat_template"]
mod chat_template {
    mod json;

    pub use self::json::JsonStyle;

    const TOKEN_BREAK: char = '\u{fdd0}';
}

#[path = "../../src/table"]
mod table {
    pub mod cell;

    pub type Row = serde_json::Map<String, serde_json::Value>;

    pub fn to_row(value: serde_json::Value) -> anyhow::Result<Row> {
        Ok(serde_json::from_value(value)?)
    }
}

use std::path::Path;
use std::sync::LazyLock;

use self::extract::{ExtractConfig, Extractor};
use self::pipeline::layers::FileLayers;
use self::pipeline::overrides::Override;
use self::pipeline::{Pipeline, locate};

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());

static EXTRACTORS: LazyLock<Vec<Extractor>> = LazyLock::new(|| {
    let configs = r#"["last_number", "boxed", "first_line", "last_line", {"after": "A:"},
        {"tag": "answer"}, {"regex": "is (\\w+)"}, {"json": ""}, {"json": "/a/0"}]"#;
    let configs: Vec<ExtractConfig> = serde_json::from_str(configs).unwrap();
    configs.iter().map(|config| Extractor::new(config).unwrap()).collect()
});

const FIXED: &str = "params: {a: 1, b: '${a}x', c: [1, {d: 2}]}
stages:
  s: {op: x, matrix: {m: [1, 2]}, seed: '${m}', with: {k: '${b}', l: '${c}', n: {o: [1, [2]]}}}
  t: {op: gathers, inputs: {i: s, j: 's@m=${a}'}}";

fn read(text: &str, overrides: &[Override]) {
    let (layers, diagnostic) =
        FileLayers::read(Path::new("p.yaml"), text.to_owned(), &|_| Ok(FIXED.to_owned()));
    let mut diagnostics = Vec::from_iter(diagnostic);
    if diagnostics.is_empty() {
        Pipeline::parse(layers.into(), overrides, |op| op == "gathers", &mut diagnostics);
    }
    for span in diagnostics
        .iter()
        .take(3)
        .filter_map(|diagnostic| locate::byte_range(text, &diagnostic.span))
    {
        assert!(text.get(span).is_some());
    }
}

fn parse(text: &str) {
    match PARSER.as_str() {
        "expressions" => {
            expression::find_all(text).chain([text]).for_each(|one| drop(expression::evaluate(one)))
        }
        "pipelines" => read(text, &[]),
        "overrides" => {
            read(FIXED, &Vec::from_iter(text.lines().filter_map(|line| line.parse().ok())))
        }
        "replies" => {
            for is_open in [false, true] {
                let score = judge_reply::score(thinking::split(text, is_open).1);
                assert!(score.is_none_or(|score| (0.0..=1.0).contains(&score)));
            }
        }
        "extraction" => {
            for extractor in EXTRACTORS.iter() {
                drop(extractor.extract(text));
            }
        }
        "numbers" => {
            numbers::parse_decimal(text);
            if let Some(found) = numbers::last_number(text) {
                assert!(text.get(found.range).is_some());
            }
        }
        "tool_calls" => {
            let calls = tool_calls::from_text(text, &[]).unwrap_or_default();
            let as_json: Vec<_> = calls.iter().map(tool_calls::ToolCall::to_json).collect();
            assert_eq!(
                tool_calls::from_json(&as_json.into()).map(|read| read.len()),
                Some(calls.len())
            );
            tool_calls::from_text(&tool_calls::to_text("", &calls), &[]);
        }
        other => panic!("there is no parser `{other}`"),
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| parse(text));
