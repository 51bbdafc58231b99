//! Chooses the microkernels that this CPU can run.

use super::Microkernel;
use super::plain::{PLAIN_BF16, PLAIN_F32};
use crate::model::backend::Precision;

/// An instruction set that this CPU has, with its microkernels.
///
/// This is the only way to get a [`Microkernel`] outside this folder, so whoever holds one may run it.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    pub name: &'static str,
    f32: &'static Microkernel,
    bf16: &'static Microkernel,
}

impl InstructionSet {
    pub const PLAIN: Self = Self { name: "plain", f32: &PLAIN_F32, bf16: &PLAIN_BF16 };
    #[cfg(test)]
    pub const EMULATED: Self =
        Self { name: "emulated", f32: &PLAIN_F32, bf16: &super::emulated::EMULATED_BF16 };

    /// Returns the sets that this CPU has beyond `PLAIN`, slowest first.
    pub fn detect_extensions() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            use super::x86::{AVX2_BF16, AVX2_F32, AVX512_BF16, AVX512_F32, AVX512_WIDENED};
            use crate::model::backend::cpu::support::isa::{has_avx2, has_avx512};

            let avx2 =
                has_avx2().then_some(Self { name: "AVX2", f32: &AVX2_F32, bf16: &AVX2_BF16 });
            let avx512 = has_avx512().then_some(Self {
                name: "AVX-512",
                f32: &AVX512_F32,
                bf16: &AVX512_WIDENED,
            });
            let has_bf16 = has_avx512() && is_x86_feature_detected!("avx512bf16");
            let avx512_bf16 = has_bf16.then_some(Self {
                name: "AVX-512 BF16",
                f32: &AVX512_F32,
                bf16: &AVX512_BF16,
            });
            // The bf16 instruction has twice the throughput of the f32 one on AMD's CPUs, and half
            // on Intel's. AMD's vendor string is "AuthenticAMD".
            let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
            let slowest_first =
                if is_amd { [avx2, avx512, avx512_bf16] } else { [avx512_bf16, avx2, avx512] };
            slowest_first.into_iter().flatten().collect()
        }
        #[cfg(not(target_arch = "x86_64"))]
        vec![]
    }

    /// Returns the microkernel for weights of this precision.
    pub fn microkernel(self, precision: Precision) -> &'static Microkernel {
        match precision {
            Precision::F32 => self.f32,
            Precision::Bf16 => self.bf16,
        }
    }
}
