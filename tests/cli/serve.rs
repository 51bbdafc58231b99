//! `serve` and `chat`, with a tiny model and two adapters of it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::common::*;

pub struct Serving {
    child: Child,
    pub url: String,
}

impl Serving {
    pub fn new(project: &Project, arguments: &str) -> Self {
        let mut command = project.command(&format!("serve p.yaml {arguments} --port 0"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let Some(Ok(url)) = url else { panic!("{:?}", child.wait_with_output()) };
        Self { child, url }
    }

    /// Sends a request, and leaves its reply unread. HTTP/1.0 keeps the body free of chunk headers.
    fn send(&self, route: &str, key: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.url.split('/').nth(2).unwrap()).unwrap();
        let head = format!("authorization: Bearer {key}\r\ncontent-length: {}", body.len());
        write!(stream, "{route} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream
    }

    fn exchange(&self, route: &str, key: &str, body: &str) -> (u16, String) {
        let reply = std::io::read_to_string(self.send(route, key, body)).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, reply) =
            self.exchange(&format!("POST /v1/{route}"), "secret", &body.to_string());
        assert_eq!(status, 200, "{reply}");
        if body["stream"] != true {
            return reply.parse().unwrap();
        }
        let events = reply.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| event["data: ".len()..].parse::<Value>().unwrap()).collect()
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Each arm of `sft` has learnt to say its own word, after a prompt or a message.
fn taught() -> Project {
    let project = Project::with_model(
        "rows: {op: data.load, matrix: {word: [left, right]}, with: {source: '${word}.jsonl'}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 150, lr: 1e-2, lora: {targets: all-linear}}}",
    );
    for word in ["left", "right"] {
        let chat = json!({"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": word}]});
        project.write_rows(
            &format!("{word}.jsonl"),
            [json!({"prompt": "?", "completion": word}), chat],
        );
    }
    project.run("");
    project
}

fn with(base: &Value, fields: Value) -> Value {
    let mut joined = base.clone();
    joined.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    joined
}

#[test]
fn the_arms_of_a_sweep_share_one_base_and_each_says_what_it_was_taught() {
    let project = taught();
    let mut serving = Serving::new(&project, "sft base");
    let said =
        BufReader::new(serving.child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert_says(&said, &["`sft@word=left`", "on 1 base model"]);
    assert_says(
        &serving.exchange("GET /v1/models", "", "").1,
        &[r#""id":"sft@word=right""#, r#""id":"base""#],
    );
    for word in ["left", "right", "left"] {
        let request = json!({"model": format!("sft@word={word}"), "temperature": 0});
        let chat = serving.post(
            "chat/completions",
            &with(&request, json!({"messages": [{"role": "user", "content": "?"}]})),
        );
        assert_eq!(chat["choices"][0]["message"], json!({"content": word, "role": "assistant"}));
        assert_eq!(chat["usage"]["completion_tokens"], word.len() + 1);
        let plain =
            serving.post("completions", &with(&request, json!({"prompt": "?", "stop": "t"})));
        assert_eq!(
            [&plain["choices"][0]["text"], &plain["choices"][0]["finish_reason"]],
            [&word[..word.len() - 1], "stop"]
        );
    }

    let mut chat = project
        .command("chat p.yaml sft@word=left")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all(b"?\n/clear\n?\n").unwrap();
    assert_eq!(chat.wait_with_output().unwrap().stdout, b"left\n\nleft\n\n");
}

#[test]
fn a_served_model_writes_what_generation_does_however_its_requests_are_mixed() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
         said: {op: model.generate, inputs: {model: base, data: rows}, with: {temperature: 0, max_new_tokens: 12}}",
    );
    project.write_rows(
        "r.jsonl",
        (0..90).map(|n| json!({"prompt": format!("{} {n}", "the same start".repeat(n % 5))})),
    );
    project.run("--device cpu");
    let (rows, serving) = (project.rows("said"), Serving::new(&project, "base --device cpu"));
    // The second round finds parts of its prompts in the KV cache.
    for _ in 0..2 {
        let request = json!({"prompt": project.column("rows", "prompt"), "temperature": 0, "max_tokens": 12, "logprobs": 2});
        for (choice, row) in
            serving.post("completions", &request)["choices"].as_array().unwrap().iter().zip(&rows)
        {
            assert_eq!(choice["text"], row["completion"]);
            let log_probs = &choice["logprobs"];
            if let Some(first) = log_probs["tokens"][0].as_str() {
                let [own, top] =
                    [&log_probs["token_logprobs"][0], &log_probs["top_logprobs"][0][first]]
                        .map(|value| value.as_f64().unwrap());
                assert!((own - top).abs() < 1e-4);
            }
        }
    }

    project.pipeline(&format!(
        "far: {{op: model.remote, with: {{model: base, api: completions, url: '{}'}}}}
         rows: {{op: data.load, with: {{source: r.jsonl}}}}
         said: {{op: model.generate, inputs: {{model: far, data: rows}}, with: {{temperature: 0, max_new_tokens: 12}}}}",
        serving.url
    ));
    project.run("");
    for (remote, local) in project.rows("said").iter().zip(&rows) {
        assert_eq!(
            remote["completion"].as_str().unwrap_or_default().trim(),
            local["completion"].as_str().unwrap().trim()
        );
    }
}

