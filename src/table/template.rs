//! Jinja templates and expressions over a row. A row's text is never itself read as a template.

use std::collections::HashSet;
use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value;

use super::{MOST_IN_A_ROW, Row};
use crate::text::suggest;

/// Instructions that one row may cost.
const FUEL: u64 = 1_000_000;
/// With the row around it, a stored value must stay within the 128 levels that JSON is read to.
const MOST_DEPTH: usize = 120;
/// The filter that is put before each comparison with a number.
const NUMBER: &str = "_number";

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default(),
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_filter(NUMBER, number);
    environment.set_formatter(|out, state, value| {
        if value.is_none() {
            return Err(refusal(
                "a null would be written as `None`; add `| default('', true)`".into(),
            ));
        }
        minijinja::escape_formatter(out, state, value)
    });
    environment
});

pub enum Template<'a> {
    Text(minijinja::Template<'a, 'a>),
    Expression(minijinja::Expression<'a, 'a>),
}

impl<'a> Template<'a> {
    /// Text with `{{ … }}` in it. A lone `{{ … }}` gives its value, of whatever type.
    pub fn new(source: &'a str) -> Result<Self> {
        match lone(source).map(|inner| jinja().compile_expression_owned(guarded(inner))) {
            Some(Ok(expression)) => Ok(Self::Expression(expression)),
            _ => Ok(Self::Text(jinja().template_from_str(source).map_err(plain)?)),
        }
    }

    /// An expression, with or without braces around it.
    pub fn expression(source: &'a str) -> Result<Self> {
        Ok(Self::Expression(
            jinja()
                .compile_expression_owned(guarded(lone(source.trim()).unwrap_or(source)))
                .map_err(plain)?,
        ))
    }

    pub fn value(&self, row: &Row) -> Result<Value> {
        Ok(serde_json::to_value(self.evaluate(row)?)?)
    }

    pub fn holds(&self, row: &Row) -> Result<bool> {
        Ok(self.evaluate(row)?.is_true())
    }

    /// The names that it reads.
    pub fn columns(&self) -> HashSet<String> {
        match self {
            Self::Text(template) => template.undeclared_variables(false),
            Self::Expression(expression) => expression.undeclared_variables(false),
        }
    }

    fn evaluate(&self, row: &Row) -> Result<minijinja::Value> {
        let result = match self {
            Self::Text(template) => render(template, row).map(minijinja::Value::from),
            Self::Expression(expression) => expression.eval(Serde(row)),
        };
        let error = match result
            .and_then(|value| inspect(&value, &mut { MOST_IN_A_ROW }, 0).map(|()| value))
        {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let is_known = |name: &String| {
            row.contains_key(name) || JINJA.globals().any(|(global, _)| global == name)
        };
        match self.columns().iter().filter(|name| !is_known(name)).min() {
            Some(name) if name == "len" => bail!("Jinja has no `len(x)`; write `x | length`"),
            Some(name) => bail!("there is no column `{name}`; {}", suggest(name, row.keys())),
            None => Err(plain(error)),
        }
    }
}

fn jinja<'a>() -> &'a Environment<'a> {
    &JINJA
}

fn too_large() -> minijinja::Error {
    refusal(format!("the template gives more than {} MB for one row", MOST_IN_A_ROW >> 20))
}

/// Keeps what is written to it, up to the limit on a row.
struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(MOST_IN_A_ROW - self.0.len())])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn render(template: &minijinja::Template, row: &Row) -> Result<String, minijinja::Error> {
    let mut text = Bounded(vec![]);
    match template.render_captured_to(Serde(row), &mut text) {
        Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_large()),
        result => result.map(|_| String::from_utf8_lossy(&text.0).into_owned()),
    }
}

/// Fails if part of `value` is undefined, or if it is too large or deep to store. A list may be made only as it is read.
fn inspect(
    value: &minijinja::Value,
    room: &mut usize,
    depth: usize,
) -> Result<(), minijinja::Error> {
    *room = room.checked_sub(value.as_str().map_or(2, str::len).max(2)).ok_or_else(too_large)?;
    if depth > MOST_DEPTH {
        return Err(refusal(format!(
            "the template gives values that are nested more than {MOST_DEPTH} deep"
        )));
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.try_for_each(|item| inspect(&item, room, depth + 1))
        }
        ValueKind::Map => {
            value.try_iter()?.try_for_each(|key| inspect(&value.get_item(&key)?, room, depth + 1))
        }
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        _ => Ok(()),
    }
}

/// minijinja puts all text above all numbers, so `score >= 0.7` would hold for `n/a` and for `"0.1"`.
fn guarded(expression: &str) -> String {
    let (mut guarded, mut quote, mut previous) = (String::new(), None, ' ');
    for (place, c) in expression.char_indices() {
        if quote.is_none() && "<>".contains(c) {
            let right = expression[place + 1..].trim_start_matches(['=', ' ', '-']);
            if right.starts_with(|c: char| c.is_ascii_digit()) {
                guarded += &format!("|{NUMBER} ");
            }
        } else if "'\"".contains(c) && previous != '\\' && quote.is_none_or(|open| open == c) {
            quote = quote.xor(Some(c));
        }
        guarded.push(c);
        previous = c;
    }
    guarded
}

fn number(value: minijinja::Value) -> Result<minijinja::Value, minijinja::Error> {
    if !matches!(value.kind(), ValueKind::String | ValueKind::None) {
        return Ok(value);
    }
    let spelt = value.as_str().and_then(|text| text.trim().parse::<f64>().ok());
    spelt.filter(|number| number.is_finite()).map(Into::into).ok_or_else(|| {
        refusal(format!(
            "{value:?} is compared with a number; correct it, or give it a value with \
             `| default(0, true)` if it is empty"
        ))
    })
}

fn refusal(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

fn lone(source: &str) -> Option<&str> {
    let inner = source.strip_prefix("{{")?.strip_suffix("}}")?;
    Some(inner.strip_prefix('-').unwrap_or(inner)).filter(|inner| !inner.contains("{{"))
}

/// The error without minijinja's name for the template, which means nothing to a user.
fn plain(error: minijinja::Error) -> anyhow::Error {
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            anyhow!("the template takes more than {FUEL} steps for one row")
        }
        (ErrorKind::InvalidOperation, Some(detail)) => anyhow!("{detail}"),
        (kind, Some(detail)) => anyhow!("{kind}: {detail}"),
        (kind, None) => anyhow!("{kind}"),
    }
}

/// A value of any shape, in which every text is a template.
pub enum Shape<'a> {
    Text(Template<'a>),
    List(Vec<Self>),
    Map(Vec<(&'a String, Self)>),
    Constant(&'a Value),
}

impl<'a> Shape<'a> {
    pub fn new(value: &'a Value) -> Result<Self> {
        Ok(match value {
            Value::String(text) => Self::Text(Template::new(text)?),
            Value::Array(items) => Self::List(items.iter().map(Self::new).collect::<Result<_>>()?),
            Value::Object(map) => Self::Map(
                map.iter().map(|(key, item)| Ok((key, Self::new(item)?))).collect::<Result<_>>()?,
            ),
            constant => Self::Constant(constant),
        })
    }

    pub fn value(&self, row: &Row) -> Result<Value> {
        match self {
            Self::Text(template) => template.value(row),
            Self::List(items) => items.iter().map(|item| item.value(row)).collect(),
            Self::Map(map) => map.iter().map(|(key, item)| Ok((*key, item.value(row)?))).collect(),
            Self::Constant(value) => Ok((*value).clone()),
        }
    }
}
