//! `data.exclude` removes the rows of one table that also occur in another.

use std::collections::HashSet;

use crate::ops::prelude::*;
use crate::table::ngrams::Ngrams;
use crate::table::row_key::{self, RowKey};
use crate::text::counted;

/// Drops the rows that are also in `other`, to keep test problems out of training.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataExclude {
    /// The columns to compare. Defaults to the first of these that both tables have: `nums` (in any
    /// order) and `target`, `question`, `prompt`, `messages`, `text`.
    on: Vec<String>,
    /// Also drop a row that shares this many words in a row with `other`, in the columns of `on`.
    /// Case and punctuation are ignored. The metric `overlapping` counts the rows that only this drops.
    #[schemars(range(min = 1))]
    ngram: Option<usize>,
}

impl Operator for DataExclude {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "data.exclude",
            [TABLE.input("data"), TABLE.input("other")],
            [TABLE.output("data")],
        )
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let other = job.table("other")?;
        let key_columns = row_key::key_columns(&self.on, &[&data, &other])?;
        let excluded_keys: HashSet<RowKey> =
            other.map(|row| RowKey::from_row(&row, &key_columns))?.collect::<Result<_>>()?;
        let overlaps = self
            .ngram
            .map(|length| Ngrams { columns: &key_columns, length }.overlaps(&data, &other));
        let mut overlaps = overlaps.transpose()?.into_iter().flatten();
        let mut num_overlapping = 0;
        let rows = data.map(|row| {
            let is_equal = excluded_keys.contains(&RowKey::from_row(&row, &key_columns)?);
            let is_overlapping = overlaps.next() == Some(true);
            num_overlapping += usize::from(is_overlapping && !is_equal);
            Ok((!is_equal && !is_overlapping).then_some(row))
        })?;
        let num_kept = job.write("data", rows.filter_map(Result::transpose))?;
        job.record_metric("excluded", (data.count()? - num_kept) as f64);
        if let Some(length) = self.ngram {
            if let num_short @ 1.. =
                (Ngrams { columns: &key_columns, length }).count_short_rows(&other)?
            {
                job.note(format!(
                    "in {} of `{}`, there are fewer than {length} words with spaces between, so only an exact copy is dropped",
                    counted(num_short, "row"),
                    other.name
                ));
            }
            job.record_metric("overlapping", num_overlapping as f64);
        }
        if num_overlapping > num_kept {
            job.note(
                "`ngram` dropped most rows; if they share an instruction, name a column without it \
                 in `on`, or raise `ngram`",
            );
        }
        Ok(())
    }
}
