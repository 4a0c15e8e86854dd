//! Works out one workload's patch, or why it can have none. It does no I/O.

use anyhow::{Result, bail, ensure};
use cloudtaser_kube_api::annotations::is_ours;
use kube::ResourceExt;

use super::change::Change;
use super::namespace_objects::NamespaceObjects;
use super::{annotations, bank_vaults, references, secret_uses, vault_injector};
use crate::plan;
use crate::target::workloads::Workload;

/// Tools that would undo a patch, each with a part of the keys of the labels or annotations that it sets.
const MANAGING_TOOLS: [(&str, &str); 3] = [
    ("Argo CD", "argocd.argoproj.io/"),
    ("Flux", ".toolkit.fluxcd.io/"),
    ("Helm", "meta.helm.sh/"),
];

/// Whether the workload gets a value or an image with a Secret, or from another injector.
pub fn has_something_to_move(workload: &Workload) -> bool {
    !references::secrets_for_containers(&workload.pod).is_empty()
        || !references::pull_secrets(&workload.pod).is_empty()
        || uses_another_injector(workload)
}

pub fn uses_another_injector(workload: &Workload) -> bool {
    vault_injector::is_used(workload) || bank_vaults::is_used(workload)
}

/// What a workload's patch moves.
#[derive(Clone, Copy, PartialEq)]
pub enum Patched {
    OtherInjectors,
    /// For a plan of version 1.
    SecretsToo,
}

/// An error says why the workload cannot be patched.
pub fn change_for(
    workload: &Workload,
    objects: &NamespaceObjects,
    patched: Patched,
) -> Result<Change> {
    check_can_be_patched(workload)?;
    let mut change = Change::default();
    match patched {
        Patched::OtherInjectors => {
            vault_injector::stand_in::add_to_change(workload, objects, &mut change)?
        }
        Patched::SecretsToo => {
            secret_uses::add_to_change(workload, objects, &mut change)?;
            vault_injector::single_fields::add_to_change(workload, objects, &mut change)?;
        }
    }
    bank_vaults::add_to_change(workload, objects, &mut change)?;
    let needs_annotations = change.templated_files.is_none() || change.origins().next().is_some();
    if !needs_annotations {
        return Ok(change);
    }
    for (key, value) in
        annotations::for_change(&workload.pod, &change, objects.default_config.as_ref())?
    {
        change.annotations.insert(key, Some(value));
    }
    Ok(change)
}

/// The workload as the plan lists it.
pub fn plan_entry(workload: &Workload, change: &Change) -> plan::Workload {
    let of_templates = change
        .templated_files
        .as_ref()
        .map(|files| files.store_fields.clone());
    let mut store_fields = of_templates.unwrap_or_default();
    for origin in change.origins().filter(|origin| origin.secret.is_none()) {
        store_fields
            .entry(origin.path.clone())
            .or_default()
            .insert(origin.field.clone());
    }
    plan::Workload {
        namespace: workload.namespace.clone(),
        kind: workload.kind.name().into(),
        name: workload.name(),
        service_account: workload.service_account().into(),
        note: if change.annotations.is_empty() {
            None
        } else {
            managing_tool_warning(workload)
        },
        uses: describe_uses(change),
        secrets: change.secrets(),
        store_fields,
    }
}

pub fn managing_tool_warning(workload: &Workload) -> Option<String> {
    let object = &workload.object;
    for (tool, mark) in MANAGING_TOOLS {
        let mut keys = object.labels().keys().chain(object.annotations().keys());
        if keys.any(|key| key.contains(mark)) {
            return Some(format!(
                "{tool} manages it, and would undo a patch. Change its source too"
            ));
        }
    }
    None
}

fn describe_uses(change: &Change) -> Vec<String> {
    let mut lines = Vec::new();
    for (container, container_change) in &change.containers {
        for reference in &container_change.dropped_references {
            lines.push(format!(
                "{container}: the optional {reference} is absent, and is dropped"
            ));
        }
        for (output, origin) in container_change.outputs() {
            let source = origin.secret.as_ref().unwrap_or(&origin.path);
            lines.push(plan::describe_use(container, output, source, &origin.field));
        }
    }
    lines.extend(
        change
            .templated_files
            .iter()
            .flat_map(|files| files.uses.clone()),
    );
    lines
}

