//! The `tunegraph` binary, which passes its arguments to the library.

fn main() -> std::process::ExitCode {
    tunegraph::run_command_line(std::env::args_os())
}
