//! What the broker and the Port decide about a volume. `agent/shield/` has the real kubelet, plugin and disks.

use cloudtaser_protocol::volume::{DRIVER, POD_VOLUME_ATTRIBUTE};
use cloudtaser_protocol::wire::disk_report::Content;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::key_request::Operation;
use cloudtaser_protocol::wire::volume_reply::Action;
use cloudtaser_protocol::wire::{DiskReport, KeyRequest, VolumeReply, VolumeRequest, VouchRequest};
use cloudtaser_protocol::{Reason, node};
use cloudtaser_rig::eventually;
use cloudtaser_rig::kubernetes::{CONTAINER, Pod};
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::store::Storage;
use serde_json::{Value, json};

use crate::restore::{back_up, restore};
use crate::support::client::Caller;
use crate::support::{Rig, activate, cluster_key, kubernetes, succeeded, unique};

const KEY: &str = "volumes/keys/db";

struct Scene {
    rig: Rig,
    namespace: String,
    service: Pod,
    /// It takes the place of the rig's cluster.
    rebuilt: Option<Operator>,
}

impl Scene {
    fn new(rig: Rig) -> Self {
        rig.store
            .admin("POST", "sys/mounts/volumes", json!({ "type": "transit" }))
            .unwrap();
        allow_claims(&rig.operator);
        let namespace = unique("shop");
        rig.source(&format!("grant prod {namespace}/db {KEY}"));
        Self {
            service: service_on(&rig.operator, "a"),
            rebuilt: None,
            rig,
            namespace,
        }
    }

    fn pod(&self, account: &str, claim: &str) -> Pod {
        self.pod_with_images(account, claim, &["db:1"])
    }

    fn pod_with_images(&self, account: &str, claim: &str, images: &[&str]) -> Pod {
        let volumes = json!([
            { "name": "data", "persistentVolumeClaim": { "claimName": claim } },
            { "name": "inline", "csi": { "driver": DRIVER, "volumeAttributes": { POD_VOLUME_ATTRIBUTE: "data" } } },
        ]);
        let container = |(name, image)| json!({ "name": name, "image": image, "volumeMounts": [{ "name": "inline", "mountPath": "/data" }] });
        let containers = Vec::from_iter([CONTAINER, "second"].iter().zip(images).map(container));
        let spec = json!({ "nodeName": "a", "volumes": volumes, "containers": containers });
        kubernetes()
            .pod_with(&format!("{}/{account}", self.namespace), spec)
            .unwrap()
    }

    /// Makes a bound claim and a pod of it. It does a provisioner's part for a disk named `pvc-UID`.
    fn claim(&self, name: &str, disk: &str) -> Pod {
        let pod = self.pod("db", name);
        let annotations = json!({ "cloudtaser.io/shield": KEY, "volume.kubernetes.io/storage-provisioner": "example.com" });
        let spec = json!({ "accessModes": ["ReadWriteOnce"], "volumeMode": "Block", "resources": { "requests": { "storage": "1Gi" } } });
        let claims = format!(
            "/api/v1/namespaces/{}/persistentvolumeclaims",
            self.namespace
        );
        let made = kubernetes()
            .api(
                "POST",
                &claims,
                json!({ "metadata": { "name": name, "annotations": annotations }, "spec": spec }),
            )
            .unwrap();
        let disk = disk.replace("UID", made["metadata"]["uid"].as_str().unwrap());
        kubernetes()
            .api(
                "PATCH",
                &format!("{claims}/{name}"),
                json!({ "spec": { "volumeName": disk } }),
            )
            .unwrap();
        pod
    }

    fn vouched(&self, service: &Pod, pod: &Pod) -> Result<Caller, Reason> {
        self.telling_the_broker(service, pod, false)
    }

    fn telling_the_broker(
        &self,
        service: &Pod,
        pod: &Pod,
        has_opened: bool,
    ) -> Result<Caller, Reason> {
        let token = |pod, audience| Some(kubernetes().pod_token(pod, audience).unwrap().into());
        let volume = VolumeRequest {
            pod_token: token(pod, node::TOKEN_AUDIENCE),
            pod_volume: "data".into(),
            only_describes: false,
            has_opened,
        };
        let request = VouchRequest {
            pod_token: token(service, "cloudtaser"),
            container: CONTAINER.into(),
            volume: Some(volume.clone()),
            ..VouchRequest::default()
        };
        let operator = self.rebuilt.as_ref().unwrap_or(&self.rig.operator);
        let mut caller = Caller::asking(operator.broker, cluster_key(operator).public(), request)
            .map_err(|refusal| refusal.reason())?;
        caller.request.purpose = Purpose::Volume.into();
        caller.request.for_pod_token = volume.pod_token;
        Ok(caller)
    }

