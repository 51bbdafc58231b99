use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::failure::Failure;
use super::progress::Progress;
use super::project::Project;
use super::stored::{Stored, stored};
use crate::engine::{ArtifactKind, Engine};
use crate::model::files::{self, ModelFiles, TEXT_FILES};
use crate::model::{StoredModel, write_weights};
use crate::ops::MODEL;
use crate::store::Artifact;
use crate::table::Table;
use crate::table::export::{write_csv, write_jsonl, write_parquet};

/// Write a result for other tools: a PEFT adapter, a Hugging Face model, or a table
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// STAGE, or STAGE.OUTPUT
    stage: String,
    /// A folder. For a table it may also be a file that ends in .jsonl, .csv or .parquet
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Add the adapter into the base weights, and write a whole model in f32
    #[arg(long)]
    merge: bool,
    /// A table's format [default: that of the file's name, else jsonl]
    #[arg(long)]
    format: Option<Format>,
    /// Replace files that are there already
    #[arg(long)]
    overwrite: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Jsonl,
    Csv,
    Parquet,
}

pub fn export(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { project, stage, to, merge, format, overwrite } = arguments;
    let (workflow, store) = (project.workflow()?, project.store()?);
    let progress = Progress::new(&workflow);
    let engine = Engine::new(&workflow, &store, &progress, project.options());
    let Stored { step, output, record, .. } = stored(&workflow, &engine, &stage)?;
    let artifact = &record.outputs[&output];
    let is_table = artifact.kind == ArtifactKind::TABLE.0;
    if (merge && artifact.kind != MODEL.0) || (format.is_some() && !is_table) {
        return Err(Failure::Usage(format!(
            "`{stage}` is a {}; --merge is for models, and --format for tables",
            artifact.kind
        )));
    }

    let named = to
        .extension()
        .filter(|_| is_table && !to.is_dir())
        .and_then(|extension| clap::ValueEnum::from_str(extension.to_str()?, true).ok());
    let folder = if named.is_some() { to.with_file_name("") } else { to.clone() };
    fs_err::create_dir_all(&folder)?;
    // Written apart first, so that a failure or a clash leaves the folder as it was.
    let draft = tempfile::Builder::new().prefix(".export").tempdir_in(&folder)?;
    if is_table {
        let format = format.or(named).unwrap_or(Format::Jsonl);
        let usual = format!("{stage}.{}", format!("{format:?}").to_lowercase());
        let name = to.file_name().filter(|_| named.is_some()).unwrap_or(usual.as_ref());
        write_table(&engine.table(&stage, artifact)?, format, &draft.path().join(name))?;
    } else {
        write_model(
            &engine,
            artifact,
            &ModelFiles(engine.files(step, artifact)?),
            merge,
            draft.path(),
        )?;
    }

    let names = fs_err::read_dir(draft.path())?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    if let Some(taken) =
        names.iter().map(|name| folder.join(name)).find(|path| !overwrite && path.exists())
    {
        return Err(Failure::Usage(format!(
            "{} is there already; choose another --to, or add --overwrite",
            taken.display()
        )));
    }
    names.iter().try_for_each(|name| fs_err::rename(draft.path().join(name), folder.join(name)))?;
    let written = if is_table && named.is_none() { to.join(&names[0]) } else { to };
    Ok(writeln!(std::io::stdout(), "{}", written.display())?)
}

fn write_table(table: &Table, format: Format, path: &Path) -> Result<()> {
    let out = BufWriter::new(fs_err::File::create(path)?);
    match format {
        Format::Jsonl => write_jsonl(table.rows()?, out),
        Format::Csv => write_csv(&Vec::from_iter(table.columns()?), table.rows()?, out),
        Format::Parquet => write_parquet(table, out),
    }
}

fn write_model(
    engine: &Engine,
    artifact: &Artifact,
    files: &ModelFiles,
    merge: bool,
    folder: &Path,
) -> Result<()> {
    let model = StoredModel::open(files)?;
    let is_rewritten = artifact.kind == MODEL.0 && model.adapter.is_some();
    match model.adapter.as_ref().filter(|_| is_rewritten) {
        Some(_) if merge => write_weights(files, &model.merged_weights()?, folder)?,
        Some(adapter) => {
            let weights = artifact
                .files
                .iter()
                .find(|(name, file)| files::is_base_weights(name) && file.external);
            let base = weights.and_then(|(_, file)| engine.source(file.hash)?.home());
            let base = base.context(
                "the adapter's base model was trained here, so the adapter alone is of no use; \
                 add --merge",
            )?;
            adapter.write(folder, Some(base))?;
        }
        None => {}
    }
    for (name, path) in
        files.0.iter().filter(|(name, _)| !is_rewritten || TEXT_FILES.contains(&name.as_str()))
    {
        // Not `fs::copy`, which would keep a blob read-only.
        std::io::copy(
            &mut fs_err::File::open(path)?,
            &mut fs_err::File::create(folder.join(name))?,
        )?;
    }
    Ok(())
}
