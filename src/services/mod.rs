//! Clients for what lies outside this machine.

pub mod http;
pub mod hub;
