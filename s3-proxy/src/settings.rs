//! The options that every command has.

use std::path::PathBuf;
use std::time::Duration;

use cloudtaser_protocol::transit::TransitKey;
use cloudtaser_protocol::{RoleName, SecretPath, s3};

/// With the path spelt out, clap takes one value for the whole list.
pub type List<T> = std::vec::Vec<T>;

#[derive(clap::Args)]
pub struct Settings {
    /// The provider's endpoint
    #[arg(long, env = "CLOUDTASER_S3_BACKEND", value_name = "URL", value_parser = s3::parse_backend)]
    pub backend: String,
    #[arg(long, env = "CLOUDTASER_S3_REGION", default_value = s3::DEFAULT_REGION, value_parser = s3::parse_name)]
    pub region: String,
    /// A CA as PEM, which the backend's certificate must then come from
    #[arg(
        long,
        env = "CLOUDTASER_S3_BACKEND_CA",
        hide_env_values = true,
        allow_hyphen_values = true,
        value_name = "PEM"
    )]
    pub backend_ca: Option<String>,
    /// The store path of the backend's credentials
    #[arg(long, env = "CLOUDTASER_S3_CREDENTIALS", value_name = "PATH")]
    pub credentials: SecretPath,
    /// The Transit key for new objects, and after it any that older objects are under
    #[arg(long = "key", env = "CLOUDTASER_S3_KEY", value_name = "PATH,…", value_parser = s3::parse_keys)]
    pub keys: List<TransitKey>,
    /// How long keys stay usable after the Port last confirmed the grant
    #[arg(long, env = "CLOUDTASER_S3_KEY_LIFETIME", default_value = "5m", value_name = "TIME", value_parser = s3::parse_key_lifetime)]
    pub key_lifetime: Duration,
    /// Where in each bucket unfinished uploads are kept. Clients neither see nor reach it
    #[arg(long, env = "CLOUDTASER_S3_UPLOAD_PREFIX", default_value = ".cloudtaser-uploads/", value_name = "PREFIX", value_parser = s3::parse_upload_prefix)]
    pub upload_prefix: String,
    /// Buckets whose objects were copied past the proxy into those that it serves, as for a replica
    #[arg(long, env = "CLOUDTASER_S3_FORMER_BUCKETS", default_value = "", value_name = "NAME,…", value_parser = s3::parse_names)]
    pub former_buckets: List<String>,

    #[arg(long, env = "CLOUDTASER_S3_BROKER", value_name = "HOST:PORT")]
    pub broker: String,
    /// The cluster's public key
    #[arg(long, env = "CLOUDTASER_S3_CLUSTER_KEY_FILE", value_name = "FILE")]
    pub cluster_key_file: PathBuf,
    /// This pod's token, with the audience cloudtaser
    #[arg(long, env = "CLOUDTASER_S3_TOKEN_FILE", value_name = "FILE")]
    pub token_file: PathBuf,
    /// This container's name in its pod
    #[arg(long, env = "CLOUDTASER_S3_CONTAINER", default_value = s3::CONTAINER, value_name = "NAME")]
    pub container: String,
    /// The store role [default: the workload's own]
    #[arg(long, env = "CLOUDTASER_S3_ROLE")]
    pub role: Option<RoleName>,
}
