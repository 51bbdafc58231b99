//! Conversations with tools, thinking and weights: what is trained on, and what comes back.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

/// Like a reasoning model's template, this shows the thinking of only the last message.
const REWRITING: &str = "{% if tools %}<turn>tools:{{ tools | tojson }}<end>{% endif %}\
    {% for m in messages %}<turn>{{ m.role }}:\
    {% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}\
    {% generation %}{{ m.content }}{% endgeneration %}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}";

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

fn reply(content: &str) -> Value {
    json!({"role": "assistant", "content": content})
}

fn thoughtful(trace: &str, content: &str) -> Value {
    json!({"role": "assistant", "reasoning_content": trace, "content": content})
}

/// `own` is the model with the template `chat.jinja`, and `base` keeps the one without tools.
fn project(stages: &str, rows: impl IntoIterator<Item = Value>) -> Project {
    let project = Project::with_model(&format!(
        "own: {{op: model.load, with: {{source: ./model, precision: f32, chat_template: chat.jinja}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         tokens: {{op: data.tokenize, inputs: {{model: own, data: rows}}}}
         plain: {{op: data.tokenize, inputs: {{model: base, data: rows}}}}
         {stages}"
    ));
    project.write("model/generation_config.json", r#"{"eos_token_id": [0, 3]}"#);
    project.write("chat.jinja", REWRITING);
    project.write_rows("rows.jsonl", rows);
    project
}

fn notes(report: &Report, stage: &str) -> String {
    report.0[stage]["notes"].to_string()
}

#[test]
fn each_reply_is_trained_once_after_the_prompt_that_generation_gives() {
    let messages = json!([user("a"), thoughtful("x", "b"), user("c"), thoughtful("y", "d")]);
    let project = project(
        "sft: {op: train.sft, inputs: {model: own, data: rows}}
         scored: {op: model.score, inputs: {model: own, data: rows}}
         samples: {op: model.generate, inputs: {model: own, data: rows}, with: {max_new_tokens: 1}}",
        [json!({"messages": messages})],
    );
    let report = project.run("");
    assert_says(
        &project.succeed("show p.yaml tokens"),
        &[
            "<turn>user:a<end><turn>assistant:⟦<think>x</think>b<end>⟧\n",
            "<turn>user:a<end><turn>assistant:b<end><turn>user:c<end><turn>assistant:⟦<think>y</think>d<end>⟧\n",
        ],
    );
    assert_eq!(project.column("plain", "trained"), json!([["b<end>", "d<end>"]]));
    let mask = &project.rows("tokens")[1]["loss_mask"];
    let prompt_length = mask.as_array().unwrap().iter().position(|flag| flag == 1).unwrap();
    assert_eq!(report.metric("samples", "prompt_tokens"), prompt_length as f64);
    assert_eq!(report.metric("scored", "tokens"), report.metric("tokens", "trained_tokens"));
    assert!(
        (report.metric("sft", "loss") - report.metric("scored", "perplexity").ln()).abs() < 1e-4
    );
}

#[test]
fn dpo_adds_up_the_replies_of_a_conversation_that_takes_several_sequences() {
    let talk =
        |first: &str, second: &str| json!([user("a"), reply(first), user("c"), reply(second)]);
    let project = project(
        "dpo: {op: train.dpo, inputs: {model: own, data: rows, validation: rows}, with: {lr: 0.01, warmup: 0, beta: 0.5}}
         sides: {op: data.map, matrix: {side: [chosen, rejected]}, inputs: {data: rows}, with: {columns: {messages: '{{ ${side} }}'}}}
         scored: {op: model.score, matrix: {by: [own, dpo]}, inputs: {model: '${by}', data: sides}}",
        [json!({"chosen": talk("yes", "yes"), "rejected": talk("no", "never")})],
    );
    let loss = project.run("scored").metric("dpo", "validation_loss");
    let gain = |side: &str| {
        let log_prob = |by: &str| {
            project.rows(&format!("scored@by={by}@side={side}"))[0]["logprob"].as_f64().unwrap()
        };
        log_prob("dpo") - log_prob("own")
    };
    let margin = 0.5 * (gain("chosen") - gain("rejected"));
    assert!(margin > 0.1 && (loss - (-margin).exp().ln_1p()).abs() < 1e-3, "{margin} {loss}");
}

#[test]
fn every_usual_spelling_of_a_conversation_gives_the_same_ids() {
    let tools = json!([{"name": "f", "parameters": {"default": null}}]);
    let call = json!({"type": "function", "function": {"name": "f", "arguments": {"n": 1}}});
    let result = json!({"role": "tool", "content": "{\"ok\": true}"});
    let clean = json!({
        "messages": [user("ab"), {"role": "assistant", "content": "", "tool_calls": [call]}, result, reply("c")],
        "tools": tools,
    });
    let as_openai = json!({"tools": tools.to_string(), "chat_template_kwargs": null, "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "weight": 1,
         "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"n\":1}"}}]},
        result,
        {"role": "assistant", "content": "c", "tool_calls": null, "weight": null},
    ]});
    let loose = json!({"tools": [{"name": "f", "strict": null, "parameters": {"default": null}}], "messages": [
        {"role": "human", "content": "ab"},
        {"role": "gpt", "tool_calls": [{"name": "f", "parameters": {"n": 1, "of_another_tool": null}}]},
        {"role": "tool", "content": {"ok": true}},
        {"role": "Assistant", "content": "c", "tool_calls": []},
    ]});
    let project = project("", [clean, as_openai, loose]);
    assert_eq!(notes(&project.run("tokens"), "tokens").matches("row").count(), 0);
    let rows = project.rows("tokens");
    assert_eq!(rows.len(), 6);
    assert!((2..6).all(|index| rows[index]["input_ids"] == rows[index % 2]["input_ids"]));
    assert_says(
        rows[0]["text"].as_str().unwrap(),
        &[
            r#"tools:[{"name": "f", "parameters": {"default": null}}]"#,
            r#"{"name": "f", "arguments": {"n": 1}}"#,
        ],
    );
}

