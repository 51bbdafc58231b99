//! The method `prior`, which knows only how well answers to the same kind of question have scored.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use crate::statistics::mean;
use crate::table::{Row, Table, cell};

/// The mean score of each group of questions in a graded table.
pub struct GroupMeanScores<'a> {
    group_by: &'a [String],
    group_means: HashMap<String, f64>,
    /// The mean of all the scores, which stands in for a group that has none.
    overall_mean: f64,
}

impl<'a> GroupMeanScores<'a> {
    pub fn from_table(graded: &Table, group_by: &'a [String]) -> Result<Self> {
        let scores = graded.collect(|row| {
            Ok((cell::group_label(&row, group_by)?, cell::nullable_number(&row, "score")?))
        })?;
        let overall_mean = mean(scores.iter().filter_map(|(_, score)| *score));
        ensure!(overall_mean.is_finite(), "`{}` has no scores to take a prior from", graded.name);
        let mut groups: HashMap<String, Vec<f64>> = HashMap::new();
        for (group, score) in scores {
            if let Some(score) = score {
                groups.entry(group).or_default().push(score);
            }
        }
        let group_means = groups.into_iter().map(|(group, scores)| (group, mean(scores))).collect();
        Ok(Self { group_by, group_means, overall_mean })
    }

    pub fn expected_score(&self, row: &Row) -> Result<f64> {
        let group = cell::group_label(row, self.group_by)?;
        Ok(self.group_means.get(&group).copied().unwrap_or(self.overall_mean))
    }
}
