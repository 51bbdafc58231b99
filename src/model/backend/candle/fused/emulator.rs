//! Runs the kernels on the CPU, as a card would: each thread of a block is a fibre, which runs until it
//! reaches a barrier or a shuffle. `cuda/emulator.h` is the kernels' side of this.
//!
//! A warp runs all the way to a barrier before the next one starts, so a missing barrier shows as a
//! wrong result in one of the two orders. Threads that disagree on where to wait fail the launch.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use half::bf16;

use super::launch::{Grid, RawArgument, WARP};
use crate::model::backend::OutOfDeviceMemory;

const STACK_BYTES: usize = 64 << 10;

// The reasons for which a thread pauses. `cuda/emulator.h` has the first two.
const AT_BARRIER: c_int = 1;
const AT_SHUFFLE: c_int = 2;
const FINISHED: c_int = 4;

/// The card that is emulated.
#[derive(Clone, Copy)]
pub struct Emulator {
    /// Whether blocks, warps and lanes run from the last to the first.
    pub is_reversed: bool,
    pub multiplies_bf16: bool,
    /// A larger allocation fails as if the memory were full.
    pub max_allocation_bytes: usize,
}

impl Default for Emulator {
    fn default() -> Self {
        Self { is_reversed: false, multiplies_bf16: true, max_allocation_bytes: usize::MAX }
    }
}

/// This must have the layout of `Thread` in `cuda/emulator.h`.
#[repr(C)]
struct EmulatedThread {
    thread_index: [c_int; 2],
    block_index: [c_int; 2],
    block_size: [c_int; 2],
    grid_size: [c_int; 2],
    kernel: c_int,
    arguments: *const *const c_void,
    exchange: *mut [f32; 2 * WARP],
    exchange_row: c_int,
    is_out_of_bounds: c_int,
    pause: extern "C" fn(*const c_void, c_int),
    fibre: *const c_void,
}

type RunThread = unsafe extern "C" fn(*mut EmulatedThread);
/// A fibre is resumed with its thread, and the function that starts a thread.
type Resume = (*mut EmulatedThread, RunThread);

unsafe extern "C" {
    /// Calls the thread's kernel with its arguments. `build.rs` writes it.
    fn tunegraph_run_thread(thread: *mut EmulatedThread);
}

/// Runs one thread after another, so that a launch creates no stacks.
struct Fibre(Coroutine<Resume, c_int, (), DefaultStack>);

thread_local!(static FIBRES: RefCell<Vec<Fibre>> = const { RefCell::new(vec![]) });

extern "C" fn pause(fibre: *const c_void, reason: c_int) {
    // SAFETY: the kernel passes on the pointer that its own fibre gave it, and runs on that fibre.
    unsafe { &*fibre.cast::<Yielder<Resume, c_int>>() }.suspend(reason);
}

impl Fibre {
    fn new() -> Result<Self> {
        Ok(Self(Coroutine::with_stack(
            DefaultStack::new(STACK_BYTES)?,
            |yielder, mut next: Resume| {
                loop {
                    let (thread, run_thread) = next;
                    // SAFETY: `launch` checked the arguments, and keeps them and the thread alive.
                    unsafe {
                        (*thread).fibre = std::ptr::from_ref(yielder).cast();
                        run_thread(thread);
                    }
                    next = yielder.suspend(FINISHED);
                }
            },
        )))
    }

    /// Returns the reason for which the thread paused.
    fn resume(&mut self, with: Resume) -> c_int {
        match self.0.resume(with) {
            CoroutineResult::Yield(reason) => reason,
            CoroutineResult::Return(()) => FINISHED,
        }
    }
}

impl Drop for Fibre {
    fn drop(&mut self) {
        // SAFETY: nothing on the fibre's stack needs to be dropped, and nothing refers to it any more.
        unsafe { self.0.force_reset() };
    }
}

