//! `data.pairs` turns graded samples into preference pairs.

use indexmap::IndexMap;

use crate::model::text::rows::prompt_from_row;
use crate::ops::prelude::*;
use crate::store::Hash;
use crate::table::indexed::IndexedTable;

/// These columns describe a single sample, so a pair does not keep them.
const SAMPLE_COLUMNS: [&str; 7] =
    ["completion", "tool_calls", "score", "correct", "sample", "logprob", "finish_reason"];

/// Makes preference pairs for `train.dpo` from the best and the worst graded sample of each prompt.
///
/// A pair is the best sample's row, with `chosen`, `rejected`, `chosen_score` and `rejected_score`
/// in place of that sample's own columns. The metric `unpaired` counts the prompts whose scores are
/// too close to make a pair.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataPairs {
    /// The two scores of a pair must differ by more than this.
    #[schemars(range(min = 0))]
    margin: f64,
}

impl Operator for DataPairs {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.pairs", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::RICH_CHATS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let read = |row: Row| {
            let Some(score) = cell::nullable_number(&row, "score")? else { return Ok(None) };
            // The completion is checked here, where an error can still name its row.
            cell::text(&row, "completion")?;
            let prompt = json!(prompt_from_row(&row)?).to_string();
            Ok(Some((Hash::of_bytes(prompt.as_bytes()), score)))
        };
        let mut by_prompt: IndexMap<Hash, BestAndWorstSamples> = IndexMap::new();
        let mut num_unscored = 0;
        for (index, prompt_and_score) in data.map(read)?.enumerate() {
            let Some((prompt, score)) = prompt_and_score? else {
                num_unscored += 1;
                continue;
            };
            let sample = GradedSample { index, score };
            by_prompt
                .entry(prompt)
                .or_insert(BestAndWorstSamples { best: sample, worst: sample })
                .update(sample);
        }

        let rows = IndexedTable::open(&data)?;
        let num_prompts = by_prompt.len();
        let pairs = by_prompt
            .into_values()
            .filter(|pair| pair.best.score - pair.worst.score > self.margin)
            .map(|pair| pair.to_row(&rows));
        let num_pairs = job.write("data", pairs)?;

        job.record_metric("unpaired", (num_prompts - num_pairs) as f64);
        job.record_dropped(num_unscored, "with no score");
        if num_pairs == 0 {
            job.note("no prompt has two samples whose scores differ by more than `margin`");
        }
        Ok(())
    }
}

/// The index of a row that is known to have a `completion`, with its score.
#[derive(Clone, Copy)]
struct GradedSample {
    index: usize,
    score: f64,
}

/// The highest- and lowest-scoring samples of one prompt so far. The earlier sample wins a tie.
struct BestAndWorstSamples {
    best: GradedSample,
    worst: GradedSample,
}

impl BestAndWorstSamples {
    fn update(&mut self, sample: GradedSample) {
        if sample.score > self.best.score {
            self.best = sample;
        } else if sample.score < self.worst.score {
            self.worst = sample;
        }
    }

    fn to_row(&self, rows: &IndexedTable) -> Result<Row> {
        let (mut best, worst) = (rows.row(self.best.index)?, rows.row(self.worst.index)?);
        // Only a message can hold tool calls, and both sides must have the same form.
        let has_calls = [&best, &worst].iter().any(|row| cell::is_given(row, "tool_calls"));
        let reply = |row: &Row| {
            let mut message = json!({"role": "assistant", "content": row["completion"]});
            if cell::is_given(row, "tool_calls") {
                message["tool_calls"] = row["tool_calls"].clone();
            }
            if has_calls { json!([message]) } else { row["completion"].clone() }
        };
        let added = json!({
            "chosen": reply(&best),
            "rejected": reply(&worst),
            "chosen_score": self.best.score,
            "rejected_score": self.worst.score,
        });
        best.retain(|name, _| !SAMPLE_COLUMNS.contains(&name.as_str()));
        cell::with_columns(&best, added)
    }
}
