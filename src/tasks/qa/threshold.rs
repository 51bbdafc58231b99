//! Evaluates a gate that searches when an answer's confidence is below a threshold, and chooses that
//! threshold.

use crate::statistics::{Estimate, estimate_difference, estimate_mean, mean, student_interval};

/// A threshold that is above every confidence, so that the gate always searches.
pub const ALWAYS_SEARCH: f64 = f64::INFINITY;

/// Returns whether the gate searches. It always does for an answer that has no confidence.
pub fn should_search(confidence: Option<f64>, threshold: f64) -> bool {
    confidence.is_none_or(|confidence| confidence < threshold)
}

/// One question that has been answered and graded both with and without a search.
#[derive(Clone, Copy)]
pub struct ScoredQuestion {
    /// The confidence in the direct answer.
    pub confidence: Option<f64>,
    /// The score of the answer without a search.
    pub direct: f64,
    /// The score of the answer after a search.
    pub searched: f64,
}

/// The accuracy of a gate at one threshold, beside that of two baselines that search as often.
pub struct OperatingPoint {
    pub threshold: f64,
    pub search_rate: f64,
    pub accuracy: Estimate,
    /// The expected accuracy of searching at random.
    pub random: Estimate,
    /// The accuracy of searching for the questions where it helps most.
    pub oracle: Estimate,
    /// `accuracy` minus `random`, paired by question.
    pub gain: Estimate,
}

impl ScoredQuestion {
    /// Returns what a search adds to the score, which may be negative.
    pub fn benefit(&self) -> f64 {
        self.searched - self.direct
    }

    fn score(&self, is_searched: bool) -> f64 {
        if is_searched { self.searched } else { self.direct }
    }
}

/// Measures the gate and its baselines at `threshold`.
pub fn evaluate_threshold(questions: &[ScoredQuestion], threshold: f64) -> OperatingPoint {
    let is_searched = |question: &ScoredQuestion| should_search(question.confidence, threshold);
    let num_searched = questions.iter().filter(|question| is_searched(question)).count();
    let search_rate = num_searched as f64 / questions.len() as f64;
    let gate_scores: Vec<f64> =
        questions.iter().map(|question| question.score(is_searched(question))).collect();
    let random_scores: Vec<f64> = questions
        .iter()
        .map(|question| question.direct * (1.0 - search_rate) + question.searched * search_rate)
        .collect();
    let mut by_benefit = questions.to_vec();
    by_benefit.sort_by(|a, b| b.benefit().total_cmp(&a.benefit()));
    let oracle_scores: Vec<f64> = by_benefit
        .iter()
        .enumerate()
        .map(|(rank, question)| question.score(rank < num_searched))
        .collect();
    OperatingPoint {
        threshold,
        search_rate,
        accuracy: estimate_mean(&gate_scores),
        random: estimate_mean(&random_scores),
        oracle: estimate_mean(&oracle_scores),
        gain: estimate_difference(&gate_scores, &random_scores),
    }
}

/// Returns thresholds that search about 0%, 5%, … 95% of `questions`, whatever the scale of their
/// confidences.
pub fn even_thresholds(questions: &[ScoredQuestion]) -> Vec<f64> {
    const STEPS: usize = 20;
    let mut sorted: Vec<f64> =
        questions.iter().filter_map(|question| question.confidence).collect();
    sorted.sort_by(f64::total_cmp);
    let lowest = sorted.first().map_or(0.0, |lowest| lowest.min(0.0));
    let quantiles = (1..STEPS).filter_map(|step| sorted.get(sorted.len() * step / STEPS).copied());
    [lowest].into_iter().chain(quantiles).collect()
}

/// Returns the most accurate point that keeps to `max_search_rate`. `points` must be in ascending
/// order of threshold, so that a tie goes to the point that searches least.
pub fn best_within_budget(
    points: &[OperatingPoint],
    max_search_rate: f64,
) -> Option<&OperatingPoint> {
    let allowed = points.iter().filter(|point| point.search_rate <= max_search_rate);
    allowed.reduce(
        |best, next| if next.accuracy.mean > best.accuracy.mean + 1e-12 { next } else { best },
    )
}

/// Returns the chance that a right direct answer has more confidence than a wrong one, with DeLong's
/// interval. An answer is right if it scores at least `min_right_score`.
pub fn auroc(questions: &[ScoredQuestion], min_right_score: f64) -> Estimate {
    let sorted_confidences = |is_right: bool| {
        let mut confidences: Vec<f64> = questions
            .iter()
            .filter(|question| (question.direct >= min_right_score) == is_right)
            .map(|question| question.confidence.unwrap_or(f64::MIN))
            .collect();
        confidences.sort_by(f64::total_cmp);
        confidences
    };
    let right = sorted_confidences(true);
    let wrong = sorted_confidences(false);
    let right_placements = placements(&right, &wrong);
    let wrong_placements = placements(&wrong, &right);
    let area = mean(right_placements.iter().copied());
    let half_width = |values: &[f64]| {
        let interval = student_interval(values);
        interval.high - interval.mean
    };
    let margin = half_width(&right_placements).hypot(half_width(&wrong_placements));
    let estimate = Estimate { mean: area, low: area - margin, high: area + margin };
    estimate.within_range(0.0, 1.0, right.len().min(wrong.len()))
}

/// Returns the share of `sorted_others` that lies below each of `values`. A tie counts as half.
fn placements(values: &[f64], sorted_others: &[f64]) -> Vec<f64> {
    let placement = |value: &f64| {
        let below = sorted_others.partition_point(|other| other < value);
        let below_or_equal = sorted_others.partition_point(|other| other <= value);
        (below + below_or_equal) as f64 / 2.0 / sorted_others.len() as f64
    };
    values.iter().map(placement).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn questions() -> Vec<ScoredQuestion> {
        [(Some(0.9), 1.0, 0.0), (Some(0.5), 1.0, 1.0), (Some(0.5), 0.0, 1.0), (None, 0.0, 0.0)]
            .map(|(confidence, direct, searched)| ScoredQuestion { confidence, direct, searched })
            .into()
    }

    #[test]
    fn a_gate_searches_strictly_below_its_threshold_and_where_it_has_no_confidence() {
        let metrics = |threshold| {
            let OperatingPoint { search_rate, accuracy, random, oracle, gain, .. } =
                evaluate_threshold(&questions(), threshold);
            [search_rate, accuracy.mean, random.mean, oracle.mean, gain.mean]
        };
        assert_eq!(metrics(0.5), [0.25, 0.5, 0.5, 0.75, 0.0]);
        assert_eq!(metrics(0.6), [0.75, 0.75, 0.5, 0.75, 0.25]);
        assert_eq!(metrics(ALWAYS_SEARCH), [1.0, 0.5, 0.5, 0.5, 0.0]);
    }

    #[test]
    fn the_choice_is_the_best_within_the_budget_and_the_cheapest_of_equals() {
        let points = [0.0, 0.5, 0.6, 0.7, ALWAYS_SEARCH]
            .map(|threshold| evaluate_threshold(&questions(), threshold));
        let chosen = |budget| best_within_budget(&points, budget).map(|point| point.threshold);
        assert_eq!([chosen(1.0), chosen(0.5), chosen(0.1)], [Some(0.6), Some(0.0), None]);
    }

    #[test]
    fn auroc_counts_a_tie_as_half() {
        assert_eq!(auroc(&questions(), 0.5).mean, 0.875);
        assert!(auroc(&questions(), 2.0).mean.is_nan());
    }
}
