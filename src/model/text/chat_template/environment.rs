//! Sets up minijinja to behave as the Jinja environment in which transformers renders templates.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::json::{JsonStyle, float_repr};

/// This is far more instructions than a conversation takes, and few enough to end a runaway loop
/// quickly.
const MAX_INSTRUCTIONS: u64 = 5_000_000;
const MAX_INDENT: usize = 16;

/// Returns an environment without templates, in which it is always midnight on `date`.
pub fn new_environment(date: NaiveDate) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment
        .add_function("raise_exception", |message: String| Err::<(), _>(template_error(message)));
    environment.add_function("strftime_now", move |format: &str| strftime(date, format));
    environment.add_filter("tojson", tojson);
    use_python_types(&mut environment);
    Ok(environment)
}

/// Makes tests of a value's type, and the spelling of floats, the same as in Python.
fn use_python_types(environment: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String, Undefined};
    let type_tests: [(&str, &[ValueKind]); 3] = [
        ("iterable", &[String, Seq, Map, Iterable, Undefined]),
        ("sequence", &[String, Seq, Map, Undefined]),
        ("number", &[Number, Bool]),
    ];
    for (name, kinds) in type_tests {
        environment.add_test(name, move |value: &Value| kinds.contains(&value.kind()));
    }
    environment.add_filter("string", python_str);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
}

fn python_str(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    match f64::try_from(value.clone()) {
        Ok(number) if is_float => float_repr(number),
        _ => value.to_string(),
    }
}

fn template_error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime(date: NaiveDate, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", date.and_time(NaiveTime::MIN).format(format))
        .map_err(|_| template_error(format!("`{format}` is not a format for a date")))?;
    Ok(text)
}

fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let style = JsonStyle {
        ensure_ascii: ensure_ascii.or(options.get("ensure_ascii")?) == Some(true),
        indent,
        separators: separators.and_then(|pair| <[String; 2]>::try_from(pair).ok()).map(Into::into),
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
    };
    Ok(style.dumps(&serde_json::to_value(value).map_err(template_error)?))
}
