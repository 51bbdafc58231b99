//! The parameters and the steps that the trainers on a fixed data set share.
//!
//! `train.sft`, `train.dpo` and `train.distill` are each an `OfflineTraining` of their own `OfflineTrainer`.

use crate::engine::InputCheck;
use crate::inference::training_rows::{DEFAULT_MAX_LENGTH, RowEncoder, RowFormat};
use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::adamw_params::AdamWParams;
use crate::ops::train::load_model::{check_activation_memory, load_trainable_model};
use crate::ops::train::lora_params::LoraChoice;
use crate::ops::train::save_model::save_trained_model;
use crate::ops::train::training_run::{TrainingHistory, TrainingRun};
use crate::table::Table;
use crate::train::early_stopping::Keep;
use crate::train::epochs::{self, EpochSettings, Objective, RowSequences, StepLog};
use crate::train::schedule::{LrSchedule, LrScheduler};
use crate::train::state::SnapshotFn;
use crate::train::trainable_model::TrainableModel;

/// The part of an offline trainer that is specific to it: its own parameters, the examples that it
/// reads from a row, and its loss. Its doc comment becomes the operator's description.
pub trait OfflineTrainer: Default + Send + Sync {
    const NAME: &str;
    const DEFAULT_LR: f64;
    /// The names of the models that it takes besides the one that it trains.
    const OTHER_MODELS: &[&str] = &[];
    const USES_DROPOUT: bool;
    /// The checks of the operator's `Correction`.
    const CORRECTED_INPUTS: &[InputCheck];
    /// The mean of each of these log columns over the last 10% of the steps becomes a metric.
    const METRICS: &[&str];

    fn row_format(&self) -> RowFormat;
    /// Returns the most tokens that it samples after each row. It is 0 if it trains on the rows as given.
    fn max_sampled_tokens(&self) -> usize {
        0
    }
    /// Checks its own parameters.
    fn check(&self, _: &mut ParamChecker) {}
    /// Returns the loss. `trainable` has had no update yet, so it can serve as the reference model.
    fn objective(&self, job: &Job, trainable: &TrainableModel) -> Result<Box<dyn Objective>>;
}

// The operator that runs the offline trainer `T`. This is not a doc comment, because schemars would
// use it in place of the description of `T`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OfflineTraining<T: OfflineTrainer> {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// The learning-rate schedule after warm-up.
    schedule: LrSchedule,
    /// The fraction of the steps used for linear warm-up.
    #[schemars(range(min = 0, max = 1))]
    warmup: f64,
    /// The number of passes over the data.
    #[schemars(range(min = 1))]
    epochs: usize,
    /// The number of optimiser steps. If given, it replaces `epochs`, and the data repeats as needed.
    #[schemars(range(min = 1))]
    max_steps: Option<usize>,
    /// The number of steps between two passes over `validation`. Defaults to one epoch. The last step
    /// is always validated.
    #[schemars(range(min = 1))]
    validate_every: Option<usize>,
    /// Whether the output is the model after the `last` step, or the `best` by validation loss. With
    /// `best`, the metrics `best_step` and `validation_loss` describe that model.
    keep: Keep,
    /// Stop early after this many validations in a row without a lower loss.
    #[schemars(range(min = 1))]
    patience: Option<usize>,
    /// The number of rows per batch.
    #[schemars(range(min = 1))]
    batch_size: usize,
    /// The number of batches per optimiser step. Neither this nor `batch_size` affects memory use.
    #[schemars(range(min = 1))]
    grad_accum: usize,
    /// Rows are truncated to this many tokens, and dropped if no token with a loss is left.
    #[schemars(range(min = 2))]
    max_length: usize,
    /// Whether to shuffle the rows each epoch.
    shuffle: bool,
    /// The LoRA adapter to train, if the model has none yet. `false` trains all weights.
    #[serde(deserialize_with = "LoraChoice::deserialize_normalized")]
    lora: LoraChoice,
    /// The gradient is clipped to this norm. 0 disables clipping.
    #[schemars(range(min = 0))]
    max_grad_norm: f64,
    #[serde(flatten)]
    adamw: AdamWParams,
    #[serde(flatten)]
    trainer: T,
}

