//! `eval.classification` compares predicted labels with the true ones.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;

use crate::ops::prelude::*;
use crate::statistics::{ProblemScores, mean};
use crate::table::Table;
use crate::table::row_key::problem_of_sample;
use crate::text::{counted, shorten};

/// A column with more distinct answers than this holds free text, and not labels.
const MAX_CLASSES: usize = 10_000;
/// An invented label may be a whole reply, so it is cut to this length in `confusion`.
const MAX_INVENTED_CHARS: usize = 80;

/// Compares predicted labels with the true ones, and adds `correct` and `score`.
///
/// The classes are the distinct answers. The metrics are `accuracy` with its 95% interval,
/// `macro_f1`, and `CLASS/precision`, `CLASS/recall` and `CLASS/f1`. A prediction that is no class,
/// or null, is wrong and is counted in `invented`; it adds no class to the mean in `macro_f1`.
/// `confusion` counts the rows of each `answer` and `prediction`, and `classes` has a row for each class.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalClassification {
    /// The column with the predicted label.
    prediction: String,
    /// The column with the true label.
    answer: String,
}

impl Default for EvalClassification {
    fn default() -> Self {
        Self { prediction: "prediction".to_owned(), answer: "answer".to_owned() }
    }
}

impl Operator for EvalClassification {
    fn spec() -> OperatorSpec {
        let outputs = [TABLE.output("data"), TABLE.output("confusion"), TABLE.output("classes")];
        OperatorSpec {
            version: 2,
            ..OperatorSpec::new("eval.classification", [TABLE.input("data")], outputs)
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.prediction == self.answer {
            let message = format!("`prediction` and `answer` both name `{}`", self.answer);
            checker.fail("prediction", message, "name the column that the model wrote");
        }
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let mut confusion = Confusion::new(self.classes(&data)?);
        let mut scores = ProblemScores::default();
        let rows = data.map(|mut row| {
            let correct = confusion.add(&self.answer_of(&row)?, self.prediction_of(&row)?)?;
            let score = f64::from(u8::from(correct));
            scores.add(problem_of_sample(&row), score);
            // An earlier grader's error would be mistaken for this operator's.
            row.shift_remove("score_error");
            row.extend(to_row(json!({"correct": correct, "score": score}))?);
            Ok(row)
        })?;
        job.write("data", rows)?;
        job.write("confusion", confusion.rows())?;
        let classes = confusion.class_scores();
        job.write("classes", classes.iter().map(to_row))?;

        for (name, value) in scores.estimate().named_values("accuracy") {
            job.record_metric(name, value);
        }
        job.record_metric("macro_f1", mean(classes.iter().map(|class| class.f1)));
        confusion.report_invented(job);
        if let Some([first, second]) = confusion.respelled_class() {
            job.note(format!(
                "`{first}` and `{second}` count as two classes; if they are one, spell them alike"
            ));
        }
        for ClassScores { class, precision, recall, f1, .. } in classes {
            for (name, value) in [("precision", precision), ("recall", recall), ("f1", f1)] {
                job.record_metric(format!("{class}/{name}"), value);
            }
        }
        Ok(())
    }
}

impl EvalClassification {
    /// Returns the distinct answers: first any numbers by value, and then the rest alphabetically.
    fn classes(&self, data: &Table) -> Result<IndexSet<String>> {
        let mut classes = IndexSet::new();
        for answer in data.map(|row| self.answer_of(&row))? {
            classes.insert(answer?);
            ensure!(
                classes.len() <= MAX_CLASSES,
                "`{}` has more than {MAX_CLASSES} different values; grade free text with `eval.grade`",
                self.answer
            );
        }
        let value = |class: &str| class.parse().unwrap_or(f64::INFINITY);
        classes.sort_by(|a, b| value(a).total_cmp(&value(b)).then(a.cmp(b)));
        Ok(classes)
    }

    fn answer_of(&self, row: &Row) -> Result<String> {
        label(row, &self.answer)?.filter(|answer| !answer.is_empty()).with_context(|| {
            format!("`{}` is empty; leave out the rows that have no label", self.answer)
        })
    }

