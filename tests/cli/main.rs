//! The binary, used as people use it. One test program, since linking is most of their time.

#[path = "../common/mod.rs"]
mod common;

mod cache;
mod chat;
mod crashes;
mod data;
mod docs;
mod downloads;
mod editing;
mod evaluation;
mod files;
mod gc;
mod history;
mod llama_server;
mod lock;
mod matrix;
mod mistakes;
mod models;
mod papers;
mod precision;
mod preferences;
mod promises;
mod qa;
mod real_data;
mod remote;
mod report;
mod resume;
mod s3;
mod search;
mod shipped;
mod slurm;
mod staleness;
mod training;
mod variants;
