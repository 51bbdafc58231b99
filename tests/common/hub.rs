//! A hub on loopback, with the routes, headers and refusals of the real one.
//!
//! It serves the same files as every repository. Those of `owner/gated` need `TOKEN`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";
pub const TOKEN: &str = "hf_dummy";
/// A file of this size or more is in Git LFS, and is served from another address.
const LFS_BYTES: usize = 10_000;

/// What goes wrong with one download of a file in Git LFS.
pub enum Fault {
    /// The rate limit is reset in this many seconds.
    RateLimit(u64),
    /// The connection breaks at 90%.
    Break,
    /// The reply ends at 90%, and has no length that would show it.
    EndEarly,
    /// The second half comes only once `Hub::release` is called.
    Stall,
}

#[derive(Default)]
struct State {
    faults: VecDeque<Fault>,
    /// The first byte of each download of a file in Git LFS.
    downloads: Vec<usize>,
    is_released: bool,
}

#[derive(Clone)]
pub struct Hub {
    pub url: String,
    files: Arc<BTreeMap<String, Vec<u8>>>,
    state: Arc<Mutex<State>>,
}

/// Returns the name of the blob that holds `bytes`.
pub fn blob_name(bytes: &[u8]) -> String {
    let hash = if bytes.len() >= LFS_BYTES {
        digest(&SHA256, bytes)
    } else {
        let header = format!("blob {}\0", bytes.len());
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[header.as_bytes(), bytes].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Hub {
    pub fn new(files: &[(&str, &[u8])], faults: impl IntoIterator<Item = Fault>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            files: Arc::new(
                files.iter().map(|(name, bytes)| (name.to_string(), bytes.to_vec())).collect(),
            ),
            state: Arc::new(Mutex::new(State {
                faults: faults.into_iter().collect(),
                ..State::default()
            })),
        };
        let served = hub.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let hub = served.clone();
                std::thread::spawn(move || hub.answer(stream.unwrap()));
            }
        });
        hub
    }

    pub fn downloads(&self) -> Vec<usize> {
        self.state.lock().unwrap().downloads.clone()
    }

    pub fn release(&self) {
        self.state.lock().unwrap().is_released = true;
    }

    fn answer(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let header = |name: &str| {
            let mut headers = head.iter().filter_map(|line| line.split_once(": "));
            headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else {
            return Ok(());
        };
        let is_barred = path.contains("owner/gated")
            && header("authorization") != Some(&format!("Bearer {TOKEN}"));
        let mut reply = |status: u16, headers: &str, body: &[u8]| {
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
                body.len()
            )?;
            stream.write_all(if head[0].starts_with("HEAD") { &[] } else { body })
        };
        let mut parts = path
            .trim_start_matches("/api")
            .split('/')
            .skip_while(|part| !["revision", "tree", "resolve", "lfs"].contains(part));
        let (route, revision) = (parts.next(), parts.next().unwrap_or_default());
        let file = self.files.get(&Vec::from_iter(parts).join("/"));
        match (route, file) {
            (Some("revision"), _)
                if ["main", "refs%2Fconvert%2Fparquet", COMMIT].contains(&revision) =>
            {
                let siblings =
                    Vec::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
                reply(
                    200,
                    "",
                    json!({"id": "owner/set", "sha": COMMIT, "siblings": siblings})
                        .to_string()
                        .as_bytes(),
                )
            }
            (Some("tree"), _) => reply(200, "", self.listing(is_barred).as_bytes()),
            (Some("resolve"), _) if is_barred => reply(401, "x-error-code: GatedRepo\r\n", b""),
            (Some("resolve"), Some(bytes)) if bytes.len() < LFS_BYTES => reply(
                200,
                &format!("x-repo-commit: {COMMIT}\r\netag: \"{}\"\r\n", blob_name(bytes)),
                bytes,
            ),
            (Some("resolve"), Some(bytes)) => {
                let (blob, size) = (blob_name(bytes), bytes.len());
                let location = format!("{}/lfs/{blob}", self.url);
                let linked = format!("x-linked-etag: \"{blob}\"\r\nx-linked-size: {size}\r\n");
                reply(
                    302,
                    &format!("x-repo-commit: {COMMIT}\r\n{linked}location: {location}\r\n"),
                    b"",
                )
            }
            (Some("lfs"), _) => {
                let bytes = self.files.values().find(|bytes| blob_name(bytes) == revision).unwrap();
                if head[0].starts_with("HEAD") {
                    return reply(
                        200,
                        &format!("x-repo-commit: {COMMIT}\r\netag: \"{revision}\"\r\n"),
                        bytes,
                    );
                }
                let range =
                    header("range").map(|range| range["bytes=".len()..].trim_end_matches('-'));
                self.send_large(stream, bytes, range.map_or(0, |start| start.parse().unwrap()))
            }
            _ => reply(404, "x-error-code: EntryNotFound\r\n", b""),
        }
    }

    fn listing(&self, is_barred: bool) -> String {
        let entries = self.files.iter().map(|(name, bytes)| {
            let mut entry =
                json!({"type": "file", "path": name, "size": bytes.len(), "oid": blob_name(bytes)});
            if bytes.len() >= LFS_BYTES {
                let oid = if is_barred { "*".repeat(64) } else { blob_name(bytes) };
                entry["lfs"] = json!({"oid": oid, "size": bytes.len(), "pointerSize": 130});
                entry["oid"] = blob_name(name.as_bytes()).into();
            }
            entry
        });
        json!(Vec::from_iter(entries)).to_string()
    }

    fn send_large(&self, mut stream: TcpStream, bytes: &[u8], start: usize) -> std::io::Result<()> {
        let fault = {
            let mut state = self.state.lock().unwrap();
            state.downloads.push(start);
            state.faults.pop_front()
        };
        let (size, rest) = (bytes.len(), &bytes[start..]);
        let head = match fault {
            Some(Fault::RateLimit(seconds)) => {
                format!("429 X\r\nratelimit: \"resolvers\";r=0;t={seconds}")
            }
            Some(Fault::EndEarly) => "200 X".to_owned(),
            _ if start == 0 => format!("200 X\r\ncontent-length: {size}"),
            _ => format!(
                "206 X\r\ncontent-range: bytes {start}-{}/{size}\r\ncontent-length: {}",
                size - 1,
                rest.len()
            ),
        };
        write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n")?;
        match fault {
            Some(Fault::RateLimit(_)) => Ok(()),
            Some(Fault::Break | Fault::EndEarly) => stream.write_all(&rest[..rest.len() * 9 / 10]),
            Some(Fault::Stall) => {
                stream.write_all(&rest[..rest.len() / 2])?;
                while !self.state.lock().unwrap().is_released {
                    std::thread::sleep(Duration::from_millis(10));
                }
                stream.write_all(&rest[rest.len() / 2..])
            }
            None => stream.write_all(rest),
        }
    }
}
