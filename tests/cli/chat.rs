//! A judge and a teacher on a scripted server: its faults, its traces, and where keys may go.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

const KEY: &str = "sk-dummy/0123456789";
const NEVER: Duration = Duration::from_secs(3600);

/// `graded` has a judge score `count` answers, one at a time. `comments` makes it a teacher.
fn judged(server: &Server, count: usize) -> Project {
    let project = Project::new(&format!(
        "judge: {{op: model.remote, with: {{model: m, url: '{}/v1', concurrency: 1}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         graded: {{op: eval.grade, inputs: {{data: rows, judge: judge}}}}
         comments: {{op: distill.comments, inputs: {{data: rows, teacher: judge}}}}",
        server.url
    ));
    write_answers(&project, count);
    project
}

fn write_answers(project: &Project, count: usize) {
    let row = |n| json!({"question": format!("q{n}?"), "answer": "gold", "completion": "guess"});
    project.write_rows("rows.jsonl", (0..count).map(row));
}

fn error(status: u16, code: Value, message: &str) -> Reply {
    Reply::new(status, json!({"error": {"code": code, "message": message}}))
}

#[test]
fn faults_that_may_pass_are_tried_again() {
    let faults = [408, 409, 429, 500, 502, 503].map(|status| error(status, json!(status), "busy"));
    let faults = faults.into_iter().chain([Reply::new(200, "<html>"), Reply::new(200, "{\"cho")]);
    let soon = faults.map(|reply| reply.header("retry-after-ms", "1"));
    let server = Server::replying(soon.chain([Reply::saying("0.75")]).collect());
    let project = judged(&server, 1);
    assert_says(&project.fail("run p.yaml graded --set judge.retries=1", 1), &["409", "busy"]);
    assert_eq!(project.run("graded").metric("graded", "score"), 0.75);
    assert_eq!((server.heard().len(), &*server.heard()[0].path), (9, "/v1/chat/completions"));
}

#[test]
fn no_retry_comes_before_the_server_wants_it() {
    let busy = || error(429, json!("rate_limit_exceeded"), "slow down");
    let server = Server::replying(vec![
        busy(),
        busy().header("retry-after", "1"),
        busy().header("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"),
        busy().header("retry-after", "9000").header("retry-after-ms", "200"),
        busy().header("retry-after", "9000"),
    ]);
    assert_says(&judged(&server, 1).fail("run p.yaml graded", 1), &["a wait of 150 minutes"]);
    let heard = server.heard();
    assert_eq!(heard.len(), 5);
    for (pair, least) in heard.windows(2).zip([375, 1000, 0, 200]) {
        assert!((pair[1].at - pair[0].at).as_millis() >= least);
    }
}

#[test]
fn a_final_fault_is_not_tried_again_and_says_what_to_do() {
    for (reply, words) in [
        (error(429, json!("insufficient_quota"), "no credit"), "no credit"),
        (error(401, json!("invalid_api_key"), "who?"), "`key_env`"),
        (Reply::new(404, json!({"error": "model 'm' not found"})), "not found; check `model`"),
        (Reply::new(307, "").header("location", "/elsewhere"), "redirects are not followed"),
    ] {
        let server = Server::replying(vec![reply]);
        assert_says(&judged(&server, 3).fail("run p.yaml graded", 1), &["request 1 of 3", words]);
        assert_eq!(server.heard().len(), 1, "{words}");
    }
}

#[test]
fn a_reply_over_the_size_limit_is_not_asked_for_again() {
    let server = Server::replying(vec![Reply::saying(&"a".repeat(17 << 20))]);
    assert_says(&judged(&server, 1).fail("run p.yaml graded", 1), &["over 16 MB"]);
    assert_eq!(server.heard().len(), 1);
}

#[test]
fn a_reply_that_never_comes_times_out() {
    let server = Server::replying(vec![Reply::saying("0").after(NEVER)]);
    let arguments = "run p.yaml graded --set judge.timeout=0.2 --set judge.retries=0";
    let said = judged(&server, 1).fail(arguments, 1);
    assert_eq!(said.matches("no reply in 0.2 s; raise `timeout`").count(), 1, "{said}");
}

