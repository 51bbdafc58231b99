//! Counts what became of a stage's requests, for its metrics and notes.

use std::collections::BTreeSet;

use crate::text::{counted, quoted};

#[derive(Default)]
pub struct RequestTally {
    /// How many requests were not in the cache, which `max_requests` limits.
    pub sent: usize,
    /// How many requests have a reply, whether new or cached.
    pub answered: usize,
    /// How many requests the server refused or could not finish.
    pub failed: usize,
    /// How many cached replies came from another port or path of the same host.
    pub from_other_url: usize,
    /// The fields that were left out because the server does not take them.
    pub dropped_fields: BTreeSet<String>,
}

impl RequestTally {
    pub fn notes(&self) -> Vec<String> {
        let mut notes = vec![];
        if self.failed > 0 {
            notes.push(format!(
                "the server failed {}; --force on this stage sends only those again",
                counted(self.failed, "request")
            ));
        }
        if self.from_other_url > 0 {
            notes.push(format!(
                "for {}, the stored reply from another URL on this host was reused; if that was \
                 another server, set `server_id`",
                counted(self.from_other_url, "request")
            ));
        }
        if !self.dropped_fields.is_empty() {
            let fields = quoted(&self.dropped_fields);
            notes.push(format!("the server does not take {fields}, so it used its own default"));
        }
        notes
    }
}
