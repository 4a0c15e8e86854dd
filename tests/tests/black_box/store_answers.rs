//! The store is read as it really answers: its namespaces, mount types, limits and errors.

use std::{fs, thread};

use cloudtaser_rig::shell::printed_command;
use cloudtaser_rig::store::Storage;
use cloudtaser_rig::{eventually, until};
use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::client::Caller;
use crate::support::{Rig, error_of, is_full_run, shared, unique};

#[test]
fn on_openbao_the_stores_own_paths_are_refused_in_every_namespace() {
    let rig = Rig::with_store(Storage::Memory, |store| {
        for (path, body) in [
            ("sys/namespaces/team", json!({})),
            ("team/sys/mounts/secret", json!({ "type": "kv-v2" })),
            (
                "team/sys/mounts/cloudtaser-registry",
                json!({ "type": "kv" }),
            ),
            ("team/sys/auth/approle", json!({ "type": "approle" })),
            ("team/auth/approle/role/ci", json!({ "token_ttl": 60 })),
            (
                "team/cloudtaser-registry/tickets",
                json!({ "keys": "theirs" }),
            ),
        ] {
            store.admin("POST", path, body).unwrap();
        }
        Vec::new()
    });
    eventually("the mount", || {
        rig.store
            .put("team/secret/data/db", json!({ "PW": "plain" }))
    })
    .unwrap();
    rig.eu.grant("prod shop/web 'team/*'").unwrap();
    let app = App::new(&rig.operator, "shop/web", "team/secret/data/db");
    for path in [
        "team/sys/mounts",
        "team/auth/approle/role/ci/role-id",
        "team/auth/token/lookup-self",
        "team/cubbyhole/x",
        "team/identity/oidc/config",
        "team/cloudtaser-registry/tickets",
    ] {
        rig.store
            .request(&rig.store.root_token, "GET", path, String::new())
            .map(|(status, _)| assert!(matches!(status, 200 | 404)))
            .unwrap();
        assert_has!(
            app.with("SECRET_PATHS", path).refused(),
            "is never delivered"
        );
        assert_has!(
            rig.source_error(&format!("grant prod shop/web {path}")),
            "is never delivered"
        );
    }
    app.is_served();
}

#[test]
fn no_name_of_a_users_changes_what_an_error_means() {
    let rig = shared();
    let path = format!("kv/{}", unique("common"));
    rig.store.put(&path, json!({ "PW": "plain" })).unwrap();
    for namespace in ["e-signature", "sealed", "check-and-set"] {
        let app = App::new(&rig.operator, &format!("{namespace}/web"), &path);
        assert_has!(app.refused(), "has no grant");
        rig.eu
            .grant(&format!("prod '{namespace}/*' {path}"))
            .unwrap();
        until("the shared grant", || {
            app.start().finish().status == Some(0)
        })
        .unwrap();
    }
}

#[test]
fn a_generic_mount_of_version_2_is_read_as_that() {
    let rig = shared();
    let mount = unique("old");
    rig.store
        .admin(
            "POST",
            &format!("sys/mounts/{mount}"),
            json!({ "type": "generic" }),
        )
        .unwrap();
    rig.store
        .admin(
            "POST",
            &format!("sys/mounts/{mount}/tune"),
            json!({ "options": { "version": "2" } }),
        )
        .unwrap();
    let path = format!("{mount}/data/db");
    eventually("the upgrade", || {
        rig.store
            .admin("POST", &path, json!({ "data": { "PW": "plain" } }))
    })
    .unwrap();
    rig.eu.grant(&format!("prod {mount}/web {path}")).unwrap();
    App::new(&rig.operator, &format!("{mount}/web"), &path).is_served();
}

#[test]
fn a_name_with_a_star_is_read_and_no_suggested_grant_takes_it_as_a_pattern() {
    let rig = shared();
    let team = unique("team");
    let app = |name: &str| {
        rig.store
            .put(&format!("kv/{team}/{name}"), json!({ "PW": "plain" }))
            .unwrap();
        App::new(
            &rig.operator,
            &format!("{team}/web"),
            &format!("kv/{team}/{name}"),
        )
    };
    let [wildcard, other, trailing] = ["*.example.com", "www.example.com", "w*"].map(app);
    rig.eu
        .admin
        .run(printed_command(&wildcard.refused(), "cloudtaser-cli source grant").unwrap())
        .unwrap();
    wildcard.is_served();
    other.refused();

    let refusal = trailing.refused();
    assert!(
        refusal.contains("would take it as a pattern") && !refusal.contains("source grant"),
        "{refusal}"
    );
    let granted = rig.eu.admin.attempt(
        &format!(
            "cloudtaser-cli source grant prod {team}/web '{}'",
            trailing.paths
        ),
        "",
    );
    assert_has!(granted.unwrap().stderr, "as a pattern");
    trailing.is_served();
    other.is_served();
}

