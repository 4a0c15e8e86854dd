//! A lease is never silently dead or silently alive.

use std::time::Duration;

use cloudtaser_rig::{eventually_within, until};
use serde_json::{Value, json};

use crate::leases::{AS_VARIABLES, keep_querying, next_user};
use crate::rotation::ANNOUNCE;
use crate::support::Rig;
use crate::support::app::{App, Running};
use crate::support::database::Database;

const FAILING: &str = "SELECT 1/0";

fn started(rig: &Rig, app: &App) -> Running {
    let mut running = app
        .with("ENV_MAP", "username=PW")
        .with("ROTATION", "restart")
        .script(ANNOUNCE);
    running.prints("started");
    until("its renewal", || !rig.records(app, "renewal").is_empty()).unwrap();
    running
}

#[track_caller]
fn revocation_of(rig: &Rig, app: &App) -> Value {
    until("a record", || !rig.records(app, "revocation").is_empty()).unwrap();
    rig.records(app, "revocation").remove(0)
}

#[test]
fn removing_a_grant_revokes_its_leases_and_no_others_and_says_how_many() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let [app, second_path] = [(); 2].map(|()| database.app(&rig, 3600, 7200));
    let (workload, path) = (app.workload(), &app.paths);
    rig.eu.grant(&format!("prod other/web {path}")).unwrap();
    rig.eu
        .grant(&format!("prod {workload} {}", second_path.paths))
        .unwrap();
    let [replica, other, sibling] = [
        (workload.as_str(), path),
        ("other/web", path),
        (&workload, &second_path.paths),
    ]
    .map(|(workload, path)| App::new(&rig.operator, workload, path));
    let running = [&app, &replica, &other].map(|app| started(&rig, app));
    // No Port hears from this one any more.
    let mut killed = started(&rig, &sibling);
    killed.0.kill().unwrap();

    assert_has!(
        rig.source(&format!("grants remove prod {workload} {path}")),
        "Revoked 2 leases."
    );
    assert_eq!(
        [
            database.users_of(&app).len(),
            database.users_of(&second_path).len()
        ],
        [1, 1]
    );
    assert_eq!(revocation_of(&rig, &app)["result"], "allowed");
    assert_has!(
        rig.source(&format!("grants remove prod {workload}")),
        "Revoked 1 lease."
    );
    assert_eq!(
        [
            database.users_of(&app).len(),
            database.users_of(&second_path).len()
        ],
        [1, 0]
    );
    assert_eq!(app.event("is not replaced"), "LeaseEnding");
    running
        .into_iter()
        .for_each(|running| assert_eq!(running.stop().stdout, ""));
}

#[test]
fn on_openbao_a_lease_that_would_outlive_its_login_is_not_delivered() {
    let rig = Rig::new();
    rig.store
        .admin("POST", "sys/namespaces/team", json!({}))
        .unwrap();
    let in_child = Database::start_at(&rig, "team/database");
    let app = in_child.app(&rig, 3600, 7200);
    assert_has!(
        app.with("ENV_MAP", "username=PW")
            .with("ROTATION", "restart")
            .refused(),
        "is in a child namespace"
    );
    assert_eq!(
        in_child.users_of(&app).len(),
        1,
        "the store has not revoked it with the login, and nobody has its password"
    );
}

#[test]
fn a_revocation_that_fails_is_recorded_as_failed() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let [ended, removed, denied, fine] = [(); 4].map(|()| database.app(&rig, 3600, 7200));
    for app in [&ended, &removed] {
        database.change_role(&rig, app, json!({ "revocation_statements": FAILING }));
    }
    let running = [&ended, &denied, &fine].map(|app| started(&rig, app));
    let still_running = started(&rig, &removed);
    rig.store
        .admin(
            "DELETE",
            &format!(
                "sys/policies/acl/cloudtaser.prod.{}.web",
                denied.pod.namespace
            ),
            "",
        )
        .unwrap();
    running.into_iter().for_each(|running| _ = running.stop());

    let said = rig.source_error(&format!("grants remove prod {}", removed.workload()));
    assert_has!(said, "could not take back the credentials of 1 lease");
    for app in [&ended, &removed, &denied] {
        let record = revocation_of(&rig, app);
        assert_eq!(
            [&record["result"], &record["reason"]],
            ["failed", "RevocationFailed"],
            "{record}"
        );
        assert_eq!(database.users_of(app).len(), 1);
    }
    assert_eq!(revocation_of(&rig, &fine)["result"], "allowed");
    assert_eq!(database.users_of(&fine), [""; 0]);
    still_running.stop();
}

#[test]
fn where_renewals_fail_or_the_token_ends_the_app_gets_new_credentials_in_time() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let unrenewable = database.app(&rig, 24, 3600);
    let capped = database.app(&rig, 3600, 7200);
    database.change_role(&rig, &unrenewable, json!({ "renew_statements": FAILING }));
    let role = json!({ "role_type": "jwt", "token_explicit_max_ttl": 24 });
    rig.store
        .admin(
            "POST",
            &format!("auth/cloudtaser/role/prod.{}.web", capped.pod.namespace),
            role,
        )
        .unwrap();
    let mut all = [&unrenewable, &capped].map(|app| {
        keep_querying(
            &app.with("ENV_MAP", AS_VARIABLES)
                .with("ROTATION", "restart"),
            ":",
        )
    });
    let first = all.each_mut().map(next_user);
    for (running, first) in all.iter_mut().zip(first) {
        assert_ne!(next_user(running), first);
    }
    all.into_iter().for_each(|running| _ = running.stop());
}

/// The store gives up after six attempts, which take it about ten minutes.
#[test]
#[ignore = "needs --full"]
fn a_lease_that_the_store_has_given_up_revoking_is_replaced() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let app = database.app(&rig, 7200, 72_000);
    database.change_role(&rig, &app, json!({ "revocation_statements": FAILING }));
    let mut running = started(&rig, &app);
    rig.store
        .admin(
            "POST",
            &format!("sys/leases/revoke-prefix/{}", app.paths),
            json!({ "sync": false }),
        )
        .unwrap();
    eventually_within(
        Duration::from_secs(1200),
        Duration::from_secs(5),
        "the store to give up",
        || {
            let counted = rig
                .store
                .admin("GET", "sys/leases/count?type=irrevocable", "")?;
            anyhow::ensure!(counted["data"]["lease_count"] == 1);
            Ok(())
        },
    )
    .unwrap();
    // Which renews at once.
    rig.port.restart().unwrap();
    running.prints("started");
    assert_has!(rig.source("audit --result refused"), "TicketDead");
    running.stop();
}
