//! This file holds the parameters and the steps that the reinforcement learning trainers share.
//!
//! `train.rloo`, `train.grpo` and `train.ppo` are each an `RlTraining` of their own `RlTrainer`.

use crate::engine::{Source, SourceResolver};
use crate::inference::generation::{EncodedPrompt, encode_prompts};
use crate::model::Model;
use crate::model::generate::SamplingParams;
use crate::ops::grader_config::{GraderConfig, GraderModels};
use crate::ops::prelude::*;
use crate::ops::train::adamw_params::AdamWParams;
use crate::ops::train::load_model::{check_activation_memory, load_trainable_model};
use crate::ops::train::lora_params::LoraChoice;
use crate::ops::train::rl_log::{self, RlSummary};
use crate::ops::train::rl_reward::RolloutGrader;
use crate::ops::train::save_model::save_trained_model;
use crate::ops::train::training_run::{TrainingHistory, TrainingRun};
use crate::random::Seed;
use crate::train::rl::{
    self, Episode, RewardFn, RewardRequest, RlAlgorithm, RlPrompt, RlSettings, RlStepLog,
};
use crate::train::schedule::{LrSchedule, LrScheduler};
use crate::train::state::SnapshotFn;
use crate::train::trainable_model::TrainableModel;

/// The part of an RL trainer that is specific to it: its own parameters, its algorithm, and the
/// defaults that its paper uses for the shared parameters. Its doc comment becomes the operator's
/// description.
pub trait RlTrainer: Default + Send + Sync {
    const NAME: &str;
    const DEFAULT_KL: f64;
    const DEFAULT_TEMPERATURE: f64;
    const DEFAULT_MAX_NEW_TOKENS: usize;
    const DEFAULT_MAX_GRAD_NORM: f64;
    /// The algorithm needs at least this many completions for each prompt.
    const MIN_SAMPLES: usize;

    fn algorithm(&self, job: &Job, model: &Model) -> Result<Box<dyn RlAlgorithm>>;

    /// Returns whether the algorithm also trains on each row's `answer`.
    fn uses_gold_answers(&self) -> bool {
        false
    }

    /// Reports mistakes in the trainer's own parameters.
    fn check(&self, _checker: &mut ParamChecker) {}
}

// The operator that runs the RL trainer `T`. This is not a doc comment, because schemars would use it
// in place of the description of `T`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RlTraining<T: RlTrainer> {
    #[serde(flatten)]
    grading: GraderConfig,
    /// The number of steps. Each samples one rollout, and trains on it.
    #[schemars(range(min = 1))]
    steps: usize,
    /// The number of prompts per rollout.
    #[schemars(range(min = 1, max = 10_000))]
    batch_size: usize,
    /// The number of completions per prompt.
    #[schemars(range(min = 1, max = 1000))]
    samples: usize,
    /// The largest fraction of a rollout's prompts that repeat from the rollout before, because their
    /// samples got different scores. Only such prompts teach RLOO and GRPO anything. The logged
    /// `reward` then leans towards them.
    #[schemars(range(min = 0, max = 0.9))]
    revisit: f64,
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// The learning-rate schedule after warm-up.
    schedule: LrSchedule,
    /// The fraction of the steps used for linear warm-up.
    #[schemars(range(min = 0, max = 1))]
    warmup: f64,
    /// The KL coefficient. The input model is the reference model.
    #[schemars(range(min = 0))]
    kl: f64,
    /// The temperature for sampling and for all log-probabilities.
    #[schemars(range(min = 0.01))]
    temperature: f64,
    /// Top-k sampling. 0 disables it. Truncated sampling biases the KL estimate.
    top_k: usize,
    /// Top-p sampling. 1 disables it.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    top_p: f64,
    /// The maximum length of a completion, in tokens.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Stop strings that end a completion.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// The amount subtracted from the score of a completion that is cut off.
    missing_eos_penalty: f64,
    /// The LoRA adapter to train, if the model has none yet. `false` trains all weights, and keeps a
    /// second copy as the reference model.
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

