//! `eval.choices` answers multiple-choice questions by the likelihood of each choice.

mod answer;

use indexmap::IndexMap;

use self::answer::{AnswerKind, AnswerReader};
use crate::inference::likelihood::{EncodedRow, note_spanning_tokens, score_rows};
use crate::inference::load::model_from_input;
use crate::inference::omissions::OmissionCounts;
use crate::model::text::continuation::EncodedContinuations;
use crate::model::text::prompt::Prompt;
use crate::model::text::rows::prompt_from_row;
use crate::model::text::tokenizer::Tokenizer;
use crate::ops::prelude::*;
use crate::statistics::estimate_mean;
use crate::table::TableWriter;
use crate::table::group_names::GroupNames;
use crate::text::{counted, shorten};

/// Picks the likeliest of each row's `choices` after its `prompt`, as lm-eval does.
///
/// `answer` is the right choice's text or its index from 0, or a list of these. It adds `logprobs`,
/// `prediction` (a text), `prediction_index`, `correct` and `score` (1 or 0). `prediction_norm` and
/// `correct_norm` go by the log-probability per character. The metrics `accuracy` and `accuracy_norm`
/// have 95% intervals. With no `answer`, it only predicts.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalChoices {
    /// The choices for every row. Defaults to each row's column `choices`.
    #[schemars(length(min = 1))]
    choices: Option<Vec<String>>,
    /// Whether `answer` is a choice's text or its index. Defaults to whichever fits every row.
    answer_is: Option<AnswerKind>,
    /// The text between the prompt and a choice. Defaults to a space, and to nothing after messages.
    target_delimiter: Option<String>,
    /// The most tokens that the model reads at once. A longer prompt loses its start. Defaults to the
    /// model's context length.
    #[schemars(range(min = 1))]
    max_length: Option<usize>,
    /// Also report the metrics for each value of these columns, as `VALUE/accuracy`.
    by: Vec<String>,
}

/// A row that has been read and checked.
struct Question {
    row: Row,
    prompt: Prompt,
    /// There is at least one choice.
    choices: Vec<String>,
    /// The indices of the right choices, of which there are none if the row has no answer.
    right_choices: Vec<usize>,
    /// The row's values in the columns of `by`, if there are any.
    group: Option<String>,
}

/// Writes the answered rows, and collects the values that each metric averages.
struct PredictionWriter {
    writer: TableWriter,
    /// Whether any row of the table has an answer.
    has_answers: bool,
    values_by_metric: IndexMap<String, Vec<f64>>,
}

impl EvalChoices {
    fn read_choices(&self, row: &Row) -> Result<Vec<String>> {
        if let Some(choices) = &self.choices {
            return Ok(choices.clone());
        }
        ensure!(
            row.contains_key("choices"),
            "there is no column `choices`; add one with `data.map`, or list them under `with`"
        );
        let values = cell::list(row, "choices")?;
        ensure!(!values.is_empty(), "`choices` is an empty list; filter such rows out");
        let to_text = |(value, index): (&Value, usize)| match value {
            Value::Null | Value::Array(_) | Value::Object(_) => {
                bail!("`choices[{index}]` is {}, and must be text", shorten(&value.to_string(), 60))
            }
            _ => Ok(cell::display(value).into_owned()),
        };
        values.iter().zip(0..).map(to_text).collect()
    }

    fn read_question(&self, row: Row, answers: &AnswerReader) -> Result<Question> {
        let choices = self.read_choices(&row)?;
        Ok(Question {
            prompt: prompt_from_row(&row)?,
            right_choices: answers.right_choices(&row, &choices)?,
            group: (!self.by.is_empty()).then(|| cell::group_label(&row, &self.by)).transpose()?,
            choices,
            row,
        })
    }

    fn encode(&self, tokenizer: &Tokenizer, question: &Question) -> Result<EncodedContinuations> {
        let default = if matches!(question.prompt, Prompt::Plain(_)) { " " } else { "" };
        let delimiter = self.target_delimiter.as_deref().unwrap_or(default);
        let continuations: Vec<String> =
            question.choices.iter().map(|choice| format!("{delimiter}{choice}")).collect();
        let encoded = tokenizer.encode_continuations(&question.prompt, &continuations)?;
        if let Some(index) = encoded.sequences.iter().position(|choice| choice.targets.is_empty()) {
            bail!("`choices[{index}]` has no tokens to score; give it some text");
        }
        Ok(encoded)
    }

