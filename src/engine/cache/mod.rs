//! Finds and reads the results of stages, in the local store or on a remote. It also keeps the
//! replies of services.

mod history;
mod lookup;
mod pin;
mod read;
mod remote;
mod replies;

pub use self::remote::{LostBlobError, RemoteCache};
