//! `tunegraph show` prints a stage's cached result.

mod selection;
mod sequences;

use std::io::{BufWriter, Write};

use anyhow::{Context, Result};

use self::selection::{LabelledTable, RowCounts, Selection};
use crate::cli::args::PipelineArgs;
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::stored_output::StoredOutput;
use crate::cli::terminal;
use crate::engine::{ArtifactKind, Engine, Workflow};
use crate::pipeline::reference::StageRef;
use crate::report::classification::{self, ClassificationSummary, without_class_metrics};
use crate::report::format;
use crate::table::export::{write_csv, write_jsonl};
use crate::table::{Row, Table, cell};
use crate::text::{counted, with_article};

/// `--format table` prints this many rows unless `--limit` is given.
const DEFAULT_ROW_LIMIT: usize = 20;

/// Print a stage's cached result: a table's rows, or a model's metrics and logs
///
/// The result must be up to date, so pass the same --set or --locked as for the run. Of a stage that is
/// training now, the log so far is printed.
#[derive(clap::Args)]
pub struct ShowArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The result to print, as STAGE or STAGE.OUTPUT. Add @AXIS=VALUE to select arms of a matrix. If
    /// several results match, a table compares their metrics, unless --columns or --where asks for rows
    stage: String,
    /// Print only these columns, in this order. Rows of several arms keep their axes in front
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    columns: Vec<String>,
    /// Print only the rows for which this Jinja expression is true, such as "score == 0". It may read
    /// any column, and applies before --limit
    #[arg(long = "where", value_name = "EXPRESSION")]
    condition: Option<String>,
    /// The output format
    #[arg(long, default_value = "table")]
    format: ShowFormat,
    /// The maximum number of rows to print [default: 20 with --format table, and otherwise all]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
}

/// The values of `--format`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ShowFormat {
    /// Aligned columns that fit the terminal, with long cells shortened
    Table,
    /// JSON Lines, with one object for each row
    Jsonl,
    /// Comma-separated values, with a header row
    Csv,
}

pub fn cmd_show(args: &ShowArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let engine = Engine::new(&workflow, &store, &WarningPrinter, args.pipeline.run_options());
    let indices = workflow.select(&StageRef::parse(&args.stage)).map_err(CommandError::Usage)?;
    let match_count = indices.len();
    let table_limit = args.limit.unwrap_or(DEFAULT_ROW_LIMIT);
    let outputs = StoredOutput::find_all(&workflow, &engine, &args.stage);
    if outputs.is_err() && args.format == ShowFormat::Table {
        print_live_logs(&workflow, &engine, &indices, table_limit)?;
    }
    let outputs = outputs?;
    if outputs.len() < match_count {
        let missing = match_count - outputs.len();
        writeln!(
            std::io::stderr(),
            "{missing} of {match_count} have no up-to-date result, and are left out"
        )?;
    }
    let labels =
        if match_count > 1 { label_columns(&workflow, &outputs) } else { vec![Row::new()] };

    let mut out = BufWriter::new(std::io::stdout());
    let selects_part = !args.columns.is_empty() || args.condition.is_some();
    if args.format != ShowFormat::Table || selects_part {
        let mut tables = vec![];
        for (output, labels) in outputs.iter().zip(labels) {
            tables.push(LabelledTable { labels, table: open_table(&workflow, &engine, output)? });
        }
        let selection = Selection::new(&tables, &args.columns, args.condition.as_deref())
            .map_err(|error| CommandError::Usage(format!("{error:#}")))?;
        match args.format {
            ShowFormat::Table => print_selection(&mut out, &selection, table_limit)?,
            format => {
                write_selection(&mut out, &selection, format, args.limit.unwrap_or(usize::MAX))?
            }
        }
    } else if match_count > 1 {
        print_metrics_side_by_side(&mut out, &outputs, &labels)?;
    } else {
        print_result(&mut out, &workflow, &engine, &outputs[0], table_limit)?;
    }
    out.flush()?;
    Ok(())
}

/// Prints the last `limit` rows of the log of each of the stages that is running now.
fn print_live_logs(
    workflow: &Workflow,
    engine: &Engine,
    indices: &[usize],
    limit: usize,
) -> Result<()> {
    let mut out = std::io::stdout();
    for outcome in engine.plan(indices) {
        let is_asked_for = indices.iter().any(|&index| workflow.stages[index].name == outcome.name);
        if let Some(log) = engine.live_log(&outcome).filter(|log| is_asked_for && !log.is_empty()) {
            writeln!(out, "the log of {} so far has {}", outcome.name, counted(log.len(), "row"))?;
            print_table(&mut out, &log[log.len().saturating_sub(limit)..])?;
        }
    }
    Ok(())
}

/// Returns, for each output, the columns that tell it from the others: its arm's values, after its
/// stage's name if the stages differ.
fn label_columns(workflow: &Workflow, outputs: &[StoredOutput]) -> Vec<Row> {
    let stage_of = |output: &StoredOutput| &workflow.stages[output.stage_index].declaration;
    let stages_differ =
        outputs.iter().any(|output| stage_of(output).name != stage_of(&outputs[0]).name);
    let mut labels = vec![];
    for stage in outputs.iter().map(stage_of) {
        let mut row = Row::new();
        if stages_differ {
            row.insert("stage".to_owned(), stage.name.as_str().into());
        }
        row.extend(stage.arm.columns());
        labels.push(row);
    }
    labels
}

/// Opens an output as a table. If that fails and the stage has a log, the error points to the log.
fn open_table(
    workflow: &Workflow,
    engine: &Engine,
    output: &StoredOutput,
) -> Result<Table, CommandError> {
    engine.table(&output.outcome.name, output.artifact()).map_err(|error| {
        let mut message = error.to_string();
        if output.record.outputs.contains_key("log") {
            let stage = &workflow.stages[output.stage_index].declaration.name;
            message += &format!("; its log is `{stage}.log`");
        }
        CommandError::Usage(message)
    })
}

