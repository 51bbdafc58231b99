//! Serves each of a program's three pipes from its own thread, so that a full one never blocks another.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::table::MAX_ROW_BYTES;

/// At most this many lines of output wait in memory to be used.
const MAX_WAITING_LINES: usize = 16;
/// The end of standard error is kept, up to this many bytes and lines.
const MAX_STDERR_BYTES: usize = 4096;
const MAX_STDERR_LINES: usize = 20;

/// Some rows as JSON Lines.
pub type InputRows = Box<dyn Read + Send>;

/// Writes to `stdin` all that is sent, and closes it once the sender is dropped.
pub fn write_input(mut stdin: impl Write + Send + 'static) -> Sender<InputRows> {
    let (sender, receiver) = mpsc::channel::<InputRows>();
    // A failed write needs no report, since the rows that were lost then get no reply.
    thread::spawn(move || {
        receiver.into_iter().try_for_each(|mut rows| io::copy(&mut rows, &mut stdin).map(drop))
    });
    sender
}

/// Reads the lines of `stdout`, without their line breaks. One that is too long is cut to a byte
/// more than `MAX_ROW_BYTES`.
pub fn read_lines(stdout: impl Read + Send + 'static) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::sync_channel(MAX_WAITING_LINES);
    thread::spawn(move || {
        let mut reader = BufReader::new(stdout);
        loop {
            let mut line = vec![];
            let read = reader.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line);
            line.pop_if(|last| *last == b'\n');
            if read.unwrap_or(0) == 0 || sender.send(line).is_err() {
                return;
            }
        }
    });
    receiver
}

/// The end of what a program has written to standard error.
pub struct StderrTail {
    bytes: Arc<Mutex<VecDeque<u8>>>,
    /// This is disconnected once the pipe has been read to its end.
    closed: Receiver<()>,
}

impl StderrTail {
    pub fn new(stderr: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(VecDeque::new()));
        let (while_open, closed) = mpsc::channel();
        let shared = Arc::clone(&bytes);
        thread::spawn(move || {
            let _while_open = while_open;
            let mut reader = BufReader::new(stderr);
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                let mut tail = shared.lock().unwrap_or_else(PoisonError::into_inner);
                tail.extend(chunk.iter().copied());
                let excess = tail.len().saturating_sub(MAX_STDERR_BYTES);
                tail.drain(..excess);
                let length = chunk.len();
                reader.consume(length);
            }
        });
        Self { bytes, closed }
    }

    /// Returns the last lines that are not blank, after waiting up to `patience` for the pipe to close.
    pub fn last_lines(&self, patience: Duration) -> Vec<String> {
        let _ = self.closed.recv_timeout(patience);
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(bytes.make_contiguous());
        let lines = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty());
        let mut last: Vec<String> = lines.rev().take(MAX_STDERR_LINES).map(str::to_owned).collect();
        last.reverse();
        last
    }
}
