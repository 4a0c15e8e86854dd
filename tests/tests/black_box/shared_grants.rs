//! Grants to a list or a pattern of namespaces.

use cloudtaser_rig::until;
use serde_json::json;

use crate::rotation::ANNOUNCE;
use crate::support::app::App;
use crate::support::database::Database;
use crate::support::{Rig, error_of, json_of, shared, unique};

fn is_served(app: &App) -> bool {
    app.start().finish().status == Some(0)
}

#[test]
fn a_namespace_made_after_a_pattern_grant_reads_the_shared_path_beside_its_own() {
    let (rig, family) = (shared(), unique("family"));
    let (common, private) = (
        format!("secret/data/{family}/smtp"),
        format!("secret/data/{family}/db"),
    );
    rig.store
        .put(&common, json!({ "PW": "one" }))
        .and(rig.store.put(&private, json!({ "OWN": "mine" })))
        .unwrap();
    let grant = format!("prod '{family}-*/web' {common}");
    assert_has!(
        rig.eu.grant(&grant).unwrap(),
        "under the store role prod.shared_",
        format!("label namespace {family}-NAME")
    );

    let member = App::new(&rig.operator, &format!("{family}-a/web"), &common);
    until("the Port to know the grant", || is_served(&member)).unwrap();
    for stranger in [
        format!("{family}/web"),
        format!("x{family}-a/web"),
        format!("{family}-a/other"),
    ] {
        assert_has!(
            App::new(&rig.operator, &stranger, &common).refused(),
            "has no grant"
        );
    }
    let mixed = member.with("SECRET_PATHS", &format!("{private},{common}"));
    let refusal = mixed.refused();
    assert!(
        refusal.ends_with(&format!("source grant prod {family}-a/web {private}\n")),
        "{refusal}"
    );
    rig.eu
        .grant(&format!("prod {family}-a/web {private}"))
        .unwrap();
    assert_eq!(mixed.environment()["OWN"], "mine");
    assert_has!(
        rig.records(&member, "delivery").last().unwrap()["shared_roles"].to_string(),
        "shared_"
    );

    let mut running = mixed.with("ROTATION", "restart").script(ANNOUNCE);
    running.prints("started one");
    rig.store.put(&common, json!({ "PW": "two" })).unwrap();
    assert_eq!(running.next_line(), "started two");
    running.stop();

    let list = format!("cloudtaser-cli source grants list prod --workload {family}-b/web --json");
    assert_eq!(
        json_of(rig.eu.admin.attempt(&list, "").unwrap())[0]["paths"],
        json!([common])
    );
    rig.eu
        .admin
        .run(&format!("cloudtaser-cli source grants remove {grant}"))
        .unwrap();
    assert_has!(mixed.refused(), format!("the store denied {common}"));
    assert!(
        !rig.store
            .admin("GET", "cloudtaser-registry/data/clusters/prod", "")
            .unwrap()
            .to_string()
            .contains(&family)
    );
}

#[test]
fn a_list_admits_only_its_namespaces_and_a_stricter_shared_grant_takes_nothing_away() {
    let (rig, family) = (shared(), unique("family"));
    let path = format!("kv/{family}");
    rig.store.put(&path, json!({ "PW": "plain" })).unwrap();
    rig.eu
        .grant(&format!("prod '{family}-*/*' {path} --require-enforced"))
        .unwrap();
    rig.eu
        .grant(&format!("prod {family}-a,{family}-b/web {path}"))
        .unwrap();
    let [a, b, c] =
        ["a", "b", "c"].map(|name| App::new(&rig.operator, &format!("{family}-{name}/web"), &path));
    until("the Port to know the grants", || is_served(&a)).unwrap();
    assert!(is_served(&b) && !is_served(&c));

    rig.eu
        .admin
        .run(&format!(
            "cloudtaser-cli source grants remove prod {family}-a/web"
        ))
        .unwrap();
    assert!(!is_served(&a) && is_served(&b));
    let widening = format!("cloudtaser-cli source grant prod {family}-a,{family}-b/web kv/other");
    assert_has!(
        error_of(&rig.eu.admin, &widening),
        format!("{family}-a/web would also read {path}")
    );

    rig.eu
        .grant(&format!("prod {family}-b/web {path}"))
        .unwrap();
    rig.eu
        .admin
        .run(&format!(
            "cloudtaser-cli source grants remove prod {family}-a,{family}-b/web"
        ))
        .unwrap();
    assert!(is_served(&b), "its private grant stays");
}

#[test]
fn a_lease_under_a_shared_role_is_kept_and_those_of_two_roles_are_refused() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let [common, own] = [(); 2].map(|()| database.app(&rig, 60, 600));
    rig.eu
        .grant(&format!("prod 'team-*/web' {}", common.paths))
        .unwrap();
    let borrowing = own
        .with("SECRET_PATHS", &common.paths)
        .with("ENV_MAP", "username=PW");
    until("the Port to know the grant", || is_served(&borrowing)).unwrap();
    let mut running = borrowing.script(ANNOUNCE);
    let user = running.next_line().replace("started ", "");
    until("its renewal", || {
        !rig.records(&own, "renewal").is_empty() && database.users_of(&common) == [user.as_str()]
    })
    .unwrap();
    running.stop();

    let both = own.with("SECRET_PATHS", &format!("{},{}", own.paths, common.paths));
    assert_has!(
        both.with("ENV_MAP", &format!("{}#username=USER", own.paths))
            .refused(),
        "come from two grants"
    );
    until("every lease to end", || {
        database.users_of(&own).is_empty() && database.users_of(&common).is_empty()
    })
    .unwrap();
    rig.eu
        .grant(&format!("prod {} {}", own.workload(), common.paths))
        .unwrap();
    assert!(
        is_served(&both.with("ENV_MAP", &format!("{}#username=USER", own.paths))),
        "its own role comes first"
    );
}
