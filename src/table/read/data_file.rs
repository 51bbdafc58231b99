//! Opens a data file as text, and limits how much of it one row may take.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use flate2::read::MultiGzDecoder;

use crate::table::MAX_ROW_BYTES;
use crate::text;

/// A user's data file on disk. A reader may open it more than once.
#[derive(Clone, Copy)]
pub struct DataFile<'a> {
    pub path: &'a Path,
    pub is_gzip: bool,
}

/// Counts the bytes that have been read for the current row. Clones share one count.
#[derive(Clone, Default)]
pub struct RowSizeMeter(Rc<Cell<usize>>);

/// A reader that fails once its meter is over the limit.
struct MeteredReader<R> {
    inner: R,
    meter: RowSizeMeter,
}

impl DataFile<'_> {
    /// Returns the file's text, decompressed and decoded to UTF-8. The caller must reset the meter
    /// after each row, or reading fails once `MAX_ROW_BYTES` have been read.
    pub fn open(self) -> io::Result<(impl Read + use<>, RowSizeMeter)> {
        let file = fs_err::File::open(self.path)?;
        let bytes: Box<dyn Read> =
            if self.is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let meter = RowSizeMeter::default();
        let reader = MeteredReader { inner: text::decode_to_utf8(bytes), meter: meter.clone() };
        Ok((reader, meter))
    }
}

impl RowSizeMeter {
    pub fn reset(&self) {
        self.0.set(0);
    }

    pub fn is_over_limit(&self) -> bool {
        self.0.get() > MAX_ROW_BYTES
    }

    fn add(&self, bytes: usize) {
        self.0.set(self.0.get() + bytes);
    }
}

impl<R: Read> Read for MeteredReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.meter.is_over_limit() {
            return Err(io::Error::other(format!("a row is over {} MB", MAX_ROW_BYTES >> 20)));
        }
        let count = self.inner.read(buffer)?;
        self.meter.add(count);
        Ok(count)
    }
}
