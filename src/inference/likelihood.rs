//! Streams a table through a local model for log-likelihoods, with progress and resumption.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::engine::Job;
use crate::model::Model;
use crate::model::likelihood::LikelihoodScorer;
use crate::model::pack::TokenSequence;
use crate::table::{Row, Table};
use crate::text::counted;

/// A chunk is scored and saved once it has this many tokens to run, or this many rows.
const TOKENS_PER_CHUNK: usize = 16_384;
const ROWS_PER_CHUNK: usize = 1024;

/// The sequences to score for one row, and the `item` that the caller wants back with the results.
pub struct EncodedRow<T> {
    pub item: T,
    pub sequences: Vec<TokenSequence>,
}

/// A row that has not been handed back yet.
struct WaitingRow<T> {
    item: T,
    /// The number of windows in each of its sequences.
    window_counts: Vec<usize>,
}

/// A function that takes a chunk's index and its windows, and returns their log-likelihoods.
type ScoreWindows<'a> = &'a mut dyn FnMut(usize, &[TokenSequence]) -> Result<Vec<f64>>;

/// Gathers rows' windows into chunks, scores those, and hands each row back when it is complete.
struct ChunkQueue<'a, T> {
    job: &'a Job<'a>,
    score_windows: ScoreWindows<'a>,
    finish_row: &'a mut dyn FnMut(T, Vec<f64>) -> Result<()>,
    waiting_rows: VecDeque<WaitingRow<T>>,
    /// The log-likelihoods of the first windows of `waiting_rows`. The other windows are in `chunk`.
    scored_windows: VecDeque<f64>,
    chunk: Vec<TokenSequence>,
    /// The tokens in `chunk` that a window does not share with the one before it.
    chunk_tokens: usize,
    chunk_index: usize,
    rows_done: usize,
    total_rows: usize,
}

/// Encodes each row of `data`, and calls `finish_row` in the same order with the log-likelihood of
/// each of its sequences. The model reads at most `max_length` tokens at once.
///
/// It records the metrics `tokens` and `tokens_per_second`, which count targets.
pub fn score_rows<T>(
    job: &mut Job,
    model: &Model,
    data: &Table,
    max_length: Option<usize>,
    encode_row: impl FnMut(Row) -> Result<EncodedRow<T>>,
    mut finish_row: impl FnMut(T, Vec<f64>) -> Result<()>,
) -> Result<()> {
    let context_length = model.config.max_position_embeddings;
    let max_length = max_length.unwrap_or(context_length);
    ensure!(
        max_length <= context_length,
        "`max_length` is {max_length}, and the model reads at most {context_length} tokens; lower it"
    );
    let network = &*model.network;
    let mut scorer = LikelihoodScorer::new(network, network.limits().max_tokens);
    let mut log = job.result_log();
    let start = Instant::now();
    // The speed leaves out the targets that an interrupted run had saved.
    let mut new_targets = 0;
    let mut score_windows = |index: usize, windows: &[TokenSequence]| {
        log.get_or_compute(index, || {
            new_targets += count_targets(windows);
            scorer.log_likelihoods(windows)
        })
    };
    let mut chunks = ChunkQueue {
        job,
        score_windows: &mut score_windows,
        finish_row: &mut finish_row,
        waiting_rows: VecDeque::new(),
        scored_windows: VecDeque::new(),
        chunk: vec![],
        chunk_tokens: 0,
        chunk_index: 0,
        rows_done: 0,
        total_rows: data.count()?,
    };
    let mut num_targets = 0;
    let mut num_truncated = 0;
    for row in data.map(encode_row)? {
        let EncodedRow { item, sequences } = row?;
        let windows: Vec<Vec<TokenSequence>> =
            sequences.iter().map(|sequence| sequence.windows(max_length)).collect();
        let is_truncated = sequences.iter().zip(&windows).any(|(whole, windows)| {
            windows.first().is_some_and(|first| first.targets[0] < whole.targets[0])
        });
        num_truncated += usize::from(is_truncated);
        num_targets += count_targets(&sequences);
        chunks.add_row(item, windows)?;
    }
    chunks.score_chunk()?;

    job.record_tokens(num_targets, new_targets as f64 / start.elapsed().as_secs_f64());
    if num_truncated > 0 {
        job.note(format!(
            "the start of the prompt was cut off in {}, as the model reads {max_length} tokens at once",
            counted(num_truncated, "row")
        ));
    }
    Ok(())
}

fn count_targets(sequences: &[TokenSequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

impl<T> ChunkQueue<'_, T> {
    /// Adds the windows of each of a row's sequences. A chunk ends between rows or inside a long
    /// text, but never between sequences, since those share the row's prompt.
    fn add_row(&mut self, item: T, sequences: Vec<Vec<TokenSequence>>) -> Result<()> {
        if self.chunk_tokens >= TOKENS_PER_CHUNK || self.waiting_rows.len() >= ROWS_PER_CHUNK {
            self.score_chunk()?;
        }
        let window_counts = sequences.iter().map(Vec::len).collect();
        self.waiting_rows.push_back(WaitingRow { item, window_counts });
        for (index, window) in
            sequences.into_iter().flat_map(|windows| windows.into_iter().enumerate())
        {
            if index > 0 && self.chunk_tokens >= TOKENS_PER_CHUNK {
                self.score_chunk()?;
            }
            self.chunk_tokens += self.chunk.last().map_or(0, |last| window.num_inputs_after(last));
            self.chunk.push(window);
        }
        Ok(())
    }

    fn score_chunk(&mut self) -> Result<()> {
        self.scored_windows.extend((self.score_windows)(self.chunk_index, &self.chunk)?);
        self.chunk.clear();
        self.chunk_index += 1;
        self.chunk_tokens = 0;

        while let Some(row) = self.waiting_rows.pop_front_if(|row| {
            row.window_counts.iter().sum::<usize>() <= self.scored_windows.len()
        }) {
            // `sum` would give -0 for a sequence with no targets.
            let sum_windows = |&count: &usize| {
                self.scored_windows.drain(..count).fold(0.0, |sum, window| sum + window)
            };
            let log_likelihoods = row.window_counts.iter().map(sum_windows).collect();
            (self.finish_row)(row.item, log_likelihoods)?;
            self.rows_done += 1;
        }
        self.job.progress(self.rows_done, self.total_rows, "rows", "");
        Ok(())
    }
}

/// Adds a note if, in any of the rows, one token holds the end of the prompt and the start of what
/// follows it.
pub fn note_spanning_tokens(job: &mut Job, num_rows: usize) {
    if num_rows > 0 {
        job.note(format!(
            "in {}, one token spans the end of the prompt and the text after it, so the score is not \
             exactly that text's; put a space between them",
            counted(num_rows, "row")
        ));
    }
}
