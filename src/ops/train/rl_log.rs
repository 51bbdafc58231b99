//! Builds the `log`, the `rollouts`, the metrics and the notes of an RL stage.

use indexmap::IndexMap;

use crate::ops::prelude::*;
use crate::ops::train::training_run::TrainingHistory;
use crate::statistics::mean;
use crate::train::rl::{Episode, RlStepLog};

/// The columns and metrics that an RL stage may have of its own. No part of a reward takes one.
const OWN_NAMES: [&str; 24] = [
    "approx_kl",
    "clip_fraction",
    "completion",
    "entropy",
    "explained_variance",
    "first_reward",
    "grad_norm",
    "kl",
    "length",
    "loss",
    "lr",
    "masked_share",
    "policy_loss",
    "prompt",
    "ratio",
    "requests",
    "reward",
    "score",
    "step",
    "tokens",
    "tokens_per_second",
    "trained_share",
    "unscored",
    "value_loss",
];

/// What a finished RL stage reports beside its tables.
#[derive(Debug)]
pub struct RlSummary {
    pub metrics: IndexMap<String, f64>,
    pub notes: Vec<String>,
}

/// Returns a step's row of `log`, with the mean of each part over the episodes that have it.
pub fn log_row(
    history: &mut TrainingHistory,
    log: &RlStepLog,
    episodes: &[Episode],
) -> Result<Row> {
    let mut values_by_part: IndexMap<&str, Vec<f64>> = IndexMap::new();
    for (part, &value) in episodes.iter().flat_map(|episode| &episode.parts) {
        values_by_part.entry(part).or_default().push(value);
    }
    let mut row = to_row(log)?;
    for (part, values) in values_by_part {
        row.insert(column_of_part(history, part), mean(values).into());
    }
    Ok(row)
}

/// Adds to `rollouts` a row for each episode of `group`, which all answer `prompt`.
pub fn add_rollouts(
    history: &mut TrainingHistory,
    step: usize,
    prompt: &impl Serialize,
    group: &[Episode],
) -> Result<()> {
    for episode in group {
        let mut row = to_row(json!({
            "step": step,
            "prompt": prompt,
            "completion": episode.completion.text,
            "score": episode.score,
        }))?;
        for (part, &value) in &episode.parts {
            row.insert(column_of_part(history, part), value.into());
        }
        history.rollouts.push(row);
    }
    Ok(())
}

/// Returns the name of a part's columns and metrics. It is the part's own, unless that is taken.
fn column_of_part(history: &mut TrainingHistory, part: &str) -> String {
    if let Some(column) = history.part_columns.get(part) {
        return column.clone();
    }
    let clashes = |column: &str, other: &str| {
        column == other || column == first_metric(other) || first_metric(column) == other
    };
    let is_taken = |column: &str| {
        OWN_NAMES.contains(&column)
            || history.part_columns.values().any(|other| clashes(column, other))
    };
    let mut column = part.to_owned();
    while is_taken(&column) {
        column += "_reward";
    }
    history.part_columns.insert(part.to_owned(), column.clone());
    column
}

/// Returns the name of the metric that is a column's mean over the first steps.
fn first_metric(column: &str) -> String {
    format!("first_{column}")
}

/// Completes the tables of a finished stage, which drew `num_samples` samples, and sums it up.
pub fn finish(history: &mut TrainingHistory, num_samples: usize) -> Result<RlSummary> {
    ensure!(
        history.log.iter().any(|row| row["reward"].is_number()),
        "the grader gave a score to none of the {num_samples} samples, so nothing was trained; \
         try it on a few completions with `model.generate` and `eval.grade`"
    );
    let num_unscored: u64 =
        history.log.iter().filter_map(|row| row.get("unscored")?.as_u64()).sum();
    align_columns(history, num_unscored > 0);

    let mut metrics = IndexMap::new();
    let part_columns = history.part_columns.values().map(String::as_str);
    for column in std::iter::once("reward").chain(part_columns) {
        metrics.insert(first_metric(column), history.initial_mean(column));
        metrics.insert(column.to_owned(), history.final_mean(column));
    }
    metrics.insert("kl".to_owned(), history.final_mean("kl"));

    let mut notes = vec![];
    if num_unscored > 0 {
        metrics.insert("unscored".to_owned(), num_unscored as f64);
        notes.push(format!(
            "{num_unscored} of {num_samples} samples had no score, and were not trained on"
        ));
    }
    for (part, column) in history.part_columns.iter().filter(|(part, column)| part != column) {
        notes.push(format!("the name `{part}` is taken, so that part is logged as `{column}`"));
    }
    let masked_share = mean(history.log.iter().filter_map(|row| row.get("masked_share")?.as_f64()));
    if masked_share > 0.5 {
        notes.push(format!(
            "`mask_truncated` left out {:.0}% of the samples; raise `max_new_tokens`",
            100.0 * masked_share
        ));
    }
    if !history.log.iter().any(|row| row.contains_key("grad_norm")) {
        notes.push(
            "no step updated the model: the samples of each prompt had equal scores, or were left out"
                .to_owned(),
        );
    }
    Ok(RlSummary { metrics, notes })
}

/// Gives every row a column for every part, since a part may first appear at any step. In `log`
/// they follow `reward`, and so does `unscored` if `has_unscored`.
fn align_columns(history: &mut TrainingHistory, has_unscored: bool) {
    let mut blanks: Row =
        history.part_columns.values().map(|column| (column.clone(), Value::Null)).collect();
    for row in &mut history.rollouts {
        place_after(row, "score", &blanks);
    }
    if has_unscored {
        blanks.insert("unscored".to_owned(), 0.into());
    }
    for row in &mut history.log {
        place_after(row, "reward", &blanks);
    }
}

