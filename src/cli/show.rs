use std::io::{BufWriter, Write};

use anyhow::Result;

use super::display;
use super::failure::Failure;
use super::project::{Project, Stored, stored};
use crate::engine::{Engine, Kind, Options};
use crate::table::Table;
use crate::table::export::{write_csv, write_jsonl};
use crate::text::{counted, one};

const USUAL_ROWS: usize = 20;

/// Print a result from the cache: a table's rows, or a model's metrics and logs
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// STAGE, or STAGE.OUTPUT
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
    let engine = Engine::new(&workflow, &store, &(), Options::default());
    let Stored { output, outcome, record, .. } = stored(&workflow, &engine, &stage)?;
    let (artifact, mut out) = (&record.outputs[&output], BufWriter::new(std::io::stdout()));
    if format != Format::Table {
        let table = engine.table(&stage, artifact).map_err(|error| {
            Failure::Usage(format!("{error}; its log is `{}.log`", outcome.name))
        })?;
        let rows = table.rows()?.take(limit.unwrap_or(usize::MAX));
        if format == Format::Csv {
            return Ok(write_csv(&Vec::from_iter(table.columns()?), rows, out)?);
        }
        return Ok(write_jsonl(rows, out)?);
    }

    let limit = limit.unwrap_or(USUAL_ROWS);
    if artifact.kind == Kind::TABLE.0 {
        print_rows(&mut out, &engine.table(&stage, artifact)?, limit, false)?;
    } else {
        writeln!(
            out,
            "{stage} is {}, in {}",
            one(&artifact.kind),
            outcome.outputs[&output].display()
        )?;
        for (name, artifact) in
            record.outputs.iter().filter(|(_, artifact)| artifact.kind == Kind::TABLE.0)
        {
            let table = engine.table(&format!("{}.{name}", outcome.name), artifact)?;
            writeln!(out, "\n{}", table.name)?;
            print_rows(&mut out, &table, limit, true)?;
        }
    }
    let (figures, width) = (
        display::metrics(&outcome.metrics),
        outcome.metrics.keys().map(String::len).max().unwrap_or(0),
    );
    if outcome.metrics.keys().any(|name| name != "rows")
        && workflow
            .steps
            .iter()
            .all(|step| step.name != outcome.name || !step.outputs[0].is_summary)
    {
        writeln!(out)?;
        figures.iter().try_for_each(|(name, value)| writeln!(out, "{name:width$}  {value}"))?;
    }
    outcome
        .notes
        .iter()
        .try_for_each(|note| writeln!(out, "note: {}", display::printable(note)))?;
    Ok(out.flush()?)
}

/// The first rows, or with `spread` rows that are evenly spaced from the first to the last.
fn print_rows(out: &mut impl Write, table: &Table, limit: usize, spread: bool) -> Result<()> {
    let total = table.count()?;
    let shown = limit.min(total);
    let places = Vec::from_iter(
        (0..shown)
            .map(|index| if spread { index * (total - 1) / (shown - 1).max(1) } else { index }),
    );
    let rows = table
        .rows()?
        .enumerate()
        .filter(|(index, _)| places.binary_search(index).is_ok())
        .take(shown);
    if shown > 0 {
        writeln!(
            out,
            "{}",
            display::table(&rows.map(|(_, row)| row).collect::<Result<Vec<_>>>()?)
        )?;
    }
    let part = if shown < total { format!("{shown} of ") } else { String::new() };
    let more = if shown < total { "; --limit N or --format jsonl gives more" } else { "" };
    Ok(writeln!(out, "{part}{}{more}", counted(total, "row"))?)
}
