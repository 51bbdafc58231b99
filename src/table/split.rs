//! Assigns the rows of a table to parts at random, keeping groups together and strata balanced.
//!
//! A table may have many millions of rows, so only a few integers are kept for each. A group is
//! identified by the index of its first row.

use anyhow::{Context, Result};
use indexmap::IndexSet;
use rand::seq::SliceRandom;

use super::row_key::RowKey;
use super::{Row, Table};
use crate::random::Seed;

/// Returns the index of each row's part. `shares` are the parts' relative sizes.
///
/// Rows that agree on the `group_by` columns go to the same part. Rows that agree on the `stratify`
/// columns are divided among the parts in proportion to `shares`.
pub fn assign_parts(
    data: &Table,
    shares: &[f64],
    group_by: &[String],
    stratify: &[String],
    seed: Seed,
) -> Result<Vec<usize>> {
    let mut keyed_rows = vec![];
    let mut strata = IndexSet::new();
    let mut stratum_of_row = vec![];
    let keys_of = |row: Row| {
        anyhow::Ok((RowKey::from_row(&row, group_by)?, RowKey::from_row(&row, stratify)?))
    };
    let keys: Box<dyn Iterator<Item = _>> = if group_by.is_empty() && stratify.is_empty() {
        // No column is read, so the rows need only be counted.
        Box::new(std::iter::repeat_n(keys_of(Row::new())?, data.count()?).map(Ok))
    } else {
        Box::new(data.map(keys_of)?)
    };
    for keys in keys {
        let (group_key, stratum_key) = keys?;
        let row =
            u32::try_from(stratum_of_row.len()).context("there are too many rows to split")?;
        if !group_by.is_empty() {
            keyed_rows.push((group_key, row));
        }
        let (stratum, _) = strata.insert_full(stratum_key);
        stratum_of_row.push(stratum as u32);
    }
    let num_rows = stratum_of_row.len();
    let group_of_row = find_groups(keyed_rows, num_rows);
    let mut group_sizes = vec![0u32; num_rows];
    for &group in &group_of_row {
        group_sizes[group as usize] += 1;
    }

    // The sort is stable, so the groups stay shuffled within each stratum.
    let mut groups: Vec<u32> =
        (0..num_rows as u32).filter(|&row| group_sizes[row as usize] > 0).collect();
    groups.shuffle(&mut seed.rng());
    groups.sort_by_key(|&group| strata[stratum_of_row[group as usize] as usize]);

    let mut parts = deal_groups(groups, &group_sizes, shares);
    for (row, group) in group_of_row.into_iter().enumerate() {
        parts[row] = parts[group as usize];
    }
    Ok(parts)
}

/// Returns each row's group, given pairs of a group's key and a row's index. A row that is in no pair
/// is a group of its own.
fn find_groups(mut keyed_rows: Vec<(RowKey, u32)>, num_rows: usize) -> Vec<u32> {
    let mut group_of_row: Vec<u32> = (0..num_rows as u32).collect();
    keyed_rows.sort_unstable();
    for members in keyed_rows.chunk_by(|(key, _), (next_key, _)| key == next_key) {
        let (_, first_row) = members[0];
        for &(_, row) in members {
            group_of_row[row as usize] = first_row;
        }
    }
    group_of_row
}

/// Gives each group in turn to the part that is furthest below its share, so that what is rounded off
/// in one stratum is made up in the next. The result is indexed by group, as `group_sizes` is.
fn deal_groups(groups: Vec<u32>, group_sizes: &[u32], shares: &[f64]) -> Vec<usize> {
    let total_share: f64 = shares.iter().sum();
    let mut part_of_group = vec![0; group_sizes.len()];
    let mut rows_owed = vec![0.0; shares.len()];
    for group in groups {
        let size = f64::from(group_sizes[group as usize]);
        for (owed, share) in rows_owed.iter_mut().zip(shares) {
            *owed += size * share / total_share;
        }
        let part =
            (0..shares.len()).max_by(|&a, &b| rows_owed[a].total_cmp(&rows_owed[b])).unwrap_or(0);
        rows_owed[part] -= size;
        part_of_group[group as usize] = part;
    }
    part_of_group
}
