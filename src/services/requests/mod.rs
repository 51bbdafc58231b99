//! Sends batches of JSON requests to paid APIs. Every reply is cached, so none is paid for twice.

mod sender;
mod tally;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexSet;
use rayon::prelude::*;
use serde_json::Value;

use self::sender::RequestSender;
pub use self::tally::RequestTally;
use super::endpoint::Endpoint;
use crate::text::counted;

// A stored reply has these fields beside the server's own.
const ADDRESS_FIELD: &str = "tunegraph_address";
const DROPPED_FIELD: &str = "tunegraph_dropped";

/// A server's reply, or why it gave none to this request, although it may answer others.
pub type Reply = Result<Value, String>;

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
    pub tally: &'a Mutex<RequestTally>,
    pub on_progress: RequestProgressFn<'a>,
    /// A callback that tells the user of a long wait.
    pub on_wait: Box<dyn Fn(&str) + Sync + 'a>,
}

impl RequestContext<'_> {
    fn tally(&self) -> MutexGuard<'_, RequestTally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A callback that is given the replies so far, the total, and a message about a retry or else "".
type RequestProgressFn<'a> = Box<dyn Fn(usize, usize, &str) + Sync + 'a>;

/// One route of an API, such as `/chat/completions`.
pub struct ApiRoute {
    pub path: &'static str,
    /// A JSON pointer to a value that every valid reply has.
    pub required_pointer: &'static str,
    /// Returns why a reply that looks valid is not, if the server says that it broke off.
    pub fault_in: fn(&Value) -> Option<String>,
    pub field_alias: Option<FieldAlias>,
    /// The fields that are left out once the server has said that it does not take them, each with
    /// the value that means no effect, as JSON.
    pub optional_fields: &'static [(&'static str, &'static str)],
}

/// A request field that is sent as `alias` once an error from the server has mentioned that name.
#[derive(Clone, Copy)]
pub struct FieldAlias {
    pub name: &'static str,
    pub alias: &'static str,
}

/// Returns one reply for each of `bodies`, in order. Equal bodies are sent once, and cached ones are
/// not sent at all. It fails if the stage has had no request answered.
pub fn post_all(
    endpoint: &Endpoint,
    route: &ApiRoute,
    bodies: &[Value],
    context: &RequestContext,
) -> Result<Vec<Reply>> {
    // `distinct_indices` maps `bodies` to `distinct`. Every other index below is into `distinct`.
    let mut distinct = IndexSet::new();
    let distinct_indices: Vec<usize> =
        bodies.iter().map(|body| distinct.insert_full(body.to_string()).0).collect();
    let total = distinct.len();
    let cache_key = |index: usize| [endpoint.id.as_str(), route.path, &distinct[index]];
    // A cache from an earlier release may hold replies with faults, and those are asked for again.
    let cached = |index| {
        context.reply_cache.get(cache_key(index)).filter(|reply| (route.fault_in)(reply).is_none())
    };
    let mut replies: Vec<Option<Reply>> = (0..total).map(|index| cached(index).map(Ok)).collect();
    let missing: Vec<usize> = (0..total).filter(|&index| replies[index].is_none()).collect();
    let address = endpoint.address_hash();

    let mut first_failure = None;
    if !missing.is_empty() {
        let sender = RequestSender::new(endpoint, route, context)?;
        let max_requests = endpoint.connection.max_requests.unwrap_or(usize::MAX);
        let budget = max_requests.saturating_sub(context.tally().sent);
        let (to_send, over_budget) = missing.split_at(budget.min(missing.len()));
        context.tally().sent += to_send.len();

        let done = AtomicUsize::new(total - missing.len());
        let report = |message: &str| (context.on_progress)(done.load(Relaxed), total, message);
        let describe = |index: usize| {
            let first = distinct_indices.iter().position(|&other| other == index).unwrap_or(0);
            format!("request {} of {} to {}", first + 1, bodies.len(), sender.display_url())
        };
        let fetch = |&index: &usize| -> Result<(usize, Reply)> {
            let mut reply =
                sender.send(&distinct[index], &report).with_context(|| describe(index))?;
            if let Ok(reply) = &mut reply {
                reply[ADDRESS_FIELD] = address.clone().into();
                context.reply_cache.put(cache_key(index), reply)?;
            }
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
        first_failure = missing.iter().find_map(|&index| {
            let reason = replies[index].as_ref()?.as_ref().err()?;
            Some(format!("{}: {reason}", describe(index)))
        });
    }

    let mut tally = context.tally();
    replies.iter().flatten().for_each(|reply| count_reply(&mut tally, reply, address.as_deref()));
    if let Some(failure) = first_failure.filter(|_| tally.answered == 0) {
        bail!("no request was answered; {failure}");
    }
    distinct_indices
        .into_iter()
        .map(|index| replies[index].clone().context("a reply is missing"))
        .collect()
}

/// `address` is the `Endpoint::address_hash` of the server that the stage asks now.
fn count_reply(tally: &mut RequestTally, reply: &Reply, address: Option<&str>) {
    let Ok(reply) = reply else {
        tally.failed += 1;
        return;
    };
    tally.answered += 1;
    let addresses = reply[ADDRESS_FIELD].as_str().zip(address);
    tally.from_other_url += usize::from(addresses.is_some_and(|(stored, now)| stored != now));
    let dropped = reply[DROPPED_FIELD].as_array().into_iter().flatten().filter_map(Value::as_str);
    tally.dropped_fields.extend(dropped.map(str::to_owned));
}
