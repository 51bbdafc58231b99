//! Reads and writes a remote cache, which has the same layout as the local one.
//!
//! Every record and blob that is read from a remote is verified before it is used.

mod address;
mod connect;

use std::io::{Read, Write};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use futures_util::StreamExt;
use object_store::{
    Error, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt, WriteMultipart,
};
use tokio::runtime::Runtime;

pub use self::address::RemoteAddress;
use self::connect::{Purpose, connect, credential_variables};
use super::layout::{BLOBS, RECORDS, VARIANTS, object_name};
use super::{Hash, OutputHashes, StageRecord, Store};
use crate::services::http::DownloadProgressFn;
use crate::text::shorten;

const MAX_RECORD_BYTES: u64 = 64 << 20;
/// The smallest part of a multipart upload. A blob that fits in one part is sent in one request.
const MIN_PART_BYTES: u64 = 8 << 20;
/// The number of parts that the largest blobs are split into. S3 allows 10,000.
const MAX_PARTS: u64 = 9000;
const MAX_PARTS_IN_FLIGHT: usize = 3;

/// A blocking client for a remote cache, which is a folder, a cloud bucket or an HTTP server.
pub struct RemoteStore {
    address: RemoteAddress,
    /// The client for lookups and records.
    objects: Box<dyn ObjectStore>,
    // These clients are made when the first blob is moved.
    downloads: OnceLock<Box<dyn ObjectStore>>,
    uploads: OnceLock<Box<dyn ObjectStore>>,
    runtime: Runtime,
}

/// The outcome of looking up an object on a remote. A remote that cannot be reached is an error instead.
pub enum RemoteLookup<T> {
    /// The object exists and has passed verification.
    Found(T),
    /// The object exists but has failed verification.
    Damaged,
    Missing,
}

/// Returns the name of the record that has this key and exactly these outputs.
///
/// Two machines may produce different bytes for one key. The first record to be pushed is stored
/// under the key, and every record is also stored under this name.
fn variant_name(key: Hash, outputs: &OutputHashes) -> String {
    let parts = outputs.iter().flat_map(|(name, hash)| [name.clone(), hash.to_string()]);
    object_name(VARIANTS, Hash::of_parts(parts.chain([key.to_string()])))
}

/// What came of uploading a record.
pub struct RecordUpload {
    /// Whether anything was written.
    pub is_new: bool,
    /// Whether a reader with no lock file gets another result for the key.
    pub is_shadowed: bool,
}

