//! The arguments that name a pipeline and its cache, and what commands do with them first.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::failure::Failure;
use super::locked;
use crate::engine::{RemoteCache, RunOptions, Workflow, hide_secrets};
use crate::model::Device;
use crate::ops::REGISTRY;
use crate::pipeline::layers::{Layers, read_text};
use crate::pipeline::overrides::Override;
use crate::pipeline::reference::Reference;
use crate::store::remote::Address;
use crate::store::runs::Start;
use crate::store::{FORMAT, Store};

#[derive(clap::Args)]
pub struct Cache {
    /// Where results are kept [default: cache/ at the git root above the pipeline, else beside it]
    #[arg(long, env = "TUNEGRAPH_CACHE", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

/// The git root above `file`, or else its folder. With no file, the same for the working directory.
pub fn project_folder(file: Option<&Path>) -> std::io::Result<PathBuf> {
    let folder =
        fs_err::canonicalize(file.and_then(Path::parent).unwrap_or(Path::new("")).join("."))?;
    Ok(folder.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&folder).to_owned())
}

impl Cache {
    pub fn store(&self, file: Option<&Path>) -> Result<Store, Failure> {
        if let Some(folder) = &self.cache_dir {
            return Ok(Store::new(folder.clone()));
        }
        let cache = project_folder(file)?.join("cache");
        Ok(Store::new(cache.strip_prefix(std::env::current_dir()?).unwrap_or(&cache).to_owned()))
    }

    /// For a command that is about the cache itself, and should not take a wrong folder for an empty one.
    pub fn existing(&self, file: Option<&Path>) -> Result<Store, Failure> {
        let store = self.store(file)?;
        let message = format!(
            "nothing has been stored in {}; run a pipeline first, go to its folder, or give --cache-dir",
            store.root().display()
        );
        if store.root().join(FORMAT).is_dir() { Ok(store) } else { Err(Failure::Usage(message)) }
    }
}

#[derive(clap::Args)]
pub struct Project {
    /// The pipeline file
    pub file: PathBuf,
    /// Set a parameter, an axis, or a value under a stage's `with`: lr=1e-3, sft.lora.rank=16
    #[arg(long = "set", value_name = "NAME=VALUE")]
    overrides: Vec<Override>,
    /// Take the sources and the --set from the lock file, and refuse a source that has drifted
    #[arg(long)]
    pub locked: bool,
    /// A cache to take results from: a folder, s3://BUCKET/PATH, gs://…, az://… or https://…
    #[arg(long, env = "TUNEGRAPH_REMOTE", value_name = "URL", value_parser = AddressParser, hide_env_values = true)]
    pub remote: Option<Address>,
    #[command(flatten)]
    cache: Cache,
}

/// clap's own error would repeat the value, password and all.
#[derive(Clone)]
struct AddressParser;

impl clap::builder::TypedValueParser for AddressParser {
    type Value = Address;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Address, clap::Error> {
        let refusal = |why| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("--remote: {why}\n"))
        };
        text.to_string_lossy().parse().map_err(refusal)
    }
}

impl Project {
    /// With no flags.
    pub fn new(file: PathBuf, store: &Store) -> Self {
        let cache = Cache { cache_dir: Some(store.root().to_owned()) };
        Self { file, overrides: vec![], locked: false, remote: None, cache }
    }

    pub fn workflow(&self) -> Result<Workflow, Failure> {
        self.workflow_within(false)
    }

    pub fn workflow_within(&self, is_offline: bool) -> Result<Workflow, Failure> {
        let text = read_text(&self.file).map_err(|error| Failure::Usage(format!("{error:#}")))?;
        let store = self.store()?;
        let locked = locked::read(&store, &self.file, self.locked)?;
        let mut overrides = vec![];
        if let Some(locked) = locked.as_ref().filter(|_| self.locked) {
            let parsed =
                locked.lock.set.iter().map(|set| set.parse()).collect::<Result<Vec<Override>, _>>();
            overrides = parsed.map_err(|why| {
                Failure::Usage(format!("`set` in {}: {why}", locked.path.display()))
            })?;
            overrides.retain(|set| self.overrides.iter().all(|own| own.path != set.path));
        }
        overrides.extend(self.overrides.iter().cloned());

        let (supply, depth) =
            (RemoteCache::new(&store, &(), self.remote.clone(), is_offline), Cell::new(0));
        let open = |path: &Path| {
            locked::parent(locked.as_ref(), &supply, (path, depth.replace(depth.get() + 1)))
        };
        let (layers, mistake) = Layers::read(&self.file, text, &open);
        let layers = Arc::new(layers);
        locked
            .iter()
            .filter(|_| mistake.is_none())
            .try_for_each(|locked| locked.check_parents(&layers))?;
        let has_sources = |stage: &str, location| {
            locked.as_ref().is_some_and(|locked| locked.has_sources(stage, location))
        };
        let workflow = match mistake {
            Some(mistake) => Err(vec![mistake]),
            None => Workflow::new(layers.clone(), &overrides, &REGISTRY, &has_sources),
        };
        Ok(Workflow { locked, ..workflow.map_err(|mistakes| Failure::Mistakes(layers, mistakes))? })
    }

