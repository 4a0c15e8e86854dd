//! The pod that mounts both claims. It runs once to copy, and once more to verify.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use cloudtaser_host::note;
use cloudtaser_kube_api::call;
use cloudtaser_protocol::text::{hex_digest, printable};
use cloudtaser_protocol::volume::PLUGIN_PATH;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, LogParams, PostParams};
use serde_json::json;
use tokio::time::sleep;

use super::Arguments;
use crate::target::cluster::Cluster;
use crate::target::diagnose::volume_cause;

const POLL: Duration = Duration::from_secs(2);
const CONTAINER: &str = "copy";
/// Pod Security `baseline` allows each. They let it read every file, and give each copy its owner and mode.
const CAPABILITIES: [&str; 6] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "MKNOD",
    "SETFCAP",
];

#[derive(Clone, Copy)]
pub enum Step {
    Copy,
    Verify,
}

pub struct CopyPod<'a> {
    pub cluster: &'a Cluster,
    pub namespace: &'a str,
    pub arguments: &'a Arguments,
    pub source_id: String,
    pub image: String,
    pub pull_secrets: Vec<String>,
}

impl CopyPod<'_> {
    /// It follows from the destination, so two commands never write to one at once.
    pub fn name(&self) -> String {
        let digest = hex_digest(self.arguments.destination.as_bytes());
        format!("cloudtaser-copy-{}", digest.get(..12).unwrap_or_default())
    }

    pub async fn check_is_admitted(&self) -> Result<()> {
        self.delete().await?;
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let admitted = call(self.pods().create(&dry_run, &self.pod(Step::Copy)?)).await;
        admitted.map(drop).context("the namespace does not admit the pod that copies. It runs as root, which takes Pod Security baseline")
    }

    pub async fn run(&self, step: Step) -> Result<()> {
        let name = self.name();
        let action = match step {
            Step::Copy => "Copying",
            Step::Verify => "Verifying",
        };
        note!("{action}, in the pod {name}. If this command is stopped, run it again.");
        call(self.pods().create(&PostParams::default(), &self.pod(step)?)).await?;
        let mut shown = String::new();
        loop {
            let pod = call(self.pods().get(&name))
                .await
                .context("cannot follow the pod")?;
            let news = match pod
                .status
                .as_ref()
                .and_then(|status| status.phase.as_deref())
            {
                Some("Succeeded") => return self.delete().await,
                Some("Failed") => {
                    let cause = self.last_line().await;
                    self.delete().await?;
                    bail!("the copy is not finished, and the source is unchanged: {cause}");
                }
                Some("Running") => self.last_line().await,
                _ => self.why_pending(&pod).await,
            };
            if news != shown && !news.is_empty() {
                note!("  {news}");
                shown = news;
            }
            sleep(POLL).await;
        }
    }

    async fn why_pending(&self, pod: &Pod) -> String {
        if let Some(cause) = volume_cause::find(self.cluster, pod).await {
            return printable(&format!(
                "{}. {}",
                cause.finding,
                cause.fix.unwrap_or_default()
            ));
        }
        let conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        let unscheduled = conditions
            .filter(|condition| condition.type_ == "PodScheduled")
            .find_map(|condition| condition.message.as_deref());
        printable(unscheduled.unwrap_or_default())
    }

    /// rsync ends each line of its progress with a carriage return.
    async fn last_line(&self) -> String {
        let end = LogParams {
            container: Some(CONTAINER.into()),
            tail_lines: Some(3),
            ..LogParams::default()
        };
        let log = call(self.pods().logs(&self.name(), &end))
            .await
            .unwrap_or_else(|error| error.message);
        let lines = log
            .lines()
            .map(|line| line.rsplit('\r').next().unwrap_or_default().trim());
        printable(&Vec::from_iter(lines).join(" "))
    }

    /// A pod is only gone once its volumes are unmounted.
    async fn delete(&self) -> Result<()> {
        let name = self.name();
        while call(self.pods().get_metadata_opt(&name)).await?.is_some() {
            call(self.pods().delete_opt(&name, &DeleteParams::default())).await?;
            sleep(POLL).await;
        }
        Ok(())
    }

    fn pod(&self, step: Step) -> Result<Pod> {
        let command = match step {
            Step::Copy => "copy",
            Step::Verify => "verify",
        };
        let container = json!({
            "name": CONTAINER,
            "image": self.image,
            "command": [PLUGIN_PATH, command, "/source", "/destination", self.source_id],
            "resources": { "requests": { "cpu": "100m", "memory": "128Mi" } },
            "securityContext": { "runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"], "add": CAPABILITIES } },
            "volumeMounts": [{ "name": "source", "mountPath": "/source", "readOnly": true }, { "name": "destination", "mountPath": "/destination" }],
        });
        let volume = |name: &str, claim: &str| json!({ "name": name, "persistentVolumeClaim": { "claimName": claim } });
        Ok(serde_json::from_value(json!({
            "metadata": { "name": self.name(), "annotations": { "sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled" } },
            "spec": {
                "restartPolicy": "Never",
                "serviceAccountName": self.arguments.service_account,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                // A database's disk is often on a tainted node.
                "tolerations": [{ "operator": "Exists", "effect": "NoSchedule" }],
                "imagePullSecrets": Vec::from_iter(self.pull_secrets.iter().map(|name| json!({ "name": name }))),
                "containers": [container],
                "volumes": [volume("source", &self.arguments.source), volume("destination", &self.arguments.destination)],
            },
        }))?)
    }

    fn pods(&self) -> Api<Pod> {
        self.cluster.api_in(self.namespace)
    }
}
