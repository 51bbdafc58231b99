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

/// Returns whether the CPU has AMX for bf16 and int8, and the system lets this process use it.
#[cfg(target_arch = "x86_64")]
pub fn has_amx() -> bool {
    static HAS_AMX: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        has_avx512()
            && std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
            && request_amx()
    });
    *HAS_AMX
}

/// Asks Linux to save the tile registers of this process's threads. AMX is not used on other systems.
#[cfg(target_arch = "x86_64")]
fn request_amx() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this request takes no pointer.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Asks for a cache line to be read from memory. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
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
