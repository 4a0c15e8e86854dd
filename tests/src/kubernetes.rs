//! A real etcd and API server. On loopback there is no kubelet, so the rig does its two jobs that matter there:
//! it reports a pod's address, and asks for the pod's token.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::certificates::Authority;
use crate::process::Daemon;
use crate::shell::Shell;
use crate::{PATIENCE, free_address};

pub const ISSUER: &str = "https://kubernetes.default.svc";
/// The one container of each pod.
pub const CONTAINER: &str = "app";

pub struct Kubernetes {
    /// Has `KUBECONFIG` set, for an administrator.
    pub shell: Shell,
    pub server: Daemon,
    _etcd: Daemon,
    pub address: SocketAddr,
    admin_token: String,
    http: Client,
}

#[derive(Clone)]
pub struct Pod {
    pub namespace: String,
    pub service_account: String,
    pub name: String,
    pub uid: String,
}

impl Kubernetes {
    /// On loopback, with our resources defined.
    pub fn start(folder: &Path) -> Result<Self> {
        Self::start_with(folder, "")
    }

    pub fn start_with(folder: &Path, options: &str) -> Result<Self> {
        let kubernetes = Self::start_at(
            folder,
            free_address(),
            &format!("kube-apiserver --endpoint-reconciler-type none {options}"),
        )?;
        kubernetes
            .shell
            .step("cloudtaser-operator crds | kubectl apply -f -", "")?;
        kubernetes
            .shell
            .run("kubectl wait --for condition=Established crd --all")?;
        Ok(kubernetes)
    }

    /// `command` starts the API server, and gets the usual options after its own.
    pub fn start_at(folder: &Path, address: SocketAddr, command: &str) -> Result<Self> {
        let shell = Shell::new("cluster", folder)?.with("KUBECONFIG", folder.join("kubeconfig"));
        let authority = Authority::new()?;
        let identity = authority.issue(&[address.ip().to_string(), "10.96.0.1".into()])?;
        let admin_token = format!(
            "{:032x}",
            u128::from_be_bytes(cloudtaser_protocol::random_bytes())
        );
        let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?;
        for (name, content) in [
            ("ca.pem", authority.pem()),
            ("tls.pem", identity.certificate),
            ("tls.key", identity.key),
            (
                "tokens.csv",
                format!("{admin_token},admin,1,system:masters\n"),
            ),
            ("signing.key", signing_key.serialize_pem()),
            ("published.keys", signing_key.serialize_pem()),
        ] {
            fs::write(folder.join(name), content)?;
        }

        // etcd has no authentication, so it listens on sockets in the rig's private folder. It wants them as HOST:PORT.
        let etcd = "etcd --data-dir etcd --listen-client-urls unix://etcd:1 --advertise-client-urls unix://etcd:1 \
                    --listen-peer-urls unix://etcd:2 --initial-advertise-peer-urls unix://etcd:2 \
                    --initial-cluster default=unix://etcd:2 --enable-grpc-gateway=false";
        let etcd = shell.daemon_line("etcd", etcd)?;
        etcd.wait_for_log("ready to serve client requests", 1)?;
        let server = format!(
            "{command} --etcd-servers unix:etcd:1 --bind-address {ip} --secure-port {port} --advertise-address {ip} \
             --tls-cert-file tls.pem --tls-private-key-file tls.key \
             --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 \
             --service-account-issuer {ISSUER} --service-account-key-file published.keys \
             --service-account-signing-key-file signing.key",
            ip = address.ip(),
            port = address.port(),
        );
        let server = shell.daemon_line("apiserver", &server)?;

        _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let trusted = reqwest::Certificate::from_pem(authority.pem().as_bytes())?;
        let http = Client::builder()
            .tls_certs_only([trusted])
            .no_proxy()
            .timeout(PATIENCE)
            .build()?;
        let kubernetes = Self {
            shell,
            server,
            _etcd: etcd,
            address,
            admin_token,
            http,
        };
        kubernetes.write_kubeconfig(&folder.join("kubeconfig"), &kubernetes.admin_token)?;
        kubernetes.server.wait_until("the API server", || {
            kubernetes.api("GET", "/readyz", Value::Null)
        })?;
        Ok(kubernetes)
    }

    /// The key that signs service account tokens, as PEM.
    pub fn signing_key_file(&self) -> PathBuf {
        self.shell.folder.join("signing.key")
    }

    /// Restarts the API server. The keys are PEM.
    pub fn change_keys(&self, signing: &str, published: &[&str]) -> Result<()> {
        self.change_keys_with(signing, published, &[])
    }

