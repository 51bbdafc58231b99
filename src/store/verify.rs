//! Rehashes every blob, to find damage that left a file's size and timestamps unchanged.

use std::collections::HashSet;

use rayon::prelude::*;

use super::layout::{BLOBS, RECORDS};
use super::{Hash, Store};

/// What `Store::verify` checked, and what it found.
pub struct VerifyReport {
    /// The number of records that were checked.
    pub result_count: usize,
    /// The number of blobs that were checked.
    pub blob_count: usize,
    /// The cache key of each result that cannot be used, with the reason.
    pub faults: Vec<(Hash, String)>,
}

impl Store {
    /// Checks every record and blob. The memoized hash of a damaged blob is dropped, so the stage
    /// that made it will run again.
    pub fn verify(&self) -> VerifyReport {
        let blobs: HashSet<Hash> = self.list_objects(BLOBS).collect();
        let is_damaged = |&hash: &Hash| Hash::of_file(&self.blob_path(hash)).ok() != Some(hash);
        let damaged: HashSet<Hash> = blobs.par_iter().copied().filter(is_damaged).collect();
        for &hash in &damaged {
            self.forget_hash(&self.blob_path(hash));
        }

        let keys: Vec<Hash> = self.list_objects(RECORDS).collect();
        let faults =
            keys.iter().filter_map(|&key| Some((key, self.find_fault(key, &damaged)?))).collect();
        VerifyReport { result_count: keys.len(), blob_count: blobs.len(), faults }
    }

    /// Returns the reason why the result for `key` cannot be used, if there is one.
    fn find_fault(&self, key: Hash, damaged_blobs: &HashSet<Hash>) -> Option<String> {
        let Some(record) = self.record(key) else {
            return Some(format!("{} cannot be read", self.object_path(RECORDS, key).display()));
        };
        for hash in record.blobs() {
            let path = self.blob_path(hash);
            if damaged_blobs.contains(&hash) {
                return Some(format!("{} has other bytes than it was stored with", path.display()));
            }
            // This asks the disk, because a run may have stored the blob since the blobs were listed.
            if !path.exists() {
                return Some(format!("{} is missing", path.display()));
            }
        }
        None
    }
}
