//! URLs and the hub, against a server on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tiny_http::{Response, Server};

use crate::common::*;

const MODEL_FILES: [&str; 4] =
    ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];

/// Serves the project's `model/` as every repository. Its first answer is an error that passes.
pub fn serve(project: &Project) -> (String, Arc<AtomicUsize>) {
    let (server, folder) = (Server::http("127.0.0.1:0").unwrap(), project.path("model"));
    let (address, requests) =
        (format!("http://{}", server.server_addr()), Arc::new(AtomicUsize::new(0)));
    let counter = requests.clone();
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let url = request.url();
            let body = if url.contains("/absent/") || url.contains("/mirrored/tree/") {
                None
            } else if url.contains("/revision/") {
                Some(json!({"sha": "c0ffee", "siblings": MODEL_FILES.map(|name| json!({"rfilename": name}))}).to_string().into_bytes())
            } else if url.contains("/tree/") {
                let entries = MODEL_FILES
                    .iter()
                    .chain(&["rows.csv"])
                    .map(|name| json!({"type": "file", "path": name, "oid": name}));
                Some(serde_json::to_vec(&Vec::from_iter(entries)).unwrap())
            } else {
                std::fs::read(folder.join(url.rsplit('/').next().unwrap())).ok()
            };
            let status = if counter.fetch_add(1, Ordering::SeqCst) == 0 {
                503
            } else if body.is_some() {
                200
            } else {
                404
            };
            request
                .respond(Response::from_data(body.unwrap_or_default()).with_status_code(status))
                .unwrap();
        }
    });
    (address, requests)
}

#[test]
fn sources_are_fetched_once_and_a_second_run_needs_no_network_and_no_model() {
    let project = Project::with_model("");
    let (address, requests) = serve(&project);
    project.write("model/rows.csv", "prompt\nhello\n");
    project.pipeline(&format!(
        "base: {{op: model.load, with: {{source: owner/tiny}}}}
         from_url: {{op: data.load, with: {{source: '{address}/rows.csv'}}}}
         from_hub: {{op: data.load, with: {{source: 'hf://datasets/owner/set/*.csv', rename: {{prompt: text}}}}}}
         said: {{op: model.generate, inputs: {{model: base, data: from_url}}, with: {{max_new_tokens: 3}}}}"
    ));
    let run = |arguments: &str, status| {
        let mut command = project.command(arguments);
        finish(
            command.env_clear().env("HF_ENDPOINT", &address).env("HF_HOME", project.path("hf")),
            status,
        )
    };
    let ran =
        |arguments: &str| Report::parse(&run(&format!("run p.yaml --json {arguments}"), 0).0).ran();

    run("check p.yaml", 0);
    run("plan p.yaml", 0);
    assert_says(&run("run p.yaml --offline", 1).1, &["has not been downloaded"]);
    assert_eq!(requests.load(Ordering::SeqCst), 0);
    assert_eq!(ran(""), "base from_hub from_url said");
    assert_eq!(
        project.read("hf/hub/models--owner--tiny/snapshots/c0ffee/config.json"),
        project.read("model/config.json")
    );

    std::fs::remove_dir_all(project.path("hf")).unwrap();
    let before = requests.load(Ordering::SeqCst);
    project.write("model/rows.csv", "prompt\nchanged\n");
    assert_eq!((ran(""), requests.load(Ordering::SeqCst)), (String::new(), before));
    assert_eq!(ran("--force from_url"), "from_url said");
    assert_eq!(
        ran("--set base.source=owner/mirrored"),
        "",
        "the same files, from a hub that lists no tree"
    );
    assert_says(
        &run("run p.yaml --set base.source=absent/model", 1).1,
        &["the hub has no `absent/model`", "HF_TOKEN"],
    );
}
