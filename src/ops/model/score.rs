//! `model.score` measures how likely a model finds given text.

use crate::inference::likelihood::{EncodedRow, note_spanning_tokens, score_rows};
use crate::inference::load::model_from_input;
use crate::inference::omissions::OmissionCounts;
use crate::model::pack::TokenSequence;
use crate::model::text::continuation::is_python_whitespace;
use crate::model::text::omissions::Omissions;
use crate::model::text::prompt::{Prompt, TrainingExample};
use crate::model::text::rows::{example_from_row, prompt_from_row};
use crate::model::text::tokenizer::Tokenizer;
use crate::ops::prelude::*;
use crate::text::counted;

/// Measures the log-probability of each row's `completion`, `messages` or `text`, and perplexity.
///
/// It adds `logprob` and `tokens`. A `completion` is scored after its prompt, and a `text` as a whole,
/// both as in lm-eval. In `messages`, the assistant's turns are scored as `train.sft` sees them. The
/// metric `perplexity` is per token, over all rows. `bits_per_byte`, `byte_perplexity` and
/// `word_perplexity` can be compared between models with different tokenizers.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModelScore {
    /// The most tokens that the model reads at once. Longer text is scored in windows. Defaults to
    /// the model's context length.
    #[schemars(range(min = 1))]
    max_length: Option<usize>,
}

/// The part of a row that is scored.
enum ScoredText {
    Completion {
        prompt: Prompt,
        completion: String,
    },
    Conversation(TrainingExample),
    Document(String),
    /// The row's `completion` is null, as when a remote model's reply was unusable.
    Missing,
}

/// The size of some scored text in each unit that a perplexity is given for.
#[derive(Default)]
struct TextSize {
    tokens: usize,
    words: usize,
    bytes: usize,
}

struct EncodedText {
    sequences: Vec<TokenSequence>,
    size: TextSize,
    has_spanning_token: bool,
}

impl ScoredText {
    fn read(row: &Row) -> Result<Self> {
        match row.get("completion") {
            Some(Value::Null)
                if cell::optional(row, "prompt").is_some()
                    || row.contains_key("completion_error") =>
            {
                return Ok(Self::Missing);
            }
            None | Some(Value::Null | Value::Array(_)) => {}
            Some(_) => {
                let completion = cell::text(row, "completion")?.into_owned();
                return Ok(Self::Completion { prompt: prompt_from_row(row)?, completion });
            }
        }
        Ok(match example_from_row(row)? {
            TrainingExample::Plain { completion, .. } => Self::Document(completion),
            conversation => Self::Conversation(conversation),
        })
    }

    /// Returns `None` if there is nothing to score. `row` is where this was read from.
    fn encode(
        self,
        tokenizer: &Tokenizer,
        row: &Row,
        omissions: &mut OmissionCounts,
    ) -> Result<Option<EncodedText>> {
        let mut size = TextSize::default();
        let mut has_spanning_token = false;
        let sequences = match self {
            Self::Missing => return Ok(None),
            Self::Completion { completion, .. } if completion.is_empty() => return Ok(None),
            Self::Completion { prompt, completion } => {
                omissions.add_prompt(tokenizer, row, &prompt)?;
                size.add_reply(&completion);
                let encoded = tokenizer.encode_continuations(&prompt, &[completion])?;
                has_spanning_token = encoded.has_spanning_token;
                encoded.sequences
            }
            Self::Conversation(example) => {
                let mut found = Omissions::new();
                let sequences = tokenizer.encode_and_check(row, &example, &mut found)?;
                omissions.add_row(found);
                for sequence in &sequences {
                    tokenizer
                        .decode_targets(sequence)?
                        .iter()
                        .for_each(|text| size.add_reply(text));
                }
                sequences
            }
            Self::Document(text) => {
                size.words = count_words_as_lm_eval(&text);
                size.bytes = text.len();
                vec![tokenizer.encode_document(&text)?]
            }
        };
        size.tokens = sequences.iter().map(|sequence| sequence.targets.len()).sum();
        Ok((size.tokens > 0).then_some(EncodedText { sequences, size, has_spanning_token }))
    }
}

impl TextSize {
    fn add_reply(&mut self, reply: &str) {
        self.words += reply.split_whitespace().count();
        self.bytes += reply.len();
    }

    fn add(&mut self, other: &Self) {
        self.tokens += other.tokens;
        self.words += other.words;
        self.bytes += other.bytes;
    }
}

/// Counts the pieces between runs of whitespace, including an empty one at either end.
fn count_words_as_lm_eval(text: &str) -> usize {
    let words = text.split(is_python_whitespace).filter(|word| !word.is_empty()).count();
    words
        + usize::from(text.starts_with(is_python_whitespace))
        + usize::from(text.ends_with(is_python_whitespace))
}

impl Operator for ModelScore {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data")];
        OperatorSpec::new("model.score", inputs, [TABLE.output("data")])
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: corrections::PROMPTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        // A bad row is found before any time is spent on the model.
        data.collect(|row| ScoredText::read(&row).map(drop))?;
        let model = model_from_input(job, "model")?;

        let mut total_size = TextSize::default();
        let mut num_spanning = 0;
        let mut num_empty = 0;
        let mut omissions = OmissionCounts::default();
        let encode_row = |mut row: Row| {
            let encoded = ScoredText::read(&row)?.encode(&model.tokenizer, &row, &mut omissions)?;
            row.insert("logprob".to_owned(), Value::Null);
            row.insert(
                "tokens".to_owned(),
                encoded.as_ref().map_or(0, |text| text.size.tokens).into(),
            );
            let Some(EncodedText { sequences, size, has_spanning_token }) = encoded else {
                num_empty += 1;
                return Ok(EncodedRow { item: row, sequences: vec![] });
            };
            total_size.add(&size);
            num_spanning += usize::from(has_spanning_token);
            Ok(EncodedRow { item: row, sequences })
        };
        let mut writer = job.table_writer("data")?;
        let mut total_log_prob = 0.0;
        score_rows(job, &model, &data, self.max_length, encode_row, |mut row, log_probs| {
            if let Some(log_prob) = log_probs.into_iter().reduce(|sum, reply| sum + reply) {
                total_log_prob += log_prob;
                row["logprob"] = log_prob.into();
            }
            writer.write(&row)
        })?;

        job.record_metric("rows", writer.finish()? as f64);
        let nats_per = |count: usize| -total_log_prob / count as f64;
        job.record_metric("perplexity", nats_per(total_size.tokens).exp());
        job.record_metric("word_perplexity", nats_per(total_size.words).exp());
        job.record_metric("byte_perplexity", nats_per(total_size.bytes).exp());
        job.record_metric("bits_per_byte", nats_per(total_size.bytes) / std::f64::consts::LN_2);
        note_spanning_tokens(job, num_spanning);
        omissions.report(job, &data);
        if num_empty > 0 {
            job.note(format!(
                "{} had no completion, assistant's turn or text to score, and got a null `logprob`",
                counted(num_empty, "row")
            ));
        }
        Ok(())
    }
}
