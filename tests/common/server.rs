//! A scripted JSON service on loopback.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tiny_http::{Header, Response};

#[derive(Clone)]
pub struct Heard {
    pub path: String,
    pub key: Option<String>,
    pub body: Value,
    pub at: Instant,
}

#[derive(Clone)]
pub struct Reply {
    status: u16,
    body: String,
    headers: Vec<(&'static str, String)>,
    delay: Duration,
}

pub struct Server {
    pub url: String,
    heard: Arc<Mutex<Vec<Heard>>>,
}

impl Heard {
    pub fn prompt(&self) -> &str {
        self.body["messages"][0]["content"].as_str().unwrap()
    }
}

impl Reply {
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self { status, body: body.to_string(), headers: vec![], delay: Duration::ZERO }
    }

    pub fn message(message: Value, finish_reason: Value) -> Self {
        Self::new(200, json!({"choices": [{"message": message, "finish_reason": finish_reason}]}))
    }

    pub fn saying(content: &str) -> Self {
        Self::message(json!({"content": content}), json!("stop"))
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

impl Server {
    /// `script` is given each request, and how many came before it.
    pub fn new(script: impl Fn(&Heard, usize) -> Reply + Send + 'static) -> Self {
        let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
        let this = Self { url: format!("http://{}", server.server_addr()), heard: Arc::default() };
        let log = this.heard.clone();
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let key = request.headers().iter().find(|one| one.field.equiv("authorization"));
                let heard = Heard {
                    path: request.url().to_owned(),
                    key: key.map(|header| header.value.to_string()),
                    body: serde_json::from_reader(request.as_reader()).unwrap_or_default(),
                    at: Instant::now(),
                };
                let mut log = log.lock().unwrap();
                let reply = script(&heard, log.len());
                log.push(heard);
                std::thread::spawn(move || {
                    std::thread::sleep(reply.delay);
                    let mut response =
                        Response::from_string(reply.body).with_status_code(reply.status);
                    for (name, value) in reply.headers {
                        response.add_header(Header::from_bytes(name, value).unwrap());
                    }
                    drop(request.respond(response));
                });
            }
        });
        this
    }

    /// Gives `replies` in turn, and then the last one for ever.
    pub fn replying(replies: Vec<Reply>) -> Self {
        Self::new(move |_, turn| replies[turn.min(replies.len() - 1)].clone())
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.heard.lock().unwrap().clone()
    }

    pub fn wait_for(&self, requests: usize) {
        let start = Instant::now();
        while self.heard().len() < requests {
            assert!(start.elapsed().as_secs() < 60, "request {requests} never came");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