    fn ask(&self, pod: &Pod, disk: DiskReport) -> Result<VolumeReply, Reason> {
        let mut caller = self.vouched(&self.service, pod)?;
        caller.request.disk = Some(disk);
        caller.unlock().map_err(|refusal| refusal.reason())
    }

    fn action(&self, pod: &Pod, disk: DiskReport) -> Result<Action, Reason> {
        self.ask(pod, disk).map(|reply| reply.action())
    }

    fn volumes(&self, words: &str) -> String {
        self.rig
            .source(&format!("volumes {}", words.replace("NS", &self.namespace)))
    }

    fn listed(&self) -> Value {
        serde_json::from_str(&self.volumes("list --json")).unwrap()
    }
}

/// The chart gives this right where Volume Shield is on.
fn allow_claims(operator: &Operator) {
    let allow = "kubectl create clusterrole $NAME-claims --verb get,patch --resource pvc && \
            kubectl create clusterrolebinding $NAME-claims --clusterrole $NAME-claims --serviceaccount $NAME:cloudtaser-operator";
    kubernetes()
        .shell
        .with("NAME", &operator.namespace)
        .run(allow)
        .unwrap();
}

fn service_on(operator: &Operator, node: &str) -> Pod {
    kubernetes()
        .pod_with(
            &format!("{}/{}", operator.namespace, node::SERVICE),
            json!({ "nodeName": node }),
        )
        .unwrap()
}

fn blank() -> DiskReport {
    DiskReport {
        content: Content::Blank.into(),
        ..DiskReport::default()
    }
}

fn header_of(reply: &VolumeReply) -> DiskReport {
    DiskReport {
        content: Content::Header.into(),
        volume_id: reply.volume_id.clone(),
        wrapped_key: reply.wrapped_key.clone(),
    }
}

