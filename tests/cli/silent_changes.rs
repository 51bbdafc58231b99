//! Input that would be dropped, merged or changed gets a note with a count, or an error.

use serde_json::{Value, json};

use crate::common::*;

fn with_rows(rows: impl IntoIterator<Item = Value>, stages: &str) -> Project {
    let project =
        Project::new(&format!("rows: {{op: data.load, with: {{source: r.jsonl}}}}\n{stages}"));
    project.write_rows("r.jsonl", rows);
    project
}

/// Returns the rows of a file, and the notes on them.
fn load(name: &str, text: &str) -> (Value, String) {
    let project = Project::new(&format!("rows: {{op: data.load, with: {{source: {name}}}}}"));
    project.write(name, text);
    let notes = project.run("").notes("rows");
    (project.rows("rows").into(), notes)
}

#[test]
fn json_as_python_writes_it_is_read_with_a_note() {
    let (rows, notes) = load(
        "r.jsonl",
        "{\"a\": \"NaN\"}\n{\"a\": NaN, \"b\": [-Infinity, 123456789012345678901234]}\n",
    );
    assert_eq!(rows, json!([{"a": "NaN"}, {"a": null, "b": [null, "123456789012345678901234"]}]));
    assert_says(&notes, &["null in 2 places, first on line 2", "as text in 1 place"]);
    for layout in [
        r#"{"text":{"0":"x","1":"y"},"label":{"0":"a","1":"b"}}"#,
        r#"{"0":{"text":"x","label":"a"},"1":{"text":"y","label":"b"}}"#,
        r#"{"columns":["text","label"],"index":[0,1],"data":[["x","a"],["y","b"]]}"#,
    ] {
        let (rows, notes) = load("r.json", layout);
        assert_eq!(rows, json!([{"text": "x", "label": "a"}, {"text": "y", "label": "b"}]));
        assert_says(&notes, &["pandas, with 2 rows"]);
    }
}

#[test]
fn a_csv_file_that_may_be_misread_has_a_note_that_names_the_place() {
    for (text, note) in [
        ("Scores, by week\nquestion,score\na,1\n", "`header_row: 2`"),
        ("question,score\na,1\nb,2\nTotal,3\n", "line 4 looks like totals"),
        ("question;score\na;0,5\nb;1\n", "`score` is read as text, because line 2 has `0,5`"),
        ("id,n\n1,1\n123456789012345678901234,2\n", "`id` is read as text, because line 3"),
        ("version,n\n3.10,1\n3.1,2\n", "3.10 and 3.1 are read as one number"),
    ] {
        assert_says(&load("r.csv", text).1, &[note]);
    }
    assert_eq!(load("r.csv", "question,score,type\na,0.5,x\nb,1,7\nc,1.0,y\n").1, "");
}

