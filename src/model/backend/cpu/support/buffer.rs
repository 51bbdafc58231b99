//! Allocates zeroed f32 buffers that start on a cache line.

use std::alloc::{Layout, handle_alloc_error};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use super::isa::LANES;

/// Below this many floats, the `mmap` system call costs more than it saves.
const MIN_MAPPED_FLOATS: usize = 1 << 16;

/// One cache line of floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CpuCacheLine(pub [f32; LANES]);

/// A buffer of f32 that starts on a cache line.
pub enum AlignedBuffer {
    Heap(Vec<CpuCacheLine>),
    /// Large buffers are mapped. A page then costs nothing until it is written, and the thread that
    /// writes it pays. An aligned `Vec` would be zeroed whole, by one thread.
    Mapped(MmapMut),
}

impl Default for AlignedBuffer {
    fn default() -> Self {
        Self::Heap(vec![])
    }
}

impl AlignedBuffer {
    /// Allocates at least `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        if len < MIN_MAPPED_FLOATS {
            return Self::Heap(vec![CpuCacheLine::zeroed(); len.div_ceil(LANES)]);
        }
        let Ok(pages) = MmapMut::map_anon(len * size_of::<f32>()) else {
            handle_alloc_error(Layout::array::<f32>(len).expect("a possible size"))
        };
        // Huge pages mean fewer page faults and TLB misses. If Linux refuses, no harm is done.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Self::Mapped(pages)
    }

    #[inline(always)]
    pub fn floats(&self) -> &[f32] {
        match self {
            Self::Heap(lines) => cast_slice(lines),
            Self::Mapped(pages) => cast_slice(pages),
        }
    }

    #[inline(always)]
    pub fn floats_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Heap(lines) => cast_slice_mut(lines),
            Self::Mapped(pages) => cast_slice_mut(pages),
        }
    }
}
