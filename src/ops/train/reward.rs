//! `train.reward` fits a reward model: a small regression head on a frozen language model.

use crate::inference::load;
use crate::inference::omissions::OmissionCounts;
use crate::model::Model;
use crate::model::text::prompt::Prompt;
use crate::model::text::rows;
use crate::ops::prelude::*;
use crate::ops::train::adamw_params::AdamWParams;
use crate::ops::train::training_run::TrainingRun;
use crate::random::Seed;
use crate::table::split::assign_parts;
use crate::table::{Table, row_key};
use crate::train::reward::{self, RewardEpochLog, ScoredHiddenState, TrainedRewardModel};
use crate::train::state::SnapshotFn;

/// This many rows are encoded between two progress reports.
const ENCODE_CHUNK_ROWS: usize = 128;

/// Trains a reward head on the frozen model, to predict `score` from `prompt` and `completion`.
///
/// The metrics `pearson`, `rmse` and `r2` are measured on the validation questions at the best epoch.
/// `baseline_rmse` is the error of always predicting the mean.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainReward {
    /// The learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// The maximum number of passes over the data.
    #[schemars(range(min = 1))]
    epochs: usize,
    /// The number of rows per step.
    #[schemars(range(min = 1))]
    batch_size: usize,
    /// The fraction of the rows to hold out for validation. A question's rows stay together.
    #[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))]
    validation: f64,
    /// The columns that identify a question. The default is as in `data.exclude`.
    on: Vec<String>,
    /// Stop early after this many epochs without a better validation RMSE.
    #[schemars(range(min = 1))]
    patience: usize,
    /// The sizes of the head's hidden layers.
    #[schemars(length(max = 16), inner(range(min = 1, max = 16_384)))]
    hidden: Vec<usize>,
    /// The dropout before each of the head's layers.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: f64,
    /// Rows are truncated from the left to this many tokens.
    #[schemars(range(min = 1))]
    max_length: usize,
    /// The gradient is clipped to this norm. 0 disables clipping.
    #[schemars(range(min = 0))]
    max_grad_norm: f64,
    #[serde(flatten)]
    adamw: AdamWParams,
}

impl Default for TrainReward {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            epochs: 50,
            batch_size: 32,
            validation: 0.2,
            on: vec![],
            patience: 5,
            hidden: vec![256, 64],
            dropout: 0.1,
            max_length: 1024,
            max_grad_norm: 1.0,
            adamw: AdamWParams::default(),
        }
    }
}

/// A row of the input that has a score, with the part of the split that it belongs to.
struct LabeledCompletion {
    prompt: Prompt,
    completion: String,
    score: f64,
    is_validation: bool,
}

/// The encoder's hidden state and the score of each row, split for training and validation.
#[derive(Default)]
struct EncodedSplit {
    train: Vec<ScoredHiddenState>,
    validation: Vec<ScoredHiddenState>,
}

impl Operator for TrainReward {
    fn spec() -> OperatorSpec {
        let spec = OperatorSpec::new(
            "train.reward",
            [MODEL.input("model"), TABLE.input("data")],
            [REWARD_MODEL.output("reward"), TABLE.output("log")],
        );
        OperatorSpec { version: 3, ..spec }
    }

    /// Version 3 changed only which elements dropout drops.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (self.dropout == 0.0).then_some(1)
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: corrections::PROMPTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let examples = self.read_examples(job, &data)?;
        let num_unscored = data.count()? - examples.len();

        let encoder = load::model_from_input(job, "model")?;
        let mut omissions = OmissionCounts::default();
        data.collect(|row| {
            omissions.add_prompt(&encoder.tokenizer, &row, &rows::prompt_from_row(&row)?)
        })?;
        omissions.report(job, &data);
        let split = self.encode(job, &encoder, examples)?;

