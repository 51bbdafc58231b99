//! `tunegraph export` copies a cached result out in a format that other tools read.

mod card;
mod history;
mod model;
mod rounding;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use self::model::{ModelExport, ModelFormat};
use crate::cli::args::PipelineArgs;
use crate::cli::command_error::CommandError;
use crate::cli::progress::ProgressPrinter;
use crate::cli::staging::{StagingFolder, file_names};
use crate::cli::stored_output::StoredOutput;
use crate::engine::{ArtifactKind, Engine};
use crate::inference::load::{MODEL, REWARD_MODEL};
use crate::model::files;
use crate::model::gguf::Quantization;
use crate::table::Table;
use crate::table::export::{write_csv, write_jsonl, write_parquet};
use crate::text::{quoted, with_article};

/// Export a result for other tools: a PEFT adapter, a Hugging Face model, a GGUF file, or a table
///
/// A model that was trained with LoRA is written as a PEFT adapter, unless --merge is given or --to
/// ends in .gguf. Each model gets a model card, and one that is rounded is compared with the original.
/// The result must be up to date, so pass the same --set or --locked as for the run.
#[derive(clap::Args)]
pub struct ExportArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The result to export, as STAGE or STAGE.OUTPUT. Add @AXIS=VALUE to select an arm of a matrix
    stage: String,
    /// The folder to write in. For a table, it may instead be a file name that ends in .jsonl, .csv
    /// or .parquet, and for a model one that ends in .gguf
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Merge the LoRA adapter into the base weights, and write the full model
    #[arg(long)]
    merge: bool,
    /// The type of the merged weights [default: f32]
    #[arg(long, requires = "merge", conflicts_with = "quantize")]
    dtype: Option<WeightType>,
    /// How a GGUF file stores its weights [default: q8_0]
    #[arg(long, ignore_case = true)]
    quantize: Option<Quantization>,
    /// The file format for a table [default: the extension of --to, or else jsonl]
    #[arg(long)]
    format: Option<TableFormat>,
    /// Replace existing files, and remove those of an earlier model in the folder
    #[arg(long)]
    overwrite: bool,
}

/// The values of `--dtype`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum WeightType {
    F32,
    Bf16,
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

    let is_gguf =
        args.to.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
            && !args.to.is_dir();
    if (is_gguf && (artifact.kind != MODEL.0 || args.dtype.is_some()))
        || (args.quantize.is_some() && !is_gguf)
    {
        return Err(CommandError::Usage(
            "only a model can be written to a .gguf file, which takes --quantize and not --dtype"
                .to_owned(),
        ));
    }

    let format_of_path =
        TableFormat::from_extension(&args.to).filter(|_| is_table && !args.to.is_dir());
    let to_is_file = format_of_path.is_some() || is_gguf;
    let folder = if to_is_file { args.to.with_file_name("") } else { args.to.clone() };
    let staging = StagingFolder::inside(&folder)?;
    let mut outdated = vec![];
    if is_table {
        let format = args.format.or(format_of_path).unwrap_or(TableFormat::Jsonl);
        let default_name = format!("{}.{}", args.stage, format.extension());
        let name = args.to.file_name().filter(|_| to_is_file).unwrap_or(default_name.as_ref());
        write_table(&engine.table(&args.stage, artifact)?, format, &staging.path().join(name))?;
    } else {
        let format = match args.to.file_name().filter(|_| is_gguf) {
            Some(name) => ModelFormat::Gguf(
                name.to_string_lossy().into_owned(),
                args.quantize.unwrap_or(Quantization::Q8),
            ),
            None if args.dtype == Some(WeightType::Bf16) => ModelFormat::MergedBf16,
            None if args.merge => ModelFormat::Merged,
            None => ModelFormat::AsStored,
        };
        let export = ModelExport::new(&workflow, &engine, &output)?;
        outdated = export.write(&format, staging.path(), &folder)?;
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

fn write_table(table: &Table, format: TableFormat, path: &Path) -> Result<()> {
    let out = BufWriter::new(fs_err::File::create(path)?);
    let note = match format {
        TableFormat::Jsonl => write_jsonl(table.rows()?, out).map(|()| None)?,
        TableFormat::Csv => write_csv(&Vec::from_iter(table.columns()?), table.rows()?, out)?,
        TableFormat::Parquet => write_parquet(table, out)?,
    };
    Ok(note.map_or(Ok(()), |note| writeln!(std::io::stderr(), "note: {note}"))?)
}
