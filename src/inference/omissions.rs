//! Counts the rows of which the model does not see everything, and tells the user.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::engine::Job;
use crate::model::text::omissions::{Omission, Omissions};
use crate::model::text::prompt::Prompt;
use crate::model::text::tokenizer::Tokenizer;
use crate::table::{Row, Table};
use crate::text::counted;

/// The number of rows that have each omission.
#[derive(Default)]
pub struct OmissionCounts(BTreeMap<Omission, usize>);

impl OmissionCounts {
    pub fn add_row(&mut self, omissions: Omissions) {
        for omission in omissions {
            *self.0.entry(omission).or_default() += 1;
        }
    }

    /// Counts a row that gives the model only a prompt.
    pub fn add_prompt(&mut self, tokenizer: &Tokenizer, row: &Row, prompt: &Prompt) -> Result<()> {
        self.add_row(tokenizer.prompt_omissions(row, prompt)?);
        Ok(())
    }

    /// Returns an omission that can leave a row with nothing to learn, if some row has one.
    pub fn cause_of_loss(&self) -> Option<&Omission> {
        use Omission::{Greeting, Thinking, ThinkingOff, ToolCalls};
        self.0
            .keys()
            .find(|omission| matches!(omission, ToolCalls | Thinking | ThinkingOff | Greeting))
    }

    /// Adds a note for each kind of omission in `table`.
    pub fn report(&self, job: &Job, table: &Table) {
        for (omission, &num_rows) in &self.0 {
            job.note(format!("in {} of `{}`, {omission}", counted(num_rows, "row"), table.name));
        }
    }
}
