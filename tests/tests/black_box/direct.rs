//! Direct mode on loopback. The tests on the node install it, and run real pods.

use std::fs;
use std::sync::LazyLock;

use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::shell::{Shell, printed_command};
use cloudtaser_rig::{free_address, until};
use serde_json::{Value, json};

use crate::chart::{objects, of_kind};
use crate::rotation::ANNOUNCE;
use crate::support::app::App;
use crate::support::database::{Database, renewed_at};
use crate::support::versions::Version;
use crate::support::{Rig, error_of, failed, kubernetes, unique};

const PROFILE: &str = "--set operator.secretBackend=vault,operator.enableReverseConnect=false,\
    operator.broker.beacon.enabled=false,operator.vault.authPath=auth/kubernetes/near,operator.secretstore.pollSeconds=1";

/// Only its store is used.
pub static RIG: LazyLock<Rig> = LazyLock::new(Rig::new);
static CLUSTER: LazyLock<Operator> = LazyLock::new(|| connected_to(&RIG));

fn connected_to(rig: &Rig) -> Operator {
    let operator = operator_with(
        rig,
        &format!(
            "--set-file operator.secretstore.caCert={}",
            rig.store.ca_file().display()
        ),
    );
    let printed = workstation(rig)
        .run(&connect(&operator, "kubernetes/near"))
        .unwrap();
    assert_has!(
        printed,
        "a login has proved it",
        "source grant --direct --auth-path kubernetes/near near"
    );
    operator
}

fn workstation(rig: &Rig) -> Shell {
    rig.eu
        .admin
        .with("KUBECONFIG", kubernetes().shell.folder.join("kubeconfig"))
}

fn operator_with(rig: &Rig, values: &str) -> Operator {
    let (address, port) = (rig.store.url(), cloudtaser_rig::free_port());
    let values = format!(
        "{PROFILE},operator.vaultAddress={address},networkPolicy.vaultCIDR=127.0.0.0/8,operator.webhook.port={port} {values}"
    );
    let (all, file) = (objects(&values), rig.folder.path().join(unique("settings")));
    let egress = of_kind(&all, "NetworkPolicy").unwrap()["spec"]["egress"].to_string();
    assert_has!(
        egress,
        format!(
            r#"[{{"port":{},"protocol":"TCP"}}],"to":[{{"ipBlock":{{"cidr":"127.0.0.0/8""#,
            rig.store.address.port()
        )
    );
    fs::write(
        &file,
        of_kind(&all, "ConfigMap").unwrap()["data"]["admission.json"]
            .as_str()
            .unwrap(),
    )
    .unwrap();
    rig.new_cluster(&["--admission", file.to_str().unwrap()])
}

fn connect(operator: &Operator, mount: &str) -> String {
    make_reviewer(&operator.namespace);
    format!(
        "cloudtaser-cli target connect -n {} --auth-path {mount}",
        operator.namespace
    )
}

/// On loopback there is no controller manager to make the reviewer's token.
pub fn make_reviewer(namespace: &str) {
    let name = "cloudtaser-token-reviewer";
    let create = |kind, object| {
        kubernetes()
            .api(
                "POST",
                &format!("/api/v1/namespaces/{namespace}/{kind}"),
                object,
            )
            .unwrap()
    };
    create("serviceaccounts", json!({ "metadata": { "name": name } }));
    let metadata =
        json!({ "name": name, "annotations": { "kubernetes.io/service-account.name": name } });
    let token = kubernetes().token(namespace, name, json!({})).unwrap();
    create(
        "secrets",
        json!({ "metadata": metadata, "type": "kubernetes.io/service-account-token", "stringData": { "token": token } }),
    );
}

pub fn direct(app: &App) -> App {
    App {
        is_direct: true,
        ..app.presenting(&CLUSTER, &app.token)
    }
}

fn granted(app: &App) -> App {
    let app = direct(app);
    RIG.eu
        .grant(&format!("--direct near {} {}", app.workload(), app.paths))
        .unwrap();
    app
}

#[test]
fn a_pod_logs_in_itself_and_is_told_each_missing_step() {
    let app = direct(&RIG.plain_app());
    let grant = |refusal: &str| {
        RIG.eu
            .admin
            .run(printed_command(refusal, "cloudtaser-cli source grant --direct").unwrap())
            .unwrap()
    };
    grant(&app.refused());
    app.is_served();
    assert_has!(
        CLUSTER.wait_for("Ready", "Direct").unwrap(),
        "pods read it directly"
    );
    assert_eq!(
        RIG.records(&app, "delivery"),
        [Value::Null; 0],
        "no Port took part"
    );

    let other = app.with("SECRET_PATHS", &format!("{}-2", app.paths));
    grant(&other.refused());
    assert_has!(other.refused(), "the store has no secret at");
    assert_has!(
        app.with("ENV_MAP", "absent=X").refused(),
        "the field \"absent\""
    );
    assert_has!(
        App {
            is_direct: false,
            ..app.clone()
        }
        .refused(),
        "is now in direct mode"
    );

    let impostor = direct(&RIG.plain_app()).with("ROLE", &format!("{}.web", app.pod.namespace));
    assert_has!(impostor.refused(), "has no grant under the role");
}

