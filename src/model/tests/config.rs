//! Tests the reading of `config.json`.

use serde_json::json;

use super::tiny;
use crate::model::families::describe;

#[test]
fn a_config_from_transformers_5_reads_like_an_older_one() {
    let old = tiny::config("qwen2");
    let mut new = old.clone();
    new["rope_parameters"] =
        json!({"rope_type": "default", "rope_theta": new["rope_theta"].take()});
    new["sliding_window"] = json!(null);
    let rope = |config| describe(config).unwrap().layers.remove(0).attention.rope;
    assert_eq!(rope(&new), rope(&old));
}
