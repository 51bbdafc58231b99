//! JSON requests that cost money: a few at a time, tried again, and never sent twice.

use std::io::Read;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use indexmap::IndexSet;
use rayon::prelude::*;
use reqwest::blocking::Client;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{StatusCode, Url, redirect};
use serde_json::Value;

use super::endpoint::Endpoint;
use super::http;
use crate::random::Seed;
use crate::text::{counted, shorten};

const MOST_REPLY_BYTES: u64 = 16 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A shorter key is a placeholder, and may well be a word in a reply.
const SHORTEST_SECRET: usize = 8;

/// Where replies are kept, each under the whole of its request.
pub trait Replies: Sync {
    fn get(&self, request: [&str; 3]) -> Option<Value>;
    fn put(&self, request: [&str; 3], reply: &Value) -> Result<()>;
}

/// What the user lets one stage do.
pub struct RequestContext<'a> {
    pub allowed_hosts: &'a [String],
    pub is_offline: bool,
    pub replies: &'a dyn Replies,
    /// The new replies that the stage has asked for so far.
    pub asked: &'a AtomicUsize,
    pub report: Report<'a>,
}

/// Hears how many replies there are of how many, and of any trouble.
type Report<'a> = Box<dyn Fn(usize, usize, &str) + Sync + 'a>;

pub struct Route {
    pub path: &'static str,
    /// A JSON pointer to what every real reply has.
    pub essential: &'static str,
    /// A field, and the name to send it under if the server asks for that.
    pub alias: Option<[&'static str; 2]>,
}

/// One reply for each of `bodies`.
pub fn post_all(
    endpoint: &Endpoint,
    route: &Route,
    bodies: &[Value],
    access: &RequestContext,
) -> Result<Vec<Value>> {
    let mut distinct = IndexSet::new();
    let places = Vec::from_iter(bodies.iter().map(|body| distinct.insert_full(body.to_string()).0));
    let request = |index: usize| [endpoint.id.as_str(), route.path, &distinct[index]];
    let mut replies = Vec::from_iter((0..distinct.len()).map(|at| access.replies.get(request(at))));
    let mut missing = Vec::from_iter((0..distinct.len()).filter(|&at| replies[at].is_none()));

    if !missing.is_empty() {
        let sender = Sender::new(endpoint, route, access)?;
        let (total, wanted) = (distinct.len(), missing.len());
        let most = endpoint.connection.max_requests.unwrap_or(usize::MAX);
        missing.truncate(most.saturating_sub(access.asked.load(Relaxed)));
        access.asked.fetch_add(missing.len(), Relaxed);
        let done = AtomicUsize::new(total - wanted);
        let fetch = |&index: &usize| -> Result<(usize, Value)> {
            let tell = |trouble: &str| (access.report)(done.load(Relaxed), total, trouble);
            let reply = sender.send(&distinct[index], &tell).with_context(|| {
                let first = places.iter().position(|&place| place == index).unwrap_or(0);
                format!("request {} of {} to {}", first + 1, bodies.len(), sender.label())
            })?;
            access.replies.put(request(index), &reply)?;
            done.fetch_add(1, Relaxed);
            tell("");
            Ok((index, reply))
        };
        // A pool of its own, since these threads only wait.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(endpoint.connection.concurrency);
        let fetched: Result<Vec<_>> =
            pool.build()?.install(|| missing.iter().par_bridge().map(fetch).collect());
        fetched?.into_iter().for_each(|(index, reply)| replies[index] = Some(reply));
        ensure!(
            missing.len() == wanted,
            "`max_requests` is {most}, and that leaves {} to send; \
             the replies so far are kept, so raise it or run again",
            counted(wanted - missing.len(), "request")
        );
    }
    places.into_iter().map(|place| replies[place].clone().context("a reply is missing")).collect()
}

struct Sender<'a> {
    client: Client,
    url: Url,
    key: Option<String>,
    endpoint: &'a Endpoint,
    route: &'a Route,
    uses_alias: AtomicBool,
}

struct Fault {
    message: String,
    may_pass: bool,
    /// How long the server asked to be left alone.
    wait: Option<Duration>,
}

impl Fault {
    fn passing(error: impl Into<anyhow::Error>) -> Self {
        Self { message: format!("{:#}", error.into()), may_pass: true, wait: None }
    }
}

impl<'a> Sender<'a> {
    fn new(endpoint: &'a Endpoint, route: &'a Route, access: &RequestContext) -> Result<Self> {
        let key = endpoint.admit(access.allowed_hosts, access.is_offline)?;
        // A redirect would take the rows to a host that nobody allowed.
        let client = http::client().redirect(redirect::Policy::none());
        let client = if endpoint.is_loopback() { client.no_proxy() } else { client }.build()?;
        let mut url = endpoint.url.clone();
        let base = url.path().trim_end_matches('/').trim_end_matches(route.path);
        url.set_path(&format!("{base}{}", route.path));
        Ok(Self { client, url, key, endpoint, route, uses_alias: AtomicBool::new(false) })
    }

    fn label(&self) -> String {
        http::without_secrets(self.url.as_str())
    }

