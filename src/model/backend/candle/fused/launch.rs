//! Launches a kernel by name, after checking the arguments against its signature.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{CpuStorage, DType, Storage, Tensor};

use super::{Executor, FusedKernels};

/// `build.rs` reads these from the kernels' source, and sorts them by name.
pub const SIGNATURES: &[Signature] = include!(concat!(env!("OUT_DIR"), "/signatures.rs"));

/// These two are as in `cuda/common.h`.
pub const WARP: usize = 32;
pub const MAX_THREADS: usize = 512;
/// These are CUDA's limits on a grid.
const MAX_BLOCKS: [usize; 2] = [i32::MAX as usize, 65_535];

pub struct Signature {
    pub name: &'static str,
    pub parameters: &'static [(&'static str, ParameterKind)],
}

#[derive(Clone, Copy, Debug)]
pub enum ParameterKind {
    Matrix,
    /// A pointer to 32-bit integers.
    Indices,
    /// A pointer to bytes.
    Bytes,
    Int,
    Float,
    Uint64,
}

/// What a caller passes for a parameter. A tensor that is absent becomes a null pointer.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Tensor(Option<&'a Tensor>),
    Int(usize),
    Float(f32),
    Uint64(u64),
}

/// An argument as the kernel receives it.
pub enum RawArgument {
    Matrix(MatrixArgument),
    /// An address, or a 64-bit integer.
    Wide(u64),
    Int(i32),
    Float(f32),
}

/// This must have the layout of `Matrix` in `cuda/common.h`.
#[derive(Default)]
#[repr(C)]
pub struct MatrixArgument {
    data: u64,
    rows: i32,
    columns: i32,
    stride: i32,
    is_bf16: i32,
}

/// The blocks along x and y, and the threads in each.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
}

impl Grid {
    /// Returns blocks that have a thread for each piece of `work`, as far as a block can.
    pub fn for_work(blocks: [usize; 2], work: usize) -> Self {
        Self { blocks, threads: work.next_multiple_of(WARP).clamp(WARP, MAX_THREADS) }
    }

    /// Returns blocks that each go through `columns` values, four at a time.
    pub fn for_rows(blocks: [usize; 2], columns: usize) -> Self {
        Self::for_work(blocks, columns.div_ceil(4))
    }

    /// Returns a thread for every four columns of every row.
    pub fn elementwise((rows, columns): (usize, usize)) -> Self {
        let column_blocks = columns.div_ceil(4 * MAX_THREADS);
        Self::for_rows([rows, column_blocks], columns.div_ceil(column_blocks.max(1)))
    }
}

/// Calls `FusedKernels::launch` with the kernel's name, and converts each argument.
macro_rules! launch {
    ($kernels:expr, $grid:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $kernels.launch(stringify!($name), $grid, &[$($argument.into()),*])
    };
}
pub(super) use launch;

impl FusedKernels {
    /// The kernel may write to any of the tensors, so those that it writes must not be shared.
    pub fn launch(&self, name: &str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        self.check_and_launch(name, grid, arguments)
            .with_context(|| format!("the kernel `{name}` failed"))
    }

    fn check_and_launch(&self, name: &str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        let kernel = SIGNATURES
            .iter()
            .position(|signature| signature.name == name)
            .context("it does not exist")?;
        let parameters = SIGNATURES[kernel].parameters;
        ensure!(
            arguments.len() == parameters.len(),
            "it takes {} arguments, and was given {}",
            parameters.len(),
            arguments.len()
        );
        ensure!(
            grid.blocks.iter().zip(MAX_BLOCKS).all(|(blocks, max)| (1..=max).contains(blocks))
                && (WARP..=MAX_THREADS).contains(&grid.threads)
                && grid.threads.is_multiple_of(WARP),
            "CUDA cannot run {:?} blocks of {} threads",
            grid.blocks,
            grid.threads
        );
        let convert = |(&(name, kind), &argument)| {
            self.to_raw(kind, argument).with_context(|| format!("its argument `{name}`"))
        };
        let raw: Vec<RawArgument> =
            parameters.iter().zip(arguments).map(convert).collect::<Result<_>>()?;
        match &self.executor {
            Executor::Emulator(emulator) => emulator.launch(kernel, grid, &raw),
            #[cfg(feature = "cuda")]
            Executor::Cuda(cuda) => cuda.launch(kernel, grid, &raw),
        }
    }

    fn to_raw(&self, kind: ParameterKind, argument: Argument) -> Result<RawArgument> {
        let pointer = |tensor: &Tensor, dtype| {
            ensure!(
                tensor.dtype() == dtype && tensor.is_contiguous(),
                "it must be contiguous {dtype:?}"
            );
            self.address(tensor).map(RawArgument::Wide)
        };
        Ok(match (kind, argument) {
            (ParameterKind::Matrix, Argument::Tensor(None)) => {
                RawArgument::Matrix(MatrixArgument::default())
            }
            (ParameterKind::Matrix, Argument::Tensor(Some(tensor))) => {
                RawArgument::Matrix(self.to_matrix_argument(tensor)?)
            }
            (ParameterKind::Indices | ParameterKind::Bytes, Argument::Tensor(None)) => {
                RawArgument::Wide(0)
            }
            (ParameterKind::Indices, Argument::Tensor(Some(tensor))) => {
                pointer(tensor, DType::U32)?
            }
            (ParameterKind::Bytes, Argument::Tensor(Some(tensor))) => pointer(tensor, DType::U8)?,
            (ParameterKind::Int, Argument::Int(value)) => RawArgument::Int(value.try_into()?),
            (ParameterKind::Float, Argument::Float(value)) => RawArgument::Float(value),
            (ParameterKind::Uint64, Argument::Uint64(value)) => RawArgument::Wide(value),
            _ => bail!("it must be of the kind {kind:?}"),
        })
    }

    fn to_matrix_argument(&self, tensor: &Tensor) -> Result<MatrixArgument> {
        let (rows, columns) = tensor.dims2()?;
        ensure!(matches!(tensor.dtype(), DType::F32 | DType::BF16), "it must be F32 or BF16");
        ensure!(columns == 1 || tensor.stride()[1] == 1, "its columns must be adjacent");
        Ok(MatrixArgument {
            data: self.address(tensor)?,
            rows: rows.try_into()?,
            columns: columns.try_into()?,
            stride: tensor.stride()[0].try_into()?,
            is_bf16: (tensor.dtype() == DType::BF16).into(),
        })
    }

    /// Returns the address of the tensor's first element, which holds for as long as the tensor lives.
    pub(super) fn address(&self, tensor: &Tensor) -> Result<u64> {
        ensure!(tensor.device().same_device(&self.device), "it is on another device");
        let (storage, layout) = tensor.storage_and_layout();
        let start = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as u64,
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => super::cuda::address(storage, tensor.dtype())?,
            _ => bail!("no kernel reads {:?}", tensor.dtype()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(Some(tensor))
    }
}

impl<'a> From<&'a std::sync::Arc<Tensor>> for Argument<'a> {
    fn from(tensor: &'a std::sync::Arc<Tensor>) -> Self {
        Self::Tensor(Some(tensor))
    }
}

impl<'a> From<Option<&'a Tensor>> for Argument<'a> {
    fn from(tensor: Option<&'a Tensor>) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<usize> for Argument<'_> {
    fn from(value: usize) -> Self {
        Self::Int(value)
    }
}

impl From<f32> for Argument<'_> {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<u64> for Argument<'_> {
    fn from(value: u64) -> Self {
        Self::Uint64(value)
    }
}
