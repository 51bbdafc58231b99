//! Clients for what lies outside this process.

pub mod chat;
pub mod endpoint;
pub mod http;
pub mod hub;
pub mod requests;
pub mod slurm;
