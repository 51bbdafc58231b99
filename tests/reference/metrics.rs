//! Compares `rouge_l`, `chrf` and macro-F1 with rouge-score, sacreBLEU and scikit-learn.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::{ReferenceRun, assert_within, python};

const PIPELINE: &str = "stages:
  rows: {op: data.load, with: {source: rows.json}}
  graded: {op: eval.grade, inputs: {data: rows}, with: {grader: [rouge_l, chrf]}}
  labelled: {op: eval.classification, inputs: {data: rows}, with: {answer: label}}";

const WORDS: [&str; 16] = [
    "the",
    "The",
    "cat",
    "cats",
    "sat,",
    "don't",
    "3.14",
    "e-mail",
    "naïve",
    "İstanbul",
    "日本語",
    "!",
    "a\tb",
    "\n",
    "",
    "😀",
];

#[test]
#[ignore = "needs Python with tests/reference/requirements.txt"]
fn text_and_classification_metrics_agree_with_their_python_packages() {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let mut sentence = || {
        let length = rng.random_range(0..12);
        Vec::from_iter((0..length).map(|_| *WORDS.choose(&mut rng).unwrap())).join(" ")
    };
    let rows = Vec::from_iter((0..300).map(|index| {
        json!({
            "completion": sentence(),
            "answer": sentence(),
            "label": format!("class {}", index % 7),
            "prediction": format!("class {}", index * index % 9),
        })
    }));
    let run = ReferenceRun::new(PIPELINE, &rows);
    let theirs = python("metrics.py", &json!(rows));
    for name in ["rouge_l", "chrf"] {
        let ours = run.rows("graded").into_iter().map(|row| row[name].as_f64().unwrap());
        assert_within(name, ours, &theirs[name], 1e-9);
    }
    assert_within("macro_f1", [run.metric("labelled", "macro_f1")], &theirs["macro_f1"], 1e-9);
}