#[test]
fn the_token_limit_gets_the_name_that_the_server_wants() {
    let server = Server::new(|heard, _| match heard.body.get("max_tokens") {
        Some(_) => error(400, json!("unsupported_parameter"), "Use 'max_completion_tokens'."),
        None => Reply::saying("1"),
    });
    judged(&server, 2).run("graded --set graded.max_new_tokens=7");
    let limits = |name| Value::from_iter(server.heard().iter().map(|one| one.body[name].clone()));
    assert_eq!(limits("max_tokens"), json!([7, null, null]));
    assert_eq!(limits("max_completion_tokens"), json!([null, 7, 7]));
}

#[test]
fn a_score_and_a_comment_come_only_from_after_the_trace() {
    let forms = [
        json!({"reasoning": "0.1?", "content": "0.9"}),
        json!({"reasoning_content": "0.1?", "content": "0.9"}),
        json!({"content": "<think>0.1?</think>\n0.9"}),
        json!({"reasoning_content": "0.1?", "content": "<think>0.1?</think>0.9"}),
        json!({"content": "0.1?\n</think>\n\n0.9"}),
        json!({"reasoning": "", "content": "<think>\n\n</think>\n\n0.9"}),
    ];
    let server = Server::new(move |_, turn| Reply::message(forms[turn % 6].clone(), Value::Null));
    let project = judged(&server, 6);
    project.run("--jobs 1");
    assert_eq!(project.column("graded", "score"), json!([0.9; 6].to_vec()));
    assert_eq!(project.column("comments", "comment"), json!(["0.9"; 6].to_vec()));
    assert_eq!(
        project.column("comments", "trace"),
        json!(["0.1?", "0.1?", "0.1?", "0.1?", "0.1?", ""])
    );
    let shown_gold = server.heard().iter().filter(|one| one.prompt().contains("gold")).count();
    assert_eq!(shown_gold, 6, "the judge sees the gold answer, and the teacher does not");
}

#[test]
fn a_reply_of_no_use_is_counted_and_marked_and_never_a_zero() {
    let cases = [
        (json!({"content": null, "refusal": "I will not"}), "stop", "refused: I will not"),
        (json!({"content": "0.5"}), "content_filter", "content filter"),
        (json!({"content": "<think>perhaps 0.5"}), "length", "cut off"),
        (json!({"content": null, "reasoning": "perhaps 0.5"}), "length", "cut off"),
        (json!({"content": "0."}), "length", "cut off"),
        (json!({"content": ""}), "stop", "empty"),
        (json!({"content": "It is fine."}), "stop", "no score"),
    ];
    let replies = cases.iter().map(|(message, end, _)| Reply::message(message.clone(), json!(end)));
    let project = judged(&Server::replying(replies.chain([Reply::saying("0.8")]).collect()), 8);
    let report = project.run("graded");
    assert_eq!(["score", "unusable"].map(|name| report.metric("graded", name)), [0.8, 7.0]);
    for (row, (.., words)) in project.rows("graded").iter().zip(cases) {
        assert!(row["score"].is_null());
        assert_says(row["score_error"].as_str().unwrap(), &[words]);
    }
}

#[test]
fn a_killed_stage_repeats_no_finished_request() {
    let server = Server::new(|_, turn| {
        Reply::saying("1").after(if (5..8).contains(&turn) { NEVER } else { Duration::ZERO })
    });
    let project = judged(&server, 10);
    let mut command = project.command("run p.yaml graded --set judge.concurrency=3");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    // With all three senders waiting, the five replies before theirs have been stored.
    server.wait_for(8);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(server.heard().len(), 8, "no more than three were under way at once");

    assert_eq!(project.run("graded").metric("graded", "requests"), 5.0);
    let heard = server.heard();
    assert!(heard[8..].iter().all(|late| heard[..5].iter().all(|done| done.body != late.body)));
}

