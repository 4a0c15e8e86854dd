//! `CloudTaserConfig`. Its doc comments are what `kubectl explain` shows.

use cloudtaser_protocol::{Invalid, Mapping, RoleName, SecretPath};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The paths, env-map and role are well formed.
pub const VALID: &str = "Valid";

/// What pods read. Each field can be overridden by a pod's annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "api.cloudtaser.io",
    version = "v1alpha1",
    kind = "CloudTaserConfig",
    namespaced,
    status = "ConfigStatus",
    category = "cloudtaser",
    doc = "Secret paths and their variables, shared by pods of one namespace. A pod names it with the annotation cloudtaser.io/config, and otherwise gets the only one, or the one named default. It holds no secret.",
    printcolumn = r#"{"name":"Paths","type":"string","jsonPath":".spec.secretPaths"}"#,
    printcolumn = r#"{"name":"Role","type":"string","jsonPath":".spec.vaultRole"}"#,
    printcolumn = r#"{"name":"Valid","type":"string","jsonPath":".status.conditions[?(@.type==\"Valid\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Valid\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct ConfigSpec {
    /// In direct mode, one of the stores that the chart allows. A Port only ever talks to its own.
    pub vault_address: Option<String>,
    /// The store role. The default is <namespace>.<service account>.
    pub vault_role: Option<String>,
    /// Store paths, such as secret/data/myapp/config.
    #[serde(default)]
    pub secret_paths: Vec<String>,
    /// Fields and their variables, such as db_password=PGPASSWORD,PATH#field=NAME. With a map, only mapped fields leave the EU. Without one, every field keeps its own name.
    pub env_map: Option<String>,
}

/// What the operator found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ConfigStatus {
    /// Valid, whose message names a mistake and its fix.
    pub conditions: Vec<Condition>,
}

impl CloudTaserConfig {
    /// Among those of one namespace: the one that a pod names, or else the only one, or else `default`.
    pub fn choose<'a>(all: &'a [Self], named: Option<&str>) -> Option<&'a Self> {
        match (
            named,
            Vec::from_iter(all.iter().filter(|config| !config.is_a_copy())).as_slice(),
        ) {
            (None, [only]) => Some(only),
            _ => all
                .iter()
                .find(|config| config.name_any() == named.unwrap_or("default")),
        }
    }

    pub fn is_a_copy(&self) -> bool {
        self.owner_references()
            .iter()
            .any(|owner| owner.kind == "ClusterCloudTaserConfig")
    }
}

impl ConfigSpec {
    /// Checks each field alone, since a pod's annotations may supply the others.
    pub fn check(&self) -> Result<(), Invalid> {
        let within =
            |field: &'static str| move |error: Invalid| Invalid(format!("spec.{field}: {error}"));
        for path in &self.secret_paths {
            path.trim()
                .parse::<SecretPath>()
                .and_then(|path| path.check_not_reserved())
                .map_err(within("secretPaths"))?;
        }
        Mapping::parse_list(self.env_map.as_deref().unwrap_or_default())
            .map_err(within("envMap"))?;
        self.role().map(drop).map_err(within("vaultRole"))
    }

    pub fn role(&self) -> Result<Option<RoleName>, Invalid> {
        self.vault_role
            .as_deref()
            .map(str::trim)
            .filter(|role| !role.is_empty())
            .map(str::parse)
            .transpose()
    }
}
