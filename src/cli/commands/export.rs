//! `tunegraph export` copies a cached result out in a format that other tools read.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::cli::args::PipelineArgs;
use crate::cli::command_error::CommandError;
use crate::cli::progress::ProgressPrinter;
use crate::cli::staging::{StagingFolder, file_names};
use crate::cli::stored_output::StoredOutput;
use crate::engine::{ArtifactKind, Engine};
use crate::inference::load::{MODEL, REWARD_MODEL, SETTINGS_FILE};
use crate::model::files::{self, ModelFiles, TEXT_FILES};
use crate::model::{StoredModel, write_weights};
use crate::store::Artifact;
use crate::table::Table;
use crate::table::export::{write_csv, write_jsonl, write_parquet};
use crate::text::{quoted, with_article};
use crate::train::reward::REWARD_CONFIG;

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
    /// Replace existing files, and remove those of an earlier model in the folder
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
    if !is_table && ![MODEL.0, REWARD_MODEL.0].contains(&&*artifact.kind) {
        return Err(CommandError::Usage(format!(
            "`{}` is {}; only tables, models and reward models can be exported",
            args.stage,
            with_article(&artifact.kind)
        )));
    }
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
    let staging = StagingFolder::inside(&folder)?;
    let mut outdated = vec![];
    if is_table {
        let format = args.format.or(format_of_path).unwrap_or(TableFormat::Jsonl);
        let default_name = format!("{}.{}", args.stage, format.extension());
        let name = args.to.file_name().filter(|_| to_is_file).unwrap_or(default_name.as_ref());
        write_table(&engine.table(&args.stage, artifact)?, format, &staging.path().join(name))?;
    } else {
        let files = ModelFiles(engine.files(output.stage_index, artifact)?);
        ensure_not_source(&files, &folder)?;
        write_model(&engine, artifact, &files, args.merge, staging.path())?;
        outdated = file_names(&folder)?;
        outdated.retain(|name| {
            is_model_file(&name.to_string_lossy()) && !staging.path().join(name).exists()
        });
    }

    let names = file_names(staging.path())?;
    let mut paths = names.iter().chain(&outdated).map(|name| folder.join(name));
    if !args.overwrite
        && let Some(taken) = paths.find(|path| path.exists())
    {
        return Err(CommandError::Usage(format!(
            "{} is there already; choose another --to, or add --overwrite",
            taken.display()
        )));
    }
    staging.commit(&outdated)?;
    if !outdated.is_empty() {
        let removed = quoted(outdated.iter().map(|name| name.to_string_lossy()));
        writeln!(
            std::io::stderr(),
            "note: removed {removed}, which belonged to the earlier model"
        )?;
    }
    if names.iter().any(|name| name == files::CHAT_SETTINGS) {
        writeln!(
            std::io::stderr(),
            "note: only tunegraph reads {}; give other programs the same template arguments",
            files::CHAT_SETTINGS
        )?;
    }
    let written = if is_table && !to_is_file { args.to.join(&names[0]) } else { args.to.clone() };
    writeln!(std::io::stdout(), "{}", written.display())?;
    Ok(())
}

/// Returns whether a program that loads a folder would take the file `name` for part of the model.
fn is_model_file(name: &str) -> bool {
    let settings =
        [files::CONFIG, files::ADAPTER_CONFIG, files::WEIGHT_INDEX, SETTINGS_FILE, REWARD_CONFIG];
    let is_weights = name.ends_with(".safetensors")
        && (name.starts_with("model") || !files::is_base_weights(name));
    is_weights || settings.contains(&name) || TEXT_FILES.contains(&name)
}

/// Refuses to write in the folder that the pipeline loads the model from.
fn ensure_not_source(files: &ModelFiles, folder: &Path) -> Result<(), CommandError> {
    let destination = fs_err::canonicalize(folder.join("."))?;
    let is_in_destination = |path: &Path| {
        path.with_file_name(".").canonicalize().is_ok_and(|parent| parent == destination)
    };
    if files.base_weight_shards().any(is_in_destination) {
        return Err(CommandError::Usage(format!(
            "{} holds the base model, which an export would replace; choose another --to",
            folder.display()
        )));
    }
    Ok(())
}

fn write_table(table: &Table, format: TableFormat, path: &Path) -> Result<()> {
    let out = BufWriter::new(fs_err::File::create(path)?);
    let note = match format {
        TableFormat::Jsonl => write_jsonl(table.rows()?, out).map(|()| None)?,
        TableFormat::Csv => write_csv(&Vec::from_iter(table.columns()?), table.rows()?, out)?,
        TableFormat::Parquet => write_parquet(table, out)?,
    };
    Ok(note.map_or(Ok(()), |note| writeln!(std::io::stderr(), "note: {note}"))?)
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
