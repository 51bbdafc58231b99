//! Compares the ids and loss masks of every chat template in TRL's package with transformers'.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::python;
use crate::model::tests::files_in;
use crate::model::text::prompt::{Prompt, TrainingExample};
use crate::model::text::rows::example_from_row;
use crate::model::text::thinking::{THINK_CLOSE, THINK_OPEN};
use crate::model::text::tokenizer::Tokenizer;

/// Models end a tool call with these, in place of the token that ends their other turns.
const OTHER_EOS_TOKENS: [&str; 3] = ["<|eom_id|>", "<|call|>", "<|tool_response>"];

/// Every trace in `rows` starts with this, and no other text has it.
const TRACE_START: &str = "Hmm,";

fn rows() -> Value {
    let user = |content: &str| json!({"role": "user", "content": content});
    let reply = |content: &str| json!({"role": "assistant", "content": content});
    let system = json!({"role": "system", "content": "Be brief."});
    let plain =
        [user("What is 2 + 2?"), reply("It is 4."), user("And \"naïve\" 3?"), reply("It is 6.")];
    let tools = json!([{"type": "function", "function": {
        "name": "get_weather", "description": "Gives a city's weather <now> & in °C.",
        "parameters": {"type": "object", "required": ["city"], "properties": {
            "city": {"type": "string", "description": "The \"city\"."},
            "unit": {"type": "string", "description": "A unit.", "enum": ["C", "F"], "default": null},
            "days": {"type": "array", "description": "Days ahead.", "items": {"type": "number", "minimum": 1e-7}},
            "exact": {"type": "boolean", "description": "No rounding.", "default": false},
        }},
    }}]);
    let call = json!({"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": {
        "name": "get_weather",
        "arguments": {"city": "Zürich's", "days": [1, 2.5, 3.0], "exact": true, "near": {"b": null, "a": "x"}},
    }}]});
    let with = |message: &Value, name: &str, value: &str| {
        let mut message = message.clone();
        message[name] = value.into();
        message
    };
    let result = json!({"role": "tool", "name": "get_weather", "tool_call_id": "call00001", "content": "12 °C"});
    let tool_chat =
        |call: Value| vec![user("Is it warm?"), call, result.clone(), reply("It is not.")];
    let thoughtful = [
        plain[0].clone(),
        with(&plain[1], "reasoning_content", "Hmm, I add them."),
        plain[2].clone(),
        with(&plain[3], "reasoning_content", "Hmm, I double it."),
    ];
    let thinking = |is_on: bool| json!({"enable_thinking": is_on, "thinking": is_on});
    json!({
        "plain": {"messages": plain},
        "system": {"messages": ([vec![system.clone()], plain.to_vec()].concat())},
        "tools": {"messages": tool_chat(call.clone()), "tools": tools},
        "tools, system and empty content": {
            "messages": ([vec![system], tool_chat(with(&call, "content", ""))].concat()), "tools": tools,
        },
        "thinking on": {"messages": thoughtful, "chat_template_kwargs": thinking(true)},
        "thinking off": {"messages": plain, "chat_template_kwargs": thinking(false)},
        "thinking off, with traces": {"messages": thoughtful, "chat_template_kwargs": thinking(false)},
        "thinking in content": {"messages": [plain[0], reply("<think>\nHmm, I add them.\n</think>\n\nIt is 4.")]},
    })
}

/// One reply as it is trained.
struct TrainedReply {
    prompt: String,
    text: String,
    ends_with_eos: bool,
}

/// Checks one reply of a conversation against `theirs`, and returns it unless it is not trained.
fn check_reply(
    tokenizer: &Tokenizer,
    row: &Value,
    turn: usize,
    theirs: &Value,
) -> Result<Option<TrainedReply>> {
    let TrainingExample::Chat { chat, .. } = example_from_row(row.as_object().unwrap())? else {
        unreachable!("every row has `messages`")
    };
    let their_ids: Vec<u32> = serde_json::from_value(theirs["prompt_ids"].clone())?;
    let prompt = tokenizer.decode(&their_ids)?;
    let our_ids = tokenizer.encode_prompt(&Prompt::Chat(chat.truncated(turn)))?;
    ensure!(
        our_ids == their_ids,
        "the prompt is\n{:?}, not\n{prompt:?}",
        tokenizer.decode(&our_ids)?
    );

    let num_replies =
        chat.messages[..=turn].iter().filter(|message| message["role"] == "assistant").count();
    let example = TrainingExample::Chat { chat: chat.truncated(turn + 1), num_prompt_messages: 0 };
    let sequences = tokenizer.encode_example(&example)?;
    let num_runs: usize = sequences.iter().map(|sequence| sequence.target_runs().count()).sum();
    ensure!(num_runs <= num_replies, "{num_replies} replies are trained as {num_runs}");
    let whole = theirs["whole"].as_str().unwrap();
    if !chat.messages[turn]["tool_calls"].is_null()
        && !whole.contains("Zürich")
        && !whole.contains("Z\\u00fcrich")
    {
        ensure!(sequences.is_empty(), "a reply is trained without its call");
        return Ok(None);
    }
    let sequence = sequences.last().context("nothing is trained")?;
    ensure!(sequence.tokens.starts_with(&their_ids), "the reply is trained after other ids");
    let targets: Vec<u32> =
        (sequence.targets.iter().filter(|&&position| position >= their_ids.len()))
            .map(|&position| sequence.tokens[position])
            .collect();
    ensure!(sequence.tokens[their_ids.len()..].starts_with(&targets), "the reply has a gap");

    let text = tokenizer.decode(&targets)?;
    let has_trace = chat.messages[turn].to_string().contains(TRACE_START);
    if has_trace && prompt.trim_end().ends_with(THINK_CLOSE) {
        ensure!(!text.contains(TRACE_START), "thinking is off, and {text:?} has some");
    } else if let Some(their_reply) = whole.strip_prefix(&prompt) {
        let ours = tokenizer.decode(&sequence.tokens[their_ids.len()..])?;
        // Some templates cut the thinking out of a message's content, and we put it back.
        let is_restored = has_trace && ours.ends_with(&format!("{THINK_CLOSE}{their_reply}"));
        ensure!(ours == their_reply || is_restored, "the reply is\n{ours:?}, not\n{their_reply:?}");
    }
    let answer = chat.messages[turn]["content"].as_str().unwrap_or_default();
    ensure!(
        text.contains(answer.rsplit('\n').next().unwrap()),
        "the reply {text:?} lacks its answer"
    );
    let ends_with_eos = tokenizer.eos_tokens(&Prompt::Chat(chat)).contains(targets.last().unwrap());
    Ok(Some(TrainedReply { prompt, text, ends_with_eos }))
}

