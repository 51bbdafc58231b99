//! Writes an exported model's card. Whatever comes from the user is inside a code block.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::history::ModelHistory;
use super::model::ModelFormat;
use super::rounding::RoundingCheck;
use crate::model::text::prompt::Prompt;
use crate::model::text::tokenizer::Tokenizer;
use crate::report::format;
use crate::services::hub::HubRepo;
use crate::store::runs::RunStageEntry;

/// A file that has this line is a card from an earlier export.
const MARKER: &str = "<!-- Written by tunegraph export. -->";

pub struct CardFacts<'a> {
    pub history: &'a ModelHistory,
    pub tokenizer: &'a Tokenizer,
    pub format: &'a ModelFormat,
    pub is_adapter: bool,
    pub rounding: Option<&'a RoundingCheck>,
}

/// Returns the hub's name for a card, unless the user has a file of that name in `folder`.
pub fn file_name(folder: &Path) -> &'static str {
    let readme = folder.join("README.md");
    let is_ours = || std::fs::read_to_string(&readme).is_ok_and(|text| text.contains(MARKER));
    if !readme.exists() || is_ours() { "README.md" } else { "MODEL_CARD.md" }
}

pub fn render(facts: &CardFacts) -> Result<String> {
    let history = facts.history;
    let base = history.loaded.as_ref().map(|(_, location)| location);
    let (library, kind) = match facts.format {
        ModelFormat::Gguf(..) => ("gguf", "a GGUF file for llama.cpp and Ollama"),
        _ if facts.is_adapter => ("peft", "a LoRA adapter for PEFT"),
        _ => ("transformers", "a model in Hugging Face's layout"),
    };
    let mut front_matter = json!({"library_name": library, "tags": ["tunegraph"]});
    if let Some(base) =
        base.filter(|base| base.commit.is_some() && HubRepo::is_valid_id(&base.name_or_path))
    {
        front_matter["base_model"] = base.name_or_path.as_str().into();
    }
    let own_stage = history.stages.last();
    let summary = json!({
        "stage": own_stage.map(|stage| &stage.name),
        "key": own_stage.and_then(|stage| stage.key),
        "pipeline": history.command,
        "base model": base.map(|base| &base.name_or_path),
        "base commit": base.and_then(|base| base.commit.as_ref()),
    });
    let trainers = history.stages.iter().filter(|stage| stage.op.starts_with("train."));
    let metrics = by_stage(trainers.chain(&history.evaluations), |stage| {
        json!(format::metrics(&stage.metrics))
    });
    let loaders = history
        .stages
        .iter()
        .filter(|stage| stage.op == "data.load" || stage.op == "countdown.generate");
    let data = by_stage(
        loaders,
        |stage| json!({"source": stage.with.get("source"), "files": stage.sources, "table": stage.outputs.get("data")}),
    );
    let stages = by_stage(
        history.stages.iter(),
        |stage| json!({"op": stage.op, "inputs": stage.inputs, "seed": stage.seed, "with": stage.with}),
    );

    let version = env!("CARGO_PKG_VERSION");
    let mut sections = vec![
        format!("---\n{}---\n{MARKER}\n\n# Model card", serde_yaml::to_string(&front_matter)?),
        format!("This is {kind}, made with tunegraph {version}.\n\n{}", yaml_block(summary)?),
        format!("## Prompt format\n\n{}", prompt_format(facts)?),
        format!("## Metrics\n\nBrackets hold 95% intervals.\n\n{}", yaml_block(metrics)?),
    ];
    sections.extend(facts.rounding.map(|check| {
        format!("## Rounding\n\n{}", code_block("text", &check.messages().join("\n")))
    }));
    sections.push(format!("## Data\n\nThe hashes are BLAKE3.\n\n{}", yaml_block(data)?));
    sections.push(format!(
        "## Pipeline and settings\n\nThese stages made the model.\n\n{}",
        yaml_block(json!({"stages": stages}))?
    ));
    Ok(sections.join("\n\n") + "\n")
}

fn prompt_format(CardFacts { history, tokenizer, .. }: &CardFacts) -> Result<String> {
    let question = Prompt::Plain("QUESTION".to_owned());
    let chat =
        tokenizer.chat_template().and_then(|template| template.render(question.to_chat(), true));
    let (text, prompt) = match chat {
        Ok(example) if !history.has_plain_prompts() => {
            (format!("Use the chat template, which gives:\n\n{}", code_block("text", &example)), Prompt::Chat(question.to_chat()))
        }
        _ => ("Give the prompt as plain text, laid out as in the training rows, with no chat template.".to_owned(), question),
    };
    let ends = indexmap::IndexSet::<&u32>::from_iter(tokenizer.eos_tokens(&prompt));
    let ends: Vec<String> =
        ends.into_iter().map(|&token| tokenizer.decode(&[token])).collect::<Result<_>>()?;
    Ok(format!("{text}\n\nA reply ends at:\n\n{}", code_block("text", &ends.join("\n"))))
}

fn by_stage<'a>(
    stages: impl Iterator<Item = &'a RunStageEntry>,
    describe: impl Fn(&RunStageEntry) -> Value,
) -> Value {
    Map::from_iter(stages.map(|stage| (stage.name.clone(), describe(stage)))).into()
}

fn yaml_block(mut value: Value) -> Result<String> {
    remove_empty(&mut value);
    Ok(code_block("yaml", serde_yaml::to_string(&value)?.trim_end()))
}

fn remove_empty(value: &mut Value) {
    if let Value::Object(map) = value {
        map.values_mut().for_each(remove_empty);
        map.retain(|_, entry| !entry.is_null() && *entry != json!({}) && *entry != json!([]));
    }
}

/// Returns a block whose fence is longer than any run of backticks in `text`.
fn code_block(language: &str, text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(3.max(longest_run + 1));
    format!("{fence}{language}\n{text}\n{fence}")
}
