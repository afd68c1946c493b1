//! The verbs layer on real devices.

#[path = "../support/mod.rs"]
mod support;

mod transfer;
