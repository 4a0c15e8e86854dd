//! The migration plan, which `target discover` writes and a person reviews. It holds names, and never a value.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::files;
use cloudtaser_kube_api::stand_in::{StandIn, StandInSpec};
use cloudtaser_protocol::stand_ins::KeyOrigin;
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::{Label, SecretPath, Workload as ServiceAccount};
use cloudtaser_store::{Store, Token};
use serde::{Deserialize, Serialize};

pub const DEFAULT_FILE: &str = "cloudtaser-plan.toml";
/// A plan of version 1 was reviewed as patches of its workloads, so its Secrets get no stand-ins.
pub const VERSION: u32 = 2;
pub const EXPORT_VERSION: u32 = 1;
/// A workload takes under 1 KiB.
const MAX_BYTES: u64 = 64 << 20;
const HEADER: &str = "\
# To leave a Secret as it is, take it out of each workload's secrets. Change its path to keep it elsewhere in the store.
# Under store_fields, data/ belongs right after the mount. Check each allow_in_arguments. This file holds no secret value.
";

#[derive(clap::Args)]
pub struct PlanFile {
    /// The file that `target discover` wrote
    #[arg(default_value = DEFAULT_FILE)]
    pub plan: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    pub version: u32,
    pub cluster: Option<Label>,
    /// The UID of its namespace kube-system, where that could be read.
    pub cluster_uid: Option<String>,
    /// Present for a cluster in direct mode.
    pub auth_path: Option<String>,
    pub cannot_move: Vec<Obstacle>,
    pub workloads: Vec<Workload>,
    pub secrets: Vec<Secret>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub namespace: Label,
    pub kind: String,
    pub name: String,
    pub service_account: String,
    pub note: Option<String>,
    /// Lines that only inform the reviewer, such as those of [`describe_use`].
    pub uses: Vec<String>,
    pub secrets: BTreeSet<String>,
    /// What it reads from the store already, through another injector.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub store_fields: FieldsByPath,
}

pub type FieldsByPath = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub namespace: Label,
    pub name: String,
    /// Where its values are copied to. It has either this or `in_store`.
    pub path: Option<String>,
    /// Its `resourceVersion`. After a change the store's copy may be old.
    pub revision: Option<String>,
    pub keys: BTreeSet<String>,
    /// Its stand-in serves pulls. Only such Secrets may share a path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pull_secret: bool,
    /// Those of its keys that are no text, and so are stored in base64.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub binary_keys: BTreeSet<String>,
    /// Those that a command refers to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub allow_in_arguments: BTreeSet<String>,
    /// The object that would write it again, as `kubectl` takes it.
    pub written_by: Option<String>,
    /// Why it cannot be deleted, although pods get a stand-in.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub must_stay: BTreeSet<String>,
    /// The Secrets in which Helm keeps a revision that has one of its values.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub helm_history: BTreeSet<String>,
    pub note: Option<String>,
    /// Its stand-in is older than the plan, and `in_store` is that one's spec. Nothing is copied or compared.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stand_in: bool,
    /// Where the store has its values already.
    pub in_store: Option<StandInSpec>,
}

/// A workload or a Secret that cannot move, and why.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Obstacle {
    pub namespace: Label,
    pub kind: String,
    pub name: String,
    pub reason: String,
}

/// What `target export-secrets` writes into a pipe, for `source import-secrets`.
#[derive(Serialize, Deserialize)]
pub struct Export<V> {
    pub version: u32,
    /// By `NAMESPACE/NAME`, and then by key.
    pub secrets: BTreeMap<String, BTreeMap<String, V>>,
    /// In the same way, the digests of the values that the store should have already.
    #[serde(default)]
    pub digests: BTreeMap<String, BTreeMap<String, String>>,
}

impl PlanFile {
    /// Reads and checks the plan. It leaves out the Secrets of workloads that the reviewer has deleted.
    pub fn load(&self) -> Result<Plan> {
        let file = &self.plan;
        ensure!(
            files::exists(file)?,
            "there is no {}. `cloudtaser-cli target discover` writes it",
            file.display()
        );
        let text = files::read_text_up_to(file, MAX_BYTES)?;
        let mut plan: Plan = files::parse_toml(&text, file, VERSION)?;
        plan.drop_unused_secrets();
        plan.check().with_context(|| file.display().to_string())?;
        Ok(plan)
    }
}

impl Plan {
    pub fn write(&self, file: &Path) -> Result<()> {
        files::write_public(file, &format!("{HEADER}{}", toml::to_string_pretty(self)?))
    }

