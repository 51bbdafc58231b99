//! The binary, used as people use it. One test program, since linking is most of their time.

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod data;
mod downloads;
mod evaluation;
mod mistakes;
mod models;
mod precision;
mod real_data;
mod shipped;
mod training;
