//! Downloads, with retries. No connection is set up until one is needed.

use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::StatusCode;
use reqwest::blocking::{Client, ClientBuilder, Response};

const ATTEMPTS: u32 = 4;
/// How long a server may stay silent.
const PATIENCE: Duration = Duration::from_secs(120);

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| client().build());

pub fn set_up_tls() {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "the other provider needs CMake and minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub fn client() -> ClientBuilder {
    set_up_tls();
    let agent = concat!("tunegraph/", env!("CARGO_PKG_VERSION"));
    Client::builder().user_agent(agent).connect_timeout(Duration::from_secs(20)).timeout(PATIENCE)
}

/// Hears of the bytes received so far, and of the total if the server gave one.
pub type Watcher<'a> = &'a dyn Fn(u64, Option<u64>);

/// A reply that was not a success.
#[derive(Debug)]
pub struct Refusal(pub StatusCode);

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the server answered {}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// Gets `url` and hands the reply to `read`, trying again if either fails in a way that may pass.
/// reqwest drops the token when it is redirected to another host.
pub fn get<T>(
    url: &str,
    token: Option<&str>,
    mut read: impl FnMut(Response) -> Result<T>,
) -> Result<T> {
    let client = CLIENT.as_ref().map_err(|error| anyhow!("HTTPS could not be set up: {error}"))?;
    let mut attempt = 1;
    loop {
        let request =
            token.into_iter().fold(client.get(url), |request, token| request.bearer_auth(token));
        let result =
            request.send().map_err(|error| error.without_url().into()).and_then(
                |reply| match reply.status() {
                    status if status.is_success() => read(reply),
                    status => Err(Refusal(status).into()),
                },
            );
        let is_final = |error: &anyhow::Error| match error.downcast_ref() {
            Some(Refusal(status)) => !may_pass(*status),
            None => error.downcast_ref().is_some_and(reqwest::Error::is_builder),
        };
        match result {
            Err(error) if attempt < ATTEMPTS && !is_final(&error) => {
                std::thread::sleep(Duration::from_millis(125 << attempt))
            }
            result => {
                return result.with_context(|| format!("could not get {}", without_secrets(url)));
            }
        }
        attempt += 1;
    }
}

/// Whether a refusal is worth another try.
pub fn may_pass(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 409 | 429 | 500..)
}

/// `path` appears only once it is whole.
pub fn download(url: &str, token: Option<&str>, path: &Path, watcher: Watcher) -> Result<()> {
    let folder = path.parent().context("a download needs a folder")?;
    fs_err::create_dir_all(folder)?;
    let mut file = crate::atomic_file::beside(path)?;
    get(url, token, |mut reply| {
        file.as_file().set_len(0)?;
        file.rewind()?;
        let (total, mut received, mut buffer) = (reply.content_length(), 0, vec![0; 1 << 18]);
        loop {
            let count = reply.read(&mut buffer).context("the download was cut short")?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count])?;
            received += count as u64;
            watcher(received, total);
        }
    })?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// A URL without its user, password and query, any of which may be a credential.
pub fn without_secrets(url: &str) -> String {
    let parsed = reqwest::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
    let Some(mut url) = parsed else { return url.to_owned() };
    let _ = (url.set_username(""), url.set_password(None));
    url.set_query(None);
    url.set_fragment(None);
    url.into()
}
