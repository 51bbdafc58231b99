//! This file holds the parameters and the steps that the trainers on a fixed data set share.
//!
//! `train.sft` and `train.dpo` are each an `OfflineTraining` of their own `OfflineTrainer`.

use crate::model::Model;
use crate::model::text::prompt::TrainingExample;
use crate::ops::prelude::*;
use crate::ops::train::adamw_params::AdamWParams;
use crate::ops::train::load_model::{check_activation_memory, load_trainable_model};
use crate::ops::train::lora_params::LoraChoice;
use crate::ops::train::save_model::save_trained_model;
use crate::ops::train::training_run::{TrainingHistory, TrainingRun};
use crate::table::Table;
use crate::train::epochs::{self, EpochSettings, Objective, RowSequences, StepLog};
use crate::train::schedule::{LrSchedule, LrScheduler};
use crate::train::state::SnapshotFn;
use crate::train::trainable_model::TrainableModel;

/// The part of an offline trainer that is specific to it: its own parameters, the examples that it
/// reads from a row, and its loss. Its doc comment becomes the operator's description.
pub trait OfflineTrainer: Default + Send + Sync {
    const NAME: &str;
    const DEFAULT_LR: f64;
    /// This says what a usable row has. It completes the error "no row of `data` has …".
    const ROW_REQUIREMENT: &str;
    /// The mean of each of these log columns over the last 10% of the steps becomes a metric.
    const METRICS: &[&str];

    /// Returns the examples in a row: one for SFT, or the chosen and the rejected one for DPO.
    fn read_examples(row: &Row) -> Result<Vec<TrainingExample>>;

    /// Returns the loss. `trainable` has had no update yet, so it can serve as the reference model.
    fn objective(&self, trainable: &TrainableModel) -> Result<Box<dyn Objective>>;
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
            batch_size: 8,
            grad_accum: 1,
            max_length: 1024,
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

impl<T: OfflineTrainer> Operator for OfflineTraining<T> {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data"), TABLE.optional("validation")];
        OperatorSpec::new(T::NAME, inputs, [MODEL.output("model"), TABLE.output("log")])
    }

    fn uses_seed(&self) -> bool {
        true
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
        check_activation_memory(job, &trainable, lengths.max().unwrap_or(0), "`max_length`")?;

        let history = self.train(job, &mut trainable, &data.rows, &validation.rows)?;

        Self::record_metrics(job, &history);
        job.record_dropped(data.num_dropped, "with nothing to learn");
        job.write("log", history.log.into_iter().map(Ok))?;
        save_trained_model(job, &trainable)
    }
}

impl<T: OfflineTrainer> OfflineTraining<T> {
    /// Tokenises and truncates the rows of `table`, and drops those that have nothing left to learn.
    fn tokenize(&self, job: &mut Job, model: &Model, table: &Table) -> Result<TokenizedDataset> {
        let mut rows: Vec<RowSequences> = table.collect(|row| {
            let examples = T::read_examples(&row)?;
            examples.iter().map(|example| model.tokenizer.encode_example(example)).collect()
        })?;
        let num_rows = rows.len();
        ensure!(num_rows > 0, "`{}` has no rows", table.name);

        let max_length = self.max_length.min(model.config.max_position_embeddings);
        let mut num_truncated = 0;
        for row in &mut rows {
            if row.iter().any(|sequence| sequence.tokens.len() > max_length) {
                num_truncated += 1;
            }
            for sequence in row {
                sequence.truncate(max_length);
            }
        }

        rows.retain(has_something_to_learn);
        ensure!(
            !rows.is_empty(),
            "no row of `{}` has {} within {max_length} tokens; raise `max_length`",
            table.name,
            T::ROW_REQUIREMENT
        );
        if num_truncated > 0 {
            job.note(format!("{num_truncated} of {num_rows} rows were cut to {max_length} tokens"));
        }
        let num_dropped = num_rows - rows.len();
        Ok(TokenizedDataset { rows, num_dropped })
    }

    /// Runs the training loop, with checkpoints and a progress bar.
    fn train(
        &self,
        job: &Job,
        trainable: &mut TrainableModel,
        rows: &[RowSequences],
        validation: &[RowSequences],
    ) -> Result<TrainingHistory> {
        let settings = EpochSettings {
            lr_scheduler: LrScheduler {
                peak: self.lr,
                schedule: self.schedule,
                warmup: self.warmup,
            },
            epochs: self.epochs,
            rows_per_step: self.batch_size.saturating_mul(self.grad_accum),
            shuffle: self.shuffle,
            dropout: self.lora.dropout(),
            seed: job.seed("sft")?,
        };
        let objective = self.trainer.objective(trainable)?;

        let (mut run, resume) = TrainingRun::start(job, "step")?;
        let mut on_step = |log: &StepLog, snapshot: SnapshotFn| {
            run.record_step(log, log.tokens, snapshot)?;
            let speed = run.history.tokens_per_second();
            let detail = format!("loss {:.3}, {speed:.0} tokens/s", log.loss);
            job.progress(log.step, settings.total_steps(rows.len()), "steps", &detail);
            Ok(())
        };
        epochs::train(trainable, &*objective, rows, validation, &settings, resume, &mut on_step)?;
        Ok(run.finish())
    }

    fn record_metrics(job: &mut Job, history: &TrainingHistory) {
        for &name in T::METRICS {
            job.record_metric(name, history.final_mean(name));
        }
        let validation_loss = history.log.last().and_then(|row| row["validation_loss"].as_f64());
        job.record_metric("validation_loss", validation_loss.unwrap_or(f64::NAN));
        job.record_tokens(history.tokens, history.tokens_per_second());
    }
}

/// Returns whether every sequence of a row has a token with a loss, and the two of a pair differ.
fn has_something_to_learn(row: &RowSequences) -> bool {
    row.iter().all(|sequence| !sequence.targets.is_empty()) && row.get(1) != row.first()
}
