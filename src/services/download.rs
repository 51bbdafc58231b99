//! Downloads a file, and continues from where it stopped if the connection breaks.

use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{
    CONTENT_RANGE, ETAG, HeaderMap, HeaderValue, IF_RANGE, LAST_MODIFIED, RANGE,
};

use super::http::{DownloadProgressFn, GetRequest, status_of};

const BUFFER_BYTES: usize = 1 << 18;

/// The download of one file.
pub struct Download<'a> {
    pub request: GetRequest<'a>,
    /// Whether the URL always gives the same bytes. If so, another process's download can be resumed.
    pub is_immutable: bool,
    pub on_progress: DownloadProgressFn<'a>,
    /// Fails if the complete file is not what was asked for. It is then discarded.
    pub check: &'a dyn Fn(&Path) -> Result<()>,
}

impl Download<'_> {
    /// Downloads to `path`, which appears only once the file is complete. No other process may be
    /// downloading to it.
    pub fn save_as(&self, path: &Path) -> Result<()> {
        fs_err::create_dir_all(path.parent().context("a download needs a folder")?)?;
        let partial_path = path.with_added_extension("incomplete");
        let file = fs_err::OpenOptions::new().create(true).append(true).open(&partial_path)?;
        let mut validator = None;
        let result =
            self.request.with_retries(|| self.attempt(&file, &mut validator), || length_of(&file));
        if result.is_err() && length_of(&file) == 0 {
            fs_err::remove_file(&partial_path)?;
        }
        result?;
        if let Err(error) = (self.check)(&partial_path) {
            fs_err::remove_file(&partial_path)?;
            return Err(error);
        }
        file.sync_all()?;
        Ok(fs_err::rename(partial_path, path)?)
    }

    /// Appends the rest of the file. `validator` identifies the version that its start came from.
    fn attempt(&self, mut file: &fs_err::File, validator: &mut Option<HeaderValue>) -> Result<()> {
        let start = if self.is_immutable || validator.is_some() { length_of(file) } else { 0 };
        let mut headers = HeaderMap::new();
        if start > 0 {
            headers.insert(RANGE, format!("bytes={start}-").parse()?);
            headers.extend(
                validator.clone().filter(|_| !self.is_immutable).map(|value| (IF_RANGE, value)),
            );
        }
        let mut response = match self.request.send(headers) {
            // The range starts past the end of the file, so the download starts over.
            Err(error) if status_of(&error) == Some(416) => self.request.send(HeaderMap::new())?,
            response => response?,
        };
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
            let continues =
                range.is_some_and(|range| range.starts_with(&format!("bytes {start}-")));
            if !continues {
                file.set_len(0)?;
            }
            ensure!(continues, "the server sent another part of the file than was asked for");
        } else {
            file.set_len(0)?;
            *validator = strong_validator(&response);
        }

        let mut received = length_of(file);
        let total = response.content_length().map(|length| received + length);
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = response.read(&mut buffer).context("the download was cut short")? {
            file.write_all(&buffer[..count])?;
            received += count as u64;
            (self.on_progress)(received, total);
        }
        Ok(())
    }
}

fn length_of(file: &fs_err::File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.len())
}

/// Returns what `If-Range` may hold for this response: its ETag unless that is weak, or its date.
fn strong_validator(response: &Response) -> Option<HeaderValue> {
    let etag = response.headers().get(ETAG).filter(|etag| !etag.as_bytes().starts_with(b"W/"));
    etag.or(response.headers().get(LAST_MODIFIED)).cloned()
}