#[test]
fn on_openbao_a_cluster_has_more_shared_grants_than_fit_one_request() {
    let rig = Rig::with_store(Storage::Raft, |_| Vec::new());
    let count = if is_full_run() { 5000 } else { 210 };
    let app = |number: usize| {
        rig.store
            .put(&format!("kv/shared-{number}"), json!({ "PW": "plain" }))
            .unwrap();
        App::new(
            &rig.operator,
            &format!("team-{number}/web"),
            &format!("kv/shared-{number}"),
        )
    };
    let grant = |number| format!("prod 'team-{number}/*' kv/shared-{number}");
    thread::scope(|scope| {
        for start in 0..2 {
            let eu = &rig.eu;
            scope.spawn(move || {
                (start..count)
                    .step_by(2)
                    .for_each(|number| _ = eu.grant(&grant(number)).unwrap())
            });
        }
    });
    let [first, last] = [0, count - 1].map(app);
    until("the last grant", || last.start().finish().status == Some(0)).unwrap();
    rig.port.kill();
    rig.eu.shell.run("rm registry-cache.json").unwrap();
    rig.port.restart().unwrap();
    first.is_served();
    last.is_served();
    rig.source(&format!("grants remove {}", grant(count - 1)));
    assert_has!(last.refused(), "has no grant");

    // A record that is as full as the store allows can still be suspended.
    let path = "cloudtaser-registry/data/clusters/prod";
    let mut record = rig.store.admin("GET", path, "").unwrap()["data"]["data"].take();
    record["shared_grants"]["shared_filler"] = json!({ "workloads": [], "paths": [] });
    while rig
        .store
        .admin("POST", path, json!({ "data": record, "options": {} }))
        .is_ok()
    {
        record["shared_grants"]["shared_filler"]["paths"]
            .as_array_mut()
            .unwrap()
            .push("kv/x".into());
    }
    rig.source("clusters suspend prod");
    rig.operator.wait_for("Ready", "ClusterSuspended").unwrap();
    rig.source("clusters resume prod");
    first.is_served();
}

fn plan_of(secrets: &[(&str, &str, &Value)]) -> String {
    let names = json!(Vec::from_iter(secrets.iter().map(|(name, ..)| name)));
    let mut plan = format!(
        "version = 1\ncluster = 'prod'\n[[workloads]]\nnamespace = 'shop'\nkind = 'Deployment'\nname = 'web'\n\
         service_account = 'web'\nuses = []\nsecrets = {names}\n"
    );
    for (name, path, fields) in secrets {
        let keys = json!(Vec::from_iter(fields.as_object().unwrap().keys()));
        plan += &format!(
            "[[secrets]]\nnamespace = 'shop'\nname = '{name}'\npath = '{path}'\nkeys = {keys}\n"
        );
    }
    plan
}

#[test]
fn on_openbao_an_import_names_what_is_too_large_and_copies_the_rest() {
    let rig = Rig::with_store(Storage::Raft, |_| Vec::new());
    let many = Value::from_iter((0..500).map(|number| (format!("k{number}"), "v")));
    let large = json!({ "jks": "A".repeat(1_200_000) });
    let small = json!({ "PW": "plain" });
    let secrets = [
        ("many", "secret/data/many", &many),
        ("large", "secret/data/large", &large),
        ("old", "kv/large", &large),
        ("small", "secret/data/small", &small),
    ];
    fs::write(
        rig.eu.shell.folder.join("cloudtaser-plan.toml"),
        plan_of(&secrets),
    )
    .unwrap();
    let export = json!({ "version": 1, "secrets": Value::from_iter(secrets.map(|(name, _, fields)| (format!("shop/{name}"), fields.clone()))) });
    let ran = rig
        .eu
        .admin
        .attempt("cloudtaser-cli source import-secrets", &export.to_string())
        .unwrap();
    assert_eq!(ran.status, Some(1));
    assert_has!(
        ran.stdout,
        "shop/many was not copied",
        "max_request_json_strings",
        "shop/large was not copied",
        "written from shop/small"
    );
    assert_eq!(
        ran.stdout.matches("max_entry_size").count(),
        2,
        "{}",
        ran.stdout
    );
}

