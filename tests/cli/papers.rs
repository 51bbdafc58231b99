//! The papers' own pipelines, made small by `--set` alone, with the hub and the services on loopback.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

const COUNTDOWN: &str = "--set examples=4 --set epochs=1 --set rl_steps=1 --set rloo.batch_size=2 --set test_count=3 --set max_new_tokens=24";
const QA: &str = "--set train_count=6 --set test_count=10 --set epochs=1 --set evaluator_epochs=1 --set ppo_steps=1 \
                  --set max_new_tokens=8 --set comment_tokens=8";

fn project(pipeline: &str) -> Project {
    let (project, mut config) = (Project::new(""), tiny::config("qwen2"));
    config["max_position_embeddings"] = 2048.into();
    tiny::write(&project.path("model"), &config);
    project.write("p.yaml", pipeline);
    project
}

fn countdown() -> Project {
    project(include_str!("../../pipelines/papers/countdown.yaml"))
}

/// Serves the project's `hub/OWNER/NAME/` as that data set, in pages of one file, with downloads redirected.
fn hub(project: &Project) -> String {
    let (server, root) = (tiny_http::Server::http("127.0.0.1:0").unwrap(), project.path("hub"));
    let address = format!("http://{}", server.server_addr());
    let own = address.clone();
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let (path, query) = request.url().split_once('?').unwrap_or((request.url(), ""));
            let (status, header, body) = match Vec::from_iter(path[1..].split('/'))[..] {
                ["api", "datasets", _, _, "revision", "main"] => {
                    (200, None, json!({"sha": "c0ffee"}).to_string().into_bytes())
                }
                ["api", "datasets", owner, name, "tree", "c0ffee"] => {
                    let folder = root.join(owner).join(name);
                    let all = Vec::from_iter(
                        glob::glob(folder.join("**/*").to_str().unwrap())
                            .unwrap()
                            .map(Result::unwrap),
                    );
                    let page =
                        query.split_once("cursor=").map_or(0, |(_, page)| page.parse().unwrap());
                    let kind = if all[page].is_dir() { "directory" } else { "file" };
                    let entry = json!({"type": kind, "path": all[page].strip_prefix(&folder).unwrap(), "oid": "0", "lfs": {"oid": format!("b{page}")}});
                    let next =
                        format!("<{own}{path}?recursive=true&cursor={}>; rel=\"next\"", page + 1);
                    (
                        200,
                        (page + 1 < all.len()).then_some(("link", next)),
                        json!([entry]).to_string().into_bytes(),
                    )
                }
                ["datasets", _, _, "resolve", "c0ffee", ..] => (
                    302,
                    Some((
                        "location",
                        format!(
                            "{own}{}",
                            path.replace("/datasets/", "/store/").replace("/resolve/c0ffee", "")
                        ),
                    )),
                    vec![],
                ),
                ["store", ..] => {
                    (200, None, std::fs::read(root.join(&path["/store/".len()..])).unwrap())
                }
                _ => (404, None, vec![]),
            };
            let mut reply = tiny_http::Response::from_data(body).with_status_code(status);
            header.into_iter().for_each(|(name, value)| {
                reply.add_header(tiny_http::Header::from_bytes(name, value).unwrap())
            });
            drop(request.respond(reply));
        }
    });
    address
}

fn publish(project: &Project, path: &str, rows: impl IntoIterator<Item = Value>) {
    let writer = Project::new("rows: {op: data.load, with: {source: rows.jsonl}}");
    writer.write_rows("rows.jsonl", rows);
    writer.run("");
    writer.succeed("export p.yaml rows --to rows.parquet");
    project.write(&format!("hub/{path}"), writer.read("rows.parquet"));
}

fn run_with_the_hub(project: &Project, arguments: &str) -> Report {
    let mut command = project.command(&format!("run p.yaml --json --set model=model {arguments}"));
    Report::parse(
        &finish(
            command
                .env("HF_ENDPOINT", hub(project))
                .env("HF_HOME", project.path("hf"))
                .env_remove("HF_HUB_CACHE")
                .env_remove("HF_TOKEN"),
            0,
        )
        .0,
    )
}

