//! Detects the CPU's vector instructions at run time, so that one binary is fast everywhere.

/// The kernels work on this many f32 at once, which is one AVX-512 register and one cache line.
pub const LANES: usize = 16;

#[cfg(target_arch = "x86_64")]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[cfg(target_arch = "x86_64")]
pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

/// Runs `work` compiled for the CPU's widest vectors.
///
/// Mark the closure `#[inline(always)]`: only code that is inlined here gets those instructions.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if has_avx512() {
            // SAFETY: the line above checked that the CPU has these instructions.
            return unsafe { with_avx512(work) };
        }
        if has_avx2() {
            // SAFETY: the line above checked that the CPU has these instructions.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}
