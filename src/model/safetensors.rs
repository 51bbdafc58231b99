//! Reads and writes safetensors files.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use ::safetensors::tensor::{Metadata, TensorInfo};
use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use candle_core::{DType, Device, Tensor};
use half::bf16;
use half::vec::HalfBitsVecExt;
use rayon::prelude::*;

use crate::platform::read_exact_at;

/// A map from names to tensors, which holds either weights or their gradients.
pub type Tensors = BTreeMap<String, Tensor>;

/// An index of the tensors in one or more safetensors files.
/// It reads them one at a time, so that loading never holds two copies of a model.
pub struct SafetensorsReader(BTreeMap<String, TensorLocation>);

/// Where one tensor's bytes are on disk.
struct TensorLocation {
    path: PathBuf,
    /// The position in the file from which the offsets in `info` count.
    data_start: u64,
    info: TensorInfo,
}

/// The header of a safetensors file whose length agrees with it.
struct SafetensorsHeader {
    metadata: Metadata,
    /// The position in the file at which the header ends.
    data_start: u64,
}

/// A matrix that stays in its file. Its rows are read as they are needed, through the page cache.
pub struct StoredRows {
    file: fs_err::File,
    /// The position in the file of the first row.
    start: u64,
    columns: usize,
    dtype: DType,
}

impl StoredRows {
    /// Returns `[rows.len(), columns]`, in the dtype in which the matrix is stored.
    pub fn read(&self, rows: &[u32]) -> Result<Tensor> {
        let row_bytes = self.columns * self.dtype.size_in_bytes();
        let mut bytes = vec![0; rows.len() * row_bytes];
        (bytes.par_chunks_mut(row_bytes).zip(rows))
            .try_for_each(|(part, &row)| {
                read_exact_at(
                    self.file.file(),
                    part,
                    self.start + u64::from(row) * row_bytes as u64,
                )
            })
            .with_context(|| format!("could not read {}", self.file.path().display()))?;
        Ok(Tensor::from_raw_buffer(&bytes, self.dtype, &[rows.len(), self.columns], &Device::Cpu)?)
    }
}

impl SafetensorsReader {
    /// Reads the header of each shard, and none of its tensors.
    pub fn open<'a>(shards: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let mut locations = BTreeMap::new();
        for path in shards {
            let SafetensorsHeader { metadata, data_start } =
                read_header(path).with_context(|| {
                    format!("{} is not a whole safetensors file; get it again", path.display())
                })?;
            for (name, info) in metadata.tensors() {
                let location =
                    TensorLocation { path: path.to_owned(), data_start, info: info.clone() };
                locations.insert(name, location);
            }
        }
        Ok(Self(locations))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Gives each tensor the name that `rename` returns for its stored one.
    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Self {
        Self(self.0.into_iter().map(|(name, location)| (rename(&name), location)).collect())
    }

    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.locate(name)?.info.shape)
    }

    /// Reads one floating-point tensor into main memory, in the dtype in which it is stored.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let TensorLocation { path, data_start, info } = self.locate(name)?;
        let dtype = float_dtype(name, info)?;
        let (start, end) = info.data_offsets;
        let file = fs_err::File::open(path)?;
        let bytes = data_start + start as u64..data_start + end as u64;
        Ok(match dtype {
            DType::BF16 => Tensor::from_vec(
                read_values::<u16>(&file, bytes)?.reinterpret_into::<bf16>(),
                &*info.shape,
                &Device::Cpu,
            ),
            DType::F32 => {
                Tensor::from_vec(read_values::<f32>(&file, bytes)?, &*info.shape, &Device::Cpu)
            }
            _ => Tensor::from_raw_buffer(
                &read_values(&file, bytes)?,
                dtype,
                &info.shape,
                &Device::Cpu,
            ),
        }?)
    }

    /// Opens a floating-point matrix, and reads none of it.
    pub fn open_rows(&self, name: &str) -> Result<StoredRows> {
        let TensorLocation { path, data_start, info } = self.locate(name)?;
        Ok(StoredRows {
            file: fs_err::File::open(path)?,
            start: data_start + info.data_offsets.0 as u64,
            columns: info.shape.iter().skip(1).product(),
            dtype: float_dtype(name, info)?,
        })
    }

    pub fn read_all(&self) -> Result<Tensors> {
        self.0.keys().map(|name| Ok((name.clone(), self.read(name)?))).collect()
    }

    fn locate(&self, name: &str) -> Result<&TensorLocation> {
        self.0.get(name).with_context(|| format!("the weights have no tensor `{name}`"))
    }
}

fn float_dtype(name: &str, info: &TensorInfo) -> Result<DType> {
    let dtype = DType::try_from(info.dtype)?;
    ensure!(dtype.is_float(), "`{name}` holds {dtype:?}; quantised weights are not supported");
    Ok(dtype)
}

/// Reads a range of bytes straight into the vector that the tensor will own, on all threads.
fn read_values<T: Pod + Send>(file: &fs_err::File, bytes: Range<u64>) -> Result<Vec<T>> {
    const PART_BYTES: usize = 1 << 20;
    let mut values = vec![T::zeroed(); (bytes.end - bytes.start) as usize / size_of::<T>()];
    let parts = bytemuck::cast_slice_mut(&mut values).par_chunks_mut(PART_BYTES).enumerate();
    parts
        .try_for_each(|(index, part)| {
            read_exact_at(file.file(), part, bytes.start + (index * PART_BYTES) as u64)
        })
        .with_context(|| format!("could not read {}", file.path().display()))?;
    Ok(values)
}

/// Reads the start of a file: the header's length in 8 bytes, and then the header as JSON.
fn read_header(path: &Path) -> Result<SafetensorsHeader> {
    let mut file = fs_err::File::open(path)?;
    let file_size = file.metadata()?.len();
    let mut length_bytes = [0; 8];
    file.read_exact(&mut length_bytes)?;
    let header_length = u64::from_le_bytes(length_bytes);
    ensure!(header_length < file_size, "its header is longer than the file");
    let metadata: Metadata =
        serde_json::from_reader(std::io::BufReader::new(file.take(header_length)))?;
    let data_start = 8 + header_length;
    let expected_size = data_start + metadata.data_len() as u64;
    ensure!(
        file_size == expected_size,
        "it has {file_size} bytes, and its header says {expected_size}"
    );
    Ok(SafetensorsHeader { metadata, data_start })
}

pub fn save(tensors: &Tensors, path: &Path) -> Result<()> {
    // Older releases of transformers refuse a file without this metadata.
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    // The library renames a private temporary file, so the umask's mode is put back afterwards.
    let permissions = fs_err::File::create(path)?.metadata()?.permissions();
    ::safetensors::serialize_to_file(tensors, Some(metadata), path)
        .with_context(|| format!("could not write {}", path.display()))?;
    Ok(fs_err::set_permissions(path, permissions)?)
}
