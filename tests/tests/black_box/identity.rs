//! Who asks: the broker's checks of a pod, and the Port's own checks of voucher and token.

use cloudtaser_protocol::wire::Voucher;
use cloudtaser_protocol::{SecretKey, voucher};
use cloudtaser_rig::kubernetes::CONTAINER;
use prost::Message;
use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::client::{Caller, resigned, resigned_by};
use crate::support::{activate, cluster_key, kubernetes, shared, succeeded, unique};

fn expired(token: &str) -> String {
    let past = jsonwebtoken::get_current_timestamp() - 600;
    resigned(token, |claims| {
        (claims["exp"], claims["nbf"], claims["iat"]) =
            (past.into(), (past - 600).into(), (past - 600).into())
    })
}

/// The Port's message and audit record for a request that is sound until `change`.
fn refused_by_port(app: &App, change: impl FnOnce(&mut Caller)) -> (String, Value) {
    let rig = shared();
    assert_eq!(
        Caller::new(&rig.operator, app)
            .fetch()
            .unwrap()
            .variables
            .len(),
        1
    );
    let mut caller = Caller::new(&rig.operator, app);
    change(&mut caller);
    let refusal = caller.fetch().unwrap_err();
    assert!(
        !refusal.retry && !refusal.next_step.is_empty(),
        "{refusal:?}"
    );
    let record = rig.record_of(&refusal.to_string());
    assert_eq!(
        (&record["result"], &record["reason"]),
        (&json!("refused"), &json!(refusal.reason))
    );
    (refusal.to_string(), record)
}

/// Makes the caller's voucher out again, with changed facts.
fn revouch(caller: &mut Caller, signer: &SecretKey, change: impl FnOnce(&mut Voucher)) {
    let mut facts =
        Voucher::decode(caller.request.voucher.as_ref().unwrap().payload.as_slice()).unwrap();
    change(&mut facts);
    caller.request.voucher = Some(voucher::sign(&facts, signer));
}

