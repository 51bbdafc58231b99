//! The commands that look after the cache.

mod gc;
mod verify;

use super::failure::Failure;

/// Free space in the cache, or check it
#[derive(clap::Subcommand)]
pub enum Command {
    Gc(gc::Arguments),
    Verify(verify::Arguments),
}

pub fn cache(command: Command) -> Result<(), Failure> {
    match command {
        Command::Gc(arguments) => gc::gc(arguments),
        Command::Verify(arguments) => verify::verify(arguments),
    }
}
