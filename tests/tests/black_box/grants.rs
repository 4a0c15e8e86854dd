//! The store decides, per workload. Each hole is also shown open, with a role that lacks the rule that closes it.

use std::thread;

use cloudtaser_rig::shell::printed_command;
use cloudtaser_rig::until;
use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::client::Caller;
use crate::support::{activate, error_of, shared, succeeded, unique};

fn role_path(role: &str) -> String {
    format!("auth/cloudtaser/role/{role}")
}

fn role(name: &str) -> Value {
    shared()
        .store
        .admin("GET", &role_path(name), Value::Null)
        .unwrap()["data"]
        .clone()
}

fn role_of(app: &App) -> String {
    format!("prod.{}.{}", app.pod.namespace, app.pod.service_account)
}

/// A role with the store's defaults, and these settings.
fn weak_role(mut settings: Value) -> String {
    let name = unique("weak");
    (settings["role_type"], settings["bound_audiences"]) =
        ("jwt".into(), json!(["cloudtaser-workload"]));
    settings
        .as_object_mut()
        .unwrap()
        .entry("user_claim")
        .or_insert("sub".into());
    shared()
        .store
        .admin("POST", &role_path(&name), settings)
        .unwrap();
    name
}

fn policy_to_read(path: &str) -> String {
    let (name, text) = (
        unique("policy"),
        json!({ "path": { path: { "capabilities": ["read"] } } }).to_string(),
    );
    shared()
        .store
        .admin(
            "POST",
            &format!("sys/policies/acl/{name}"),
            json!({ "policy": text }),
        )
        .unwrap();
    name
}

fn attach(policies: &[&str], app: &App) {
    let mut all = role(&role_of(app))["token_policies"].clone();
    all.as_array_mut()
        .unwrap()
        .extend(policies.iter().map(|policy| json!(policy)));
    shared()
        .store
        .admin(
            "POST",
            &role_path(&role_of(app)),
            json!({ "role_type": "jwt", "token_policies": all }),
        )
        .unwrap();
}

fn read_with(auth: &Value, path: &str) -> (u16, Value) {
    shared()
        .store
        .request(
            auth["client_token"].as_str().unwrap(),
            "GET",
            path,
            String::new(),
        )
        .unwrap()
}