/// Lists the ways in which the mask of TRL's `_training` twin differs from ours, or fails if it
/// differs in any other. `docs/concepts/conversations.md` gives the reason for each.
fn explain_differences(ours: &TrainedReply, twin_text: &str) -> Result<Vec<&'static str>> {
    let TrainedReply { prompt, text, ends_with_eos } = ours;
    let (mut text, mut twin) = (text.as_str(), twin_text);
    let mut reasons = vec![];
    let is_header =
        |&length: &usize| twin.get(..length).is_some_and(|start| prompt.ends_with(start));
    if !twin.starts_with(text)
        && let Some(length) = (1..=twin.len()).rev().find(is_header)
    {
        twin = &twin[length..];
        reasons.push("the twin trains the end of the generation prompt");
    }
    let answer = |text: &str| text.rfind(THINK_CLOSE).map_or(0, |tag| tag + THINK_CLOSE.len());
    let prompt_end = prompt.trim_end();
    if !twin.starts_with(text)
        && (prompt_end.ends_with(THINK_OPEN) || prompt_end.ends_with(THINK_CLOSE))
    {
        (text, twin) = (text[answer(text)..].trim_start(), twin[answer(twin)..].trim_start());
        reasons.push("the twin's thinking does not follow from the generation prompt");
    }
    if !twin.starts_with(text)
        && let Some(rest) = text.strip_prefix("<|turn>model\n")
    {
        text = rest;
        reasons
            .push("the twin leaves out a header that the model must write after a tool's result");
    }
    if let Some(body) = text.strip_suffix("<eos>")
        && twin == format!("{body}<|im_end|>\n")
    {
        reasons.push("the twin ends a last reply as the template ends an earlier one");
        return Ok(reasons);
    }
    match twin.strip_prefix(text) {
        Some("") => {}
        Some(_) if *ends_with_eos => reasons.push("the twin trains text after the EOS token"),
        Some("<|user|>" | "<|observation|>") => {
            reasons.push("the twin trains the next turn's header")
        }
        _ => bail!("we train {:?}, and the twin {twin_text:?}", ours.text),
    }
    Ok(if reasons.is_empty() { vec!["the twin has the same mask"] } else { reasons })
}

#[test]
#[ignore = "needs Python"]
#[expect(clippy::print_stdout)]
fn every_template_gives_the_ids_of_transformers() {
    let root = tempfile::tempdir().unwrap();
    let rows = rows();
    let request = json!({"root": root.path(), "rows": rows, "other_eos_tokens": OTHER_EOS_TOKENS});
    let templates = python("chat_templates.py", &request);

    let mut failures = vec![];
    let mut templates_by_finding: BTreeMap<&str, BTreeSet<&String>> = BTreeMap::new();
    let mut num_compared = 0;
    for (name, theirs) in templates.as_object().unwrap() {
        let tokenizer =
            Tokenizer::load(&files_in(&[root.path(), &root.path().join(name)])).unwrap();
        if theirs["is_text_only"] == false {
            let example = example_from_row(rows["plain"].as_object().unwrap()).unwrap();
            let error = tokenizer.encode_example(&example).expect_err(name);
            assert!(error.to_string().contains("chat template"), "{name}: {error}");
            templates_by_finding.entry("refused, as not for text alone").or_default().insert(name);
            continue;
        }
        for (case, row) in rows.as_object().unwrap() {
            let messages = row["messages"].as_array().unwrap();
            let turns = (0..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant");
            for (turn, theirs) in turns.zip(theirs["rows"][case].as_array().unwrap()) {
                if theirs["prompt_ids"].is_null() || theirs["whole"].is_null() {
                    break;
                }
                num_compared += 1;
                let checked = check_reply(&tokenizer, row, turn, theirs).and_then(|ours| {
                    let both = ours.zip(theirs["twin_reply"].as_str());
                    both.map_or(Ok(vec![]), |(ours, twin)| explain_differences(&ours, twin))
                });
                match checked {
                    Ok(findings) => findings.into_iter().for_each(|finding| {
                        templates_by_finding.entry(finding).or_default().insert(name);
                    }),
                    Err(error) => {
                        failures.push(format!("{name}, {case}, message {turn}: {error:#}"))
                    }
                }
            }
        }
    }
    println!("{num_compared} replies of {} templates", templates.as_object().unwrap().len());
    for (finding, names) in &templates_by_finding {
        println!("{finding}: {} templates: {names:?}", names.len());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(num_compared > 2000);
}
