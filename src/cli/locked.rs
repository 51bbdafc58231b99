//! Reading a pipeline together with its lock file, and telling how a run compares with it.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use super::display;
use super::failure::Failure;
use super::project::Project;
use crate::engine::lock::{Adoption, Agreement, Lock, Locked};
use crate::engine::{Engine, RemoteCache, StageOutcome, StageStatus};
use crate::model::cpu_description;
use crate::pipeline::layers::read_text;
use crate::report::format;
use crate::store::{Hash, Store};
use crate::table::to_row;

/// The shelf of each pipeline's `Adoption`.
const ADOPTED: &str = "adopted";
const MOST_MOVES: usize = 3;

fn name(store: &Store, pipeline: &Path) -> Hash {
    Hash::of_parts([store.path_from_here(pipeline).as_os_str().as_encoded_bytes()])
}

pub fn refuse_drift(engine: &Engine, targets: &[usize]) -> Result<()> {
    let drifts = engine.drifts(targets);
    ensure!(drifts.is_empty(), drifts.join("\n       "));
    Ok(())
}

/// After a run with `--locked`, the lock stands in for what this machine lacked, with or without the flag.
pub fn adopt(engine: &Engine, store: &Store, project: &Project) {
    if project.locked {
        let remote = project.remote.clone().or_else(|| adoption(store, &project.file)?.remote);
        // A cache that cannot be written can still be read.
        let _ = store.remember(
            ADOPTED,
            name(store, &project.file),
            &Adoption { remote, lacked: engine.lacked() },
        );
    }
}

pub fn adoption(store: &Store, pipeline: &Path) -> Option<Adoption> {
    store.recall(ADOPTED, name(store, pipeline))
}

pub fn read(store: &Store, pipeline: &Path, is_binding: bool) -> Result<Option<Locked>, Failure> {
    let (path, adopted) = (Lock::beside(pipeline), adoption(store, pipeline));
    let lock = match is_binding {
        true if !path.exists() => Err(anyhow!(
            "there is no {}; `tunegraph lock {}` writes it",
            path.display(),
            pipeline.display()
        )),
        true => Lock::read(&path).map(Some),
        false => Ok(adopted.as_ref().and_then(|_| Lock::read(&path).ok())),
    };
    let lock = lock.map_err(|error| Failure::Usage(format!("{error:#}")))?;
    Ok(lock.map(|lock| Locked::new(lock, path, is_binding, adopted.unwrap_or_default())))
}

/// The text of the file at `depth` among those that a pipeline extends.
pub fn parent(
    locked: Option<&Locked>,
    supply: &RemoteCache,
    (path, depth): (&Path, usize),
) -> Result<String> {
    let known = locked.filter(|_| !path.exists()).and_then(|locked| {
        locked.lock.parents.get(depth).filter(|parent| locked.may_stand_in(parent.hash))
    });
    let is_it = |known: &str| Path::new(known).file_name() == path.file_name();
    let Some(parent) = known.filter(|parent| is_it(&parent.whence.to_string())) else {
        return read_text(path);
    };
    locked.iter().flat_map(|locked| &locked.adoption.remote).for_each(|remote| supply.meet(remote));
    let copy = supply.fetch("", parent.hash).map_err(|why| {
        anyhow!(
            "{} is not here, and {why}; put it back, or have it pushed with `cache push --sources`",
            path.display()
        )
    })?;
    read_text(&copy)
}

/// A table of the stages that ran or are not as locked, and a last line.
pub fn comparison(locked: &Locked, outcomes: &[StageOutcome]) -> Result<String> {
    let judged = Vec::from_iter(
        outcomes.iter().filter_map(|outcome| Some((outcome, outcome.locked.as_ref()?))),
    );
    let word = |outcome: &StageOutcome, bytes| match bytes {
        Agreement::Same if outcome.status == StageStatus::Ran => "reproduced",
        Agreement::Same => "as locked",
        Agreement::Differs => "not reproduced",
        Agreement::Edited => "edited since",
        Agreement::Unlocked => "not in the lock",
    };
    let told = judged.iter().filter(|(outcome, verdict)| {
        outcome.status == StageStatus::Ran || verdict.bytes != Agreement::Same
    });
    let rows = told.map(|(outcome, verdict)| {
        let moved = verdict
            .moved
            .iter()
            .filter(|(name, _)| !name.ends_with("_low") && !name.ends_with("_high"));
        let mut moves = Vec::from_iter(moved.map(|(name, values)| match *values {
            [Some(was), Some(is)] => format!(
                "{name} {} → {} ({}{})",
                format::number(was),
                format::number(is),
                if is > was { "+" } else { "" },
                format::number(is - was)
            ),
            [Some(_), None] => format!("{name} is gone"),
            [None, _] => format!("{name} is new"),
        }));
        if moves.len() > MOST_MOVES + 1 {
            let more = moves.split_off(MOST_MOVES).len();
            moves.push(format!("and {more} more, which --json lists"));
        }
        let metrics = (!moves.is_empty()).then(|| ("metrics".to_owned(), moves.join("\n").into()));
        Ok(to_row(json!({"stage": outcome.name, "bytes": word(outcome, verdict.bytes)}))?
            .into_iter()
            .chain(metrics)
            .collect())
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let mut lines =
        Vec::from_iter((!rows.is_empty()).then(|| format!("\n{}", display::table(&rows))));
    let tally = format::tally(
        judged.iter().map(|(outcome, verdict)| word(outcome, verdict.bytes).to_owned()),
    );
    lines.push(format!("against {}: {tally}", locked.path.display()));
    let (Lock { cpu, tunegraph, .. }, here) = (&locked.lock, cpu_description());
    if judged.iter().any(|(_, verdict)| verdict.bytes == Agreement::Differs) {
        let version = env!("CARGO_PKG_VERSION");
        lines.push(display::printable(&match (cpu, &**tunegraph) == (&here, version) {
            true => "a GPU rounds differently, and a service may answer differently".to_owned(),
            false => format!("it was locked with tunegraph {tunegraph} on {cpu}, and this is {version} on {here}; kinds of CPU round differently"),
        }));
    }
    Ok(lines.join("\n"))
}