#[test]
fn another_namespaces_path_is_denied_until_the_printed_command_is_run() {
    let (rig, app, other) = (
        shared(),
        shared().app(r#"{"MINE":"1"}"#),
        shared().plain_app(),
    );
    let hostile = format!("{} $(touch pwned) 'x'", other.paths);
    rig.store.put(&hostile, r#"{"THIRD":"3"}"#).unwrap();
    let nosy = app.with(
        "SECRET_PATHS",
        &format!("{},{},{hostile}", app.paths, other.paths),
    );
    let message = nosy.refused();
    assert_has!(
        message,
        format!(
            "the store denied {}, {hostile} to {}",
            other.paths,
            app.workload()
        )
    );
    let record = rig.record_of(&message);
    assert_eq!(
        (&record["reason"], &record["namespace"]),
        (&json!("PathDenied"), &json!(app.pod.namespace))
    );
    assert_has!(
        nosy.with("ROLE", &format!("{}.web", other.pod.namespace))
            .refused(),
        "has no grant under the role"
    );

    rig.eu
        .admin
        .run(printed_command(&message, "cloudtaser-cli source grant").unwrap())
        .unwrap();
    let environment = nosy.environment();
    assert_eq!(
        [
            &environment["MINE"],
            &environment["PW"],
            &environment["THIRD"]
        ],
        ["1", "plain", "3"]
    );
    assert!(!rig.eu.admin.folder.join("pwned").exists());
}

#[test]
fn another_clusters_role_is_out_of_reach() {
    let (rig, app) = (shared(), shared().plain_app());
    let (second, name) = (rig.new_cluster(&[]), unique("staging"));
    succeeded(activate(&second, &rig.eu.introduce(&name).unwrap()));
    let twin = app.presenting(&second, &app.token);
    for role in ["", &role_of(&app)] {
        let message = twin.with("ROLE", role).refused();
        assert_has!(
            message,
            format!("{} in {name} has no grant", app.workload()),
            "source grant"
        );
        assert_eq!(rig.record_of(&message)["cluster"], name);
    }
    app.is_served();

    // Even if the Port named the wrong role, the role's own binding would refuse.
    assert!(rig.login(&role_of(&app), &name, &app.workload()).is_none());
    assert_eq!(role(&role_of(&app))["bound_claims"]["cluster"], "prod");
    let unbound = weak_role(json!({ "bound_claims": { "namespace": app.pod.namespace } }));
    assert!(rig.login(&unbound, &name, &app.workload()).is_some());
}

#[test]
fn a_cluster_name_cannot_spell_another_clusters_role() {
    let (rig, app) = (shared(), shared().plain_app());
    assert!(
        rig.login(&role_of(&app).to_uppercase(), "prod", &app.workload())
            .is_some(),
        "role names ignore case"
    );
    for name in ["PROD".into(), format!("prod.{}", app.pod.namespace)] {
        assert_has!(
            error_of(
                &rig.eu.shell,
                &format!("cloudtaser-cli source introduce {name}")
            ),
            "lower-case letters"
        );
    }
}

#[test]
fn one_namespaces_login_does_not_redirect_anothers_templated_policy() {
    let (rig, mine, theirs) = (shared(), shared().plain_app(), shared().plain_app());
    let accessor = rig.store.admin("GET", "sys/auth", Value::Null).unwrap()["data"]["cloudtaser/"]
        ["accessor"]
        .clone();
    let accessor = accessor.as_str().unwrap();
    let own_namespace = policy_to_read(&format!(
        "secret/data/{{{{identity.entity.aliases.{accessor}.metadata.namespace}}}}/*"
    ));
    let read_theirs_after_their_login = |my_role: &str, their_role: &str| {
        let me = rig.login(my_role, "prod", &mine.workload()).unwrap();
        rig.login(their_role, "prod", &theirs.workload()).unwrap();
        read_with(&me, &theirs.paths).0
    };
    attach(&[&own_namespace], &mine);
    assert_eq!(
        read_theirs_after_their_login(&role_of(&mine), &role_of(&theirs)),
        403
    );
    let mapped = json!({ "cluster": "cluster", "namespace": "namespace", "service_account": "service_account" });
    assert_eq!(role(&role_of(&mine))["claim_mappings"], mapped);

    let coarse = weak_role(
        json!({ "user_claim": "cluster", "claim_mappings": mapped, "token_policies": [own_namespace] }),
    );
    assert_eq!(read_theirs_after_their_login(&coarse, &coarse), 200);
}

#[test]
fn pods_of_one_service_account_leave_one_entity_and_no_token() {
    let (rig, app) = (shared(), shared().plain_app());
    for _ in 0..3 {
        App::new(&rig.operator, &app.workload(), &app.paths).is_served();
    }
    app.with("SECRET_PATHS", "secret/data/denied").refused();
    let aliases = rig
        .store
        .admin("LIST", "identity/entity-alias/id", Value::Null)
        .unwrap();
    let aliases = aliases["data"]["key_info"]
        .as_object()
        .unwrap()
        .values()
        .map(|alias| alias["name"].as_str().unwrap());
    assert_eq!(
        aliases
            .filter(|name| name.contains(&app.pod.namespace))
            .collect::<Vec<_>>(),
        [format!("prod/{}", app.workload())]
    );

    let live_tokens = || {
        let accessors = rig
            .store
            .admin("LIST", "auth/token/accessors", Value::Null)
            .unwrap()["data"]["keys"]
            .clone();
        let look_up = |accessor| {
            rig.store
                .admin(
                    "POST",
                    "auth/token/lookup-accessor",
                    json!({ "accessor": accessor }),
                )
                .ok()
        };
        let tokens = accessors.as_array().unwrap().iter().filter_map(look_up);
        tokens
            .filter(|token| token["data"]["meta"]["namespace"] == app.pod.namespace)
            .count()
    };
    until("the tokens to be revoked", || live_tokens() == 0).unwrap();
    let unrevoked = rig.login(&role_of(&app), "prod", &app.workload()).unwrap();
    assert_eq!(live_tokens(), 1);

    // Had it been missed, it would end after an hour and not after 32 days.
    assert_eq!(
        (
            &unrevoked["lease_duration"],
            &role(&role_of(&app))["token_period"]
        ),
        (&json!(3600), &json!(3600))
    );
    assert_eq!(
        rig.login(&weak_role(json!({})), "prod", &app.workload())
            .unwrap()["lease_duration"],
        32 * 24 * 3600
    );
}

#[test]
fn the_stores_own_paths_are_never_delivered_whatever_the_policy() {
    let (rig, app) = (shared(), shared().plain_app());
    let granted = rig.login(&role_of(&app), "prod", &app.workload()).unwrap();
    assert_eq!(
        granted["policies"],
        json!([format!("cloudtaser.{}", role_of(&app))]),
        "there is no default policy"
    );
    assert_eq!(read_with(&granted, "auth/token/lookup-self").0, 403);
    let token = granted["client_token"].as_str().unwrap();
    assert_eq!(
        rig.store
            .request(token, "POST", "auth/token/renew-self", String::new())
            .unwrap()
            .0,
        200
    );

    attach(&[&policy_to_read("*"), "default"], &app);
    let all_powerful = rig.login(&role_of(&app), "prod", &app.workload()).unwrap();
    assert_eq!(
        read_with(&all_powerful, "auth/token/lookup-self").1["data"]["id"],
        all_powerful["client_token"]
    );
    let entity = format!(
        "identity/entity/id/{}",
        all_powerful["entity_id"].as_str().unwrap()
    );
    for path in [
        "auth/token/lookup-self",
        "sys/mounts",
        &entity,
        "cloudtaser-registry/data/roster",
        "cubbyhole/x",
    ] {
        assert!(
            matches!(read_with(&all_powerful, path).0, 200 | 404),
            "{path}"
        );
        let message = app.with("SECRET_PATHS", path).refused();
        assert_has!(message, "is never delivered");
        assert_eq!(rig.record_of(&message)["paths"], json!([path]));
        assert_has!(
            error_of(
                &rig.eu.admin,
                &format!("cloudtaser-cli source grant prod a/b {path}")
            ),
            "is never delivered"
        );
    }
    for path in [
        "secret/../auth/token/lookup-self",
        "/auth/token/lookup-self",
        "%61uth/token/lookup-self",
        "AUTH/token/x",
    ] {
        let mut caller = Caller::new(&rig.operator, &app);
        caller.request.paths = vec![path.into()];
        assert_eq!(
            rig.record_of(&caller.fetch().unwrap_err().to_string())["reason"],
            "PathInvalid",
            "{path}"
        );
    }
    assert_eq!(read_with(&all_powerful, "%61uth/token/lookup-self").0, 200);
    assert!(
        rig.login("port", "prod", &app.workload()).is_none(),
        "a workload's JWT does not open the registry"
    );
}

#[test]
fn a_shared_role_admits_exact_pairs_and_says_that_it_shares() {
    let (rig, a, b, shared_role) = (
        shared(),
        shared().plain_app(),
        unique("team"),
        unique("role"),
    );
    let (first, second, crossed) = (
        a.workload(),
        format!("{b}/job"),
        format!("{}/job", a.pod.namespace),
    );
    rig.eu
        .grant(&format!("prod {first} {} --role {shared_role}", a.paths))
        .unwrap();
    let joining = format!("prod {second} secret/data/{b}/x --role {shared_role}");
    assert_has!(
        format!("{:#}", rig.eu.grant(&joining).unwrap_err()),
        format!("{second} would also read {}", a.paths),
        format!("{first}, which shares the role {shared_role}, would also read secret/data/{b}/x"),
        "nothing was granted"
    );
    let printed = rig.eu.grant(&format!("{joining} --yes")).unwrap();
    assert_has!(
        printed,
        "share the role, and so all of its paths",
        first,
        second,
        a.paths
    );

    let app = |workload| App::new(&rig.operator, workload, &a.paths).with("ROLE", &shared_role);
    app(&first).is_served();
    app(&second).is_served();
    assert_has!(app(&crossed).refused(), "has no grant", "--role shared_");
    let lists = json!({ "bound_claims": { "namespace": [a.pod.namespace, b], "service_account": ["web", "job"] } });
    assert!(rig.login(&weak_role(lists), "prod", &crossed).is_some());
}

#[test]
fn grants_made_at_once_or_twice_all_hold() {
    let (rig, workload) = (shared(), format!("{}/web", unique("team")));
    let grant = |n: usize| {
        rig.eu
            .grant(&format!("prod {workload} secret/data/many/{n}"))
            .unwrap()
    };
    thread::scope(|scope| (0..6).for_each(|n| _ = scope.spawn(move || grant(n))));
    let printed = grant(0);
    assert!(
        (0..6).all(|n| printed.contains(&format!("  secret/data/many/{n}\n"))),
        "{printed}"
    );
    assert_eq!(grant(0), printed);
}

#[test]
fn a_mistaken_grant_is_refused_whole() {
    let (rig, namespace) = (shared(), unique("team"));
    let grant = |words: &str| {
        error_of(
            &rig.eu.admin,
            &format!("cloudtaser-cli source grant {words}"),
        )
    };
    assert_has!(
        grant(&format!("prod {namespace}/web secret/data/a secret/b")),
        "where the path is secret/data/b"
    );
    assert_has!(
        grant(&format!("typo {namespace}/web secret/data/a")),
        "no cluster is named typo"
    );
    assert_has!(
        grant(&format!("prod {namespace} secret/data/a")),
        "NAMESPACE/SERVICE_ACCOUNT"
    );
    assert_has!(
        grant(&format!(
            "prod {namespace}/web 'secret/data/{{{{identity.entity.id}}}}'"
        )),
        "it contains '{'"
    );
    assert!(
        rig.store
            .admin(
                "GET",
                &role_path(&format!("prod.{namespace}.web")),
                Value::Null
            )
            .is_err()
    );

    let policy = format!("sys/policies/acl/cloudtaser.prod.{namespace}.web");
    let denial = json!({ "path": { "secret/data/a": { "capabilities": ["deny"] } } }).to_string();
    rig.store
        .admin("POST", &policy, json!({ "policy": denial }))
        .unwrap();
    assert_has!(
        grant(&format!("prod {namespace}/web secret/data/a")),
        "a denial always wins"
    );
    rig.store
        .admin(
            "POST",
            &policy,
            json!({ "policy": r#"path "kv/x" { capabilities = ["read"] }"# }),
        )
        .unwrap();
    assert_has!(
        grant(&format!("prod {namespace}/web secret/data/a")),
        "written by another tool"
    );
    assert_has!(
        rig.store
            .admin("GET", &policy, Value::Null)
            .unwrap()
            .to_string(),
        "kv/x"
    );
}

#[test]
fn a_quote_in_a_path_stays_text_in_the_policy() {
    let (rig, app, other) = (shared(), shared().app(r#"{"X":"1"}"#), shared().plain_app());
    let odd = format!(r#"kv/{}/a" : [ "b"#, app.pod.namespace);
    rig.store.put(&odd, r#"{"PW":"plain"}"#).unwrap();
    rig.eu
        .grant(&format!("prod {} '{odd}'", app.workload()))
        .unwrap();
    app.with("SECRET_PATHS", &odd).is_served();
    app.with("SECRET_PATHS", &other.paths).refused();
}

#[test]
fn an_engine_that_gives_no_lease_is_read_like_any_other_path() {
    let (rig, app, mount) = (shared(), shared().plain_app(), unique("transit"));
    rig.store
        .admin(
            "POST",
            &format!("sys/mounts/{mount}"),
            json!({ "type": "transit" }),
        )
        .unwrap();
    let app = app
        .with("SECRET_PATHS", &format!("{mount}/config/keys"))
        .with("EXEC_MODE", "true");
    assert_has!(app.refused(), "the store denied");
    rig.eu
        .grant(&format!("prod {} {mount}/config/keys", app.workload()))
        .unwrap();
    assert_eq!(app.environment()["disable_upsert"], "false");
}
