//! The parameters and the wiring that the trainers on fixed rows share.

use crate::model::Model;
use crate::model::text::tokenizer::TrainingExample;
use crate::ops::prelude::*;
use crate::ops::train::setup::{self, Adam, Lora};
use crate::ops::train::training_run::TrainingRun;
use crate::table::Table;
use crate::train::epochs::{self, Objective, Sequences};
use crate::train::learner::TrainableModel;
use crate::train::schedule::{LrSchedule, LrScheduler};

/// One trainer's own parameters, what it reads from a row, and its loss.
pub trait OfflineTrainer: Default + Send + Sync {
    const NAME: &str;
    const LR: f64;
    /// What a row must have, for the error when none has it.
    const NEEDS: &str;
    /// Columns of the log whose mean over the last tenth of the steps is a metric.
    const METRICS: &[&str];

    fn read(row: &Row) -> Result<Vec<TrainingExample>>;

    fn objective(&self, learner: &TrainableModel) -> Result<Box<dyn Objective>>;
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OfflineTraining<T: OfflineTrainer> {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// How the rate falls after the warm-up.
    schedule: LrSchedule,
    /// The share of the steps over which the rate rises.
    #[schemars(range(min = 0, max = 1))]
    warmup: f64,
    /// Passes over the data.
    #[schemars(range(min = 1))]
    epochs: usize,
    /// Rows in a batch.
    #[schemars(range(min = 1))]
    batch_size: usize,
    /// Batches in a step. Memory does not depend on either.
    #[schemars(range(min = 1))]
    grad_accum: usize,
    /// A row is cut to this many tokens, and dropped if none that counts is left.
    #[schemars(range(min = 2))]
    max_length: usize,
    /// Take the rows in a new order each epoch.
    shuffle: bool,
    /// The adapter to train where the model has none. `false` trains every weight.
    #[serde(deserialize_with = "Lora::read")]
    lora: Lora,
    /// The gradient is scaled down to this norm. 0 turns that off.
    #[schemars(range(min = 0))]
    max_grad_norm: f64,
    #[serde(flatten)]
    adam: Adam,
    #[serde(flatten)]
    supervisor: T,
}

impl<T: OfflineTrainer> Default for OfflineTraining<T> {
    fn default() -> Self {
        Self {
            lr: T::LR,
            schedule: LrSchedule::Linear,
            warmup: 0.05,
            epochs: 1,
            batch_size: 8,
            grad_accum: 1,
            max_length: 1024,
            shuffle: true,
            lora: Lora::default(),
            max_grad_norm: 1.0,
            adam: Adam::default(),
            supervisor: T::default(),
        }
    }
}

impl<T: OfflineTrainer> OfflineTraining<T> {
    /// The rows that have something to learn, and how many had not.
    fn examples(
        &self,
        job: &mut Job,
        model: &Model,
        data: &Table,
    ) -> Result<(Vec<Sequences>, usize)> {
        let most = self.max_length.min(model.config.max_position_embeddings);
        let mut rows: Vec<Sequences> = data.collect(|row| {
            T::read(&row)?.iter().map(|example| model.tokenizer.encode_example(example)).collect()
        })?;
        let is_long = |row: &&Sequences| row.iter().any(|sequence| sequence.tokens.len() > most);
        let (given, cut) = (rows.len(), rows.iter().filter(is_long).count());
        ensure!(given > 0, "`{}` has no rows", data.name);
        rows.iter_mut().flatten().for_each(|sequence| sequence.truncate(most));
        rows.retain(|row| {
            row.iter().all(|sequence| !sequence.targets.is_empty()) && row.get(1) != row.first()
        });
        ensure!(
            !rows.is_empty(),
            "no row of `{}` has {} within {most} tokens; raise `max_length`",
            data.name,
            T::NEEDS
        );
        if cut > 0 {
            job.note(format!("{cut} of {given} rows were cut to {most} tokens"));
        }
        let dropped = given - rows.len();
        Ok((rows, dropped))
    }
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
        let mut learner = self.lora.learner(job, self.adam.clipped(self.max_grad_norm))?;
        let (rows, dropped) = self.examples(job, &learner.model, &job.table("data")?)?;
        let validation =
            job.tables("validation").pop().map(|table| self.examples(job, &learner.model, &table));
        let (validation, _) = validation.transpose()?.unwrap_or_default();
        let longest = rows.iter().flatten().map(|row| row.tokens.len()).max().unwrap_or(0);
        setup::check_room(job, &learner, longest, "`max_length`")?;
        let settings = epochs::EpochSettings {
            rate: LrScheduler { peak: self.lr, schedule: self.schedule, warmup: self.warmup },
            epochs: self.epochs,
            rows_per_step: self.batch_size.saturating_mul(self.grad_accum),
            shuffle: self.shuffle,
            dropout: self.lora.dropout(),
            seed: job.seed("sft")?,
        };

        let objective = self.supervisor.objective(&learner)?;
        let (mut sitting, resume) = TrainingRun::begin(job, "step")?;
        epochs::train(
            &mut learner,
            &*objective,
            &rows,
            &validation,
            &settings,
            resume,
            &mut |line, snapshot| {
                sitting.step(line, line.tokens, snapshot)?;
                let detail =
                    format!("loss {:.3}, {:.0} tokens/s", line.loss, sitting.history.rate());
                job.progress(line.step, settings.steps(rows.len()), "steps", &detail);
                Ok(())
            },
        )?;
        let history = sitting.end();

        T::METRICS.iter().for_each(|&name| job.metric(name, history.at_ends(name)[1]));
        let validation_loss = history.log.last().and_then(|line| line["validation_loss"].as_f64());
        job.metric("validation_loss", validation_loss.unwrap_or(f64::NAN));
        job.tokens(history.tokens, history.rate());
        job.dropped(dropped, "with nothing to learn");
        setup::store(job, &learner, history.log)
    }
}
