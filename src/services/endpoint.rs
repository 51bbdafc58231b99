//! Decides where an API server is, what it is called in cache keys, and whether rows and API keys
//! may be sent to it.
//!
//! A pipeline may come from a stranger, so the pipeline alone can never send anything to a new host.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A pipeline may send only variables with this prefix to a server of its own choice.
const KEY_ENV_PREFIX: &str = "TUNEGRAPH_KEY_";

/// A well-known service, such as OpenAI, whose API other servers may also implement.
pub struct ApiProvider {
    pub name: &'static str,
    /// The base URL of the official server.
    pub url: &'static str,
    /// The environment variable in which a user can name another server.
    pub url_env: &'static str,
    /// The environment variable that usually holds the API key.
    pub key_env: &'static str,
}

/// The parameters that say which server to call, and how.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ConnectionConfig {
    /// The server's base URL. Defaults to `OPENAI_BASE_URL` for chat or `TAVILY_BASE_URL` for search, and then to the official server. Only its host counts in the cache key.
    #[schemars(extend("x-execution-only" = true))]
    url: Option<String>,
    /// The environment variable that holds the API key. Its name must start with `TUNEGRAPH_KEY_`. By default, OpenAI and Tavily get their usual variables, and other servers get no key.
    #[schemars(extend("x-execution-only" = true))]
    key_env: Option<String>,
    /// A name that stands for the server in the cache key, in place of its host. Changing it sends every request again.
    server_id: Option<String>,
    /// How many requests are sent at once.
    #[schemars(range(min = 1, max = 256), extend("x-execution-only" = true))]
    pub concurrency: usize,
    /// How many seconds to wait for one reply.
    #[schemars(range(max = 86_400), extend("exclusiveMinimum" = 0, "x-execution-only" = true))]
    pub timeout: f64,
    /// How many times to retry a request after a temporary error.
    #[schemars(range(max = 100), extend("x-execution-only" = true))]
    pub retries: u32,
    /// The limit on new requests. A stage that needs more fails, and keeps the replies that it got.
    #[schemars(extend("x-execution-only" = true))]
    pub max_requests: Option<usize>,
}

impl Default for ConnectionConfig {
    fn default() -> Self {
        Self {
            url: None,
            key_env: None,
            server_id: None,
            concurrency: 4,
            timeout: 300.0,
            retries: 6,
            max_requests: None,
        }
    }
}

/// A server's address and credentials, resolved from a stage's parameters and the environment.
#[derive(Clone)]
pub struct Endpoint {
    /// The server's name in cache keys. It holds no port and no secret.
    pub id: String,
    pub url: Url,
    /// Whether this is the provider's own server.
    pub is_official: bool,
    /// Whether it is the official server or the one that the user's environment names.
    is_trusted: bool,
    /// The environment variable from which the API key is read.
    pub key_env: Option<String>,
    needs_key: bool,
    pub connection: ConnectionConfig,
}

/// A connection parameter that is invalid, with a hint on how to correct it.
pub struct ConnectionParamError {
    pub parameter: &'static str,
    pub message: String,
    pub hint: String,
}

/// Parses a base URL. `source` says in errors where the text came from.
fn parse_url(text: &str, source: &str) -> Result<Url, ConnectionParamError> {
    let error = |message: &str, hint: &str| ConnectionParamError {
        parameter: "url",
        message: format!("{source} {message}"),
        hint: hint.to_owned(),
    };
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let Some(url) = url else {
        return Err(error(
            "is not an http or https URL",
            "write it like http://localhost:11434/v1",
        ));
    };
    if !url.username().is_empty() || url.password().is_some() {
        return Err(error("holds a name or a password", "name the secret's variable in `key_env`"));
    }
    Ok(url)
}

impl ConnectionConfig {
    /// Chooses the server, and fails if the pipeline names a variable that may not be sent to it.
    pub fn resolve_endpoint(
        &self,
        provider: &ApiProvider,
    ) -> Result<Endpoint, ConnectionParamError> {
        let official_url = parse_url(provider.url, provider.name)?;
        let env_url =
            env_var(provider.url_env).map(|url| parse_url(&url, provider.url_env)).transpose()?;
        let pipeline_url = self.url.as_ref().map(|url| parse_url(url, "`url`")).transpose()?;
        let url = pipeline_url.or(env_url.clone()).unwrap_or(official_url.clone());
        let is_official = url.origin() == official_url.origin();
        let is_trusted =
            is_official || env_url.is_some_and(|env_url| env_url.origin() == url.origin());
        let host = url.host_str().unwrap_or_default();

        if let Some(name) = &self.key_env
            && !name.starts_with(KEY_ENV_PREFIX)
            && !(name == provider.key_env && is_trusted)
        {
            return Err(ConnectionParamError {
                parameter: "key_env",
                message: format!("a pipeline cannot send `{name}` to {host}"),
                hint: format!("put that server's key in a variable such as {KEY_ENV_PREFIX}JUDGE"),
            });
        }
        // The prefixes keep any other server from taking the provider's name.
        let id = match (&self.server_id, is_official) {
            (None, true) => provider.name.to_owned(),
            (None, false) => format!("host {host}"),
            (Some(id), true) => format!("{} {id}", provider.name),
            (Some(id), false) => format!("server {id}"),
        };
        Ok(Endpoint {
            id,
            url,
            is_official,
            is_trusted,
            key_env: self.key_env.clone().or(is_trusted.then(|| provider.key_env.to_owned())),
            needs_key: is_official || self.key_env.is_some(),
            connection: self.clone(),
        })
    }
}

