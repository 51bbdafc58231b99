use indexmap::IndexMap;

use crate::ops::prelude::*;
use crate::ops::shared::grader::{Grading, Mark};
use crate::tasks::statistics::estimate;

const GRADED_AT_ONCE: usize = 128;

/// Scores each row's `completion`, and adds `score`. The `countdown` grader adds `correct` too.
///
/// The metrics `score` and `accuracy` have 95% intervals that take rows to be independent.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grade {
    #[serde(flatten)]
    grading: Grading,
    /// Also report the metrics for each value of these columns, as `VALUE/score`.
    by: Vec<String>,
}

impl Operator for Grade {
    fn spec() -> Spec {
        Spec::new(
            "eval.grade",
            [TABLE.input("data"), REWARD_MODEL.optional("reward")],
            [TABLE.output("data")],
        )
    }

    fn check(&self, checker: &mut Checker) {
        self.grading.check(checker);
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, grader) = (job.table("data")?, self.grading.open(job)?);
        let mut rows = data.map(|row| {
            Ok((
                grader.key(&row)?,
                cell::text(&row, "completion")?.into_owned(),
                cell::label(&row, &self.by)?,
                row,
            ))
        })?;
        let (total, mut writer, mut measures) =
            (data.count()?, job.writer("data")?, IndexMap::<String, Vec<f64>>::new());
        for done in (0..total).step_by(GRADED_AT_ONCE) {
            let chunk = rows.by_ref().take(GRADED_AT_ONCE).collect::<Result<Vec<_>>>()?;
            let marks = grader.grade(&Vec::from_iter(
                chunk.iter().map(|(key, completion, ..)| (key, completion.as_str())),
            ))?;
            job.advance(done + chunk.len(), total, "rows", "");
            for ((.., group, mut row), Mark { score, correct }) in chunk.into_iter().zip(marks) {
                for prefix in
                    [String::new()].into_iter().chain((!self.by.is_empty()).then(|| group + "/"))
                {
                    for (name, value) in [("score", score)]
                        .into_iter()
                        .chain(correct.map(|correct| ("accuracy", correct.into())))
                    {
                        measures.entry(format!("{prefix}{name}")).or_default().push(value);
                    }
                }
                row.insert("score".to_owned(), score.into());
                match correct {
                    Some(correct) => row.insert("correct".to_owned(), correct.into()),
                    // An earlier grader's verdict would be taken for this one's.
                    None => row.shift_remove("correct"),
                };
                writer.write(&row)?;
            }
        }
        job.metric("rows", writer.finish()? as f64);
        for (name, values) in measures {
            estimate(&values)
                .named(&name)
                .into_iter()
                .for_each(|(name, value)| job.metric(name, value));
        }
        Ok(())
    }
}
