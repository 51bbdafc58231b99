//! Data and pipelines, saved as people save them.

use serde_json::{Value, json};

use crate::common::*;

fn encodings(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    vec![
        text.into(),
        text.trim_end().into(),
        windows.clone().into(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
    ]
}

fn loaded(project: &Project, name: &str, bytes: &[u8], with: &str) -> Value {
    project.write(name, bytes);
    let arguments = format!("rows --set rows.source={name} {with}");
    project.run(&arguments);
    project.rows(&arguments).into()
}

fn project() -> Project {
    Project::new("rows: {op: data.load}")
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_rows() {
    let clean = json!([
        {"question": "Où, ou quoi?", "answer": "007", "nums": [3, 5, 7], "target": 15},
        {"question": "no", "answer": "NA", "nums": [1, 2], "target": 3},
    ]);
    let lines = format!("{}\n{}\n", clean[0], clean[1]);
    let csv = |separator: &str| {
        "question|answer|nums|target\n\"Où, ou quoi?\"|007|\"[3, 5, 7]\"|15\nno|NA|\"[1, 2]\"|3\n"
            .replace('|', separator)
    };
    let shouted = |text: &str| text.replace("question", "Question").replace("answer", "ANSWER");
    let saved = [
        ("r.jsonl", lines.clone()),
        ("r.json", lines.replace('\n', "\n\n")),
        ("r.JSON", format!("{clean:#}")),
        ("r.jsonl", shouted(&lines)),
        ("r.csv", csv(",")),
        ("r.csv", csv(";")),
        ("r.csv", csv("\t")),
        ("r.tsv", csv("\t")),
        ("r.csv", csv(",").replace('\n', "\n,,,\n\n")),
        ("r.csv", format!("My own questions;;;\n\n{}", shouted(&csv(";")))),
    ];
    let project = project();
    for (name, text) in saved {
        for bytes in encodings(&text) {
            assert_eq!(loaded(&project, name, &bytes, ""), clean, "{name}: {text}");
            assert_eq!(
                loaded(&project, &format!("{name}.gz"), &gzip(&bytes), ""),
                clean,
                "{name}.gz: {text}"
            );
        }
    }
}

#[test]
fn each_rule_has_a_parameter_that_overrides_it() {
    let project = project();
    let cases: [(&str, &[u8], &str, Value); 7] = [
        ("r.csv", b"a|b\n1|2\n", "separator='|'", json!({"a": 1, "b": 2})),
        ("r.csv", b"from,to\na,b\n1,2\n", "header_row=2", json!({"a": 1, "b": 2})),
        ("r.json", br#"{"about": 1, "rows": [{"a": 1}]}"#, "field=rows", json!({"a": 1})),
        ("r.csv", b"Answer,b\n3.10,2\n", "keep_case=true", json!({"Answer": "3.10", "b": 2})),
        ("r.csv", b"A,b\n3.10,2\n", "rename.A=answer", json!({"answer": "3.10", "b": 2})),
        ("r.csv", &gzip(b"a,b\n1,2\n"), "gzip=true", json!({"a": 1, "b": 2})),
        (
            "r.csv",
            b"Answer,ANSWER\nx,y\n",
            "keep_case=false",
            json!({"Answer": "x", "ANSWER": "y"}),
        ),
    ];
    for (name, bytes, set, row) in cases {
        assert_eq!(
            loaded(&project, name, bytes, &format!("--set rows.{set}")),
            json!([row]),
            "{set}"
        );
    }
}

#[test]
fn an_error_names_the_file_the_row_and_the_column() {
    let project = Project::new(
        "rows: {op: data.load, with: {source: r.csv}}
        traces: {op: countdown.traces, inputs: {data: rows}}",
    );
    project.write("r.csv", "nums,target\n\"[1, 2]\",3\none two,3\n");
    assert_says(&project.fail("run p.yaml", 1), &["row 2 of `rows` (r.csv)", "`nums`"]);
    project.write("r.csv", gzip(b"nums,target\n"));
    assert_says(&project.fail("run p.yaml", 1), &["r.csv", "line 1", "gzip"]);
    let packed = gzip("{\"a\": 1}\n".repeat(9999).as_bytes());
    project.write("r.jsonl.gz", &packed[..packed.len() - 20]);
    assert_says(
        &project.fail("run p.yaml --set rows.source=r.jsonl.gz", 1),
        &["r.jsonl.gz", "cut short"],
    );
}

#[test]
fn a_pipeline_has_the_same_keys_however_it_is_saved() {
    let text = "stages:\n  a:\n    op: countdown.generate\n  b:\n    op: data.map\n    inputs: {data: a}\n    with:\n      columns:\n        prompt: |\n          é\n          no\n";
    let project = project();
    let keys =
        Vec::from_iter(encodings(&format!("{text}        z: 1\n")).into_iter().map(|bytes| {
            project.write("parent.yaml", bytes);
            project.write("p.yaml", "\u{feff}extends: parent.yaml\r\n");
            project.run("--set a.count=1").keys()
        }));
    assert!(keys.iter().all(|own| *own == keys[0]));
}

#[test]
fn a_message_with_no_content_is_refused_by_number() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        sft: {op: train.sft, inputs: {model: base, data: rows}}",
    );
    let row = |content: Value| json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": content}]});
    project.write_rows("r.jsonl", [row(json!("b")), row(Value::Null)]);
    assert_says(
        &project.fail("run p.yaml", 1),
        &["row 2 of `rows` (r.jsonl)", "message 2", "`content` is null"],
    );
}
