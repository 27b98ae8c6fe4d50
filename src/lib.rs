#![allow(dead_code)]
mod change;
mod error;
mod hudi;
mod storage;
mod format;
mod dataflow;
mod service;
mod write;
