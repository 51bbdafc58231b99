//! The subcommands of `tunegraph cache`.

mod gc;
mod gc_roots;
mod mentions;
mod pull;
mod push;
mod transfer;
mod verify;

use crate::cli::command_error::CommandError;

/// Free space in the cache, check it for damage, or exchange results with a remote cache
#[derive(clap::Subcommand)]
pub enum CacheCommand {
    Gc(gc::GcArgs),
    Verify(verify::VerifyArgs),
    Push(push::PushArgs),
    Pull(pull::PullArgs),
}

pub fn cmd_cache(command: &CacheCommand) -> Result<(), CommandError> {
    match command {
        CacheCommand::Gc(args) => gc::cmd_gc(args),
        CacheCommand::Verify(args) => verify::cmd_verify(args),
        CacheCommand::Push(args) => push::cmd_push(args),
        CacheCommand::Pull(args) => pull::cmd_pull(args),
    }
}
