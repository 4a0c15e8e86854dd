//! Finds out what is wrong, with the cluster or with one pod.

pub mod bundle;
pub mod deliveries;
pub mod health;
pub mod hops;
pub mod injection;
pub mod pod_cause;
pub mod providers;
mod pull_cause;
pub mod stand_ins;
pub mod start;
pub mod volume_cause;
pub mod why;
mod workload_cause;
mod wrapper_output;
