//! The innermost loop of every matrix product, written once for all instruction sets.
//!
//! Each output is one chain of multiply-adds in the order of the inner index. That makes it the
//! same whatever the tile's size, and so whatever the batch or the number of threads.

use std::array::from_fn;

use super::matrix::LANES;

/// Sixteen sums, and how one instruction set advances them by a step of the inner index.
///
/// Every method needs that instruction set, and a pointer that is valid for what it touches.
pub trait Lanes {
    type Sums: Copy;
    type Left: Copy;
    type Right: Copy;

    unsafe fn load(from: *const f32) -> Self::Sums;
    unsafe fn store(to: *mut f32, sums: Self::Sums);
    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums;
    unsafe fn left(from: *const f32) -> Self::Left;
    unsafe fn right(from: *const f32) -> Self::Right;
    unsafe fn multiply_add(left: Self::Left, right: Self::Right, sums: Self::Sums) -> Self::Sums;
}

/// A few rows of `left · right`, by one or two panels of sixteen columns. Strides count 4-byte words.
#[derive(Clone, Copy)]
pub struct Tile {
    pub left: *const f32,
    pub left_row: usize,
    pub left_step: usize,
    pub right: *const f32,
    pub right_step: usize,
    pub right_panel: usize,
    pub out: *mut f32,
    pub out_row: usize,
    pub steps: usize,
    pub join: Join,
    /// Weights that a later tile needs, to fetch meanwhile, and how far to move on per two steps.
    pub ahead: *const f32,
    pub ahead_step: usize,
}

/// What becomes of the values that `out` holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Join {
    Replace,
    /// They are added last. A large one would otherwise round every term of the sum.
    Add,
    /// The sums go on from them, so that it does not matter where a sum was cut in two.
    Continue,
}

pub type TileFn = unsafe fn(&Tile);

/// Tile functions for one format of the right side, by number of rows, from 1 up.
pub struct Kernel {
    pub format: Format,
    pub one_panel: &'static [TileFn],
    pub two_panels: &'static [TileFn],
}

/// What one step of one panel holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// Sixteen f32.
    F32,
    /// Eight words, each with column `n` in its low half and column `n + 8` in its high half.
    Bf16Columns,
    /// Sixteen words, each with two values of the inner index. So is the left side.
    Bf16Pairs,
}

impl Format {
    pub fn words_per_step(self) -> usize {
        if self == Self::Bf16Columns { LANES / 2 } else { LANES }
    }

    pub fn steps(self, inner: usize) -> usize {
        if self == Self::Bf16Pairs { inner.div_ceil(2) } else { inner }
    }
}

/// # Safety
/// The CPU must have the instructions of `L`, and `tile` must describe valid memory of this shape.
#[inline(always)]
pub unsafe fn compute<L: Lanes, const ROWS: usize, const PANELS: usize>(tile: &Tile) {
    let mut tile = *tile;
    // SAFETY: every address is within the shape that the caller vouches for.
    unsafe {
        let mut sums = [[L::load([0.0; LANES].as_ptr()); PANELS]; ROWS];
        if tile.join == Join::Continue {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (panel, sums) in sums.iter_mut().enumerate() {
                    *sums = L::load(tile.out.add(row * tile.out_row + panel * LANES));
                }
            }
        }
        for _ in 0..tile.steps / 2 {
            for panel in 0..PANELS {
                prefetch(tile.ahead.wrapping_add(panel * tile.right_panel));
            }
            tile.ahead = tile.ahead.wrapping_add(tile.ahead_step);
            step::<L, ROWS, PANELS>(&mut tile, &mut sums);
            step::<L, ROWS, PANELS>(&mut tile, &mut sums);
        }
        if tile.steps % 2 == 1 {
            step::<L, ROWS, PANELS>(&mut tile, &mut sums);
        }
        for (row, sums) in sums.iter().enumerate() {
            for (panel, sums) in sums.iter().enumerate() {
                let out = tile.out.add(row * tile.out_row + panel * LANES);
                L::store(
                    out,
                    if tile.join == Join::Add { L::add(L::load(out), *sums) } else { *sums },
                );
            }
        }
    }
}

#[inline(always)]
unsafe fn step<L: Lanes, const ROWS: usize, const PANELS: usize>(
    tile: &mut Tile,
    sums: &mut [[L::Sums; PANELS]; ROWS],
) {
    // SAFETY: as in `compute`.
    unsafe {
        let mut right = [L::right(tile.right); PANELS];
        for (panel, right) in right.iter_mut().enumerate().skip(1) {
            *right = L::right(tile.right.add(panel * tile.right_panel));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let left = L::left(tile.left.add(row * tile.left_row));
            for panel in 0..PANELS {
                sums[panel] = L::multiply_add(left, right[panel], sums[panel]);
            }
        }
    }
    tile.left = tile.left.wrapping_add(tile.left_step);
    tile.right = tile.right.wrapping_add(tile.right_step);
}

#[inline(always)]
fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Arrays that the compiler vectorises: NEON on Arm, and SSE2 on an x86-64 without AVX2.
struct Plain<const BF16: bool>;

impl<const BF16: bool> Lanes for Plain<BF16> {
    type Sums = [f32; LANES];
    type Left = f32;
    type Right = [f32; LANES];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        // SAFETY: the trait's contract.
        unsafe { from.cast::<Self::Sums>().read() }
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        // SAFETY: the trait's contract.
        unsafe { to.cast::<Self::Sums>().write(sums) }
    }

    #[inline(always)]
    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    unsafe fn left(from: *const f32) -> f32 {
        // SAFETY: the trait's contract.
        unsafe { *from }
    }

    #[inline(always)]
    unsafe fn right(from: *const f32) -> Self::Right {
        if !BF16 {
            // SAFETY: the trait's contract.
            return unsafe { Self::load(from) };
        }
        // SAFETY: the trait's contract.
        let words = unsafe { from.cast::<[u32; LANES / 2]>().read() };
        from_fn(|lane| {
            f32::from_bits(if lane < 8 { words[lane] << 16 } else { words[lane - 8] & 0xffff_0000 })
        })
    }

    #[inline(always)]
    unsafe fn multiply_add(left: f32, right: Self::Right, sums: Self::Sums) -> Self::Sums {
        // Without the instruction, `mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            from_fn(|lane| left.mul_add(right[lane], sums[lane]))
        } else {
            from_fn(|lane| left * right[lane] + sums[lane])
        }
    }
}

/// A `Kernel` from a function that is generic as `compute` is, and the row counts to make it for.
macro_rules! kernel {
    ($format:ident, $function:ident, $lanes:ty, [$($one:literal)*], [$($two:literal)*]) => {
        Kernel {
            format: Format::$format,
            one_panel: &[$($function::<$lanes, $one, 1>),*],
            two_panels: &[$($function::<$lanes, $two, 2>),*],
        }
    };
}
#[cfg(any(test, target_arch = "x86_64"))]
pub(super) use kernel;

pub static PLAIN_F32: Kernel = kernel!(F32, compute, Plain<false>, [1 2 3 4], [1]);
pub static PLAIN_BF16: Kernel = kernel!(Bf16Columns, compute, Plain<true>, [1 2 3 4], [1]);
