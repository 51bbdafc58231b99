//! A pipeline's programs run only with `--allow-commands`, which nothing but the command line can give.

use super::Engine;
use crate::text::command_line;

/// A refusal lists at most this many commands.
const MAX_LISTED_COMMANDS: usize = 20;

impl Engine<'_> {
    /// Returns why a run of `targets` may not start, if a stage with no stored result has a program
    /// that the user has not allowed. A stage that waits for a stale input counts as having none.
    pub fn refusal_of_commands(&self, targets: &[usize]) -> Option<String> {
        let mut with_commands = self.workflow.graph.topological_order(targets.iter().copied());
        with_commands.retain(|&index| {
            let stage = &self.workflow.stages[index];
            stage.declaration.pin.is_none() && !stage.operator.commands().is_empty()
        });
        if self.options.allow_commands || with_commands.is_empty() {
            return None;
        }
        // A remote may have a result whose key needs a download. Offline, that plan downloads
        // nothing, and also sees what other tools have put in the hub's cache.
        let outcomes = if self.options.remote.is_some() || self.options.offline {
            self.plan_with_downloads(&with_commands)
        } else {
            self.plan(&with_commands)
        };
        let mut lines = vec![];
        for outcome in outcomes.iter().filter(|outcome| outcome.record.is_none()) {
            for command in outcome.external_access.iter().flat_map(|access| &access.commands) {
                lines.push(format!("  `{}` runs {}", outcome.name, command_line(command)));
            }
        }
        if lines.len() > MAX_LISTED_COMMANDS {
            let unlisted = lines.split_off(MAX_LISTED_COMMANDS).len();
            lines.push(format!("  and {unlisted} more, which `tunegraph plan` lists"));
        }
        (!lines.is_empty()).then(|| {
            format!(
                "this pipeline starts programs, so nothing was run:\n{}\n\
                 A program can do anything that you can. If you trust these, add --allow-commands",
                lines.join("\n")
            )
        })
    }
}
