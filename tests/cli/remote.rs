//! A remote cache in a folder, and over HTTP.

use serde_json::{Value, json};

use crate::common::*;

pub const STAGES: &str = "rows: {op: data.load, with: {source: data/r.jsonl}}
    sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 1e-2}}
    said: {op: model.generate, inputs: {model: sft, data: rows}, with: {max_new_tokens: 4}}
    short: {op: data.sample, inputs: {data: said}, with: {count: 2}}";

pub fn project() -> Project {
    let project = Project::with_model(STAGES);
    project.write_rows(
        "data/r.jsonl",
        (0..6).map(|n| json!({"prompt": format!("{n}?"), "completion": "ab"})),
    );
    project
}

/// With its results in `far/` and none in its cache. Also gives the place of the blob of `said`.
fn pushed() -> (Project, String) {
    let project = project();
    let said = blob_place(&project.read(project.run("").output("said", "data")));
    assert_says(&project.succeed("cache push p.yaml --remote far"), &["pushed 5 results"]);
    std::fs::remove_dir_all(project.path("cache")).unwrap();
    (project, said)
}

fn run(project: &Project, arguments: &str) -> (Report, String) {
    let (out, said) = finish(&mut project.command(&format!("run p.yaml --json {arguments}")), 0);
    (Report::parse(&out), said)
}

#[test]
fn after_a_push_and_a_pull_into_an_empty_cache_nothing_runs() {
    let (project, _) = pushed();
    assert_says(&project.succeed("cache pull p.yaml --remote far"), &["pulled 5 results"]);
    assert_says(
        &project.succeed("cache push p.yaml --remote far"),
        &["0 results and 0 files", "5 there already"],
    );
    std::fs::remove_dir_all(project.path("far")).unwrap();
    assert_eq!(project.run("").ran(), "");
    assert_eq!(project.rows("said").len(), 6);
    project.succeed("cache verify");
}

#[test]
fn a_run_fetches_only_what_is_read_and_later_commands_fetch_the_rest() {
    let (project, _) = pushed();
    assert_eq!(project.plan("--remote far").with("cached"), "base rows said sft short");
    let report = project.run("--remote far");
    assert_eq!((report.ran(), project.files("cache/v1/blobs").len()), (String::new(), 1));
    assert_eq!(
        (&report.0["sft"]["remote"], &report.0["sft"]["outputs"]),
        (&json!(true), &json!({}))
    );
    assert!(project.path(report.output("short", "data")).is_file());

    let report = project.run("--set short.count=3");
    assert_eq!((&*report.ran(), report.reason("short")), ("short", "count: 2 → 3"));
    assert_eq!(project.files("cache/v1/blobs").len(), 3);
    project.succeed("export p.yaml sft --to adapter");
    assert!(project.path("adapter/adapter_model.safetensors").is_file());
    project.succeed("cache verify");
}

#[test]
fn a_blob_that_is_damaged_or_gone_is_made_again_and_a_push_mends_it() {
    for is_gone in [false, true] {
        let (project, said) = pushed();
        let blob = project.path("far").join(&said);
        let mut bytes = std::fs::read(&blob).unwrap();
        bytes[5] ^= 1;
        if is_gone { std::fs::remove_file(&blob) } else { std::fs::write(&blob, bytes) }.unwrap();
        assert_says(
            &project.fail("cache pull p.yaml --remote far", 1),
            &["could not pull `said` whole"],
        );
        std::fs::remove_dir_all(project.path("cache")).unwrap();

        let (report, told) = run(&project, "--remote far --set short.count=3");
        assert_eq!(report.ran(), "said short");
        assert_says(&told, &["warning", if is_gone { "is not on" } else { "is damaged on" }]);
        assert!(!told.contains("failed") && !told.contains("skipped"), "{told}");
        assert_eq!(project.hashes().len(), 5);
        project.succeed("cache verify");
        project.succeed("cache push p.yaml --remote far --overwrite");
        assert_eq!(blob_place(&std::fs::read(&blob).unwrap()), said);
    }
}

#[test]
fn a_record_that_is_damaged_or_leads_outside_the_cache_is_not_used() {
    let (project, _) = pushed();
    for (path, turn) in project.files("far/v1/records").into_iter().zip(0..) {
        let mut record: Value = serde_json::from_slice(&project.read(&path)).unwrap();
        if turn % 2 == 0 {
            record["metrics"]["rows"] = 1000.into();
        } else {
            record.as_object_mut().unwrap().remove("seal");
            record["outputs"]["../../../../escaped"] =
                record["outputs"].as_object().unwrap().values().next().unwrap().clone();
        }
        std::fs::write(path, record.to_string()).unwrap();
    }
    let (report, told) = run(&project, "--remote far");
    assert_eq!(report.ran(), "base rows said sft short");
    assert_says(&told, &["is damaged, and is not used"]);
}