    fn send(&self, body: &str, tell: &dyn Fn(&str)) -> Result<Value> {
        let mut retried = 0;
        loop {
            let alias = self.route.alias.filter(|_| self.uses_alias.load(Relaxed));
            let fault = match self.attempt(renamed(body, alias)?) {
                Ok(reply) => return Ok(reply),
                Err(fault) => fault,
            };
            if alias.is_none()
                && self.route.alias.is_some_and(|[_, new]| fault.message.contains(new))
            {
                self.uses_alias.store(true, Relaxed);
                continue;
            }
            let wait = fault.wait.unwrap_or_else(|| backoff(retried, body));
            ensure!(fault.may_pass, "{}", fault.message);
            ensure!(
                wait <= LONGEST_WAIT,
                "{}, and asks for a wait of {} minutes; run again then",
                fault.message,
                wait.as_secs() / 60
            );
            ensure!(
                retried < self.endpoint.connection.retries,
                "{} (tried {}; the replies so far are kept)",
                fault.message,
                counted(retried as usize + 1, "time")
            );
            tell(&format!("trying again: {}", fault.message));
            std::thread::sleep(wait);
            retried += 1;
        }
    }

    fn attempt(&self, body: String) -> Result<Value, Fault> {
        let timeout = self.endpoint.connection.timeout;
        let request = self.client.post(self.url.clone()).timeout(Duration::from_secs_f64(timeout));
        let request = self.key.iter().fold(request, |request, key| request.bearer_auth(key));
        let reply = request.header(CONTENT_TYPE, "application/json").body(body).send();
        let reply = reply.map_err(|error| {
            Fault::passing(match error.without_url() {
                error if error.is_connect() => anyhow::Error::from(error).chain().last().map_or(
                    anyhow!("no connection"),
                    |cause| {
                        anyhow!("no connection: {cause}; check `url`, and that the server runs")
                    },
                ),
                error if error.is_timeout() => anyhow!("no reply in {timeout} s; raise `timeout`"),
                error => error.into(),
            })
        })?;
        let (status, wait, mut bytes) = (reply.status(), asked_wait(reply.headers()), vec![]);
        reply.take(MOST_REPLY_BYTES + 1).read_to_end(&mut bytes).map_err(Fault::passing)?;
        if bytes.len() as u64 > MOST_REPLY_BYTES {
            let message = format!("the reply is over {} MB", MOST_REPLY_BYTES >> 20);
            return Err(Fault { message, may_pass: false, wait });
        }
        // Some servers quote the key back.
        let secret = self.key.iter().filter(|key| key.len() >= SHORTEST_SECRET);
        let text = secret.fold(String::from_utf8_lossy(&bytes).into_owned(), |text, key| {
            text.replace(key, "[key]").replace(&key.replace('/', "\\/"), "[key]")
        });
        let json: Value = serde_json::from_str(&text).unwrap_or_default();
        if status.is_success() && json.pointer(self.route.essential).is_some_and(|v| !v.is_null()) {
            return Ok(json);
        }
        let said = ["/error/message", "/detail/error", "/error", "/detail", "/message"]
            .into_iter()
            .find_map(|pointer| json.pointer(pointer)?.as_str())
            .unwrap_or(&text);
        let is_spent = ["code", "type"].iter().any(|at| json["error"][at] == "insufficient_quota");
        let message =
            format!("the server answered {}: {}", status.as_u16(), shorten(said.trim(), 300));
        Err(Fault {
            message: message.trim_end_matches([':', ' ', '.']).to_owned() + &self.advice(status),
            may_pass: !is_spent && (status.is_success() || super::http::may_pass(status)),
            wait,
        })
    }

    fn advice(&self, status: StatusCode) -> String {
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

fn renamed(body: &str, alias: Option<[&str; 2]>) -> Result<String> {
    let Some([old, new]) = alias else { return Ok(body.to_owned()) };
    let mut body: serde_json::Map<String, Value> = serde_json::from_str(body)?;
    let value = body.remove(old);
    body.extend(value.map(|value| (new.to_owned(), value)));
    Ok(Value::from(body).to_string())
}

fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |name: &str, unit: f64| {
        Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok()
    };
    seconds("retry-after-ms", 1e-3).or(seconds("retry-after", 1.0)).or_else(|| {
        let date = httpdate::parse_http_date(header("retry-after")?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// Half a second, doubling up to eight. Each request takes off its own bit, so they do not come back together.
fn backoff(retried: u32, body: &str) -> Duration {
    let jitter = Seed::new(retried.into()).derive(body).bits() as f64 / u64::MAX as f64;
    Duration::from_millis(500 << retried.min(4)).mul_f64(1.0 - jitter / 4.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_what_the_server_asks_for_or_else_doubles() {
        let wait = |headers: &[(&str, &str)]| {
            let parsed =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            asked_wait(&parsed.collect()).map(|wait| wait.as_millis())
        };
        assert_eq!(wait(&[("retry-after", "2"), ("retry-after-ms", "250")]), Some(250));
        assert_eq!(wait(&[("retry-after", "1.5")]), Some(1500));
        assert_eq!(wait(&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")]), Some(0));
        assert!(wait(&[("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")]) > Some(1 << 30));
        assert_eq!([wait(&[("retry-after", "-1")]), wait(&[("retry-after", "soon")])], [None; 2]);
        for (retried, most) in [(0, 500), (1, 1000), (4, 8000), (99, 8000)] {
            assert!((most * 3 / 4..=most).contains(&backoff(retried, "{}").as_millis()));
        }
    }
}
