//! `tunegraph schema` prints the JSON Schema of the pipeline format.

use std::io::Write;

use crate::cli::command_error::CommandError;
use crate::engine::editor_schema;
use crate::ops::REGISTRY;

/// Print the JSON Schema of pipeline files, for completion and validation in an editor
#[derive(clap::Args)]
pub struct SchemaArgs {}

pub fn cmd_schema(_args: &SchemaArgs) -> Result<(), CommandError> {
    writeln!(std::io::stdout(), "{:#}", editor_schema(&REGISTRY))?;
    Ok(())
}
