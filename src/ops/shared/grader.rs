//! The graders that `eval.grade` and the RL trainers share.

use super::{models, prompts};
use crate::model::tokenizer::Prompt;
use crate::ops::prelude::*;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::verifier::{self, Scores, Verdict};
use crate::tasks::qa::answers;
use crate::train::reward::RewardModel;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grading {
    /// `exact` and `f1` compare with `answer` as HotpotQA does, without case, punctuation or articles. Unset, it is `reward` or `judge` if that input is given, and otherwise `countdown`.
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
    Judge,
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

#[derive(Serialize, Deserialize)]
pub struct Mark {
    pub score: f64,
    /// From graders that tell right from wrong.
    pub correct: Option<bool>,
}

impl Grading {
    pub fn check(&self, checker: &mut Checker) {
        let inputs = [
            (Method::Reward, "reward", "a reward model", "a `train.reward` stage"),
            (Method::Judge, "judge", "a judge", "a `model.remote` or `model.load` stage"),
        ];
        let implied = inputs.iter().find(|(_, input, ..)| checker.connected(input) > 0);
        let chosen = self.grader.or(implied.map(|(method, ..)| *method));
        for (method, input, what, giver) in inputs {
            match (chosen == Some(method), checker.connected(input) > 0) {
                (true, false) => checker.fail(
                    "grader",
                    format!("this grader needs {what}"),
                    format!("under `inputs`, add `{input}:` with {giver}"),
                ),
                (false, true) => checker.fail(
                    "grader",
                    format!("this grader would not use the input `{input}`"),
                    format!("set `grader: {input}`, or remove the input"),
                ),
                _ => {}
            }
        }
    }

    pub fn is_judge(&self) -> bool {
        self.grader == Some(Method::Judge)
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

/// The answers that are accepted: `answer` is one, or a list.
pub fn golds(row: &Row) -> Result<Vec<String>> {
    Ok(match row.get("answer") {
        Some(Value::Array(all)) => all.iter().map(|one| cell::display(one).into_owned()).collect(),
        _ => vec![cell::text(row, "answer")?.into_owned()],
    })
}

impl Grader {
    pub fn key(&self, row: &Row) -> Result<Key> {
        Ok(match self.method {
            Method::Countdown => Key::Countdown(Problem::of(row).context("`grader` is countdown")?),
            Method::Reward => Key::Prompt(prompts::prompt(row)?),
            Method::Exact | Method::F1 | Method::Judge => Key::Answers(golds(row)?),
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
