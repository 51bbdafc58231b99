use std::io::{BufWriter, Write};

use anyhow::Result;
use indexmap::IndexSet;

use super::display;
use super::failure::Failure;
use super::progress::Warnings;
use super::project::Project;
use super::stored::{Stored, all_stored};
use crate::engine::{ArtifactKind, Engine, Workflow};
use crate::pipeline::reference::Reference;
use crate::report::format;
use crate::table::export::{write_csv, write_jsonl};
use crate::table::{Row, Table, cell};
use crate::text::{counted, with_article};

const USUAL_ROWS: usize = 20;

/// Print a result from the cache: a table's rows, or a model's metrics and logs
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// STAGE or STAGE.OUTPUT, with @AXIS=VALUE for some arms only. Several results are shown side by side
    stage: String,
    /// How to print a table
    #[arg(long, default_value = "table")]
    format: Format,
    /// The most rows to print [default: 20 as a table, and otherwise all]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Jsonl,
    Csv,
}

pub fn show(Arguments { project, stage, format, limit }: Arguments) -> Result<(), Failure> {
    let (workflow, store) = (project.workflow()?, project.store()?);
    let engine = Engine::new(&workflow, &store, &Warnings, project.options());
    let found = all_stored(&workflow, &engine, &stage)?;
    let named = workflow.select(&Reference::parse(&stage)).map_err(Failure::Usage)?.len();
    if found.len() < named {
        let missing = named - found.len();
        writeln!(
            std::io::stderr(),
            "{missing} of {named} have no up-to-date result, and are left out"
        )?;
    }
    let has_several_stages = found.iter().any(|one| {
        workflow.stages[one.step].stage.name != workflow.stages[found[0].step].stage.name
    });
    // What tells one result from the others.
    let heading = |one: &Stored| {
        let stage = &workflow.stages[one.step].stage;
        let name = has_several_stages.then(|| ("stage".to_owned(), stage.name.as_str().into()));
        Row::from_iter(name.into_iter().chain(stage.arm.columns()).filter(|_| named > 1))
    };
    let mut out = BufWriter::new(std::io::stdout());
    if format != Format::Table {
        let tables = found.iter().map(|one| {
            let table = engine.table(&one.outcome.name, &one.record.outputs[&one.output]);
            let log = format!("{}.log", workflow.stages[one.step].stage.name);
            let hint = if one.record.outputs.contains_key("log") {
                format!("; its log is `{log}`")
            } else {
                String::new()
            };
            Ok((heading(one), table.map_err(|error| Failure::Usage(format!("{error}{hint}")))?))
        });
        let tables = tables.collect::<Result<Vec<_>, Failure>>()?;
        return Ok(print_data(out, &tables, format, limit.unwrap_or(usize::MAX))?);
    }
    if named > 1 {
        let rows = found
            .iter()
            .map(|one| cell::with(&heading(one), format::row(&one.outcome.metrics).into()));
        writeln!(out, "{}", display::table(&rows.collect::<Result<Vec<_>>>()?))?;
        writeln!(
            out,
            "{}; name one for its rows, such as {}",
            counted(found.len(), "result"),
            found[0].outcome.name
        )?;
    } else {
        print_result(&mut out, &workflow, &engine, &found[0], limit.unwrap_or(USUAL_ROWS))?;
    }
    Ok(out.flush()?)
}

/// The tables end to end, each row after its table's heading.
fn print_data(
    out: impl Write,
    tables: &[(Row, Table)],
    format: Format,
    limit: usize,
) -> Result<()> {
    let rows =
        tables.iter().flat_map(|(heading, table)| -> Box<dyn Iterator<Item = Result<Row>>> {
            match table.rows() {
                Ok(rows) => Box::new(rows.map(|row| cell::with(heading, row?.into()))),
                Err(error) => Box::new([Err(error)].into_iter()),
            }
        });
    if format == Format::Jsonl {
        return write_jsonl(rows.take(limit), out);
    }
    let mut columns = IndexSet::<String>::from_iter(
        tables.iter().flat_map(|(heading, _)| heading.keys().cloned()),
    );
    tables.iter().try_for_each(|(_, table)| table.columns().map(|own| columns.extend(own)))?;
    write_csv(&Vec::from_iter(columns), rows.take(limit), out)
}

fn print_result(
    out: &mut impl Write,
    workflow: &Workflow,
    engine: &Engine,
    stored: &Stored,
    limit: usize,
) -> Result<()> {
    let Stored { step, output, outcome, record } = stored;
    let (step, artifact) = (&workflow.stages[*step], &record.outputs[output]);
    if artifact.kind == ArtifactKind::TABLE.0 {
        print_rows(out, &engine.table(&step.name, artifact)?, limit, false)?;
    } else {
        let (kind, path) = (with_article(&artifact.kind), outcome.outputs[output].display());
        writeln!(out, "{} is {kind}, in {path}", step.name)?;
        for (name, artifact) in
            record.outputs.iter().filter(|(_, artifact)| artifact.kind == ArtifactKind::TABLE.0)
        {
            let table =
                engine.table(&format!("{}.{name}{}", step.stage.name, step.stage.arm), artifact)?;
            writeln!(out, "\n{}", table.name)?;
            print_rows(out, &table, limit, true)?;
        }
    }
    if outcome.metrics.keys().any(|name| name != "rows") && !step.outputs[0].is_summary {
        writeln!(out, "\n{}", display::pairs(format::metrics(&outcome.metrics)))?;
    }
    Ok(outcome
        .notes
        .iter()
        .try_for_each(|note| writeln!(out, "note: {}", display::printable(note)))?)
}

/// The first rows, or with `spread` rows that are evenly spaced from the first to the last.
fn print_rows(out: &mut impl Write, table: &Table, limit: usize, spread: bool) -> Result<()> {
    let total = table.count()?;
    let shown = limit.min(total);
    let rows = if spread {
        table.spread(limit)?
    } else {
        table.rows()?.take(limit).collect::<Result<_>>()?
    };
    if shown > 0 {
        writeln!(out, "{}", display::table(&rows))?;
    }
    let part = if shown < total { format!("{shown} of ") } else { String::new() };
    let more = if shown < total { "; --limit N or --format jsonl gives more" } else { "" };
    Ok(writeln!(out, "{part}{}{more}", counted(total, "row"))?)
}
