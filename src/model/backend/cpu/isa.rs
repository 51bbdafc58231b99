//! Which instructions this CPU has, found at run time so that one binary is fast everywhere.

use super::tile::{Kernel, PLAIN_BF16, PLAIN_F32};
use crate::model::backend::Precision;

/// Kernels that this CPU can run. There is no other way to get one.
#[derive(Clone, Copy)]
pub struct Isa {
    pub name: &'static str,
    f32: &'static Kernel,
    bf16: &'static Kernel,
}

impl Isa {
    pub const PLAIN: Self = Self { name: "plain", f32: &PLAIN_F32, bf16: &PLAIN_BF16 };
    #[cfg(test)]
    pub const EMULATED: Self =
        Self { name: "emulated", f32: &PLAIN_F32, bf16: &super::emulated::EMULATED_BF16 };

    /// The sets beyond `PLAIN`, slowest first.
    pub fn extensions() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            use super::x86::{AVX2_BF16, AVX2_F32, AVX512_BF16, AVX512_F32, AVX512_WIDENED};
            let avx2 =
                has_avx2().then_some(Self { name: "AVX2", f32: &AVX2_F32, bf16: &AVX2_BF16 });
            let widened = has_avx512().then_some(Self {
                name: "AVX-512",
                f32: &AVX512_F32,
                bf16: &AVX512_WIDENED,
            });
            let pairs = (has_avx512() && is_x86_feature_detected!("avx512bf16")).then_some(Self {
                name: "AVX-512 BF16",
                f32: &AVX512_F32,
                bf16: &AVX512_BF16,
            });
            // The bf16 instruction does twice the work of the f32 one in a second on AMD's CPUs, and half on Intel's.
            let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
            let sets = if is_amd { [avx2, widened, pairs] } else { [pairs, avx2, widened] };
            sets.into_iter().flatten().collect()
        }
        #[cfg(not(target_arch = "x86_64"))]
        vec![]
    }

    pub fn kernel(self, precision: Precision) -> &'static Kernel {
        match precision {
            Precision::F32 => self.f32,
            Precision::Bf16 => self.bf16,
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[cfg(target_arch = "x86_64")]
fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

/// Runs `work` compiled for the CPU's widest vectors. Mark the closure `#[inline(always)]`.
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
            // SAFETY: the CPU has just been asked.
            return unsafe { with_avx512(work) };
        }
        if has_avx2() {
            // SAFETY: the CPU has just been asked.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}
