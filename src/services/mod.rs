//! Clients for services outside this process: HTTP servers, the Hugging Face Hub and Slurm.

pub mod chat;
pub mod download;
pub mod endpoint;
pub mod http;
pub mod hub;
pub mod requests;
mod retry_delay;
pub mod slurm;
