//! Installing, upgrading and uninstalling, with Helm 3 and 4.

use cloudtaser_rig::process::search_path;
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "needs --full"]
fn with_either_helm_an_upgrade_updates_the_definitions_and_a_reinstall_needs_no_introduction() {
    let team = team!(alone);
    team.create(&config("kept", json!({ "secretPaths": [team.path] })));
    let helms: Vec<_> = std::env::split_paths(&search_path().unwrap())
        .map(|folder| folder.join("helm"))
        .filter(|file| file.exists())
        .collect();
    // An earlier chart, whose definition says something else.
    team.sh(r#"rm -rf earlier && cp -r "$CHART" earlier && sed -i 's/only mapped fields leave/an earlier text/' earlier/crds.json"#);
    let describe = "kubectl get crd cloudtaserconfigs.api.cloudtaser.io -o json";

    for major in ["v3.", "v4."] {
        let helm = helms.iter().find(|helm| {
            team.sh(&format!("{} version --short", helm.display()))
                .starts_with(major)
        });
        let helm = |words: &str| {
            team.sh(&format!(
                "{} -n cloudtaser-system {words}",
                helm.unwrap().display()
            ))
        };
        helm("uninstall cloudtaser --wait");
        team.wait("kubectl -n cloudtaser-system get pods", "No resources");
        assert!(
            !team
                .sh("kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles")
                .contains("cloudtaser")
        );
        team.kubectl("get cloudtaserconfig kept");

        helm(r#"install cloudtaser ./earlier -f "$CLOUDTASER_LAB_VALUES" --wait"#);
        assert_has!(team.sh(describe), "an earlier text");
        helm(r#"upgrade cloudtaser "$CHART" -f "$CLOUDTASER_LAB_VALUES" --wait"#);
        assert_has!(team.sh(describe), "only mapped fields leave");
        team.wait_for_operator();
        team.is_served();
    }
}

#[test]
fn the_operator_has_no_right_beyond_its_list() {
    let team = team!();
    let may = |words: &str| {
        let line = format!(
            "kubectl auth can-i --as system:serviceaccount:cloudtaser-system:cloudtaser-operator {words}"
        );
        team.attempt(&line, "").unwrap().stdout.trim() == "yes"
    };
    assert!(
        may("get pods -n demo")
            && may("update mutatingwebhookconfigurations/cloudtaser-operator-webhook")
    );
    for words in [
        "list secrets -n demo",
        "create secrets -n demo",
        // A policy narrows the deletion of one pod, and `stand_ins.rs` tests that.
        "deletecollection pods -n demo",
        "delete namespaces",
        "create pods -n demo",
        "create serviceaccounts/default --subresource token -n cloudtaser-system",
        "create serviceaccounts --subresource token -n demo",
        "update mutatingwebhookconfigurations/other",
        "update cloudtaserlinks/cloudtaser-system",
        "update secrets/cloudtaser-cluster-key -n cloudtaser-system",
    ] {
        assert!(!may(words), "{words}");
    }
}
