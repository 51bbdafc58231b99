//! Writes the Modelfile with which Ollama imports a GGUF file.
//!
//! Ollama's templates are Go's. The text between the messages is found by rendering the model's own
//! template around markers, so the result has no tools.

use anyhow::{Context, Result};
use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::model::text::chat_template::MARKER;
use crate::model::text::prompt::{Chat, Prompt};
use crate::model::text::tokenizer::Tokenizer;

/// With `is_plain`, or without a chat template, the prompt reaches the model as it is.
pub fn modelfile(gguf_name: &str, tokenizer: &Tokenizer, is_plain: bool) -> Result<String> {
    let template = if is_plain || !tokenizer.has_chat_template() {
        "{{ .Prompt }}".to_owned()
    } else {
        go_template(tokenizer).context("the chat template cannot be written for Ollama")?
    };
    let mut text = format!(
        "FROM {}\nTEMPLATE \"\"\"{template}\"\"\"\n",
        Value::from(format!("./{gguf_name}"))
    );
    for token in IndexSet::<&u32>::from_iter(&tokenizer.chat_eos_tokens) {
        text += &format!("PARAMETER stop {}\n", Value::from(tokenizer.decode(&[*token])?));
    }
    // Ollama's default penalty would push a model away from what it was taught to repeat.
    Ok(text + "PARAMETER repeat_penalty 1\n")
}

fn go_template(tokenizer: &Tokenizer) -> Result<String> {
    let [before_user, before_reply, before_next_user, before_last_reply] =
        texts_around(tokenizer, ["user", "assistant", "user"])?;
    // A template that takes no system prompt gets it at the start of the first message.
    let [before_system, after_system, _] = texts_around(tokenizer, ["system", "user"])
        .unwrap_or_else(|_| [before_user.clone(), literal("\n\n"), String::new()]);
    let lines = [
        r#"{{- $previous := "start" }}"#.to_owned(),
        "{{- range .Messages }}".to_owned(),
        format!(r#"{{{{- if and (eq $previous "start") (eq .Role "system") }}}}{before_system}"#),
        "{{- else }}".to_owned(),
        format!(r#"{{{{- if eq $previous "start" }}}}{before_user}"#),
        format!(r#"{{{{- else if eq $previous "system" }}}}{after_system}"#),
        format!(r#"{{{{- else if ne .Role "assistant" }}}}{before_next_user}"#),
        format!(r#"{{{{- end }}}}{{{{ if eq .Role "assistant" }}}}{before_reply}{{{{ end }}}}"#),
        "{{- end }}{{ .Content }}".to_owned(),
        r#"{{- if or (eq $previous "start") (ne .Role "system") }}{{ $previous = .Role }}{{ end }}"#.to_owned(),
        format!(
            r#"{{{{- end }}}}{{{{ if ne $previous "assistant" }}}}{before_last_reply}{{{{ end }}}}"#
        ),
    ];
    Ok(lines.join("\n"))
}

/// Returns, as Go, the text before each message of a conversation with these roles, and after the last.
fn texts_around<const ROLES: usize, const TEXTS: usize>(
    tokenizer: &Tokenizer,
    roles: [&str; ROLES],
) -> Result<[String; TEXTS]> {
    let chat =
        Chat::new(roles.iter().map(|role| json!({"role": role, "content": MARKER})).collect());
    let mut text = tokenizer.chat_template()?.render(chat.clone(), true)?;
    // Ollama adds the start token itself.
    if let Some(bos) = tokenizer.added_bos_token()?
        && tokenizer.encode_prompt(&Prompt::Chat(chat))?.first() == Some(&bos)
    {
        text = text.replacen(&tokenizer.decode(&[bos])?, "", 1);
    }
    let texts: Vec<String> = text.split(MARKER).map(literal).collect();
    texts.try_into().ok().context("it does not write each message once")
}

/// Returns an action that prints `text`. Go reads JSON's escapes.
fn literal(text: &str) -> String {
    format!("{{{{ {} }}}}", Value::from(text))
}
