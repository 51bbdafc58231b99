use crate::inference::load;
use crate::model::text::rows;
use crate::ops::prelude::*;
use crate::ops::train::setup::Adam;
use crate::ops::train::training_run::TrainingRun;
use crate::table::identity;
use crate::table::split::assign_parts;
use crate::train::reward::{self, Fitted, Scored};

/// Rows that are encoded between two reports of progress.
const ENCODED_AT_ONCE: usize = 128;

/// Fits a head on the frozen model to predict `score` from `prompt` and `completion`.
///
/// `pearson`, `rmse` and `r2` are those of the best epoch on the held-out questions, and
/// `baseline_rmse` is that of predicting the mean.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reward {
    /// The learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// The most passes over the data.
    #[schemars(range(min = 1))]
    epochs: usize,
    /// Rows in a step.
    #[schemars(range(min = 1))]
    batch_size: usize,
    /// The share of the rows to hold out, in whole questions.
    #[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))]
    validation: f64,
    /// The columns that say which question a row is about. Unset, they are chosen as in `data.exclude`.
    on: Vec<String>,
    /// Stop after this many epochs with no better held-out RMSE.
    #[schemars(range(min = 1))]
    patience: usize,
    /// The widths of the head's hidden layers.
    #[schemars(length(max = 16), inner(range(min = 1, max = 16_384)))]
    hidden: Vec<usize>,
    /// Before each of the head's layers.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: f64,
    /// Only this many tokens are read, from the end.
    #[schemars(range(min = 1))]
    max_length: usize,
    /// The gradient is scaled down to this norm. 0 turns that off.
    #[schemars(range(min = 0))]
    max_grad_norm: f64,
    #[serde(flatten)]
    adam: Adam,
}

impl Default for Reward {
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
            adam: Adam::default(),
        }
    }
}

impl Operator for Reward {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "train.reward",
            [MODEL.input("model"), TABLE.input("data")],
            [REWARD_MODEL.output("reward"), TABLE.output("log")],
        )
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let rows = data.collect(|row| {
            Ok((
                rows::prompt(&row)?,
                cell::text(&row, "completion")?.into_owned(),
                cell::nullable_number(&row, "score")?,
            ))
        })?;
        let shares = [1.0 - self.validation, self.validation];
        let parts = assign_parts(
            &data,
            &shares,
            &identity::columns(&self.on, &[&data])?,
            &[],
            job.seed("validation")?,
        )?;
        let given = rows.len();
        let (rows, parts): (Vec<_>, Vec<_>) = (rows.into_iter().zip(parts))
            .filter_map(|((prompt, completion, score), part)| {
                Some(((prompt, completion, score?), part))
            })
            .unzip();
        ensure!(
            parts.contains(&0) && parts.contains(&1),
            "`{}` has too few distinct questions to hold some out; add more, or change `validation`",
            data.name
        );

        let encoder = load::model(job, "model")?;
        let states = job.in_chunks((&rows, ENCODED_AT_ONCE, "rows encoded"), |_, chunk| {
            let pairs = chunk.iter().map(|(prompt, completion, _)| (prompt, completion.as_str()));
            reward::states(&encoder, &Vec::from_iter(pairs), self.max_length)
        })?;
        let mut dealt = [vec![], vec![]];
        for ((state, (.., score)), part) in states.into_iter().zip(rows).zip(parts.iter().copied())
        {
            dealt[part].push(Scored { state, score });
        }
        let Self { lr, epochs, batch_size, patience, dropout, max_length, .. } = *self;
        let (optimiser, seed) = (self.adam.clipped(self.max_grad_norm), job.seed("reward")?);
        let settings = reward::Settings {
            lr,
            optimiser,
            epochs,
            batch_size,
            patience,
            hidden: &self.hidden,
            dropout,
            max_length,
            seed,
        };
        let (mut sitting, resume) = TrainingRun::begin(job, "epoch")?;
        let Fitted { model, best_epoch, baseline_rmse } = reward::train(
            encoder,
            &dealt[0],
            &dealt[1],
            &settings,
            resume,
            &mut |line, snapshot| {
                let detail = format!("loss {:.3}, held-out RMSE {:.3}", line.loss, line.rmse);
                job.progress(line.epoch, epochs, "epochs", &detail);
                sitting.step(line, 0, snapshot)
            },
        )?;
        let log = sitting.end().log;

        for name in ["pearson", "rmse", "r2"] {
            job.metric(name, log[best_epoch - 1][name].as_f64().unwrap_or(f64::NAN));
        }
        job.metric("baseline_rmse", baseline_rmse);
        job.metric("best_epoch", best_epoch as f64);
        job.dropped(given - parts.len(), "with no score");
        job.write("log", log.into_iter().map(Ok))?;
        model.write(&job.folder("reward")?)?;
        job.inherit("reward", "model", |_| true)
    }
}
