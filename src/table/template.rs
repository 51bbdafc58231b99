//! Jinja templates and expressions over a row. A row's text is never itself read as a template.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value;

use super::Row;
use crate::text::suggest;

/// Instructions that one row may cost.
const FUEL: u64 = 1_000_000;

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default(),
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment
});

pub enum Template<'a> {
    Text(minijinja::Template<'a, 'a>),
    Expression(minijinja::Expression<'a, 'a>),
}

impl<'a> Template<'a> {
    /// Text with `{{ … }}` in it. A lone `{{ … }}` gives its value, of whatever type.
    pub fn new(source: &'a str) -> Result<Self> {
        match lone(source).map(|inner| jinja().compile_expression(inner)) {
            Some(Ok(expression)) => Ok(Self::Expression(expression)),
            _ => Ok(Self::Text(jinja().template_from_str(source).map_err(plain)?)),
        }
    }

    /// An expression, with or without braces around it.
    pub fn expression(source: &'a str) -> Result<Self> {
        Ok(Self::Expression(
            jinja().compile_expression(lone(source.trim()).unwrap_or(source)).map_err(plain)?,
        ))
    }

    pub fn value(&self, row: &Row) -> Result<Value> {
        Ok(serde_json::to_value(self.evaluate(row)?)?)
    }

    pub fn holds(&self, row: &Row) -> Result<bool> {
        Ok(self.evaluate(row)?.is_true())
    }

    fn evaluate(&self, row: &Row) -> Result<minijinja::Value> {
        let result = match self {
            Self::Text(template) => template.render(Serde(row)).map(minijinja::Value::from),
            Self::Expression(expression) => expression.eval(Serde(row)),
        };
        let error = match result {
            Ok(value) if !value.is_undefined() => return Ok(value),
            Ok(_) => minijinja::Error::from(ErrorKind::UndefinedError),
            Err(error) => error,
        };
        let read = match self {
            Self::Text(template) => template.undeclared_variables(false),
            Self::Expression(expression) => expression.undeclared_variables(false),
        };
        let is_known = |name: &String| {
            row.contains_key(name) || JINJA.globals().any(|(global, _)| global == name)
        };
        match read.iter().filter(|name| !is_known(name)).min() {
            Some(name) => bail!("there is no column `{name}`; {}", suggest(name, row.keys())),
            None => Err(plain(error)),
        }
    }
}

fn jinja<'a>() -> &'a Environment<'a> {
    &JINJA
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
        (kind, Some(detail)) => anyhow!("{kind}: {detail}"),
        (kind, None) => anyhow!("{kind}"),
    }
}
