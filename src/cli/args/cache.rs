//! The `--cache-dir` flag, and where the cache is without it.

use std::path::{Path, PathBuf};

use crate::cli::command_error::CommandError;
use crate::cli::git::project_root;
use crate::store::{FORMAT_FOLDER, Store};

/// The argument that locates the cache.
#[derive(clap::Args)]
pub struct CacheArgs {
    /// The folder that holds the cached results [default: cache/ at the root of the pipeline's git
    /// repository, or else beside the pipeline]
    #[arg(long, env = "TUNEGRAPH_CACHE", value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,
}

impl CacheArgs {
    /// Returns the cache for a pipeline file, or for the working directory if there is no file.
    /// The cache need not exist yet.
    pub fn store(&self, pipeline_file: Option<&Path>) -> Result<Store, CommandError> {
        if let Some(folder) = &self.cache_dir {
            return Ok(Store::new(folder.clone()));
        }
        let cache = project_root(pipeline_file)?.join("cache");
        let relative = cache.strip_prefix(std::env::current_dir()?).unwrap_or(&cache);
        Ok(Store::new(relative.to_owned()))
    }

    /// Returns the cache, or an error if nothing was ever stored there. Commands that inspect the
    /// cache use this, so that a wrong folder is not mistaken for an empty cache.
    pub fn existing_store(&self, pipeline_file: Option<&Path>) -> Result<Store, CommandError> {
        let store = self.store(pipeline_file)?;
        if !store.root().join(FORMAT_FOLDER).is_dir() {
            return Err(CommandError::Usage(format!(
                "nothing has been stored in {}; run a pipeline first, go to its folder, or give \
                 --cache-dir",
                store.root().display()
            )));
        }
        Ok(store)
    }
}
