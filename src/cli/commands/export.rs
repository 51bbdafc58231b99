//! `tunegraph export` copies a cached result out in a format that other tools read.

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::cli::args::PipelineArgs;
use crate::cli::command_error::CommandError;
use crate::cli::progress::ProgressPrinter;
use crate::cli::stored_output::StoredOutput;
use crate::engine::{ArtifactKind, Engine};
use crate::inference::load::MODEL;
use crate::model::files::{self, ModelFiles, TEXT_FILES};
use crate::model::{StoredModel, write_weights};
use crate::store::Artifact;
use crate::table::Table;
use crate::table::export::{write_csv, write_jsonl, write_parquet};

/// Export a result for other tools: a PEFT adapter, a Hugging Face model, or a table
///
/// A model that was trained with LoRA is written as a PEFT adapter, unless --merge is given. The
/// result must be up to date, so pass the same --set or --locked as for the run.
#[derive(clap::Args)]
pub struct ExportArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The result to export, as STAGE or STAGE.OUTPUT. Add @AXIS=VALUE to select an arm of a matrix
    stage: String,
    /// The folder to write in. For a table, it may instead be a file name that ends in .jsonl, .csv
    /// or .parquet
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Merge the LoRA adapter into the base weights, and write the full model in f32
    #[arg(long)]
    merge: bool,
    /// The file format for a table [default: the extension of --to, or else jsonl]
    #[arg(long)]
    format: Option<TableFormat>,
    /// Replace existing files
    #[arg(long)]
    overwrite: bool,
}

/// The values of `--format`.
#[derive(Clone, Copy, ValueEnum)]
enum TableFormat {
    Jsonl,
    Csv,
    Parquet,
}

impl TableFormat {
    fn from_extension(path: &Path) -> Option<Self> {
        let ignore_case = true;
        Self::from_str(path.extension()?.to_str()?, ignore_case).ok()
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Jsonl => "jsonl",
            Self::Csv => "csv",
            Self::Parquet => "parquet",
        }
    }
}

pub fn cmd_export(args: &ExportArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let progress = ProgressPrinter::new(&workflow);
    let engine = Engine::new(&workflow, &store, &progress, args.pipeline.run_options());
    let output = StoredOutput::find_one(&workflow, &engine, &args.stage)?;
    let artifact = output.artifact();
    let is_table = artifact.kind == ArtifactKind::TABLE.0;
    if (args.merge && artifact.kind != MODEL.0) || (args.format.is_some() && !is_table) {
        return Err(CommandError::Usage(format!(
            "`{}` is a {}; --merge is for models, and --format for tables",
            args.stage, artifact.kind
        )));
    }

    let format_of_path =
        TableFormat::from_extension(&args.to).filter(|_| is_table && !args.to.is_dir());
    let to_is_file = format_of_path.is_some();
    let folder = if to_is_file { args.to.with_file_name("") } else { args.to.clone() };
    fs_err::create_dir_all(&folder)?;
    // Files are staged first, so that a failure or a name clash leaves the folder as it was.
    let staging = tempfile::Builder::new().prefix(".export").tempdir_in(&folder)?;
    if is_table {
        let format = args.format.or(format_of_path).unwrap_or(TableFormat::Jsonl);
        let default_name = format!("{}.{}", args.stage, format.extension());
        let name = args.to.file_name().filter(|_| to_is_file).unwrap_or(default_name.as_ref());
        write_table(&engine.table(&args.stage, artifact)?, format, &staging.path().join(name))?;
    } else {
        let files = ModelFiles(engine.files(output.stage_index, artifact)?);
        write_model(&engine, artifact, &files, args.merge, staging.path())?;
    }

    let names = move_files(staging.path(), &folder, args.overwrite)?;
    let written = if is_table && !to_is_file { args.to.join(&names[0]) } else { args.to.clone() };
    writeln!(std::io::stdout(), "{}", written.display())?;
    Ok(())
}

/// Moves every file of `from` into `to`, and returns their names. Without `overwrite`, it moves
/// nothing if any of the names is taken.
fn move_files(from: &Path, to: &Path, overwrite: bool) -> Result<Vec<OsString>, CommandError> {
    let mut names = vec![];
    for entry in fs_err::read_dir(from)? {
        names.push(entry?.file_name());
    }
    if !overwrite
        && let Some(taken) = names.iter().map(|name| to.join(name)).find(|path| path.exists())
    {
        return Err(CommandError::Usage(format!(
            "{} is there already; choose another --to, or add --overwrite",
            taken.display()
        )));
    }
    for name in &names {
        fs_err::rename(from.join(name), to.join(name))?;
    }
    Ok(names)
}

fn write_table(table: &Table, format: TableFormat, path: &Path) -> Result<()> {
    let out = BufWriter::new(fs_err::File::create(path)?);
    match format {
        TableFormat::Jsonl => write_jsonl(table.rows()?, out),
        TableFormat::Csv => {
            let columns: Vec<String> = table.columns()?.into_iter().collect();
            write_csv(&columns, table.rows()?, out)
        }
        TableFormat::Parquet => write_parquet(table, out),
    }
}

/// Writes a model that has an adapter as that adapter or as merged weights, together with its
/// tokenizer and generation config. A full model or a reward model is copied as it is.
fn write_model(
    engine: &Engine,
    artifact: &Artifact,
    files: &ModelFiles,
    merge: bool,
    folder: &Path,
) -> Result<()> {
    let model = StoredModel::open(files)?;
    let adapter = model.adapter.as_ref().filter(|_| artifact.kind == MODEL.0);
    match adapter {
        Some(_) if merge => write_weights(files, &model.merged_weights()?, folder)?,
        Some(adapter) => {
            // A PEFT adapter must name a base model that exists outside the cache.
            let base_weights = artifact
                .files
                .iter()
                .find(|(name, file)| files::is_base_weights(name) && file.external);
            let base_model = base_weights
                .and_then(|(_, file)| engine.source_by_hash(file.hash)?.model_location())
                .context(
                    "the adapter's base model was trained here, so the adapter alone is of no use; \
                     add --merge",
                )?;
            adapter.write(folder, Some(&base_model))?;
        }
        None => {}
    }
    for (name, path) in &files.0 {
        if adapter.is_none() || TEXT_FILES.contains(&name.as_str()) {
            // `fs::copy` would also copy the blob's read-only permission.
            let mut blob = fs_err::File::open(path)?;
            std::io::copy(&mut blob, &mut fs_err::File::create(folder.join(name))?)?;
        }
    }
    Ok(())
}
