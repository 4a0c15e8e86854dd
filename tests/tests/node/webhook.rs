//! The webhook looks after itself, and its outages let no pod through bare.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::support::*;

const MUTATING: &str = "mutatingwebhookconfiguration/cloudtaser-operator-webhook";
const VALIDATING: &str = "validatingwebhookconfiguration/cloudtaser-operator-webhook";

/// Asks for pods without a pause while `disturb` runs. Returns the refusals, and fails on a pod that is bare.
fn refusals_during(team: &Team, disturb: impl FnOnce()) -> Vec<String> {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    let (done, pod) = (AtomicBool::new(false), team.pod(json!({})).to_string());
    let (shell, line) = (
        (**team).clone(),
        format!(
            "kubectl -n {} create --dry-run=server -o json -f -",
            team.namespace
        ),
    );
    thread::scope(|scope| {
        let requester = scope.spawn(|| {
            let (mut refusals, mut asked) = (Vec::new(), 0);
            while !done.load(Ordering::SeqCst) {
                let ran = shell.attempt(&line, &pod).unwrap();
                match ran.status {
                    Some(0) => assert_has!(ran.stdout, "/cloudtaser/wrapper"),
                    _ => refusals.push(ran.stderr),
                }
                asked += 1;
            }
            assert!(asked > 3);
            refusals
        });
        let stop = StopOnDrop(&done);
        disturb();
        drop(stop);
        requester.join().unwrap()
    })
}

#[test]
#[ignore = "needs --full"]
fn three_replicas_renew_their_certificate_and_restart_with_no_refusal() {
    let team = team!(alone);
    let refusals = refusals_during(&team, || {
        team.upgrade("--set operator.ha=true,operator.webhook.certificateLifetime=30s");
        // Three different bundles: the first short-lived certificate has been replaced as the one that is served.
        let mut bundles = BTreeSet::new();
        cloudtaser_rig::until("renewals", || {
            bundles
                .insert(team.get(MUTATING)["webhooks"][0]["clientConfig"]["caBundle"].to_string());
            thread::sleep(std::time::Duration::from_millis(500));
            bundles.len() >= 3
        })
        .unwrap();
        team.sh("kubectl -n cloudtaser-system delete secret cloudtaser-webhook-certificates");
        team.wait(
            "kubectl -n cloudtaser-system get secrets",
            "cloudtaser-webhook-certificates",
        );
        let holder =
            team.sh("kubectl -n cloudtaser-system get lease cloudtaser-operator -o jsonpath={.spec.holderIdentity}");
        team.sh(&format!(
            "kubectl -n cloudtaser-system delete pod {}",
            holder.rsplit_once('-').unwrap().0
        ));
    });
    assert_eq!(refusals, [""; 0]);

    // The next leader writes statuses.
    team.create(&config("after", json!({ "secretPaths": [team.path] })));
    team.wait(
        &format!("kubectl -n {} get cloudtaserconfigs", team.namespace),
        "True",
    );
    team.is_served();
}