#[test]
fn only_rows_that_are_new_are_paid_for() {
    let server = Server::replying(vec![Reply::saying("1")]);
    let project = judged(&server, 5);
    let capped = project.fail("run p.yaml graded --set judge.max_requests=2", 1);
    assert_says(&capped, &["`max_requests` is 2", "3 requests"]);
    assert_eq!(server.heard().len(), 2);
    write_answers(&project, 7);
    project.run("graded");
    project.run("graded --force graded");
    assert_eq!(server.heard().len(), 7);

    let other_port = Server::replying(vec![Reply::saying("0")]);
    let moved = format!("graded --set judge.url={}", other_port.url);
    assert_eq!(project.run(&moved).ran(), "");
    let renamed = project.run(&format!("{moved} --set judge.server_id=other"));
    assert_eq!(renamed.metric("graded", "score"), 0.0);
}

#[test]
fn the_key_reaches_the_server_and_no_file_or_message() {
    let server = Server::new(|heard, turn| match (heard.key.clone().unwrap(), turn) {
        (key, 0) => error(401, Value::Null, &format!("wrong key: {key}")),
        (key, _) => Reply::saying(&format!("You sent {key}.\nScore: 1")),
    });
    let project = judged(&server, 2);
    let run = "run p.yaml --jobs 1 --json --set judge.key_env=TUNEGRAPH_KEY_JUDGE";
    assert_says(&project.fail(run, 1), &["set the variable TUNEGRAPH_KEY_JUDGE"]);
    for status in [1, 0] {
        let (out, error) = finish(project.command(run).env("TUNEGRAPH_KEY_JUDGE", KEY), status);
        assert!(!(out + &error).contains(KEY));
    }
    assert!(server.heard().iter().all(|one| one.key == Some(format!("Bearer {KEY}"))));
    let texts = Vec::from_iter(
        project.files("cache").iter().map(|path| String::from_utf8(project.read(path)).unwrap()),
    );
    assert!(texts.iter().any(|text| text.contains("You sent Bearer [key]")));
    assert!(texts.iter().all(|text| !text.contains("0123456789")));
}

#[test]
fn the_usual_key_goes_only_where_the_environment_says() {
    let server = Server::replying(vec![Reply::saying("1")]);
    let project = judged(&server, 1);
    let run = |arguments: &str, base_url: &str, status| {
        let mut command = project.command(&format!("run p.yaml graded {arguments}"));
        finish(command.env("OPENAI_API_KEY", KEY).env("OPENAI_BASE_URL", base_url), status).1
    };
    for name in ["OPENAI_API_KEY", "HOME"] {
        assert_says(&run(&format!("--set judge.key_env={name}"), "", 2), &["cannot send", name]);
    }
    run("", "", 0);
    run("--set judge.model=other", &server.url, 0);
    let keys = Vec::from_iter(server.heard().into_iter().map(|one| one.key));
    assert_eq!(keys, [None, Some(format!("Bearer {KEY}"))]);
}

/// Only a plan is made for the other host, so that nothing could reach it if the guard broke.
#[test]
fn a_plan_names_the_files_and_the_hosts() {
    let project = judged(&Server::replying(vec![]), 1);
    assert_says(
        &project.succeed("plan p.yaml --set judge.url=https://judge.invalid/v1"),
        &["reads rows.jsonl", "sends rows to judge.invalid, only if run with --allow-host"],
    );
}

#[test]
fn a_model_on_a_server_generates_and_is_asked() {
    let server = Server::new(|heard, _| Reply::saying(&format!("{}. More", heard.body["seed"])));
    let project = Project::new(&format!(
        "far: {{op: model.remote, with: {{model: m, url: '{}', options: {{effort: low}}}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         said: {{op: model.generate, inputs: {{model: far, data: rows}}, with: {{samples: 2, stop: [.]}}}}",
        server.url
    ));
    project.write_rows("rows.jsonl", [json!({"prompt": "hi"})]);
    project.run("");
    let said = project.column("said", "completion");
    assert!(said[0] != said[1] && said[0].as_str().unwrap().ends_with('.'), "{said}");
    assert_eq!(project.succeed("ask p.yaml far hello"), "null. More\n");
    assert!(
        server.heard().iter().all(|one| one.body["effort"] == "low" && one.body["n"].is_null())
    );
}
