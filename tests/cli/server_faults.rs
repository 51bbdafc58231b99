//! Servers that share a host, break off a reply, refuse one row or take only some fields.

use serde_json::{Value, json};

use crate::common::running::Running;
use crate::common::server::{Reply, Server};
use crate::common::*;

fn generating(server: &Server, prompts: &[&str]) -> Project {
    let project = Project::new(&format!(
        "far: {{op: model.remote, with: {{model: m, url: '{}', concurrency: 1, retries: 1}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         said: {{op: model.generate, inputs: {{model: far, data: rows}}}}",
        server.url
    ));
    project.write_rows("rows.jsonl", prompts.iter().map(|prompt| json!({"prompt": prompt})));
    project
}

fn refusal(message: &str) -> Reply {
    Reply::new(400, json!({"error": {"message": message}}))
}

#[test]
fn two_servers_on_one_host_never_share_replies_unnoticed() {
    let [a, b] = ["a", "b"].map(|reply| Server::replying(vec![Reply::saying(reply)]));
    let project = generating(&a, &["hi"]);
    project.run("");
    let moved = format!("--set far.url={}", b.url);
    assert_says(&project.run(&moved).notes("far"), &["another URL", "`server_id`"]);
    let forced = project.run(&format!("{moved} --force said"));
    assert_says(&forced.notes("said"), &["for 1 request", "another URL"]);

    let arms = |id: &str| {
        project.pipeline(&format!(
            "far: {{op: model.remote, matrix: {{url: {{a: '{}', b: '{}'}}}}, with: {{model: m, url: '${{url}}'{id}}}}}
             rows: {{op: data.load, with: {{source: rows.jsonl}}}}
             said: {{op: model.generate, inputs: {{model: far, data: rows}}}}",
            a.url, b.url
        ))
    };
    arms("");
    assert_says(&project.fail("run p.yaml", 2), &["would take the replies of", "`server_id`"]);
    arms(", server_id: '${url}'");
    project.run("");
    assert_eq!(project.column("said", "completion"), json!(["a", "b"]));
}

#[test]
fn a_reply_that_broke_off_is_tried_again_and_never_stored() {
    let broken = |reason: &str| Reply::message(json!({"content": "half"}), json!(reason));
    let replies = vec![
        broken("error"),
        Reply::saying("1"),
        broken("abort"),
        broken("abort"),
        Reply::saying("2"),
    ];
    let server = Server::replying(replies);
    let project = generating(&server, &["a", "b"]);
    assert_says(&project.run("").notes("said"), &["failed 1 request", "--force"]);
    assert_eq!(project.column("said", "completion"), json!(["1", null]));
    assert_says(project.rows("said")[1]["completion_error"].as_str().unwrap(), &["abort"]);
    project.run("--force said");
    assert_eq!(
        (project.column("said", "completion"), server.heard().len()),
        (json!(["1", "2"]), 5)
    );
}

#[test]
fn a_row_that_is_refused_is_null_unless_all_are() {
    let server = Server::new(|heard, _| match heard.prompt() {
        "long" => refusal("the context is too long"),
        "bytes" => Reply::new(500, json!({"error": {"message": "Failed to parse input at pos 2"}})),
        _ => Reply::saying("fine"),
    });
    let project = generating(&server, &["long", "short", "bytes"]);
    project.run("");
    assert_eq!(project.column("said", "completion"), json!([null, "fine", null]));
    assert_says(
        project.rows("said")[0]["completion_error"].as_str().unwrap(),
        &["400", "too long"],
    );
    let said = generating(&server, &["long"]).fail("run p.yaml", 1);
    assert_says(&said, &["no request was answered", "too long"]);
}

#[test]
fn sampling_with_no_cuts_turns_off_the_servers_own() {
    let server = Server::replying(vec![Reply::saying("x")]);
    generating(&server, &["a"]).run("--set said.temperature=1");
    let body = &server.heard()[0].body;
    assert_eq!(
        ["top_k", "top_p", "min_p"].map(|name| body[name].as_f64()),
        [-1.0, 1.0, 0.0].map(Some)
    );
}

#[test]
fn a_field_that_the_server_does_not_take_is_left_out_with_a_note() {
    let server = Server::new(|heard, _| {
        match ["temperature", "top_k"].into_iter().find(|name| heard.body.get(name).is_some()) {
            Some(name) => refusal(&format!(
                "Unsupported parameter: '{name}' is not supported with this model."
            )),
            None => Reply::saying("x"),
        }
    });
    let project = generating(&server, &["a", "b"]);
    let notes = project.run("--set said.temperature=0.5").notes("said");
    assert!(notes.contains("does not take `temperature`,"), "{notes}");
    let temperatures =
        Value::from_iter(server.heard().iter().map(|one| one.body["temperature"].clone()));
    assert_eq!(temperatures, json!([0.5, null, null, null]));
}

#[test]
fn a_long_wait_is_announced_in_a_piped_log() {
    let server = Server::replying(vec![Reply::new(429, "").header("retry-after", "300")]);
    let project = generating(&server, &["a"]);
    let running = Running::until(&project, "", "waiting 5m, as the server asks");
    running.signal("KILL");
    running.finish(-1);
}
