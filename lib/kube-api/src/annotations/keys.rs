//! The keys of our annotations and labels, and how a misspelt key is recognised.

pub const INJECT: &str = "secretstore.cloudtaser.io/inject";
pub const SECRET_PATHS: &str = "secretstore.cloudtaser.io/secret-paths";
pub const ENV_MAP: &str = "secretstore.cloudtaser.io/env-map";
pub const CONTAINERS: &str = "secretstore.cloudtaser.io/containers";
pub const ROLE: &str = "cloudtaser.io/secretstore-role";
pub const CONFIG: &str = "cloudtaser.io/config";
pub(super) const ADDRESS: &str = "cloudtaser.io/secretstore-address";
pub(super) const START_DEADLINE: &str = "cloudtaser.io/start-deadline";
pub const ROTATION: &str = "cloudtaser.io/rotation";
pub(super) const ROTATION_SIGNAL: &str = "cloudtaser.io/rotation-signal";
/// Admission writes it where the pod leaves it to the default.
pub const EBPF: &str = "cloudtaser.io/ebpf";
pub const FILES: &str = "secretstore.cloudtaser.io/files";
pub const REPLACE_FOLDERS: &str = "secretstore.cloudtaser.io/replace-folders";
pub(super) const SCORE_DETAILS: &str = "cloudtaser.io/score-details";
pub(super) const COPY_STEP: &str = "cloudtaser.io/copy-step";
pub(super) const INTERPOSER: &str = "cloudtaser.io/interposer";
pub const EXEC_MODE: &str = "cloudtaser.io/exec-mode";
/// Admission writes it. The wrapper reads it through the downward API.
pub const CLUSTER_KEY: &str = "cloudtaser.io/cluster-key";
/// `target reissue` sets it on a running pod. The wrapper reads it through the downward API.
pub const REISSUE: &str = "cloudtaser.io/reissue";
/// `target workloads` sets it on a running pod, in the same way.
pub const CHECK: &str = "cloudtaser.io/check";
/// On a pod, admission lists the stand-ins that it has served, each as `NAME:FINGERPRINT`. On a namespace that has
/// stand-ins, the operator sets it as a label, which brings its pods to admission, and lists their names in it as an
/// annotation, for the API server's own check.
pub const STAND_INS: &str = "cloudtaser.io/stand-ins";
/// The value of that label where all of a namespace's stand-ins are for pulls. Otherwise it is `true`.
pub const ONLY_FOR_PULLS: &str = "pull";

/// The label that admission puts on a pod.
pub const INJECTED_LABEL: &str = "cloudtaser.io/injected";
/// The namespace label that enrols it.
pub const ENROL_LABEL: &str = "cloudtaser.io/inject";
/// The namespace label that lets people into injected pods.
pub const ALLOW_EXEC_LABEL: &str = "cloudtaser.io/allow-exec";

/// With `.<container>` at its end, each of these replaces the pod's setting for one container.
pub(super) const SCOPED: [&str; 7] = [
    SECRET_PATHS,
    ENV_MAP,
    FILES,
    ROTATION,
    ROTATION_SIGNAL,
    INTERPOSER,
    EXEC_MODE,
];
const POD_WIDE: [&str; 10] = [
    INJECT,
    CONTAINERS,
    ROLE,
    CONFIG,
    ADDRESS,
    START_DEADLINE,
    EBPF,
    REPLACE_FOLDERS,
    SCORE_DETAILS,
    COPY_STEP,
];

/// Whether a key is in our domain, or within a typing slip of it.
pub fn is_ours(key: &str) -> bool {
    let Some((domain, _)) = key.split_once('/') else {
        return key.contains("cloudtaser.io");
    };
    let domain = domain.to_ascii_lowercase();
    let is_near = |ours| strsim::damerau_levenshtein(&domain, ours) <= 2;
    domain.contains("cloudtaser")
        || is_near("cloudtaser.io")
        || is_near("secretstore.cloudtaser.io")
}

/// Finds the key that was most likely meant. It compares only the last parts, since people mix up our two prefixes.
pub(super) fn most_similar(key: &str) -> &'static str {
    let typed = last_part(key);
    let similarity = |known: &str| {
        let known = last_part(known);
        let bonus = if known.ends_with(&typed) { 1.0 } else { 0.0 };
        strsim::jaro_winkler(&typed, &known) + bonus
    };
    let known_keys = POD_WIDE.into_iter().chain(SCOPED);
    known_keys
        .max_by(|one, other| similarity(one).total_cmp(&similarity(other)))
        .unwrap_or(INJECT)
}

fn last_part(key: &str) -> String {
    let separator = if key.contains('/') { '/' } else { '.' };
    key.rsplit(separator)
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
}
