//! Black-box tests: the real programs, set up as a user would, against a real store and API server.
//!
//! They are one program so that they can share rigs. Run one with `scripts/test NAME`.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

#[macro_use]
#[path = "../common/checks.rs"]
mod checks;
mod support;

mod audit;
mod certificates;
mod chaos;
mod chart;
mod cli;
mod control;
mod copiers;
mod declared;
mod demo;
mod direct;
mod discovery;
mod failover;
mod files;
mod floods;
mod golden;
mod grants;
mod grants_files;
mod identity;
mod init;
mod installer;
mod interposer;
mod interruptions;
mod introductions;
mod inventory;
mod isolation;
mod leaks;
mod lease_ends;
mod leases;
mod limits;
mod log_levels;
mod manners;
mod memory;
mod migration;
mod modes;
mod monitoring;
mod network;
mod own_files;
mod polling;
mod port_chart;
mod pulls;
mod relay;
mod report;
mod restarts;
mod restore;
mod rotation;
mod s3;
mod score;
mod shared_grants;
mod signing_keys;
mod soak;
mod stand_ins;
mod static_roles;
mod status;
mod store;
mod store_answers;
mod suggestions;
mod templates;
mod tenants;
mod terraform;
mod upgrade;
mod upgrade_in_the_lab;
mod values;
mod volumes;