    /// The Vault injector adds `data/` to a path by itself, so only the store's mounts show where that belongs. Returns
    /// each path that changed, with the new one.
    pub async fn correct_store_paths(
        &mut self,
        store: &Store,
        token: &Token,
    ) -> Result<BTreeMap<String, String>> {
        let mut corrections = BTreeMap::new();
        for guess in BTreeSet::from_iter(self.other_injectors_paths()) {
            if let Some(path) = store.corrected_kv_path(token, guess).await?
                && path != *guess
            {
                corrections.insert(guess.clone(), path);
            }
        }
        for workload in &mut self.workloads {
            for (guess, path) in &corrections {
                workload.replace_store_path(guess, path);
            }
        }
        Ok(corrections)
    }

    /// What each service account has to be able to read.
    pub fn fields_by_account(&self) -> Result<BTreeMap<ServiceAccount, FieldsByPath>> {
        let secrets = self.secrets_by_name();
        let mut by_account = BTreeMap::<ServiceAccount, FieldsByPath>::new();
        for workload in &self.workloads {
            let account =
                ServiceAccount::new(workload.namespace.as_str(), &workload.service_account)?;
            let mut lists = vec![workload.store_fields.clone()];
            for secret in workload
                .secret_names()
                .filter_map(|name| secrets.get(&name))
            {
                lists.push(secret.fields_by_path()?);
            }
            for (path, fields) in lists.into_iter().flatten() {
                let needed = by_account.entry(account.clone()).or_default();
                needed.entry(path).or_default().extend(fields);
            }
        }
        Ok(by_account)
    }

    pub fn makes_stand_ins(&self) -> bool {
        self.version >= 2
    }

    /// Each name is `NAMESPACE/NAME`.
    pub fn secrets_by_name(&self) -> BTreeMap<String, &Secret> {
        self.secrets
            .iter()
            .map(|secret| (secret.to_string(), secret))
            .collect()
    }

    fn used_secret_names(&self) -> BTreeSet<String> {
        self.workloads
            .iter()
            .flat_map(Workload::secret_names)
            .collect()
    }

    fn other_injectors_paths(&self) -> impl Iterator<Item = &String> {
        self.workloads
            .iter()
            .flat_map(|workload| workload.store_fields.keys())
    }

    fn drop_unused_secrets(&mut self) {
        let used = self.used_secret_names();
        self.secrets
            .retain(|secret| used.contains(&secret.to_string()));
    }

    /// Finds the mistakes that an edit by hand can bring.
    fn check(&self) -> Result<()> {
        let secrets = self.secrets_by_name();
        ensure!(
            secrets.len() == self.secrets.len(),
            "a Secret is listed twice. Keep one entry"
        );
        for name in self.used_secret_names() {
            ensure!(
                secrets.contains_key(&name),
                "a workload uses the Secret {name:?}, which is not listed. Delete both or neither"
            );
        }
        let mut secrets_by_path = BTreeMap::new();
        for secret in &self.secrets {
            ensure!(
                secret.path.is_some() != secret.in_store.is_some(),
                "the Secret {secret} needs either a path or in_store. Keep one"
            );
            if let Some(path) = &secret.path {
                path.parse::<SecretPath>()?.as_exact_grant()?;
                if let Some(other) = secrets_by_path.insert(path, secret)
                    && !(other.pull_secret && secret.pull_secret)
                {
                    bail!(
                        "the Secrets {other} and {secret} both have the path {path:?}. Give each its own"
                    );
                }
            }
            for path in secret.stand_in()?.paths() {
                path.as_exact_grant()?;
            }
        }
        for path in self.other_injectors_paths() {
            path.parse::<SecretPath>()?.as_exact_grant()?;
        }
        Ok(())
    }
}

impl Workload {
    /// Each is `NAMESPACE/NAME`.
    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        self.secrets
            .iter()
            .map(|name| format!("{}/{name}", self.namespace))
    }

    fn replace_store_path(&mut self, old: &str, new: &str) {
        let Some(fields) = self.store_fields.remove(old) else {
            return;
        };
        self.store_fields
            .entry(new.to_owned())
            .or_default()
            .extend(fields);
        for line in &mut self.uses {
            *line = line.replace(&source_words(old), &source_words(new));
        }
    }
}

impl Secret {
    pub fn stand_in_spec(&self) -> StandInSpec {
        let mut spec = self.in_store.clone().unwrap_or_default();
        if self.in_store.is_none() {
            spec.path = self.path.clone();
            for key in &self.binary_keys {
                spec.keys.entry(key.clone()).or_default().base64 = true;
            }
        }
        if self.pull_secret {
            spec.secret_type = Some(cloudtaser_docker_config::SECRET_TYPE.into());
        }
        spec.allow_in_arguments
            .extend(self.allow_in_arguments.iter().cloned());
        spec
    }

