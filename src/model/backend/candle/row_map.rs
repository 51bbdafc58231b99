//! Holds a list of rows on a device, for gathering them and for adding back to them.

use std::cell::OnceCell;

use anyhow::Result;
use candle_core::{Device, Tensor};

/// This row reads as zeros, and takes no additions. A kernel sees it as -1, and candle skips it.
pub const PADDING_ROW: usize = u32::MAX as usize;

/// Uploads indices as a u32 tensor.
pub fn index_tensor(rows: impl IntoIterator<Item = usize>, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_iter(rows.into_iter().map(|row| row as u32), device)?)
}

pub struct RowMap {
    on_host: Vec<usize>,
    pub rows: Tensor,
    inverse: OnceCell<InverseRowMap>,
}

/// For each distinct row `targets[n]` of a list, `sources[starts[n]..starts[n + 1]]` are its places in it.
///
/// With this a kernel adds to a row in a fixed order, which atomic additions would not.
pub struct InverseRowMap {
    pub targets: Tensor,
    pub starts: Tensor,
    pub sources: Tensor,
}

impl RowMap {
    pub fn new(rows: Vec<usize>, device: &Device) -> Result<Self> {
        Ok(Self {
            rows: index_tensor(rows.iter().copied(), device)?,
            on_host: rows,
            inverse: OnceCell::new(),
        })
    }

    pub fn inverse(&self) -> Result<&InverseRowMap> {
        if let Some(inverse) = self.inverse.get() {
            return Ok(inverse);
        }
        let row_at = |index: &usize| self.on_host[*index];
        let mut sources =
            Vec::from_iter((0..self.on_host.len()).filter(|index| row_at(index) != PADDING_ROW));
        sources.sort_by_key(row_at);
        let (mut targets, mut starts) = (vec![], vec![0]);
        for group in sources.chunk_by(|a, b| row_at(a) == row_at(b)) {
            targets.push(row_at(&group[0]));
            starts.push(starts[starts.len() - 1] + group.len());
        }
        let count = targets.len();
        let all = index_tensor([targets, starts, sources].concat(), self.rows.device())?;
        let inverse = InverseRowMap {
            targets: all.narrow(0, 0, count)?,
            starts: all.narrow(0, count, count + 1)?,
            sources: all.narrow(0, 2 * count + 1, all.elem_count() - 2 * count - 1)?,
        };
        Ok(self.inverse.get_or_init(|| inverse))
    }
}