    pub fn change_keys_with(
        &self,
        signing: &str,
        published: &[&str],
        first_options: &[&str],
    ) -> Result<()> {
        fs::write(self.signing_key_file(), signing)?;
        fs::write(self.shell.folder.join("published.keys"), published.concat())?;
        self.server.restart_with(first_options)?;
        self.server
            .wait_until("the API server", || self.api("GET", "/readyz", Value::Null))
            .map(drop)
    }

    pub fn write_kubeconfig(&self, file: &Path, token: &str) -> Result<()> {
        let cluster = json!({ "server": format!("https://{}", self.address), "certificate-authority": self.shell.folder.join("ca.pem") });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "rig",
            "contexts": [{ "name": "rig", "context": { "cluster": "rig", "user": "rig" } }],
            "clusters": [{ "name": "rig", "cluster": cluster }],
            "users": [{ "name": "rig", "user": { "token": token } }],
        });
        Ok(fs::write(file, config.to_string())?)
    }

    /// A request as an administrator. It must succeed, except that making what exists is fine.
    pub fn api(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let mut request = self
            .http
            .request(method.parse()?, format!("https://{}{path}", self.address));
        if !body.is_null() {
            let kind = if method == "PATCH" {
                "application/merge-patch+json"
            } else {
                "application/json"
            };
            request = request.header("Content-Type", kind).body(body.to_string());
        }
        let response = request.bearer_auth(&self.admin_token).send()?;
        let (status, text) = (response.status(), response.text()?);
        ensure!(
            status.is_success() || text.contains("AlreadyExists"),
            "{method} {path} gave {status}: {text}"
        );
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    /// A running pod of `NAMESPACE/SERVICE_ACCOUNT` at 127.0.0.1, where connections on loopback come from.
    pub fn pod(&self, workload: &str) -> Result<Pod> {
        self.pod_with(workload, json!({}))
    }

    /// With further fields in its spec.
    pub fn pod_with(&self, workload: &str, spec: Value) -> Result<Pod> {
        let pod = self.create_pod(workload, spec)?;
        self.set_status(&pod, "Running", "127.0.0.1")?;
        Ok(pod)
    }

    pub fn pod_without_address(&self, workload: &str) -> Result<Pod> {
        self.create_pod(workload, json!({}))
    }

    fn create_pod(&self, workload: &str, mut spec: Value) -> Result<Pod> {
        let (namespace, account) = workload
            .split_once('/')
            .context("not NAMESPACE/SERVICE_ACCOUNT")?;
        let base = format!("/api/v1/namespaces/{namespace}");
        self.api(
            "POST",
            "/api/v1/namespaces",
            json!({ "metadata": { "name": namespace } }),
        )?;
        self.api(
            "POST",
            &format!("{base}/serviceaccounts"),
            json!({ "metadata": { "name": account } }),
        )?;
        let name = format!("app-{:08x}", fastrand::u32(..));
        let fields = spec.as_object_mut().context("the spec is no object")?;
        fields.insert("serviceAccountName".into(), account.into());
        fields
            .entry("containers")
            .or_insert(json!([{ "name": CONTAINER, "image": "example/app:1" }]));
        let pod = self.api(
            "POST",
            &format!("{base}/pods"),
            json!({ "metadata": { "name": name }, "spec": spec }),
        )?;
        Ok(Pod {
            namespace: namespace.into(),
            service_account: account.into(),
            name,
            uid: text_at(&pod, "/metadata/uid")?,
        })
    }

    pub fn set_status(&self, pod: &Pod, phase: &str, address: &str) -> Result<()> {
        let status = json!({ "status": { "phase": phase, "podIP": address, "podIPs": [{ "ip": address }] } });
        self.api("PATCH", &format!("{}/status", pod.path()), status)
            .map(drop)
    }

    pub fn pod_token(&self, pod: &Pod, audience: &str) -> Result<String> {
        let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid });
        self.token(
            &pod.namespace,
            &pod.service_account,
            json!({ "audiences": [audience], "boundObjectRef": bound }),
        )
    }

    pub fn token(&self, namespace: &str, account: &str, spec: Value) -> Result<String> {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        text_at(
            &self.api("POST", &path, json!({ "spec": spec }))?,
            "/status/token",
        )
    }
}

impl Pod {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }
}

pub fn text_at(value: &Value, pointer: &str) -> Result<String> {
    value
        .pointer(pointer)
        .and_then(Value::as_str)
        .map(String::from)
        .with_context(|| format!("nothing at {pointer}"))
}
