//! Checks intervals against published values, and their coverage by seeded simulation.

use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::random::Seed;

const SIZES: [usize; 3] = [16, 32, 200];
const TRIALS: usize = 2000;

fn rounded(values: [f64; 3]) -> [f64; 3] {
    values.map(|value| (value * 1000.0).round() / 1000.0)
}

#[test]
fn intervals_are_those_of_the_textbooks() {
    let proportion = estimate_mean(&[[1.0; 2].as_slice(), &[0.0; 8]].concat());
    assert_eq!(rounded([proportion.mean, proportion.low, proportion.high]), [0.2, 0.057, 0.51]);
    let scores = estimate_mean(&(1..=10).map(f64::from).collect::<Vec<_>>());
    assert_eq!(rounded([scores.mean, scores.low, scores.high]), [5.5, 3.334, 7.666]);
    assert!(student_interval(&[0.5]).low.is_nan());
}

#[test]
fn runs_that_disagree_widen_an_interval_and_runs_that_agree_do_not() {
    let problems: Vec<f64> = (1..=10).map(f64::from).collect();
    let width = |runs: &[f64]| estimate_across_runs(&problems, &[runs]).high - 5.5;
    assert!((width(&[5.5; 3]) - 2.166).abs() < 1e-3);
    // Variances of 0.917 and 3 on 9 and 2 degrees of freedom, which pool to 3.
    assert!((width(&[2.5, 5.5, 8.5]) - 3.182 * 3.9167f64.sqrt()).abs() < 1e-3);
}

/// Returns paired scores with so many wins, losses and ties.
fn paired(wins: usize, losses: usize, ties: usize) -> [f64; 3] {
    let scores = [vec![1.0; wins], vec![0.0; losses + ties]].concat();
    let baseline = [vec![0.0; wins], vec![1.0; losses], vec![0.0; ties]].concat();
    let Estimate { mean, low, high } = estimate_difference(&scores, &baseline);
    rounded([mean, low, high])
}

#[test]
fn a_paired_interval_stays_within_one_and_always_has_a_width() {
    assert_eq!([paired(31, 0, 1)[2], paired(0, 31, 1)[1]], [0.998, -0.998]);
    assert_eq!(paired(0, 0, 32), [0.0, -0.107, 0.107]);
    assert_eq!(paired(32, 0, 0), [1.0, 0.786, 1.0]);
    let equal = estimate_difference(&[0.5; 8], &[0.5; 8]);
    assert!(equal.low < -0.3 && equal.high > 0.3);
}

/// Asserts that at least 93% of the intervals from `estimate` hold `truth`, at each size.
#[expect(clippy::print_stdout)]
fn assert_covers(what: &str, truth: f64, estimate: impl Fn(&mut ChaCha8Rng, usize) -> Estimate) {
    for size in SIZES {
        let mut rng = Seed::new(0).derive(what).at(size).rng();
        let estimates = std::iter::repeat_with(|| estimate(&mut rng, size)).take(TRIALS);
        let covering = estimates.filter(|estimate| (estimate.low..=estimate.high).contains(&truth));
        let coverage = covering.count() as f64 / TRIALS as f64;
        println!("{what}, n = {size}: {coverage}");
        assert!(coverage >= 0.93, "{what}, n = {size}: {coverage}");
    }
}

#[test]
fn paired_intervals_cover_the_true_difference() {
    for (win, loss) in [
        (0.0, 0.0),
        (0.02, 0.0),
        (0.05, 0.05),
        (0.2, 0.1),
        (0.45, 0.45),
        (0.7, 0.02),
        (0.97, 0.0),
        (0.99, 0.0),
    ] {
        assert_covers(&format!("wins {win} and losses {loss}"), win - loss, |rng, size| {
            let draws: Vec<f64> = (0..size).map(|_| rng.random()).collect();
            let scores: Vec<f64> = draws.iter().map(|&draw| f64::from(draw < win)).collect();
            let baseline: Vec<f64> =
                draws.iter().map(|&draw| f64::from(draw >= 1.0 - loss)).collect();
            estimate_difference(&scores, &baseline)
        });
    }
}

#[test]
fn intervals_cover_the_mean_of_scores_with_partial_credit() {
    for solved in [0.01, 0.05, 0.5, 0.98] {
        let draw = |rng: &mut ChaCha8Rng, size| -> Vec<f64> {
            (0..size).map(|_| if rng.random_bool(solved) { 1.0 } else { 0.1 }).collect()
        };
        assert_covers(
            &format!("0.1, or 1 with chance {solved}"),
            0.1 + 0.9 * solved,
            |rng, size| estimate_mean(&draw(rng, size)),
        );
        assert_covers(&format!("two such arms with chance {solved}"), 0.0, |rng, size| {
            estimate_difference(&draw(rng, size), &draw(rng, size))
        });
    }
}

#[test]
fn intervals_cover_the_mean_of_several_samples_of_each_problem() {
    for easy_share in [0.03, 0.3] {
        // An easy problem is solved nine times in ten, and the others never.
        assert_covers(
            &format!("{easy_share} of the problems are easy"),
            0.9 * easy_share,
            |rng, size| {
                let mut scores = ProblemScores::default();
                for problem in 0..size {
                    let chance = if rng.random_bool(easy_share) { 0.9 } else { 0.0 };
                    for _ in 0..rng.random_range(6..=8) {
                        scores.add(Some(problem), f64::from(rng.random_bool(chance)));
                    }
                }
                scores.estimate()
            },
        );
    }
}
