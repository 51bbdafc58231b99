//! The parameters and the wiring that the RL trainers share.

use crate::grading::GraderInput;
use crate::inference::generation::encode_prompts;
use crate::model::Model;
use crate::model::generate::SamplingParams;
use crate::model::text::rows::example_from_prompt;
use crate::ops::grader_config::GraderConfig;
use crate::ops::prelude::*;
use crate::ops::train::setup::{self, Adam, Lora};
use crate::ops::train::training_run::TrainingRun;
use crate::train::rl::{self, Episode, RlAlgorithm, RlPrompt, RlStepLog};
use crate::train::schedule::{LrSchedule, LrScheduler};
use crate::train::state::Snapshot;

/// One trainer's own parameters, and its paper's values for the shared ones.
pub trait RlTrainer: Default + Send + Sync {
    const NAME: &str;
    const KL: f64;
    const TEMPERATURE: f64;
    const MAX_NEW_TOKENS: usize;
    const MAX_GRAD_NORM: f64;
    const LEAST_SAMPLES: usize;

    fn algorithm(&self, job: &Job, model: &Model) -> Result<Box<dyn RlAlgorithm>>;

    fn uses_gold(&self) -> bool {
        false
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RlTraining<T: RlTrainer> {
    #[serde(flatten)]
    grading: GraderConfig,
    /// Rollouts.
    #[schemars(range(min = 1))]
    steps: usize,
    /// Prompts in a rollout.
    #[schemars(range(min = 1, max = 10_000))]
    batch_size: usize,
    /// Completions for each prompt.
    #[schemars(range(min = 1, max = 1000))]
    samples: usize,
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    lr: f64,
    /// How the rate falls after the warm-up.
    schedule: LrSchedule,
    /// The share of the steps over which the rate rises.
    #[schemars(range(min = 0, max = 1))]
    warmup: f64,
    /// The weight of the KL divergence from the model as it was given.
    #[schemars(range(min = 0))]
    kl: f64,
    /// For sampling, and for every log-probability.
    #[schemars(range(min = 0.01))]
    temperature: f64,
    /// 0 keeps every token. Any cut biases the KL estimate.
    top_k: usize,
    /// 1 keeps every token.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    top_p: f64,
    /// The longest completion.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Texts that end a completion.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// Taken from the score of a completion that is cut off.
    missing_eos_penalty: f64,
    /// The adapter to train where the model has none. `false` trains every weight, and holds a second copy as the reference.
    #[serde(deserialize_with = "Lora::read")]
    lora: Lora,
    /// The gradient is scaled down to this norm. 0 turns that off.
    #[schemars(range(min = 0))]
    max_grad_norm: f64,
    #[serde(flatten)]
    adam: Adam,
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
            kl: T::KL,
            temperature: T::TEMPERATURE,
            top_k: 0,
            top_p: 1.0,
            max_new_tokens: T::MAX_NEW_TOKENS,
            stop: vec![],
            missing_eos_penalty: 0.0,
            lora: Lora::default(),
            max_grad_norm: T::MAX_GRAD_NORM,
            adam: Adam::default(),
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
        match self.grading.is_judge() {
            true => checker.fail(
                "grader",
                "a judge does not grade during training",
                "fit `train.reward` to its scores, and give that as `reward`",
            ),
            false => self.grading.check(checker),
        }
        if self.samples < T::LEAST_SAMPLES {
            checker.fail(
                "samples",
                format!("`samples` must be at least {}", T::LEAST_SAMPLES),
                "each sample is compared with the others of its prompt",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, grader) = (job.table("data")?, self.grading.open(job)?);
        let checked = data.collect(|row| grader.check_row(&row))?;
        ensure!(!checked.is_empty(), "`{}` has no rows to train on", data.name);
        let mut learner = self.lora.learner(job, self.adam.clipped(self.max_grad_norm))?;
        let model = &learner.model;
        let mut algorithm = self.trainer.algorithm(job, model)?;
        let questions = encode_prompts(model, &data)?;
        let tasks = questions.iter().map(|question| {
            let answer =
                cell::optional(&question.row, "answer").filter(|_| self.trainer.uses_gold());
            let answer =
                answer.and_then(|answer| answer.as_array().map_or(Some(answer), |all| all.first()));
            let gold = answer.map(|answer| {
                model.tokenizer.encode_example(&example_from_prompt(
                    question.prompt.clone(),
                    &cell::display(answer),
                ))
            });
            Ok(RlPrompt {
                tokens: question.tokens.clone(),
                eos_tokens: question.eos_tokens.clone(),
                gold: gold.transpose()?,
            })
        });
        let tasks = tasks.collect::<Result<Vec<_>>>()?;
        let settings = rl::RlSettings {
            steps: self.steps,
            prompts_per_step: self.batch_size,
            samples: self.samples,
            rate: LrScheduler { peak: self.lr, schedule: self.schedule, warmup: self.warmup },
            kl: self.kl,
            sampling: SamplingParams {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
            },
            max_new_tokens: self.max_new_tokens,
            stop: &self.stop,
            missing_eos_penalty: self.missing_eos_penalty,
            seed: job.seed("rollouts")?,
        };
        let grade = |answers: &[(usize, &str)]| {
            let marks =
                grader.grade(&Vec::from_iter(answers.iter().map(|&(task, completion)| {
                    GraderInput { row: &questions[task].row, completion }
                })))?;
            Ok(marks.into_iter().map(|mark| mark.score).collect())
        };

        let longest = tasks.iter().map(|task| task.tokens.len()).max().unwrap_or(0);
        setup::check_room(job, &learner, longest, "the length of the longest prompt")?;

        let (mut sitting, resume) = TrainingRun::begin(job, "step")?;
        let mut report = |line: &RlStepLog, episodes: &[Episode], snapshot: Snapshot| {
            for Episode { prompt_index: task, completion, score, .. } in &episodes[..self.samples] {
                sitting.history.rollouts.push(to_row(json!({
                    "step": line.step,
                    "prompt": questions[*task].prompt,
                    "completion": completion.text,
                    "score": score,
                }))?);
            }
            let tokens = episodes.iter().map(|episode| episode.completion.tokens.len()).sum();
            sitting.step(line, tokens, snapshot)?;
            let rate = sitting.history.rate();
            let detail =
                format!("reward {:.3}, KL {:.2}, {rate:.0} tokens/s", line.reward, line.kl);
            job.progress(line.step, self.steps, "steps", &detail);
            Ok(())
        };
        rl::train(&mut learner, &mut *algorithm, &tasks, &grade, &settings, resume, &mut report)?;
        let history = sitting.end();

        let [first, last] = history.at_ends("reward");
        job.metric("first_reward", first);
        job.metric("reward", last);
        job.metric("kl", history.at_ends("kl")[1]);
        job.tokens(history.tokens, history.rate());
        job.write("rollouts", history.rollouts.into_iter().map(Ok))?;
        setup::store(job, &learner, history.log)
    }
}
