//! Tensors in safetensors files, read one at a time so that loading never holds two copies of a model.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use ::safetensors::tensor::{Metadata, TensorInfo};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::config::ModelConfig;

/// Tensors by name: weights, or their gradients.
pub type Tensors = BTreeMap<String, Tensor>;

pub struct SafetensorsReader(BTreeMap<String, Place>);

struct Place {
    path: PathBuf,
    data_start: u64,
    info: TensorInfo,
}

impl SafetensorsReader {
    pub fn open<'a>(shards: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let mut places = BTreeMap::new();
        for path in shards {
            let (data_start, header) = read_header(path).with_context(|| {
                format!("{} is not a whole safetensors file; get it again", path.display())
            })?;
            for (name, info) in header.tensors() {
                places
                    .insert(name, Place { path: path.to_owned(), data_start, info: info.clone() });
            }
        }
        Ok(Self(places))
    }

    pub fn read_all(&self) -> Result<Tensors> {
        self.0.keys().map(|name| Ok((name.clone(), self.read(name)?))).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Fails unless every tensor that `config` calls for is here, in its shape.
    pub fn check(&self, config: &ModelConfig) -> Result<()> {
        ensure!(
            config.num_layers <= self.0.len(),
            "config.json calls for {} layers, but the weights hold only {} tensors",
            config.num_layers,
            self.0.len()
        );
        for (name, shape) in config.tensor_shapes() {
            let found = &self.place(&name)?.info.shape;
            ensure!(
                *found == shape,
                "`{name}` has shape {found:?}, but config.json says {shape:?}"
            );
        }
        Ok(())
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        let Place { path, data_start, info } = self.place(name)?;
        let dtype = DType::try_from(info.dtype)?;
        ensure!(dtype.is_float(), "`{name}` holds {dtype:?}; quantised weights are not supported");
        let (start, end) = info.data_offsets;
        let mut file = fs_err::File::open(path)?;
        file.seek(SeekFrom::Start(data_start + start as u64))?;
        let mut bytes = vec![0; end - start];
        file.read_exact(&mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &info.shape, &Device::Cpu)?)
    }

    fn place(&self, name: &str) -> Result<&Place> {
        self.0.get(name).with_context(|| format!("the weights have no tensor `{name}`"))
    }
}

fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let mut file = fs_err::File::open(path)?;
    let size = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length < size, "its header is longer than the file");
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new(file.take(length)))?;
    let expected = 8 + length + header.data_len() as u64;
    ensure!(size == expected, "it has {size} bytes, and its header says {expected}");
    Ok((8 + length, header))
}

pub fn save(tensors: &Tensors, path: &Path) -> Result<()> {
    // Older releases of transformers refuse a file without this note.
    let note = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    ::safetensors::serialize_to_file(tensors, Some(note), path)
        .with_context(|| format!("could not write {}", path.display()))
}