    fn prediction_of(&self, row: &Row) -> Result<Option<String>> {
        ensure!(
            row.contains_key(&self.prediction) || !row.contains_key("completion"),
            "there is no column `{}`; to read what a model wrote, set `prediction: completion`",
            self.prediction
        );
        label(row, &self.prediction)
    }
}

/// Reads a label as text without the space around it, or as `None` if it is null.
fn label(row: &Row, column: &str) -> Result<Option<String>> {
    Ok(match cell::required(row, column)? {
        Value::Null => None,
        Value::Number(number) if number.is_f64() => number.as_f64().map(|value| value.to_string()),
        _ => Some(cell::text(row, column)?.trim().to_owned()),
    })
}

/// Returns one spelling for `4` and `4.0`, and one for `true` and `True`. Other labels have none.
fn plain_spelling(label: &str) -> Option<String> {
    match serde_json::from_str(&label.to_lowercase()).ok()? {
        // `3.1` and `3.10` may be two versions, or two sections of a text.
        Value::Number(number) if number.is_f64() => {
            number.as_f64().filter(|value| value.fract() == 0.0).map(|value| value.to_string())
        }
        value @ (Value::Number(_) | Value::Bool(_)) => Some(value.to_string()),
        _ => None,
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Prediction {
    /// The index of a class.
    Class(usize),
    Invented(Option<String>),
}

/// A confusion matrix, of which only the cells above zero are held.
struct Confusion {
    classes: IndexSet<String>,
    class_of_spelling: HashMap<String, usize>,
    /// For each class, how often its rows got each prediction.
    counts: Vec<BTreeMap<Prediction, usize>>,
}

/// A row of the output `classes`.
#[derive(Serialize)]
struct ClassScores<'a> {
    class: &'a str,
    precision: f64,
    recall: f64,
    f1: f64,
    /// The number of rows with this answer.
    support: usize,
}

impl Confusion {
    fn new(classes: IndexSet<String>) -> Self {
        let spellings = classes.iter().enumerate();
        let class_of_spelling =
            spellings.filter_map(|(index, class)| Some((plain_spelling(class)?, index))).collect();
        let counts = classes.iter().map(|_| BTreeMap::new()).collect();
        Self { classes, class_of_spelling, counts }
    }

    /// Counts one row, and returns whether its prediction is right.
    fn add(&mut self, answer: &str, prediction: Option<String>) -> Result<bool> {
        let answer = self.classes.get_index_of(answer).context("the answer is not a class")?;
        let class = prediction.as_deref().and_then(|label| self.class_of(label));
        let prediction = match class {
            Some(class) => Prediction::Class(class),
            None => Prediction::Invented(prediction.map(|text| shorten(&text, MAX_INVENTED_CHARS))),
        };
        *self.counts[answer].entry(prediction).or_default() += 1;
        Ok(class == Some(answer))
    }

    fn class_of(&self, label: &str) -> Option<usize> {
        let by_spelling = || self.class_of_spelling.get(&plain_spelling(label)?).copied();
        self.classes.get_index_of(label).or_else(by_spelling)
    }

    /// Returns two classes that are spellings of one number or one boolean, if there are any.
    fn respelled_class(&self) -> Option<[&String; 2]> {
        self.classes.iter().find_map(|class| {
            let other = &self.classes[*self.class_of_spelling.get(&plain_spelling(class)?)?];
            (other != class).then_some([class, other])
        })
    }

    /// Returns the rows of the output `confusion`.
    fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        self.classes.iter().zip(&self.counts).flat_map(move |(answer, counts)| {
            counts.iter().map(move |(prediction, count)| {
                let prediction = match prediction {
                    Prediction::Class(class) => Some(&self.classes[*class]),
                    Prediction::Invented(label) => label.as_ref(),
                };
                to_row(json!({"answer": answer, "prediction": prediction, "count": count}))
            })
        })
    }

    /// A class that is never predicted has a precision of 0, as in scikit-learn.
    fn class_scores(&self) -> Vec<ClassScores<'_>> {
        let mut times_predicted = vec![0; self.classes.len()];
        for (prediction, count) in self.counts.iter().flatten() {
            if let Prediction::Class(class) = *prediction {
                times_predicted[class] += count;
            }
        }
        let scores_of = |(index, predicted): (usize, usize)| {
            let counts = &self.counts[index];
            let right = counts.get(&Prediction::Class(index)).map_or(0.0, |&count| count as f64);
            let support: usize = counts.values().sum();
            ClassScores {
                class: &self.classes[index],
                precision: right / predicted.max(1) as f64,
                recall: right / support as f64,
                f1: 2.0 * right / (predicted + support) as f64,
                support,
            }
        };
        times_predicted.into_iter().enumerate().map(scores_of).collect()
    }

    /// Records the metric `invented`, and a note with an example if there are any.
    fn report_invented(&self, job: &mut Job) {
        let mut total = 0;
        let mut example = None;
        for (prediction, count) in self.counts.iter().flatten() {
            if let Prediction::Invented(label) = prediction {
                total += count;
                example.get_or_insert(label);
            }
        }
        job.record_metric("invented", total as f64);
        if let Some(example) = example {
            let predictions = counted(total, "prediction");
            job.note(format!("{predictions} named no class, such as {}", json!(example)));
        }
    }
}