fn check_can_be_patched(workload: &Workload) -> Result<()> {
    if let Some(owner) = workload.controller() {
        bail!(
            "the {} {} controls it, and would undo a change. Annotate the pod template there",
            owner.kind,
            owner.name
        );
    }
    ensure!(
        workload.kind.rolls_its_pods(),
        "a {} does not roll its pods. Annotate its manifest, and make it again",
        workload.kind.name()
    );
    // The annotation for the node agent does not clash with the ones that a change adds.
    let has_our_annotations = workload
        .annotations
        .keys()
        .any(|key| is_ours(key) && !key.ends_with("/ebpf"));
    ensure!(
        !has_our_annotations,
        "it has CloudTaser's annotations already. Add the rest to them"
    );

    ensure!(
        !workload.is_updated_by_hand(),
        "it is paused, has a partition or has the strategy OnDelete, so its health cannot be seen"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use cloudtaser_kube_api::annotations::{
        CONTAINERS, ENV_MAP, FILES, INJECT, REPLACE_FOLDERS, SECRET_PATHS,
    };
    use serde_json::{Value, json};

    use super::super::namespace_objects::ConfigMapKeys;
    use super::super::patch;
    use super::*;
    use crate::target::workloads::Kind;

    /// The Secret `db` has `user` and `password`, and the ConfigMap `settings` has `user` too.
    fn objects() -> NamespaceObjects {
        let secret = json!({ "namespace": "shop", "name": "db", "path": "kv/data/db", "keys": ["password", "user"] });
        let settings = ConfigMapKeys {
            keys: ["user".into()].into(),
            has_store_references: false,
        };
        NamespaceObjects {
            secrets: [("db".into(), Ok(serde_json::from_value(secret).unwrap()))].into(),
            config_maps: [("settings".into(), settings)].into(),
            ..Default::default()
        }
    }

    /// A Deployment with one container, `app`, and a volume `files` of the Secret if the container mounts anything.
    fn deployment(annotations: Value, mut container: Value) -> Workload {
        container["name"] = json!("app");
        let mut pod = json!({ "containers": [container] });
        if container.get("volumeMounts").is_some() {
            pod["volumes"] = json!([{ "name": "files", "secret": { "secretName": "db", "defaultMode": 0o440 } }]);
        }
        let template = json!({ "metadata": { "annotations": annotations }, "spec": pod });
        Workload::example(Kind::Deployment, json!({ "template": template }), json!({}))
    }

    fn template_patch(workload: &Workload) -> Value {
        let change = change_for(workload, &objects(), Patched::SecretsToo).unwrap();
        patch::for_workload(workload, &change)["spec"]["template"].take()
    }

    fn obstacle(workload: &Workload) -> String {
        format!(
            "{:#}",
            change_for(workload, &objects(), Patched::SecretsToo)
                .err()
                .unwrap()
        )
    }

    fn from_key(variable: &str, key: &str) -> Value {
        json!({ "name": variable, "valueFrom": { "secretKeyRef": { "name": "db", "key": key } } })
    }

    #[test]
    fn a_variable_from_a_secret_becomes_a_mapping() {
        let workload = deployment(
            json!({}),
            json!({ "env": [from_key("DB_PASSWORD", "password")] }),
        );
        let annotations = json!({
            INJECT: "true", CONTAINERS: "app", SECRET_PATHS: "kv/data/db", ENV_MAP: "password=DB_PASSWORD",
        });
        let container =
            json!({ "name": "app", "env": [{ "name": "DB_PASSWORD", "$patch": "delete" }] });
        assert_eq!(
            template_patch(&workload),
            json!({ "metadata": { "annotations": annotations }, "spec": { "containers": [container] } })
        );

        let entry = plan_entry(
            &workload,
            &change_for(&workload, &objects(), Patched::SecretsToo).unwrap(),
        );
        assert_eq!(entry.service_account, "default");
        assert_eq!(entry.uses, ["app: DB_PASSWORD from db#password"]);
        assert_eq!(Vec::from_iter(entry.secrets), ["db"]);
    }

    #[test]
    fn a_key_that_a_later_source_overrides_does_not_move() {
        let secret = json!({ "secretRef": { "name": "db" } });
        let settings = json!({ "configMapRef": { "name": "settings" } });
        let patch_of = |container| template_patch(&deployment(json!({}), container));
        let env_map = |container| patch_of(container)["metadata"]["annotations"][ENV_MAP].take();
        assert_eq!(
            env_map(json!({ "envFrom": [settings, secret] })),
            "password=password,user=user"
        );
        assert_eq!(
            env_map(json!({ "envFrom": [secret, settings] })),
            "password=password"
        );
        assert_eq!(
            env_map(json!({ "envFrom": [secret], "env": [{ "name": "password", "value": "x" }] })),
            "user=user"
        );

        let containers = |container| patch_of(container)["spec"]["containers"].take();
        assert_eq!(
            containers(json!({ "envFrom": [secret, settings] })),
            json!([{ "name": "app", "envFrom": [settings] }])
        );
        assert_eq!(
            containers(json!({ "envFrom": [secret] })),
            json!([{ "name": "app", "envFrom": null }])
        );
    }

    #[test]
    fn a_volume_becomes_files_that_a_user_other_than_root_has_to_itself() {
        let patch_for = |user: i64| {
            let mounts = json!([{ "name": "files", "mountPath": "/etc/db/" }]);
            let container =
                json!({ "volumeMounts": mounts, "securityContext": { "runAsUser": user } });
            template_patch(&deployment(json!({}), container))
        };
        let files = |mode: &str| {
            format!(
                "kv/data/db#password=/etc/db/password:{mode},kv/data/db#user=/etc/db/user:{mode}"
            )
        };
        assert_eq!(
            patch_for(0)["metadata"]["annotations"][FILES],
            files("0440")
        );
        let patch = patch_for(1000);
        assert_eq!(patch["metadata"]["annotations"][FILES], files("0400"));
        assert_eq!(patch["metadata"]["annotations"][REPLACE_FOLDERS], "/etc/db");
        assert_eq!(
            patch["spec"]["volumes"],
            json!([{ "name": "files", "$patch": "delete" }])
        );
    }

    #[test]
    fn the_vault_injectors_single_field_becomes_a_file() {
        const TEMPLATE: &str = "vault.hashicorp.com/agent-inject-template-Token";
        let annotated = |template: &str| {
            deployment(
                json!({ "vault.hashicorp.com/agent-inject": "true", TEMPLATE: template }),
                json!({}),
            )
        };
        let patch = template_patch(&annotated(
            "{{ with secret \"kv/api\" }}{{ .Data.data.key }}{{ end }}\n",
        ));
        let annotations = &patch["metadata"]["annotations"];
        assert_eq!(
            annotations[FILES],
            "kv/data/api#key=/vault/secrets/token:0644:newline"
        );
        assert_eq!(annotations.get(TEMPLATE), Some(&Value::Null));
        assert!(obstacle(&annotated("key={{ .Data.data.key }}")).contains("more than one field"));
    }

    fn injected(annotations: Value, container: Value) -> Result<Change> {
        let named = annotations.as_object().unwrap().iter();
        let mut annotations = serde_json::Map::from_iter(
            named.map(|(name, value)| (format!("openbao.org/{name}"), value.clone())),
        );
        annotations.insert("openbao.org/agent-inject".into(), "true".into());
        change_for(
            &deployment(annotations.into(), container),
            &objects(),
            Patched::OtherInjectors,
        )
    }

    #[test]
    fn the_vault_injectors_files_become_a_stand_in_and_volumes_at_the_same_places() {
        let template =
            r#"[[ with secret "kv/api" ]][[ .Data.data.a ]]:[[ .Data.data.b ]][[ end ]]"#;
        let annotations = json!({
            "agent-inject-secret-Db": "database/creds/web",
            "agent-inject-template-api": template,
            "agent-template-left-delim-api": "[[",
            "agent-template-right-delim-api": "]]",
            "agent-inject-file-api": "/conf/api.txt",
            "agent-inject-perms-api": "0440",
            "secret-volume-path-api": "/etc/app/",
            "agent-pre-populate-only": "true",
            "role": "web",
        });
        let change = injected(annotations, json!({})).unwrap();
        assert!(change.annotations.values().all(Option::is_none));
        let mounts = change.containers["app"].added_mounts.iter();
        assert_eq!(
            Vec::from_iter(mounts.map(|mount| mount.mount_path.as_str())),
            ["/etc/app", "/vault/secrets"]
        );
        let files = change.templated_files.unwrap();
        assert_eq!(
            Vec::from_iter(
                files
                    .volumes
                    .iter()
                    .map(|volume| json!(volume)["secret"]["items"].take())
            ),
            [
                json!([{ "key": "api", "path": "conf/api.txt", "mode": 0o440 }]),
                json!([{ "key": "Db", "path": "db", "mode": 0o644 }])
            ]
        );
        let spec = json!(files.stand_in.spec);
        assert_eq!(
            spec["keys"]["api"],
            json!({ "template": template, "delimiters": ["[[", "]]"] })
        );
        assert_eq!(spec["rotation"], "none");
        assert_eq!(
            json!(files.store_fields),
            json!({ "database/creds/web": [], "kv/data/api": ["a", "b"] })
        );
        assert!(files.uses[0].ends_with("dropped: role"));
    }

    #[test]
    fn all_of_the_vault_injectors_that_has_no_counterpart_is_named() {
        let obstacle = |annotations, container| {
            format!("{:#}", injected(annotations, container).err().unwrap())
        };
        let both = obstacle(
            json!({ "agent-inject-token": "true", "agent-inject-command-db": "reload" }),
            json!({}),
        );
        assert!(
            both.contains("agent-inject-token has no")
                && both.contains("agent-inject-command-db has no"),
            "{both}"
        );

        let reads_a_variable = json!({ "agent-inject-template-a": r#"{{ env "POD_IP" }}"# });
        assert!(obstacle(reads_a_variable.clone(), json!({})).contains("from status.podIP"));
        assert!(injected(reads_a_variable, json!({ "env": [{ "name": "POD_IP" }] })).is_ok());
    }

    #[test]
    fn a_plain_bank_vaults_reference_becomes_a_mapping() {
        let with_value = |value: &str| {
            deployment(
                json!({}),
                json!({ "env": [{ "name": "KEY", "value": value }] }),
            )
        };
        let patch = template_patch(&with_value("vault:kv/data/api#key"));
        assert_eq!(patch["metadata"]["annotations"][ENV_MAP], "key=KEY");
        assert!(obstacle(&with_value("vault:kv/data/api#key#2")).contains("pins a version"));
        assert!(!has_something_to_move(&with_value("vault:8200")));
    }

    #[test]
    fn what_would_behave_differently_does_not_move() {
        let obstacle_of = |container| obstacle(&deployment(json!({}), container));
        let derived = json!({ "name": "URL", "value": "db://$(PW)" });
        assert!(
            obstacle_of(
                json!({ "env": [from_key("PW", "password"), derived], "args": ["$(URL)"] })
            )
            .contains("URL")
        );
        assert!(
            obstacle_of(json!({ "env": [from_key("PW", "absent")] })).contains("has no key absent")
        );
        assert!(
            obstacle_of(json!({ "env": [from_key("PW", "user"), from_key("PW", "password")] }))
                .contains("set twice")
        );
        let mount = json!({ "name": "files", "mountPath": "/etc/user", "subPath": "user" });
        assert!(obstacle_of(json!({ "volumeMounts": [mount] })).contains("subPath"));

        let mut paused = deployment(json!({}), json!({ "env": [from_key("PW", "password")] }));
        paused.object.data["spec"]["paused"] = json!(true);
        assert!(obstacle(&paused).contains("is paused"));
    }
}
