//! One workload that uses a bit of everything, for the chaos run and the soak.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
use cloudtaser_protocol::launch::WITH_STAND_INS;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::eu::EuHost;
use crate::operator::Operator;
use crate::process::{Daemon, static_wrapper};
use crate::s3::{Backend, Minio, S3Proxy};
use crate::shell::Shell;
use crate::stand_in::{add_certificate_role, as_a_volume};
use crate::store::Store;

pub const PATH: &str = "secret/data/load/db";
const S3_PATHS: [&str; 2] = ["secret/data/load/s3", "transit/keys/load"];
/// Each is renewed after two thirds of this, and what is left outlasts any one fault.
const CERTIFICATE_LIFETIME: &str = "60s";

pub struct Load<'a> {
    operator: &'a Operator,
    broker: SocketAddr,
    workload: String,
    value: String,
    signing_path: &'static str,
    backend: Backend,
    folder: PathBuf,
}

/// How a pod gets the value.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Annotation,
    StandIn,
    /// A stand-in that has a certificate too.
    Certificate,
}

impl Way {
    /// The share that each has of the load.
    pub const MIX: [Self; 4] = [
        Self::Annotation,
        Self::Annotation,
        Self::StandIn,
        Self::Certificate,
    ];
}

pub struct Pod {
    pub name: String,
    way: Way,
    value: String,
    shell: Shell,
    run_folder: TempDir,
}

/// A running S3 proxy, and its client.
pub struct Bucket {
    pub proxy: S3Proxy,
    client: Shell,
}

impl<'a> Load<'a> {
    /// The pods reach the operator at `broker`.
    pub fn set_up(
        folder: &Path,
        store: &Store,
        eu: &EuHost,
        cluster: &str,
        operator: &'a Operator,
        broker: SocketAddr,
    ) -> Result<Self> {
        let workload = format!("{}/app", operator.namespace);
        let value = format!("value-{:x}", fastrand::u64(..));
        let backend = Minio::start(&folder.join("minio"), &["load"])?;
        let role = json!({ "allow_any_name": true, "key_type": "ec", "ttl": CERTIFICATE_LIFETIME, "no_store": true });
        let signing_path = add_certificate_role(store, role)?;
        store.admin("POST", "sys/mounts/transit", json!({ "type": "transit" }))?;
        store.put(PATH, json!({ "PW": value }))?;
        store.put(S3_PATHS[0], backend.credentials())?;
        eu.grant(&format!(
            "{cluster} {workload} {PATH} {signing_path} {}",
            S3_PATHS.join(" ")
        ))?;
        Ok(Self {
            operator,
            broker,
            workload,
            value,
            signing_path,
            backend,
            folder: folder.into(),
        })
    }

    pub fn new_pod(&self, way: Way) -> Result<Pod> {
        let kubernetes = &self.operator.kubernetes;
        let pod = kubernetes.pod(&self.workload)?;
        let token = kubernetes.pod_token(&pod, POD_TOKEN_AUDIENCE)?;
        let own_paths = if way == Way::Annotation { PATH } else { "" };
        let mut shell = self.operator.shell.with("WRAPPER", static_wrapper()?);
        for (name, value) in self.operator.wrapper_settings(&pod, &token, own_paths)? {
            shell = shell.with(&name, value);
        }
        shell = shell.with("CLOUDTASER_WRAPPER_BROKER", self.broker.to_string());
        let run_folder = TempDir::new_in("/dev/shm")?;
        if way != Way::Annotation {
            shell = shell
                .with(
                    "CLOUDTASER_WRAPPER_STAND_INS",
                    as_a_volume(&self.stand_in(way))?,
                )
                .with("CLOUDTASER_WRAPPER_RUN_FOLDER", run_folder.path())
                .with("KEYS", run_folder.path().join("mount.0"));
        }
        Ok(Pod {
            name: pod.name,
            way,
            value: self.value.clone(),
            shell,
            run_folder,
        })
    }