impl RemoteStore {
    pub fn open(address: &RemoteAddress) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self {
            address: address.clone(),
            objects: connect(address, Purpose::Lookup)?,
            downloads: OnceLock::new(),
            uploads: OnceLock::new(),
            runtime,
        })
    }

    /// Looks up a record for `key`. It prefers the one with these `outputs`, and otherwise returns
    /// the first that was pushed.
    pub fn record(
        &self,
        key: Hash,
        outputs: Option<&OutputHashes>,
    ) -> Result<RemoteLookup<StageRecord>> {
        if let Some(outputs) = outputs
            && let RemoteLookup::Found(record) =
                self.read_record(&variant_name(key, outputs), key)?
        {
            return Ok(RemoteLookup::Found(record));
        }
        self.read_record(&object_name(RECORDS, key), key)
    }

    fn read_record(&self, name: &str, key: Hash) -> Result<RemoteLookup<StageRecord>> {
        let Some(response) = self.get_object(name, Purpose::Lookup)? else {
            return Ok(RemoteLookup::Missing);
        };
        if response.meta.size > MAX_RECORD_BYTES {
            return Ok(RemoteLookup::Damaged);
        }
        let json = serde_json::from_slice(&self.block_on(response.bytes())?).ok();
        let record = json.and_then(|json| StageRecord::from_stored_json(key, json));
        Ok(record.map_or(RemoteLookup::Damaged, RemoteLookup::Found))
    }

    /// Uploads a record. An intact one with other outputs stays the key's first, unless `overwrite` is set.
    ///
    /// Upload the record's blobs first, so that a reader sees a complete result or none.
    pub fn put_record(
        &self,
        key: Hash,
        record: &StageRecord,
        overwrite: bool,
    ) -> Result<RecordUpload> {
        let bytes = serde_json::to_vec_pretty(&record.to_stored_json(key)?)?;
        let outputs = record.output_hashes();
        let mut upload = RecordUpload { is_new: false, is_shadowed: false };
        for name in [variant_name(key, &outputs), object_name(RECORDS, key)] {
            match self.read_record(&name, key)? {
                RemoteLookup::Found(there) if there.output_hashes() == outputs => {}
                RemoteLookup::Found(_) if !overwrite => upload.is_shadowed = true,
                _ => {
                    self.block_on(self.objects.put(&name.into(), bytes.clone().into()))?;
                    upload.is_new = true;
                }
            }
        }
        Ok(upload)
    }

    /// Downloads a blob, and adds it to `store` if its content has the right hash.
    pub fn fetch_blob(
        &self,
        hash: Hash,
        store: &Store,
        on_progress: DownloadProgressFn,
    ) -> Result<RemoteLookup<()>> {
        // The lock keeps two processes from downloading the same blob, and provides a scratch folder.
        let lock = store.lock_key(Hash::of_parts(["blob", &hash.to_string()]), || ())?;
        if store.has_blob(hash) {
            return Ok(RemoteLookup::Found(()));
        }
        let Some(response) = self.get_object(&object_name(BLOBS, hash), Purpose::Download)? else {
            return Ok(RemoteLookup::Missing);
        };
        let total_bytes = response.meta.size;
        let path = lock.scratch().join("download");
        let mut file = fs_err::File::create(&path)?;
        match response.payload {
            GetResultPayload::File(mut source, _) => {
                std::io::copy(&mut source, &mut file)?;
            }
            GetResultPayload::Stream(mut stream) => {
                let mut received_bytes = 0;
                while let Some(chunk) = self.block_on(async { stream.next().await.transpose() })? {
                    file.write_all(&chunk)?;
                    received_bytes += chunk.len() as u64;
                    on_progress(received_bytes, Some(total_bytes));
                }
            }
        }
        if Hash::of_file(&path)? != hash {
            return Ok(RemoteLookup::Damaged);
        }
        store.put_blob(&path)?;
        Ok(RemoteLookup::Found(()))
    }

    /// Returns the size of a blob, or `None` if the remote does not have it.
    pub fn blob_size(&self, hash: Hash) -> Result<Option<u64>> {
        let name = object_name(BLOBS, hash).into();
        let metadata = self.block_on_optional(self.objects.head(&name))?;
        Ok(metadata.map(|metadata| metadata.size))
    }

    /// Uploads the file at `path` as a blob. The blob appears only once it is complete, and only if
    /// the bytes that were sent have this hash.
    pub fn put_blob(&self, hash: Hash, path: &Path, on_progress: DownloadProgressFn) -> Result<()> {
        let name = object_name(BLOBS, hash).into();
        let mut file = fs_err::File::open(path)?;
        let total_bytes = file.metadata()?.len();
        let part_bytes = MIN_PART_BYTES.max(total_bytes / MAX_PARTS);
        let mut read_part = || -> Result<Vec<u8>> {
            let mut part = Vec::with_capacity(part_bytes.min(total_bytes) as usize);
            (&mut file).take(part_bytes).read_to_end(&mut part)?;
            Ok(part)
        };
        if total_bytes <= part_bytes {
            let bytes = read_part()?;
            check_unchanged(path, hash, Hash::of_bytes(&bytes))?;
            self.block_on(self.client(Purpose::Upload)?.put(&name, bytes.into()))?;
            return Ok(());
        }

        // `WriteMultipart` spawns a task for each part, which needs the runtime's context.
        let _runtime_context = self.runtime.enter();
        let upload = self.block_on(self.client(Purpose::Upload)?.put_multipart(&name))?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        let mut send_parts = || -> Result<()> {
            let mut hasher = blake3::Hasher::new();
            for _ in 0..total_bytes.div_ceil(part_bytes) {
                self.block_on(upload.wait_for_capacity(MAX_PARTS_IN_FLIGHT))?;
                let part = read_part()?;
                hasher.update(&part);
                on_progress(hasher.count(), Some(total_bytes));
                upload.put(part.into());
            }
            check_unchanged(path, hash, Hash::from(&hasher))
        };
        if let Err(error) = send_parts() {
            let _ = self.block_on(upload.abort());
            return Err(error);
        }
        self.block_on(upload.finish())?;
        Ok(())
    }

    fn get_object(&self, name: &str, purpose: Purpose) -> Result<Option<GetResult>> {
        self.block_on_optional(self.client(purpose)?.get(&name.into()))
    }

    fn client(&self, purpose: Purpose) -> Result<&dyn ObjectStore> {
        let slot = match purpose {
            Purpose::Lookup => return Ok(&*self.objects),
            Purpose::Download => &self.downloads,
            Purpose::Upload => &self.uploads,
        };
        if let Some(client) = slot.get() {
            return Ok(&**client);
        }
        let client = connect(&self.address, purpose)?;
        Ok(&**slot.get_or_init(|| client))
    }

    /// Runs a request as `block_on` does, but returns `None` if the object does not exist.
    fn block_on_optional<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<Option<T>> {
        self.block_on(async {
            match request.await {
                Err(Error::NotFound { .. }) => Ok(None),
                other => other.map(Some),
            }
        })
    }

    /// Runs a request to completion, and turns its error into a short message.
    fn block_on<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|error| {
            let variables = credential_variables(&self.address);
            let is_refused =
                matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. });
            if is_refused && !variables.is_empty() {
                return anyhow!("it refused access; check the keys in {}", variables.join(" and "));
            }
            // Each `object_store` error repeats the text of its cause, so only the root cause is shown.
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow!(shorten(&cause.replace('\n', " "), 300))
        })
    }
}

fn check_unchanged(path: &Path, expected: Hash, actual: Hash) -> Result<()> {
    ensure!(
        actual == expected,
        "{} has changed since the pipeline ran; run the pipeline again, and then push",
        path.display()
    );
    Ok(())
}