#[test]
fn a_token_goes_only_to_an_allowed_store_with_a_trusted_certificate() {
    let app = granted(&RIG.plain_app());
    let elsewhere = std::net::TcpListener::bind(free_address()).unwrap();
    elsewhere.set_nonblocking(true).unwrap();
    let named = app.with(
        "STORE_ADDRESS",
        &format!("https://{}", elsewhere.local_addr().unwrap()),
    );
    assert_has!(named.refused(), "a store that is not allowed");
    assert!(elsewhere.accept().is_err());
    app.with("STORE_ADDRESS", &format!("{}/", RIG.store.url()))
        .is_served();

    let second = RIG.store.url().replace("https", "HTTPS") + "/second";
    let without_the_ca = operator_with(
        &RIG,
        &format!(
            "--set operator.secretstore.allowedAddresses={{{}}}",
            second.to_lowercase()
        ),
    );
    assert_has!(
        without_the_ca.wait_for("Ready", "StoreUntrusted").unwrap(),
        "--secretstore-ca-cert"
    );
    let mut untrusting = app.presenting(&without_the_ca, &app.token);
    untrusting.settings.push((
        "SSL_CERT_FILE".into(),
        RIG.store.ca_file().display().to_string(),
    ));
    assert_has!(
        untrusting.with("STORE_ADDRESS", &second).refused(),
        "certificate is not trusted"
    );
    assert_has!(
        app.with("STORE_ADDRESS", &second).refused(),
        "a store that is not allowed"
    );
}

