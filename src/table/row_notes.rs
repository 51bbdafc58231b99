//! Counts the rows of which something is worth telling the user.

use indexmap::IndexMap;

use crate::text::counted;

/// For each remark, the number of rows that it is true of.
#[derive(Default)]
pub struct RowNotes(IndexMap<String, usize>);

impl RowNotes {
    /// Counts one row. `remark` follows the words "in 3 rows, ".
    pub fn add(&mut self, remark: &str) {
        match self.0.get_mut(remark) {
            Some(count) => *count += 1,
            None => self.0.extend([(remark.to_owned(), 1)]),
        }
    }

    pub fn add_if(&mut self, is_true: bool, remark: &str) {
        if is_true {
            self.add(remark);
        }
    }

    pub fn into_notes(self) -> impl Iterator<Item = String> {
        self.0.into_iter().map(|(remark, count)| format!("in {}, {remark}", counted(count, "row")))
    }
}
