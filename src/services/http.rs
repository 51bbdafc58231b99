//! HTTP GET requests, with retries. The client is built only when it is first needed.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::StatusCode;
use reqwest::blocking::{Client, ClientBuilder, Response};
use reqwest::header::HeaderMap;

use super::retry_delay::{MAX_RETRY_DELAY, announce_wait, rate_limit_reset, retry_after};

const MAX_ATTEMPTS: u32 = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a server may stay silent.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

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
pub struct HttpStatusError {
    pub status: StatusCode,
    /// How long the server asked the client to wait.
    retry_after: Option<Duration>,
}

impl std::fmt::Display for HttpStatusError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the server answered {}", self.status)?;
        match self.retry_after.filter(|delay| *delay > MAX_RETRY_DELAY) {
            Some(delay) => write!(out, ", and asks for a wait of {} minutes", delay.as_secs() / 60),
            None => Ok(()),
        }
    }
}

impl std::error::Error for HttpStatusError {}

/// Returns the HTTP status that caused `error`, if one did.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref().map(|error: &HttpStatusError| error.status.as_u16())
}

/// A URL to get, and how.
#[derive(Clone, Copy)]
pub struct GetRequest<'a> {
    pub url: &'a str,
    /// reqwest drops this bearer token when it is redirected to another host.
    pub token: Option<&'a str>,
    /// A callback that tells the user of a long wait.
    pub on_wait: &'a dyn Fn(&str),
}

impl GetRequest<'_> {
    /// Gets the URL and parses its body as JSON. Also returns the response's headers.
    pub fn json<T: serde::de::DeserializeOwned>(self) -> Result<(T, HeaderMap)> {
        let attempt = || {
            let response = self.send(HeaderMap::new())?;
            let headers = response.headers().clone();
            Ok((serde_json::from_reader(std::io::BufReader::new(response))?, headers))
        };
        self.with_retries(attempt, || 0)
    }

    /// Calls `attempt` until it succeeds, fails for good, or has failed `MAX_ATTEMPTS` times without
    /// raising `progress` above its highest value.
    pub(super) fn with_retries<T>(
        self,
        mut attempt: impl FnMut() -> Result<T>,
        progress: impl Fn() -> u64,
    ) -> Result<T> {
        let mut failures = 0;
        let mut furthest = progress();
        loop {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            failures = if progress() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(progress());
            let asked = error.downcast_ref().and_then(|error: &HttpStatusError| error.retry_after);
            if failures >= MAX_ATTEMPTS || is_permanent(&error) || asked > Some(MAX_RETRY_DELAY) {
                return Err(error.context(format!("could not get {}", without_secrets(self.url))));
            }
            announce_wait(asked.unwrap_or_default(), &error.to_string(), self.on_wait);
            std::thread::sleep(asked.unwrap_or_default() + Duration::from_millis(125 << failures));
        }
    }

    pub(super) fn send(self, headers: HeaderMap) -> Result<Response> {
        let client =
            CLIENT.as_ref().map_err(|error| anyhow!("HTTPS could not be set up: {error}"))?;
        let mut request = client.get(self.url).headers(headers);
        if let Some(token) = self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().map_err(reqwest::Error::without_url)?;
        let (status, headers) = (response.status(), response.headers());
        if !status.is_success() {
            // The hub sends `RateLimit` with every response, and it calls for a wait only with a 429.
            let reset =
                rate_limit_reset(headers).filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
            return Err(
                HttpStatusError { status, retry_after: reset.or(retry_after(headers)) }.into()
            );
        }
        Ok(response)
    }
}

fn is_permanent(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(HttpStatusError { status, .. }) => !is_retryable(*status),
        None => error.downcast_ref().is_some_and(reqwest::Error::is_builder),
    }
}

/// Returns whether a request that failed with `status` is worth another try.
pub fn is_retryable(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 409 | 429 | 500..)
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