#[test]
fn secrets_rotate_and_leases_are_renewed_replaced_and_revoked() {
    let (plain, database) = (granted(&RIG.plain_app()), Database::start(&RIG));
    let leased = granted(&database.app(&RIG, 10, 20));
    let mut holding = leased
        .with("ENV_MAP", "username=PW")
        .with("ROTATION", "restart")
        .script(ANNOUNCE);
    let mut watching = plain.with("ROTATION", "restart").script(ANNOUNCE);
    watching.prints("started plain");
    RIG.store.put(&plain.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(watching.next_line(), "started two");
    let has_a_token = || {
        let listed =
            RIG.store.admin("LIST", "auth/token/accessors", "").unwrap()["data"]["keys"].take();
        let look_up = |it: &Value| {
            RIG.store
                .admin(
                    "POST",
                    "auth/token/lookup-accessor",
                    json!({ "accessor": it }),
                )
                .ok()
        };
        listed
            .as_array()
            .unwrap()
            .iter()
            .filter_map(look_up)
            .any(|entity| entity.to_string().contains(&plain.pod.namespace))
    };
    until("the next poll", has_a_token).unwrap();
    watching.stop();
    until("its token to be revoked", || !has_a_token()).unwrap();

    let [first, second] = [(); 2].map(|()| holding.next_line().replace("started ", ""));
    assert!(first != second && database.users_of(&leased).contains(&second));
    holding.logs("so the app is restarted");
    holding.stop();

    let lasting = granted(&database.app(&RIG, 3600, 3600));
    assert!(lasting.environment()["username"].starts_with("v-"));
    until("its user to be dropped", || {
        database.users_of(&lasting).is_empty()
    })
    .unwrap();
}

#[test]
fn a_lease_and_a_watch_outlast_a_sealed_store() {
    let rig = Rig::new();
    let (cluster, database) = (connected_to(&rig), Database::start(&rig));
    let [leased, plain] = [database.app(&rig, 30, 3600), rig.plain_app()].map(|app| {
        rig.eu
            .grant(&format!("--direct near {} {}", app.workload(), app.paths))
            .unwrap();
        App {
            is_direct: true,
            ..app.presenting(&cluster, &app.token)
        }
        .with("ROTATION", "restart")
    });
    let (mut holding, mut watching) = (
        leased.with("ENV_MAP", "username=PW").script(ANNOUNCE),
        plain.script(ANNOUNCE),
    );
    let user = holding.next_line().replace("started ", "");
    watching.prints("started plain");

    rig.store.admin("PUT", "sys/seal", "").unwrap();
    assert_has!(holding.logs("the renewal"), "sealed");
    rig.store.unseal().unwrap();
    let before = renewed_at(&rig, &leased);
    until("a renewal", || renewed_at(&rig, &leased) != before).unwrap();
    rig.store.put(&plain.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(watching.next_line(), "started two");
    assert_eq!(database.users_of(&leased), [user]);
    assert!(
        !holding.stop().stdout.contains("started"),
        "the app was not disturbed"
    );
    watching.stop();
}

#[test]
fn connect_changes_nothing_that_it_cannot_prove_and_its_reviewer_can_only_review() {
    let (shell, app, again) = (
        workstation(&RIG),
        granted(&RIG.plain_app()),
        connect(&CLUSTER, "kubernetes/near"),
    );
    let nowhere = format!("--kubernetes-host https://{}", free_address());
    assert_has!(
        error_of(&shell, &format!("{again} {nowhere}")),
        "is for the API server",
        "--replace"
    );
    assert_has!(
        error_of(&shell, &format!("{again} {nowhere} --replace")),
        "could not have",
        "is as it was"
    );
    assert_has!(
        error_of(&shell, &connect(&CLUSTER, "cloudtaser")),
        "is not a Kubernetes auth method"
    );
    app.is_served();
    assert!(
        !RIG.store
            .admin("GET", "sys/auth", "")
            .unwrap()
            .to_string()
            .contains("rehearsal")
    );

    let (bare, token) = (shell.without("BAO_TOKEN"), &RIG.store.root_token);
    assert_has!(
        bare.attempt(
            &format!("{again} --mode direct --secretstore-token {token}"),
            ""
        )
        .unwrap()
        .stderr,
        "process list"
    );
    assert_eq!(
        bare.attempt(
            &format!("{again} --secretstore-token -"),
            &format!("\u{feff}{token}\r\n")
        )
        .unwrap()
        .stderr,
        ""
    );
    assert!(
        !failed(
            bare.attempt(&format!("{again} --secretstore-token -"), "wrong-marker")
                .unwrap()
        )
        .contains("marker")
    );

    let rights = |account| {
        shell
            .run(&format!(
                "kubectl auth can-i --list --as system:serviceaccount:{}:{account}",
                CLUSTER.namespace
            ))
            .unwrap()
    };
    let (own, anyones) = (rights("cloudtaser-token-reviewer"), rights("nobody"));
    let first_words = |list: &str| {
        Vec::from_iter(
            list.lines()
                .filter_map(|line| line.split_whitespace().next())
                .map(String::from),
        )
    };
    let more = Vec::from_iter(
        first_words(&own)
            .into_iter()
            .filter(|word| !first_words(&anyones).contains(word)),
    );
    assert_eq!(more, ["tokenreviews.authentication.k8s.io"]);
}

#[test]
fn a_direct_grant_refuses_what_the_store_could_not_hold_to() {
    let (app, role) = (direct(&RIG.plain_app()), unique("role"));
    RIG.store
        .admin(
            "POST",
            "sys/auth/kubernetes-2",
            json!({ "type": "kubernetes" }),
        )
        .unwrap();
    let others =
        json!({ "bound_service_account_names": "a", "bound_service_account_namespaces": "a" });
    RIG.store
        .admin("POST", "auth/kubernetes-2/role/injector", others)
        .unwrap();
    let refusal = |words: &str| {
        error_of(
            &RIG.eu.admin,
            &format!("cloudtaser-cli source grant --direct {words}"),
        )
    };
    assert_has!(
        refusal("near a/web kv/a --require-enforced"),
        "cannot be used with"
    );
    assert_has!(refusal("near 'team-*/web' kv/a"), "needs --role");
    assert_has!(
        refusal("near a/a kv/a --auth-path kubernetes-2 --role injector"),
        "has another audience"
    );
    assert_has!(refusal("far a/web kv/a"), "no auth/kubernetes/far");
    RIG.eu
        .grant(&format!(
            "--direct near 'team-*/web' {} --role {role}",
            app.paths
        ))
        .unwrap();
    assert_has!(
        refusal(&format!("near other/job kv/a --role {role}")),
        "more than was granted"
    );
    until("the role", || {
        app.with("ROLE", &role).start().finish().status == Some(0)
    })
    .unwrap();
}

#[test]
#[ignore = "needs --full"]
fn a_pod_with_the_latest_releases_wrapper_starts_and_rotates_beside_todays_operator() {
    let app = App {
        version: Version::Release,
        ..granted(&RIG.plain_app()).with("ROTATION", "restart")
    };
    let mut running = app.script(ANNOUNCE);
    running.prints("started");
    RIG.store.put(&app.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(running.next_line(), "started two");
}