#[test]
fn an_allowed_request_has_one_audit_record_that_says_who_and_what() {
    let (rig, app) = (shared(), shared().plain_app());
    app.is_served();
    let mut records = rig.eu.audit().unwrap();
    records.retain(|record| record["pod_uid"] == app.pod.uid);
    let [record] = &records[..] else {
        panic!("{records:?}")
    };
    assert!(
        record["time"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .is_ok()
    );
    assert_eq!(record["request"].as_str().unwrap().len(), 16);
    let expected = json!({
        "format": 1, "time": record["time"], "request": record["request"], "event": "delivery", "cluster": "prod",
        "namespace": app.pod.namespace, "service_account": "web", "pod": app.pod.name, "pod_uid": app.pod.uid,
        "container": CONTAINER, "image": "example/app:1", "role": format!("{}.web", app.pod.namespace),
        "enforced": false, "paths": [app.paths], "result": "allowed",
    });
    let mut record = record.as_object().unwrap().clone();
    record.retain(|field, _| !["seq", "prev", "signer", "signature"].contains(&field.as_str()));
    assert_eq!(json!(record), expected);
}

#[test]
fn the_broker_refuses_a_token_that_is_expired_foreign_or_unbound() {
    let (rig, app) = (shared(), shared().plain_app());
    app.presenting(&rig.operator, &resigned(&app.token, |_| {}))
        .is_served();
    let unbound = kubernetes()
        .token(
            &app.pod.namespace,
            "web",
            json!({ "audiences": ["cloudtaser"] }),
        )
        .unwrap();
    for (token, cause) in [
        (expired(&app.token), "the pod token has expired"),
        (
            kubernetes().pod_token(&app.pod, "vault").unwrap(),
            "the pod token has the wrong audience",
        ),
        (unbound, "the pod token is not bound to a pod"),
        ("nonsense".into(), "the pod token is not accepted"),
        ("\n".into(), "the pod token is missing"),
    ] {
        assert_has!(
            app.presenting(&rig.operator, &token).refused(),
            cause,
            "projected service account token"
        );
    }
    assert_has!(
        app.with("CONTAINER", "other").refused(),
        r#"no container named "other""#
    );
}

#[test]
fn a_token_file_as_people_save_it_works() {
    let (rig, app) = (shared(), shared().plain_app());
    let (start, end) = app.token.split_at(76);
    app.presenting(
        &rig.operator,
        &format!("\u{feff}{start}\r\n  {end} \r\n\r\n"),
    )
    .is_served();
}

#[test]
fn the_token_file_is_read_again_at_each_attempt() {
    let (rig, app) = (shared(), shared().plain_app());
    let never_ready = App::of_pod(
        &rig.operator,
        kubernetes().pod_without_address(&app.workload()).unwrap(),
        &app.paths,
    );
    let mut waiting = never_ready.start();
    waiting.retries("has no address yet");
    let (_, file) = never_ready
        .settings
        .iter()
        .find(|(name, _)| name.ends_with("TOKEN_FILE"))
        .unwrap();
    std::fs::write(format!("{file}.new"), &app.token)
        .and(std::fs::rename(format!("{file}.new"), file))
        .unwrap();
    assert_eq!(waiting.environment()["PW"], "plain");
}

#[test]
fn the_token_of_a_deleted_or_finished_pod_is_refused() {
    let (deleted, finished) = (shared().plain_app(), shared().plain_app());
    // This also puts each token into the API server's cache of good ones.
    deleted.is_served();
    finished.is_served();
    kubernetes()
        .api(
            "DELETE",
            &format!("{}?gracePeriodSeconds=0", deleted.pod.path()),
            Value::Null,
        )
        .unwrap();
    kubernetes()
        .set_status(&finished.pod, "Succeeded", "127.0.0.1")
        .unwrap();
    for app in [deleted, finished] {
        assert_has!(app.refused(), "has ended or was deleted", "Start a new pod");
    }
}

#[test]
fn a_token_from_another_address_is_refused_unless_the_check_is_off() {
    let (rig, app) = (shared(), shared().plain_app());
    kubernetes()
        .set_status(&app.pod, "Running", "127.0.0.2")
        .unwrap();
    assert_has!(
        app.refused(),
        "came from 127.0.0.1, which is not that pod's address",
        "--skip-pod-address-check"
    );

    let (lax, name) = (
        rig.new_cluster(&["--skip-pod-address-check"]),
        unique("lax"),
    );
    assert_has!(lax.daemon.log(), "a stolen pod token works from anywhere");
    succeeded(activate(&lax, &rig.eu.introduce(&name).unwrap()));
    rig.eu
        .grant(&format!("{name} {} {}", app.workload(), app.paths))
        .unwrap();
    app.presenting(&lax, &app.token).is_served();
}

#[test]
fn a_pod_whose_status_lags_is_served_once_it_has_an_address() {
    let (rig, granted) = (shared(), shared().plain_app());
    let app = App::of_pod(
        &rig.operator,
        kubernetes()
            .pod_without_address(&granted.workload())
            .unwrap(),
        &granted.paths,
    );
    let mut running = app.start();
    running.retries("has no address yet");
    kubernetes()
        .set_status(&app.pod, "Running", "127.0.0.1")
        .unwrap();
    assert_eq!(running.environment()["PW"], "plain");
}

#[test]
fn a_pod_token_without_a_voucher_gets_nothing() {
    let app = shared().plain_app();
    let (message, record) = refused_by_port(&app, |caller| caller.request.voucher = None);
    assert_has!(message, "has no voucher");
    assert_eq!(
        (&record["paths"], &record["cluster"]),
        (&json!([app.paths]), &Value::Null)
    );

    let (message, record) = refused_by_port(&app, |caller| {
        revouch(caller, &SecretKey::generate(), |_| {})
    });
    assert_has!(message, "not signed by the cluster");
    assert_eq!(
        record["namespace"],
        Value::Null,
        "a forged name is not recorded as fact"
    );
}

#[test]
fn a_voucher_without_its_pods_token_gets_nothing() {
    let (app, other) = (shared().plain_app(), shared().plain_app());
    let forged = resigned_by(
        &rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap(),
        &app.token,
        |_| {},
    );
    let sibling = App::new(&shared().operator, &app.workload(), &app.paths);
    let without = |claim: &str| {
        Some(resigned(&app.token, |claims| {
            _ = claims.as_object_mut().unwrap().remove(claim)
        }))
    };
    for (token, cause) in [
        (None, "the pod token is missing"),
        (Some(forged), "has a wrong signature"),
        (Some(expired(&app.token)), "has expired"),
        (
            Some(kubernetes().pod_token(&app.pod, "vault").unwrap()),
            "wrong audience",
        ),
        (without("aud"), "is not bound to a pod"),
        (without("exp"), "is not bound to a pod"),
        (Some(other.token), "name different pods"),
        (Some(sibling.token), "name different pods"),
    ] {
        let (message, record) = refused_by_port(&app, |caller| {
            caller.request.pod_token = token.map(Into::into)
        });
        assert_has!(message, cause);
        assert_eq!(record["pod"], app.pod.name);
    }

    // The cluster's issuer may have just changed, so this one is worth another try.
    let mut caller = Caller::new(&shared().operator, &app);
    caller.request.pod_token =
        Some(resigned(&app.token, |claims| claims["iss"] = "https://other".into()).into());
    let refusal = caller.fetch().unwrap_err();
    assert!(refusal.retry);
    assert_has!(refusal.to_string(), "another issuer");
}

#[test]
fn a_voucher_replayed_under_another_key_gets_nothing() {
    let app = shared().plain_app();
    let (message, record) = refused_by_port(&app, |caller| caller.key = SecretKey::generate());
    assert_has!(message, "issued to another key");
    assert_eq!(record["pod"], app.pod.name);
}

#[test]
fn a_clock_ten_minutes_off_is_reported_as_that() {
    let (app, key) = (shared().plain_app(), cluster_key(&shared().operator));
    for (skew, direction) in [(600, "ahead of the Port's"), (-600, "behind the Port's")] {
        let shift = |facts: &mut Voucher| {
            (facts.issued_at, facts.expires_at) = (facts.issued_at + skew, facts.expires_at + skew)
        };
        assert_has!(
            refused_by_port(&app, |caller| revouch(caller, &key, shift)).0,
            "the cluster's clock",
            direction,
            "NTP"
        );
    }
}

#[test]
fn the_wrapper_gives_its_token_only_to_a_broker_with_the_cluster_key() {
    let (rig, app) = (shared(), shared().plain_app());
    let other = rig.new_cluster(&[]);
    assert_has!(
        app.with("BROKER", &other.broker.to_string()).refused(),
        "does not hold the cluster key"
    );
    app.is_served();
}
