//! Hands launches and products to a CUDA card. All of them go to the device's one stream, in order.

use std::ffi::{c_int, c_void};

use anyhow::{Result, bail};
use candle_core::cuda::cudarc::cublas::result::gemm_strided_batched_ex;
use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType_t,
};
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::{CUmemPool_attribute, CUmemoryPool};
use candle_core::cuda::cudarc::driver::{
    CudaFunction, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use candle_core::{CudaDevice, CudaStorage, DType};
use half::bf16;

use super::gemm::{BlasOperand, BlasProduct};
use super::launch::{Grid, MatrixArgument, RawArgument, SIGNATURES};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

// SAFETY: it is plain data, with the layout that the kernels declare.
unsafe impl DeviceRepr for MatrixArgument {}

pub struct CudaExecutor {
    gpu: CudaDevice,
    /// These are in the order of `SIGNATURES`.
    functions: Vec<CudaFunction>,
}

impl CudaExecutor {
    pub fn new(gpu: &CudaDevice) -> Result<Self> {
        // SAFETY: a stage uses one stream, which orders its work without two events for each tensor.
        unsafe { gpu.disable_event_tracking() };
        if let Some(pool) = memory_pool(gpu) {
            // By default the pool gives its memory back at each synchronisation, and must map it again.
            let mut never = u64::MAX;
            let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: this attribute is a u64.
            unsafe { mem_pool::set_attribute(pool, threshold, (&raw mut never).cast())? };
        }
        let load =
            |name| Ok(gpu.get_or_load_custom_func(name, "tunegraph", PTX)?.into_cuda_function());
        let functions =
            SIGNATURES.iter().map(|signature| load(signature.name)).collect::<Result<_>>()?;
        Ok(Self { gpu: gpu.clone(), functions })
    }

    /// Tensor cores have taken bf16 since Ampere.
    pub fn multiplies_bf16(&self) -> Result<bool> {
        Ok(self.gpu.cuda_stream().context().compute_capability()?.0 >= 8)
    }

    pub fn launch(&self, kernel: usize, grid: Grid, arguments: &[RawArgument]) -> Result<()> {
        let stream = self.gpu.cuda_stream();
        let mut builder = stream.launch_builder(&self.functions[kernel]);
        for argument in arguments {
            match argument {
                RawArgument::Matrix(value) => builder.arg(value),
                RawArgument::Wide(value) => builder.arg(value),
                RawArgument::Int(value) => builder.arg(value),
                RawArgument::Float(value) => builder.arg(value),
            };
        }
        let config = LaunchConfig {
            grid_dim: (grid.blocks[0] as u32, grid.blocks[1] as u32, 1),
            block_dim: (grid.threads as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the arguments were checked against the signature. Their memory is freed on this
        // stream, and so only after the kernel has run.
        unsafe { builder.launch(config)? };
        Ok(())
    }

    pub fn gemm(&self, product: &BlasProduct) -> Result<()> {
        let BlasProduct { batch, m, n, k, alpha, beta, a, b, c } = product;
        let int = |value: &usize| c_int::try_from(*value);
        let operation = |operand: &BlasOperand| {
            if operand.is_transposed {
                cublasOperation_t::CUBLAS_OP_T
            } else {
                cublasOperation_t::CUBLAS_OP_N
            }
        };
        let data_type = |operand: &BlasOperand| {
            if operand.dtype == DType::BF16 {
                cudaDataType_t::CUDA_R_16BF
            } else {
                cudaDataType_t::CUDA_R_32F
            }
        };
        self.gpu.cuda_stream().context().bind_to_thread()?;
        // SAFETY: the operands describe live tensors of these shapes, and only this call uses `c`.
        unsafe {
            gemm_strided_batched_ex(
                *self.gpu.cublas_handle().handle(),
                operation(a),
                operation(b),
                int(m)?,
                int(n)?,
                int(k)?,
                std::ptr::from_ref(alpha).cast(),
                a.address as *const c_void,
                data_type(a),
                int(&a.leading_dim)?,
                a.batch_stride as i64,
                b.address as *const c_void,
                data_type(b),
                int(&b.leading_dim)?,
                b.batch_stride as i64,
                std::ptr::from_ref(beta).cast(),
                c.address as *mut c_void,
                data_type(c),
                int(&c.leading_dim)?,
                c.batch_stride as i64,
                int(batch)?,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )?;
        }
        Ok(())
    }
}

pub fn address(storage: &CudaStorage, dtype: DType) -> Result<u64> {
    let stream = storage.device.cuda_stream();
    Ok(match dtype {
        DType::F32 => storage.as_cuda_slice::<f32>()?.device_ptr(&stream).0,
        DType::BF16 => storage.as_cuda_slice::<bf16>()?.device_ptr(&stream).0,
        DType::U32 => storage.as_cuda_slice::<u32>()?.device_ptr(&stream).0,
        DType::U8 => storage.as_cuda_slice::<u8>()?.device_ptr(&stream).0,
        other => bail!("no kernel reads {other:?}"),
    })
}

/// Returns the card's free memory, with what its pool holds and does not use.
pub fn free_bytes(gpu: &CudaDevice) -> Option<u64> {
    let pool_bytes = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: both attributes below are a u64.
        unsafe {
            mem_pool::get_attribute(memory_pool(gpu)?, attribute, (&raw mut bytes).cast()).ok()?
        };
        Some(bytes)
    };
    let free = gpu.cuda_stream().context().mem_get_info().ok()?.0 as u64;
    let reserved =
        pool_bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT).unwrap_or(0);
    let used = pool_bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT).unwrap_or(0);
    Some(free + reserved.saturating_sub(used))
}

/// Returns the pool that candle allocates from, if the card has pools.
fn memory_pool(gpu: &CudaDevice) -> Option<CUmemoryPool> {
    // SAFETY: the device comes from a live context.
    unsafe { device::get_mem_pool(gpu.cuda_stream().context().cu_device()).ok() }
}
