//! A command that a refusal suggests mends that refusal, and gives nothing more.

use cloudtaser_rig::shell::printed_command;
use cloudtaser_rig::until;
use serde_json::json;

use crate::cli::on_terminal;
use crate::support::app::App;
use crate::support::{shared, unique};

#[track_caller]
fn paste_suggestion(app: &App) {
    shared()
        .eu
        .admin
        .run(printed_command(&app.refused(), "cloudtaser-cli source grant").unwrap())
        .unwrap();
    until("the suggestion to work", || {
        app.start().finish().status == Some(0)
    })
    .unwrap();
}

fn harmless_path() -> String {
    let path = format!("kv/{}", unique("harmless"));
    shared().store.put(&path, json!({ "PW": "plain" })).unwrap();
    path
}

#[test]
fn a_pod_that_names_anothers_role_gets_only_the_path_that_it_asked_for() {
    let rig = shared();
    let victim = rig.plain_app();
    let role = format!("{}.web", victim.pod.namespace);
    let path = harmless_path();
    let intruder =
        App::new(&rig.operator, &format!("{}/web", unique("intruder")), &path).with("ROLE", &role);
    paste_suggestion(&intruder);
    let prying = intruder.with("SECRET_PATHS", &victim.paths);
    prying.refused();
    victim.with("SECRET_PATHS", &path).refused();

    let join = format!("grant prod {} {path} --role {role}", intruder.workload());
    let opens = format!(
        "{} would also read secret/data/{}/*",
        intruder.workload(),
        victim.pod.namespace
    );
    assert_has!(
        rig.source_error(&join),
        opens,
        format!("{}, which shares the role", victim.workload()),
        "nothing was granted"
    );
    let ask = |answer| {
        on_terminal(
            &rig.eu.admin,
            &format!("stty -echo; cloudtaser-cli source {join}"),
            &[("Type yes", answer)],
        )
    };
    ask("no");
    prying.refused();
    ask("yes");
    prying.is_served();

    // The victim's own suggestion would now reach the one who has joined.
    let refusal = victim.with("SECRET_PATHS", &harmless_path()).refused();
    let suggested = printed_command(&refusal, "cloudtaser-cli source grant").unwrap();
    assert_has!(
        crate::support::error_of(&rig.eu.admin, suggested),
        intruder.workload(),
        "nothing was granted"
    );
}

#[test]
fn where_a_role_makes_demands_the_suggestion_works_and_leaves_them_in_force() {
    let rig = shared();
    let app = rig.plain_app();
    let asking = app.with("SECRET_PATHS", &harmless_path());
    let grant = |options: &str| {
        rig.eu
            .grant(&format!("prod {} {} {options}", app.workload(), app.paths))
            .unwrap()
    };
    grant("--image example/other:2");
    paste_suggestion(&asking);
    app.refused();
    assert_has!(grant(""), "Only if: image example/other:2");

    grant("--image example/app:1 --require-enforced --yes");
    let refusal = app.refused();
    assert!(
        refusal.contains("demands enforcement") && !refusal.contains("source grant"),
        "{refusal}"
    );
    let beside = format!(
        "grant prod {} {} --role shared_{}",
        app.workload(),
        app.paths,
        app.pod.namespace
    );
    assert_has!(
        rig.source_error(&beside),
        "without what its own role demands"
    );
}

#[test]
fn a_new_image_gets_no_path_that_the_grant_does_not_name_without_a_yes() {
    let rig = crate::support::shared();
    let grant = format!("grant prod {}/web", crate::support::unique("team"));
    rig.source(&format!("{grant} kv/database --image example/one"));
    let other_image = format!("{grant} kv/harmless --image example/two");
    assert_has!(
        rig.source_error(&other_image),
        "refused so far would also read kv/database"
    );
    rig.source(&format!("{other_image} kv/database"));
}

#[test]
fn removing_one_address_of_a_relay_suggests_no_removal_of_its_tenant() {
    let rig = crate::support::Rig::new();
    let listed: serde_json::Value = rig.source("relay list --json").parse().unwrap();
    let key = listed[0]["key"].as_str().unwrap();
    let unused = cloudtaser_rig::free_address();
    rig.source(&format!(
        "relay add {unused} --key {key} --tenant {}",
        rig.tenant()
    ));
    let printed = rig.source(&format!("relay remove {unused}"));
    assert!(
        printed.contains("stays in use") && !printed.contains("tenant remove"),
        "{printed}"
    );
}

#[test]
fn a_mistyped_path_is_not_granted_in_silence() {
    let rig = shared();
    let app = rig.plain_app();
    let (folder, _) = app.paths.rsplit_once('/').unwrap();
    rig.store
        .put(&format!("{folder}/payments"), r#"{"PW":"x"}"#)
        .unwrap();
    let grant = |path: &str| {
        rig.eu
            .admin
            .attempt(
                &format!(
                    "cloudtaser-cli source grant prod {} '{path}'",
                    app.workload()
                ),
                "",
            )
            .unwrap()
    };

    let in_another_folder = app.paths.replace("/team-", "/taem-");
    assert_has!(
        app.with("SECRET_PATHS", &in_another_folder).refused(),
        "Check the spelling first"
    );
    for (typed, meant) in [
        (format!("{folder}/paymnets"), format!("{folder}/payments")),
        (in_another_folder, app.paths.clone()),
    ] {
        assert_has!(
            grant(&typed).stderr,
            format!("{typed} does not exist in the store. Did you mean {meant}")
        );
    }
    let early = grant(&format!("{folder}/not-written-yet"));
    assert_eq!(early.status, Some(0));
    assert_has!(
        early.stderr,
        "does not exist in the store. Check the spelling"
    );
    for existing in [
        app.paths.clone(),
        format!("{folder}/*"),
        "secret/data/+/db".into(),
    ] {
        assert!(
            !grant(&existing).stderr.contains("does not exist"),
            "{existing}"
        );
    }
    assert!(!grant(&app.paths).stderr.contains("is deleted"));
    rig.eu
        .admin
        .run(&format!("bao delete {}", app.paths))
        .unwrap();
    assert_has!(
        grant(&app.paths).stderr,
        "the latest version of",
        "is deleted"
    );
}
