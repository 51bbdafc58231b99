//! A cache elsewhere, laid out as the local one is. Nothing read from it is used unchecked.

mod address;

use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use object_store::{
    Error, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt, WriteMultipart,
};
use tokio::runtime::Runtime;

pub use self::address::Address;
use super::{Hash, Outputs, Record, Store, place};
use crate::services::http::Watcher;
use crate::text::shorten;

const MOST_RECORD_BYTES: u64 = 64 << 20;
const LEAST_PART_BYTES: u64 = 8 << 20;
/// S3 allows 10,000.
const MOST_PARTS: u64 = 9000;
const PARTS_IN_FLIGHT: usize = 3;

pub struct Remote {
    address: Address,
    objects: Box<dyn ObjectStore>,
    runtime: Runtime,
}

/// What a remote that answers has under a name.
pub enum Found<T> {
    Whole(T),
    Damaged,
    Absent,
}

/// Two machines may make other bytes for one key. The first to push has the key, and each has this.
fn exact_place(key: Hash, outputs: &Outputs) -> String {
    let parts = outputs.iter().flat_map(|(name, hash)| [name.clone(), hash.to_string()]);
    place("variants", Hash::of_parts(parts.chain([key.to_string()])))
}

impl Remote {
    pub fn open(address: &Address) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self { address: address.clone(), objects: address.connect()?, runtime })
    }

    /// The one with these `outputs` if there is such a one, and otherwise the first that was pushed.
    pub fn record(&self, key: Hash, outputs: Option<&Outputs>) -> Result<Found<Record>> {
        match outputs.map(|outputs| self.record_at(&exact_place(key, outputs), key)).transpose()? {
            Some(Found::Whole(record)) => Ok(Found::Whole(record)),
            _ => self.record_at(&place("records", key), key),
        }
    }

    fn record_at(&self, place: &str, key: Hash) -> Result<Found<Record>> {
        let Some(reply) = self.get(place)? else { return Ok(Found::Absent) };
        if reply.meta.size > MOST_RECORD_BYTES {
            return Ok(Found::Damaged);
        }
        let stored = serde_json::from_slice(&self.wait(reply.bytes())?).ok();
        Ok(stored
            .and_then(|stored| Record::unsealed(key, stored))
            .map_or(Found::Damaged, Found::Whole))
    }

    /// Call it after the record's blobs are there, so that a reader sees a whole result or none.
    pub fn put_record(&self, key: Hash, record: &Record) -> Result<bool> {
        let (bytes, mut is_new) = (serde_json::to_vec_pretty(&record.sealed(key)?)?, false);
        for place in [exact_place(key, &record.output_hashes()), place("records", key)] {
            if !matches!(self.record_at(&place, key)?, Found::Whole(_)) {
                self.wait(self.objects.put(&place.into(), bytes.clone().into()))?;
                is_new = true;
            }
        }
        Ok(is_new)
    }

    /// Brings a blob into `store`, if its bytes are right.
    pub fn fetch(&self, hash: Hash, store: &Store, watcher: Watcher) -> Result<Found<()>> {
        let claim = store.claim(Hash::of_parts(["blob", &hash.to_string()]), || ())?;
        if store.has_blob(hash) {
            return Ok(Found::Whole(()));
        }
        let Some(reply) = self.get(&place("blobs", hash))? else { return Ok(Found::Absent) };
        let (path, total) = (claim.scratch().join("download"), reply.meta.size);
        let mut file = fs_err::File::create(&path)?;
        match reply.payload {
            GetResultPayload::File(mut source, _) => drop(std::io::copy(&mut source, &mut file)?),
            GetResultPayload::Stream(mut stream) => {
                let mut received = 0;
                while let Some(bytes) = self.wait(async { stream.next().await.transpose() })? {
                    file.write_all(&bytes)?;
                    received += bytes.len() as u64;
                    watcher(received, Some(total));
                }
            }
        }
        if Hash::of_file(&path)? != hash {
            return Ok(Found::Damaged);
        }
        store.put_blob(&path).map(|_| Found::Whole(()))
    }

    /// `None` if it does not have the blob.
    pub fn size(&self, hash: Hash) -> Result<Option<u64>> {
        Ok(self
            .optional(self.objects.head(&place("blobs", hash).into()))?
            .map(|object| object.size))
    }

    /// The blob appears only once it is whole, and only if the file's bytes are those of `hash`.
    pub fn put_blob(&self, hash: Hash, path: &Path, watcher: Watcher) -> Result<()> {
        let (mut file, place) = (fs_err::File::open(path)?, place("blobs", hash).into());
        let total = file.metadata()?.len();
        let part = LEAST_PART_BYTES.max(total / MOST_PARTS);
        let changed = || {
            format!("{} is not what it was; run the pipeline again, and then push", path.display())
        };
        let mut read_part = || {
            let mut bytes = Vec::with_capacity(part.min(total) as usize);
            (&mut file).take(part).read_to_end(&mut bytes).map(|_| bytes)
        };
        if total <= part {
            let bytes = read_part()?;
            ensure!(Hash::of_bytes(&bytes) == hash, changed());
            return self.wait(self.objects.put(&place, bytes.into())).map(drop);
        }
        let _spawning = self.runtime.enter();
        let upload = self.wait(self.objects.put_multipart(&place))?;
        let (mut upload, mut hasher) =
            (WriteMultipart::new_with_chunk_size(upload, part as usize), blake3::Hasher::new());
        let sent = (0..total.div_ceil(part)).try_for_each(|_| {
            self.wait(upload.wait_for_capacity(PARTS_IN_FLIGHT))?;
            let bytes = read_part()?;
            watcher(hasher.update(&bytes).count(), Some(total));
            upload.put(bytes.into());
            anyhow::Ok(())
        });
        match sent.and_then(|()| (Hash::from(&hasher) == hash).then_some(()).with_context(changed))
        {
            Ok(()) => self.wait(upload.finish()).map(drop),
            Err(error) => {
                let _ = self.wait(upload.abort());
                Err(error)
            }
        }
    }

    fn get(&self, place: &str) -> Result<Option<GetResult>> {
        self.optional(self.objects.get(&place.into()))
    }

    fn optional<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<Option<T>> {
        self.wait(async {
            match request.await {
                Err(Error::NotFound { .. }) => Ok(None),
                other => other.map(Some),
            }
        })
    }

    /// `object_store` repeats each cause in the next, so only the first of them is told.
    fn wait<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|error| match (error, self.address.keys()) {
            (Error::PermissionDenied { .. } | Error::Unauthenticated { .. }, keys @ [_, ..]) => {
                anyhow!("it refused access; check the keys in {}", keys.join(" and "))
            }
            (error, _) => {
                let cause = anyhow::Error::from(error).root_cause().to_string();
                anyhow!(shorten(&cause.replace('\n', " "), 300))
            }
        })
    }
}
