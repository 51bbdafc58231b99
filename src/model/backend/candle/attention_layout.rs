//! Lays out a batch for attention: as padded blocks of tiles, or as single queries with their pages.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::page_table::PAGE_TOKENS;
use super::row_map::{PADDING_ROW, RowMap, index_tensor};
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::AttentionConfig;

/// About the most attention scores that are held at once.
const MAX_SCORES: usize = 1 << 26;
/// A tile has at most this many queries. It skips the keys after its last one, which are masked.
const TILE_TOKENS: usize = 512;
/// Tensor cores are fastest on lengths that are multiples of this.
const CONTEXT_MULTIPLE: usize = 8;

/// Tiles that attend together, padded to one query length and one context length.
pub struct PaddedBlock {
    pub num_tiles: usize,
    pub query_len: usize,
    pub context_len: usize,
    /// The batch row of each query, `[tiles * query_len]`.
    pub query_rows: RowMap,
    /// The row of each key, `[tiles * context_len]`.
    pub key_rows: RowMap,
    /// For each query, the first of its tile's keys that it sees and the end of them.
    pub visible_keys: Tensor,
}

/// The tables that `cuda/paged_attention.cu` reads.
pub struct PagedQueries {
    pub count: usize,
    pub max_pages: usize,
    pub queries: Tensor,
    pub pages: Tensor,
}

/// What a layout is built from.
pub struct LayoutBuilder<'a> {
    pub config: AttentionConfig,
    pub batch: &'a TokenBatch,
    /// Returns the row that holds the key of a slot's token at an index.
    pub key_row: &'a dyn Fn(usize, usize) -> usize,
    pub device: &'a Device,
}

/// Consecutive queries of one segment.
struct Tile<'a> {
    segment: &'a BatchSegment,
    rows: Range<usize>,
    /// The positions that any of the queries sees.
    keys: Range<usize>,
}

impl LayoutBuilder<'_> {
    pub fn blocks(&self, segments: &[&BatchSegment]) -> Result<Vec<PaddedBlock>> {
        // Only tiles of similar size share a block. Their numbers of queries differ by less than a
        // factor of four, and their numbers of keys by less than `TILE_TOKENS`.
        let mut similar: BTreeMap<_, Vec<Tile>> = BTreeMap::new();
        for tile in segments.iter().flat_map(|segment| self.tiles(segment)) {
            let class = (tile.rows.len().ilog(4), tile.keys.len().div_ceil(TILE_TOKENS));
            similar.entry(class).or_default().push(tile);
        }
        let blocks = similar.values().flat_map(|tiles| {
            let (query_len, context_len) = padded_lengths(tiles);
            let per_key = (self.config.num_heads * query_len).max(self.config.kv_size());
            tiles.chunks((MAX_SCORES / (per_key * context_len)).max(1))
        });
        blocks.map(|tiles| self.block(tiles)).collect()
    }

    /// Each of `segments` must have one token.
    pub fn paged_queries(&self, segments: &[&BatchSegment]) -> Result<PagedQueries> {
        let (mut queries, mut pages, mut max_pages) = (vec![], vec![], 0);
        for segment in segments {
            let first_page = pages.len() / 2;
            let visible = self.config.visible_positions(self.batch.positions[segment.rows.start]);
            for (slot, mut indices) in self.slot_ranges(segment, visible) {
                while !indices.is_empty() {
                    let end = (indices.start + 1).next_multiple_of(PAGE_TOKENS).min(indices.end);
                    pages.extend([(self.key_row)(slot, indices.start), end - indices.start]);
                    indices.start = end;
                }
            }
            queries.extend([segment.rows.start, first_page, pages.len() / 2]);
            max_pages = max_pages.max(pages.len() / 2 - first_page);
        }
        Ok(PagedQueries {
            count: segments.len(),
            max_pages,
            queries: index_tensor(queries, self.device)?,
            pages: index_tensor(pages, self.device)?,
        })
    }

    fn tiles<'s>(&self, segment: &'s BatchSegment) -> impl Iterator<Item = Tile<'s>> {
        let visible = |row: usize| self.config.visible_positions(self.batch.positions[row]);
        let scores_per_query = self.config.num_heads * visible(segment.rows.end - 1).len();
        let length = (MAX_SCORES / scores_per_query).clamp(1, TILE_TOKENS);
        segment.rows.clone().step_by(length).map(move |first| {
            let rows = first..segment.rows.end.min(first + length);
            Tile { segment, keys: visible(first).start..visible(rows.end - 1).end, rows }
        })
    }

    /// Returns each slot of a segment's context, with the indices in it of these `positions`.
    fn slot_ranges(
        &self,
        segment: &BatchSegment,
        positions: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.batch.context_spans(segment).iter().scan(0, move |start, span| {
            let index = |position: usize| position.saturating_sub(*start).min(span.length);
            let indices = index(positions.start)..index(positions.end);
            *start += span.length;
            Some((span.slot, indices))
        })
    }

    fn block(&self, tiles: &[Tile]) -> Result<PaddedBlock> {
        let (query_len, context_len) = padded_lengths(tiles);
        let (mut query_rows, mut key_rows, mut visible_keys) = (vec![], vec![], vec![]);
        for (tile, count) in tiles.iter().zip(1..) {
            query_rows.extend(tile.rows.clone());
            query_rows.resize(count * query_len, PADDING_ROW);
            for (slot, indices) in self.slot_ranges(tile.segment, tile.keys.clone()) {
                key_rows.extend(indices.map(|index| (self.key_row)(slot, index)));
            }
            key_rows.resize(count * context_len, PADDING_ROW);
            for &position in &self.batch.positions[tile.rows.clone()] {
                let visible = self.config.visible_positions(position);
                visible_keys.push([visible.start - tile.keys.start, visible.end - tile.keys.start]);
            }
            // A padding query sees the first key, since a softmax over no keys is NaN.
            visible_keys.resize(count * query_len, [0, 1]);
        }
        Ok(PaddedBlock {
            num_tiles: tiles.len(),
            query_len,
            context_len,
            query_rows: RowMap::new(query_rows, self.device)?,
            key_rows: RowMap::new(key_rows, self.device)?,
            visible_keys: index_tensor(visible_keys.into_flattened(), self.device)?,
        })
    }
}

/// Returns the query length and the context length that all of `tiles` fit in.
fn padded_lengths(tiles: &[Tile]) -> (usize, usize) {
    let longest = |length: fn(&Tile) -> usize| tiles.iter().map(length).max().unwrap_or(1);
    (
        longest(|tile| tile.rows.len()),
        longest(|tile| tile.keys.len()).next_multiple_of(CONTEXT_MULTIPLE),
    )
}
