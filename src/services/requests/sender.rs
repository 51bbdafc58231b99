//! Sends one JSON request, retries it after temporary errors, and explains why it failed.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, Url, redirect};
use serde_json::{Map, Value};

use super::{ApiRoute, DROPPED_FIELD, Reply, RequestContext};
use crate::services::endpoint::Endpoint;
use crate::services::http;
use crate::services::retry_delay::{MAX_RETRY_DELAY, announce_wait, backoff, retry_after};
use crate::text::{counted, shorten};

const MAX_REPLY_BYTES: u64 = 16 << 20;
/// An error that names a field and has one of these phrases says that the field is not taken.
const UNSUPPORTED_PHRASES: [&str; 7] = [
    "unsupported",
    "not support",
    "unrecognized",
    "unknown",
    "not permitted",
    "not allowed",
    "deprecated",
];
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
    /// Those of the route's `optional_fields` that the server does not take.
    unsupported_fields: Mutex<BTreeSet<&'static str>>,
    on_wait: &'a (dyn Fn(&str) + Sync),
}

/// Why one attempt at a request failed.
struct AttemptError {
    message: String,
    is_retryable: bool,
    /// Whether the fault lies with this request, so that others may succeed.
    is_of_request: bool,
    /// How long the server asked the client to wait.
    retry_after: Option<Duration>,
}

impl AttemptError {
    fn retryable(error: impl Into<anyhow::Error>) -> Self {
        let message = format!("{:#}", error.into());
        Self { message, is_retryable: true, is_of_request: false, retry_after: None }
    }
}

/// A request's body, as the server is known to want it.
struct AdaptedBody {
    fields: Map<String, Value>,
    /// The fields that were left out although they would have had an effect.
    dropped: Vec<&'static str>,
}

impl<'a> RequestSender<'a> {
    /// Fails unless the user allows requests to `endpoint`.
    pub fn new(
        endpoint: &'a Endpoint,
        route: &'a ApiRoute,
        context: &'a RequestContext,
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
        Ok(Self {
            client,
            url,
            api_key,
            endpoint,
            route,
            uses_alias: AtomicBool::new(false),
            unsupported_fields: Mutex::default(),
            on_wait: &*context.on_wait,
        })
    }

    /// Returns the URL in a form that is safe to print.
    pub fn display_url(&self) -> String {
        http::without_secrets(self.url.as_str())
    }

    /// Posts `body` until it gets a valid reply or runs out of retries. A fault that would befall
    /// any request is an error, and one of this request alone is a `Reply` that gives the reason.
    pub fn send(&self, body: &str, on_retry: &dyn Fn(&str)) -> Result<Reply> {
        let mut retries = 0;
        loop {
            let AdaptedBody { fields, dropped } = self.adapt(body)?;
            let error = match self.attempt(serde_json::to_string(&fields)?) {
                Ok(mut reply) => {
                    reply[DROPPED_FIELD] = dropped.into();
                    return Ok(Ok(reply));
                }
                Err(error) => error,
            };
            let AttemptError { message, is_retryable, is_of_request, retry_after } = error;
            if !is_retryable && self.learn_from(&message, &fields) {
                continue;
            }
            if !is_retryable || retries >= self.endpoint.connection.retries {
                if is_of_request {
                    return Ok(Err(message));
                }
                ensure!(is_retryable, "{message}");
                let tries = counted(retries as usize + 1, "time");
                bail!("{message} (tried {tries}; the replies so far are kept)");
            }
            let delay = retry_after.unwrap_or_else(|| backoff(retries, body));
            ensure!(
                delay <= MAX_RETRY_DELAY,
                "{message}, and asks for a wait of {} minutes; run again then",
                delay.as_secs() / 60
            );
            announce_wait(retry_after.unwrap_or_default(), &message, self.on_wait);
            on_retry(&format!("trying again: {message}"));
            std::thread::sleep(delay);
            retries += 1;
        }
    }