#[test]
fn only_a_new_disk_is_formatted_and_only_a_granted_pod_on_the_asking_node_gets_its_key() {
    let scene = Scene::new(Rig::new());
    let pod = scene.claim("data", "pvc-UID");
    assert_eq!(
        scene.action(&scene.pod("other", "data"), blank()),
        Err(Reason::NoGrant)
    );
    assert_eq!(scene.listed()["volumes"], json!([]));
    assert_eq!(
        scene.action(&pod, DiskReport::default()),
        Err(Reason::VolumeUnreadable)
    );

    let first = scene.ask(&pod, blank()).unwrap();
    assert_eq!(
        (
            first.action(),
            first.volume_key.as_ref().unwrap().expose().len()
        ),
        (Action::Format, 64)
    );
    assert_eq!(
        scene.ask(&pod, blank()),
        Ok(first.clone()),
        "an attempt that was cut short is repeated"
    );
    assert_eq!(
        scene.action(&pod, DiskReport::default()),
        Ok(Action::RestoreHeader),
        "its first header was torn"
    );
    let opened = scene.ask(&pod, header_of(&first)).unwrap();
    assert_eq!(
        (opened.action(), &opened.volume_key),
        (Action::Open, &first.volume_key)
    );
    let record = scene.rig.eu.audit().unwrap().pop().unwrap();
    let volume = json!({ "claim": "data", "id": first.volume_id, "action": "open" });
    assert_eq!(
        json!(["event", "node", "pod", "paths", "volume"].map(|field| &record[field])),
        json!(["volume", "a", pod.name, [KEY], volume])
    );

    assert_has!(
        scene.rig.source_error(&format!(
            "volumes allow-format prod {}/data",
            scene.namespace
        )),
        "has held the volume"
    );
    scene.volumes("allow-format prod NS/data --replaces-a-volume");
    assert_eq!(scene.action(&pod, blank()), Err(Reason::VolumeUnreadable));
    assert_eq!(
        scene.action(&scene.pod("other", "data"), header_of(&first)),
        Err(Reason::NoGrant)
    );
    for asker in [&service_on(&scene.rig.operator, "b"), &pod] {
        assert_eq!(scene.vouched(asker, &pod).err(), Some(Reason::OtherNode));
    }
    let mut other_node = scene.vouched(&scene.service, &pod).unwrap();
    other_node.request.pod_token = Some(
        kubernetes()
            .pod_token(&service_on(&scene.rig.operator, "b"), "cloudtaser")
            .unwrap()
            .into(),
    );
    assert_eq!(other_node.unlock().unwrap_err().reason(), Reason::OtherNode);

    // The pod itself has the grant, and still cannot have the key unwrapped.
    let unwrap_by_the_pod = |context: String, operation: Operation| {
        let request = VouchRequest {
            pod_token: Some(kubernetes().pod_token(&pod, "cloudtaser").unwrap().into()),
            container: CONTAINER.into(),
            ..VouchRequest::default()
        };
        let mut caller = Caller::asking(
            scene.rig.operator.broker,
            cluster_key(&scene.rig.operator).public(),
            request,
        )
        .unwrap();
        caller.request.purpose = Purpose::Key.into();
        caller.request.key = Some(KeyRequest {
            operation: operation.into(),
            path: KEY.into(),
            context,
            wrapped_key: first.wrapped_key.clone(),
        });
        caller.fetch().map(drop).map_err(|refusal| refusal.reason())
    };
    assert_eq!(
        unwrap_by_the_pod("s3:bucket".into(), Operation::NewDataKey),
        Ok(())
    );
    assert_eq!(
        unwrap_by_the_pod(format!("volume:{}", first.volume_id), Operation::Unwrap),
        Err(Reason::Malformed)
    );

    scene.rig.source(&format!(
        "grant prod {}/pinned {KEY} --image db:1",
        scene.namespace
    ));
    for (images, is_opened) in [(["db:1", "db:1"], true), (["other:1", "db:1"], false)] {
        let pod = scene.pod_with_images("pinned", "data", &images);
        assert_eq!(
            scene.action(&pod, header_of(&first)).is_ok(),
            is_opened,
            "{images:?}"
        );
    }

    let by_hand = scene.claim("by-hand", "disk-1");
    assert_eq!(scene.action(&by_hand, blank()), Err(Reason::VolumeNotNew));
    scene.volumes("allow-format prod NS/by-hand");
    scene.volumes("allow-format prod NS/by-hand --cancel");
    assert_eq!(scene.action(&by_hand, blank()), Err(Reason::VolumeNotNew));
    scene.volumes("allow-format prod NS/by-hand");
    assert_has!(
        scene.volumes("list"),
        "not used yet: format for prod",
        "ready"
    );
    let second = scene.ask(&by_hand, blank()).unwrap();
    assert_ne!(second.volume_key, first.volume_key);
    assert!(!scene.volumes("list").contains("/by-hand"));
    assert_eq!(
        scene.action(&pod, header_of(&second)),
        Err(Reason::VolumeUnreadable),
        "it is another claim's disk"
    );

    scene.volumes("restore-header prod NS/data");
    assert_eq!(scene.action(&pod, blank()), Ok(Action::RestoreHeader));
    assert_eq!(scene.action(&pod, blank()), Err(Reason::VolumeUnreadable));
}

