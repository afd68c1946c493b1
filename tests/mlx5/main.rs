//! What only the mlx5 provider over the model can show: features that the soft devices lack, and ordered faults.

// scripts/test: on=model

#[path = "../support/mod.rs"]
mod support;

mod orders;
