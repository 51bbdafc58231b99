use std::io::Write;

use serde_json::{Value, json};

use super::display;
use super::failure::Failure;
use crate::engine::{Arity, EXECUTION_ONLY, OperatorDefinition};
use crate::ops::REGISTRY;
use crate::pipeline::schema;
use crate::table::{Row, cell, to_row};
use crate::text::suggest;

/// List the operators, or describe one with its inputs, outputs, parameters and defaults
#[derive(clap::Args)]
pub struct Arguments {
    /// Such as train.sft
    op: Option<String>,
    /// Print the whole reference as Markdown
    #[arg(long, conflicts_with = "op")]
    markdown: bool,
}

pub fn ops(Arguments { op, markdown }: Arguments) -> Result<(), Failure> {
    let mut out = std::io::stdout();
    if markdown {
        writeln!(
            out,
            "# Operators\n\nThis page is the output of `tunegraph ops --markdown`. \
                 One item may stand for a list of it."
        )?;
        for definition in REGISTRY.iter() {
            writeln!(out, "\n## {}\n\n{}\n", definition.spec.name, description(definition))?;
            ports(definition).iter().try_for_each(|line| writeln!(out, "- {line}"))?;
            writeln!(out, "\n| Parameter | Default | Takes | Meaning |\n|---|---|---|---|")?;
            for row in parameters(definition.schema(), "")? {
                let [name, default, takes, meaning] = ["parameter", "default", "takes", "meaning"]
                    .map(|column| cell::display(&row[column]));
                let default = if ["", "required"].contains(&&*default) {
                    default.to_string()
                } else {
                    format!("`{default}`")
                };
                writeln!(out, "| `{name}` | {default} | {takes} | {meaning} |")?;
            }
        }
        return Ok(());
    }
    let Some(op) = op else {
        for definition in REGISTRY.iter() {
            let description = description(definition);
            writeln!(
                out,
                "{:22}{}",
                definition.spec.name,
                description
                    .split(". ")
                    .next()
                    .and_then(|first| first.lines().next())
                    .unwrap_or_default()
                    .trim_end_matches('.')
            )?;
        }
        return Ok(writeln!(out, "\n`tunegraph ops OP` describes one.")?);
    };
    let definition =
        REGISTRY.iter().find(|definition| definition.spec.name == op).ok_or_else(|| {
            Failure::Usage(format!(
                "there is no operator `{op}`; {}",
                suggest(&op, REGISTRY.iter().map(|definition| definition.spec.name))
            ))
        })?;
    let table = display::table(&parameters(definition.schema(), "")?);
    Ok(writeln!(
        out,
        "{op}\n\n{}\n\n{}\n\n{table}",
        description(definition),
        ports(definition).join("\n")
    )?)
}

fn description(definition: &OperatorDefinition) -> String {
    cell::display(&definition.schema()["description"]).into_owned()
}

fn ports(definition: &OperatorDefinition) -> [String; 2] {
    let inputs = definition.spec.inputs.iter().map(|input| match input.arity {
        Arity::One => format!("`{}` ({})", input.name, input.kinds()),
        Arity::Optional => format!("`{}` ({}, optional)", input.name, input.kinds()),
        Arity::List => format!("`{}` (one or more {}s)", input.name, input.kind.0),
    });
    let outputs = definition
        .spec
        .outputs
        .iter()
        .map(|output| format!("`{}` ({})", output.name, output.kind.0));
    let line = |title: &str, ports: Vec<String>, otherwise: &str| {
        format!(
            "{title}: {}",
            if ports.is_empty() { otherwise.to_owned() } else { ports.join(", ") }
        )
    };
    [
        line("Inputs", inputs.collect(), "none"),
        line("Outputs", outputs.collect(), "as its parameters name them"),
    ]
}

fn parameters(schema: &Value, prefix: &str) -> anyhow::Result<Vec<Row>> {
    let mut rows = vec![];
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let nested = schema::nested(property);
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|required| required.contains(&name.as_str().into()));
        let default = match &property["default"] {
            _ if is_required => "required".to_owned(),
            Value::Array(items) if items.is_empty() => String::new(),
            Value::Object(_) => String::new(),
            value => cell::display(value).replace('"', "").replace(',', ", "),
        };
        let mut meaning = cell::display(&property["description"]).replace('\n', " ");
        if property.get(EXECUTION_ONLY).is_some() {
            meaning += " It is not itself in the cache key.";
        }
        rows.push(to_row(json!({
            "parameter": format!("{prefix}{name}"),
            "default": default,
            "takes": schema::describe(property),
            "meaning": meaning,
        }))?);
        if let Some(nested) = nested {
            rows.extend(parameters(
                nested,
                &format!(
                    "{prefix}{name}{}.",
                    if property.get("items").is_some() { ".N" } else { "" }
                ),
            )?);
        }
    }
    Ok(rows)
}
