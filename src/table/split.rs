//! Assigns the rows of a table to parts at random, keeping groups together and strata balanced.

use anyhow::{Context, Result};
use indexmap::IndexSet;
use rand::seq::SliceRandom;

use super::Table;
use super::identity::RowKey;
use crate::random::Seed;

/// The index of each row's part.
pub fn assign_parts(
    data: &Table,
    shares: &[f64],
    group_by: &[String],
    stratify: &[String],
    seed: Seed,
) -> Result<Vec<usize>> {
    // Kept small, for tables of many millions of rows. A group is known by its first row.
    let (mut named, mut strata, mut stratum_of) = (vec![], IndexSet::new(), vec![]);
    for keys in data.map(|row| Ok((RowKey::of(&row, group_by)?, RowKey::of(&row, stratify)?)))? {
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
