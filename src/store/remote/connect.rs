//! Builds the `object_store` client for a remote's address, with credentials from the environment.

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

use super::address::RemoteAddress;
use crate::services::http;

/// Without credentials, `object_store` would ask the cloud's instance metadata service for some. It
/// may do so only if this variable is set, and otherwise requests are sent unsigned.
const MACHINE_IDENTITY_VARIABLE: &str = "TUNEGRAPH_MACHINE_IDENTITY";
const S3_VARIABLES: &[&str] = &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const GCS_VARIABLES: &[&str] = &["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT_KEY"];
const AZURE_VARIABLES: &[&str] = &["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"];

/// Returns the names of the environment variables that a remote's credentials come from.
pub fn credential_variables(address: &RemoteAddress) -> &'static [&'static str] {
    match address {
        RemoteAddress::Url(url) if url.starts_with("s3:") => S3_VARIABLES,
        RemoteAddress::Url(url) if url.starts_with("gs:") => GCS_VARIABLES,
        RemoteAddress::Url(url) if url.starts_with("az:") => AZURE_VARIABLES,
        _ => &[],
    }
}

/// Returns whether the environment gives credentials for a remote, or allows the machine's identity.
fn has_credentials(address: &RemoteAddress) -> bool {
    let is_set =
        |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
    is_set(MACHINE_IDENTITY_VARIABLE)
        || credential_variables(address).iter().any(|name| is_set(name))
}

/// What a client is used for, which decides how long it waits.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A small request, on which a remote that is down should fail soon.
    Lookup,
    Download,
    Upload,
}

impl Purpose {
    /// Returns how long the remote may be silent. reqwest counts all of a request's upload as silence.
    fn read_timeout(self) -> Duration {
        Duration::from_mins(if matches!(self, Self::Upload) { 60 } else { 1 })
    }

    /// Returns the age up to which a request that failed is tried again.
    fn retry_timeout(self) -> Duration {
        if matches!(self, Self::Lookup) {
            Duration::from_secs(15)
        } else {
            Duration::from_hours(24)
        }
    }
}

/// Returns a client whose object names are relative to `address`.
pub fn connect(address: &RemoteAddress, purpose: Purpose) -> Result<Box<dyn ObjectStore>> {
    let url = match address {
        RemoteAddress::Url(url) => Url::parse(url)?,
        RemoteAddress::Folder(folder) => {
            ensure!(folder.is_dir(), "there is no such folder");
            return Ok(Box::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true)));
        }
    };
    http::set_up_tls();
    // There is a timeout for each read but none for a request, since a large blob may take any time.
    let options = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout_disabled()
        .with_read_timeout(purpose.read_timeout());
    let retry = RetryConfig {
        max_retries: 4,
        retry_timeout: purpose.retry_timeout(),
        ..RetryConfig::default()
    };
    let is_anonymous = !has_credentials(address);
    let bucket = url.host_str().context("the URL names no bucket")?;
    let bucket_client: Box<dyn ObjectStore> = match url.scheme() {
        "s3" => Box::new(
            AmazonS3Builder::from_env()
                .with_bucket_name(bucket)
                .with_client_options(options)
                .with_retry(retry)
                .with_skip_signature(is_anonymous)
                .build()?,
        ),
        "gs" => {
            let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
            if is_anonymous {
                // The GCS client looks for a credential on upload, even when it is not to sign.
                let empty = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
                builder = builder.with_credentials(Arc::new(empty)).with_skip_signature(true);
            }
            Box::new(builder.with_client_options(options).with_retry(retry).build()?)
        }
        "az" => Box::new(
            MicrosoftAzureBuilder::from_env()
                .with_container_name(bucket)
                .with_client_options(options)
                .with_retry(retry)
                .with_skip_signature(is_anonymous)
                .build()?,
        ),
        _ => {
            // The HTTP client takes the whole URL, so it needs no prefix.
            let builder = HttpBuilder::new().with_url(url).with_client_options(options);
            return Ok(Box::new(builder.with_retry(retry).build()?));
        }
    };
    let prefix = object_store::path::Path::from_url_path(url.path())?;
    Ok(Box::new(PrefixStore::new(bucket_client, prefix)))
}