/// Returns a variable's trimmed value. A blank value counts as unset.
fn env_var(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Endpoint {
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// Returns a hash of the port and the path, which `id` leaves out. It is `None` if the user has
    /// named the server with `server_id`, and so said which URLs are the same.
    pub fn address_hash(&self) -> Option<String> {
        let path = self.url.path().trim_end_matches('/').trim_end_matches("/chat/completions");
        let address = format!("{}{path}", self.url.origin().ascii_serialization());
        self.connection
            .server_id
            .is_none()
            .then(|| blake3::hash(address.as_bytes()).to_hex()[..16].to_owned())
    }

    pub fn is_loopback(&self) -> bool {
        let address = self.host().trim_matches(['[', ']']).parse::<IpAddr>();
        self.host() == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }

    /// Returns whether the user must pass `--allow-host` before rows are sent to this server.
    pub fn needs_permission(&self) -> bool {
        !self.is_trusted && !self.is_loopback()
    }

    /// Checks that requests may be sent, and returns the API key to send with them.
    pub fn authorize(&self, allowed_hosts: &[String], is_offline: bool) -> Result<Option<String>> {
        let host = self.host();
        ensure!(
            !self.needs_permission()
                || allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host)),
            "this would send rows to {host}; if you trust it, add `--allow-host {host}`"
        );
        ensure!(!is_offline || self.is_loopback(), "this needs {host}; run it without --offline");
        let name = self.key_env.as_deref().unwrap_or_default();
        let key = self.key_env.as_deref().and_then(env_var);
        ensure!(key.is_some() || !self.needs_key, "{host} needs a key; set the variable {name}");
        ensure!(
            key.iter().all(|key| key.chars().all(|c| c.is_ascii_graphic())),
            "{name} holds a space or a character that no key has; set it again"
        );
        Ok(key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const PROVIDER: ApiProvider = ApiProvider {
        name: "known",
        url: "https://api.known.invalid/v1",
        url_env: "TUNEGRAPH_UNSET_URL",
        key_env: "TUNEGRAPH_UNSET_KEY",
    };

    fn endpoint(connection: Value) -> Option<Endpoint> {
        ConnectionConfig::deserialize(connection).unwrap().resolve_endpoint(&PROVIDER).ok()
    }

    #[test]
    fn only_the_provider_has_its_name_and_its_key() {
        let official = endpoint(json!({})).unwrap();
        assert_eq!((&*official.id, official.key_env.as_deref()), ("known", Some(PROVIDER.key_env)));
        for url in [
            "http://api.known.invalid/v1",
            "https://api.known.invalid:8443/v1",
            "https://api.known.invalid.other.invalid/v1",
            "http://localhost/api.known.invalid",
        ] {
            let other = endpoint(json!({"url": url, "server_id": "known"})).unwrap();
            assert!(other.id != official.id && other.key_env.is_none(), "{url}");
            assert!(endpoint(json!({"url": url, "key_env": PROVIDER.key_env})).is_none(), "{url}");
        }
        assert!(endpoint(json!({"key_env": "HOME"})).is_none());
        assert!(endpoint(json!({"url": "https://api.known.invalid@other.invalid"})).is_none());
    }

    #[test]
    fn a_host_that_only_the_pipeline_names_needs_permission() {
        let at = |url: &str| endpoint(json!({"url": url})).unwrap();
        for url in ["http://localhost:1", "http://127.0.0.2:1", "http://[::1]:1"] {
            assert!(at(url).authorize(&[], true).is_ok(), "{url}");
        }
        let other = at("https://localhost.invalid");
        let allowed = ["LOCALHOST.invalid".to_owned()];
        assert!(other.authorize(&[], false).unwrap_err().to_string().contains("--allow-host"));
        assert!(
            other.authorize(&allowed, false).is_ok() && other.authorize(&allowed, true).is_err()
        );
        assert!(endpoint(json!({})).unwrap().authorize(&[], false).is_err(), "its key is not set");
    }
}
