//! Uses a local model as a binary classifier, by comparing its probabilities for two labels.

use anyhow::{Context, Result};

use crate::engine::Job;
use crate::model::Model;
use crate::model::pack::TokenSequence;
use crate::model::score::{SequenceScores, WantedScores, score};
use crate::model::text::prompt::Prompt;
use crate::train::trainable_model::sum_log_probs;

/// Progress is saved and reported after this many prompts.
const PROMPTS_PER_CHUNK: usize = 64;

/// A label as it was given, and with a capital first letter. A model may write either.
struct LabelSpellings {
    given: String,
    capitalized: String,
}

impl LabelSpellings {
    fn new(label: &str) -> Self {
        let mut chars = label.chars();
        let first = chars.next().into_iter().flat_map(char::to_uppercase);
        Self { given: label.to_owned(), capitalized: first.chain(chars).collect() }
    }

    /// Returns the probability of either spelling, from the scores of the given and the capitalized
    /// one.
    fn probability(&self, scores: &[SequenceScores]) -> f64 {
        let given = sum_log_probs(&scores[0].log_probs).exp();
        let capitalized = sum_log_probs(&scores[1].log_probs).exp();
        if self.given == self.capitalized { given } else { given + capitalized }
    }
}

/// Returns, for each prompt, the probability that the first label follows, given that one of the
/// two does. `describe_prompt` names the prompt with a given index in errors.
pub fn label_probabilities(
    job: &Job,
    model: &Model,
    prompts: &[Prompt],
    labels: [&str; 2],
    describe_prompt: &dyn Fn(usize) -> String,
) -> Result<Vec<f64>> {
    let [first, second] = labels.map(LabelSpellings::new);
    let spellings = [&first.given, &first.capitalized, &second.given, &second.capitalized];
    job.in_chunks(prompts, PROMPTS_PER_CHUNK, "rows", |start, chunk| {
        let mut sequences = vec![];
        for (prompt, index) in chunk.iter().zip(start..) {
            let needs_space = matches!(prompt, Prompt::Plain(text) if text.trim_end() == text);
            for spelling in spellings {
                let label = if needs_space { format!(" {spelling}") } else { spelling.clone() };
                let sequence = model.tokenizer.encode_continuation(prompt, &label)?;
                model.check_prompt(&sequence.tokens).with_context(|| describe_prompt(index))?;
                sequences.push(sequence);
            }
        }
        let sequences: Vec<&TokenSequence> = sequences.iter().collect();
        let scores = score(&*model.network, &sequences, 1.0, WantedScores::LogProbs)?;
        let probabilities = scores.chunks(spellings.len()).map(|scores| {
            let first_probability = first.probability(&scores[..2]);
            let second_probability = second.probability(&scores[2..]);
            first_probability / (first_probability + second_probability)
        });
        Ok(probabilities.collect())
    })
}
