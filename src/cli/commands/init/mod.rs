//! `tunegraph init` writes a starter pipeline from the copies that are built into the binary.

mod adapt;
mod columns;

use std::io::Write;
use std::path::{Path, PathBuf};

use self::adapt::AdaptedPipeline;
use self::columns::FileSummary;
use crate::cli::command_error::CommandError;
use crate::engine::editor_schema;
use crate::ops::REGISTRY;

const SHARED_FILES: [&str; 2] = ["sft.yaml", "data/examples.csv"];
const SCHEMA_FILE: &str = "tunegraph.schema.json";

/// Write a starter pipeline, and a JSON Schema for your editor
///
/// It never overwrites an existing file.
#[derive(clap::Args)]
pub struct InitArgs {
    /// The starter pipeline to write
    #[arg(default_value = "sft")]
    template: StarterTemplate,
    /// The folder to write the files in [default: the working directory]
    #[arg(
        long,
        value_name = "DIR",
        default_value = "",
        hide_default_value = true,
        // clap's own parser for paths rejects the empty default.
        value_parser = |text: &str| anyhow::Ok(PathBuf::from(text))
    )]
    to: PathBuf,
    /// Use this file instead of the example rows. The pipeline is fitted to its columns. Does not
    /// apply to `countdown` or `qa`
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
}

/// The sets of files that `init` can write.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StarterTemplate {
    /// Fine-tune a model on your own file, and compare it with the base model
    Sft,
    /// Train a model to label texts, with accuracy, macro-F1 and a confusion matrix
    Classify,
    /// Teach a model word problems with few-shot prompts, rejection sampling and GRPO
    Math,
    /// Measure what a fine-tune made the model forget, on multiple-choice benchmarks
    Benchmarks,
    /// Teach a model to call tools, from conversations in OpenAI's format
    ToolCalls,
    /// Compare test-time strategies on the Countdown puzzle, with a sweep, tree search, GRPO and DPO
    Countdown,
    /// Build a question-answering system that searches when it is not confident of its answer
    Qa,
}

/// A file for `init` to write.
struct StarterFile {
    /// The path relative to `--to`.
    name: &'static str,
    text: String,
}

pub fn cmd_init(args: &InitArgs) -> Result<(), CommandError> {
    let (mut files, notes) = match &args.data {
        Some(data) => files_for_data(data, args)?,
        None => (args.template.files(), vec![]),
    };
    // Several starters share `sft.yaml` and some data files. Only the one that is asked for must be new.
    let first = files[0].name;
    let is_shared =
        |name: &str| name != first && SHARED_FILES.contains(&name) && args.data.is_none();
    files.retain(|file| !is_shared(file.name) || !args.to.join(file.name).exists());
    for file in &mut files {
        if file.name.ends_with(".yaml") {
            file.text.insert_str(0, &format!("# yaml-language-server: $schema={SCHEMA_FILE}\n"));
        }
        let path = args.to.join(file.name);
        if path.symlink_metadata().is_ok() {
            return Err(CommandError::Usage(format!(
                "{} is there already; choose another folder with --to",
                path.display()
            )));
        }
    }
    if !args.to.join(SCHEMA_FILE).exists() {
        let text = format!("{:#}\n", editor_schema(&REGISTRY));
        files.push(StarterFile { name: SCHEMA_FILE, text });
    }

    for file in &files {
        let path = args.to.join(file.name);
        fs_err::create_dir_all(path.with_file_name(""))?;
        crate::atomic_file::write(&path, &file.text)?;
    }
    // The paths are printed afterwards, so that a closed pipe cannot leave files unwritten.
    for file in &files {
        writeln!(std::io::stdout(), "{}", args.to.join(file.name).display())?;
    }
    for note in notes {
        writeln!(std::io::stderr(), "note: {note}")?;
    }
    writeln!(std::io::stderr(), "next: tunegraph run {}", args.to.join(files[0].name).display())?;
    Ok(())
}

