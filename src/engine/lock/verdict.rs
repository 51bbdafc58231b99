//! How a stage's result compares with the lock file. `--json` prints these types.

use indexmap::IndexMap;
use serde::Serialize;

/// Whether a result has the bytes that the lock file records, and if not, why not.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LockBytesStatus {
    Same,
    /// The stage was not reproduced: the same settings gave other bytes, here or in an input.
    Differs,
    /// The stage, or one upstream of it, has been edited since it was locked.
    Edited,
    /// The lock file has no result for the stage.
    Unlocked,
}

/// The comparison of one stage's result with the lock file.
#[derive(Clone, Serialize)]
pub struct LockVerdict {
    pub bytes: LockBytesStatus,
    /// For each metric that differs, its value in the lock file and its value now.
    pub moved: IndexMap<String, [Option<f64>; 2]>,
}
