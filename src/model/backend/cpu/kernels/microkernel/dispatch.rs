//! Chooses the microkernels that this CPU can run.

use super::Microkernel;
use super::plain::{PLAIN_BF16, PLAIN_F32};

/// An instruction set that this CPU has, with its microkernels.
///
/// This is the only way to get a [`Microkernel`] outside this folder, so whoever holds one may run it.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    pub name: &'static str,
    pub f32: &'static Microkernel,
    /// The fastest for bf16 weights. It may round the activations to bf16 too.
    pub bf16: &'static Microkernel,
    /// The one that multiplies f32 by `GemmPanelLayout::Bf16Columns`, as attention does.
    pub widening: &'static Microkernel,
}

impl InstructionSet {
    pub const PLAIN: Self = Self::widening("plain", &PLAIN_F32, &PLAIN_BF16);
    #[cfg(test)]
    pub const EMULATED: [Self; 2] = [
        Self::PLAIN.with_bf16("emulated AVX-512 BF16", &super::emulated::EMULATED_BF16),
        Self::PLAIN.with_bf16("emulated AMX", &super::amx::EMULATED_AMX_BF16),
    ];

    const fn widening(
        name: &'static str,
        f32: &'static Microkernel,
        widening: &'static Microkernel,
    ) -> Self {
        Self { name, f32, bf16: widening, widening }
    }

    #[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
    const fn with_bf16(self, name: &'static str, bf16: &'static Microkernel) -> Self {
        Self { name, bf16, ..self }
    }

    /// Returns the sets that this CPU has, slowest first.
    pub fn detect_all() -> Vec<Self> {
        let candidates = Self::slowest_first().into_iter();
        candidates.filter_map(|(is_here, set)| is_here.then_some(set)).collect()
    }

    #[cfg(target_arch = "x86_64")]
    fn slowest_first() -> [(bool, Self); 5] {
        use super::x86::{AVX2_BF16, AVX2_F32, AVX512_BF16, AVX512_F32, AVX512_WIDENED};
        use crate::model::backend::cpu::support::isa::{has_amx, has_avx2, has_avx512};

        let wide = Self::widening("AVX-512", &AVX512_F32, &AVX512_WIDENED);
        let has_bf16 = has_avx512() && is_x86_feature_detected!("avx512bf16");
        let plain = (true, Self::PLAIN);
        let avx2 = (has_avx2(), Self::widening("AVX2", &AVX2_F32, &AVX2_BF16));
        let avx512 = (has_avx512(), wide);
        let bf16 = (has_bf16, wide.with_bf16("AVX-512 BF16", &AVX512_BF16));
        let amx = (has_amx(), wide.with_bf16("AMX", &super::amx::AMX_BF16));
        // The bf16 instruction has twice the throughput of the f32 one on AMD's CPUs, and half on
        // Intel's. AMD's vendor string is "AuthenticAMD".
        let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        if is_amd { [plain, avx2, avx512, bf16, amx] } else { [plain, bf16, avx2, avx512, amx] }
    }

    #[cfg(target_arch = "aarch64")]
    fn slowest_first() -> [(bool, Self); 2] {
        let has_bf16 = std::arch::is_aarch64_feature_detected!("bf16");
        let plain = (true, Self::PLAIN);
        let bf16 = (has_bf16, Self::PLAIN.with_bf16("NEON BF16", &super::neon::NEON_BF16));
        // Apple's cores are reported to run the bf16 instruction more slowly than the f32 one.
        if cfg!(target_vendor = "apple") { [bf16, plain] } else { [plain, bf16] }
    }

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn slowest_first() -> [(bool, Self); 1] {
        [(true, Self::PLAIN)]
    }
}