#[test]
fn a_seeded_stream_adds_up_to_the_whole_reply_and_chat_remembers() {
    let project = Project::with_model("");
    project.run("");
    let serving = Serving::new(&project, "base");
    let user = |text: &str| json!({"role": "user", "content": text});
    let request = json!({"messages": [user("a")], "n": 3, "seed": 7, "max_tokens": 20});
    let whole = serving.post("chat/completions", &request);
    let chunks = serving.post(
        "chat/completions",
        &with(&request, json!({"stream": true, "stream_options": {"include_usage": true}})),
    );
    let mut texts = vec![String::new(); 3];
    let (usage, chunks) = chunks.as_array().unwrap().split_last().unwrap();
    for choice in chunks.iter().map(|chunk| &chunk["choices"][0]) {
        texts[choice["index"].as_u64().unwrap() as usize] +=
            choice["delta"]["content"].as_str().unwrap();
    }
    assert_eq!(
        texts,
        [0, 1, 2].map(|index| whole["choices"][index]["message"]["content"].as_str().unwrap())
    );
    assert!(texts[0] != texts[1] && usage["usage"] == whole["usage"]);

    let reply = |messages: Value| {
        let request = json!({"messages": messages, "temperature": 0, "max_tokens": 6});
        serving.post("chat/completions", &request)["choices"][0]["message"].clone()
    };
    let system = json!({"role": "system", "content": "s"});
    let first = reply(json!([system, user("a")]));
    let second = reply(json!([system, user("a"), first, user("b")]));
    let mut chat = project.command("chat p.yaml base --system s --max-new-tokens 6");
    let mut chat =
        chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"a\nb\n").unwrap();
    let expected: String =
        [first, second].map(|reply| format!("{}\n\n", reply["content"].as_str().unwrap())).concat();
    assert_eq!(String::from_utf8(chat.wait_with_output().unwrap().stdout).unwrap(), expected);
}

#[test]
fn bad_input_gets_openais_error_and_a_client_that_leaves_frees_its_place() {
    let project = Project::with_model("");
    let mut config = tiny::config("qwen2");
    config["max_position_embeddings"] = 1_000_000.into();
    tiny::write(&project.path("model"), &config);
    project.run("");
    let serving = Serving::new(&project, "base --api-key secret --max-requests 1");
    let good = json!({"prompt": "a", "max_tokens": 1});
    let changed = |fields| with(&good, fields).to_string();
    for (route, key, body, status, words) in [
        ("POST /v1/completions", "wrong", good.to_string(), 401, "invalid_api_key"),
        ("GET /v1/completions", "secret", String::new(), 405, "POST"),
        ("POST /v1/embeddings", "secret", String::new(), 404, "routes"),
        ("POST /v1/completions", "secret", "{".to_owned(), 400, "not a JSON object"),
        ("POST /v1/completions", "secret", " ".repeat(5 << 20), 413, "4 MB"),
        (
            "POST /v1/completions",
            "secret",
            changed(json!({"model": "other"})),
            404,
            "model_not_found",
        ),
        ("POST /v1/completions", "secret", changed(json!({"n": 0})), 400, r#""param":"n""#),
        (
            "POST /v1/completions",
            "secret",
            changed(json!({"temperature": "hot"})),
            400,
            "`temperature`",
        ),
        (
            "POST /v1/completions",
            "secret",
            changed(json!({"prompt": [99999]})),
            400,
            "no token 99999",
        ),
        (
            "POST /v1/completions",
            "secret",
            changed(json!({"prompt": vec![9; 1_000_000]})),
            400,
            "context_length_exceeded",
        ),
        (
            "POST /v1/completions",
            "secret",
            changed(json!({"presence_penalty": 1})),
            400,
            "unsupported_parameter",
        ),
        (
            "POST /v1/chat/completions",
            "secret",
            changed(json!({"messages": [1]})),
            400,
            "message 1",
        ),
    ] {
        let (actual, reply) = serving.exchange(route, key, &body);
        assert_eq!(actual, status, "{reply}");
        assert!(reply.parse::<Value>().unwrap()["error"]["message"].is_string());
        assert_says(&reply, &[words]);
    }

    // This prompt would take hours.
    let status = || serving.exchange("POST /v1/completions", "secret", &good.to_string()).0;
    let mut endless = serving.send(
        "POST /v1/completions",
        "secret",
        &changed(json!({"prompt": vec![9; 900_000], "stream": true})),
    );
    endless.read_exact(&mut [0; 12]).unwrap();
    assert_eq!(status(), 429);
    drop(endless);
    wait_until("a free place", || status() == 200);
}

#[test]
#[ignore = "needs the hub, and OpenAI's Python client"]
fn openais_client_works_with_a_real_model() {
    let project =
        Project::new("base: {op: model.load, with: {source: HuggingFaceTB/SmolLM2-135M-Instruct}}");
    project.run("");
    // The tiny model has learnt one call by heart.
    let tools = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 400, lr: 3e-3, lora: false}}",
    );
    tools.write(
        "model/chat_template.jinja",
        "{% if tools %}T{% endif %}{% for m in messages %}{{ m.content }}<end>{% endfor %}",
    );
    let call = r#"<tool_call>{"name": "now", "arguments": {"z": 1}}</tool_call>"#;
    let messages =
        json!([{"role": "user", "content": "?"}, {"role": "assistant", "content": call}]);
    tools.write_rows("r.jsonl", [json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "now"}}]})]);
    tools.run("");
    let servers = [Serving::new(&project, "base --api-key secret"), Serving::new(&tools, "sft")];
    finish(python("openai_client.py").args(servers.iter().map(|server| &server.url)), 0);
}