impl<T: RlTrainer> Default for RlTraining<T> {
    fn default() -> Self {
        Self {
            grading: GraderConfig::default(),
            steps: 500,
            batch_size: 8,
            samples: 4,
            revisit: 0.0,
            lr: 1e-5,
            schedule: LrSchedule::Linear,
            warmup: 0.05,
            kl: T::DEFAULT_KL,
            temperature: T::DEFAULT_TEMPERATURE,
            top_k: 0,
            top_p: 1.0,
            max_new_tokens: T::DEFAULT_MAX_NEW_TOKENS,
            stop: vec![],
            missing_eos_penalty: 0.0,
            lora: LoraChoice::default(),
            max_grad_norm: T::DEFAULT_MAX_GRAD_NORM,
            adamw: AdamWParams::default(),
            trainer: T::default(),
        }
    }
}

impl<T: RlTrainer> Operator for RlTraining<T> {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.input("model"),
            TABLE.input("data"),
            REWARD_MODEL.optional("reward"),
            MODEL.optional("judge").or(&[REMOTE_MODEL]),
        ];
        let outputs = [MODEL.output("model"), TABLE.output("log"), TABLE.output("rollouts")];
        OperatorSpec { version: 4, ..OperatorSpec::new(T::NAME, inputs, outputs) }
    }

    fn unchanged_since(&self, is_connected: &dyn Fn(&str) -> bool) -> Option<u32> {
        self.grading.unchanged_since(is_connected)
    }

    fn check(&self, checker: &mut ParamChecker) {
        checker.warn_unused(&["lora.dropout"], "in reinforcement learning");
        self.trainer.check(checker);
        self.grading.check(checker);
        if self.revisit > 0.0 && (self.samples == 1 || self.max_revisits() == 0) {
            checker.warn_unused(&["revisit"], "with so small a `batch_size` or so few `samples`");
        }
        if self.samples < T::MIN_SAMPLES {
            checker.fail(
                "samples",
                format!("`samples` must be at least {}", T::MIN_SAMPLES),
                "each sample is compared with the others of its prompt",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn commands(&self) -> Vec<Vec<String>> {
        self.grading.commands()
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        self.grading.sources(resolver)
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 3, checks: corrections::PROMPTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (policy, mut history) = self.load_and_train(job)?;
        let num_samples = self.steps * self.batch_size * self.samples;
        let RlSummary { metrics, notes } = rl_log::finish(&mut history, num_samples)?;
        for (name, value) in metrics {
            job.record_metric(name, value);
        }
        for note in notes {
            job.note(note);
        }
        job.record_tokens(history.tokens, history.tokens_per_second());
        job.write("rollouts", history.rollouts.into_iter().map(Ok))?;
        job.write("log", history.log.into_iter().map(Ok))?;
        save_trained_model(job, &policy)
    }
}

impl<T: RlTrainer> RlTraining<T> {
    fn load_and_train(&self, job: &Job) -> Result<(TrainableModel, TrainingHistory)> {
        // The rows are checked first, so that one that cannot be graded fails before the policy loads.
        let data = job.table("data")?;
        let models = GraderModels::load(job)?;
        let graders = self.grading.resolve(|input| job.has_input(input));
        let grader = graders.open(&self.grading.context(job, &models), "grader")?;
        let mut notes = RowNotes::default();
        let num_rows = data.collect(|row| self.grading.check_row(&grader, &row, &mut notes))?.len();
        job.note_rows(notes);
        ensure!(num_rows > 0, "`{}` has no rows to train on", data.name);

        let adamw = self.adamw.to_config(self.max_grad_norm);
        let mut policy = load_trainable_model(job, &self.lora, adamw)?;
        let algorithm = self.trainer.algorithm(job, &policy.model)?;
        let prompts = encode_prompts(job, &policy.model, &data)?;

        let rollout_grader = RolloutGrader::new(job, &grader, &policy.model, &data, &prompts)?;
        let reward_fn = |requests: &[RewardRequest]| rollout_grader.grade(requests);
        let history = self.train(job, &mut policy, algorithm, &prompts, &reward_fn)?;
        grader.finish()?;
        Ok((policy, history))
    }

    /// Runs the training loop, with checkpoints and a progress bar.
    fn train(
        &self,
        job: &Job,
        policy: &mut TrainableModel,
        mut algorithm: Box<dyn RlAlgorithm>,
        prompts: &[EncodedPrompt],
        reward_fn: RewardFn,
    ) -> Result<TrainingHistory> {
        let rl_prompts: Vec<RlPrompt> = (prompts.iter())
            .map(|prompt| self.to_rl_prompt(&policy.model, prompt))
            .collect::<Result<_>>()?;
        let max_tokens = rl_prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
        check_activation_memory(job, policy, max_tokens, "the length of the longest prompt")?;

        let settings = self.rl_settings(job.seed("rollouts")?);
        let (mut run, resume) = TrainingRun::start(job, "step")?;
        let mut on_step = |log: &RlStepLog, episodes: &[Episode], snapshot: SnapshotFn| {
            let row = rl_log::log_row(&mut run.history, log, episodes)?;
            // The output `rollouts` shows only the samples of the step's first prompt.
            let prompt = &prompts[episodes[0].prompt_index].prompt;
            rl_log::add_rollouts(&mut run.history, log.step, prompt, &episodes[..self.samples])?;
            let tokens = episodes.iter().map(|episode| episode.completion.tokens.len()).sum();
            run.record_step(&row, tokens, snapshot)?;
            let speed = run.history.tokens_per_second();
            let reward =
                log.reward.map_or("no score".to_owned(), |mean| format!("reward {mean:.3}"));
            let detail = format!("{reward}, KL {:.2}, {speed:.0} tokens/s", log.kl);
            job.progress(log.step, self.steps, "steps", &detail);
            Ok(())
        };
        rl::train(
            policy,
            &mut *algorithm,
            &rl_prompts,
            reward_fn,
            &settings,
            resume,
            &mut on_step,
        )?;
        Ok(run.finish())
    }

    /// Returns a prompt as the training loop takes it, with its gold answer if the algorithm uses one.
    fn to_rl_prompt(&self, model: &Model, prompt: &EncodedPrompt) -> Result<RlPrompt> {
        let gold = match first_gold_answer(&prompt.row) {
            Some(answer) if self.trainer.uses_gold_answers() => {
                Some(model.tokenizer.encode_reply(&prompt.prompt, &cell::display(answer))?)
            }
            _ => None,
        };
        Ok(RlPrompt { tokens: prompt.tokens.clone(), eos_tokens: prompt.eos_tokens.clone(), gold })
    }

    fn max_revisits(&self) -> usize {
        (self.revisit * self.batch_size as f64) as usize
    }

    fn rl_settings(&self, seed: Seed) -> RlSettings<'_> {
        RlSettings {
            steps: self.steps,
            prompts_per_step: self.batch_size,
            max_revisits: self.max_revisits(),
            group_size: self.samples,
            lr_scheduler: LrScheduler {
                peak: self.lr,
                schedule: self.schedule,
                warmup: self.warmup,
            },
            kl_coef: self.kl,
            sampling: SamplingParams {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
            },
            max_new_tokens: self.max_new_tokens,
            stop: &self.stop,
            missing_eos_penalty: self.missing_eos_penalty,
            seed,
        }
    }
}

/// Returns the row's `answer`, or the first one if it lists several.
fn first_gold_answer(row: &Row) -> Option<&Value> {
    match cell::optional(row, "answer")? {
        Value::Array(answers) => answers.first(),
        answer => Some(answer),
    }
}
