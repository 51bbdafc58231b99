//! Checks an export whose weights were rounded, by comparing its predictions with the trained model's.

use std::io::Write;

use anyhow::Result;

use super::history::ModelHistory;
use crate::model::fidelity::{Distance, Predictions};
use crate::model::files::ModelFiles;
use crate::model::network::Network;
use crate::model::text::prompt::Prompt;
use crate::model::{Device, Precision, StoredModel, memory};
use crate::report::format;

/// The fine-tune counts as erased if rounding moves the model by this share of what training did.
const ERASED_FROM: f64 = 0.5;
/// These stand in for the training prompts of a model that has none.
const GENERAL_PROMPTS: [&str; 4] = [
    "Why is the sky blue?",
    "Write a function that reverses a list.",
    "What is 17 times 3?",
    "Describe a quiet town.",
];

pub struct RoundingCheck {
    /// How far the written weights are from the trained model.
    written: Distance,
    /// How far the model was from it before training, if it was trained.
    untrained: Option<Distance>,
}

impl RoundingCheck {
    /// `read_back` loads the written weights. A check that fails gives a warning, since the export may be good.
    pub fn run(
        files: &ModelFiles,
        history: &ModelHistory,
        read_back: impl FnOnce(Precision) -> Result<Box<dyn Network>> + Send,
    ) -> Result<Option<Self>> {
        let check = Self::measure(files, history, read_back);
        let lines = match &check {
            Ok(check) => check.messages(),
            Err(error) => vec![format!("warning: the export could not be checked: {error:#}")],
        };
        writeln!(std::io::stderr(), "{}", lines.join("\n"))?;
        Ok(check.ok())
    }

    /// Compares the predictions of the written and the untrained model with those of the trained one.
    /// Only one model is in memory at a time.
    fn measure(
        files: &ModelFiles,
        history: &ModelHistory,
        read_back: impl FnOnce(Precision) -> Result<Box<dyn Network>> + Send,
    ) -> Result<Self> {
        // The kernels are fastest from within rayon's threads.
        rayon::scope(|_| {
            let stored = StoredModel::open(files)?;
            let needed = memory::weight_bytes(&stored.config, Precision::F32);
            let has_room = Device::Auto.free_bytes().is_none_or(|free| free > needed + needed / 2);
            let precision = if has_room { Precision::F32 } else { Precision::Bf16 };
            let needed = memory::weight_bytes(&stored.config, precision);
            memory::ensure_free(
                Device::Auto,
                needed,
                "to load the model",
                "export it on a larger machine to check it",
            )?;
            let before_training = match &history.loaded {
                _ if stored.adapter.is_some() => Some(files),
                Some((loaded, _)) if loaded.0 != files.0 => Some(loaded),
                _ => None,
            };
            let mut prompts = history.prompts.clone();
            if prompts.is_empty() {
                let as_chat = |text: &str| {
                    stored.tokenizer.chat_prompt(Prompt::Plain(text.to_owned()).to_chat())
                };
                prompts = GENERAL_PROMPTS.map(as_chat).into();
            }
            let trained = Predictions::of(&stored.load(Device::Auto, precision)?, &prompts)?;
            let written = trained.distance_of(&*read_back(precision)?)?;
            let distance_of_base = |files| {
                trained.distance_of(&*StoredModel::open(files)?.load_base(Device::Auto, precision)?)
            };
            Ok(Self { written, untrained: before_training.map(distance_of_base).transpose()? })
        })
    }

    /// Returns what was measured, and then a warning if there is cause for one.
    pub fn messages(&self) -> Vec<String> {
        let describe = |distance: &Distance| {
            format!(
                "KL {}, same likeliest token {:.1}%",
                format::number(distance.kl),
                100.0 * distance.agreement
            )
        };
        let mut lines = vec![
            format!(
                "compared with the trained model, on {} tokens of its own replies:",
                self.written.num_tokens
            ),
            format!("  the exported weights: {}", describe(&self.written)),
        ];
        if let Some(untrained) = &self.untrained {
            lines.push(format!("  before the fine-tune: {}", describe(untrained)));
            if self.written.kl > ERASED_FROM * untrained.kl {
                lines.push(
                    "warning: rounding has erased much of the fine-tune, or changed the model as much as training did; export with more bits, or keep the adapter apart".to_owned(),
                );
            }
        }
        lines
    }
}
