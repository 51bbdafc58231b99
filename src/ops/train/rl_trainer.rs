//! This file holds the parameters and the steps that the reinforcement learning trainers share.
//!
//! `train.rloo`, `train.grpo` and `train.ppo` are each an `RlTraining` of their own `RlTrainer`.

use crate::grading::{Grader, GraderInput};
use crate::inference::generation::{EncodedPrompt, encode_prompts};
use crate::model::Model;
use crate::model::generate::SamplingParams;
use crate::model::text::rows::example_from_prompt;
use crate::ops::grader_config::GraderConfig;
use crate::ops::prelude::*;
use crate::ops::train::adamw_params::AdamWParams;
use crate::ops::train::load_model::{check_activation_memory, load_trainable_model};
use crate::ops::train::lora_params::LoraChoice;
use crate::ops::train::save_model::save_trained_model;
use crate::ops::train::training_run::{TrainingHistory, TrainingRun};
use crate::random::Seed;
use crate::train::rl::{self, Episode, RlAlgorithm, RlPrompt, RlSettings, RlStepLog};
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
        let inputs = [MODEL.input("model"), TABLE.input("data"), REWARD_MODEL.optional("reward")];
        OperatorSpec::new(
            T::NAME,
            inputs,
            [MODEL.output("model"), TABLE.output("log"), TABLE.output("rollouts")],
        )
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.grading.is_judge() {
            checker.fail(
                "grader",
                "a judge does not grade during training",
                "fit `train.reward` to its scores, and give that as `reward`",
            );
        } else {
            self.grading.check(checker);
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

    fn run(&self, job: &mut Job) -> Result<()> {
        // The rows are checked first, so that one that cannot be graded fails before the policy loads.
        let data = job.table("data")?;
        let grader = self.grading.open(job)?;
        let num_rows = data.collect(|row| grader.check_row(&row))?.len();
        ensure!(num_rows > 0, "`{}` has no rows to train on", data.name);

        let adamw = self.adamw.to_config(self.max_grad_norm);
        let mut policy = load_trainable_model(job, &self.lora, adamw)?;
        let algorithm = self.trainer.algorithm(job, &policy.model)?;
        let prompts = encode_prompts(&policy.model, &data)?;

        let history = self.train(job, &mut policy, algorithm, &prompts, &*grader)?;

        job.record_metric("first_reward", history.initial_mean("reward"));
        job.record_metric("reward", history.final_mean("reward"));
        job.record_metric("kl", history.final_mean("kl"));
        job.record_tokens(history.tokens, history.tokens_per_second());
        job.write("rollouts", history.rollouts.into_iter().map(Ok))?;
        job.write("log", history.log.into_iter().map(Ok))?;
        save_trained_model(job, &policy)
    }
}

impl<T: RlTrainer> RlTraining<T> {
    /// Runs the training loop, with checkpoints and a progress bar.
    fn train(
        &self,
        job: &Job,
        policy: &mut TrainableModel,
        mut algorithm: Box<dyn RlAlgorithm>,
        prompts: &[EncodedPrompt],
        grader: &dyn Grader,
    ) -> Result<TrainingHistory> {
        let rl_prompts: Vec<RlPrompt> = (prompts.iter())
            .map(|prompt| self.to_rl_prompt(&policy.model, prompt))
            .collect::<Result<_>>()?;
        let max_tokens = rl_prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
        check_activation_memory(job, policy, max_tokens, "the length of the longest prompt")?;

        let settings = self.rl_settings(job.seed("rollouts")?);
        let reward_fn = |completions: &[(usize, &str)]| {
            let inputs: Vec<GraderInput> = (completions.iter())
                .map(|&(index, completion)| GraderInput { row: &prompts[index].row, completion })
                .collect();
            Ok(grader.grade(&inputs)?.into_iter().map(|grade| grade.score).collect())
        };

        let (mut run, resume) = TrainingRun::start(job, "step")?;
        let mut on_step = |log: &RlStepLog, episodes: &[Episode], snapshot: SnapshotFn| {
            // The output `rollouts` shows only the samples of the step's first prompt.
            for episode in &episodes[..self.samples] {
                run.history.rollouts.push(rollout_row(log.step, episode, prompts)?);
            }
            let tokens = episodes.iter().map(|episode| episode.completion.tokens.len()).sum();
            run.record_step(log, tokens, snapshot)?;
            let speed = run.history.tokens_per_second();
            let detail = format!("reward {:.3}, KL {:.2}, {speed:.0} tokens/s", log.reward, log.kl);
            job.progress(log.step, self.steps, "steps", &detail);
            Ok(())
        };
        rl::train(
            policy,
            &mut *algorithm,
            &rl_prompts,
            &reward_fn,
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
                let example = example_from_prompt(prompt.prompt.clone(), &cell::display(answer));
                Some(model.tokenizer.encode_example(&example)?)
            }
            _ => None,
        };
        Ok(RlPrompt { tokens: prompt.tokens.clone(), eos_tokens: prompt.eos_tokens.clone(), gold })
    }

    fn rl_settings(&self, seed: Seed) -> RlSettings<'_> {
        RlSettings {
            steps: self.steps,
            prompts_per_step: self.batch_size,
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

fn rollout_row(step: usize, episode: &Episode, prompts: &[EncodedPrompt]) -> Result<Row> {
    to_row(json!({
        "step": step,
        "prompt": prompts[episode.prompt_index].prompt,
        "completion": episode.completion.text,
        "score": episode.score,
    }))
}