#[test]
fn a_remote_that_is_down_gives_one_warning_and_a_local_run() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for remote in ["nowhere".to_owned(), format!("http://{closed}/cache")] {
        let project = project();
        let (report, told) = run(&project, &format!("--remote {remote}"));
        assert_eq!(
            (&*report.ran(), told.matches("warning").count()),
            ("base rows said sft short", 1),
            "{told}"
        );
        std::fs::remove_dir_all(project.path("cache")).unwrap();
        assert_says(
            &project.fail(&format!("cache pull p.yaml --remote {remote}"), 1),
            &["could not pull from"],
        );
    }
}

#[test]
fn what_a_remote_promised_before_it_went_down_is_made_here() {
    let (project, _) = pushed();
    project.run("--remote far");
    std::fs::rename(project.path("far"), project.path("away")).unwrap();
    project.fail("show p.yaml rows", 1);
    std::fs::rename(project.path("away"), project.path("far")).unwrap();
    project.succeed("show p.yaml rows");
    project.succeed("cache gc");
    std::fs::remove_dir_all(project.path("far")).unwrap();
    assert_says(&project.fail("show p.yaml said", 1), &["no such folder", "makes it here"]);
    assert_eq!(project.run("").ran(), "");
    assert_eq!(project.run("said").ran(), "base said sft");
    assert_eq!(project.run("").ran(), "");
}

#[test]
fn a_push_that_fails_half_way_leaves_no_record_without_its_blobs() {
    let (project, said) = pushed();
    project.run("");
    project.write(&format!("other/{}", &said[..11]), "in the way");
    assert_says(&project.fail("cache push p.yaml --remote other", 1), &["could not push to"]);
    assert!(project.files("other/v1/records").is_empty());
}

#[test]
fn a_cache_that_a_web_server_serves_is_a_remote() {
    let (theirs, ours) = (project(), project());
    theirs.run("");
    let (server, cache) = (tiny_http::Server::http("127.0.0.1:0").unwrap(), theirs.path(""));
    let remote = format!("--remote http://{}/cache", server.server_addr());
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let bytes = std::fs::read(cache.join(&request.url()[1..]));
            let status = if bytes.is_ok() { 200 } else { 404 };
            let reply = tiny_http::Response::from_data(bytes.unwrap_or_default());
            drop(
                request.respond(reply.with_status_code(status).with_chunked_threshold(usize::MAX)),
            );
        }
    });
    assert_eq!(ours.run(&format!("{remote} --set said.max_new_tokens=5")).ran(), "said short");
    assert_says(&ours.fail(&format!("cache push p.yaml {remote}"), 2), &["can only be read"]);
}

#[test]
fn with_no_keys_the_metadata_address_is_asked_only_on_request() {
    let (project, metadata) =
        (project(), server::Server::replying(vec![server::Reply::new(404, "")]));
    let bucket = server::Server::replying(vec![server::Reply::new(404, "")]);
    for (asks, value) in [(false, ""), (true, "1")] {
        let mut command = project.command("plan p.yaml --remote s3://bucket");
        command
            .env_clear()
            .env("AWS_ENDPOINT_URL", &bucket.url)
            .env("AWS_METADATA_ENDPOINT", &metadata.url);
        finish(command.env("TUNEGRAPH_MACHINE_IDENTITY", value), 0);
        assert_eq!(!metadata.heard().is_empty(), asks);
    }
    assert!(!bucket.heard().is_empty() && bucket.heard().iter().all(|heard| heard.key.is_none()));
}

#[test]
fn an_address_with_a_secret_or_an_unknown_scheme_is_refused_and_not_repeated() {
    let project = project();
    for remote in
        ["s3://me:hunter2@bucket", "https://127.0.0.1/c?key=hunter2", "ftp://127.0.0.1/hunter2"]
    {
        let told = project.fail(&format!("run p.yaml --remote {remote}"), 2);
        assert!(told.contains("--remote") && !told.contains("hunter2"), "{told}");
    }
    assert_says(&project.fail("cache push p.yaml", 2), &["give --remote"]);
    assert_says(&project.fail("cache push p.yaml --remote far", 1), &["no up-to-date result"]);
}

#[test]
fn another_result_on_the_remote_is_told_of_and_replaced_only_with_overwrite() {
    let project = Project::new(
        "rows: {op: countdown.generate, with: {count: 1}}
         tagged: {op: data.command, inputs: {data: rows}, with: {run: [sh, -c, 'read row; cat tag']}}",
    );
    let make_and_push = |tag: &str, flag: &str| {
        project.write("tag", format!("{}\n", json!({"tag": tag})));
        project.run("--allow-commands --force tagged");
        finish(&mut project.command(&format!("cache push p.yaml --remote far {flag}")), 0).1
    };
    let pulled = || {
        let other = project.share(&["p.yaml"]);
        other.succeed(&format!("cache pull p.yaml --remote {}", project.path("far").display()));
        other.column("tagged", "tag")
    };
    make_and_push("bad", "");
    project.succeed("lock p.yaml");
    assert_says(&make_and_push("good", ""), &["another result", "--overwrite"]);
    assert_eq!(pulled(), json!(["bad"]));
    make_and_push("good", "--overwrite");
    assert_eq!(pulled(), json!(["good"]));
    let said = finish(&mut project.command("cache pull p.yaml --locked --remote far"), 0).1;
    assert_says(&said, &["has replaced it"]);
}
