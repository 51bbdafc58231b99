//! The operator's version in a key, and the keys that a stage had under earlier versions.

use super::inputs::{MAP_ORDER, OPERATOR, hash_facts};
use crate::store::{Hash, KeyFact, KeyFacts};

const SEPARATOR: &str = " version ";

/// The key that the same parameters, inputs and sources had under an earlier version of the operator.
pub struct EarlierKey {
    pub version: u32,
    pub key: Hash,
}

/// Returns the value of the fact `OPERATOR`, such as `data.map version 1`.
pub fn operator_fact(name: &str, version: u32) -> String {
    format!("{name}{SEPARATOR}{version}")
}

/// Returns the version of the operator that `facts` hold.
pub fn version_in(facts: &KeyFacts) -> Option<u32> {
    facts.get(OPERATOR)?.value.split_once(SEPARATOR)?.1.parse().ok()
}

/// Returns the keys that `facts` would give with each version of the operator `name` before `current`.
pub fn earlier_keys(facts: &KeyFacts, name: &str, current: u32) -> Vec<EarlierKey> {
    let with_version = |version| {
        let mut facts = facts.clone();
        // No earlier version had this fact.
        facts.remove(MAP_ORDER);
        let fact = KeyFact { value: operator_fact(name, version), is_default: false };
        facts.insert(OPERATOR.to_owned(), fact);
        EarlierKey { version, key: hash_facts(&facts) }
    };
    (1..current).map(with_version).collect()
}
