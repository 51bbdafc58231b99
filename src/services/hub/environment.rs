//! Reads the environment variables that configure Hugging Face's own tools.

use std::env;
use std::path::PathBuf;

/// Returns whether `HF_HUB_OFFLINE` is set to a true value.
pub fn is_offline() -> bool {
    env_var("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Returns the base URL of the Hub, or of the user's mirror.
pub fn endpoint() -> String {
    env_var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

/// Returns `HF_TOKEN`, or else the token that logging in with the Python tools saved.
pub fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(hf_home()?.join("token")).ok();
    env_var("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned())
}

/// Returns the folder that holds every cached repository.
pub fn cache_root() -> Option<PathBuf> {
    env_var("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(hf_home()?.join("hub")))
}

fn hf_home() -> Option<PathBuf> {
    if let Some(folder) = env_var("HF_HOME") {
        return Some(folder.into());
    }
    let user_cache = match env_var("XDG_CACHE_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => env::home_dir()?.join(".cache"),
    };
    Some(user_cache.join("huggingface"))
}

/// Returns a variable's value. An empty value counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
