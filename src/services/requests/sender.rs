//! Sends one JSON request, retries it after temporary errors, and explains why it failed.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, Url, redirect};
use serde_json::Value;

use super::retry_delay::{backoff, retry_after};
use super::{ApiRoute, FieldAlias, RequestContext};
use crate::services::endpoint::Endpoint;
use crate::services::http;
use crate::text::{counted, shorten};

const MAX_REPLY_BYTES: u64 = 16 << 20;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(600);
/// A shorter API key is a placeholder, and is not redacted because it may be a word in a reply.
const MIN_SECRET_LEN: usize = 8;
/// JSON pointers to where various servers put an error's message, in order of preference.
const ERROR_MESSAGE_POINTERS: [&str; 5] =
    ["/error/message", "/detail/error", "/error", "/detail", "/message"];

/// An HTTP client for one route of an endpoint that the user has authorized.
pub struct RequestSender<'a> {
    client: Client,
    url: Url,
    api_key: Option<String>,
    endpoint: &'a Endpoint,
    route: &'a ApiRoute,
    /// Whether the server has asked for the route's `field_alias`.
    uses_alias: AtomicBool,
}

/// Why one attempt at a request failed.
struct AttemptError {
    message: String,
    is_retryable: bool,
    /// How long the server asked the client to wait.
    retry_after: Option<Duration>,
}

impl AttemptError {
    fn retryable(error: impl Into<anyhow::Error>) -> Self {
        Self { message: format!("{:#}", error.into()), is_retryable: true, retry_after: None }
    }
}

impl<'a> RequestSender<'a> {
    /// Fails unless the user allows requests to `endpoint`.
    pub fn new(
        endpoint: &'a Endpoint,
        route: &'a ApiRoute,
        context: &RequestContext,
    ) -> Result<Self> {
        let api_key = endpoint.authorize(context.allowed_hosts, context.is_offline)?;
        // A redirect would take the rows to a host that nobody allowed.
        let mut builder = http::client_builder().redirect(redirect::Policy::none());
        if endpoint.is_loopback() {
            builder = builder.no_proxy();
        }
        let client = builder.build()?;
        // The user's base URL may already end in the route's path.
        let mut url = endpoint.url.clone();
        let base_path = url.path().trim_end_matches('/').trim_end_matches(route.path);
        url.set_path(&format!("{base_path}{}", route.path));
        Ok(Self { client, url, api_key, endpoint, route, uses_alias: AtomicBool::new(false) })
    }

    /// Returns the URL in a form that is safe to print.
    pub fn display_url(&self) -> String {
        http::without_secrets(self.url.as_str())
    }

