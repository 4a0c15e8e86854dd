//! Reads image names and Docker configurations, and chooses the credentials for an image as the kubelet does.

mod config;
mod name;
mod pattern;

pub use config::{Credential, DockerConfig, Unusable};
pub use name::{DOCKER_HUB, ImageName, is_digest};
pub use pattern::{fits, normalised};

/// The type of a pull secret, and of its stand-in.
pub const SECRET_TYPE: &str = "kubernetes.io/dockerconfigjson";
/// The key that holds the configuration.
pub const CONFIG_KEY: &str = ".dockerconfigjson";
/// In the store, these three can take its place.
pub const REGISTRY_KEY: &str = "registry";
pub const USERNAME_KEY: &str = "username";
pub const PASSWORD_KEY: &str = "password";
