//! Accepts connections, checks each request's key and size, and routes it.
//!
//! When a client leaves, hyper drops the future or the body that answers it. That ends its sequences.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::Server;
use super::error::ApiError;
use super::reply::Reply;
use super::request::{ApiRequest, Route};
use super::response::{ResponseWriter, model_json};
use crate::table::Row;

/// The route that describes one model, whose name follows.
const MODEL_ROUTE: &str = "/v1/models/";
const MAX_BODY_BYTES: usize = 4 << 20;
/// A client has this long to send the head of a request, and as long again for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

type HttpResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub fn accept_connections(listener: std::net::TcpListener, server: Server) -> anyhow::Result<()> {
    let server = Arc::new(server);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(2)
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // The process has too many open files, until some connections close.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let _ = socket.set_nodelay(true);
            let server = server.clone();
            let service = service_fn(move |request| respond(server.clone(), request));
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
            tokio::spawn(builder.serve_connection(TokioIo::new(socket), service));
        }
    })
}

async fn respond(
    server: Arc<Server>,
    request: Request<Incoming>,
) -> Result<HttpResponse, Infallible> {
    Ok(route(server, request).await.unwrap_or_else(|error| {
        let mut response = json_response(&error.to_json());
        *response.status_mut() = error.status;
        if error.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        response
    }))
}

async fn route(server: Arc<Server>, request: Request<Incoming>) -> Result<HttpResponse, ApiError> {
    let (head, body) = request.into_parts();
    let path = head.uri.path().trim_end_matches('/');
    if path == "/health" {
        return Ok(json_response(&json!({"status": "ok"})));
    }
    check_key(&server, head.headers.get(AUTHORIZATION))?;
    match (&head.method, path) {
        (&Method::POST, "/v1/chat/completions") => complete(server, Route::Chat, body).await,
        (&Method::POST, "/v1/completions") => complete(server, Route::Completions, body).await,
        (&Method::GET, "/v1/models") => {
            let models: Vec<Value> = server.served.keys().map(|name| model_json(name)).collect();
            Ok(json_response(&json!({"object": "list", "data": models})))
        }
        (&Method::GET, _) if path.starts_with(MODEL_ROUTE) => {
            let name = &path[MODEL_ROUTE.len()..];
            let (_, name, _) = server.find(Some(&name.replace("%40", "@").replace("%3D", "=")))?;
            Ok(json_response(&model_json(name)))
        }
        (method, _) => {
            let is_known =
                ["/v1/chat/completions", "/v1/completions", "/v1/models"].contains(&path);
            Err(ApiError::new(
                if is_known { StatusCode::METHOD_NOT_ALLOWED } else { StatusCode::NOT_FOUND },
                format!(
                    "there is no {method} {path}; the routes are GET /v1/models, POST \
                     /v1/chat/completions and POST /v1/completions"
                ),
            ))
        }
    }
}

fn check_key(server: &Server, header: Option<&HeaderValue>) -> Result<(), ApiError> {
    let given = header.and_then(|header| header.as_bytes().strip_prefix(b"Bearer "));
    // Hashes are compared in constant time.
    if server
        .api_key
        .as_ref()
        .is_some_and(|key| given.map(blake3::hash) != Some(blake3::hash(key.as_bytes())))
    {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"));
    }
    Ok(())
}

async fn complete(
    server: Arc<Server>,
    route: Route,
    body: Incoming,
) -> Result<HttpResponse, ApiError> {
    let permit = server.request_permits.clone().try_acquire_owned().map_err(|_| {
        let message = "the queue is full; try again shortly, or raise --max-requests";
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    })?;
    let bytes = tokio::time::timeout(READ_TIMEOUT, read_body(body)).await.map_err(|_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
    })??;
    // Tokenizing a long prompt must not hold up the other connections.
    let start = move || {
        let fields: Row = serde_json::from_slice(&bytes).map_err(|error| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {error}"),
            )
        })?;
        let request = ApiRequest::new(route, fields)?;
        let (index, name, served) = server.find(request.model.as_deref())?;
        let reply = Reply::start(&server.queue, index, served, &request, permit)?;
        Ok::<_, ApiError>((ResponseWriter::new(&request, name), reply, request.stream))
    };
    let (writer, mut reply, is_streamed) =
        tokio::task::spawn_blocking(start).await.map_err(ApiError::internal)??;
    if is_streamed {
        return Ok(stream_response(writer, reply));
    }
    let mut deltas = vec![];
    while let Some(delta) = reply.next().await? {
        deltas.push(delta);
    }
    Ok(json_response(&writer.whole(deltas, &reply)))
}

/// A body that is too large is still read to its end, so that the client gets to see the error.
async fn read_body(mut body: Incoming) -> Result<Vec<u8>, ApiError> {
    let mut bytes = vec![];
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        if let Some(data) = frame.data_ref().filter(|_| bytes.len() <= MAX_BODY_BYTES) {
            bytes.extend_from_slice(data);
        }
    }
    if bytes.len() > MAX_BODY_BYTES {
        let message = format!("the request is over {} MB", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(bytes)
}

fn json_response(json: &Value) -> HttpResponse {
    let mut response = Response::new(Full::from(json.to_string()).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Returns the reply as server-sent events.
fn stream_response(writer: ResponseWriter, reply: Reply) -> HttpResponse {
    let events = stream::unfold(Some((writer, reply)), async |state| {
        let (mut writer, mut reply) = state?;
        let (json, is_last) = match reply.next().await {
            Ok(Some(delta)) => (Some(writer.chunk(delta, &reply)), false),
            Ok(None) => (writer.usage_chunk(&reply), true),
            Err(error) => (Some(error.to_json()), true),
        };
        let lines = json
            .map(|json| json.to_string())
            .into_iter()
            .chain(is_last.then(|| "[DONE]".to_owned()));
        let text: String = lines.map(|line| format!("data: {line}\n\n")).collect();
        Some((Ok(Frame::data(Bytes::from(text))), (!is_last).then_some((writer, reply))))
    });
    let mut response = Response::new(StreamBody::new(events).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}