    /// Posts `body` until it gets a valid reply or runs out of retries.
    pub fn send(&self, body: &str, on_retry: &dyn Fn(&str)) -> Result<Value> {
        let mut retries = 0;
        loop {
            let alias = self.route.field_alias.filter(|_| self.uses_alias.load(Relaxed));
            let error = match self.attempt(apply_alias(body, alias)?) {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let message = error.message;
            let asks_for_alias =
                self.route.field_alias.is_some_and(|field| message.contains(field.alias));
            if alias.is_none() && asks_for_alias {
                self.uses_alias.store(true, Relaxed);
                continue;
            }
            ensure!(error.is_retryable, "{message}");
            let delay = error.retry_after.unwrap_or_else(|| backoff(retries, body));
            ensure!(
                delay <= MAX_RETRY_DELAY,
                "{message}, and asks for a wait of {} minutes; run again then",
                delay.as_secs() / 60
            );
            ensure!(
                retries < self.endpoint.connection.retries,
                "{message} (tried {}; the replies so far are kept)",
                counted(retries as usize + 1, "time")
            );
            on_retry(&format!("trying again: {message}"));
            std::thread::sleep(delay);
            retries += 1;
        }
    }

    fn attempt(&self, body: String) -> Result<Value, AttemptError> {
        let response = self.post(body).map_err(AttemptError::retryable)?;
        let status = response.status();
        let retry_after = retry_after(response.headers());
        let mut bytes = vec![];
        let mut limited = response.take(MAX_REPLY_BYTES + 1);
        limited.read_to_end(&mut bytes).map_err(AttemptError::retryable)?;
        if bytes.len() as u64 > MAX_REPLY_BYTES {
            let message = format!("the reply is over {} MB", MAX_REPLY_BYTES >> 20);
            return Err(AttemptError { message, is_retryable: false, retry_after });
        }
        let text = self.redact_api_key(String::from_utf8_lossy(&bytes).into_owned());
        let json: Value = serde_json::from_str(&text).unwrap_or_default();
        let required = json.pointer(self.route.required_pointer);
        if status.is_success() && required.is_some_and(|value| !value.is_null()) {
            return Ok(json);
        }
        let is_out_of_quota =
            ["code", "type"].iter().any(|field| json["error"][field] == "insufficient_quota");
        Err(AttemptError {
            message: describe_failure(status, &json, &text) + &self.hint(status),
            is_retryable: !is_out_of_quota && (status.is_success() || http::is_retryable(status)),
            retry_after,
        })
    }

    fn post(&self, body: String) -> Result<Response> {
        let timeout = self.endpoint.connection.timeout;
        let mut request =
            self.client.post(self.url.clone()).timeout(Duration::from_secs_f64(timeout));
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.header(CONTENT_TYPE, "application/json").body(body).send();
        response.map_err(|error| match error.without_url() {
            error if error.is_connect() => {
                let error = anyhow::Error::from(error);
                let cause = error.root_cause();
                anyhow!("no connection: {cause}; check `url`, and that the server runs")
            }
            error if error.is_timeout() => anyhow!("no reply in {timeout} s; raise `timeout`"),
            error => error.into(),
        })
    }

    /// Removes the API key from a reply, since some servers quote it back, perhaps escaped as JSON.
    fn redact_api_key(&self, text: String) -> String {
        match &self.api_key {
            Some(key) if key.len() >= MIN_SECRET_LEN => {
                text.replace(key, "[key]").replace(&key.replace('/', "\\/"), "[key]")
            }
            _ => text,
        }
    }

    /// Returns the advice to append to an error with this status, which may be empty.
    fn hint(&self, status: StatusCode) -> String {
        match (status.as_u16(), &self.endpoint.key_env) {
            (200..300, _) => "; that is not a reply of this service, so check `url`".to_owned(),
            (300..=399, _) => "; redirects are not followed, so give the final `url`".to_owned(),
            (401 | 403, Some(name)) => format!("; check the key in {name}"),
            (401 | 403, None) => "; name the key's variable in `key_env`".to_owned(),
            (404, _) => "; check `model`, and `url`, which for chat often ends in /v1".to_owned(),
            _ => String::new(),
        }
    }
}

/// Quotes the error message in `json`, or the reply's whole `text` if there is none.
fn describe_failure(status: StatusCode, json: &Value, text: &str) -> String {
    let server_message = ERROR_MESSAGE_POINTERS
        .into_iter()
        .find_map(|pointer| json.pointer(pointer)?.as_str())
        .unwrap_or(text);
    let message =
        format!("the server answered {}: {}", status.as_u16(), shorten(server_message.trim(), 300));
    message.trim_end_matches([':', ' ', '.']).to_owned()
}

/// Returns `body` with `field`, if one is given, renamed to its alias.
fn apply_alias(body: &str, field: Option<FieldAlias>) -> Result<String> {
    let Some(field) = field else { return Ok(body.to_owned()) };
    let mut body: serde_json::Map<String, Value> = serde_json::from_str(body)?;
    if let Some(value) = body.remove(field.name) {
        body.insert(field.alias.to_owned(), value);
    }
    Ok(Value::from(body).to_string())
}
