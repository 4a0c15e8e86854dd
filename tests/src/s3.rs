//! S3 backends, and the proxy in front of one.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use anyhow::{Result, ensure};
use cloudtaser_protocol::{POD_TOKEN_AUDIENCE, random_bytes};
use serde_json::json;

use crate::free_address;
use crate::kubernetes::CONTAINER;
use crate::operator::Operator;
use crate::process::Daemon;
use crate::shell::Shell;

pub const REGION: &str = "us-east-1";
const ACCESS_KEY: &str = "cloudtaser";

pub struct Backend {
    pub url: String,
    pub access_key: String,
    pub secret_key: String,
    pub daemon: Daemon,
    /// Its data is in the folder `data`.
    pub shell: Shell,
}

pub struct Minio;
pub struct Garage;

pub struct S3Proxy {
    pub port: u16,
    pub daemon: Daemon,
    secret_key: String,
}

impl Minio {
    pub fn start(folder: &Path, buckets: &[&str]) -> Result<Backend> {
        Self::start_at(&Shell::new("s3", folder)?, free_address(), buckets)
    }

    pub fn start_at(shell: &Shell, address: SocketAddr, buckets: &[&str]) -> Result<Backend> {
        for bucket in buckets {
            fs::create_dir_all(shell.folder.join("data").join(bucket))?;
        }
        let (access_key, secret_key) = ("backend".to_owned(), random_key());
        let shell = shell
            .with("MINIO_ROOT_USER", &access_key)
            .with("MINIO_ROOT_PASSWORD", &secret_key)
            .with("MINIO_BROWSER", "off")
            .with("MINIO_UPDATE", "off");
        let daemon = shell.daemon_line(
            "minio",
            &format!("minio server data --quiet --address {address}"),
        )?;
        let url = format!("http://{address}");
        let is_healthy = format!(
            "python3 -c 'import urllib.request as r; r.urlopen(\"{url}/minio/health/cluster\")'"
        );
        daemon.wait_until("MinIO", || shell.run(&is_healthy))?;
        Ok(Backend {
            url,
            access_key,
            secret_key,
            daemon,
            shell,
        })
    }
}

impl Garage {
    pub fn start(folder: &Path) -> Result<Backend> {
        let (address, rpc) = (free_address(), free_address());
        let shell = Shell::new("s3", folder)?.with("GARAGE_CONFIG_FILE", "garage.toml");
        let settings = format!(
            "metadata_dir = 'meta'\ndata_dir = 'data'\ndb_engine = 'sqlite'\nreplication_factor = 1\nrpc_bind_addr = '{rpc}'\n\
             rpc_public_addr = '{rpc}'\nrpc_secret = '{}{}'\n[s3_api]\ns3_region = '{REGION}'\napi_bind_addr = '{address}'\n",
            random_key(),
            random_key()
        );
        fs::write(folder.join("garage.toml"), settings)?;
        let daemon = shell.daemon_line("garage", "garage server")?;
        daemon.wait_until("Garage", || shell.run("garage status"))?;
        let (access_key, secret_key) = (format!("GK{:024x}", 1), random_key() + &random_key());
        shell.run(&format!(
            "garage layout assign -z one -c 10G $(garage node id -q | cut -c1-16) && garage layout apply --version 1 && \
             garage key import --yes {access_key} {secret_key} && garage key allow --create-bucket {access_key}"
        ))?;
        Ok(Backend {
            url: format!("http://{address}"),
            access_key,
            secret_key,
            daemon,
            shell,
        })
    }
}

impl Backend {
    /// As the store holds them for the proxy.
    pub fn credentials(&self) -> serde_json::Value {
        json!({ "access_key": self.access_key, "secret_key": self.secret_key })
    }

    pub fn variables(&self) -> [(&'static str, String); 3] {
        [
            ("BACKEND_URL", self.url.clone()),
            ("BACKEND_ACCESS_KEY", self.access_key.clone()),
            ("BACKEND_SECRET_KEY", self.secret_key.clone()),
        ]
    }
}

impl S3Proxy {
    /// A host on which `cloudtaser-s3-proxy` runs as a new pod of the workload.
    pub fn host(
        folder: &Path,
        operator: &Operator,
        workload: &str,
        backend: &Backend,
        [credentials, key]: [&str; 2],
    ) -> Result<Shell> {
        let pod = operator.kubernetes.pod(workload)?;
        Self::host_with_token(
            folder,
            operator,
            &operator.kubernetes.pod_token(&pod, POD_TOKEN_AUDIENCE)?,
            backend,
            [credentials, key],
        )
    }

    pub fn host_with_token(
        folder: &Path,
        operator: &Operator,
        token: &str,
        backend: &Backend,
        [credentials, key]: [&str; 2],
    ) -> Result<Shell> {
        let shell = Shell::new("pod", folder)?;
        fs::write(folder.join("token"), token)?;
        Ok(shell
            .with("CLOUDTASER_S3_BROKER", operator.broker.to_string())
            .with(
                "CLOUDTASER_S3_CLUSTER_KEY_FILE",
                operator.shell.folder.join("cluster-key"),
            )
            .with("CLOUDTASER_S3_TOKEN_FILE", "token")
            .with("CLOUDTASER_S3_CONTAINER", CONTAINER)
            .with("CLOUDTASER_S3_BACKEND", &backend.url)
            .with("CLOUDTASER_S3_CREDENTIALS", credentials)
            .with("CLOUDTASER_S3_KEY", key))
    }

    /// `options` are further plain words.
    pub fn start(host: &Shell, options: &str) -> Result<Self> {
        let (port, secret_key) = (crate::free_port(), random_key());
        let host = host.with(
            "CLOUDTASER_S3_LOCAL_CLIENT",
            format!("{ACCESS_KEY}:{secret_key}"),
        );
        let daemon = host.daemon_line(
            &format!("proxy-{port}"),
            &format!("cloudtaser-s3-proxy serve --port {port} {options}"),
        )?;
        let proxy = Self {
            port,
            daemon,
            secret_key,
        };
        proxy.wait_until_it_listens()?;
        Ok(proxy)
    }

    pub fn wait_until_it_listens(&self) -> Result<()> {
        self.daemon.wait_until("the S3 proxy", || {
            ensure!(
                TcpStream::connect(("127.0.0.1", self.port)).is_ok(),
                "it does not listen"
            );
            Ok(())
        })
    }

    pub fn variables(&self) -> [(&'static str, String); 6] {
        [
            (
                "AWS_ENDPOINT_URL",
                format!("http://127.0.0.1:{}", self.port),
            ),
            ("AWS_REGION", REGION.into()),
            ("AWS_DEFAULT_REGION", REGION.into()),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", self.secret_key.clone()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ]
    }
}

fn random_key() -> String {
    format!("{:032x}", u128::from_be_bytes(random_bytes()))
}