    pub fn options(&self) -> RunOptions {
        RunOptions { remote: self.remote.clone(), ..RunOptions::default() }
    }

    pub fn store(&self) -> Result<Store, Failure> {
        self.cache.store(Some(&self.file))
    }

    /// The first line of a run's record.
    pub fn start(&self, workflow: &Workflow, store: &Store, targets: &[String]) -> Start {
        Start {
            pipeline: store.path_from_here(&self.file).to_string_lossy().into_owned(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            targets: targets.to_vec(),
            set: public_overrides(workflow),
            force: vec![],
            device: Device::Auto.to_string(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            commit: self.commit(),
        }
    }

    /// That of the git repository that holds the pipeline.
    pub fn commit(&self) -> Option<String> {
        let folder =
            project_folder(Some(&self.file)).ok().filter(|folder| folder.join(".git").exists())?;
        let mut git = std::process::Command::new("git");
        let output =
            git.args(["rev-parse", "--verify", "HEAD"]).current_dir(folder).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// Each `--set`, as it may be stored or shown to others.
pub fn public_overrides(workflow: &Workflow) -> Vec<String> {
    let public = |set: &Override| {
        let mut value = set.value.clone();
        hide_secrets(&mut value);
        set.with_value(value).text
    };
    workflow.pipeline.overrides.iter().map(public).collect()
}

/// The stages that these names, globs or arms stand for. With none, all of them.
pub fn targets(workflow: &Workflow, names: &[String]) -> Result<Vec<usize>, Failure> {
    if names.is_empty() {
        Ok((0..workflow.stages.len()).collect())
    } else {
        select(workflow, names)
    }
}

fn select(workflow: &Workflow, names: &[String]) -> Result<Vec<usize>, Failure> {
    let found = names.iter().map(|name| workflow.select(&Reference::parse(name)));
    found.collect::<Result<Vec<_>, _>>().map(|found| found.concat()).map_err(Failure::Usage)
}

#[derive(clap::Args)]
pub struct Selection {
    /// The stages, with all that they need: names, globs such as 'eval_*', or arms such as sft@lr=0.001 [default: all]
    pub stages: Vec<String>,
    /// Run these stages although they are cached. One that downloads asks again what its source holds
    #[arg(long, value_name = "STAGE")]
    pub force: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Selection {
    /// The stages to bring up to date, and those of them that are forced.
    pub fn resolve(&self, workflow: &Workflow) -> Result<(Vec<usize>, BTreeSet<usize>), Failure> {
        let (targets, force) = (targets(workflow, &self.stages)?, select(workflow, &self.force)?);
        if let Some(step) =
            force.iter().map(|&index| &workflow.stages[index]).find(|step| step.stage.pin.is_some())
        {
            return Err(Failure::Usage(format!(
                "`{}` is pinned; remove its `pin` to run it",
                step.name
            )));
        }
        Ok(([targets, force.clone()].concat(), force.into_iter().collect()))
    }
}

/// Where models run, and what may be reached.
#[derive(clap::Args)]
pub struct Reach {
    /// Where models run: auto, cpu, cuda:N, metal, or portable (the GPU's code on the CPU)
    #[arg(long, env = "TUNEGRAPH_DEVICE", default_value = "auto")]
    device: Device,
    /// Let the pipeline send rows to this host. OpenAI, Tavily and this machine need no permission
    #[arg(long = "allow-host", value_name = "HOST")]
    allowed_hosts: Vec<String>,
    /// Download nothing, and call no other machine
    #[arg(long)]
    pub offline: bool,
}

impl Reach {
    pub fn options(&self, project: &Project) -> RunOptions {
        RunOptions {
            device: self.device.to_string(),
            gpus: self.device.gpus().iter().map(Device::to_string).collect(),
            allowed_hosts: self.allowed_hosts.clone(),
            offline: self.offline,
            ..project.options()
        }
    }
}
