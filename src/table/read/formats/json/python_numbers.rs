//! Rewrites the numbers that Python's `json.dumps` writes and serde_json cannot hold, as a file is read.
//!
//! `NaN` and `Infinity` become null. A whole number beyond 64 bits becomes text, and so keeps its digits.

use std::io::{self, BufRead, Read};

use crate::text::counted;

/// No number is this long, so a longer word is passed on for the parser to refuse.
const MAX_WORD_BYTES: usize = 4096;
/// Every shorter whole number fits in 64 bits.
const MIN_BIG_INTEGER_BYTES: usize = 19;

/// How many values of one kind were rewritten, and the line of the first.
#[derive(Default)]
struct Occurrences {
    count: usize,
    first_line: usize,
}

#[derive(Default)]
pub struct Rewrites {
    not_finite: Occurrences,
    big_integers: Occurrences,
}

impl Rewrites {
    pub fn notes(&self) -> Vec<String> {
        let kinds = [
            (&self.not_finite, "NaN or Infinity is read as null"),
            (&self.big_integers, "a whole number beyond 64 bits is read as text"),
        ];
        let found = kinds.into_iter().filter(|(found, _)| found.count > 0);
        found
            .map(|(found, what)| {
                format!(
                    "{what} in {}, first on line {}",
                    counted(found.count, "place"),
                    found.first_line
                )
            })
            .collect()
    }
}

#[derive(Clone, Copy)]
enum Place {
    OutsideString,
    InString,
    AfterBackslash,
}

pub struct NumberRewriter<'a, R> {
    source: R,
    scanner: Scanner<'a>,
    /// How many bytes of the scanner's output have been read.
    consumed: usize,
}

struct Scanner<'a> {
    place: Place,
    line: usize,
    /// The number or the literal that is being read.
    word: Vec<u8>,
    output: Vec<u8>,
    rewrites: &'a mut Rewrites,
}

impl<'a, R: BufRead> NumberRewriter<'a, R> {
    pub fn new(source: R, rewrites: &'a mut Rewrites) -> Self {
        let scanner = Scanner {
            place: Place::OutsideString,
            line: 1,
            word: vec![],
            output: vec![],
            rewrites,
        };
        Self { source, scanner, consumed: 0 }
    }
}

impl<R: BufRead> Read for NumberRewriter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.consumed == self.scanner.output.len() {
            self.scanner.output.clear();
            self.consumed = 0;
            let input = self.source.fill_buf()?;
            if input.is_empty() {
                self.scanner.end_word();
                break;
            }
            input.iter().for_each(|&byte| self.scanner.push(byte));
            let length = input.len();
            self.source.consume(length);
        }
        let count = (&self.scanner.output[self.consumed..]).read(buffer)?;
        self.consumed += count;
        Ok(count)
    }
}

impl Scanner<'_> {
    #[inline]
    fn push(&mut self, byte: u8) {
        self.place = match (self.place, byte) {
            (Place::InString, b'\\') => Place::AfterBackslash,
            (Place::InString, b'"') => Place::OutsideString,
            (Place::InString | Place::AfterBackslash, _) => Place::InString,
            (
                Place::OutsideString,
                b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'+' | b'-' | b'.',
            ) if self.word.len() < MAX_WORD_BYTES => {
                return self.word.push(byte);
            }
            (Place::OutsideString, _) => {
                if !self.word.is_empty() {
                    self.end_word();
                }
                self.line += usize::from(byte == b'\n');
                if byte == b'"' { Place::InString } else { Place::OutsideString }
            }
        };
        self.output.push(byte);
    }

    fn end_word(&mut self) {
        let found = match &self.word[..] {
            b"NaN" | b"Infinity" | b"-Infinity" => {
                self.output.extend(b"null");
                &mut self.rewrites.not_finite
            }
            word if word.len() >= MIN_BIG_INTEGER_BYTES && is_big_integer(word) => {
                self.output.extend([b"\"", word, b"\""].concat());
                &mut self.rewrites.big_integers
            }
            _ => return self.output.append(&mut self.word),
        };
        found.count += 1;
        if found.count == 1 {
            found.first_line = self.line;
        }
        self.word.clear();
    }
}

fn is_big_integer(word: &[u8]) -> bool {
    let text = String::from_utf8_lossy(word);
    word.strip_prefix(b"-").unwrap_or(word).iter().all(u8::is_ascii_digit)
        && text.parse::<i64>().is_err()
        && text.parse::<u64>().is_err()
}
