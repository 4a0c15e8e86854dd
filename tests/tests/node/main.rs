//! Tests on a real node: the chart, admission and real pods, in one shared lab. They need root.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

#[macro_use]
#[path = "../common/checks.rs"]
mod checks;
#[path = "../common/differential/mod.rs"]
mod suite;
#[macro_use]
mod support;
mod turns;

mod certificates;
mod chart_unchanged;
mod cluster_configs;
mod cluster_key;
mod commands;
mod declared;
mod diagnosis;
mod differential;
mod exec;
mod failures;
mod folders;
mod guards;
mod image_volumes;
mod installing;
mod lifecycle;
mod migration;
mod mutation;
mod network;
mod outages;
mod pod_rules;
mod port_in_a_pod;
mod pulls;
mod registries;
mod restarts;
mod rotation;
mod s3;
mod servers;
mod stand_ins;
mod templates;
mod users;
mod validation;
mod webhook;
mod workloads;
