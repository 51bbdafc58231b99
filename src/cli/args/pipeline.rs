//! The arguments that name a pipeline, and how its file is loaded into a `Workflow`.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::error::ErrorKind;

use super::cache::CacheArgs;
use crate::cli::command_error::CommandError;
use crate::cli::lock_file;
use crate::engine::lock::ActiveLock;
use crate::engine::{Engine, RemoteCache, RunOptions, Workflow};
use crate::ops::REGISTRY;
use crate::pipeline::layers::{FileLayers, read_text};
use crate::pipeline::overrides::Override;
use crate::store::Store;
use crate::store::remote::RemoteAddress;

/// The arguments of every command that reads a pipeline.
#[derive(clap::Args)]
pub struct PipelineArgs {
    /// The pipeline's YAML file
    pub file: PathBuf,
    /// Override a parameter, a matrix axis, or a value under a stage's `with`, such as lr=1e-3 or
    /// sft.lora.rank=16. May be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    overrides: Vec<Override>,
    /// Use the source files and --set values that the lock file records, and refuse a source that
    /// has changed since
    #[arg(long)]
    pub locked: bool,
    /// A remote cache that shares results between machines: a folder, s3://BUCKET/PATH, gs://…,
    /// az://… or https://…
    #[arg(
        long,
        env = "TUNEGRAPH_REMOTE",
        value_name = "URL",
        value_parser = AddressParser,
        hide_env_values = true
    )]
    pub remote: Option<RemoteAddress>,
    #[command(flatten)]
    cache: CacheArgs,
}

impl PipelineArgs {
    /// Returns the arguments of a command that names only this file and this cache.
    pub fn without_flags(file: PathBuf, store: &Store) -> Self {
        let cache = CacheArgs { cache_dir: Some(store.root().to_owned()) };
        Self { file, overrides: vec![], locked: false, remote: None, cache }
    }

    pub fn store(&self) -> Result<Store, CommandError> {
        self.cache.store(Some(&self.file))
    }

    /// Returns the default options, with the remote cache if one was given.
    pub fn run_options(&self) -> RunOptions {
        RunOptions { remote: self.remote.clone(), ..RunOptions::default() }
    }

    /// Reads the pipeline, the files that it extends and its lock file, and checks them.
    pub fn load_workflow(&self) -> Result<Workflow, CommandError> {
        self.load_workflow_offline_if(false)
    }

    /// Does what `load_workflow` does. If `is_offline`, a missing parent file is not fetched over
    /// the network.
    pub fn load_workflow_offline_if(&self, is_offline: bool) -> Result<Workflow, CommandError> {
        let text =
            read_text(&self.file).map_err(|error| CommandError::Usage(format!("{error:#}")))?;
        let store = self.store()?;
        let locked = lock_file::load(&store, &self.file, self.locked)?;
        let overrides = self.merged_overrides(locked.as_ref())?;

        let remote_cache = RemoteCache::new(&store, &(), self.remote.clone(), is_offline);
        let parents_read = Cell::new(0);
        let read_parent = |path: &Path| {
            let depth = parents_read.replace(parents_read.get() + 1);
            lock_file::read_parent(locked.as_ref(), &remote_cache, path, depth)
        };
        let (layers, diagnostic) = FileLayers::read(&self.file, text, &read_parent);
        let layers = Arc::new(layers);
        if let Some(diagnostic) = diagnostic {
            return Err(CommandError::InvalidPipeline { layers, diagnostics: vec![diagnostic] });
        }
        if let Some(locked) = &locked {
            locked.check_parents(&layers)?;
        }

        let lock_has_sources = |stage: &str, location| {
            locked.as_ref().is_some_and(|locked| locked.has_sources(stage, location))
        };
        match Workflow::new(layers.clone(), &overrides, &REGISTRY, &lock_has_sources) {
            Ok(workflow) => Ok(Workflow { lock: locked, ..workflow }),
            Err(diagnostics) => Err(CommandError::InvalidPipeline { layers, diagnostics }),
        }
    }

    /// Returns the `--set` values to apply. With `--locked`, those of the lock file come first,
    /// except where the command line sets the same path.
    fn merged_overrides(&self, locked: Option<&ActiveLock>) -> Result<Vec<Override>, CommandError> {
        let mut overrides: Vec<Override> = vec![];
        if self.locked
            && let Some(locked) = locked
        {
            for text in &locked.file.set {
                let from_lock: Override = text.parse().map_err(|reason| {
                    CommandError::Usage(format!("`set` in {}: {reason}", locked.path.display()))
                })?;
                if self.overrides.iter().all(|given| given.path != from_lock.path) {
                    overrides.push(from_lock);
                }
            }
        }
        overrides.extend(self.overrides.iter().cloned());
        Ok(overrides)
    }

    /// Records in the cache that the lock file is in use, if `--locked` was given.
    pub fn adopt_lock(&self, engine: &Engine, store: &Store) {
        if self.locked {
            lock_file::save_adoption(engine, store, &self.file, self.remote.clone());
        }
    }
}

/// The parser of `--remote`. clap's own error would repeat the value, which may hold a password.
#[derive(Clone)]
struct AddressParser;

impl clap::builder::TypedValueParser for AddressParser {
    type Value = RemoteAddress;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<RemoteAddress, clap::Error> {
        text.to_string_lossy().parse().map_err(|reason| {
            clap::Error::raw(ErrorKind::InvalidValue, format!("--remote: {reason}\n"))
        })
    }
}
