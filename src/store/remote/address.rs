//! Where a remote is, and how it is connected to.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::services::http;

/// With no keys `object_store` would ask the cloud's metadata address. It may only if this is set.
const MACHINE_IDENTITY: &str = "TUNEGRAPH_MACHINE_IDENTITY";
const S3_KEYS: &[&str] = &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const GCS_KEYS: &[&str] = &["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT_KEY"];
const AZURE_KEYS: &[&str] = &["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"];

/// It holds no secret, so it can be stored and shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Address {
    Folder(PathBuf),
    Url(String),
}

impl FromStr for Address {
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

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(out),
            Self::Url(url) => url.fmt(out),
        }
    }
}

impl Address {
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Url(url) if url.starts_with("http"))
    }

    /// The variables that its keys come from.
    pub(super) fn keys(&self) -> &'static [&'static str] {
        match self {
            Self::Url(url) if url.starts_with("s3:") => S3_KEYS,
            Self::Url(url) if url.starts_with("gs:") => GCS_KEYS,
            Self::Url(url) if url.starts_with("az:") => AZURE_KEYS,
            _ => &[],
        }
    }

    pub(super) fn connect(&self) -> Result<Box<dyn ObjectStore>> {
        let url = match self {
            Self::Url(url) => Url::parse(url)?,
            Self::Folder(folder) => {
                ensure!(folder.is_dir(), "there is no such folder");
                return Ok(Box::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true)));
            }
        };
        http::set_up_tls();
        // Only silence is limited, since a large blob may take any time.
        let client = ClientOptions::new()
            .with_allow_http(true)
            .with_timeout_disabled()
            .with_read_timeout(Duration::from_secs(60));
        let retry = RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(15),
            ..RetryConfig::default()
        };
        let is_set = |name: &str| {
            std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0")
        };
        let is_anonymous =
            !is_set(MACHINE_IDENTITY) && !self.keys().iter().any(|name| is_set(name));
        let bucket = url.host_str().context("it names no bucket")?;
        let objects: Box<dyn ObjectStore> = match url.scheme() {
            "s3" => Box::new(
                AmazonS3Builder::from_env()
                    .with_bucket_name(bucket)
                    .with_client_options(client)
                    .with_retry(retry)
                    .with_skip_signature(is_anonymous)
                    .build()?,
            ),
            "gs" => {
                let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
                if is_anonymous {
                    // Its uploads look for a credential even when they are not to be signed.
                    let none =
                        StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
                    builder = builder.with_credentials(Arc::new(none)).with_skip_signature(true);
                }
                Box::new(builder.with_client_options(client).with_retry(retry).build()?)
            }
            "az" => Box::new(
                MicrosoftAzureBuilder::from_env()
                    .with_container_name(bucket)
                    .with_client_options(client)
                    .with_retry(retry)
                    .with_skip_signature(is_anonymous)
                    .build()?,
            ),
            _ => {
                return Ok(Box::new(
                    HttpBuilder::new()
                        .with_url(url)
                        .with_client_options(client)
                        .with_retry(retry)
                        .build()?,
                ));
            }
        };
        Ok(Box::new(PrefixStore::new(
            objects,
            object_store::path::Path::from_url_path(url.path())?,
        )))
    }
}
