//! Renders a model's Jinja chat template in the same way as transformers does.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Value, json};

/// This is far more instructions than a conversation takes, and few enough to end a runaway loop
/// quickly.
const MAX_INSTRUCTIONS: u64 = 5_000_000;

/// A compiled chat template, with the functions and variables that transformers gives to one.
pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn new(source: String, bos: Option<&str>, eos: Option<&str>) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_filter("tojson", to_python_json);
        environment.add_global("bos_token", bos.unwrap_or_default().to_owned());
        environment.add_global("eos_token", eos.unwrap_or_default().to_owned());
        environment
            .add_template_owned("chat", source)
            .context("the model's chat template is not valid")?;
        Ok(Self(environment))
    }

    /// Renders `messages` as text. With `add_generation_prompt`, the text ends where the
    /// assistant's next turn begins.
    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        let context = json!({"messages": messages, "add_generation_prompt": add_generation_prompt});
        let text = self.0.get_template("chat")?.render(Serde(&context));
        text.context("the model's chat template refused these messages")
    }
}

/// Implements the `tojson` filter with the spacing of Python's `json.dumps`, which the model was
/// trained on.
fn to_python_json(
    value: &minijinja::Value,
    options: minijinja::value::Kwargs,
) -> Result<String, Error> {
    let mut text = vec![];
    let result = match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = " ".repeat(indent.min(16));
            let formatter = serde_json::ser::PrettyFormatter::with_indent(indent.as_bytes());
            value.serialize(&mut Serializer::with_formatter(&mut text, formatter))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut text, PythonJsonFormatter)),
    };
    result.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// A formatter that writes JSON on one line, with a space after each comma and colon.
struct PythonJsonFormatter;

impl Formatter for PythonJsonFormatter {
    fn begin_array_value<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
    ) -> std::io::Result<()> {
        out.write_all(b": ")
    }
}
