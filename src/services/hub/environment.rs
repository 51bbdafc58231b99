//! Reads the environment variables that configure Hugging Face's own tools, as those tools do.

use std::env;
use std::path::PathBuf;

use regex::{Captures, Regex};

/// Returns whether `HF_HUB_OFFLINE`, or its older name, is set to a true value.
pub fn is_offline() -> bool {
    let value = env_var("HF_HUB_OFFLINE").or_else(|| env_var("TRANSFORMERS_OFFLINE"));
    value.is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Returns the base URL of the Hub, or of the user's mirror.
pub fn endpoint() -> String {
    env_var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

/// Returns `HF_TOKEN`, or else the token that logging in with the Python tools saved.
pub fn token() -> Option<String> {
    let saved = || {
        let path = path_var("HF_TOKEN_PATH").or_else(|| Some(hf_home()?.join("token")))?;
        std::fs::read_to_string(path).ok()
    };
    let token = env_var("HF_TOKEN").or_else(|| env_var("HUGGING_FACE_HUB_TOKEN")).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Returns the folder that holds every cached repository.
pub fn cache_root() -> Option<PathBuf> {
    let named = path_var("HF_HUB_CACHE").or_else(|| path_var("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(hf_home()?.join("hub")))
}

fn hf_home() -> Option<PathBuf> {
    let user_cache =
        || path_var("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_var("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// Returns the path in a variable, with a leading `~` and any `$NAME` or `${NAME}` expanded.
fn path_var(name: &str) -> Option<PathBuf> {
    let reference = Regex::new(r"\$\{?(\w+)\}?").ok()?;
    let expand = |found: &Captures| env::var(&found[1]).unwrap_or_else(|_| found[0].to_owned());
    let path = PathBuf::from(&*reference.replace_all(&env_var(name)?, expand));
    Some(match path.strip_prefix("~") {
        Ok(rest) => env::home_dir()?.join(rest),
        Err(_) => path,
    })
}

/// Returns a variable's value. An empty value counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
