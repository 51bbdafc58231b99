//! The binary, used as people use it. One test program, since linking is most of their time.

mod cache;
mod chat;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod data;
mod downloads;
mod evaluation;
mod llama_server;
mod mistakes;
mod models;
mod precision;
mod qa;
mod real_data;
mod search;
mod shipped;
mod training;
