//! Renders a model's Jinja chat template in the same way as transformers does.

mod environment;
mod json;

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use minijinja::Environment;
use minijinja::value::Serde;
use regex::Regex;
use serde_json::{Map, Value, json};

pub use self::json::JsonStyle;
use super::chat_settings::ChatSettings;
use super::prompt::Chat;
use super::{messages, tool_calls};
use crate::model::files::{CHAT_TEMPLATE, ModelFiles};

/// A character that is inserted into any special token that a message spells out. The text on each
/// side of it is encoded separately, so a message cannot forge a special token and end its own
/// turn. It is a noncharacter, which Unicode reserves for such internal use.
pub const TOKEN_BREAK: char = '\u{fdd0}';

/// This text goes through a template unchanged, and no ordinary text or tag starts like it.
pub const MARKER: &str = "QZXMARKERXZQ";

/// A model may have a second template, for conversations with tools.
const DEFAULT: &str = "chat_template";
const TOOL_USE: &str = "tool_use";

/// A compiled chat template, with the functions and variables that transformers gives to one.
pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The special tokens by name, and the model's own template arguments.
    variables: Map<String, Value>,
    /// Each template's name and text, after statements that set the model's own template arguments.
    standalone_sources: Vec<(&'static str, String)>,
}

impl ChatTemplate {
    pub fn load(files: &ModelFiles, tokenizer_config: &Value) -> Result<Self> {
        let settings = ChatSettings::read(files)?;
        let mut environment = environment::new_environment(settings.date())?;
        let defaults = set_statements(&settings.chat_template_kwargs);
        let mut standalone_sources = vec![];
        for (name, source) in read_sources(files, tokenizer_config)? {
            standalone_sources.push((name, format!("{defaults}{source}")));
            environment
                .add_template_owned(name, without_generation_tags(&source))
                .context("the chat template is not valid")?;
        }
        let mut variables = special_token_variables(tokenizer_config);
        variables
            .extend([("tools".to_owned(), Value::Null), ("documents".to_owned(), Value::Null)]);
        variables.extend(settings.chat_template_kwargs);
        let template = Self { environment, variables, standalone_sources };
        let question = Chat::new(vec![json!({"role": "user", "content": MARKER})]);
        ensure!(
            !template.render(question, true).is_ok_and(|text| !text.contains(MARKER)),
            "the chat template does not write the text of a user's message, so it is for images or \
             is no template; set another with `chat_template` in `model.load`"
        );
        Ok(template)
    }

    /// Returns the text of each template for another program, with its name unless it is the default.
    pub fn standalone_sources(&self) -> impl Iterator<Item = (Option<&str>, String)> {
        self.standalone_sources
            .iter()
            .map(|(name, source)| (Some(*name).filter(|name| *name != DEFAULT), source.clone()))
    }

    /// Returns whether the template has the word `variable` in it.
    pub fn mentions(&self, variable: &str) -> bool {
        self.environment.templates().any(|(_, template)| {
            template
                .source()
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .any(|word| word == variable)
        })
    }

    /// Renders `chat` as text. With `add_generation_prompt`, the text ends where the assistant's
    /// next turn begins.
    pub fn render(&self, mut chat: Chat, add_generation_prompt: bool) -> Result<String> {
        chat.messages.iter_mut().for_each(alias_reasoning);
        let as_given = self.render_with(&self.variables, &chat, add_generation_prompt);
        // Templates disagree on the form of a message with tool calls. Some need it to have
        // `content`, and some need the arguments as a string.
        let text = as_given.or_else(|error| {
            for message in chat.messages.iter_mut().filter(|message| message["content"].is_null()) {
                message["content"] = "".into();
            }
            let with_content = self.render_with(&self.variables, &chat, add_generation_prompt);
            with_content.or_else(|_| {
                tool_calls::stringify_arguments(&mut chat.messages);
                self.render_with(&self.variables, &chat, add_generation_prompt).map_err(|_| error)
            })
        });
        text.context("the model's chat template refused these messages")
    }

