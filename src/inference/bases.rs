//! Keeps one copy of a model's base weights for all the stages of a process that use them.
//!
//! A base stays loaded after its last user ends, for the next stage. It is dropped when a stage needs
//! the memory for other weights. A GPU's bases are not shared between threads, because CUDA orders
//! work per thread.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;

use anyhow::Result;
use serde_json::Value;

use crate::model::files::{CONFIG, ModelFiles};
use crate::model::network::Network;
use crate::model::{Device, Precision, StoredModel, memory};
use crate::platform::{FileIdentity, file_identity};

static LOADED: Mutex<Vec<LoadedBase>> = Mutex::new(vec![]);

struct LoadedBase {
    identity: BaseIdentity,
    network: Box<dyn Network>,
}

#[derive(PartialEq)]
struct BaseIdentity {
    device: Device,
    gpu_thread: Option<ThreadId>,
    precision: Precision,
    config: Value,
    shards: Vec<(PathBuf, FileIdentity)>,
}

fn loaded() -> MutexGuard<'static, Vec<LoadedBase>> {
    LOADED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the base of `stored`, without its adapter. It is read only if it is not loaded already,
/// and only if it fits in the free memory.
pub fn share_or_load(
    stored: &StoredModel,
    files: &ModelFiles,
    device: Device,
    precision: Precision,
) -> Result<Box<dyn Network>> {
    let identify = |path: &Path| Ok((path.to_owned(), file_identity(&fs_err::metadata(path)?)));
    let identity = BaseIdentity {
        device,
        gpu_thread: (!device.gpus().is_empty()).then(|| std::thread::current().id()),
        precision,
        config: files.json(CONFIG)?,
        shards: files.base_weight_shards().map(identify).collect::<Result<_>>()?,
    };
    // The lock is held while loading, so arms that start together wait for one copy.
    let mut loaded = loaded();
    if let Some(base) = loaded.iter().find(|base| base.identity == identity) {
        return Ok(base.network.share());
    }
    loaded.retain(|base| base.network.is_shared());
    let bytes = memory::weight_bytes(&stored.config, precision);
    let advice = memory::smaller_model_advice(precision);
    memory::ensure_free(device, bytes, "to load this model", advice)?;
    let network = stored.load_base(device, precision)?;
    let shared = network.share();
    loaded.push(LoadedBase { identity, network });
    Ok(shared)
}

/// Drops the bases that nothing is using.
pub fn release_idle() {
    loaded().retain(|base| base.network.is_shared());
}

pub fn count_in_use() -> usize {
    loaded().iter().filter(|base| base.network.is_shared()).count()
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
            loaded().iter().filter(is_ours).count()
        };
        let arms = [load(Precision::Int8), load(Precision::Int8), load(Precision::Bf16)];
        assert_eq!(copies(), 2);
        drop(arms);
        let _next_stage = load(Precision::Int8);
        assert_eq!(copies(), 2);

        let shard = files.base_weight_shards().next().unwrap();
        let file = std::fs::File::options().write(true).open(shard).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let _after_the_change = load(Precision::Int8);
        let precisions: Vec<_> = loaded().iter().map(|base| base.identity.precision).collect();
        assert_eq!(precisions, [Precision::Int8; 2]);
    }
}