    /// Returns whether the default delimiter would stand next to a space that is already there.
    fn doubles_a_space(&self, question: &Question) -> bool {
        let Prompt::Plain(prompt) = &question.prompt else { return false };
        self.target_delimiter.is_none()
            && (prompt.ends_with(' ')
                || question.choices.iter().all(|choice| choice.starts_with(' ')))
    }
}

impl PredictionWriter {
    fn add(&mut self, question: Question, log_probs: &[f64]) -> Result<()> {
        let Question { mut row, choices, right_choices, group, .. } = question;
        let per_character: Vec<f64> = (log_probs.iter().zip(&choices))
            .map(|(log_prob, choice)| log_prob / choice.chars().count() as f64)
            .collect();
        let prediction = first_highest(log_probs);
        let prediction_norm = first_highest(&per_character);
        row.extend(to_row(json!({
            "logprobs": log_probs,
            "prediction": choices[prediction],
            "prediction_index": prediction,
            "prediction_norm": choices[prediction_norm],
        }))?);

        let is_right = |index| (!right_choices.is_empty()).then(|| right_choices.contains(&index));
        let correct = is_right(prediction);
        let correct_norm = is_right(prediction_norm);
        if self.has_answers {
            let score = correct.map(f64::from);
            row.extend(to_row(
                json!({"correct": correct, "correct_norm": correct_norm, "score": score}),
            )?);
        }
        for prefix in [String::new()].into_iter().chain(group.map(|group| group + "/")) {
            for (name, value) in [("accuracy", correct), ("accuracy_norm", correct_norm)] {
                let Some(value) = value else { continue };
                self.values_by_metric
                    .entry(format!("{prefix}{name}"))
                    .or_default()
                    .push(value.into());
            }
        }
        self.writer.write(&row)
    }
}

/// Returns the index of the highest value. The first wins a tie, as in NumPy's `argmax`.
fn first_highest(values: &[f64]) -> usize {
    (1..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

impl Operator for EvalChoices {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data")];
        OperatorSpec::new("eval.choices", inputs, [TABLE.output("data")])
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: corrections::PROMPTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let answers = match self.answer_is {
            Some(kind) => AnswerReader::Given(kind),
            None => AnswerReader::infer(&data, |row| self.read_choices(row))?,
        };
        // A bad row is found before any time is spent on the model.
        let mut num_answered = 0;
        let mut num_double_spaces = 0;
        let mut group_names = GroupNames::default();
        let check_row = |row: Row| {
            group_names.of_row(&row, &self.by)?;
            self.read_question(row, &answers)
        };
        for question in data.map(check_row)? {
            let question = question?;
            num_answered += usize::from(!question.right_choices.is_empty());
            num_double_spaces += usize::from(self.doubles_a_space(&question));
        }
        let model = model_from_input(job, "model")?;

        let mut num_spanning = 0;
        let mut omissions = OmissionCounts::default();
        let encode_row = |row: Row| {
            let question = self.read_question(row, &answers)?;
            omissions.add_prompt(&model.tokenizer, &question.row, &question.prompt)?;
            let encoded = self.encode(&model.tokenizer, &question)?;
            num_spanning += usize::from(encoded.has_spanning_token);
            Ok(EncodedRow { item: question, sequences: encoded.sequences })
        };
        let mut results = PredictionWriter {
            writer: job.table_writer("data")?,
            has_answers: num_answered > 0,
            values_by_metric: IndexMap::new(),
        };
        score_rows(job, &model, &data, self.max_length, encode_row, |question, log_probs| {
            results.add(question, &log_probs)
        })?;

        let num_rows = results.writer.finish()?;
        job.record_metric("rows", num_rows as f64);
        for (name, values) in results.values_by_metric {
            for (name, value) in estimate_mean(&values).named_values(&name) {
                job.record_metric(name, value);
            }
        }
        note_spanning_tokens(job, num_spanning);
        omissions.report(job, &data);
        if num_answered < num_rows {
            let rows = counted(num_rows - num_answered, "row");
            job.note(format!("{rows} of {num_rows} had no `answer`, and got only a prediction"));
        }
        if num_double_spaces > 0 {
            job.note(format!(
                "in {}, two spaces come before each choice, as in lm-eval; set `target_delimiter: ''` to add none",
                counted(num_double_spaces, "row")
            ));
        }
        Ok(())
    }
}
