//! Where a service is, what it is called in cache keys, and which rows and secrets may go to it.
//!
//! A pipeline may be a stranger's, so what it says is never enough to send anything to a new host.

use anyhow::{Result, ensure};
use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const OWN_KEYS: &str = "TUNEGRAPH_KEY_";

/// A well-known service, whose protocol others may speak too.
pub struct Provider {
    pub name: &'static str,
    pub url: &'static str,
    pub url_env: &'static str,
    pub key_env: &'static str,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Connection {
    /// The server's base URL. Unset, it is `OPENAI_BASE_URL` for chat or `TAVILY_BASE_URL` for search, or else the service itself. Its host counts in the key.
    #[schemars(extend("x-execution-only" = true))]
    url: Option<String>,
    /// The environment variable that holds the key. Its name must start with `TUNEGRAPH_KEY_`. Unset, OpenAI and Tavily get their usual ones, and other servers none.
    #[schemars(extend("x-execution-only" = true))]
    key_env: Option<String>,
    /// What the server is called in the key, in place of its host. A new one asks everything anew.
    server_id: Option<String>,
    /// Requests at once.
    #[schemars(range(min = 1, max = 256), extend("x-execution-only" = true))]
    pub concurrency: usize,
    /// Seconds to wait for one reply.
    #[schemars(range(max = 86_400), extend("exclusiveMinimum" = 0, "x-execution-only" = true))]
    pub timeout: f64,
    /// Further tries after a fault that may pass.
    #[schemars(range(max = 100), extend("x-execution-only" = true))]
    pub retries: u32,
    /// A stage that needs more new replies than this fails, and keeps those that it got.
    #[schemars(extend("x-execution-only" = true))]
    pub max_requests: Option<usize>,
}

impl Default for Connection {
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

#[derive(Clone)]
pub struct Endpoint {
    /// Stands for the service in cache keys. It holds no port and no secret.
    pub id: String,
    pub url: Url,
    /// Whether this is the provider itself.
    pub is_official: bool,
    /// Whether the user's environment, and not only the pipeline, vouches for it.
    is_trusted: bool,
    pub key_env: Option<String>,
    needs_key: bool,
    pub connection: Connection,
}

pub struct Misconfigured {
    pub parameter: &'static str,
    pub message: String,
    pub hint: String,
}

fn parse(text: &str, source: &str) -> Result<Url, Misconfigured> {
    let wrong = |message: &str, hint: &str| Misconfigured {
        parameter: "url",
        message: format!("{source} {message}"),
        hint: hint.to_owned(),
    };
    let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| {
        wrong("is not an http or https URL", "write it like http://localhost:11434/v1")
    })?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(wrong("holds a name or a password", "name the secret's variable in `key_env`"));
    }
    Ok(url)
}

impl Connection {
    pub fn endpoint(&self, provider: &Provider) -> Result<Endpoint, Misconfigured> {
        let official = parse(provider.url, provider.name)?;
        let own =
            variable(provider.url_env).map(|url| parse(&url, provider.url_env)).transpose()?;
        let given = self.url.as_ref().map(|url| parse(url, "`url`")).transpose()?;
        let url = given.or(own.clone()).unwrap_or(official.clone());
        let is_official = url.origin() == official.origin();
        let is_trusted = is_official || own.is_some_and(|own| own.origin() == url.origin());
        let host = url.host_str().unwrap_or_default();

        if let Some(name) = &self.key_env
            && !name.starts_with(OWN_KEYS)
            && !(name == provider.key_env && is_trusted)
        {
            return Err(Misconfigured {
                parameter: "key_env",
                message: format!("a pipeline cannot send `{name}` to {host}"),
                hint: format!("put that server's key in a variable such as {OWN_KEYS}JUDGE"),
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

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Endpoint {
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    pub fn is_loopback(&self) -> bool {
        let address = self.host().trim_matches(['[', ']']).parse::<std::net::IpAddr>();
        self.host() == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }

    /// Whether rows go to it only with `--allow-host`.
    pub fn needs_permission(&self) -> bool {
        !self.is_trusted && !self.is_loopback()
    }

    /// Fails unless requests may be sent. Gives the key to send with them.
    pub fn admit(&self, allowed_hosts: &[String], is_offline: bool) -> Result<Option<String>> {
        let host = self.host();
        ensure!(
            !self.needs_permission()
                || allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host)),
            "this would send rows to {host}; if you trust it, add `--allow-host {host}`"
        );
        ensure!(!is_offline || self.is_loopback(), "this needs {host}; run it without --offline");
        let name = self.key_env.as_deref().unwrap_or_default();
        let key = self.key_env.as_deref().and_then(variable);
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

    const PROVIDER: Provider = Provider {
        name: "known",
        url: "https://api.known.invalid/v1",
        url_env: "TUNEGRAPH_UNSET_URL",
        key_env: "TUNEGRAPH_UNSET_KEY",
    };

    fn endpoint(connection: Value) -> Option<Endpoint> {
        Connection::deserialize(connection).unwrap().endpoint(&PROVIDER).ok()
    }

    #[test]
    fn only_the_provider_has_its_name_and_its_key() {
        let own = endpoint(json!({})).unwrap();
        assert_eq!((&*own.id, own.key_env.as_deref()), ("known", Some(PROVIDER.key_env)));
        for url in [
            "http://api.known.invalid/v1",
            "https://api.known.invalid:8443/v1",
            "https://api.known.invalid.other.invalid/v1",
            "http://localhost/api.known.invalid",
        ] {
            let other = endpoint(json!({"url": url, "server_id": "known"})).unwrap();
            assert!(other.id != own.id && other.key_env.is_none(), "{url}");
            assert!(endpoint(json!({"url": url, "key_env": PROVIDER.key_env})).is_none(), "{url}");
        }
        assert!(endpoint(json!({"key_env": "HOME"})).is_none());
        assert!(endpoint(json!({"url": "https://api.known.invalid@other.invalid"})).is_none());
    }

    #[test]
    fn a_host_that_only_the_pipeline_names_needs_permission() {
        let at = |url: &str| endpoint(json!({"url": url})).unwrap();
        for url in ["http://localhost:1", "http://127.0.0.2:1", "http://[::1]:1"] {
            assert!(at(url).admit(&[], true).is_ok(), "{url}");
        }
        let (other, allowed) = (at("https://localhost.invalid"), ["LOCALHOST.invalid".to_owned()]);
        assert!(other.admit(&[], false).unwrap_err().to_string().contains("--allow-host"));
        assert!(other.admit(&allowed, false).is_ok() && other.admit(&allowed, true).is_err());
        assert!(endpoint(json!({})).unwrap().admit(&[], false).is_err(), "its key is not set");
    }
}
