//! Tests the reading of `config.json`.

use serde_json::json;

use super::family_configs::family_configs;
use super::tiny;
use crate::model::families::describe;

#[test]
fn a_config_from_transformers_5_reads_like_an_older_one() {
    let old = tiny::config("qwen2");
    let mut new = old.clone();
    new["rope_parameters"] =
        json!({"rope_type": "default", "rope_theta": new["rope_theta"].take()});
    new["sliding_window"] = json!(null);
    let rope = |config| describe(config).unwrap().ropes().next().unwrap().clone();
    assert_eq!(rope(&new), rope(&old));
}

#[test]
fn what_the_decoder_cannot_run_is_refused_by_name() {
    for (family, field, value, cause) in [
        ("qwen3_5", "/model_type", json!("qwen3_5_moe"), "mixture of experts"),
        ("gemma4", "/text_config/enable_moe_block", json!(true), "mixture of experts"),
        ("gemma4_text", "/use_bidirectional_attention", json!("all"), "makes an encoder"),
        ("gemma4_text", "/num_kv_shared_layers", json!(4), "leaves layer 1 no layer of its kind"),
        (
            "gemma4_text",
            "/per_layer_config",
            json!({"01": {"sliding_window": 2}}),
            "`sliding_window` in",
        ),
        ("qwen3_5_text", "/linear_num_value_heads", json!(3), "cannot share 2 key heads"),
        ("qwen3_5_text", "/layer_types", json!(["mamba"]), "`mamba` are not supported"),
    ] {
        let (_, mut config) =
            family_configs().into_iter().find(|(name, _)| *name == family).unwrap();
        let (parent, name) = field.rsplit_once('/').unwrap();
        config.pointer_mut(parent).unwrap()[name] = value;
        let error = format!("{:#}", describe(&config).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_text_models_tensors_are_found_under_flat_and_nested_names() {
    for (_, config) in family_configs() {
        let model = describe(&config).unwrap();
        for root in ["model", "model.language_model", "language_model.model"] {
            assert_eq!(
                model.tensor_name(&format!("{root}.embed_tokens.weight")),
                model.embedding_name()
            );
            let in_adapter =
                |root: &str| format!("base_model.model.{root}.layers.0.mlp.up_proj.lora_A.weight");
            assert_eq!(model.tensor_name(&in_adapter(root)), in_adapter(model.root_module));
        }
        let vision = "model.vision_tower.encoder.layers.0.mlp.up_proj.weight";
        assert_eq!(model.tensor_name(vision), vision);
    }
}
