//! `source grant`: lets service accounts read paths, and prints how a pod asks for them.

use anyhow::{Result, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::annotations::{INJECT, ROLE, SECRET_PATHS};
use cloudtaser_protocol::call::Operation;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{AuthPath, Grantees, Label, PathPattern, RoleName, is_pattern};
use cloudtaser_store::{Demands, Grant, GrantPlan, Mount, PathKind};
use serde_json::json;

use super::access::Session;
use super::grant_terms::{parse_image, parse_token_period};
use super::granting::{self, Consent, check_mount};
use super::host::Host;
use super::login_method::LoginMethod;

#[derive(clap::Args)]
pub struct Arguments {
    /// The name that the cluster was introduced under or, with --direct, the end of its auth path
    cluster: Label,
    /// Several namespaces may stand here, with commas between them. In either half, '*' stands for any text
    #[arg(value_name = "NAMESPACE/SERVICE_ACCOUNT")]
    workload: Grantees,
    /// Paths to read, or PKI roles such as pki/sign/web. '+' stands for one segment, and a final '*' for the rest
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathPattern>,
    /// Grant under a role that pods name, which several service accounts can share [default: <namespace>.<service account>]
    #[arg(long)]
    role: Option<RoleName>,
    /// Only for a container that its node's agent protects. It holds for the whole role, and stays
    #[arg(long)]
    require_enforced: bool,
    /// Only for a container of this image, as its pod spells it. A tag can be moved, and a digest cannot. Repeat it for
    /// several, which replace the role's earlier ones
    #[arg(long = "image", value_name = "IMAGE", value_parser = parse_image)]
    images: Vec<String>,
    /// How long dynamic secrets outlast an outage or a killed pod at most, such as 4h [default: the role's, or 1h]
    #[arg(long, value_name = "TIME", value_parser = parse_token_period)]
    token_period: Option<u64>,
    /// For a cluster in direct mode
    #[arg(long, conflicts_with_all = ["require_enforced", "images"])]
    direct: bool,
    /// As given to `target connect` [default: kubernetes/CLUSTER, or kubernetes if the store has no other]
    #[arg(long, requires = "direct", value_name = "PATH")]
    auth_path: Option<AuthPath>,
    /// Do not ask where a role that others share makes this give more than it names
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let cluster = &arguments.cluster;
    let grantees = &arguments.workload;
    ensure!(
        !arguments.direct || arguments.role.is_some() || grantees.single_workload().is_some(),
        "in direct mode a pod reads under one role, so a list or a pattern needs --role, which its pods then name"
    );
    let role = arguments.role.unwrap_or_else(|| grantees.default_role());
    let session = host.admin_session()?;
    let method = if arguments.direct {
        LoginMethod::direct(&session, cluster, arguments.auth_path).await?
    } else {
        LoginMethod::through_port(host, &session, cluster).await?
    };
    let mut certificates = Vec::new();
    for path in &arguments.paths {
        if let Some(mount) = check_mount(&session, path).await? {
            if let Ok(PathKind::Certificate(operation)) = mount.kind_of(path.as_str()) {
                certificates.push((path, operation));
            }
            warn_if_absent(&session, &mount, path).await?;
        }
        explain_wildcards(path);
    }

    let grant = Grant {
        cluster,
        grantees: std::slice::from_ref(grantees),
        role: &role,
        paths: &arguments.paths,
        demands: &Demands::new(arguments.require_enforced, &arguments.images),
        replaces_demands: false,
        token_period: arguments.token_period,
    };
    let side_effects = granting::side_effects(&session, &method, &grant).await?;
    let consent = Consent::ask(side_effects, arguments.yes)?;
    let plan = granting::apply(&session, &method, &grant, &consent).await?;

    print_granted(&grant, grantees, &method, &plan);
    print_next_step(&grant, grantees, &method, &certificates);
    Ok(())
}

/// The path is granted all the same, since a grant may come before its secret.
pub async fn warn_if_absent(session: &Session, mount: &Mount, path: &PathPattern) -> Result<()> {
    let Session { store, token, .. } = session;
    let Some(similar_paths) = store
        .near_paths_if_absent(token, mount, path.as_str())
        .await?
    else {
        if store.is_deleted(token, mount, path.as_str()).await? {
            note!(
                "Warning: the latest version of {path} is deleted. Write a new one, or undelete it."
            );
        }
        return Ok(());
    };
    if similar_paths.is_empty() {
        note!("Warning: {path} does not exist in the store. Check the spelling.");
    } else {
        note!(
            "Warning: {path} does not exist in the store. Did you mean {}? Then grant that, and take this one back with `cloudtaser-cli source grants remove`.",
            printable(&similar_paths.join(" or "))
        );
    }
    Ok(())
}

/// A secret's name can have `*` and `+` in it, and a policy has no way to escape them.
fn explain_wildcards(path: &PathPattern) {
    if is_pattern(path.as_str()) {
        note!("The store takes {path} as a pattern, so it covers every path that matches.");
    }
    if path.as_str().trim_end_matches('*').contains('*') {
        note!("In {path}, a '*' that is not at the end is no wildcard, but part of the name.");
    }
}

fn print_granted(grant: &Grant<'_>, grantees: &Grantees, method: &LoginMethod, plan: &GrantPlan) {
    let granted = &plan.after;
    let cluster_detail = match method {
        LoginMethod::Direct(_) => "direct mode".into(),
        LoginMethod::Port(record) => match &record.cluster {
            Some(introduced) => format!("fingerprint {}", introduced.identity.key.fingerprint()),
            None => "not activated yet".into(),
        },
    };
    say!(
        "{} in {} ({cluster_detail}) may read, under the store role {}:",
        grantees,
        grant.cluster,
        plan.store_role
    );
    for path in &granted.paths {
        say!("  {}", printable(path));
    }
    if granted.demands.require_enforced || !granted.demands.images.is_empty() {
        say!("Only if: {}", granted.demands);
    }
    if ports_choose_the_role(grant, method) {
        say!("Within 5 s the Ports use it for these paths, beside each workload's own role.");
    }
    if granted.workloads != grantees.patterns() {
        say!(
            "These workloads share the role, and so all of its paths: {}",
            granted.workloads.join(", ")
        );
    }
}

fn print_next_step(
    grant: &Grant<'_>,
    grantees: &Grantees,
    method: &LoginMethod,
    certificates: &[(&PathPattern, Operation)],
) {
    let to_read = grant
        .paths
        .iter()
        .filter(|path| certificates.iter().all(|(other, _)| other != path));
    let paths = Vec::from_iter(to_read.map(example_path));
    let namespaces = grantees
        .namespaces
        .iter()
        .map(|pattern| pattern.replace('*', "NAME"));
    let namespaces = Vec::from_iter(namespaces).join(" ");
    say!(
        "\nNext, in the cluster:\n  kubectl label namespace {namespaces} cloudtaser.io/inject=true --overwrite"
    );
    for (path, operation) in certificates {
        let path = json!(example_path(path));
        match operation {
            Operation::Sign => say!(
                "For a certificate, a CloudTaserSecret has:\n  certificate: {{path: {path}, commonName: NAME}}"
            ),
            Operation::Issue => say!(
                "For a certificate whose key the store makes, a template has:\n  {{{{ with pkiCert {path} \"common_name=NAME\" }}}}\n\
                 To have the key made in the pod, grant sign in place of issue."
            ),
        }
    }
    if !paths.is_empty() {
        say!(
            "Then name the path in a CloudTaserSecret, or annotate the pod template:\n  {INJECT}: \"true\"\n  {SECRET_PATHS}: {}",
            json!(paths.join(","))
        );
    }
    if *grant.role != grantees.default_role() && !ports_choose_the_role(grant, method) {
        say!("  {ROLE}: \"{}\"", grant.role);
    }
}

/// A Port uses a shared role although the pod does not name it.
fn ports_choose_the_role(grant: &Grant<'_>, method: &LoginMethod) -> bool {
    grant.role.is_shared() && matches!(method, LoginMethod::Port(_))
}

/// Puts `NAME` in the place of each wildcard.
fn example_path(path: &PathPattern) -> String {
    let segments = path
        .as_str()
        .split('/')
        .map(|segment| if segment == "+" { "NAME" } else { segment });
    let example = Vec::from_iter(segments).join("/");
    match example.strip_suffix('*') {
        Some(stem) => format!("{stem}NAME"),
        None => example,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_example_has_no_wildcard() {
        assert_eq!(
            example_path(&"kv/data/+/db-*".parse().unwrap()),
            "kv/data/NAME/db-NAME"
        );
    }

    #[test]
    fn a_token_period_has_bounds() {
        assert_eq!(parse_token_period(" 5s ").unwrap(), 5);
        assert!(parse_token_period("32d").is_ok());
        for wrong in ["4s", "33d", "long"] {
            assert!(parse_token_period(wrong).is_err());
        }
    }
}
