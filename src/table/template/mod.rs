//! Evaluates Jinja templates and expressions over a row. A row's own text is never read as a template.

mod comparisons;
mod context;
mod limits;
mod names;
mod nested;
mod nulls;
mod regex_filters;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, Serde};
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value;

pub use self::comparisons::has_comparison;
use self::comparisons::{add_comparison_filters, guard_comparisons};
use self::context::context_of;
use self::limits::{MAX_INSTRUCTIONS, any_part, check_storable, render_within_limit};
use self::names::check_names;
pub use self::nested::NestedTemplate;
pub use self::nulls::may_stringify_null;
use self::nulls::{add_null_guards, guard_concatenations};
use self::regex_filters::{regex_findall, regex_replace, regex_search};
use self::tokens::{Token, expression_tokens, insert_filters, template_tokens};
use super::Row;
use crate::text::{shorten, suggest};

/// The name under which a text template is kept in its environment.
const TEMPLATE_NAME: &str = "<template>";

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = strict_environment();
    environment.set_syntax(
        SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default(),
    );
    add_null_guards(&mut environment);
    add_comparison_filters(&mut environment);
    environment.add_filter("regex_search", regex_search);
    environment.add_filter("regex_findall", regex_findall);
    environment.add_filter("regex_replace", regex_replace);
    environment.add_filter("fromjson", fromjson);
    environment.add_filter("tojson", limits::tojson);
    environment
});

/// A compiled Jinja template or expression, whose variables are the columns of a row.
pub enum Template<'a> {
    /// A template, which always gives text. minijinja lets only an environment own a template's source.
    Text(Box<Environment<'static>>),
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
        Self::compile_text(source).map_err(to_user_error)
    }

    /// Compiles an expression, with or without braces around it.
    pub fn expression(source: &'a str) -> Result<Self> {
        let expression = strip_braces(source.trim()).unwrap_or(source);
        Self::compile_expression(expression).map_err(to_user_error)
    }

    fn compile_text(source: &str) -> Result<Self, minijinja::Error> {
        let mut environment = Box::new(JINJA.clone());
        environment.add_template_owned(TEMPLATE_NAME, source.to_owned())?;
        let tokens = template_tokens(source);
        check_names(&tokens)?;
        if let Some(guarded) = with_guards(source, &tokens) {
            environment.add_template_owned(TEMPLATE_NAME, guarded)?;
        }
        Ok(Self::Text(environment))
    }

    fn compile_expression(source: &str) -> Result<Self, minijinja::Error> {
        let compile = |source: &str| jinja().compile_expression_owned(source.to_owned());
        let mut expression = compile(source)?;
        let tokens = expression_tokens(source);
        check_names(&tokens)?;
        if let Some(guarded) = with_guards(source, &tokens) {
            expression = compile(&guarded)?;
        }
        Ok(Self::Expression(expression))
    }

    /// Returns the value for `row`. NaN and infinity become null, since JSON has neither.
    pub fn evaluate(&self, row: &Row) -> Result<Value> {
        Ok(serde_json::to_value(self.run(row)?)?)
    }

    /// Returns the value for `row`, and fails if it is or holds NaN or infinity.
    pub fn finite_value(&self, row: &Row) -> Result<Value> {
        let value = self.run(row)?;
        let is_not_finite = |part: &minijinja::Value| {
            f64::try_from(part.clone()).is_ok_and(|number| !number.is_finite())
        };
        ensure!(
            !any_part(&value, &is_not_finite),
            "it gives {}, and must give a finite number; look for a division by zero",
            shorten(&value.to_string(), 60)
        );
        Ok(serde_json::to_value(value)?)
    }

    /// Returns whether the value for `row` is true by Jinja's rules.
    pub fn is_true_for(&self, row: &Row) -> Result<bool> {
        Ok(self.run(row)?.is_true())
    }

    /// Returns the variables that the template reads, which include any of Jinja's global functions.
    pub fn columns(&self) -> HashSet<String> {
        match self {
            Self::Text(environment) => environment
                .get_template(TEMPLATE_NAME)
                .map(|template| template.undeclared_variables(false))
                .unwrap_or_default(),
            Self::Expression(expression) => expression.undeclared_variables(false),
        }
    }

    fn run(&self, row: &Row) -> Result<minijinja::Value> {
        let result = match self {
            Self::Text(environment) => environment
                .get_template(TEMPLATE_NAME)
                .and_then(|template| render_within_limit(&template, row))
                .map(minijinja::Value::from),
            Self::Expression(expression) => expression.eval(context_of(row)),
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
            None if error.kind() == ErrorKind::UndefinedError => bail!(
                "a value is undefined, such as a key that this row's map lacks; add `| default(…)` after it"
            ),
            None => Err(to_user_error(error)),
        }
    }
}

/// Rewrites `source` with the guards on nulls and on comparisons. Returns `None` if it needs none.
fn with_guards(source: &str, tokens: &[Token]) -> Option<String> {
    insert_filters(source, [guard_concatenations(tokens), guard_comparisons(tokens)].concat())
}

/// Returns an environment in which an undefined value is an error, and work is limited.
fn strict_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment
}

/// The filter `fromjson`. Text that is not JSON gives `fallback`, if there is one. A value that is not
/// text passes through, because the CSV reader parses a column of JSON by itself.
fn fromjson(
    value: minijinja::Value,
    fallback: Rest<minijinja::Value>,
) -> Result<minijinja::Value, minijinja::Error> {
    let Some(text) = value.as_str() else { return Ok(value) };
    match serde_json::from_str::<Value>(text) {
        Ok(parsed) => Ok(Serde(parsed).into()),
        Err(error) => fallback.first().cloned().ok_or_else(|| {
            jinja_error(format!(
                "{:?} is not JSON ({error}); `fromjson(none)` gives a null for such text",
                shorten(text, 60)
            ))
        }),
    }
}

/// Python's `list.index`, which lm-eval's task templates use and minijinja lacks.
fn list_index(
    list: &minijinja::Value,
    wanted: &minijinja::Value,
) -> Result<minijinja::Value, minijinja::Error> {
    let position = list.try_iter()?.position(|item| item == *wanted);
    position.map(Into::into).ok_or_else(|| {
        jinja_error(format!(
            "{:?} is not in the list {}",
            shorten(&wanted.to_string(), 60),
            shorten(&list.to_string(), 60)
        ))
    })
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
