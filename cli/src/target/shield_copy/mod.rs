//! `target shield-copy`: copies a claim's files into a shielded one, and verifies the copy.

mod pod;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::shield::{self, FILESYSTEM, SHIELD, Shield};
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::transit::TransitKey;
use cloudtaser_protocol::volume::{Filesystem, is_claim_name};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use self::pod::{CopyPod, Step};
use super::cluster::{Cluster, OperatorNamespace};

#[derive(clap::Args)]
pub struct Arguments {
    /// The claim that has the data. No pod may be using it
    #[arg(value_parser = claim_name)]
    source: String,
    /// The shielded claim. It is made like the source, unless it exists and is empty
    #[arg(value_parser = claim_name)]
    destination: String,
    /// Such as transit/keys/db
    #[arg(long, value_name = "PATH")]
    key: TransitKey,
    /// The one that has been granted the key
    #[arg(long, value_name = "NAME", default_value = "default")]
    service_account: String,
    /// The claims' namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Of a new claim, such as 20Gi [default: the source's]
    #[arg(long)]
    size: Option<String>,
    /// Of a new claim [default: the source's]
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// Of a new claim: ext4 or xfs [default: ext4]
    #[arg(long, value_name = "NAME")]
    filesystem: Option<Filesystem>,
}

fn claim_name(text: &str) -> Result<String> {
    ensure!(
        is_claim_name(text),
        "give the claim's name alone, and its namespace with -n"
    );
    Ok(text.into())
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let namespace = match &arguments.namespace {
        Some(namespace) => namespace.to_string(),
        None => cluster.config.default_namespace.clone(),
    };
    ensure!(
        arguments.source != arguments.destination,
        "a claim cannot be shielded in place. Name another as the destination"
    );
    let settings = cluster
        .installation(&OperatorNamespace::default())
        .await?
        .settings;
    let shield = settings.shield.with_context(|| {
        format!(
            "Volume Shield is off. Run: {}",
            cluster.command("install --set shield.enabled=true")
        )
    })?;
    let claims = cluster.api_in::<PersistentVolumeClaim>(&namespace);
    let source = call(claims.get(&arguments.source))
        .await
        .with_context(|| format!("cannot read the claim {namespace}/{}", arguments.source))?;
    let is_block = source
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_mode.as_deref())
        == Some("Block");
    ensure!(
        !is_block || shield::is_shielded(&source.metadata),
        "{} is a raw block device, which has no files to copy",
        arguments.source
    );

    let pod = CopyPod {
        cluster,
        namespace: &namespace,
        arguments: &arguments,
        source_id: source.uid().unwrap_or_default(),
        image: shield.image,
        pull_secrets: settings.wrapper.pull_secrets,
    };
    check_unused(&pod).await?;
    pod.check_is_admitted().await?;
    make_destination(&claims, &source, &arguments).await?;
    pod.run(Step::Copy).await?;
    check_unused(&pod).await?;
    pod.run(Step::Verify).await?;
    say!(
        "{} has a verified copy of {}: each file's content, owner, mode and time. Have the workload use it.\n\
         The source and its snapshots stay as they are until you delete them.",
        arguments.destination,
        arguments.source
    );
    Ok(())
}

/// A copy of files that are being written is no copy of anything.
async fn check_unused(copy: &CopyPod<'_>) -> Result<()> {
    let Arguments {
        source,
        destination,
        ..
    } = copy.arguments;
    let claim_in_use = |pod: Pod| {
        let mut claims = pod
            .spec
            .as_ref()?
            .volumes
            .iter()
            .flatten()
            .filter_map(|volume| shield::claim_name(&pod.metadata, volume));
        let claim = claims.find(|claim| claim == source || claim == destination)?;
        (pod.name_any() != copy.name()).then(|| (pod.name_any(), claim))
    };
    let live = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    if let Some((pod, claim)) =
        list_in_pages(&copy.cluster.api_in(copy.namespace), live, claim_in_use)
            .await?
            .first()
    {
        bail!("the pod {pod} uses {claim}. Scale its workload to 0, and run the command again");
    }
    Ok(())
}

async fn make_destination(
    claims: &Api<PersistentVolumeClaim>,
    source: &PersistentVolumeClaim,
    arguments: &Arguments,
) -> Result<()> {
    let Arguments {
        destination, key, ..
    } = arguments;
    if let Some(existing) = call(claims.get_opt(destination)).await? {
        let is_under_the_key =
            Shield::of(&existing.metadata)?.is_some_and(|shield| shield.key == *key);
        ensure!(
            is_under_the_key,
            "{destination} exists, and is not shielded with {key}. Name another claim"
        );
        note!("{destination} exists, and is used as it is.");
        return Ok(());
    }
    let spec = source.spec.clone().unwrap_or_default();
    let capacity = source
        .status
        .as_ref()
        .and_then(|status| status.capacity.as_ref()?.get("storage"));
    let size = arguments
        .size
        .as_ref()
        .or(capacity.map(|quantity| &quantity.0))
        .with_context(|| format!("{} is not bound, so it has no data", arguments.source))?;
    let mut annotations = json!({ SHIELD: key.to_string() });
    if let (Some(filesystem), Some(annotations)) =
        (arguments.filesystem, annotations.as_object_mut())
    {
        annotations.insert(FILESYSTEM.into(), filesystem.name().into());
    }
    let claim = serde_json::from_value(json!({
        "metadata": { "name": destination, "annotations": annotations },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": arguments.storage_class.as_ref().or(spec.storage_class_name.as_ref()),
            "resources": { "requests": { "storage": size } },
        },
    }))?;
    call(claims.create(&PostParams::default(), &claim))
        .await
        .with_context(|| format!("cannot make the claim {destination}"))?;
    note!("Made the claim {destination}, of {size}.");
    Ok(())
}
