//! Refuses two stages that name different servers, but would share their replies.

use std::collections::HashMap;

use super::stage::ResolvedStage;
use crate::engine::key::KeyInputs;
use crate::pipeline::diagnostic::Diagnostic;
use crate::store::Hash;

/// Returns an error for each stage that differs from an earlier one only in the port or the path of
/// its URL. Keys leave those out, so that a server may move.
pub fn clashing_servers(stages: &[ResolvedStage]) -> Vec<Diagnostic> {
    let mut first_with_settings: HashMap<Hash, (&str, String)> = HashMap::new();
    let mut diagnostics = vec![];
    for stage in stages {
        let Some(address) = stage.operator.endpoint().and_then(|endpoint| endpoint.address_hash())
        else {
            continue;
        };
        let settings = KeyInputs::settings_hash(stage);
        let (first, first_address) =
            first_with_settings.entry(settings).or_insert((&stage.name, address.clone()));
        if *first_address != address {
            let message = format!(
                "`{}` would take the replies of `{first}`, since a server is known by its host alone",
                stage.name
            );
            let hint = "give each server a `server_id` of its own, or the same one if they serve the same model";
            diagnostics.push(stage.declaration.yaml_path_of("url").value_error(message).hint(hint));
        }
    }
    diagnostics
}