/// A judge, a teacher that thinks, and Tavily. Returns the flags that name them.
fn services() -> (Server, String) {
    let server = Server::new(|heard, _| {
        if heard.path == "/search" {
            return Reply::new(
                200,
                json!({"answer": "yes", "results": [{"title": "T", "content": "C"}]}),
            );
        }
        let said = if heard.prompt().contains("only a number") {
            format!("0.{}", heard.prompt().len() % 10)
        } else {
            "That is wrong.".to_owned()
        };
        Reply::message(json!({"content": said, "reasoning": "Let me think."}), json!("stop"))
    });
    let flags =
        format!("--set judge_url={0} --set teacher_url={0} --set search_url={0}", server.url);
    (server, flags)
}

fn assert_gives_the_figures(report: &Report, server: &Server) {
    assert_eq!([report.with("failed"), report.with("skipped")], ["", ""]);
    assert_eq!(report.metric("accuracy", "rows"), 5.0);
    for mix in ["411", "111"] {
        let tokens =
            |thinking| report.metric(&format!("evaluator@mix={mix}@thinking={thinking}"), "tokens");
        assert!(
            tokens(true) > tokens(false)
                && report.metric(&format!("teacher_sweep@mix={mix}"), "rows") > 6.0
        );
    }
    assert_eq!(server.heard().iter().filter(|heard| heard.path == "/search").count(), 10);
}

#[test]
fn the_countdown_paper_runs_from_data_sets_on_the_hub() {
    let project = countdown();
    let trace = |n| json!({"query": format!("Make {n}."), "completion": "<answer>1</answer>"});
    for (file, rows) in [
        ("train-00000-of-00002", 0..3),
        ("train-00001-of-00002", 3..6),
        ("test-00000-of-00001", 6..9),
    ] {
        publish(
            &project,
            &format!("Asap7772/cog_behav_all_strategies/data/{file}.parquet"),
            rows.map(trace),
        );
    }
    publish(
        &project,
        "Jiayi-Pan/Countdown-Tasks-3to4/data/train-00000-of-00001.parquet",
        (0..40).map(|n| json!({"nums": [n, 2, 3], "target": n + 5})),
    );
    let report = run_with_the_hub(&project, COUNTDOWN);
    assert_eq!(
        ["traces", "table_1", "table_2"].map(|stage| report.metric(stage, "rows")),
        [6.0, 8.0, 4.0]
    );
}

#[test]
fn the_reflection_paper_runs_both_mixtures_with_and_without_traces() {
    let (project, (server, flags)) =
        (project(include_str!("../../pipelines/papers/reflect-qa.yaml")), services());
    let question = |n: usize| json!({"question": format!("Is {n} odd?"), "answer": "yes", "type": if n < 60 { "bridge" } else { "comparison" }});
    publish(
        &project,
        "hotpotqa/hotpot_qa/distractor/train-00000-of-00001.parquet",
        (0..90).map(question),
    );
    project.write(
        "sciqag.json",
        Value::from_iter((0..30).map(|n| json!({"Q": format!("Why {n}?"), "A": "So."})))
            .to_string(),
    );
    assert_gives_the_figures(
        &run_with_the_hub(&project, &format!("{QA} {flags} --set sciqag=sciqag.json")),
        &server,
    );
}

#[test]
#[ignore = "needs the hub and TUNEGRAPH_DATA"]
fn on_real_data_both_papers_run_with_smollm2() {
    let (data, model) =
        (std::env::var("TUNEGRAPH_DATA").unwrap(), "--set model=HuggingFaceTB/SmolLM2-135M");
    let (project, sources) = (
        countdown(),
        format!(
            "--set traces={data}/countdown/cog_behav_sample.jsonl --set problems={data}/countdown/train.parquet"
        ),
    );
    let flags = format!("{COUNTDOWN} {model} {sources}");
    assert_eq!(project.run(&flags).metric("table_2", "rows"), 4.0);
    // The pipeline's prompt is the very one that the traces have.
    let again = format!("{flags} --set problems={data}/countdown/cog_behav_sample.jsonl");
    project.run(&format!("{again} prompted"));
    assert_eq!(
        project.column(&format!("prompted {again}"), "prompt"),
        project.column(&format!("traces {again}"), "prompt")
    );

    project.write("p.yaml", include_str!("../../pipelines/papers/reflect-qa.yaml"));
    let (server, flags) = services();
    let sources =
        format!("--set hotpotqa={data}/qa/hotpotqa.jsonl --set sciqag={data}/qa/sciqag.json");
    assert_gives_the_figures(&project.run(&format!("{QA} {model} {flags} {sources}")), &server);
}
