use std::collections::BTreeMap;

use indexmap::IndexSet;
use rand::seq::SliceRandom;

use crate::engine::Output;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_name};
use crate::random::Seed;
use crate::table::Table;
use crate::table::identity::Identity;

/// Deals the rows at random into parts, each of which is an output: `STAGE.PART`. Rows keep their order.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Split {
    /// Each part's share: fractions that add up to 1, or a ratio of whole numbers.
    #[schemars(extend("minProperties" = 1))]
    parts: BTreeMap<String, f64>,
    /// Rows that agree on these columns go to the same part.
    #[serde(default)]
    group_by: Vec<String>,
    /// Each value of these columns is dealt in the same shares.
    #[serde(default)]
    stratify: Vec<String>,
}

/// The index of each row's part.
pub fn deal(
    data: &Table,
    shares: &[f64],
    group_by: &[String],
    stratify: &[String],
    seed: Seed,
) -> Result<Vec<usize>> {
    // Kept small, for tables of many millions of rows. A group is known by its first row.
    let (mut named, mut strata, mut stratum_of) = (vec![], IndexSet::new(), vec![]);
    for keys in
        data.map(|row| Ok((Identity::of(&row, group_by)?, Identity::of(&row, stratify)?)))?
    {
        let (group, stratum) = keys?;
        let row = u32::try_from(stratum_of.len()).context("there are too many rows to split")?;
        named.extend((!group_by.is_empty()).then_some((group, row)));
        stratum_of.push(strata.insert_full(stratum).0 as u32);
    }
    let mut first_of = Vec::from_iter(0..stratum_of.len() as u32);
    named.sort_unstable();
    for group in named.chunk_by(|a, b| a.0 == b.0) {
        group.iter().for_each(|(_, row)| first_of[*row as usize] = group[0].1);
    }
    drop(named);
    let mut sizes = vec![0u32; first_of.len()];
    first_of.iter().for_each(|&first| sizes[first as usize] += 1);
    let mut groups = Vec::from_iter((0..sizes.len() as u32).filter(|&row| sizes[row as usize] > 0));
    groups.shuffle(&mut seed.rng());
    groups.sort_by_key(|&first| strata[stratum_of[first as usize] as usize]);

    // Each group goes to the part that is furthest behind, so what one stratum rounds off the next makes up.
    let (mut parts, mut owed, total) =
        (vec![0; sizes.len()], vec![0.0; shares.len()], shares.iter().sum::<f64>());
    for first in groups {
        let size = f64::from(sizes[first as usize]);
        owed.iter_mut().zip(shares).for_each(|(owed, share)| *owed += size * share / total);
        let part = (0..shares.len()).max_by(|&a, &b| owed[a].total_cmp(&owed[b])).unwrap_or(0);
        owed[part] -= size;
        parts[first as usize] = part;
    }
    first_of.into_iter().enumerate().for_each(|(row, first)| parts[row] = parts[first as usize]);
    Ok(parts)
}

impl Operator for Split {
    fn spec() -> Spec {
        Spec::new("data.split", [TABLE.input("data")], [])
    }

    fn outputs(&self) -> Option<Vec<Output>> {
        Some(self.parts.keys().map(|name| TABLE.output(name.clone())).collect())
    }

    fn check(&self, checker: &mut Checker) {
        if let Some(name) = self.parts.keys().find(|name| !is_name(name)) {
            checker.fail("parts", format!("a part cannot be called `{name}`"), NAME_RULE);
        }
        let total: f64 = self.parts.values().sum();
        if self.parts.values().any(|&share| share <= 0.0) {
            checker.fail(
                "parts",
                "every share must be more than 0",
                "leave out a part that gets no rows",
            );
        } else if (total - 1.0).abs() > 0.011
            && self.parts.values().any(|share| share.fract() != 0.0)
        {
            checker.fail(
                "parts",
                format!("the shares add up to {total:.3}"),
                "make them add up to 1, or give a ratio of whole numbers",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let parts = deal(
            &data,
            &Vec::from_iter(self.parts.values().copied()),
            &self.group_by,
            &self.stratify,
            job.seed("split")?,
        )?;
        let mut writers =
            self.parts.keys().map(|name| job.writer(name)).collect::<Result<Vec<_>>>()?;
        data.rows()?.zip(&parts).try_for_each(|(row, &part)| writers[part].write(&row?))?;
        job.metric("rows", parts.len() as f64);
        for (name, writer) in self.parts.keys().zip(writers) {
            let rows = writer.finish()?;
            job.metric(format!("{name}/rows"), rows as f64);
            if rows == 0 {
                job.note(format!("the part `{name}` got no rows"));
            }
        }
        Ok(())
    }
}
