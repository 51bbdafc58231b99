//! The error of a GPU whose memory is full.

use std::fmt;

/// What a user is told when no smaller batch can help.
#[derive(Debug)]
pub struct OutOfDeviceMemory;

impl OutOfDeviceMemory {
    /// Returns whether this is the cause of `error`. candle passes on a driver's error only as its name.
    pub fn caused(error: &anyhow::Error) -> bool {
        let text = format!("{error:#}");
        error.is::<Self>()
            || ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]
                .iter()
                .any(|name| text.contains(name))
    }

    /// Replaces a driver's words for a full memory with these. Any other error stays as it is.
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
