//! Zeroed floats that start on a cache line.

use std::alloc::{Layout, handle_alloc_error};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use super::matrix::LANES;

/// Below this many floats, a system call costs more than it saves.
const WORTH_MAPPING: usize = 1 << 16;

/// One cache line of floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

pub enum Pages {
    Heap(Vec<Line>),
    /// A page costs nothing until it is written, and then the thread that writes it pays. An
    /// aligned `Vec` is zeroed whole, by one thread.
    Mapped(MmapMut),
}

impl Default for Pages {
    fn default() -> Self {
        Self::Heap(vec![])
    }
}

impl Pages {
    /// At least `floats` zeros.
    pub fn zeroed(floats: usize) -> Self {
        if floats < WORTH_MAPPING {
            return Self::Heap(vec![Line::zeroed(); floats.div_ceil(LANES)]);
        }
        let Ok(pages) = MmapMut::map_anon(floats * size_of::<f32>()) else {
            handle_alloc_error(Layout::array::<f32>(floats).expect("a possible size"))
        };
        // Huge pages mean fewer faults and address misses. A kernel without them refuses, harmlessly.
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