/// Streams the selected rows as JSON Lines or CSV. The count of matches goes to standard error.
fn write_selection(
    out: impl Write,
    selection: &Selection,
    format: ShowFormat,
    limit: usize,
) -> Result<()> {
    let matched = selection.stream(limit, |rows| match format {
        ShowFormat::Csv => {
            let note = write_csv(&selection.column_names()?, rows, out)?;
            Ok(note.map_or(Ok(()), |note| writeln!(std::io::stderr(), "note: {note}"))?)
        }
        _ => write_jsonl(rows, out),
    })?;
    if matched.is_some() {
        let counts = RowCounts { total: selection.total_rows()?, matched };
        writeln!(std::io::stderr(), "{}", counts.summary())?;
    }
    Ok(())
}

/// Prints up to `limit` selected rows. The stage's metrics are left out, since they are about all its rows.
fn print_selection(out: &mut impl Write, selection: &Selection, limit: usize) -> Result<()> {
    let matched = selection.stream(limit, |rows| {
        let rows: Vec<Row> = rows.collect::<Result<_>>()?;
        print_table(out, &rows)
    })?;
    let counts = RowCounts { total: selection.total_rows()?, matched };
    Ok(writeln!(out, "{}", counts.footer(limit))?)
}

fn print_metrics_side_by_side(
    out: &mut impl Write,
    outputs: &[StoredOutput],
    labels: &[Row],
) -> Result<()> {
    let mut rows = vec![];
    for (output, labels) in outputs.iter().zip(labels) {
        let metrics = without_class_metrics(output.outcome.op, &output.outcome.metrics);
        rows.push(cell::with_columns(labels, format::metrics_row(&metrics).into())?);
    }
    writeln!(out, "{}", terminal::table(&rows))?;
    writeln!(
        out,
        "{}; name one for its rows, such as {}",
        counted(outputs.len(), "result"),
        outputs[0].outcome.name
    )?;
    Ok(())
}

/// Prints one result, with its metrics and notes. For an output that is not a table, such as a
/// model, it prints the path and then the stage's tables, such as its training log.
fn print_result(
    out: &mut impl Write,
    workflow: &Workflow,
    engine: &Engine,
    output: &StoredOutput,
    limit: usize,
) -> Result<()> {
    let stage = &workflow.stages[output.stage_index];
    let outcome = &output.outcome;
    let artifact = output.artifact();
    if artifact.kind == ArtifactKind::TABLE.0 {
        print_rows(out, &engine.table(&stage.name, artifact)?, limit, RowSampling::First)?;
    } else {
        let kind = with_article(&artifact.kind);
        let path = outcome.outputs[&output.output_name].display();
        writeln!(out, "{} is {kind}, in {path}", stage.name)?;
        for (name, artifact) in &output.record.outputs {
            if artifact.kind == ArtifactKind::TABLE.0 {
                let reference =
                    format!("{}.{name}{}", stage.declaration.name, stage.declaration.arm);
                let table = engine.table(&reference, artifact)?;
                writeln!(out, "\n{}", table.name)?;
                print_rows(out, &table, limit, RowSampling::EvenlySpaced)?;
            }
        }
    }
    if outcome.op == classification::OPERATOR && output.output_name == "data" {
        print_classification(out, engine, output)?;
    }
    let metrics = without_class_metrics(outcome.op, &outcome.metrics);
    // The row count has been printed already, and a summary table holds its own metrics.
    if metrics.keys().any(|name| name != "rows") && !stage.outputs[0].is_summary {
        writeln!(out, "\n{}", terminal::name_value_table(format::metrics(&metrics)))?;
    }
    for note in &outcome.notes {
        writeln!(out, "note: {}", terminal::printable(note))?;
    }
    Ok(())
}

/// Prints a confusion matrix and the worst classes, in place of three metrics for each class.
fn print_classification(
    out: &mut impl Write,
    engine: &Engine,
    output: &StoredOutput,
) -> Result<()> {
    let table = |name: &str| {
        let artifact = output.record.outputs.get(name);
        engine.table(
            &output.outcome.name,
            artifact.with_context(|| format!("there is no output `{name}`"))?,
        )
    };
    let Some(summary) = ClassificationSummary::read(&table("confusion")?, &table("classes")?)?
    else {
        return Ok(());
    };
    let matrix = terminal::split_table(&summary.matrix.text_columns());
    writeln!(out, "\n{}\n{matrix}", summary.matrix_caption)?;
    for table in &summary.tables {
        writeln!(out, "\n{}\n{}", table.caption, terminal::table(&table.rows))?;
    }
    Ok(())
}

/// Which rows to print when a table has more than the limit.
enum RowSampling {
    First,
    EvenlySpaced,
}

/// Prints up to `limit` rows, and then a line that counts them.
fn print_rows(
    out: &mut impl Write,
    table: &Table,
    limit: usize,
    sampling: RowSampling,
) -> Result<()> {
    let rows = match sampling {
        RowSampling::First => table.rows()?.take(limit).collect::<Result<_>>()?,
        RowSampling::EvenlySpaced => table.evenly_spaced_rows(limit)?,
    };
    print_table(out, &rows)?;
    let counts = RowCounts { total: table.count()?, matched: None };
    Ok(writeln!(out, "{}", counts.footer(limit))?)
}

fn print_table(out: &mut impl Write, rows: &[Row]) -> Result<()> {
    if !rows.is_empty() {
        let text = sequences::marked_sequences(rows).unwrap_or_else(|| terminal::table(rows));
        writeln!(out, "{text}")?;
    }
    Ok(())
}
