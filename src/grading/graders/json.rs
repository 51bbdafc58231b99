//! The `json` grader: 1 if the text is JSON that fits any schema and equals any reference answer.

use anyhow::{Result, anyhow};
use jsonschema::Validator;
use serde_json::Value;

use crate::grading::{Grade, Grader, GraderInput, grade_each};
use crate::table::{Row, cell};

pub struct JsonGrader<'a> {
    /// The column with the expected value. Where the default column is null or absent, any value will do.
    pub answer_column: &'a str,
    /// Whether the user has named that column, which must then exist.
    pub is_column_required: bool,
    pub schema: Option<Validator>,
}

/// Compiles a JSON Schema. A `$ref` to a file or a URL is refused, since the cache key would not cover it.
pub fn compile_schema(schema: &Row) -> Result<Validator> {
    jsonschema::validator_for(&Value::Object(schema.clone()))
        .map_err(|error| anyhow!("this is not a valid JSON Schema: {error}"))
}

impl Grader for JsonGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        Ok(!self.is_column_required || !cell::required(row, self.answer_column)?.is_null())
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let Ok(value) = serde_json::from_str::<Value>(input.extracted.trim()) else {
                return Ok(Grade::from_correct(false));
            };
            let fits = self.schema.as_ref().is_none_or(|schema| schema.is_valid(&value));
            let expected = cell::optional(input.row, self.answer_column);
            let equals = expected.is_none_or(|expected| {
                *expected == value || canonical(parsed(expected)) == canonical(value)
            });
            Ok(Grade::from_correct(fits && equals))
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        serde_json::from_str(text.trim()).ok().map(canonical)
    }

    fn reports_correct(&self) -> bool {
        true
    }
}

/// Returns the value that `value` spells if it is text that holds JSON, and otherwise `value` itself.
fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

/// Spells `value` with sorted keys and with `1.0` as `1`, so that equal values have equal spellings.
pub(super) fn canonical(mut value: Value) -> String {
    fn drop_zero_decimals(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(drop_zero_decimals),
            Value::Object(map) => map.values_mut().for_each(drop_zero_decimals),
            Value::Number(number) if number.is_f64() => {
                let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
                if let Some(whole) = number.as_f64().filter(is_whole) {
                    *value = (whole as i64).into();
                }
            }
            _ => {}
        }
    }
    drop_zero_decimals(&mut value);
    value.sort_all_objects();
    value.to_string()
}