    /// Applies what the server's errors have taught so far.
    fn adapt(&self, body: &str) -> Result<AdaptedBody> {
        let mut fields: Map<String, Value> = serde_json::from_str(body)?;
        if let Some(field) = self.route.field_alias.filter(|_| self.uses_alias.load(Relaxed))
            && let Some(value) = fields.shift_remove(field.name)
        {
            fields.insert(field.alias.to_owned(), value);
        }
        let unsupported = self.unsupported_fields.lock().unwrap_or_else(PoisonError::into_inner);
        let mut dropped = vec![];
        for &(name, neutral) in self.route.optional_fields {
            if unsupported.contains(name)
                && fields
                    .shift_remove(name)
                    .is_some_and(|value| value.as_f64() != neutral.parse().ok())
            {
                dropped.push(name);
            }
        }
        Ok(AdaptedBody { fields, dropped })
    }

    /// Notes any field of `sent` that the server's `message` objects to. Returns whether there is one.
    fn learn_from(&self, message: &str, sent: &Map<String, Value>) -> bool {
        if self
            .route
            .field_alias
            .is_some_and(|field| sent.contains_key(field.name) && message.contains(field.alias))
        {
            self.uses_alias.store(true, Relaxed);
            return true;
        }
        let message = message.to_lowercase();
        if !UNSUPPORTED_PHRASES.iter().any(|phrase| message.contains(phrase)) {
            return false;
        }
        let names = self.route.optional_fields.iter().map(|(name, _)| *name);
        let named: Vec<&str> =
            names.filter(|name| sent.contains_key(*name) && message.contains(name)).collect();
        self.unsupported_fields.lock().unwrap_or_else(PoisonError::into_inner).extend(&named);
        !named.is_empty()
    }

    fn attempt(&self, body: String) -> Result<Value, AttemptError> {
        let start = Instant::now();
        let response = self.post(body).map_err(AttemptError::retryable)?;
        let status = response.status();
        let retry_after = retry_after(response.headers());
        let mut bytes = vec![];
        if let Err(error) = response.take(MAX_REPLY_BYTES + 1).read_to_end(&mut bytes) {
            let is_timeout = start.elapsed().as_secs_f64() >= self.endpoint.connection.timeout;
            let cause = anyhow::Error::from(error).root_cause().to_string();
            let error = if is_timeout {
                self.timeout_error()
            } else {
                anyhow!("the reply was cut short: {cause}")
            };
            return Err(AttemptError::retryable(error));
        }
        if bytes.len() as u64 > MAX_REPLY_BYTES {
            let message = format!("the reply is over {} MB", MAX_REPLY_BYTES >> 20);
            return Err(AttemptError {
                message,
                is_retryable: false,
                is_of_request: true,
                retry_after,
            });
        }
        let text = self.redact_api_key(String::from_utf8_lossy(&bytes).into_owned());
        let json: Value = serde_json::from_str(&text).unwrap_or_default();
        let required = json.pointer(self.route.required_pointer);
        if status.is_success() && required.is_some_and(|value| !value.is_null()) {
            let Some(message) = (self.route.fault_in)(&json) else { return Ok(json) };
            return Err(AttemptError {
                message,
                is_retryable: true,
                is_of_request: true,
                retry_after,
            });
        }
        let is_out_of_quota =
            ["code", "type"].iter().any(|field| json["error"][field] == "insufficient_quota");
        // llama.cpp answers 500 if what its model wrote is not UTF-8, and would do so again.
        let is_unparsable = status.as_u16() == 500 && text.contains("Failed to parse input");
        Err(AttemptError {
            message: describe_failure(status, &json, &text) + &self.hint(status),
            is_retryable: !is_out_of_quota
                && !is_unparsable
                && (status.is_success() || http::is_retryable(status)),
            is_of_request: is_unparsable
                || (!is_out_of_quota && matches!(status.as_u16(), 400 | 413 | 422)),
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
            error if error.is_timeout() => self.timeout_error(),
            error => error.into(),
        })
    }

    fn timeout_error(&self) -> anyhow::Error {
        anyhow!("no reply in {} s; raise `timeout`", self.endpoint.connection.timeout)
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
