use indexmap::IndexMap;

use crate::model::text::rows::prompt;
use crate::ops::prelude::*;

/// Makes preference pairs for `train.dpo`: of each prompt's graded samples, the best and the worst.
///
/// A pair is the best sample's row with `chosen`, `rejected`, `chosen_score` and `rejected_score` in place of what described that sample.
/// The metric `unpaired` counts the prompts whose scores are too close to give one.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pairs {
    /// The two scores must differ by more than this.
    #[schemars(range(min = 0))]
    margin: f64,
}

const OF_ONE_SAMPLE: [&str; 6] =
    ["completion", "score", "correct", "sample", "logprob", "finish_reason"];

#[derive(Clone)]
struct Graded {
    row: Row,
    score: f64,
}

impl Operator for Pairs {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.pairs", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (mut extremes, mut unscored) = (IndexMap::<String, [Graded; 2]>::new(), 0);
        job.table("data")?.collect(|row| {
            let Some(score) = cell::nullable_number(&row, "score")? else {
                unscored += 1;
                return Ok(());
            };
            cell::text(&row, "completion")?;
            let (asked, sample) = (json!(prompt(&row)?).to_string(), Graded { row, score });
            let [best, worst] = extremes.entry(asked).or_insert([sample.clone(), sample.clone()]);
            if score > best.score {
                *best = sample;
            } else if score < worst.score {
                *worst = sample;
            }
            Ok(())
        })?;
        let prompts = extremes.len();
        let clear =
            extremes.into_values().filter(|[best, worst]| best.score - worst.score > self.margin);
        let pairs = clear.map(|[mut best, worst]| {
            let added = json!({
                "chosen": best.row["completion"],
                "rejected": worst.row["completion"],
                "chosen_score": best.score,
                "rejected_score": worst.score,
            });
            best.row.retain(|name, _| !OF_ONE_SAMPLE.contains(&name.as_str()));
            cell::with(&best.row, added)
        });
        let written = job.write("data", pairs)?;
        job.metric("unpaired", (prompts - written) as f64);
        job.dropped(unscored, "with no score");
        if written == 0 {
            job.note("no prompt has two samples whose scores differ by more than `margin`");
        }
        Ok(())
    }
}
