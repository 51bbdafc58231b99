//! Parses the address of a remote cache.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

/// The location of a remote cache. It never holds a secret, so it can be displayed and written to a
/// lock file. It is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RemoteAddress {
    /// A folder, which may be on a shared file system.
    Folder(PathBuf),
    /// A URL with the scheme `s3`, `gs`, `az`, `http` or `https`.
    Url(String),
}

impl FromStr for RemoteAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("it is empty; give one, or unset TUNEGRAPH_REMOTE".into());
        }
        if !text.contains("://") {
            return std::path::absolute(text).map(Self::Folder).map_err(|error| error.to_string());
        }
        let url = Url::parse(text).map_err(|error| format!("this is not a URL: {error}"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(
                "leave out the user, the password and the query; keys come from the environment"
                    .into(),
            );
        }
        match url.scheme() {
            "file" => url.to_file_path().map(Self::Folder).map_err(|()| "write file:///FULL/PATH".into()),
            "s3" | "gs" | "az" | "http" | "https" if url.has_host() => Ok(Self::Url(url.into())),
            _ => Err("give a folder, s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or https://HOST/PATH".into()),
        }
    }
}

impl fmt::Display for RemoteAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(out),
            Self::Url(url) => url.fmt(out),
        }
    }
}

impl RemoteAddress {
    /// Returns whether this is a plain HTTP server, which cannot be pushed to.
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Url(url) if url.starts_with("http"))
    }
}
