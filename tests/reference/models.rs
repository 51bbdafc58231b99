//! Compares logits, training, exports, tokenization and the classifier with transformers and PEFT.

use std::path::Path;

use candle_core::Tensor;
use serde_json::{Value, json};

use super::{assert_within, python, run_tunegraph};
use crate::model::classifier::SentimentClassifier;
use crate::model::files::ModelFiles;
use crate::model::score::{WantedScores, score};
use crate::model::tests::{completion_sequence, files_in, flat_values, open_model, test_device};
use crate::model::text::prompt::{Chat, Prompt, TrainingExample};
use crate::model::text::tokenizer::Tokenizer;
use crate::model::{Device, Precision};

pub const TEXT: &str = "Make 98 from 44, 19, 35.\n44+35+19=98 yes";
pub const PIPELINE: &str = "stages:
  start: {op: model.load, with: {source: ./theirs, precision: f32}}
  rows: {op: data.load, with: {source: rows.json}}
  sft:
    op: train.sft
    inputs: {model: start, data: rows}
    with: {lr: 1e-3, schedule: constant, warmup: 0, batch_size: 2, shuffle: false}";

fn logits(folders: &[&Path]) -> Vec<f32> {
    logits_on(test_device(), folders)
}

/// Returns the logits at every position of `TEXT`, from the model that `folders` make together.
pub fn logits_on(device: Device, folders: &[&Path]) -> Vec<f32> {
    let model = open_model(folders).load(device, Precision::F32).unwrap();
    let mut tokens = model.tokenizer.encode_prompt(&Prompt::Plain(TEXT.to_owned())).unwrap();
    let shape = (tokens.len(), model.config.hidden_size);
    // The last position is scored only if it has a token to predict.
    tokens.push(0);
    let scores = score(
        &*model.network,
        &[&completion_sequence(&[], &tokens)],
        1.0,
        WantedScores::HiddenStates,
    );
    let states = scores.unwrap().remove(0).hidden_states;
    let states = Tensor::from_vec(states, shape, &candle_core::Device::Cpu).unwrap();
    flat_values(&model.network.logits(&states).unwrap())
}

/// Compares the logits of the model at `source`, the losses of three training steps, and the logits
/// of the exported result. With `random_weights`, only the config and the tokenizer come from
/// `source`.
fn assert_agrees_with_transformers(source: &str, random_weights: bool) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let rows: Vec<Value> = (1..=6)
        .map(
            |n| json!({"prompt": format!("Count to {}:\n", n * n), "completion": "1,2,".repeat(n)}),
        )
        .collect();
    std::fs::write(path("rows.json"), json!(rows).to_string()).unwrap();
    std::fs::write(path("p.yaml"), PIPELINE).unwrap();

    let request = json!({
        "job": "train",
        "source": source,
        "random": random_weights,
        "folder": folder.path(),
        "text": TEXT,
        "rows": rows,
    });
    let theirs = python("models.py", &request);
    assert_within("logits", logits(&[&path("base")]), &theirs["base"], 1e-3);
    assert_within(
        "logits with PEFT's adapter",
        logits(&[&path("base"), &path("theirs")]),
        &theirs["adapted"],
        1e-3,
    );

    run_tunegraph(folder.path(), "run", &[]);
    let log = std::fs::read_to_string(path("cache/latest/p/sft/log.jsonl")).unwrap();
    let losses = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64().unwrap());
    assert_within("losses of three steps", losses, &theirs["losses"], 1e-3);

    run_tunegraph(folder.path(), "export", &["sft", "--to", path("ours").to_str().unwrap()]);
    run_tunegraph(
        folder.path(),
        "export",
        &["sft", "--merge", "--to", path("merged").to_str().unwrap()],
    );
    let loaded =
        python("models.py", &json!({"job": "load", "folder": folder.path(), "text": TEXT}));
    let ours = logits(&[&path("base"), &path("ours")]);
    assert_within("logits of our adapter in PEFT", ours.clone(), &loaded["adapted"], 1e-3);
    assert_within("logits of our merged model in transformers", ours, &loaded["merged"], 1e-3);
}

#[test]
#[ignore = "needs Python and the hub"]
fn smollm2_agrees_with_transformers_and_peft() {
    assert_agrees_with_transformers("HuggingFaceTB/SmolLM2-135M", false);
}

/// The model takes its config and tokenizer from Qwen2.5-0.5B.
#[test]
#[ignore = "needs Python and TUNEGRAPH_DATA"]
fn on_real_data_a_random_qwen2_agrees_with_transformers_and_peft() {
    let data = std::env::var("TUNEGRAPH_DATA").unwrap();
    assert_agrees_with_transformers(&format!("{data}/qwen2.5-0.5b"), true);
}

#[test]
#[ignore = "needs Python and TUNEGRAPH_DATA"]
fn on_real_data_qwens_tokenizer_and_chat_template_give_the_ids_of_transformers() {
    let folder = Path::new(&std::env::var("TUNEGRAPH_DATA").unwrap()).join("qwen2.5-0.5b");
    let tokenizer = Tokenizer::load(&files_in(&[&folder])).unwrap();
    let texts =
        [TEXT, "It's  naïve:\r\n\t你好, 1,204 🙂 ", "e\u{301} <answer>(1 + 2) / 3</answer>\n\n"];
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let call = json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"q": "é", "n": [1, 2]}}}]});
    let chats = [
        vec![turn("user", texts[1])],
        vec![
            turn("system", "Be brief."),
            turn("user", TEXT),
            turn("assistant", texts[2]),
            turn("user", "Why?"),
        ],
        vec![turn("user", "Look."), call, turn("tool", "4")],
    ];
    let theirs = python(
        "models.py",
        &json!({"job": "encode", "folder": folder, "texts": texts, "chats": chats}),
    );
    let prompts = texts
        .map(|text| Prompt::Plain(text.to_owned()))
        .into_iter()
        .chain(chats.clone().map(Chat::new).map(Prompt::Chat));
    let ours: Value = prompts.map(|prompt| tokenizer.encode_prompt(&prompt).unwrap()).collect();
    assert_eq!(ours, theirs);

    let end_of_text = 151_643;
    let end_of_turn = 151_645;
    let messages = vec![turn("user", "Hi"), turn("assistant", "Hello")];
    let row = tokenizer
        .encode_example(&TrainingExample::Chat {
            chat: Chat::new(messages),
            num_prompt_messages: 0,
        })
        .unwrap()
        .remove(0);
    assert_eq!(row.targets.last().map(|&last| row.tokens[last]), Some(end_of_text));
    assert!(
        [end_of_text, end_of_turn]
            .iter()
            .all(|end| tokenizer.eos_tokens(&Prompt::Chat(Chat::default())).contains(end))
    );
}

#[test]
#[ignore = "needs Python and the hub"]
fn the_sentiment_classifier_agrees_with_transformers() {
    let texts =
        ["Good: this answer is correct.", "It's WRONG, naïve — 你好!", "", "Perhaps 1,204."];
    let source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english";
    let theirs = python("models.py", &json!({"job": "classify", "folder": source, "texts": texts}));
    let files = serde_json::from_value(theirs["files"].clone()).unwrap();
    let classifier = SentimentClassifier::load(&ModelFiles(files), test_device()).unwrap();
    let ours = texts.map(|text| classifier.positive_probability(text).unwrap());
    assert_within("sentiments", ours, &theirs["positive"], 1e-3);
}
