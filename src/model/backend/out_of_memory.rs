//! The error of a GPU whose memory is full.

use std::fmt;

/// What a user is told when no smaller batch can help.
#[derive(Debug)]
pub struct OutOfDeviceMemory;

impl OutOfDeviceMemory {
    /// Returns whether `error` comes from a full GPU. candle passes on a driver's error only as text.
    pub fn caused(error: &anyhow::Error) -> bool {
        let text = format!("{error:#}");
        error.is::<Self>()
            || ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]
                .iter()
                .any(|name| text.contains(name))
    }

    /// Replaces a driver's out-of-memory error with this one. Any other error stays as it is.
    pub fn explain(error: anyhow::Error) -> anyhow::Error {
        if Self::caused(&error) && !error.is::<Self>() { Self.into() } else { error }
    }
}

impl fmt::Display for OutOfDeviceMemory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(
            "the GPU ran out of memory; use shorter rows, `precision: int8` or `int4`, or a smaller model, \
             or stop what else runs on it",
        )
    }
}

impl std::error::Error for OutOfDeviceMemory {}
