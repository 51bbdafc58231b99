//! Turns the rows of a table into the sequences that a trainer sees, and reports what is left out.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::omissions::OmissionCounts;
use crate::engine::Job;
use crate::model::pack::TokenSequence;
use crate::model::text::omissions::Omissions;
use crate::model::text::prompt::TrainingExample;
use crate::model::text::rows::{example_from_row, has_blank_completion};
use crate::model::text::tokenizer::Tokenizer;
use crate::table::{Row, Table, cell};
use crate::text::{counted, quoted_few, shorten};
use crate::train::epochs::RowSequences;

pub const DEFAULT_MAX_LENGTH: usize = 1024;

/// How a trainer reads a row.
#[derive(Clone, Copy)]
pub struct RowFormat {
    /// Returns the row's examples, or none if its completion is blank.
    pub read_examples: fn(&Row) -> Result<Vec<TrainingExample>>,
    /// This says what a usable row has. It completes the error "no row of `data` has …".
    pub requirement: &'static str,
}

/// A row of supervised fine-tuning is one example.
pub const SFT_ROWS: RowFormat = RowFormat {
    read_examples: |row| {
        Ok(if has_blank_completion(row) { vec![] } else { vec![example_from_row(row)?] })
    },
    requirement: "a completion or an assistant's turn",
};

/// Encodes the rows of one table, one at a time.
pub struct RowEncoder<'a> {
    tokenizer: &'a Tokenizer,
    format: RowFormat,
    max_length: usize,
    num_rows: usize,
    num_kept: usize,
    num_blank: usize,
    num_truncated: usize,
    /// The roles in conversations that have no reply, of which one may be a misspelt `assistant`.
    roles_without_reply: BTreeSet<String>,
    omissions: OmissionCounts,
}

impl<'a> RowEncoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, format: RowFormat, max_length: usize) -> Self {
        Self {
            tokenizer,
            format,
            max_length,
            num_rows: 0,
            num_kept: 0,
            num_blank: 0,
            num_truncated: 0,
            roles_without_reply: BTreeSet::new(),
            omissions: OmissionCounts::default(),
        }
    }

    /// Returns the row's sequences, cut to `max_length`, or `None` if it has nothing to learn.
    pub fn encode(&mut self, row: &Row) -> Result<Option<RowSequences>> {
        self.num_rows += 1;
        let mut omissions = Omissions::new();
        let mut examples = vec![];
        for example in (self.format.read_examples)(row)? {
            let sequences = self.tokenizer.encode_and_check(row, &example, &mut omissions)?;
            if let (TrainingExample::Chat { chat, .. }, []) = (&example, &sequences[..]) {
                let roles = chat.messages.iter().map(|message| cell::display(&message["role"]));
                self.roles_without_reply.extend(roles.map(|role| shorten(&role, 40)));
            }
            examples.push(sequences);
        }
        self.omissions.add_row(omissions);
        self.num_blank += usize::from(examples.is_empty());
        let is_too_long = |sequence: &TokenSequence| sequence.tokens.len() > self.max_length;
        self.num_truncated += usize::from(examples.iter().flatten().any(is_too_long));

        for sequences in &mut examples {
            truncate_example(sequences, self.max_length);
        }
        let is_equal_pair = matches!(&examples[..], [chosen, rejected] if chosen == rejected);
        if examples.is_empty() || examples.iter().any(Vec::is_empty) || is_equal_pair {
            return Ok(None);
        }
        self.num_kept += 1;
        Ok(Some(examples.concat()))
    }

    /// Returns how many rows had nothing to learn.
    pub fn num_dropped(&self) -> usize {
        self.num_rows - self.num_kept
    }

    /// Adds notes on what was cut or left out of `table`. Fails if no row had anything to learn.
    pub fn report(&self, job: &Job, table: &Table) -> Result<()> {
        let Self { num_rows, num_blank, num_truncated, max_length, .. } = *self;
        ensure!(num_rows > 0, "`{}` has no rows", table.name);
        if self.num_kept == 0 {
            bail!("no row of `{}` has {}{}", table.name, self.format.requirement, self.why_none());
        }
        if num_truncated > 0 {
            job.note(format!("{num_truncated} of {num_rows} rows were cut to {max_length} tokens"));
        }
        if num_blank > 0 {
            let rows = counted(num_blank, "row");
            job.note(format!("in {rows} of `{}`, `completion` is blank or null", table.name));
        }
        self.omissions.report(job, table);
        Ok(())
    }

    /// Returns the end of the error for a table with no usable row.
    fn why_none(&self) -> String {
        if self.num_truncated > 0 {
            format!(" within {} tokens; raise `max_length`", self.max_length)
        } else if self.num_blank > 0 {
            ": `completion` is blank or null".to_owned()
        } else if let Some(omission) = self.omissions.cause_of_loss() {
            format!(": {omission}")
        } else if !self.roles_without_reply.is_empty() {
            format!(
                ": the roles are {}, and a reply needs the role `assistant`, without `weight: 0`",
                quoted_few(&self.roles_without_reply)
            )
        } else {
            String::new()
        }
    }
}

/// Cuts each sequence of an example, and removes those that have no target left.
fn truncate_example(sequences: &mut Vec<TokenSequence>, max_length: usize) {
    sequences.iter_mut().for_each(|sequence| sequence.truncate(max_length));
    sequences.retain(|sequence| !sequence.targets.is_empty());
    if let Some(first) = sequences.first_mut() {
        first.continues_example = false;
    }
}
