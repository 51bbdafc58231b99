//! The arguments that name a pipeline and its cache, and what commands do with them first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::anyhow;

use super::failure::Failure;
use crate::engine::{Engine, Options, Outcome, Workflow};
use crate::model::network::Device;
use crate::ops::REGISTRY;
use crate::pipeline::overrides::Override;
use crate::pipeline::{read_text, split_reference};
use crate::store::{Record, Store};

#[derive(clap::Args)]
pub struct Project {
    /// The pipeline file
    pub file: PathBuf,
    /// Set a parameter, or a value under a stage's `with`: lr=1e-3, sft.lora.rank=16
    #[arg(long = "set", value_name = "NAME=VALUE")]
    overrides: Vec<Override>,
    /// Where results are kept [default: cache/ at the git root above FILE, else beside it]
    #[arg(long, env = "TUNEGRAPH_CACHE", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl Project {
    pub fn workflow(&self) -> Result<Workflow, Failure> {
        let text = read_text(&self.file).map_err(|error| Failure::Usage(format!("{error:#}")))?;
        Workflow::new(&self.file, &text, &self.overrides, &REGISTRY)
            .map_err(|mistakes| Failure::Mistakes { path: self.file.clone(), text, mistakes })
    }

    pub fn store(&self) -> Result<Store, Failure> {
        if let Some(folder) = &self.cache_dir {
            return Ok(Store::new(folder.clone()));
        }
        let folder = fs_err::canonicalize(self.file.parent().unwrap_or(Path::new("")).join("."))?;
        let cache = folder
            .ancestors()
            .find(|folder| folder.join(".git").exists())
            .unwrap_or(&folder)
            .join("cache");
        Ok(Store::new(cache.strip_prefix(std::env::current_dir()?).unwrap_or(&cache).to_owned()))
    }
}

#[derive(clap::Args)]
pub struct Selection {
    /// The stages, with all that they need [default: all]
    stages: Vec<String>,
    /// Run this stage although it is cached. One that downloads asks again what its source holds
    #[arg(long, value_name = "STAGE")]
    force: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Selection {
    /// The stages to bring up to date, and those of them that are forced.
    pub fn resolve(&self, workflow: &Workflow) -> Result<(Vec<usize>, BTreeSet<usize>), Failure> {
        let find = |names: &[String]| {
            names
                .iter()
                .map(|name| workflow.find(name).map_err(Failure::Usage))
                .collect::<Result<Vec<_>, _>>()
        };
        let targets = if self.stages.is_empty() {
            (0..workflow.steps.len()).collect()
        } else {
            find(&self.stages)?
        };
        let force = find(&self.force)?;
        Ok(([targets, force.clone()].concat(), force.into_iter().collect()))
    }
}

/// Where models run, and what may be reached.
#[derive(clap::Args)]
pub struct Reach {
    /// Where models run: auto, cpu, cuda:N, or portable (the GPU's code on the CPU)
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Let the pipeline send rows to this host. OpenAI, Tavily and this machine need no permission
    #[arg(long = "allow-host", value_name = "HOST")]
    allowed_hosts: Vec<String>,
    /// Download nothing, and call no other machine
    #[arg(long)]
    offline: bool,
}

impl Reach {
    pub fn options(&self) -> Options {
        Options {
            device: self.device.to_string(),
            allowed_hosts: self.allowed_hosts.clone(),
            offline: self.offline,
            ..Options::default()
        }
    }
}

/// One output of a stage whose result is up to date.
pub struct Stored {
    pub step: usize,
    pub output: String,
    pub outcome: Outcome,
    pub record: Arc<Record>,
}

pub fn stored(workflow: &Workflow, engine: &Engine, reference: &str) -> Result<Stored, Failure> {
    let (stage, output) = split_reference(reference);
    let step = workflow.find(stage).map_err(Failure::Usage)?;
    let output = workflow.steps[step]
        .output(output)
        .map_err(|(message, hint)| Failure::Usage(format!("{message}; {hint}")))?
        .name
        .to_string();
    let mut outcomes = engine.plan(&[step]);
    let stale = outcomes
        .iter()
        .find(|outcome| outcome.record.is_none())
        .map(|outcome| format!("`{}`: {}", outcome.name, outcome.reason));
    let found = outcomes.pop().and_then(|outcome| {
        Some(Stored { step, output, record: outcome.record.clone()?, outcome })
    });
    let path = workflow.pipeline.path.display();
    Ok(found.ok_or_else(|| {
        anyhow!(
            "`{stage}` has no up-to-date result ({}); \
         run `tunegraph run {path} {stage}` first, with the same --set",
            stale.unwrap_or_default()
        )
    })?)
}
