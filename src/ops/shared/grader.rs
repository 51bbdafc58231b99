//! The graders that `eval.grade` and the RL trainers share.

use super::{models, prompts};
use crate::model::tokenizer::Prompt;
use crate::ops::prelude::*;
use crate::tasks::answers;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::verifier::{self, Scores, Verdict};
use crate::train::reward::RewardModel;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grading {
    /// `exact` and `f1` compare with `answer` as HotpotQA does, without case, punctuation or articles. Unset, it is `reward` if that input is given, and otherwise `countdown`.
    grader: Option<Method>,
    /// What the `countdown` grader gives.
    scores: Scores,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Method {
    Countdown,
    Exact,
    F1,
    Reward,
}

pub struct Grader {
    method: Method,
    scores: Scores,
    reward_model: Option<RewardModel>,
}

/// What a row's completions are held against.
pub enum Key {
    Countdown(Problem),
    Answers(Vec<String>),
    Prompt(Prompt),
}

pub struct Mark {
    pub score: f64,
    /// From graders that tell right from wrong.
    pub correct: Option<bool>,
}

impl Grading {
    pub fn check(&self, checker: &mut Checker) {
        match (self.grader, checker.connected("reward") > 0) {
            (Some(Method::Reward), false) => checker.fail(
                "grader",
                "this grader needs a reward model",
                "under `inputs`, add `reward:` with a `train.reward` stage",
            ),
            (Some(method), true) if method != Method::Reward => checker.fail(
                "grader",
                "this grader would not use the input `reward`",
                "set `grader: reward`, or remove the input",
            ),
            _ => {}
        }
    }

    pub fn open(&self, job: &Job) -> Result<Grader> {
        let method = self.grader.unwrap_or(if job.has("reward") {
            Method::Reward
        } else {
            Method::Countdown
        });
        Ok(Grader { method, scores: self.scores, reward_model: models::reward_model(job)? })
    }
}

impl Grader {
    pub fn key(&self, row: &Row) -> Result<Key> {
        Ok(match (self.method, row.get("answer")) {
            (Method::Countdown, _) => {
                Key::Countdown(Problem::of(row).context("`grader` is countdown")?)
            }
            (Method::Reward, _) => Key::Prompt(prompts::prompt(row)?),
            (_, Some(Value::Array(answers))) => Key::Answers(
                answers.iter().map(|answer| cell::display(answer).into_owned()).collect(),
            ),
            _ => Key::Answers(vec![cell::text(row, "answer")?.into_owned()]),
        })
    }

    pub fn grade(&self, answers: &[(&Key, &str)]) -> Result<Vec<Mark>> {
        let (mut marks, mut judged) = (vec![], vec![]);
        for &(key, completion) in answers {
            match key {
                Key::Countdown(problem) => {
                    let verdict = problem.verdict(verifier::answer(completion));
                    marks.push(Mark {
                        score: self.scores.of(verdict),
                        correct: Some(verdict == Verdict::Right),
                    });
                }
                Key::Answers(golds) => {
                    let measure =
                        if self.method == Method::F1 { answers::f1 } else { answers::exact };
                    marks.push(Mark {
                        score: golds
                            .iter()
                            .map(|gold| measure(completion, gold))
                            .fold(0.0, f64::max),
                        correct: None,
                    });
                }
                Key::Prompt(prompt) => judged.push((prompt, completion)),
            }
        }
        match &self.reward_model {
            Some(model) => Ok(model
                .score(&judged)?
                .into_iter()
                .map(|score| Mark { score, correct: None })
                .collect()),
            None => Ok(marks),
        }
    }
}
