//! `tunegraph report` writes a pipeline's results to an HTML file.

use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::cli::args::{PipelineArgs, all_stages};
use crate::cli::command_error::CommandError;
use crate::cli::git::head_commit;
use crate::cli::history::redacted_overrides;
use crate::cli::progress::WarningPrinter;
use crate::cli::terminal::short_hash;
use crate::engine::Engine;
use crate::report::{self, Provenance};

/// Write a pipeline's results as one self-contained HTML page
///
/// The page has tables, charts, every stage's parameters, and samples of what the models wrote.
/// Stages without an up-to-date result are left out, so pass the same --set or --locked as for the
/// run.
#[derive(clap::Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The file to write, or an existing folder to write it in [default: the pipeline's name with
    /// .html, in the working directory]
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
    /// Replace the file even if it is not an earlier report
    #[arg(long)]
    overwrite: bool,
}

pub fn cmd_report(args: &ReportArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let path = output_path(args);
    if path.is_file() && !args.overwrite && !report::is_report(&fs_err::read(&path)?) {
        return Err(CommandError::Usage(format!(
            "{} is there already, and is not a report; choose another --to, or add --overwrite",
            path.display()
        )));
    }

    let engine = Engine::new(&workflow, &store, &WarningPrinter, args.pipeline.run_options());
    let outcomes = engine.plan(&all_stages(&workflow));
    let provenance = Provenance {
        date: today_in_utc(),
        commit: head_commit(&args.pipeline.file).as_deref().map(short_hash),
        overrides: redacted_overrides(&workflow),
    };
    let page = report::render_page(&workflow, &engine, &outcomes, &provenance)?;
    fs_err::create_dir_all(path.with_file_name(""))?;
    crate::atomic_file::write(&path, page)?;

    let missing = outcomes.iter().filter(|outcome| outcome.record.is_none()).count();
    if missing > 0 {
        writeln!(
            std::io::stderr(),
            "{missing} of {} stages have no up-to-date result, and the page says so; \
             run the pipeline, or give the --set that the run had",
            outcomes.len()
        )?;
    }
    writeln!(std::io::stdout(), "{}", path.display())?;
    Ok(())
}

fn output_path(args: &ReportArgs) -> PathBuf {
    let pipeline_name = args.pipeline.file.file_name().unwrap_or_default();
    let default_name = PathBuf::from(pipeline_name).with_extension("html");
    match &args.to {
        Some(folder) if folder.is_dir() => folder.join(default_name),
        Some(file) => file.clone(),
        None => default_name,
    }
}

fn today_in_utc() -> String {
    let timestamp = humantime::format_rfc3339(SystemTime::now()).to_string();
    timestamp.chars().take_while(|&c| c != 'T').collect()
}
