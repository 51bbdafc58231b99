//! The parameters that choose a grader, in `eval.grade` and in the RL trainers. Every grader is listed here.

use crate::grading::Grader;
use crate::grading::graders::exact::ExactGrader;
use crate::grading::graders::f1::F1Grader;
use crate::grading::graders::reward_model::RewardModelGrader;
use crate::inference::load;
use crate::ops::prelude::*;
use crate::tasks::countdown::grader::CountdownGrader;
use crate::tasks::countdown::verifier::VerdictScores;

// The parameters that `eval.grade` and the RL trainers share.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GraderConfig {
    /// `exact` and `f1` compare the completion with `answer` as HotpotQA does, ignoring case, punctuation and articles. Defaults to `reward` or `judge` if that input is given, and otherwise to `countdown`.
    grader: Option<GraderName>,
    /// The scores that the `countdown` grader gives.
    scores: VerdictScores,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum GraderName {
    Countdown,
    Exact,
    F1,
    Judge,
    Reward,
}

/// A grader that needs a model, with the words in which errors describe that model.
struct GraderModelPort {
    grader: GraderName,
    input: &'static str,
    description: &'static str,
    producer: &'static str,
}

const MODEL_INPUTS: [GraderModelPort; 2] = [
    GraderModelPort {
        grader: GraderName::Reward,
        input: "reward",
        description: "a reward model",
        producer: "a `train.reward` stage",
    },
    GraderModelPort {
        grader: GraderName::Judge,
        input: "judge",
        description: "a judge",
        producer: "a `model.remote` or `model.load` stage",
    },
];

impl GraderConfig {
    /// Reports a grader whose model is not connected, and a model that the grader would not use.
    pub fn check(&self, checker: &mut ParamChecker) {
        let implied = MODEL_INPUTS.iter().find(|model| checker.input_count(model.input) > 0);
        let chosen = self.grader.or(implied.map(|model| model.grader));
        for GraderModelPort { grader, input, description, producer } in MODEL_INPUTS {
            match (chosen == Some(grader), checker.input_count(input) > 0) {
                (true, false) => checker.fail(
                    "grader",
                    format!("this grader needs {description}"),
                    format!("under `inputs`, add `{input}:` with {producer}"),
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
        self.grader == Some(GraderName::Judge)
    }

    /// Loads the chosen grader. `eval.grade` runs a judge itself.
    pub fn open(&self, job: &Job) -> Result<Box<dyn Grader>> {
        if let Some(reward_model) = load::reward_model(job)? {
            return Ok(Box::new(RewardModelGrader(reward_model)));
        }
        Ok(match self.grader {
            None | Some(GraderName::Countdown) => Box::new(CountdownGrader(self.scores)),
            Some(GraderName::Exact) => Box::new(ExactGrader),
            Some(GraderName::F1) => Box::new(F1Grader),
            Some(GraderName::Judge | GraderName::Reward) => {
                bail!("the grader's model is not given")
            }
        })
    }
}