#[test]
fn while_it_is_down_injected_pods_are_rejected_and_all_else_goes_on() {
    let team = team!(alone);
    let finalizer = json!({ "name": "held", "finalizers": ["example.com/hold"] });
    team.create(
        &team.pod(
            json!({ "metadata": finalizer, "spec": { "containers": [script("app", "echo up; exec sleep inf")] } }),
        ),
    );
    team.wait_for_log("held -c app", "up\n");
    team.sh("kubectl label namespace kube-system cloudtaser-system cloudtaser.io/inject=true --overwrite");

    let refusals = refusals_during(&team, || {
        team.sh(r#"helm upgrade cloudtaser "$CHART" -n cloudtaser-system -f "$CLOUDTASER_LAB_VALUES" --set operator.replicaCount=0"#);
        team.wait(
            "kubectl -n cloudtaser-system get pods -l app.kubernetes.io/name=cloudtaser-operator",
            "No resources",
        );
        assert_has!(team.refusal(&team.pod(json!({}))), "failed calling webhook");
        let in_kube_system = |pod: Value| {
            let create = "kubectl -n kube-system create --dry-run=server -f -";
            team.attempt(create, &team.pod(pod).to_string()).unwrap()
        };
        let plain = in_kube_system(json!({ "metadata": { "annotations": null } }));
        assert_eq!(plain.status, Some(0), "{plain:?}");
        assert_has!(failed(in_kube_system(json!({}))), "are never injected");
        team.admitted(&team.pod(json!({ "metadata": { "annotations": null } })));
        team.kubectl("delete pod held --wait=false");
        team.kubectl(
            r#"patch pod held --type json -p '[{"op":"remove","path":"/metadata/finalizers"}]'"#,
        );
        team.kubectl("wait --for delete pod/held --timeout 60s");
        // Its own pod starts without it.
        team.upgrade("");
    });
    assert!(!refusals.is_empty());
    let log = team.wait(
        &format!("kubectl logs {OPERATOR}"),
        "the webhook is serving",
    );
    assert_eq!(log.matches("the webhook is serving on").count(), 1);
    assert_has!(
        log.lines()
            .find(|line| line.contains("is serving"))
            .unwrap(),
        "and the link is "
    );
}

#[test]
fn edits_are_undone_but_a_clouds_selector_stays_and_helm_can_still_upgrade() {
    let team = team!(alone);
    let patch = |name: &str, operation: Value| {
        team.feed(
            &format!("kubectl patch {name} --type json --patch-file /dev/stdin"),
            &json!([operation]).to_string(),
        )
        .unwrap()
    };
    for name in [MUTATING, VALIDATING] {
        let before = team.get(name)["webhooks"].clone();
        let set = |field: &str, value: Value| json!({ "op": "add", "path": format!("/webhooks/0/{field}"), "value": value });
        for edit in [
            set("failurePolicy", "Ignore".into()),
            set("timeoutSeconds", 3.into()),
            set("rules", json!([])),
            set("clientConfig", json!({ "url": "https://elsewhere.lab" })),
            set(
                "matchConditions",
                json!([{ "name": "never", "expression": "false" }]),
            ),
            set(
                "namespaceSelector",
                json!({ "matchLabels": { "no": "namespace" } }),
            ),
            set("objectSelector", json!({ "matchLabels": { "no": "pod" } })),
            set(
                "namespaceSelector/matchExpressions/-",
                json!({ "key": "cloudtaser.io/inject", "operator": "DoesNotExist" }),
            ),
            json!({ "op": "remove", "path": "/webhooks/0" }),
        ] {
            assert_has!(patch(name, edit), "patched");
            cloudtaser_rig::until("the repair", || team.get(name)["webhooks"] == before).unwrap();
        }
    }
    team.upgrade("--set operator.webhook.timeoutSeconds=12");
    assert_eq!(team.get(MUTATING)["webhooks"][0]["timeoutSeconds"], 12);

    // As AKS does. The repair of a second edit shows that the operator has seen the first.
    let term =
        json!({ "key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"] });
    patch(
        MUTATING,
        json!({ "op": "add", "path": "/webhooks/0/namespaceSelector/matchExpressions/-", "value": term }),
    );
    patch(
        MUTATING,
        json!({ "op": "add", "path": "/webhooks/0/failurePolicy", "value": "Ignore" }),
    );
    assert_has!(
        team.wait(
            &format!("kubectl get {MUTATING} -o json"),
            r#""failurePolicy": "Fail""#
        ),
        "kubernetes.azure.com/managedby"
    );
    let managers =
        format!("kubectl get {MUTATING} -o jsonpath='[{{.metadata.managedFields[*].manager}}]'");
    team.wait(&managers, "[helm]");
    team.upgrade("");
}
