//! Keeps the replies of services in the store, so that no request is paid for twice.

use anyhow::Result;
use serde_json::Value;

use crate::services::requests::ReplyCache;
use crate::store::{Hash, Store};

/// The store's namespace for the replies of services.
const REPLIES_NAMESPACE: &str = "replies";

impl ReplyCache for Store {
    fn get(&self, request: [&str; 3]) -> Option<Value> {
        self.get_json(REPLIES_NAMESPACE, Hash::of_parts(request))
    }

    fn put(&self, request: [&str; 3], reply: &Value) -> Result<()> {
        self.put_json_durably(REPLIES_NAMESPACE, Hash::of_parts(request), reply)
    }
}
