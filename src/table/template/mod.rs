//! Evaluates Jinja templates and expressions over a row. A row's own text is never read as a template.

mod comparisons;
mod limits;
mod nested;

use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value;

use self::comparisons::{TO_NUMBER_FILTER, coerce_numeric_comparisons, to_number};
use self::limits::{MAX_INSTRUCTIONS, check_storable, render_within_limit};
pub use self::nested::NestedTemplate;
use super::Row;
use crate::text::suggest;

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default(),
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.add_filter(TO_NUMBER_FILTER, to_number);
    environment.set_formatter(|out, state, value| {
        if value.is_none() {
            return Err(jinja_error(
                "a null would be written as `None`; add `| default('', true)`".into(),
            ));
        }
        minijinja::escape_formatter(out, state, value)
    });
    environment
});

/// A compiled Jinja template or expression, whose variables are the columns of a row.
pub enum Template<'a> {
    /// A template, which always gives text.
    Text(minijinja::Template<'a, 'a>),
    /// An expression, which may give a value of any type.
    Expression(minijinja::Expression<'a, 'a>),
}

impl<'a> Template<'a> {
    /// Compiles text with `{{ … }}` in it. If the whole of `source` is one `{{ … }}`, it is compiled
    /// as an expression, so that its value keeps its type.
    pub fn new(source: &'a str) -> Result<Self> {
        if let Some(expression) = strip_braces(source)
            && let Ok(template) = Self::compile_expression(expression)
        {
            return Ok(template);
        }
        Ok(Self::Text(jinja().template_from_str(source).map_err(to_user_error)?))
    }

    /// Compiles an expression, with or without braces around it.
    pub fn expression(source: &'a str) -> Result<Self> {
        let expression = strip_braces(source.trim()).unwrap_or(source);
        Self::compile_expression(expression).map_err(to_user_error)
    }

    fn compile_expression(expression: &str) -> Result<Self, minijinja::Error> {
        let expression = coerce_numeric_comparisons(expression);
        jinja().compile_expression_owned(expression).map(Self::Expression)
    }

    pub fn evaluate(&self, row: &Row) -> Result<Value> {
        Ok(serde_json::to_value(self.run(row)?)?)
    }

    /// Returns whether the value for `row` is true by Jinja's rules.
    pub fn is_true_for(&self, row: &Row) -> Result<bool> {
        Ok(self.run(row)?.is_true())
    }

    /// Returns the variables that the template reads, which include any of Jinja's global functions.
    pub fn columns(&self) -> HashSet<String> {
        match self {
            Self::Text(template) => template.undeclared_variables(false),
            Self::Expression(expression) => expression.undeclared_variables(false),
        }
    }

    fn run(&self, row: &Row) -> Result<minijinja::Value> {
        let result = match self {
            Self::Text(template) => render_within_limit(template, row).map(minijinja::Value::from),
            Self::Expression(expression) => expression.eval(Serde(row)),
        };
        let error = match result.and_then(|value| check_storable(&value).map(|()| value)) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        // A missing column is the likeliest cause, and makes a better message than minijinja's.
        let is_defined = |name: &String| {
            row.contains_key(name) || JINJA.globals().any(|(global, _)| global == name)
        };
        match self.columns().iter().filter(|name| !is_defined(name)).min() {
            Some(name) if name == "len" => bail!("Jinja has no `len(x)`; write `x | length`"),
            Some(name) => bail!("there is no column `{name}`; {}", suggest(name, row.keys())),
            None => Err(to_user_error(error)),
        }
    }
}

/// Returns the shared environment, with its lifetime shortened to that of a template's source.
fn jinja<'a>() -> &'a Environment<'a> {
    &JINJA
}

/// Returns the expression inside `source`, if `source` is a single `{{ … }}`.
fn strip_braces(source: &str) -> Option<&str> {
    let inner = source.strip_prefix("{{")?.strip_suffix("}}")?;
    Some(inner.strip_prefix('-').unwrap_or(inner)).filter(|inner| !inner.contains("{{"))
}

/// Makes an error that `to_user_error` shows as `message` alone.
fn jinja_error(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

/// Rewords an error without minijinja's name for the template, which means nothing to a user.
fn to_user_error(error: minijinja::Error) -> anyhow::Error {
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            anyhow!("the template takes more than {MAX_INSTRUCTIONS} steps for one row")
        }
        (ErrorKind::InvalidOperation, Some(detail)) => anyhow!("{detail}"),
        (kind, Some(detail)) => anyhow!("{kind}: {detail}"),
        (kind, None) => anyhow!("{kind}"),
    }
}