#[test]
fn a_volume_outlives_a_rotation_and_a_restore_of_the_store_and_a_destroyed_key_stays_destroyed() {
    let scene = Scene::new(Rig::with_store(Storage::Raft, |_| Vec::new()));
    let store = &scene.rig.store;
    let [doomed, kept] = ["doomed", "kept"].map(|name| scene.claim(name, "pvc-UID"));
    let first_use = |pod| {
        scene
            .ask(pod, header_of(&scene.ask(pod, blank()).unwrap()))
            .unwrap()
    };
    let doomed_volume = first_use(&doomed);
    back_up(&scene.rig);
    let kept_volume = first_use(&kept);
    let [marked, unmarked] = ["marked", "unmarked"].map(|name| scene.claim(name, "pvc-UID"));
    let [_, unmarked_volume] = [&marked, &unmarked].map(first_use);
    scene
        .telling_the_broker(&scene.service, &marked, true)
        .unwrap();

    let destroy = format!("volumes destroy-key {}", doomed_volume.volume_id);
    assert_has!(
        scene.rig.source_error(&destroy),
        "nothing was destroyed",
        "/doomed"
    );
    let first_version = || {
        let path = format!(
            "cloudtaser-registry/data/volumes/keys/{}?version=1",
            doomed_volume.volume_id
        );
        store
            .request(&store.root_token, "GET", &path, String::new())
            .unwrap()
            .0
    };
    assert_eq!(first_version(), 200);
    scene.rig.source(&format!("{destroy} --yes"));
    assert_eq!(first_version(), 404);
    let clone = scene.claim("clone", "disk-2");
    assert_eq!(
        scene.action(&clone, header_of(&doomed_volume)),
        Err(Reason::VolumeKeyDestroyed)
    );
    let memory = scene.rig.eu.shell.folder.clone();
    eventually("the Port to remember", || {
        anyhow::ensure!(
            crate::support::files_with(&memory, "volume_key")
                .iter()
                .any(|file| file.contains("withdrawals"))
        );
        Ok(())
    })
    .unwrap();

    restore(&scene.rig);
    let reopened = eventually("the restored store", || {
        scene
            .ask(&kept, header_of(&kept_volume))
            .map_err(|reason| anyhow::anyhow!("{reason:?}"))
    })
    .unwrap();
    assert_eq!(
        reopened, kept_volume,
        "its header stands in for the lost record"
    );
    assert_eq!(scene.action(&kept, blank()), Err(Reason::VolumeUnreadable));
    assert_eq!(scene.listed()["volumes"][0]["state"], "ready");
    assert_eq!(
        scene.action(&doomed, header_of(&doomed_volume)),
        Err(Reason::VolumeKeyDestroyed)
    );
    scene.rig.source("restore reapply");
    assert_eq!(scene.listed()["volumes"][0]["state"], "destroyed");

    store.admin("POST", &format!("{KEY}/rotate"), "{}").unwrap();
    store
        .admin(
            "POST",
            &format!("{KEY}/config"),
            json!({ "min_decryption_version": 2 }),
        )
        .unwrap();
    assert_eq!(
        scene.action(&kept, header_of(&kept_volume)),
        Err(Reason::KeyUnusable)
    );
    store
        .admin(
            "POST",
            &format!("{KEY}/config"),
            json!({ "min_decryption_version": 1 }),
        )
        .unwrap();
    assert_has!(
        scene.volumes(&format!("rewrap {KEY}")),
        "Rewrapped 1 of 1 volume"
    );
    assert_has!(scene.volumes(&format!("rewrap {KEY}")), "Rewrapped 0 of");
    store
        .admin(
            "POST",
            &format!("{KEY}/config"),
            json!({ "min_decryption_version": 2 }),
        )
        .unwrap();
    let from_an_old_snapshot = scene.ask(&clone, header_of(&kept_volume)).unwrap();
    assert_eq!(from_an_old_snapshot.volume_key, kept_volume.volume_key);
    assert!(from_an_old_snapshot.wrapped_key.starts_with("vault:v2:"));

    store
        .admin(
            "POST",
            &format!("{KEY}/config"),
            json!({ "min_decryption_version": 1 }),
        )
        .unwrap();
    // The restore has lost the records of these two.
    assert_eq!(
        scene.action(&marked, blank()),
        Err(Reason::VolumeUnreadable)
    );
    assert_eq!(scene.action(&unmarked, blank()), Ok(Action::Format));
    assert_eq!(
        scene.ask(&unmarked, header_of(&unmarked_volume)),
        Ok(unmarked_volume),
        "its own header still opens it"
    );
    assert_has!(
        scene.rig.source("teardown --dry-run"),
        "volumes/: it has the keys"
    );
}

#[test]
fn a_rebuilt_cluster_opens_the_old_disk_once_it_has_the_grant() {
    let mut scene = Scene::new(Rig::new());
    let pod = scene.claim("data", "pvc-UID");
    let first = scene.ask(&pod, blank()).unwrap();
    assert_eq!(scene.action(&pod, header_of(&first)), Ok(Action::Open));

    // It has another key and name, and a claim with another UID that is bound to the disk by hand.
    let rebuilt = scene.rig.new_cluster(&[]);
    succeeded(activate(
        &rebuilt,
        &scene.rig.eu.introduce("rebuilt").unwrap(),
    ));
    allow_claims(&rebuilt);
    scene.service = service_on(&rebuilt, "a");
    scene.rebuilt = Some(rebuilt);
    scene.namespace = unique("shop");
    let pod = scene.claim("data", "old-disk");
    assert_eq!(scene.action(&pod, header_of(&first)), Err(Reason::NoGrant));

    scene
        .rig
        .source(&format!("grant rebuilt {}/db {KEY}", scene.namespace));
    assert_eq!(scene.action(&pod, blank()), Err(Reason::VolumeNotNew));
    let opened = scene.ask(&pod, header_of(&first)).unwrap();
    assert_eq!(
        (opened.action(), opened.volume_key),
        (Action::Open, first.volume_key)
    );
}