/// Puts the columns of `blanks` right after `anchor`. One that `row` lacks takes its blank value.
fn place_after(row: &mut Row, anchor: &str, blanks: &Row) {
    let start = row.keys().take_while(|column| *column != anchor).count() + 1;
    for (offset, (column, blank)) in blanks.iter().enumerate() {
        let value = row.shift_remove(column).unwrap_or_else(|| blank.clone());
        row.shift_insert(start + offset, column.clone(), value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::rl::Reward;
    use crate::train::rl::rloo::RlooAlgorithm;
    use crate::train::rl::tests::{every_algorithm, tiny_settings, train_tiny};
    use crate::train::rl::{RewardRequest, RlAlgorithm, RlSettings};

    /// Trains on two samples a step, whose rewards are given as `[score, {part: value}]`.
    fn history_of(algorithm: &mut dyn RlAlgorithm, rewards: Value) -> TrainingHistory {
        let rewards: Vec<(Option<f64>, IndexMap<String, f64>)> =
            serde_json::from_value(rewards).unwrap();
        let settings = RlSettings {
            prompts_per_step: 1,
            group_size: 2,
            ..tiny_settings(rewards.len() / 2, 0.0)
        };
        let rewards = std::cell::RefCell::new(rewards);
        let reward_fn = |_: &[RewardRequest]| {
            let mut rewards = rewards.borrow_mut();
            Ok(rewards.drain(..2).map(|(score, parts)| Reward { score, parts }).collect())
        };
        let mut history = TrainingHistory::default();
        train_tiny(algorithm, &reward_fn, &settings, &mut |log, episodes| {
            let row = log_row(&mut history, log, episodes).unwrap();
            history.log.push(row);
            add_rollouts(&mut history, log.step, &"a prompt", episodes).unwrap();
            // Every step passes through a checkpoint's JSON.
            history = serde_json::from_value(json!(history)).unwrap();
        });
        history
    }

    fn column(rows: &[Row], name: &str) -> Value {
        rows.iter().map(|row| row[name].clone()).collect()
    }

    #[test]
    fn parts_and_missing_scores_become_columns_metrics_and_a_note() {
        let rewards = json!([
            [null, {}], [null, {}],
            [1.0, {"right": 1.0}], [null, {}],
            [0.5, {"right": 0.0, "format": 0.5}], [1.0, {"right": 1.0}],
        ]);
        let mut history = history_of(&mut RlooAlgorithm, rewards);
        let summary = finish(&mut history, 6).unwrap();
        assert_eq!(column(&history.log, "reward"), json!([null, 1.0, 0.75]));
        assert_eq!(column(&history.log, "right"), json!([null, 1.0, 0.5]));
        assert_eq!(column(&history.log, "format"), json!([null, null, 0.5]));
        assert_eq!(column(&history.log, "unscored"), json!([2, 1, 0]));
        assert_eq!(column(&history.rollouts, "score"), json!([null, null, 1.0, null, 0.5, 1.0]));
        assert_eq!(column(&history.rollouts, "right"), json!([null, null, 1.0, null, 0.0, 1.0]));
        for row in &history.log {
            assert!(row.keys().take(6).eq(["step", "reward", "right", "format", "unscored", "kl"]));
        }
        let metrics: Vec<String> = (summary.metrics.iter())
            .filter(|(name, _)| *name != "kl")
            .map(|(name, value)| format!("{name} {value}"))
            .collect();
        assert_eq!(
            metrics.join(", "),
            "first_reward 1, reward 0.75, first_right 1, right 0.5, first_format 0.5, format 0.5, \
             unscored 3"
        );
        assert_eq!(summary.notes, ["3 of 6 samples had no score, and were not trained on"]);
    }

    #[test]
    fn a_part_never_takes_the_name_of_another_column_or_metric() {
        let parts =
            json!({"length": -1.0, "length_reward": -2.0, "line": -3.0, "first_line": -4.0});
        for mut algorithm in every_algorithm() {
            let mut history = history_of(&mut *algorithm, json!([[0.0, parts], [1.0, parts]]));
            let summary = finish(&mut history, 2).unwrap();
            let columns: Vec<&String> = history.part_columns.values().collect();
            assert_eq!(
                columns,
                ["length_reward", "length_reward_reward", "line", "first_line_reward"]
            );
            assert!(history.log[0]["length"].as_f64().unwrap() > 0.0);
            assert_eq!(
                [summary.metrics["length_reward"], summary.metrics["first_line"]],
                [-1.0, -3.0]
            );
            assert_eq!(summary.notes.len(), 3);
            for name in history.log[0].keys().chain(history.rollouts[0].keys()) {
                assert!(columns.contains(&name) != OWN_NAMES.contains(&name.as_str()), "{name}");
            }
            assert!(!history.log[0].contains_key("unscored"));
            assert!(!summary.metrics.contains_key("unscored"));
        }
    }

    #[test]
    fn a_stage_fails_with_no_score_and_has_a_note_with_no_update() {
        let mut history = history_of(&mut RlooAlgorithm, json!([[null, {}], [null, {}]]));
        let error = finish(&mut history, 2).unwrap_err().to_string();
        assert!(error.contains("a score to none of the 2 samples"), "{error}");

        let mut history = history_of(&mut RlooAlgorithm, json!([[1.0, {}], [null, {}]]));
        assert!(finish(&mut history, 2).unwrap().notes[1].contains("no step updated the model"));
    }
}