#[test]
fn a_pasted_address_is_the_same_store_and_a_wrong_one_is_named() {
    let rig = Rig::with_store(Storage::Memory, |store| {
        vec![("BAO_ADDR", format!("{}/ui/vault/dashboard", store.url()))]
    });
    rig.plain_app().is_served();
    let settings = || fs::read_to_string(rig.eu.shell.folder.join("port.toml")).unwrap();
    let clean = settings();
    let url = rig.store.url();
    for address in [
        format!("{url}/v1"),
        format!("{url}/v1/"),
        url.to_uppercase(),
        format!("{url}/ui/vault/auth?with=token"),
    ] {
        rig.eu
            .admin
            .with("BAO_ADDR", address)
            .with("BAO_NAMESPACE", "root/")
            .run("cloudtaser-cli source bootstrap")
            .unwrap();
        assert_eq!(settings(), clean);
    }
    // As an earlier release stored it.
    fs::write(
        rig.eu.shell.folder.join("port.toml"),
        clean.replace(&url, &format!("{url}/v1")),
    )
    .unwrap();
    rig.eu
        .shell
        .run("cloudtaser-cli source relay list")
        .unwrap();
    let wrong = rig.eu.admin.with("BAO_ADDR", format!("{url}/vault"));
    assert_has!(
        error_of(&wrong, "cloudtaser-cli source relay list"),
        "the store's address has the path /vault"
    );
}

#[test]
fn on_openbao_a_mistyped_namespace_is_named() {
    let rig = Rig::new();
    rig.store
        .admin("POST", "sys/namespaces/empty", json!({}))
        .unwrap();
    let mistyped = rig.eu.admin.with("BAO_NAMESPACE", "taem");
    for words in [
        "relay list",
        "grants list",
        "teardown --dry-run",
        "bootstrap --change-store",
    ] {
        assert_has!(
            error_of(&mistyped, &format!("cloudtaser-cli source {words}")),
            r#"no namespace "taem""#
        );
    }
    for (namespace, cause) in [
        ("taem", r#"no namespace "taem""#),
        ("empty", r#"no auth/cloudtaser in the namespace "empty""#),
    ] {
        rig.eu
            .shell
            .run(&format!(
                "sed -i /^namespace/d port.toml && echo 'namespace = \"{namespace}\"' >> port.toml"
            ))
            .unwrap();
        rig.port.restart().unwrap();
        rig.port_shows(cause);
    }
}

#[test]
fn an_invisible_character_is_named_and_never_printed_raw() {
    let rig = shared();
    let app = rig.plain_app();
    for (character, name) in [
        ('\u{200b}', "zero-width space (U+200B)"),
        ('\u{a0}', "non-breaking space (U+00A0)"),
        ('\u{202e}', "U+202E"),
    ] {
        let path = app.paths.replace("/db", &format!("/d{character}b"));
        assert_has!(
            rig.source_error(&format!("grant prod {} '{path}'", app.workload())),
            name
        );
        let over_argument = rig.source_error(&format!("audit --path '{path}'"));
        assert!(
            over_argument.contains(name) && !over_argument.contains(character),
            "{over_argument}"
        );
        assert_has!(app.with("SECRET_PATHS", &path).refused(), name);
        let mut caller = Caller::new(&rig.operator, &app);
        caller.request.paths = vec![path.clone()];
        let refusal = caller.fetch().unwrap_err();
        assert_has!(refusal.message, name);
        assert_eq!(rig.record_of(&refusal.to_string())["paths"], json!([path]));
        for options in ["", "--json"] {
            let shown = rig.source(&format!("audit --request {} {options}", refusal.request_id));
            assert!(
                shown.contains("\\u") && !shown.contains(character),
                "{shown}"
            );
        }
    }
}

#[test]
fn a_plan_that_gives_two_secrets_one_path_is_refused() {
    let rig = shared();
    let fields = json!({ "PW": "plain" });
    let file = rig.folder.path().join(unique("plan"));
    let apply = format!("apply-plan --dry-run {}", file.display());
    fs::write(
        &file,
        plan_of(&[("one", "kv/same", &fields), ("two", "kv/same", &fields)]),
    )
    .unwrap();
    assert_has!(
        rig.source_error(&apply),
        "shop/one and shop/two both have the path"
    );
    fs::write(
        &file,
        plan_of(&[("one", "kv/same", &fields), ("two", "kv/other", &fields)]),
    )
    .unwrap();
    rig.source(&apply);
}