/// Returns the template's files, fitted to `data` and without the example rows, and notes for the user.
fn files_for_data(
    data: &Path,
    args: &InitArgs,
) -> Result<(Vec<StarterFile>, Vec<String>), CommandError> {
    if !data.is_file() {
        return Err(CommandError::Usage(format!("there is no file {}", data.display())));
    }
    let summary = FileSummary::read(data)?;
    let template = match args.template {
        StarterTemplate::Sft if summary.has_tools() => StarterTemplate::ToolCalls,
        template => template,
    };
    let mut files = template.files();
    let (pipeline, unneeded): (&str, &[&str]) = match template {
        StarterTemplate::Sft | StarterTemplate::Benchmarks => ("sft.yaml", &["data/examples.csv"]),
        StarterTemplate::ToolCalls => ("tool-calls.yaml", &["data/tool-calls.jsonl"]),
        StarterTemplate::Classify => {
            ("classify.yaml", &["data/tickets.csv", "classify-banking77.yaml"])
        }
        StarterTemplate::Math => ("math.yaml", &["data/word-problems.jsonl", "math-gsm8k.yaml"]),
        StarterTemplate::Countdown | StarterTemplate::Qa => {
            let message = "--data is for the templates `sft`, `classify`, `math`, `benchmarks` and `tool-calls`";
            return Err(CommandError::Usage(message.to_owned()));
        }
    };
    files.retain(|file| !unneeded.contains(&file.name));
    let Some(file) = files.iter_mut().find(|file| file.name == pipeline) else {
        return Ok((files, vec![]));
    };
    let path = path_from(&args.to, data)?;
    let mut adapted = AdaptedPipeline::new(&file.text, &summary);
    let fitted = match template {
        StarterTemplate::ToolCalls => adapted.fit_tool_calls(),
        StarterTemplate::Classify => adapted.fit_classify(),
        StarterTemplate::Math => adapted.fit_math(),
        _ => adapted.fit_sft(),
    };
    fitted
        .and_then(|()| adapted.read_from(&path))
        .map_err(|error| CommandError::Usage(format!("{}: {error}", data.display())))?;
    file.text = adapted.text;
    Ok((files, adapted.notes))
}

/// Builds these files of the repository's `pipelines/` folder into the binary.
macro_rules! embed_files {
    ($($name:literal),+) => {
        vec![$(StarterFile {
            name: $name,
            text: include_str!(concat!("../../../../pipelines/", $name)).to_owned(),
        }),+]
    };
}

impl StarterTemplate {
    /// Returns the template's files. The first is the pipeline to run first.
    fn files(self) -> Vec<StarterFile> {
        match self {
            Self::Sft => embed_files!["sft.yaml", "data/examples.csv"],
            Self::Classify => {
                embed_files!["classify.yaml", "classify-banking77.yaml", "data/tickets.csv"]
            }
            Self::Math => embed_files!["math.yaml", "math-gsm8k.yaml", "data/word-problems.jsonl"],
            Self::Benchmarks => embed_files![
                "benchmarks.yaml",
                "benchmarks-hub.yaml",
                "sft.yaml",
                "data/examples.csv",
                "data/science.jsonl",
                "data/everyday.jsonl"
            ],
            Self::ToolCalls => {
                embed_files!["tool-calls.yaml", "data/tools.jinja", "data/tool-calls.jsonl"]
            }
            Self::Countdown => embed_files![
                "countdown.yaml",
                "countdown-sweep.yaml",
                "countdown-search.yaml",
                "countdown-four.yaml",
                "countdown-rloo.yaml"
            ],
            Self::Qa => embed_files![
                "reflect-qa.yaml",
                "reflect-qa-teacher.yaml",
                "data/questions.jsonl",
                "data/corpus.jsonl",
                "data/README.md"
            ],
        }
    }
}

/// Returns how a pipeline in `folder` names `file`: by a relative path if the file is inside that folder.
fn path_from(folder: &Path, file: &Path) -> std::io::Result<String> {
    let file = std::path::absolute(file)?;
    let folder = std::path::absolute(folder.join("."))?;
    Ok(file.strip_prefix(folder).unwrap_or(&file).to_string_lossy().into_owned())
}