    pub fn stand_in(&self) -> Result<StandIn> {
        self.stand_in_spec()
            .check(&self.name)
            .with_context(|| format!("the Secret {self}"))
    }

    fn fields_by_path(&self) -> Result<FieldsByPath> {
        let stand_in = self.stand_in()?;
        let mut fields = FieldsByPath::from_iter(
            stand_in
                .all_paths()
                .iter()
                .map(|path| (path.to_string(), BTreeSet::new())),
        );
        for entry in self.keys.iter().filter_map(|key| stand_in.entry(key)) {
            if let KeyOrigin::Field { path, field } = entry.origin {
                fields.entry(path.to_string()).or_default().insert(field);
            }
        }
        Ok(fields)
    }
}

/// A line of [`Workload::uses`]. `output` is a variable or a file, and `source` a Secret or a path in the store.
pub fn describe_use(container: &str, output: &str, source: &str, field: &str) -> String {
    format!("{container}: {output}{}{field}", source_words(source))
}

fn source_words(source: &str) -> String {
    format!(" from {source}#")
}

/// Quotes a plan's file name for a printed command, where it must not look like an option.
pub fn file_argument(file: &Path) -> String {
    let name = file.to_string_lossy();
    if name.starts_with('-') {
        shell_word(&format!("./{name}"))
    } else {
        shell_word(&name)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// One workload that uses `used`, and Secrets as pairs of a name and a path.
    fn plan(used: &[&str], secrets: &[(&str, &str)]) -> Plan {
        let workload = json!({
            "namespace": "shop", "kind": "Deployment", "name": "web", "service_account": "web",
            "uses": [describe_use("app", "KEY", "kv/data/eu/api", "key")],
            "secrets": used, "store_fields": { "kv/data/eu/api": ["key"] },
        });
        let secrets = secrets
            .iter()
            .map(|(name, path)| json!({ "namespace": "shop", "name": name, "path": path, "keys": ["password"] }));
        serde_json::from_value(
            json!({ "workloads": [workload], "secrets": Vec::from_iter(secrets) }),
        )
        .unwrap()
    }

    #[test]
    fn a_stored_plan_of_version_2_opens_whole() {
        let plan = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/golden/2/plan.toml").into();
        let file = PlanFile { plan };
        let stored: toml::Value = toml::from_str(&files::read_text(&file.plan).unwrap()).unwrap();
        assert_eq!(toml::Value::try_from(file.load().unwrap()).unwrap(), stored);
    }

    #[test]
    fn a_secret_that_no_workload_uses_is_dropped() {
        let mut plan = plan(&["db"], &[("db", "kv/data/db"), ("old", "kv/data/old")]);
        plan.drop_unused_secrets();
        assert_eq!(
            Vec::from_iter(plan.secrets_by_name().into_keys()),
            ["shop/db"]
        );
    }

    #[test]
    fn mistakes_of_an_edit_are_found() {
        let mistake =
            |secrets: &[(&str, &str)]| plan(&["db"], secrets).check().unwrap_err().to_string();
        assert!(plan(&["db"], &[("db", "kv/data/db")]).check().is_ok());
        assert!(mistake(&[]).contains("not listed"));
        assert!(mistake(&[("db", "kv/data/a"), ("db", "kv/data/b")]).contains("listed twice"));
        assert!(
            mistake(&[("db", "kv/data/a"), ("tls", "kv/data/a")]).contains("both have the path")
        );
        assert!(plan(&["db"], &[("db", "kv/data/*")]).check().is_err());
    }

    #[test]
    fn an_account_needs_its_secrets_and_what_it_read_through_another_injector() {
        let needed = plan(&["db"], &[("db", "kv/data/db")])
            .fields_by_account()
            .unwrap();
        let fields = &needed[&ServiceAccount::new("shop", "web").unwrap()];
        assert_eq!(
            json!(fields),
            json!({ "kv/data/db": ["password"], "kv/data/eu/api": ["key"] })
        );
    }

    #[test]
    fn a_corrected_path_also_shows_in_the_lines_for_the_reviewer() {
        let mut workload = plan(&[], &[]).workloads.remove(0);
        workload.replace_store_path("kv/data/eu/api", "kv/eu/data/api");
        assert_eq!(
            json!(workload.store_fields),
            json!({ "kv/eu/data/api": ["key"] })
        );
        assert_eq!(workload.uses, ["app: KEY from kv/eu/data/api#key"]);
    }

    #[test]
    fn a_file_name_does_not_look_like_an_option() {
        assert_eq!(file_argument(Path::new("-f")), "./-f");
    }
}
