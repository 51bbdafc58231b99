//! One head's keys or values for a run of tokens, in the two layouts that attention multiplies by.

use bytemuck::Zeroable;

use super::matrix::LANES;
use super::pages::Line;
use super::product::Right;

/// Tokens as columns, sixteen to a panel: for scoring a query against each of them.
#[derive(Default)]
pub struct Columns(Vec<Line>);

impl Columns {
    pub fn set(&mut self, token: usize, head: &[f32]) {
        let panel = lines(&mut self.0, token / LANES, head.len());
        for (line, value) in panel.iter_mut().zip(head) {
            line.0[token % LANES] = *value;
        }
    }

    /// The first `tokens` tokens, and leftovers to the end of their last panel.
    pub fn first(&self, tokens: usize, width: usize) -> Right<'_> {
        Right::packed(bytemuck::cast_slice(&self.0), tokens.div_ceil(LANES), width, LANES)
    }
}

/// Tokens as rows: for a weighted sum of them.
#[derive(Default)]
pub struct Rows(Vec<Line>);

impl Rows {
    pub fn set(&mut self, token: usize, head: &[f32]) {
        let row = lines(&mut self.0, token, head.len().div_ceil(LANES));
        bytemuck::cast_slice_mut(row)[..head.len()].copy_from_slice(head);
    }

    pub fn all(&self, width: usize) -> Right<'_> {
        Right::rows(bytemuck::cast_slice(&self.0), width.next_multiple_of(LANES))
    }
}

/// Group `index` of `size` lines. The buffer never shrinks, so a reused slot allocates nothing.
fn lines(buffer: &mut Vec<Line>, index: usize, size: usize) -> &mut [Line] {
    let end = (index + 1) * size;
    if buffer.len() < end {
        buffer.resize(end, Line::zeroed());
    }
    &mut buffer[end - size..end]
}
