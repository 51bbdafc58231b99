//! Finds a model's tensors among the names that different checkpoints and adapters give them.

use super::ModelConfig;

pub const LM_HEAD: &str = "lm_head.weight";

/// The `root_module` of a text model that is part of a multimodal one.
pub const NESTED_TEXT_MODEL: &str = "model.language_model";

/// Each start of a name with which transformers has stored the text model, the longest first.
const STORED_ROOTS: [&str; 3] = ["model.language_model.", "language_model.model.", "model."];
/// PEFT puts this before the name of a module.
const ADAPTER_PREFIX: &str = "base_model.model.";

impl ModelConfig {
    /// Returns the name by which this model knows a stored tensor.
    ///
    /// transformers can load only the text model of a multimodal checkpoint. It then saves the
    /// weights under the nested names with a text config, and PEFT saves an adapter under the flat
    /// ones. So both are read for either kind of config.
    pub fn tensor_name(&self, stored: &str) -> String {
        let name = stored.strip_prefix(ADAPTER_PREFIX).unwrap_or(stored);
        let prefix = &stored[..stored.len() - name.len()];
        let is_in_text_model = |rest: &&str| {
            ["layers.", "embed_tokens", "norm.", "per_layer_"]
                .iter()
                .any(|part| rest.starts_with(part))
        };
        match STORED_ROOTS.iter().find_map(|root| name.strip_prefix(root)).filter(is_in_text_model)
        {
            Some(rest) => format!("{prefix}{}.{rest}", self.root_module),
            None => stored.replacen("language_model.lm_head.", "lm_head.", 1),
        }
    }
}