#[test]
fn a_greeting_and_a_reply_with_no_weight_are_only_context() {
    let unweighted = json!({"role": "assistant", "content": "bad", "weight": 0});
    let project = project(
        "",
        [json!({"messages": [reply("hi"), user("a"), unweighted, user("b"), reply("good")]})],
    );
    assert_says(&notes(&project.run("plain"), "plain"), &["the first message is the assistant's"]);
    assert_eq!(project.column("plain", "trained"), json!([["good<end>"]]));
    assert_says(&project.column("plain", "text").to_string(), &["assistant:bad"]);
}

#[test]
fn template_arguments_and_the_date_stay_with_a_model_through_training_and_export() {
    let messages = json!([user("a"), thoughtful("x", "b")]);
    let project = project(
        "sft: {op: train.sft, inputs: {model: own, data: rows}, with: {lora: false}}",
        [
            json!({"messages": messages}),
            json!({"messages": messages, "chat_template_kwargs": {"enable_thinking": true}}),
        ],
    );
    project.write("chat.jinja", format!("{{{{ strftime_now('%-d %B %Y') }}}}\r\n{REWRITING}"));
    project.run("tokens");
    assert_says(&project.column("tokens", "text").to_string(), &["26 July 2024\\n<turn>"]);

    let settings =
        "--set own.date=2025-03-01 --set own.chat_template_kwargs={enable_thinking:false,typo:1}"
            .replace(':', ":\t");
    let run = |command: &[&str]| {
        let arguments = settings.split(' ').map(|argument| argument.replace('\t', " "));
        finish(project.command("").args(command).args(arguments), 0).0
    };
    let report = Report::parse(&run(&["run", "p.yaml", "--json"]));
    assert_says(&notes(&report, "own"), &["`typo` has no effect"]);
    assert_says(
        &notes(&report, "sft"),
        &["in 1 row of `rows`, a reply's thinking is not trained on"],
    );
    run(&["export", "p.yaml", "sft", "--to", "tuned"]);
    project.run("plain --set base.source=./tuned");
    let rows = project.rows("plain --set base.source=./tuned");
    assert_says(rows[0]["text"].as_str().unwrap(), &["1 March 2025"]);
    assert_eq!(
        json!([rows[0]["trained"], rows[1]["trained"]]),
        json!([["b<end>"], ["<think>x</think>b<end>"]])
    );
}

#[test]
fn whatever_is_left_out_is_counted() {
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f"}]});
    let tools = json!([{"name": "f"}]);
    let project = project(
        "samples: {op: model.generate, inputs: {model: base, data: rows}, with: {max_new_tokens: 1}}",
        [
            json!({"messages": [user("a"), call], "tools": tools, "completion": null}),
            json!({"messages": [user("a"), thoughtful("x", "b")], "tools": tools, "chat_template_kwargs": {"mood": 1}}),
            json!({"prompt": "Say: ", "completion": "hi", "tools": tools}),
            json!({"prompt": "Say:", "completion": " "}),
            json!({"prompt": "Say:", "completion": null, "text": "not this"}),
        ],
    );
    let report = project.run("plain samples");
    assert_eq!(project.column("plain", "row"), json!([2, 3]));
    let no_tools = "in 2 rows of `rows`, the model's chat template does not write `tools`";
    assert_says(
        &notes(&report, "plain"),
        &[
            no_tools,
            "in 1 row of `rows`, the model's chat template does not write `tool_calls`",
            "in 1 row of `rows`, the model's chat template does not write a reply's thinking",
            "`mood` has no effect",
            "`tools` has no effect, because the prompt is plain text",
            "move the space to the start of the completion",
            "in 2 rows of `rows`, `completion` is blank or null",
        ],
    );
    assert_says(&notes(&report, "samples"), &[no_tools]);
}

