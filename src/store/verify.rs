//! Reading every stored byte, to find damage that left a file's size and times as they were.

use std::collections::HashSet;

use rayon::prelude::*;

use super::{Hash, Store};

pub struct Verdict {
    pub results: usize,
    pub blobs: usize,
    /// Each result that cannot be used, with the reason.
    pub faults: Vec<(Hash, String)>,
}

impl Store {
    /// A damaged blob is no longer trusted afterwards, so the stage that made it runs again.
    pub fn verify(&self) -> Verdict {
        let blobs: HashSet<Hash> = self.shelved("blobs").collect();
        let is_damaged = |hash: &&Hash| Hash::of_file(&self.blob(**hash)).ok() != Some(**hash);
        let damaged: HashSet<&Hash> = blobs.par_iter().filter(is_damaged).collect();
        damaged.iter().for_each(|&&hash| self.forget_stamp(&self.blob(hash)));

        let fault = |key: Hash| {
            let Some(record) = self.record(key) else {
                return Some(format!("{} cannot be read", self.path("records", key).display()));
            };
            // A run may have stored it since the blobs were listed.
            let hash = record
                .blobs()
                .find(|&hash| damaged.contains(&hash) || !self.blob(hash).exists())?;
            let state = if damaged.contains(&hash) {
                "has other bytes than it was stored with"
            } else {
                "is missing"
            };
            Some(format!("{} {state}", self.blob(hash).display()))
        };
        let keys = Vec::from_iter(self.shelved("records"));
        let faults = keys.iter().filter_map(|&key| Some((key, fault(key)?))).collect();
        Verdict { results: keys.len(), blobs: blobs.len(), faults }
    }
}
