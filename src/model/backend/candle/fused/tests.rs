//! Tests the checks on a launch. `model/tests/kernels/` tests what the kernels compute.

use candle_core::{DType, Device, Tensor};

use super::launch::{Grid, launch};
use super::{Emulator, FusedKernels};
use crate::model::Precision;

fn emulated() -> FusedKernels {
    FusedKernels::emulated(Emulator::default(), Precision::F32)
}

fn zeros(shape: (usize, usize), dtype: DType) -> Tensor {
    Tensor::zeros(shape, dtype, &Device::Cpu).unwrap()
}

#[test]
fn a_launch_that_does_not_fit_its_kernel_is_refused() {
    let (kernels, grid) = (emulated(), Grid::elementwise((2, 2)));
    let (x, y, rows) =
        (zeros((2, 2), DType::F32), zeros((2, 2), DType::F32), zeros((1, 2), DType::U32));
    let beyond = Tensor::new(&[0u32, 2], &Device::Cpu).unwrap();
    launch!(kernels, grid, select_rows(&y, &x, &rows)).unwrap();
    for (result, cause) in [
        (launch!(kernels, grid, select(&y, &x, &rows)), "does not exist"),
        (launch!(kernels, grid, select_rows(&y, &x)), "takes 3 arguments"),
        (launch!(kernels, grid, select_rows(&y, &x, &x)), "`rows`: it must be contiguous U32"),
        (launch!(kernels, grid, select_rows(&y, &rows, &rows)), "`x`: it must be F32 or BF16"),
        (
            launch!(kernels, grid, select_rows(&y, &x.t().unwrap(), &rows)),
            "columns must be adjacent",
        ),
        (launch!(kernels, grid, softcap(&y, &x, 1usize)), "`cap`: it must be of the kind Float"),
        (
            launch!(kernels, Grid::for_work([1, 70_000], 1), softcap(&y, &x, 1f32)),
            "CUDA cannot run",
        ),
        (launch!(kernels, grid, select_rows(&y, &x, &beyond)), "outside a matrix"),
    ] {
        let error = format!("{:#}", result.unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[cfg(target_os = "linux")]
mod sanitizer {
    use std::process::{Command, Output};

    use super::*;

    const CHILD: &str = "TUNEGRAPH_SANITIZED";

    fn succeed(command: &mut Command) -> String {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "{stdout}{}", String::from_utf8_lossy(&stderr));
        stdout
    }

    /// Runs the tests of the kernels again, on a build of them that checks every access.
    #[test]
    #[ignore = "needs GCC's AddressSanitizer"]
    fn the_kernels_pass_under_address_sanitizer() {
        if std::env::var_os(CHILD).is_some() {
            // The list of rows is too short, which the sanitizer must notice.
            let (x, y) = (zeros((9, 2), DType::F32), zeros((9, 2), DType::F32));
            return launch!(
                emulated(),
                Grid::elementwise((9, 2)),
                select_rows(&y, &x, &zeros((1, 8), DType::U32))
            )
            .unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("kernels.so");
        let flags = "-shared -fPIC -O1 -g -fsanitize=address -fno-strict-aliasing -DSANITIZED \
                     -Dtunegraph_run_thread=sanitized_run_thread";
        let mut gcc = Command::new("gcc");
        gcc.args(flags.split_whitespace()).arg(concat!(env!("OUT_DIR"), "/host.c"));
        gcc.arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/src/model/backend/candle/cuda"));
        succeed(gcc.arg("-o").arg(&library).arg("-lm"));
        let runtime = succeed(Command::new("gcc").arg("-print-file-name=libasan.so"));
        let sanitized = |arguments: &str| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(arguments.split(' ')).arg("--test-threads=1").env(CHILD, "1");
            command.env("LD_PRELOAD", format!("{} {}", runtime.trim(), library.display()));
            command.env("ASAN_OPTIONS", "detect_leaks=0:detect_stack_use_after_return=0");
            command
        };

        let overrun = sanitized("--ignored the_kernels_pass_under").output().unwrap();
        assert!(String::from_utf8_lossy(&overrun.stderr).contains("heap-buffer-overflow"));
        let report =
            succeed(&mut sanitized("model::tests::kernels model::tests::sampling host_and_device"));
        assert!(report.contains("attention_matches ... ok"), "{report}");
    }
}