#[test]
fn parquet_bytes_that_hold_text_are_text() {
    use parquet::data_type::ByteArrayType;
    use parquet::file::writer::SerializedFileWriter;

    let project = Project::new("rows: {op: data.load, with: {source: r.parquet}}");
    let schema = parquet::schema::parser::parse_message_type("message m { required binary text; }");
    let file = std::fs::File::create(project.path("r.parquet")).unwrap();
    let mut writer =
        SerializedFileWriter::new(file, schema.unwrap().into(), Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column
        .typed::<ByteArrayType>()
        .write_batch(&["Où".into(), vec![0xff].into()], None, None)
        .unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.close().unwrap();
    assert_says(&project.run("").notes("rows"), &["in 1 row, `text`"]);
    assert_eq!(project.column("rows", "text"), json!(["Où", "/w=="]));
}

#[test]
fn a_dangling_link_under_a_glob_is_counted() {
    let project = Project::new("rows: {op: data.load, with: {source: '*.csv'}}");
    project.write("a.csv", "text\nx\n");
    std::os::unix::fs::symlink("gone", project.path("b.csv")).unwrap();
    assert_says(&finish(&mut project.command("run p.yaml"), 0).1, &["1 link to nothing", "b.csv"]);
}

#[test]
fn the_order_of_a_maps_keys_is_part_of_the_cache_key() {
    let project = with_rows(
        [json!({"n": 1})],
        "ab: {op: data.map, inputs: {data: rows}, with: {columns: {c: {a: x, b: y}}}}
         ba: {op: data.map, inputs: {data: rows}, with: {columns: {c: {b: y, a: x}}}}",
    );
    project.run("");
    assert_eq!(project.column("ab", "c").to_string(), r#"[{"a":"x","b":"y"}]"#);
    assert_eq!(project.column("ba", "c").to_string(), r#"[{"b":"y","a":"x"}]"#);
}

#[test]
fn text_is_compared_with_a_number_in_the_same_way_on_either_side() {
    let project = with_rows(
        ["0.1", "0.9", "10"].map(|score| json!({"score": score})),
        "left: {op: data.filter, inputs: {data: rows}, with: {where: 0.7 <= score}}
         right: {op: data.filter, inputs: {data: rows}, with: {where: score >= 0.7}}",
    );
    project.run("");
    for stage in ["left", "right"] {
        assert_eq!(project.column(stage, "score"), json!(["0.9", "10"]));
    }
}

#[test]
fn a_list_parameter_can_be_part_of_a_condition() {
    let project = with_rows(["a", "it's", "c"].map(|category| json!({"category": category})), "");
    project.write(
        "p.yaml",
        "params: {classes: [a, \"it's\"]}
stages:
  rows: {op: data.load, with: {source: r.jsonl}}
  kept: {op: data.filter, inputs: {data: rows}, with: {where: 'category in ${classes}'}}",
    );
    project.run("");
    assert_eq!(project.column("kept", "category"), json!(["a", "it's"]));
}

#[test]
fn a_parameter_with_no_effect_is_named() {
    let project = Project::with_model(
        "rows: {op: countdown.generate}
         said: {op: model.generate, inputs: {model: base, data: rows}, with: {temperature: 0, top_k: 5}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {max_steps: 2, epochs: 3}}
         graded: {op: eval.grade, inputs: {data: said}, with: {labels: [yes, no]}}",
    );
    let said = finish(&mut project.command("check p.yaml --set base.revision=v2"), 0).1;
    for name in ["top_k", "epochs", "labels", "revision"] {
        assert_says(&said, &[&format!("`{name}` has no effect")]);
    }
}

#[test]
fn problems_that_share_a_question_are_not_merged_unnoticed() {
    let project = with_rows(
        [1, 2, 3].map(|n| json!({"question": "Which?", "choices": [n, 0], "score": n % 2})),
        "compared: {op: eval.compare, inputs: {results: rows}}
         unique: {op: data.dedup, inputs: {data: rows}}
         apart: {op: eval.compare, inputs: {results: rows}, with: {on: [question, choices]}}",
    );
    let report = project.run("");
    assert_says(&report.notes("compared"), &["in 2 rows", "set `on`"]);
    assert_says(&report.notes("unique"), &["in 2 rows", "`choices`"]);
    assert_eq!((report.notes("apart"), project.column("apart", "n")), (String::new(), json!([3])));
}

#[test]
fn groups_keep_their_own_names_and_labels() {
    let project = with_rows(
        [("x/y", "z", 4), ("x", "y/z", 8), ("", "", 8)]
            .map(|(a, b, n)| json!({"question": a, "a": a, "b": b, "n": n, "score": 1})),
        "compared: {op: eval.compare, inputs: {results: rows}, with: {by: [n]}}",
    );
    project.run("");
    assert_eq!(
        [project.column("compared", "by_n"), project.column("compared", "n")],
        [json!([4, 8]), json!([1, 2])]
    );
    assert_eq!(project.run("--set compared.by=[a]").metric("compared", "(blank)/mean"), 1.0);
    assert_says(
        &project.fail("run p.yaml --set compared.by=[a,b]", 1),
        &["would both be called `x/y/z`"],
    );
}

#[test]
fn a_programs_details_replace_no_answer_and_no_metric() {
    let project = with_rows(
        [json!({"answer": "gold", "completion": "x"})],
        "graded: {op: eval.grade, inputs: {data: rows}, with: {grader: {use: command, run: [sh, grade.sh]}}}",
    );
    project.write(
        "grade.sh",
        r#"while read row; do echo '{"score": 1, "answer": "mine", "rows": 7}'; done"#,
    );
    let report = project.run("--allow-commands");
    assert_eq!(["rows", "grader_rows"].map(|name| report.metric("graded", name)), [1.0, 7.0]);
    let row = &project.rows("graded")[0];
    assert_eq!([&row["answer"], &row["grader_answer"]], ["gold", "mine"]);
    assert_says(&report.notes("graded"), &["the name `answer` is taken"]);
}

#[test]
fn a_pair_keeps_its_tool_calls_and_can_be_trained_on() {
    let call =
        |name: &str| json!([{"type": "function", "function": {"name": name, "arguments": {}}}]);
    let sample = |name, score| json!({"messages": [{"role": "user", "content": "a"}], "completion": "", "tool_calls": call(name), "score": score});
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
         pairs: {op: data.pairs, inputs: {data: rows}}
         dpo: {op: train.dpo, inputs: {model: base, data: pairs}}",
    );
    project.write(
        "model/chat_template.jinja",
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}<end>{% endfor %}",
    );
    project.write_rows("r.jsonl", [sample("wrong", 0), sample("right", 1)]);
    assert_eq!(project.run("").ran(), "base dpo pairs rows");
    let pair = &project.rows("pairs")[0];
    assert_eq!(
        [&pair["chosen"][0]["tool_calls"], &pair["rejected"][0]["tool_calls"]],
        [&call("right"), &call("wrong")]
    );
}

#[test]
fn paired_intervals_stay_within_one_and_have_a_width() {
    let arm = |name: &'static str, right: usize| {
        (0..32).map(move |n| json!({"question": n, "strategy": name, "correct": n < right}))
    };
    let project = with_rows(
        arm("none", 0).chain(arm("most", 31)).chain(arm("same", 0)),
        "compared: {op: eval.compare, inputs: {results: rows}}",
    );
    let report = project.run("");
    let bounds = |group: &str| {
        ["low", "high"].map(|end| report.metric("compared", &format!("{group}/difference_{end}")))
    };
    let [low, high] = bounds("most");
    assert!((0.7..0.85).contains(&low) && (0.97..=1.0).contains(&high), "{low} {high}");
    let [low, high] = bounds("same");
    assert!((low + high).abs() < 1e-9 && (0.1..0.11).contains(&high), "{low} {high}");
}

#[test]
fn a_model_that_libraries_read_in_different_ways_is_refused_by_name() {
    let project = Project::with_model("");
    let edit = |file: &str, changes: Value| {
        let mut config: Value = serde_json::from_slice(&project.read(file)).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        project.write(file, config.to_string());
    };
    let mut untied = tiny::config("qwen2");
    untied["tie_word_embeddings"] = false.into();
    tiny::write(&project.path("model"), &untied);
    edit("model/config.json", json!({"tie_word_embeddings": true}));
    assert_says(&project.fail("run p.yaml", 1), &["`tie_word_embeddings: true`", "lm_head"]);

    let ropes = json!({"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}});
    edit("model/config.json", ropes);
    assert_says(&project.fail("run p.yaml", 1), &["`rope_scaling` and `rope_parameters` disagree"]);

    let trained = crate::remote::project();
    trained.run("sft");
    trained.succeed(&format!("export p.yaml sft --to {}", project.path("adapter").display()));
    edit("adapter/adapter_config.json", json!({"init_lora_weights": "novel"}));
    assert_says(&project.fail("run p.yaml --set base.source=./adapter", 1), &["novel"]);
}
