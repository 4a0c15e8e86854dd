//! `target activate`. The token signs the cluster's public identity here, and only that binding enters the cluster.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudtaser_host::{daemon, note, say};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::link::{CloudTaserLink, INTRODUCED, KNOWN_BY_KEY, READY};
use cloudtaser_protocol::introduction::{Binding, ClusterIdentity, Introduction};
use cloudtaser_protocol::text::{printable, trim};
use cloudtaser_protocol::{Label, Reason, Refusal};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::cluster::{Cluster, OperatorNamespace};
use crate::secret_input;

const TOKEN_VARIABLE: &str = "CLOUDTASER_INTRODUCTION";
/// A Port needs a few seconds to see a new introduction. After that, the cause of the wait is shown.
const QUIET_WAIT: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// A file with the token, or - for standard input [default: CLOUDTASER_INTRODUCTION, or a prompt, or standard input]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    operator: OperatorNamespace,
    /// Go ahead although this cluster is introduced under another name
    #[arg(long)]
    rename: bool,
    /// How long to wait for a Port's answer
    #[arg(long, default_value = "60s", value_name = "TIME")]
    timeout: humantime::Duration,
    /// Caught here, since clap would print a token that was given by mistake.
    #[arg(hide = true)]
    stray: Vec<String>,
}

struct Link {
    links: Api<CloudTaserLink>,
    name: Label,
    timeout: Duration,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let introduction = read_introduction(&arguments)?;
    let name = &introduction.cluster;
    let (api, namespace) = (
        &cluster.api,
        cluster.operator_namespace(&arguments.operator).await,
    );
    let link = Link {
        links: Api::all(api.clone()),
        name: namespace.parse()?,
        timeout: *arguments.timeout,
    };
    let before = link.with_cluster_key().await?;
    let status = before.status.clone().unwrap_or_default();
    let introduced_as = status
        .accepted
        .filter(|_| before.is(INTRODUCED))
        .map(|accepted| accepted.cluster);
    if let Some(other) = introduced_as
        .as_ref()
        .filter(|other| *other != name.as_str() && !arguments.rename)
    {
        bail!(
            "this cluster is introduced as {}, and the token is for {name}. Nothing was changed.\n  \
             Check `kubectl config current-context`, or pass --rename.",
            printable(other)
        );
    }

    let discovery = public_document(api, cloudtaser_kube_api::DISCOVERY).await?;
    let binding = introduction.bind(&ClusterIdentity {
        key: status.cluster_key.parse()?,
        issuer: discovery
            .get("issuer")
            .and_then(Value::as_str)
            .context("the API server names no token issuer")?
            .into(),
        signing_keys: public_document(api, cloudtaser_kube_api::SIGNING_KEYS)
            .await?
            .to_string(),
        operator: format!(
            "system:serviceaccount:{}:{}",
            link.name,
            cloudtaser_kube_api::OPERATOR_ACCOUNT
        ),
    })?;
    let interrupted = daemon::stop_requested()?;
    link.set_binding(Some(binding.to_text())).await?;
    let accepted = tokio::select! {
        accepted = link.accepted(&binding) => accepted,
        () = interrupted => Err(anyhow!("interrupted before a Port accepted the cluster.")),
    };
    let after = match accepted {
        Ok(after) => after,
        // A link that worked is not lost to a token that does not.
        Err(error) if introduced_as.is_some() && before.spec.binding != Some(binding.to_text()) => {
            link.set_binding(before.spec.binding).await?;
            bail!("{error}\n  The cluster's earlier binding is back in place.");
        }
        Err(error) => return Err(error),
    };

    say!(
        "This cluster is introduced as {name}. Its fingerprint is {}, which the EU side must show too.",
        status.fingerprint
    );
    if let Some(ready) = after.condition(READY).filter(|_| !after.is(READY)) {
        say!("It cannot get secrets yet: {}", printable(&ready.message));
    }
    say!("\nNext, on the EU host, with your own service account and path:");
    say!("  cloudtaser-cli source grant {name} default/default secret/data/myapp/config");
    Ok(())
}

