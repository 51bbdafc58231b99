//! Sends batches of JSON requests to paid APIs. Every reply is cached, so none is paid for twice.

mod retry_delay;
mod sender;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use rayon::prelude::*;
use serde_json::Value;

use self::sender::RequestSender;
use super::endpoint::Endpoint;
use crate::text::counted;

/// A store of replies. A request is identified by its endpoint's id, its route's path and its body.
pub trait ReplyCache: Sync {
    fn get(&self, request: [&str; 3]) -> Option<Value>;
    fn put(&self, request: [&str; 3], reply: &Value) -> Result<()>;
}

/// What one stage's requests share: the user's permissions, the reply cache and the progress display.
pub struct RequestContext<'a> {
    pub allowed_hosts: &'a [String],
    pub is_offline: bool,
    pub reply_cache: &'a dyn ReplyCache,
    /// How many uncached requests the stage has made so far, which `max_requests` limits.
    pub requests_sent: &'a AtomicUsize,
    pub on_progress: RequestProgressFn<'a>,
}

/// A callback that is given the replies so far, the total, and a message about a retry or else "".
type RequestProgressFn<'a> = Box<dyn Fn(usize, usize, &str) + Sync + 'a>;

/// One route of an API, such as `/chat/completions`.
pub struct ApiRoute {
    pub path: &'static str,
    /// A JSON pointer to a value that every valid reply has.
    pub required_pointer: &'static str,
    pub field_alias: Option<FieldAlias>,
}

/// A request field that is sent as `alias` once an error from the server has mentioned that name.
#[derive(Clone, Copy)]
pub struct FieldAlias {
    pub name: &'static str,
    pub alias: &'static str,
}

/// Returns one reply for each of `bodies`, in order. Equal bodies are sent once, and cached ones are
/// not sent at all.
pub fn post_all(
    endpoint: &Endpoint,
    route: &ApiRoute,
    bodies: &[Value],
    context: &RequestContext,
) -> Result<Vec<Value>> {
    // `distinct_indices` maps `bodies` to `distinct`. Every other index below is into `distinct`.
    let mut distinct = IndexSet::new();
    let distinct_indices: Vec<usize> =
        bodies.iter().map(|body| distinct.insert_full(body.to_string()).0).collect();
    let total = distinct.len();
    let cache_key = |index: usize| [endpoint.id.as_str(), route.path, &distinct[index]];
    let mut replies: Vec<Option<Value>> =
        (0..total).map(|index| context.reply_cache.get(cache_key(index))).collect();
    let missing: Vec<usize> = (0..total).filter(|&index| replies[index].is_none()).collect();

    if !missing.is_empty() {
        let sender = RequestSender::new(endpoint, route, context)?;
        let max_requests = endpoint.connection.max_requests.unwrap_or(usize::MAX);
        let budget = max_requests.saturating_sub(context.requests_sent.load(Relaxed));
        let (to_send, over_budget) = missing.split_at(budget.min(missing.len()));
        context.requests_sent.fetch_add(to_send.len(), Relaxed);

        let done = AtomicUsize::new(total - missing.len());
        let report = |message: &str| (context.on_progress)(done.load(Relaxed), total, message);
        let fetch = |&index: &usize| -> Result<(usize, Value)> {
            let reply = sender.send(&distinct[index], &report).with_context(|| {
                let first = distinct_indices.iter().position(|&other| other == index).unwrap_or(0);
                format!("request {} of {} to {}", first + 1, bodies.len(), sender.display_url())
            })?;
            context.reply_cache.put(cache_key(index), &reply)?;
            done.fetch_add(1, Relaxed);
            report("");
            Ok((index, reply))
        };
        // These threads only wait, so they get a pool apart from the one that computes.
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(endpoint.connection.concurrency).build()?;
        let fetched: Result<Vec<_>> =
            pool.install(|| to_send.iter().par_bridge().map(fetch).collect());
        for (index, reply) in fetched? {
            replies[index] = Some(reply);
        }
        ensure!(
            over_budget.is_empty(),
            "`max_requests` is {max_requests}, and that leaves {} to send; \
             the replies so far are kept, so raise it or run again",
            counted(over_budget.len(), "request")
        );
    }
    distinct_indices
        .into_iter()
        .map(|index| replies[index].clone().context("a reply is missing"))
        .collect()
}
