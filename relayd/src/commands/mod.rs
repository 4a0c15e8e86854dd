//! The commands that an administrator runs beside the relay.

pub mod remove;
pub mod settings;
pub mod status;
pub mod tenants;

pub mod running_relay;
