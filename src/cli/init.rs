use std::io::Write;
use std::path::PathBuf;

use super::failure::Failure;
use crate::engine::editor_schema;
use crate::ops::REGISTRY;

const SCHEMA: &str = "tunegraph.schema.json";

/// Write a starter pipeline, and a schema for your editor
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(default_value = "sft")]
    template: Template,
    /// The folder to write in
    #[arg(long, value_name = "DIR", default_value = "", hide_default_value = true, value_parser = |text: &str| anyhow::Ok(PathBuf::from(text)))]
    to: PathBuf,
    /// For `sft`: your own file of `prompt` and `completion`, in place of the example rows
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Template {
    /// Fine-tune on your own file, and compare with the base model
    Sft,
    /// Test-time strategies on Countdown, with a sweep, tree search, GRPO and DPO
    Countdown,
    /// Question answering that searches when it doubts its answer
    Qa,
}

macro_rules! shipped {
    ($($name:literal),+) => {
        vec![$(($name, include_str!(concat!("../../pipelines/", $name)).to_owned())),+]
    };
}

pub fn init(Arguments { template, to, data }: Arguments) -> Result<(), Failure> {
    let mut files = match template {
        Template::Sft => shipped!["sft.yaml", "data/examples.csv"],
        Template::Countdown => shipped![
            "countdown.yaml",
            "countdown-sweep.yaml",
            "countdown-search.yaml",
            "countdown-feedback.yaml"
        ],
        Template::Qa => shipped![
            "reflect-qa.yaml",
            "reflect-qa-learned.yaml",
            "data/questions.jsonl",
            "data/corpus.jsonl",
            "data/README.md"
        ],
    };
    if let Some(data) = data {
        if template != Template::Sft || !data.is_file() {
            let problem = if data.is_file() {
                "--data is for the template `sft`".to_owned()
            } else {
                format!("there is no file {}", data.display())
            };
            return Err(Failure::Usage(problem));
        }
        let (data, folder) = (std::path::absolute(data)?, std::path::absolute(to.join("."))?);
        let path =
            data.strip_prefix(folder).unwrap_or(&data).to_string_lossy().replace("${", "$${");
        let (example, _) = files.remove(1);
        files[0].1 = files[0].1.replace(example, &serde_json::Value::from(path).to_string());
    }
    for (_, text) in files.iter_mut().filter(|(name, _)| name.ends_with(".yaml")) {
        text.insert_str(0, &format!("# yaml-language-server: $schema={SCHEMA}\n"));
    }
    if let Some(taken) =
        files.iter().map(|(name, _)| to.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        return Err(Failure::Usage(format!(
            "{} is there already; choose another folder with --to",
            taken.display()
        )));
    }
    let first = to.join(files[0].0);
    files.extend(
        (!to.join(SCHEMA).exists()).then(|| (SCHEMA, format!("{:#}\n", editor_schema(&REGISTRY)))),
    );
    for (name, text) in &files {
        fs_err::create_dir_all(to.join(name).with_file_name(""))?;
        fs_err::write(to.join(name), text)?;
    }
    files
        .iter()
        .try_for_each(|(name, _)| writeln!(std::io::stdout(), "{}", to.join(name).display()))?;
    Ok(writeln!(std::io::stderr(), "next: tunegraph run {}", first.display())?)
}