#[test]
fn a_bad_conversation_is_refused_with_its_place() {
    let with = |message: Value| json!({"messages": [user("a"), message]});
    let project = project("", []);
    for (row, words) in [
        (with(json!({"role": "bot", "content": "b"})), "the roles are `bot`, `user`"),
        (with(json!({"from": "gpt", "value": "b"})), "`data.format`"),
        (
            with(json!({"role": "assistant", "content": null})),
            "message 2 of `messages`: `content` is null",
        ),
        (
            with(json!({"role": "user", "content": [{"type": "image_url"}]})),
            "a part of type `image_url`",
        ),
        (with(json!({"role": "assistant", "content": "b", "weight": 0.5})), "must be 0 or 1"),
        (
            with(json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]})),
            "tool call 1: `arguments`",
        ),
        (
            json!({"messages": [user("a"), reply("b")], "tools": "f, g"}),
            "`tools`: it is text that is not valid JSON",
        ),
    ] {
        project.write_rows("rows.jsonl", [row]);
        assert_says(&project.fail("run p.yaml tokens", 1), &[words]);
    }
    project.write("chat.jinja", "{% for m in messages %}");
    assert_says(&project.fail("run p.yaml own", 1), &["chat.jinja", "not valid"]);
    assert_says(&project.fail("run p.yaml --set own.date=today", 2), &["2025-01-31"]);
    assert_says(
        &project.fail("run p.yaml --set own.chat_template=lost.jinja", 2),
        &["lost.jinja is not a file"],
    );
}

#[test]
fn the_calls_that_a_local_model_writes_come_back_as_tool_calls() {
    let project = project(
        "samples: {op: model.generate, inputs: {model: base, data: rows, choices: said}}
         said: {op: data.load, with: {source: said.jsonl}}",
        [
            json!({"messages": [user("a")], "tools": [{"name": "f"}]}),
            json!({"messages": [user("a")]}),
        ],
    );
    let call = json!({"type": "function", "function": {"name": "f", "arguments": {"n": 1}}});
    let block = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>";
    for (said, calls) in [
        (format!("Sure.\n{block}\n{block}"), json!([call, call])),
        (r#"<|python_tag|>{"name": "f", "parameters": {"n": 1}}"#.to_owned(), json!([call])),
        (r#"[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}}]"#.to_owned(), json!([call])),
        ("[1] says no.".to_owned(), json!([])),
        (r#"{"name": "Alice", "age": 3}"#.to_owned(), json!([])),
        (block[..20].to_owned(), json!(null)),
    ] {
        project.write_rows("said.jsonl", [json!({"completion": said})]);
        let report = project.run("samples");
        let rows = project.rows("samples");
        assert_eq!((&rows[0]["tool_calls"], rows[1].get("tool_calls")), (&calls, None));
        assert_eq!(notes(&report, "samples").contains("malformed"), calls.is_null());
    }
}

#[test]
fn a_server_gets_the_tools_and_its_calls_are_graded() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"n\": 1}"}});
    let calling = json!({"role": "assistant", "content": null, "tool_calls": [call], "weight": 0});
    let server = Server::replying(vec![Reply::message(calling.clone(), json!("tool_calls"))]);
    let tools = json!([{"type": "function", "function": {"name": "f", "description": "F."}}]);
    let project = project(
        &format!(
            "remote: {{op: model.remote, with: {{model: m, url: '{}/v1'}}}}
             samples: {{op: model.generate, inputs: {{model: remote, data: rows}}}}
             graded: {{op: eval.grade, inputs: {{data: samples}}, with: {{grader: tool_call}}}}",
            server.url
        ),
        [json!({
            "messages": [user("a"), calling, {"role": "tool", "content": "2"}], "tools": tools,
            "chat_template_kwargs": {"enable_thinking": false}, "answer": [call],
        })],
    );
    assert_eq!(project.run("graded").metric("graded", "score"), 1.0);
    assert_eq!(
        project.rows("samples")[0]["tool_calls"][0]["function"]["arguments"],
        json!({"n": 1})
    );
    let body = &server.heard()[0].body;
    assert_eq!(body["tools"].to_string(), tools.to_string());
    assert_eq!(body["chat_template_kwargs"], json!({"enable_thinking": false}));
    assert_eq!(body["messages"][1], json!({"role": "assistant", "tool_calls": [call]}));
}
