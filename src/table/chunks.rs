//! Works through the lines of a file in chunks, on all of a stage's threads, and keeps their order.

use std::io::{self, BufRead, Read};

use anyhow::Result;

/// A chunk is this long, and then runs on to the end of its line.
const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS_PER_THREAD: usize = 4;

/// Reads whole lines, but stops within one that is longer than `max_line_bytes`. The chunk is empty at
/// the end of the file.
pub fn read_chunk(reader: &mut impl BufRead, max_line_bytes: u64) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES + 1024);
    reader.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    reader.take(max_line_bytes).read_until(b'\n', &mut chunk)?;
    Ok(chunk)
}

/// Passes each chunk to `work` on any thread, and each result to `finish` on this one, in order.
///
/// It stops when `next_chunk` gives an empty chunk or `finish` returns false. While one wave of chunks
/// is worked on, this thread finishes the wave before it.
pub fn for_each_chunk<T: Send>(
    mut next_chunk: impl FnMut() -> Result<Vec<u8>>,
    work: impl Fn(&[u8]) -> T + Sync,
    mut finish: impl FnMut(T) -> Result<bool>,
) -> Result<()> {
    let mut unfinished: Vec<Option<T>> = vec![];
    let work = &work;
    loop {
        let mut results = vec![];
        results.resize_with(CHUNKS_PER_THREAD * rayon::current_num_threads(), || None);
        let goes_on = rayon::in_place_scope(|scope| -> Result<bool> {
            let mut has_work = false;
            for result in &mut results {
                let chunk = next_chunk()?;
                if chunk.is_empty() {
                    break;
                }
                has_work = true;
                scope.spawn(move |_| *result = Some(work(&chunk)));
            }
            for result in unfinished.drain(..).flatten() {
                if !finish(result)? {
                    return Ok(false);
                }
            }
            Ok(has_work)
        })?;
        if !goes_on {
            return Ok(());
        }
        unfinished = results;
    }
}