    /// In a pod of its own. Each has the same bucket and key.
    pub fn start_proxy(&self) -> Result<Bucket> {
        let folder = self.folder.join(format!("proxy-{:08x}", fastrand::u32(..)));
        let host = S3Proxy::host(
            &folder,
            self.operator,
            &self.workload,
            &self.backend,
            S3_PATHS,
        )?;
        let proxy = S3Proxy::start(
            &host.with("CLOUDTASER_S3_BROKER", self.broker.to_string()),
            "",
        )?;
        let client = proxy
            .variables()
            .into_iter()
            .fold(host, |shell, (name, value)| shell.with(name, value));
        Ok(Bucket { proxy, client })
    }

    fn stand_in(&self, way: Way) -> Value {
        let certificate = (way == Way::Certificate)
            .then(|| json!({ "path": self.signing_path, "commonName": "web" }));
        json!({ "keys": { "PW": { "path": PATH, "field": "PW" } }, "certificate": certificate, "rotation": "signal" })
    }
}

impl Pod {
    /// Runs an app that ends at once, and fails unless that had what it should.
    pub fn run_once(&self) -> Result<()> {
        let line = match self.way {
            Way::Annotation => r#""$WRAPPER" printenv PW"#.into(),
            Way::StandIn => format!(r#""$WRAPPER" {WITH_STAND_INS} cat "$KEYS/PW""#),
            Way::Certificate => format!(
                r#""$WRAPPER" {WITH_STAND_INS} sh -c 'cd "$KEYS" && grep -q CERTIFICATE tls.crt && grep -q KEY tls.key && cat PW'"#
            ),
        };
        ensure!(
            self.shell.run(&line)?.trim_end() == self.value,
            "it got a wrong value"
        );
        Ok(())
    }

    /// Its app prints `the app starts`, and stays. A variable's change restarts it, and for a file's it prints `signalled`.
    pub fn keep_running(&self) -> Result<Daemon> {
        let wrapper = static_wrapper()?.display().to_string();
        let (rotation, mut command) = match self.way {
            Way::Annotation => ("restart", vec![wrapper.as_str()]),
            Way::StandIn | Way::Certificate => ("signal", vec![wrapper.as_str(), WITH_STAND_INS]),
        };
        command.extend(["sh", "-c", "trap 'echo signalled' HUP; trap exit TERM; echo the app starts; while :; do sleep 0.5; done"]);
        let app = self
            .shell
            .with("CLOUDTASER_WRAPPER_ROTATION", rotation)
            .daemon(&self.name, &command)?;
        app.wait_for_log("the app starts", 1)?;
        Ok(app)
    }

    pub fn file(&self, key: &str) -> Result<String> {
        Ok(fs::read_to_string(
            self.run_folder.path().join("mount.0").join(key),
        )?)
    }

    pub fn check_certificate_is_valid(&self) -> Result<()> {
        self.shell
            .run(r#"openssl x509 -checkend 0 -in "$KEYS/tls.crt""#)
            .map(drop)
    }
}

impl Bucket {
    pub fn put(&self, name: &str, content: &str) -> Result<()> {
        self.curl(
            &format!("-X PUT --data-binary @- $AWS_ENDPOINT_URL/load/{name}"),
            content,
        )
        .map(drop)
    }

    pub fn check(&self, name: &str, content: &str) -> Result<()> {
        let read = self.curl(&format!("$AWS_ENDPOINT_URL/load/{name}"), "")?;
        ensure!(read == content, "the object {name} came back changed");
        Ok(())
    }

    fn curl(&self, words: &str, input: &str) -> Result<String> {
        let signing = "--aws-sigv4 aws:amz:$AWS_REGION:s3 --user $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'";
        self.client.feed(
            &format!("curl --no-progress-meter --fail {signing} {words}"),
            input,
        )
    }
}
