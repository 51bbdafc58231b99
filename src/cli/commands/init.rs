//! `tunegraph init` writes a starter pipeline from the copies that are built into the binary.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::cli::command_error::CommandError;
use crate::engine::editor_schema;
use crate::ops::REGISTRY;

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
    /// Train on this file instead of the example rows. It needs the columns `prompt` and
    /// `completion`. Applies only to the `sft` template
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
}

/// The sets of files that `init` can write.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StarterTemplate {
    /// Fine-tune a model on your own file, and compare it with the base model
    Sft,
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
    let mut files = args.template.files();
    if let Some(data) = &args.data {
        if !data.is_file() {
            return Err(CommandError::Usage(format!("there is no file {}", data.display())));
        }
        if args.template != StarterTemplate::Sft {
            return Err(CommandError::Usage("--data is for the template `sft`".to_owned()));
        }
        let example_data = files.remove(1);
        let pipeline = &mut files[0];
        pipeline.text = pipeline.text.replace(example_data.name, &path_as_yaml(data, &args.to)?);
    }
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
        fs_err::write(path, &file.text)?;
    }
    // The paths are printed afterwards, so that a closed pipe cannot leave files unwritten.
    for file in &files {
        writeln!(std::io::stdout(), "{}", args.to.join(file.name).display())?;
    }
    writeln!(std::io::stderr(), "next: tunegraph run {}", args.to.join(files[0].name).display())?;
    Ok(())
}

/// Builds these files of the repository's `pipelines/` folder into the binary.
macro_rules! embed_files {
    ($($name:literal),+) => {
        vec![$(StarterFile {
            name: $name,
            text: include_str!(concat!("../../../pipelines/", $name)).to_owned(),
        }),+]
    };
}

impl StarterTemplate {
    /// Returns the template's files. The first is the pipeline to run first.
    fn files(self) -> Vec<StarterFile> {
        match self {
            Self::Sft => embed_files!["sft.yaml", "data/examples.csv"],
            Self::Countdown => embed_files![
                "countdown.yaml",
                "countdown-sweep.yaml",
                "countdown-search.yaml",
                "countdown-feedback.yaml"
            ],
            Self::Qa => embed_files![
                "reflect-qa.yaml",
                "reflect-qa-learned.yaml",
                "data/questions.jsonl",
                "data/corpus.jsonl",
                "data/README.md"
            ],
        }
    }
}

/// Returns `file` as a quoted string for a pipeline in `folder`. The path is relative if the file is
/// inside that folder, and `${` is escaped so that it is not read as a parameter.
fn path_as_yaml(file: &Path, folder: &Path) -> std::io::Result<String> {
    let file = std::path::absolute(file)?;
    let folder = std::path::absolute(folder.join("."))?;
    let path = file.strip_prefix(folder).unwrap_or(&file).to_string_lossy().replace("${", "$${");
    Ok(serde_json::Value::from(path).to_string())
}
