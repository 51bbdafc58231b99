//! Keeps one copy of a model's base weights for all the stages of a process that use them.
//!
//! A base stays loaded after its last user ends, for the next stage. It is dropped when a stage asks
//! for another. CUDA orders work per thread, so a GPU's bases belong to one thread and end with it.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use serde_json::Value;

use crate::model::files::{CONFIG, ModelFiles};
use crate::model::network::Network;
use crate::model::{Device, Precision, StoredModel, memory};
use crate::store::FileStamp;

static ON_CPU: Mutex<Vec<LoadedBase>> = Mutex::new(vec![]);
thread_local!(static ON_GPUS: RefCell<Vec<LoadedBase>> = const { RefCell::new(vec![]) });

struct LoadedBase {
    identity: BaseIdentity,
    network: Box<dyn Network>,
}

#[derive(PartialEq)]
struct BaseIdentity {
    device: Device,
    precision: Precision,
    config: Value,
    shards: Vec<(PathBuf, FileStamp)>,
}

fn with_bases<T>(is_gpu: bool, visit: impl FnOnce(&mut Vec<LoadedBase>) -> T) -> T {
    if is_gpu {
        ON_GPUS.with_borrow_mut(visit)
    } else {
        visit(&mut ON_CPU.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Returns the base of `stored`, without its adapter. It is read only if it is not loaded already,
/// and only if it fits in the free memory.
///
/// A lock is held while it loads, so that arms which start together wait for one copy. It must
/// therefore not be called from within a parallel loop.
pub fn share_or_load(
    stored: &StoredModel,
    files: &ModelFiles,
    device: Device,
    precision: Precision,
) -> Result<Box<dyn Network>> {
    let identify = |path: &Path| Ok((path.to_owned(), FileStamp::of(path)?));
    let identity = BaseIdentity {
        device,
        precision,
        config: files.json(CONFIG)?,
        shards: files.base_weight_shards().map(identify).collect::<Result<_>>()?,
    };
    with_bases(!device.gpus().is_empty(), |bases| {
        bases.retain(|base| base.identity == identity || base.network.is_shared());
        if let Some(base) = bases.iter().find(|base| base.identity == identity) {
            return Ok(base.network.share());
        }
        let bytes = memory::weight_bytes(&stored.config, precision);
        let advice = memory::smaller_model_advice(precision);
        memory::ensure_free(device, bytes, "to load this model", advice)?;
        let network = stored.load_base(device, precision)?;
        let shared = network.share();
        bases.push(LoadedBase { identity, network });
        Ok(shared)
    })
}

/// Drops the bases that earlier stages left in main memory, unless something is using them.
pub fn release_idle() {
    with_bases(false, |bases| bases.retain(|base| base.network.is_shared()));
}

pub fn count_in_use(device: Device) -> usize {
    let is_gpu = !device.gpus().is_empty();
    with_bases(is_gpu, |bases| bases.iter().filter(|base| base.network.is_shared()).count())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{TinyModel, files_in};

    #[test]
    fn a_base_is_read_once_for_each_precision_and_again_when_its_file_changes() {
        let tiny = TinyModel::new("llama");
        let (stored, files) = (tiny.stored(), files_in(&[tiny.folder()]));
        let load = |precision| share_or_load(&stored, &files, Device::Cpu, precision).unwrap();
        let copies = || {
            let is_ours = |base: &&LoadedBase| base.identity.shards[0].0.starts_with(tiny.folder());
            with_bases(false, |bases| bases.iter().filter(is_ours).count())
        };
        let arms = [load(Precision::Int8), load(Precision::Int8), load(Precision::Bf16)];
        assert_eq!(copies(), 2);
        drop(arms);
        let _next_stage = load(Precision::Int8);
        assert_eq!(copies(), 1);

        let shard = files.base_weight_shards().next().unwrap();
        let file = std::fs::File::options().write(true).open(shard).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let _after_the_change = load(Precision::Int8);
        assert_eq!(copies(), 2);
    }
}