impl<T: OfflineTrainer> Default for OfflineTraining<T> {
    fn default() -> Self {
        Self {
            lr: T::DEFAULT_LR,
            schedule: LrSchedule::Linear,
            warmup: 0.05,
            epochs: 1,
            max_steps: None,
            validate_every: None,
            keep: Keep::Last,
            patience: None,
            batch_size: 8,
            grad_accum: 1,
            max_length: DEFAULT_MAX_LENGTH,
            shuffle: true,
            lora: LoraChoice::default(),
            max_grad_norm: 1.0,
            adamw: AdamWParams::default(),
            trainer: T::default(),
        }
    }
}

/// The rows of a table that have something to learn, tokenised and truncated to `max_length`.
#[derive(Default)]
struct TokenizedDataset {
    rows: Vec<RowSequences>,
    num_dropped: usize,
}

/// What a finished run reports.
struct TrainingOutcome {
    history: TrainingHistory,
    /// The steps that the run takes unless it stops early.
    total_steps: usize,
    /// The step whose weights were kept, with `keep: best`.
    best_step: Option<usize>,
}

impl<T: OfflineTrainer> Operator for OfflineTraining<T> {
    fn spec() -> OperatorSpec {
        let models = ["model"].iter().chain(T::OTHER_MODELS).map(|name| MODEL.input(name));
        let inputs =
            Vec::from_iter(models.chain([TABLE.input("data"), TABLE.optional("validation")]));
        let outputs = [MODEL.output("model"), TABLE.output("log")];
        OperatorSpec { version: 4, ..OperatorSpec::new(T::NAME, inputs, outputs) }
    }

    /// Version 3 changed only which elements dropout drops, and version 4 only where a sample ends.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        let version = if T::USES_DROPOUT && self.lora.dropout() > 0.0 { 3 } else { 1 };
        (self.trainer.max_sampled_tokens() == 0).then_some(version)
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.trainer.check(checker);
        if self.max_steps.is_some() {
            checker.warn_unused(&["epochs"], "with `max_steps`");
        }
        if !T::USES_DROPOUT {
            checker.warn_unused(&["lora.dropout"], &format!("in `{}`", T::NAME));
        }
        let needs_validation = [
            ("validate_every", self.validate_every.is_some()),
            ("keep", self.keep == Keep::Best),
            ("patience", self.patience.is_some()),
        ];
        for (parameter, is_set) in needs_validation {
            if is_set && checker.input_count("validation") == 0 {
                checker.fail(
                    parameter,
                    format!("`{parameter}` needs the input `validation`"),
                    "hold out some rows with `data.split`, and give them as `validation`",
                );
            }
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: T::CORRECTED_INPUTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let adamw = self.adamw.to_config(self.max_grad_norm);
        let mut trainable = load_trainable_model(job, &self.lora, adamw)?;

        let data = self.tokenize(job, &trainable.model, &job.table("data")?)?;
        let validation = match job.tables("validation").pop() {
            Some(table) => self.tokenize(job, &trainable.model, &table)?,
            None => TokenizedDataset::default(),
        };
        let lengths = data.rows.iter().flatten().map(|sequence| sequence.tokens.len());
        let sampled = self.trainer.max_sampled_tokens();
        let max_tokens = (lengths.max().unwrap_or(0).saturating_add(sampled))
            .min(trainable.model.config.max_position_embeddings);
        let to_lower =
            if sampled > 0 { "`max_new_tokens` or `max_length`" } else { "`max_length`" };
        check_activation_memory(job, &trainable, max_tokens, to_lower)?;

        let outcome = self.train(job, &mut trainable, &data.rows, &validation.rows)?;

        Self::record_metrics(job, &outcome);
        self.record_notes(job, &outcome);
        job.record_dropped(data.num_dropped, "with nothing to learn");
        job.write("log", outcome.history.log.into_iter().map(Ok))?;
        save_trained_model(job, &trainable)
    }
}

