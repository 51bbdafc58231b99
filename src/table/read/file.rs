//! A data file's text, of which no more is read for one row than a row may hold.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use flate2::read::MultiGzDecoder;

use crate::table::MOST_IN_A_ROW;
use crate::text;

#[derive(Clone, Copy)]
pub struct File<'a> {
    pub path: &'a Path,
    pub is_gzip: bool,
}

/// The bytes read since it was last reset.
#[derive(Clone, Default)]
pub struct Meter(Rc<Cell<usize>>);

struct Metered<R>(R, Meter);

impl File<'_> {
    pub fn open(self) -> io::Result<(impl Read + use<>, Meter)> {
        let (file, meter) = (fs_err::File::open(self.path)?, Meter::default());
        let bytes: Box<dyn Read> =
            if self.is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        Ok((Metered(text::decoded(bytes), meter.clone()), meter))
    }
}

impl Meter {
    pub fn reset(&self) {
        self.0.set(0);
    }

    pub fn is_over(&self) -> bool {
        self.0.get() > MOST_IN_A_ROW
    }
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_over() {
            return Err(io::Error::other(format!("a row is over {} MB", MOST_IN_A_ROW >> 20)));
        }
        let count = self.0.read(buffer)?;
        self.1.0.set(self.1.0.get() + count);
        Ok(count)
    }
}
