//! The built-in index, and Tavily on a scripted server.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

#[test]
fn the_index_finds_by_words_and_takes_no_query_as_syntax() {
    let project = Project::new(
        "corpus: {op: data.load, with: {source: corpus.jsonl}}
         index: {op: search.index, inputs: {data: corpus}}
         rows: {op: data.load, with: {source: rows.jsonl}}
         found: {op: search.query, inputs: {data: rows, index: index}, with: {top_k: 1}}",
    );
    let corpus = [("Otter", "Otters swim in rivers."), ("Kite", "Kites fly."), ("Blank", " ")];
    project.write_rows("corpus.jsonl", corpus.map(|(a, b)| json!({"title": a, "text": b})));
    let questions = ["What is swimming?", "-kite AND title:\"(*", "{{ the }} of", ""];
    project.write_rows("rows.jsonl", questions.map(|text| json!({"question": text})));
    let report = project.run("");
    let titles = project.rows("found").into_iter().map(|row| row["passages"][0]["title"].clone());
    assert_eq!(Value::from_iter(titles), json!(["Otter", "Kite", null, null]));
    assert_eq!(
        [report.metric("index", "dropped"), report.metric("found", "found_nothing")],
        [1.0, 2.0]
    );
    assert_eq!(project.run("--force index --threads 1").ran(), "index", "it gave the same bytes");
}

fn tavily(server: &Server, questions: &[&str], status: i32) -> (Project, String) {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         found: {op: search.query, inputs: {data: rows}, with: {provider: tavily, include_answer: true, concurrency: 1}}",
    );
    project.write_rows("rows.jsonl", questions.iter().map(|text| json!({"question": text})));
    let run = |arguments| {
        let mut command = project.command(arguments);
        finish(
            command.env("TAVILY_BASE_URL", &server.url).env("TAVILY_API_KEY", "tvly-dummy"),
            status,
        )
    };
    let (_, said) = run("run p.yaml");
    let shown = (status == 0).then(|| run("show p.yaml found --format jsonl").0);
    (project, shown.unwrap_or(said))
}

#[test]
fn tavily_is_asked_once_for_each_question() {
    let results =
        json!([{"title": "T", "url": "u", "content": "C", "score": 0.5}, {"content": "D"}]);
    let server = Server::replying(vec![
        Reply::new(429, json!({"error": "too many"})).header("retry-after", "0"),
        Reply::new(500, "").header("retry-after", "0"),
        Reply::new(200, json!({"results": results, "answer": "A"})),
        Reply::new(200, json!({"results": []})),
    ]);
    let long = "é".repeat(500);
    let (project, shown) = tavily(&server, &["why?", " ", "why?", &long], 0);
    let rows = Vec::from_iter(shown.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(
        rows[2]["passages"][0],
        json!({"title": "T", "text": "C", "score": 0.5, "url": "u"})
    );
    assert_eq!(
        (&rows[0]["passages"][1]["text"], &rows[0]["search_answer"]),
        (&json!("D"), &json!("A"))
    );
    assert_eq!([&rows[1]["passages"], &rows[3]["passages"]], [&json!([]); 2]);

    let heard = server.heard();
    assert_eq!((heard.len(), &*heard[0].path), (4, "/search"));
    assert_eq!(heard[0].key.as_deref(), Some("Bearer tvly-dummy"));
    let asked = json!({"query": "é".repeat(400), "max_results": 2, "search_depth": "basic", "include_answer": true});
    assert_eq!(heard[3].body, asked);
    let mut real = project.command("plan p.yaml --json");
    let plan = Report::parse(&finish(real.env_remove("TAVILY_BASE_URL"), 0).0);
    assert_eq!(plan.with("stale"), "found", "a stand-in's replies do not pass for Tavily's");
}

#[test]
fn a_plan_limit_of_tavily_is_final() {
    for (status, body) in
        [(432, json!({"detail": {"error": "plan limit"}})), (433, json!({"error": "plan limit"}))]
    {
        let server = Server::replying(vec![Reply::new(status, body)]);
        assert_says(&tavily(&server, &["a", "b"], 1).1, &[&format!("{status}: plan limit")]);
        assert_eq!(server.heard().len(), 1);
    }
}
