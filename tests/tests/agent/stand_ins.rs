//! The one kind of secret file that exists before its wrapper does.

use serde_json::json;

use crate::checks::{failed, merged, succeeded};
use crate::scene::{EBPF, Scene};

pub fn a_file_mounted_by_itself_is_protected_in_each_run_of_its_container(scene: &Scene) {
    scene.sh("bao kv put secret/demo/single key=single");
    let spec = json!({ "path": "secret/data/demo/single", "rotation": "none" });
    scene.create(&json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "CloudTaserSecret", "metadata": { "name": "single" }, "spec": spec }));
    // Only its second run stays, until it is told to end.
    let app = "echo run >> /work/runs; echo run $(wc -l < /work/runs) has $(cat /key); [ $(wc -l < /work/runs) = 2 ] && until [ -e /work/end ]; do sleep 0.5; done";
    let pods = [("single", "true"), ("single-twin", "false")].map(|(name, is_protected)| {
        let mut pod = scene.pod(name, json!({}), &[("app", app)]);
        pod["metadata"]["annotations"] = json!({ EBPF: is_protected, "cloudtaser.io/start-deadline": "10m" });
        pod["spec"]["containers"][0]["volumeMounts"] =
            json!([{ "name": "single", "mountPath": "/key", "subPath": "key" }, { "name": "work", "mountPath": "/work" }]);
        let volumes = json!([{ "name": "single", "secret": { "secretName": "single" } }, { "name": "work", "emptyDir": {} }]);
        scene.create(&merged(pod, json!({ "spec": { "restartPolicy": "Always", "volumes": volumes } })));
        name
    });
    for pod in pods {
        scene.wait(
            &format!("kubectl -n demo logs {pod} -c app"),
            "run 2 has single",
        );
    }
    let read_from_outside =
        |pod: &str| scene.kubectl(&format!("exec {pod} -c app -- cat /key"), &json!(null));
    assert_has!(failed(read_from_outside("single")), "Permission denied");
    assert_eq!(succeeded(read_from_outside("single-twin")), "single");

    // Someone opens the empty file that is ready for the third run. The twin's wrapper fills it under their eyes.
    for (pod, log) in pods
        .into_iter()
        .zip(["Another process has the file open", "run 3 has single"])
    {
        let uid = scene.sh(&format!(
            "kubectl -n demo get pod {pod} -o jsonpath={{.metadata.uid}}"
        ));
        let file = format!(
            "/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/cloudtaser-run/app/mount.0"
        );
        scene.node(&format!(
            "systemd-run --unit {pod} -p StandardInput=file:{file} -p StandardOutput=file:/srv/{pod}.read -p Type=exec \
             sh -c 'while ! [ -e /srv/{pod}.now ]; do sleep 0.2; done; cat; echo .'"
        ));
        scene.sh(&format!(
            "kubectl -n demo exec {pod} -c app -- touch /work/end"
        ));
        scene.wait(&format!("kubectl -n demo logs {pod} -c app"), log);
        scene.node(&format!("touch /srv/{pod}.now"));
        let read = scene.wait_on_node(&format!("cat /srv/{pod}.read"), ".");
        assert_eq!(read, if pod == "single" { ".\n" } else { "single.\n" });
    }
    scene.sh(
        "kubectl -n demo delete pod/single pod/single-twin cloudtasersecret/single --wait=false",
    );
}
