//! The binary, used as people use it. One test program, since linking is most of their time.

#[path = "../common/mod.rs"]
mod common;

mod cache;
mod chat;
mod classification;
mod crashes;
mod data;
mod docs;
mod downloads;
mod editing;
mod evaluation;
mod files;
mod gc;
mod graders;
mod history;
mod hub_splits;
mod likelihood;
mod llama_server;
mod lock;
mod matrix;
mod mistakes;
mod models;
mod papers;
mod precision;
mod preferences;
mod programs;
mod promises;
mod qa;
mod real_data;
mod remote;
mod report;
mod resume;
mod rewards;
mod s3;
mod search;
mod shipped;
mod show;
mod slurm;
mod staleness;
mod starters;
mod strategies;
mod tables;
mod training;
mod training_controls;
mod variants;
