//! Templates and static roles in real pods. The black-box tests compare the language with the store's own agent.

use cloudtaser_rig::lab::WORKSTATION_ADDRESS;
use cloudtaser_rig::lab::WORKSTATION_EU_ADDRESS;
use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use cloudtaser_rig::postgresql::Postgresql;
use cloudtaser_rig::shell::Shell;
use serde_json::json;

use crate::support::*;

#[test]
fn a_mistake_is_refused_when_applied_and_a_missing_field_stops_the_start() {
    let team = team!();
    let with_template = |body: &str| {
        let template = format!(
            "{{{{ with secret \"{}\" }}}}\n{body}{{{{ end }}}}",
            team.path
        );
        stand_in("db", json!({ "keys": { "url": { "template": template } } }))
    };
    for (body, cause) in [
        ("{{ .Data.data.PW | ", "syntax"),
        ("{{ .Data.data.PW | b64enc }}", "Did you mean sprig_b64enc?"),
        ("{{ secret (env \"PATH\") }}", "not literal"),
    ] {
        assert_has!(
            team.refusal(&with_template(body)),
            "spec.keys.url.template: line 2: ",
            cause
        );
    }

    team.create(&with_template("{{ .Data.data.pw }}"));
    let container = merged(
        script("app", "true"),
        json!({ "envFrom": [{ "secretRef": { "name": "db" } }] }),
    );
    team.create(&team.pod(json!({ "metadata": { "name": "app", "annotations": null }, "spec": { "containers": [container] } })));
    let why = team.why("app", "line 2: the field \"pw\" is missing");
    assert!(!why.contains(&team.marker));
}

#[test]
fn postgresqls_static_role_rotates_under_a_running_app() {
    let team = team!();
    team.lab.join_workstations_network().unwrap();
    let mount = unique("database");
    let shell = Shell::new("database", &team.folder.join(&mount)).unwrap();
    // The store and the pod each reach another of the workstation's addresses.
    let database = Postgresql::start(&shell, "0.0.0.0:5433".parse().unwrap()).unwrap();
    database.query("CREATE ROLE shop LOGIN").unwrap();
    let write = |path: &str, body: &str| team.feed(&format!("bao write {path} -"), body).unwrap();
    write(&format!("sys/mounts/{mount}"), r#"{ "type": "database" }"#);
    write(
        &format!("{mount}/config/main"),
        &database
            .connection
            .to_string()
            .replace("0.0.0.0", WORKSTATION_EU_ADDRESS),
    );
    write(
        &format!("{mount}/static-roles/shop"),
        r#"{ "db_name": "main", "username": "shop", "rotation_period": "1h" }"#,
    );
    team.grant(&format!("{mount}/static-creds/shop"));

    let template = format!(
        r#"{{{{ with secret "{mount}/static-creds/shop" }}}}postgres://{{{{ .Data.username }}}}:{{{{ urlEscape .Data.password }}}}@{WORKSTATION_ADDRESS}:5433/postgres{{{{ end }}}}"#
    );
    let keys = json!({ "url": { "template": template }, "pod": { "template": r#"{{ pod "NAME" }} of {{ env "TEAM" }}"# } });
    team.create(&stand_in(
        "db",
        json!({ "keys": keys, "rotation": "signal" }),
    ));
    let image = format!("{OPEN}/debian/psql:own");
    let prepare = r#"ln -s "$(ls usr/lib/postgresql)" usr/lib/postgresql/current; echo 'root:x:0:0::/root:/bin/sh' > etc/passwd"#;
    let config = json!({ "Env": ["PATH=/usr/lib/postgresql/current/bin:/bin"] });
    push(
        &team,
        &[from_packages("servers", prepare, config).unwrap()],
        &image,
    )
    .unwrap();
    let line = r#"load() { url=$(cat /db/url); n=$((n + 1)); }; trap load HUP; load
        while sleep 1; do psql "$url" -Atc "select '$POD is in with password $n'"; done"#;
    let env = json!([
        { "name": "TEAM", "value": "shop" },
        { "name": "POD", "valueFrom": { "secretKeyRef": { "name": "db", "key": "pod" } } },
    ]);
    let container = merged(
        script("app", line),
        json!({ "image": image, "env": env, "volumeMounts": [{ "name": "db", "mountPath": "/db" }] }),
    );
    let spec = json!({ "restartPolicy": "Always", "containers": [container], "volumes": [{ "name": "db", "secret": { "secretName": "db" } }] });
    team.create(
        &team.pod(json!({ "metadata": { "name": "app", "annotations": null }, "spec": spec })),
    );

    team.wait_for_log("app -c app", "app of shop is in with password 1");
    team.sh(&format!("bao write -f {mount}/rotate-role/shop"));
    team.wait_for_log("app -c app", "app of shop is in with password 2");
    assert_eq!(
        team.get("pod app")["status"]["containerStatuses"][0]["restartCount"],
        0
    );
}
