//! HTTP GET requests and downloads, with retries. The client is built only when it is first needed.

use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::StatusCode;
use reqwest::blocking::{Client, ClientBuilder, Response};

const MAX_ATTEMPTS: u32 = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a server may stay silent.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const DOWNLOAD_BUFFER_BYTES: usize = 1 << 18;

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| client_builder().build());

/// Installs the process's TLS provider. It is safe to call more than once.
pub fn set_up_tls() {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "the other provider needs CMake and minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Returns a builder with tunegraph's user agent and timeouts.
pub fn client_builder() -> ClientBuilder {
    set_up_tls();
    Client::builder()
        .user_agent(concat!("tunegraph/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(READ_TIMEOUT)
}

/// A callback that is given the bytes received so far, and the total if the server gave one.
pub type DownloadProgressFn<'a> = &'a dyn Fn(u64, Option<u64>);

/// The error for a response whose status is not a success.
#[derive(Debug)]
pub struct HttpStatusError(pub StatusCode);

impl std::fmt::Display for HttpStatusError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the server answered {}", self.0)
    }
}

impl std::error::Error for HttpStatusError {}

/// Gets `url` and passes the response to `read`. If either step fails with an error that may be
/// temporary, both are tried again.
///
/// reqwest drops the bearer token when it is redirected to another host.
pub fn get<T>(
    url: &str,
    token: Option<&str>,
    mut read: impl FnMut(Response) -> Result<T>,
) -> Result<T> {
    let client = CLIENT.as_ref().map_err(|error| anyhow!("HTTPS could not be set up: {error}"))?;
    let mut attempt = 1;
    loop {
        match get_once(client, url, token).and_then(&mut read) {
            Err(error) if attempt < MAX_ATTEMPTS && !is_permanent(&error) => {
                std::thread::sleep(Duration::from_millis(125 << attempt))
            }
            result => {
                return result.with_context(|| format!("could not get {}", without_secrets(url)));
            }
        }
        attempt += 1;
    }
}

fn get_once(client: &Client, url: &str, token: Option<&str>) -> Result<Response> {
    let mut request = client.get(url);
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let response = request.send().map_err(reqwest::Error::without_url)?;
    if !response.status().is_success() {
        return Err(HttpStatusError(response.status()).into());
    }
    Ok(response)
}

fn is_permanent(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(HttpStatusError(status)) => !is_retryable(*status),
        None => error.downcast_ref().is_some_and(reqwest::Error::is_builder),
    }
}

/// Returns whether a request that failed with `status` is worth another try.
pub fn is_retryable(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 409 | 429 | 500..)
}

/// Downloads `url` to `path`, which appears only once the file is complete.
pub fn download(
    url: &str,
    token: Option<&str>,
    path: &Path,
    on_progress: DownloadProgressFn,
) -> Result<()> {
    let folder = path.parent().context("a download needs a folder")?;
    fs_err::create_dir_all(folder)?;
    let mut file = crate::atomic_file::create_beside(path)?;
    get(url, token, |mut response| {
        // An earlier attempt may have written part of the file.
        file.as_file().set_len(0)?;
        file.rewind()?;
        let total = response.content_length();
        let mut received = 0;
        let mut buffer = vec![0; DOWNLOAD_BUFFER_BYTES];
        loop {
            let count = response.read(&mut buffer).context("the download was cut short")?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count])?;
            received += count as u64;
            on_progress(received, total);
        }
    })?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Removes an HTTP URL's user, password, query and fragment, any of which may be a credential.
/// Any other text is returned as it is.
pub fn without_secrets(url: &str) -> String {
    let parsed = reqwest::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
    let Some(mut url) = parsed else { return url.to_owned() };
    let _ = url.set_username("");
    let _ = url.set_password(None);
    url.set_query(None);
    url.set_fragment(None);
    url.into()
}