impl<T: OfflineTrainer> OfflineTraining<T> {
    /// Tokenises and truncates the rows of `table`, and drops those that have nothing left to learn.
    fn tokenize(&self, job: &Job, model: &Model, table: &Table) -> Result<TokenizedDataset> {
        let max_length = self.max_length.min(model.config.max_position_embeddings);
        let mut encoder = RowEncoder::new(&model.tokenizer, self.trainer.row_format(), max_length);
        let rows = table.collect(|row| encoder.encode(&row))?.into_iter().flatten().collect();
        encoder.report(job, table)?;
        Ok(TokenizedDataset { rows, num_dropped: encoder.num_dropped() })
    }

    /// Runs the training loop, with checkpoints and a progress bar.
    fn train(
        &self,
        job: &Job,
        trainable: &mut TrainableModel,
        rows: &[RowSequences],
        validation: &[RowSequences],
    ) -> Result<TrainingOutcome> {
        let settings = EpochSettings {
            lr_scheduler: LrScheduler {
                peak: self.lr,
                schedule: self.schedule,
                warmup: self.warmup,
            },
            epochs: self.epochs,
            max_steps: self.max_steps,
            rows_per_step: self.batch_size.saturating_mul(self.grad_accum),
            shuffle: self.shuffle,
            dropout: self.lora.dropout(),
            validate_every: self.validate_every,
            keep: self.keep,
            patience: self.patience,
            // Every trainer uses this label. Another one would change its results.
            seed: job.seed("sft")?,
        };
        let total_steps = settings.total_steps(rows.len());
        let objective = self.trainer.objective(job, trainable)?;

        let (mut run, resume) = TrainingRun::start(job, "step")?;
        let mut on_step = |log: &StepLog, snapshot: SnapshotFn| {
            run.record_step(log, log.tokens, snapshot)?;
            let speed = run.history.tokens_per_second();
            let detail = format!("loss {:.3}, {speed:.0} tokens/s", log.loss);
            job.progress(log.step, total_steps, "steps", &detail);
            Ok(())
        };
        let best_step = epochs::train(
            trainable,
            &*objective,
            rows,
            validation,
            &settings,
            resume,
            &mut on_step,
        )?;
        Ok(TrainingOutcome { history: run.finish(), total_steps, best_step })
    }

    fn record_metrics(job: &mut Job, outcome: &TrainingOutcome) {
        let history = &outcome.history;
        for &name in T::METRICS {
            job.record_metric(name, history.final_mean(name));
        }
        let kept_step = outcome.best_step.unwrap_or(history.log.len());
        let validation_loss = history.log[kept_step - 1]["validation_loss"].as_f64();
        job.record_metric("validation_loss", validation_loss.unwrap_or(f64::NAN));
        if let Some(step) = outcome.best_step {
            job.record_metric("best_step", step as f64);
        }
        job.record_tokens(history.tokens, history.tokens_per_second());
    }

    /// Notes an early stop, and a `keep` or a `patience` that had too few validations to act on.
    fn record_notes(&self, job: &mut Job, outcome: &TrainingOutcome) {
        let TrainingOutcome { history: TrainingHistory { log, .. }, total_steps, .. } = outcome;
        let num_validations = log.iter().filter(|row| row["validation_loss"].is_number()).count();
        let too_few = |setting: &str| {
            format!("`{setting}` had too few validations to act on; set a lower `validate_every`")
        };
        if log.len() < *total_steps {
            job.note(format!(
                "stopped early after step {} of {total_steps}: the validation loss no longer fell",
                log.len()
            ));
        } else if self.keep == Keep::Best && num_validations == 1 {
            job.note(too_few("keep: best"));
        } else if self
            .patience
            .is_some_and(|patience| patience >= num_validations.saturating_sub(1))
        {
            // The first validation sets the loss to beat, and the last leaves no step to skip.
            job.note(too_few("patience"));
        }
    }
}
