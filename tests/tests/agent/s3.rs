//! The S3 proxy on a node with the agent.

use cloudtaser_rig::lab::s3::start_minio;

use crate::scene::Scene;

pub fn the_sidecar_is_protected(scene: &Scene) {
    let (_backend, annotations) = start_minio(&scene.lab, "demo").unwrap();
    let mut pod = scene.pod(
        "with-s3",
        annotations,
        &[("app", "echo started; exec sleep inf")],
    );
    for (name, enforcement, words) in [
        ("with-s3", "true", "Permission denied"),
        ("with-bare-s3", "false", "CLOUDTASER_S3_KEY"),
    ] {
        pod["metadata"]["name"] = name.into();
        pod["metadata"]["annotations"]["cloudtaser.io/ebpf"] = enforcement.into();
        scene.create(&pod);
        scene.wait(&format!("kubectl -n demo logs {name} -c app"), "started");
        let proxy = scene.process("/cloudtaser-s3-proxy serve");
        assert_has!(
            scene.node(&format!("cat /proc/{proxy}/environ 2>&1 || :")),
            words
        );
        scene.sh(&format!("kubectl -n demo delete pod {name}"));
    }
}
