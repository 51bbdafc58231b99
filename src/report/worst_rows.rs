//! Finds the rows with the lowest scores in each graded stage, for the report's "Worst rows" section.

use anyhow::Result;

use super::results::StageResults;
use super::row_card::{CardGroup, CardLayout};
use crate::table::{Row, cell};
use crate::text::counted;

const ROWS_PER_ARM: usize = 8;
const MAX_ARMS: usize = 6;
/// The operators whose main output has a `score` for each row.
const GRADED_OPERATORS: [&str; 4] =
    ["eval.grade", "eval.strategies", "eval.choices", "eval.classification"];

/// The lowest-scoring rows of a table, lowest first, with counts of all its rows.
struct WorstRows {
    rows: Vec<ScoredRow>,
    scored: usize,
    unscored: usize,
}

struct ScoredRow {
    score: f64,
    index: usize,
    row: Row,
}

pub fn collect_worst_rows(stages: &[StageResults]) -> Result<Vec<CardGroup>> {
    let mut groups = vec![];
    for results in stages.iter().filter(|results| GRADED_OPERATORS.contains(&results.op)) {
        let arms = results.tables("data")?;
        for arm in arms.iter().take(MAX_ARMS) {
            let worst = WorstRows::find(arm.table.rows()?, ROWS_PER_ARM)?;
            // Without an `answer`, `eval.choices` scores nothing, and any `score` is an earlier stage's.
            let only_predicts =
                results.op == "eval.choices" && !arm.metrics.contains_key("accuracy");
            if worst.rows.is_empty() || only_predicts {
                continue;
            }
            let mut summary = worst.summary();
            if arms.len() > MAX_ARMS {
                summary += &format!("; the first {MAX_ARMS} of {} arms are shown", arms.len());
            }
            let layout = CardLayout::new(results.op, arm);
            let cards =
                worst.rows.iter().map(|worst| layout.card(&worst.row).numbered(worst.index));
            let stage = arm.stage.name.clone();
            groups.push(CardGroup { stage, summary, is_graded: true, cards: cards.collect() });
        }
    }
    Ok(groups)
}

impl WorstRows {
    /// Reads `rows` once, and holds no more than `count` of them. A row that is right and has the
    /// table's highest score is left out, since nothing is wrong with it.
    fn find(rows: impl Iterator<Item = Result<Row>>, count: usize) -> Result<Self> {
        let mut worst = Self { rows: vec![], scored: 0, unscored: 0 };
        let mut highest = f64::NEG_INFINITY;
        for (index, row) in rows.enumerate() {
            let row = row?;
            let Some(score) = cell::optional(&row, "score").and_then(|score| score.as_f64()) else {
                worst.unscored += 1;
                continue;
            };
            worst.scored += 1;
            highest = highest.max(score);
            let new = ScoredRow { score, index, row };
            let place = worst.rows.partition_point(|kept| kept.rank() < new.rank());
            worst.rows.insert(place, new);
            worst.rows.truncate(count);
        }
        let is_right = |kept: &ScoredRow| {
            kept.row
                .get("correct")
                .and_then(|correct| correct.as_bool())
                .unwrap_or(kept.score == 1.0)
        };
        worst.rows.retain(|kept| kept.score < highest || !is_right(kept));
        worst.rows.sort_by(|a, b| a.score.total_cmp(&b.score).then(a.index.cmp(&b.index)));
        Ok(worst)
    }

    fn summary(&self) -> String {
        let scored = counted(self.scored, "row");
        let mut summary = format!("the {} lowest-scoring of {scored}", self.rows.len());
        if self.unscored > 0 {
            summary += &format!(", besides {} with no score", self.unscored);
        }
        summary
    }
}

impl ScoredRow {
    /// Ties are broken by a Fibonacci hash of the index, which spreads the rows over the table. In a
    /// file that is sorted by class, the first mistakes would all be of one class.
    fn rank(&self) -> (f64, u64) {
        (self.score, (self.index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::table::to_row;

    fn find(scores: Vec<Value>, count: usize) -> WorstRows {
        let rows = scores.into_iter().map(|score| to_row(json!({"score": score})));
        WorstRows::find(rows, count).unwrap()
    }

    fn indices(worst: &WorstRows) -> Vec<usize> {
        worst.rows.iter().map(|row| row.index).collect()
    }

    #[test]
    fn the_lowest_scores_come_first_and_a_null_is_not_one() {
        let worst = find(vec![json!(1), json!(null), json!(0.5), json!(-2), json!(0.75)], 3);
        assert_eq!(indices(&worst), [3, 2, 4]);
        assert_eq!(worst.summary(), "the 3 lowest-scoring of 4 rows, besides 1 with no score");
    }

    #[test]
    fn right_rows_do_not_fill_the_list() {
        let rows = [1, 0, 1, 1].map(|score| to_row(json!({"score": score, "correct": score == 1})));
        assert_eq!(indices(&WorstRows::find(rows.into_iter(), 3).unwrap()), [1]);
    }

    #[test]
    fn ties_are_taken_from_all_over_the_table() {
        let worst = find(vec![json!(0); 1000], 8);
        let mut quarters: Vec<usize> = indices(&worst).iter().map(|index| index / 250).collect();
        quarters.dedup();
        assert_eq!(quarters, [0, 1, 2, 3]);
    }
}
