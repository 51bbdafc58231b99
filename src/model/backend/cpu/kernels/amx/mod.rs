//! Multiplies up to 32 rows by 32 columns in Intel's AMX, for the bf16 and the int8 microkernel.
//!
//! ```text
//! tmm0 tmm1     tmm4
//!           +=        ·  tmm6 tmm7      each register is up to 16 rows of 64 bytes
//! tmm2 tmm3     tmm5
//! ```
//!
//! A *step* is four bytes of a row of the lhs: two bf16 or four int8. The rhs has those four bytes for
//! each of 16 columns in a row of its register.

#![cfg(any(test, target_arch = "x86_64"))]

#[cfg(test)]
pub mod emulated;
#[cfg(target_arch = "x86_64")]
mod hardware;

#[cfg(target_arch = "x86_64")]
pub use self::hardware::HardwareTiles;

/// The most rows of one product.
pub const ROWS: usize = 2 * TILE_ROWS;
pub const ROW_BYTES: usize = 64;
/// The rows of a register, which are also the steps of one instruction.
pub const TILE_ROWS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    /// The sums are f32.
    Bf16,
    /// The lhs is signed, the rhs unsigned, and the sums are i32.
    Int8,
}

/// Where the operands of one product are. Strides count bytes.
pub struct AmxOperands {
    pub kind: Operand,
    pub lhs: *const u8,
    pub lhs_row_stride: usize,
    pub rows: usize,
    /// The first step of each set of 16 columns.
    pub rhs: [*const u8; 2],
    pub rhs_step_stride: usize,
    /// This must be a multiple of `TILE_ROWS`.
    pub steps: usize,
}

/// The operand of `ldtilecfg`. A register with no rows and no bytes is not in use.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TileConfig {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// AMX's instructions, with the numbers of their registers as constants.
pub trait TileOps: Default {
    unsafe fn configure(&mut self, config: &TileConfig);
    unsafe fn zero<const TILE: usize>(&mut self);
    unsafe fn load<const TILE: usize>(&mut self, from: *const u8, stride: usize);
    unsafe fn store<const TILE: usize>(&mut self, to: *mut u8, stride: usize);
    unsafe fn dot<const SUMS: usize, const LHS: usize, const RHS: usize>(&mut self, kind: Operand);
    unsafe fn release(&mut self);
}

#[repr(C, align(64))]
struct Products([[i32; 32]; ROWS]);

/// The registers of this thread, which are released when it is dropped.
pub struct AmxSession<T: TileOps> {
    tiles: T,
    /// The rows that the registers are configured for, or 0 before the first product.
    rows: usize,
    products: Products,
}

impl<T: TileOps> Default for AmxSession<T> {
    #[inline(always)]
    fn default() -> Self {
        Self { tiles: T::default(), rows: 0, products: Products([[0; 32]; ROWS]) }
    }
}

impl<T: TileOps> AmxSession<T> {
    /// Returns the product. For bf16, each number holds the bits of an f32.
    ///
    /// # Safety
    /// The CPU must have the instructions of `T`, and the operands must be valid, with 1 to 32 rows.
    #[inline(always)]
    pub unsafe fn multiply(&mut self, operands: &AmxOperands) -> &[[i32; 32]] {
        let &AmxOperands { kind, lhs, lhs_row_stride, rows, rhs, rhs_step_stride, steps } =
            operands;
        let has_lower = rows > TILE_ROWS;
        let tiles = &mut self.tiles;
        // SAFETY: the caller vouches for the instructions and the operands. The registers have just
        // the operands' rows, and those for the lower rows are used only if there are any.
        unsafe {
            if self.rows != rows {
                tiles.configure(&config_for(rows));
                self.rows = rows;
            }
            tiles.zero::<0>();
            tiles.zero::<1>();
            if has_lower {
                tiles.zero::<2>();
                tiles.zero::<3>();
            }
            for step in (0..steps).step_by(TILE_ROWS) {
                tiles.load::<4>(lhs.add(4 * step), lhs_row_stride);
                tiles.load::<6>(rhs[0].add(step * rhs_step_stride), rhs_step_stride);
                tiles.dot::<0, 4, 6>(kind);
                tiles.load::<7>(rhs[1].add(step * rhs_step_stride), rhs_step_stride);
                tiles.dot::<1, 4, 7>(kind);
                if has_lower {
                    tiles.load::<5>(lhs.add(TILE_ROWS * lhs_row_stride + 4 * step), lhs_row_stride);
                    tiles.dot::<2, 5, 6>(kind);
                    tiles.dot::<3, 5, 7>(kind);
                }
            }
            let out = self.products.0.as_mut_ptr().cast::<u8>();
            let stride = 2 * ROW_BYTES;
            tiles.store::<0>(out, stride);
            tiles.store::<1>(out.add(ROW_BYTES), stride);
            if has_lower {
                tiles.store::<2>(out.add(TILE_ROWS * stride), stride);
                tiles.store::<3>(out.add(TILE_ROWS * stride + ROW_BYTES), stride);
            }
        }
        &self.products.0[..rows]
    }
}

impl<T: TileOps> Drop for AmxSession<T> {
    fn drop(&mut self) {
        if self.rows > 0 {
            // SAFETY: `multiply` has run, so the CPU has the instructions.
            unsafe { self.tiles.release() };
        }
    }
}

fn config_for(rows: usize) -> TileConfig {
    let upper = rows.min(TILE_ROWS);
    let lower = rows - upper;
    let mut config = TileConfig { palette: 1, ..TileConfig::default() };
    let tile_rows = [upper, upper, lower, lower, upper, lower, TILE_ROWS, TILE_ROWS];
    for (tile, rows) in tile_rows.into_iter().enumerate() {
        config.rows[tile] = rows as u8;
        config.row_bytes[tile] = if rows == 0 { 0 } else { ROW_BYTES as u16 };
    }
    config
}
