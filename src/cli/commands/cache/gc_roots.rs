//! Finds what keeps a result in the cache, however old it is.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use super::gc::GcArgs;
use super::mentions;
use crate::cli::args::{PipelineArgs, all_stages};
use crate::cli::command_error::CommandError;
use crate::cli::git::{is_repository_root, project_root};
use crate::engine::lock::LockFile;
use crate::engine::{Engine, RunOptions, StageStatus};
use crate::store::gc::MentionedHashes;
use crate::store::usage::{CacheUsage, ResultUsage};
use crate::store::{Hash, Store};

/// The reasons to keep a result. With `--current`, only `protected_pipelines` is filled in.
#[derive(Default)]
pub struct GcRoots<'a> {
    /// The pipelines that this command may not touch. Every result that they have used is kept.
    pub protected_pipelines: BTreeSet<&'a String>,
    /// The keys of each stage's last result, and of the results that a run would use now.
    pub current_keys: HashSet<Hash>,
    /// What the lock files and the pins name.
    pub mentions: MentionedHashes,
    /// The pipelines that cannot be planned, each with the reason.
    pub doubtful_pipelines: BTreeMap<&'a String, String>,
}

impl<'a> GcRoots<'a> {
    pub fn find(args: &GcArgs, store: &Store, usage: &'a CacheUsage) -> Result<Self, CommandError> {
        let protected_pipelines = protected_pipelines(args, store, usage)?;
        let mut roots = Self { protected_pipelines, ..Self::default() };
        if !args.current {
            roots.current_keys.clone_from(&usage.latest_keys);
            mentions::add_project(&mut roots.mentions, &project_root(None)?);
            recorded_pipelines(usage).into_iter().for_each(|file| roots.add_pipeline(store, file));
        }
        Ok(roots)
    }

    pub fn has_protected_user(&self, used: &ResultUsage) -> bool {
        used.pipelines.iter().any(|pipeline| self.protected_pipelines.contains(pipeline))
    }

    /// Adds the results that a run of `file` would use now. A deleted file has none.
    fn add_pipeline(&mut self, store: &Store, file: &'a String) {
        let path = store.parent_folder().unwrap_or_default().join(file);
        mentions::add_file(&mut self.mentions, &path);
        mentions::add_file(&mut self.mentions, &LockFile::path_for(&path));
        if path.try_exists().is_ok_and(|exists| !exists) {
            return;
        }
        let Ok(workflow) = PipelineArgs::without_flags(path, store).load_workflow_offline_if(true)
        else {
            self.doubtful_pipelines
                .insert(file, "`tunegraph check` finds an error in it".to_owned());
            return;
        };
        let engine = Engine::new(&workflow, store, &(), RunOptions::default());
        for outcome in engine.plan(&all_stages(&workflow)) {
            self.current_keys.extend(outcome.key);
            if outcome.key.is_none() && outcome.status == StageStatus::Stale {
                self.doubtful_pipelines
                    .insert(file, format!("`{}`: {}", outcome.name, outcome.reason));
            }
        }
    }
}

/// Returns every pipeline that has used a result, by its path as the run records give it.
pub fn recorded_pipelines(usage: &CacheUsage) -> BTreeSet<&String> {
    usage.by_key.values().flat_map(|used| &used.pipelines).collect()
}

/// Returns the pipelines whose results must be kept: those that `--pipeline` does not name, or else
/// those of other projects. With `--other-projects` there are none.
fn protected_pipelines<'a>(
    args: &GcArgs,
    store: &Store,
    usage: &'a CacheUsage,
) -> Result<BTreeSet<&'a String>, CommandError> {
    let mut pipelines = recorded_pipelines(usage);
    let base_folder = store.parent_folder().unwrap_or_default();
    let project = project_root(None)?;
    for file in &args.pipelines {
        // Only the folder is resolved, because the file itself may have been deleted.
        let folder = store.portable_path(&file.with_file_name("."));
        let recorded_path = folder.join(file.file_name().unwrap_or_default());
        if !pipelines.remove(&recorded_path.to_string_lossy().into_owned()) {
            return Err(CommandError::Usage(format!(
                "{} has no results in {}; `tunegraph runs` lists the pipelines that have",
                file.display(),
                store.root().display()
            )));
        }
    }
    if args.other_projects {
        pipelines.clear();
    } else if args.pipelines.is_empty() {
        pipelines.retain(|pipeline| !is_in_project(&base_folder.join(pipeline), &project));
    }
    Ok(pipelines)
}

/// Returns whether `file` is below `project`. A git repository nested in there is another project.
fn is_in_project(file: &Path, project: &Path) -> bool {
    let mut folders = file.ancestors().skip(1);
    folders.find(|folder| *folder == project || is_repository_root(folder)) == Some(project)
}