        let settings = self.training_settings(job.seed("reward")?);
        let (mut run, resume) = TrainingRun::start(job, "epoch")?;
        let mut on_epoch = |log: &RewardEpochLog, snapshot: SnapshotFn| {
            let detail = format!("loss {:.3}, held-out RMSE {:.3}", log.loss, log.rmse);
            job.progress(log.epoch, self.epochs, "epochs", &detail);
            run.record_step(log, 0, snapshot)
        };
        let TrainedRewardModel { model, best_epoch, baseline_rmse } = reward::train(
            encoder,
            &split.train,
            &split.validation,
            &settings,
            resume,
            &mut on_epoch,
        )?;
        let log = run.finish().log;

        for name in ["pearson", "rmse", "r2"] {
            job.record_metric(name, log[best_epoch - 1][name].as_f64().unwrap_or(f64::NAN));
        }
        job.record_metric("baseline_rmse", baseline_rmse);
        job.record_metric("best_epoch", best_epoch as f64);
        job.record_dropped(num_unscored, "with no score");
        job.write("log", log.into_iter().map(Ok))?;
        model.write(&job.output_folder("reward")?)?;
        job.inherit_files("reward", "model", |_| true)
    }
}

impl TrainReward {
    /// Reads the rows that have a score, and holds out whole questions for validation.
    fn read_examples(&self, job: &Job, data: &Table) -> Result<Vec<LabeledCompletion>> {
        let rows = data.collect(|row| {
            let prompt = rows::prompt_from_row(&row)?;
            let Some(score) = cell::nullable_number(&row, "score")? else { return Ok(None) };
            let completion = cell::text(&row, "completion")?.into_owned();
            Ok(Some(LabeledCompletion { prompt, completion, score, is_validation: false }))
        })?;
        let shares = [1.0 - self.validation, self.validation];
        let key_columns = row_key::key_columns(&self.on, &[data])?;
        let parts = assign_parts(data, &shares, &key_columns, &[], job.seed("validation")?)?;

        let examples: Vec<LabeledCompletion> = (rows.into_iter().zip(parts))
            .filter_map(|(row, part)| Some(LabeledCompletion { is_validation: part == 1, ..row? }))
            .collect();
        let num_validation = examples.iter().filter(|example| example.is_validation).count();
        ensure!(
            0 < num_validation && num_validation < examples.len(),
            "`{}` has too few distinct questions to hold some out; add more, or change `validation`",
            data.name
        );
        Ok(examples)
    }

    /// Runs the encoder over each example. It is frozen, so one pass serves every epoch.
    fn encode(
        &self,
        job: &Job,
        encoder: &Model,
        examples: Vec<LabeledCompletion>,
    ) -> Result<EncodedSplit> {
        let max_length = self.max_length.min(encoder.config.max_position_embeddings);
        let mut notes = RowNotes::default();
        let remark = format!("the start is cut off, as only the last {max_length} tokens are read");
        for example in &examples {
            let sequence =
                encoder.tokenizer.encode_continuation(&example.prompt, &example.completion)?;
            notes.add_if(sequence.tokens.len() > max_length, &remark);
        }
        job.note_rows(notes);
        let states = job.in_chunks(&examples, ENCODE_CHUNK_ROWS, "rows encoded", |_, chunk| {
            let texts: Vec<_> = chunk
                .iter()
                .map(|example| (&example.prompt, example.completion.as_str()))
                .collect();
            reward::last_hidden_states(encoder, &texts, self.max_length)
        })?;
        let mut split = EncodedSplit::default();
        for (state, example) in states.into_iter().zip(examples) {
            let part = if example.is_validation { &mut split.validation } else { &mut split.train };
            part.push(ScoredHiddenState { hidden_state: state, score: example.score });
        }
        Ok(split)
    }

    fn training_settings(&self, seed: Seed) -> reward::RewardTrainingSettings<'_> {
        reward::RewardTrainingSettings {
            lr: self.lr,
            optimiser: self.adamw.to_config(self.max_grad_norm),
            epochs: self.epochs,
            batch_size: self.batch_size,
            patience: self.patience,
            hidden_sizes: &self.hidden,
            dropout: self.dropout,
            max_length: self.max_length,
            seed,
        }
    }
}