fn read_introduction(arguments: &Arguments) -> Result<Introduction> {
    ensure!(
        arguments.stray.is_empty(),
        "the token is never given as an argument. Run the command alone, and paste it when asked"
    );
    let token = match (&arguments.token_file, std::env::var(TOKEN_VARIABLE)) {
        (Some(file), _) => secret_input::from_file(file)?,
        (None, Ok(token)) if !token.is_empty() => token.into(),
        _ => secret_input::ask("Introduction token: ", |token| {
            Introduction::from_token(token).is_ok()
        })?,
    };
    ensure!(
        !trim(&token).is_empty(),
        "no token is given. On the EU host: cloudtaser-cli source introduce NAME"
    );
    Ok(Introduction::from_token(&token)?)
}

async fn public_document(api: &Client, path: &str) -> Result<Value> {
    cloudtaser_kube_api::public_document(api, path)
        .await
        .with_context(|| format!("cannot read {path} from the API server"))
}

fn waiting_cannot_mend(reason: &str) -> bool {
    let refusal = Refusal {
        reason: reason.to_owned(),
        ..Refusal::default()
    };
    refusal.ends_introduction() || refusal.is(Reason::ClusterSuspended)
}

impl Link {
    async fn get(&self) -> Result<Option<CloudTaserLink>> {
        call(self.links.get_opt(self.name.as_str()))
            .await
            .context("cannot read the CloudTaserLink")
    }

    async fn set_binding(&self, binding: Option<String>) -> Result<()> {
        let patch = Patch::Merge(json!({ "spec": { "binding": binding } }));
        let written = call(
            self.links
                .patch(self.name.as_str(), &PatchParams::default(), &patch),
        )
        .await;
        written.map(drop).context("cannot write the CloudTaserLink")
    }

    /// An operator that was only just installed needs a moment to publish its key.
    async fn with_cluster_key(&self) -> Result<CloudTaserLink> {
        let (name, started) = (&self.name, Instant::now());
        if call(self.links.list_metadata(&Default::default()))
            .await
            .is_err_and(|error| error.status == Some(404))
        {
            bail!(
                "CloudTaser is not installed in this cluster. Check `kubectl config current-context`, or install the operator"
            );
        }
        loop {
            if let Some(link) = self.get().await?.filter(|link| link.status.is_some()) {
                return Ok(link);
            }
            ensure!(
                started.elapsed() < self.timeout,
                "no operator in the namespace {name} has published a cluster key. Check that it runs, or pass --namespace"
            );
            tokio::time::sleep(POLL).await;
        }
    }

    async fn accepted(&self, binding: &Binding) -> Result<CloudTaserLink> {
        let (text, started) = (Some(binding.to_text()), Instant::now());
        let mut told = String::new();
        loop {
            let link = self.get().await?.filter(|link| link.spec.binding == text);
            let link = link.context(
                "something else changed the CloudTaserLink meanwhile. Run this command again",
            )?;
            let late = started.elapsed() > self.timeout;
            let fault = link.condition(INTRODUCED).filter(|_| !link.is(INTRODUCED));
            match fault {
                Some(fault) if waiting_cannot_mend(&fault.reason) => {
                    bail!("{}", printable(&fault.message));
                }
                Some(fault) if late => bail!(
                    "no Port has accepted the cluster yet: {}",
                    printable(&fault.message)
                ),
                None if link
                    .condition(INTRODUCED)
                    .is_some_and(|it| it.reason == KNOWN_BY_KEY) =>
                {
                    bail!(
                        "a later `source introduce` has replaced this token. Use the newest one."
                    );
                }
                None if link.is(READY) || link.is(INTRODUCED) && late => return Ok(link),
                None if late => {
                    return Err(anyhow!(
                        "the operator has not taken up the binding. Check that it runs"
                    ));
                }
                Some(fault) if started.elapsed() > QUIET_WAIT && told != fault.message => {
                    told = fault.message.clone();
                    note!("Waiting: {}", printable(&told));
                }
                _ => {}
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