impl Emulator {
    /// Returns a matrix that is full of NaN, so that a value which no kernel wrote is noticed.
    pub fn allocate(&self, (rows, columns): (usize, usize), dtype: DType) -> Result<Tensor> {
        ensure!(
            rows * columns * dtype.size_in_bytes() <= self.max_allocation_bytes,
            OutOfDeviceMemory
        );
        Ok(match dtype {
            DType::F32 => {
                Tensor::from_vec(vec![f32::NAN; rows * columns], (rows, columns), &Device::Cpu)
            }
            DType::BF16 => {
                Tensor::from_vec(vec![bf16::NAN; rows * columns], (rows, columns), &Device::Cpu)
            }
            _ => Tensor::zeros((rows, columns), dtype, &Device::Cpu),
        }?)
    }

    pub fn launch(&self, kernel: usize, grid: Grid, arguments: &[RawArgument]) -> Result<()> {
        let pointers = Vec::from_iter(arguments.iter().map(pointer_to));
        let mut exchanges = vec![[0.0; 2 * WARP]; grid.threads / WARP];
        let first_exchange = exchanges.as_mut_ptr();
        let mut threads = Vec::from_iter((0..grid.threads).map(|index| EmulatedThread {
            thread_index: [index as c_int, 0],
            block_index: [0; 2],
            block_size: [grid.threads as c_int, 1],
            grid_size: grid.blocks.map(|count| count as c_int),
            kernel: kernel as c_int,
            arguments: pointers.as_ptr(),
            exchange: first_exchange.wrapping_add(index / WARP),
            exchange_row: 0,
            is_out_of_bounds: 0,
            pause,
            fibre: std::ptr::null(),
        }));
        // A launch that fails drops its fibres, as some are still inside the kernel.
        let mut fibres = FIBRES.take();
        while fibres.len() < grid.threads {
            fibres.push(Fibre::new()?);
        }
        let run_thread = kernel_entry();
        for block in self.in_order(grid.blocks[0] * grid.blocks[1]) {
            let block_index =
                [block % grid.blocks[0], block / grid.blocks[0]].map(|index| index as c_int);
            threads.iter_mut().for_each(|thread| thread.block_index = block_index);
            self.run_block(&mut fibres, &mut threads, run_thread)?;
        }
        FIBRES.set(fibres);
        ensure!(
            threads.iter().all(|thread| thread.is_out_of_bounds == 0),
            "it went outside a matrix"
        );
        Ok(())
    }

    fn run_block(
        &self,
        fibres: &mut [Fibre],
        threads: &mut [EmulatedThread],
        run_thread: RunThread,
    ) -> Result<()> {
        let (num_warps, first_thread) = (threads.len() / WARP, threads.as_mut_ptr());
        loop {
            let mut in_block = 0;
            for warp in self.in_order(num_warps) {
                let mut in_warp = AT_SHUFFLE;
                while in_warp == AT_SHUFFLE {
                    in_warp = 0;
                    for index in self.in_order(WARP).map(|lane| warp * WARP + lane) {
                        in_warp |=
                            fibres[index].resume((first_thread.wrapping_add(index), run_thread));
                    }
                }
                in_block |= in_warp;
            }
            match in_block {
                FINISHED => return Ok(()),
                AT_BARRIER => {}
                _ => bail!("only some of its threads reached a barrier or a shuffle"),
            }
        }
    }

    fn in_order(&self, count: usize) -> impl Iterator<Item = usize> {
        let is_reversed = self.is_reversed;
        (0..count).map(move |index| if is_reversed { count - 1 - index } else { index })
    }
}

fn pointer_to(argument: &RawArgument) -> *const c_void {
    match argument {
        RawArgument::Matrix(value) => std::ptr::from_ref(value).cast(),
        RawArgument::Wide(value) => std::ptr::from_ref(value).cast(),
        RawArgument::Int(value) => std::ptr::from_ref(value).cast(),
        RawArgument::Float(value) => std::ptr::from_ref(value).cast(),
    }
}

fn kernel_entry() -> RunThread {
    // One test preloads a build of the kernels with AddressSanitizer.
    #[cfg(all(test, target_os = "linux"))]
    // SAFETY: that build's function is this one under another name, and null is `None`.
    if let Some(sanitized) = unsafe {
        std::mem::transmute::<*mut c_void, Option<RunThread>>(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"sanitized_run_thread".as_ptr(),
        ))
    } {
        return sanitized;
    }
    tunegraph_run_thread
}
