//! Serves models and QA systems over OpenAI's API.
//!
//! `http` accepts connections and routes requests. `request` reads a request, `worker` generates its
//! tokens on the threads that compute, `reply` collects them, and `response` writes them as JSON.

mod error;
mod http;
mod reply;
mod request;
mod response;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use hyper::StatusCode;
use indexmap::IndexMap;
use tokio::sync::{Semaphore, oneshot};

use self::error::ApiError;
use self::worker::QueuedSequence;
use crate::model::Model;
use crate::ops::QaAnswer;
use crate::text::quoted;

/// What answers under one name.
pub enum Served {
    Model(Arc<Model>),
    /// Whoever holds the receiver answers the questions.
    QaSystem(mpsc::Sender<Question>),
}

/// A question for a QA system, and where its answer goes.
pub struct Question {
    pub text: String,
    pub answer: oneshot::Sender<Result<QaAnswer>>,
}

pub struct ServerSettings {
    /// The key that every request must carry.
    pub api_key: Option<String>,
    /// The most requests that may be running or waiting.
    pub max_requests: usize,
}

/// What all connections share.
struct Server {
    served: IndexMap<String, Served>,
    api_key: Option<String>,
    request_permits: Arc<Semaphore>,
    queue: mpsc::Sender<QueuedSequence>,
}

impl Server {
    /// Returns the index, the name and the thing that `name` stands for. A lone one needs no name.
    fn find(&self, name: Option<&str>) -> Result<(usize, &String, &Served), ApiError> {
        let only = self.served.keys().next().filter(|_| self.served.len() == 1);
        let found = name.or(only.map(String::as_str)).and_then(|name| self.served.get_full(name));
        found.ok_or_else(|| {
            let message = format!("`model` must be one of {}", quoted(self.served.keys()));
            let mut error = ApiError::invalid("model", message).with_code("model_not_found");
            error.status = StatusCode::NOT_FOUND;
            error
        })
    }
}

/// Answers requests until the process ends. The models run on this thread, and on its rayon pool.
pub fn serve(
    listener: TcpListener,
    served: IndexMap<String, Served>,
    settings: ServerSettings,
) -> Result<()> {
    let models: Vec<Option<Arc<Model>>> = (served.values())
        .map(|served| match served {
            Served::Model(model) => Some(model.clone()),
            Served::QaSystem(_) => None,
        })
        .collect();
    let (queue, queued) = mpsc::channel();
    let request_permits =
        Arc::new(Semaphore::new(settings.max_requests.min(Semaphore::MAX_PERMITS)));
    let server = Server { served, api_key: settings.api_key, request_permits, queue };
    let connections = std::thread::spawn(move || http::accept_connections(listener, server));
    worker::generate(&models, &queued);
    connections.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