    /// Returns whether a variable other than `bos_token` and `eos_token` changes the text of `chat`.
    pub fn depends_on_other_variables(&self, chat: &Chat) -> bool {
        let mut few = self.variables.clone();
        few.retain(|name, _| name == "bos_token" || name == "eos_token");
        let render = |variables| self.render_with(variables, chat, true).ok();
        render(&few).is_some_and(|text| Some(text) != render(&self.variables))
    }

    fn render_with(
        &self,
        variables: &Map<String, Value>,
        chat: &Chat,
        add_generation_prompt: bool,
    ) -> Result<String, minijinja::Error> {
        let mut context = variables.clone();
        context.extend(chat.template_kwargs.clone());
        context.insert("messages".to_owned(), chat.messages.clone().into());
        context.insert("add_generation_prompt".to_owned(), add_generation_prompt.into());
        let mut template = self.environment.get_template(DEFAULT)?;
        if !chat.tools.is_empty() {
            context.insert("tools".to_owned(), chat.tools.clone().into());
            template = self.environment.get_template(TOOL_USE).unwrap_or(template);
        }
        template.render(Serde(&context))
    }
}

/// Returns Jinja that gives each of `variables` its value, unless the caller has set it.
fn set_statements(variables: &Map<String, Value>) -> String {
    let statement = |(name, value): (&String, &Value)| {
        let literal = if value.is_null() { "none".to_owned() } else { value.to_string() };
        format!("{{% if {name} is not defined %}}{{% set {name} = {literal} %}}{{% endif %}}")
    };
    variables.iter().map(statement).collect()
}

/// Returns a setting such as `eos_token`, which is either a string or a map with `content`.
pub fn special_token_text(setting: &Value) -> Option<&str> {
    setting.as_str().or(setting["content"].as_str())
}

/// Returns the text of `bos_token`, `pad_token` and every other special token that has a name.
fn special_token_variables(tokenizer_config: &Value) -> Map<String, Value> {
    let settings = [tokenizer_config, &tokenizer_config["extra_special_tokens"]];
    let named_tokens = (settings.into_iter().filter_map(Value::as_object).flatten())
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, setting)| Some((name.as_str(), special_token_text(setting)?)));
    let tokens = [("bos_token", ""), ("eos_token", "")].into_iter().chain(named_tokens);
    tokens.map(|(name, text)| (name.to_owned(), text.into())).collect()
}

/// Reads `chat_template.jinja`, or else the tokenizer config's `chat_template`, which is either
/// one template or a list of named ones. The first that it returns is `DEFAULT`.
fn read_sources(
    files: &ModelFiles,
    tokenizer_config: &Value,
) -> Result<Vec<(&'static str, String)>> {
    if let Some(path) = files.get(CHAT_TEMPLATE) {
        let source = std::io::read_to_string(crate::text::open(path)?);
        return Ok(vec![(DEFAULT, source.context("the chat template is not UTF-8 text")?)]);
    }
    let setting = &tokenizer_config["chat_template"];
    let find = |name: &'static str| {
        let source = match setting.as_array() {
            Some(list) => {
                &list.iter().find(|entry| entry["name"] == name.replace(DEFAULT, "default"))?["template"]
            }
            None => Some(setting).filter(|_| name == DEFAULT)?,
        };
        Some((name, source.as_str()?.to_owned()))
    };
    ensure!(
        find(DEFAULT).is_some(),
        "the model has no chat template, so it cannot read messages; use an instruct model, set \
         `chat_template` in `model.load`, or give `prompt` as text"
    );
    Ok([DEFAULT, TOOL_USE].into_iter().filter_map(find).collect())
}

/// Replaces `{% generation %}`, with which transformers marks replies, by a block that does
/// nothing. Line endings become `\n`, as in Jinja.
fn without_generation_tags(source: &str) -> String {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid")
    });
    TAG.replace_all(source, "${1}with${2}").replace("\r\n", "\n").replace('\r', "\n")
}

/// Gives a message's thinking both of the names that templates look for.
fn alias_reasoning(message: &mut Value) {
    if let Some(reasoning) = messages::reasoning(message).map(Value::from) {
        if message["thinking"].is_null() {
            message["thinking"] = reasoning.clone();
        }
        message["reasoning_content"] = reasoning;
    }
}
