//! Finds and reads the results of stages, in the local store or on a remote.

mod history;
mod lookup;
mod pin;
mod read;
mod remote;

pub use self::remote::{LostBlobError, RemoteCache};
