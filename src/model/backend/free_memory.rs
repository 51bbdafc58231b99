//! Asks the system how much memory is free, in main memory or on a GPU.

use crate::platform::host_free_bytes;

/// Returns the free memory of `device`, or `None` if the system does not report it.
pub fn device_free_bytes(device: &candle_core::Device) -> Option<u64> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) => super::candle::fused::cuda::free_bytes(gpu),
        // Apple's GPUs share main memory.
        _ => host_free_bytes(),
    }
}
