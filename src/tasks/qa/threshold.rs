//! The gate: search when the confidence is below a threshold, and what that gains over chance.

use crate::statistics::{Estimate, estimate, mean, student_interval};

/// Nothing is ever this confident.
pub const ALWAYS: f64 = f64::INFINITY;

/// An answer with no usable confidence is searched for.
pub fn searches(confidence: Option<f64>, threshold: f64) -> bool {
    confidence.is_none_or(|confidence| confidence < threshold)
}

/// One question, with the scores of its two answers.
#[derive(Clone, Copy)]
pub struct Case {
    pub confidence: Option<f64>,
    pub direct: f64,
    pub searched: f64,
}

/// A threshold's result, beside those of two other gates that search as often.
pub struct Point {
    pub threshold: f64,
    pub search_rate: f64,
    pub accuracy: Estimate,
    /// What searching at random gives on average.
    pub random: Estimate,
    /// What searching where that helps most gives.
    pub oracle: Estimate,
    /// `accuracy` less `random`, paired by question.
    pub gain: Estimate,
}

impl Case {
    pub fn benefit(&self) -> f64 {
        self.searched - self.direct
    }

    fn score(&self, is_searched: bool) -> f64 {
        if is_searched { self.searched } else { self.direct }
    }
}

pub fn point(cases: &[Case], threshold: f64) -> Point {
    let is_searched = |case: &Case| searches(case.confidence, threshold);
    let count = cases.iter().filter(|case| is_searched(case)).count();
    let search_rate = count as f64 / cases.len() as f64;
    let given = Vec::from_iter(cases.iter().map(|case| case.score(is_searched(case))));
    let random =
        cases.iter().map(|case| case.direct * (1.0 - search_rate) + case.searched * search_rate);
    let random = Vec::from_iter(random);
    let mut ranked = cases.to_vec();
    ranked.sort_by(|a, b| b.benefit().total_cmp(&a.benefit()));
    let oracle = ranked.iter().enumerate().map(|(rank, case)| case.score(rank < count));
    Point {
        threshold,
        search_rate,
        accuracy: estimate(&given),
        random: estimate(&random),
        oracle: estimate(&Vec::from_iter(oracle)),
        gain: student_interval(&Vec::from_iter(
            given.iter().zip(&random).map(|(own, chance)| own - chance),
        )),
    }
}

/// Thresholds that search about 0%, 5%, … 95% of `cases`, on whatever scale their confidences are.
pub fn even_thresholds(cases: &[Case]) -> Vec<f64> {
    const STEPS: usize = 20;
    let mut sorted = Vec::from_iter(cases.iter().filter_map(|case| case.confidence));
    sorted.sort_by(f64::total_cmp);
    let lowest = sorted.first().map_or(0.0, |lowest| lowest.min(0.0));
    let rest = (1..STEPS).filter_map(|step| sorted.get(sorted.len() * step / STEPS).copied());
    [lowest].into_iter().chain(rest).collect()
}

/// The most accurate point within the budget, the first of equals. `points` rise by threshold.
pub fn choose(points: &[Point], max_search_rate: f64) -> Option<&Point> {
    let allowed = points.iter().filter(|point| point.search_rate <= max_search_rate);
    allowed.reduce(
        |best, next| if next.accuracy.mean > best.accuracy.mean + 1e-12 { next } else { best },
    )
}

/// The chance that a right answer has more confidence than a wrong one, with DeLong's interval.
pub fn auroc(cases: &[Case], right_from: f64) -> Estimate {
    let [right, wrong] = [true, false].map(|is_right| {
        let class = cases.iter().filter(|case| (case.direct >= right_from) == is_right);
        let mut class = Vec::from_iter(class.map(|case| case.confidence.unwrap_or(f64::MIN)));
        class.sort_by(f64::total_cmp);
        class
    });
    let placements = |own: &[f64], other: &[f64]| {
        Vec::from_iter(own.iter().map(|value| {
            let below = other.partition_point(|other| other < value);
            let up_to = other.partition_point(|other| other <= value);
            (below + up_to) as f64 / 2.0 / other.len() as f64
        }))
    };
    let [above, under] = [placements(&right, &wrong), placements(&wrong, &right)];
    let area = mean(above.iter().copied());
    let margin = |placements: &[f64]| {
        let Estimate { mean, high, .. } = student_interval(placements);
        high - mean
    };
    let margin = margin(&above).hypot(margin(&under));
    Estimate {
        mean: area,
        low: (area - margin).clamp(0.0, 1.0),
        high: (area + margin).clamp(0.0, 1.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cases() -> Vec<Case> {
        [(Some(0.9), 1.0, 0.0), (Some(0.5), 1.0, 1.0), (Some(0.5), 0.0, 1.0), (None, 0.0, 0.0)]
            .map(|(confidence, direct, searched)| Case { confidence, direct, searched })
            .into()
    }

    #[test]
    fn a_gate_searches_strictly_below_its_threshold_and_where_it_has_no_confidence() {
        let figures = |threshold| {
            let Point { search_rate, accuracy, random, oracle, gain, .. } =
                point(&cases(), threshold);
            [search_rate, accuracy.mean, random.mean, oracle.mean, gain.mean]
        };
        assert_eq!(figures(0.5), [0.25, 0.5, 0.5, 0.75, 0.0]);
        assert_eq!(figures(0.6), [0.75, 0.75, 0.5, 0.75, 0.25]);
        assert_eq!(figures(ALWAYS), [1.0, 0.5, 0.5, 0.5, 0.0]);
    }

    #[test]
    fn the_choice_is_the_best_within_the_budget_and_the_cheapest_of_equals() {
        let points = [0.0, 0.5, 0.6, 0.7, ALWAYS].map(|threshold| point(&cases(), threshold));
        let chosen = |budget| choose(&points, budget).map(|point| point.threshold);
        assert_eq!([chosen(1.0), chosen(0.5), chosen(0.1)], [Some(0.6), Some(0.0), None]);
    }

    #[test]
    fn auroc_counts_a_tie_as_half() {
        assert_eq!(auroc(&cases(), 0.5).mean, 0.875);
        assert!(auroc(&cases(), 2.0).mean.is_nan());
    }
}
