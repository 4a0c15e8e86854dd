//! What the broker and the Port let a node ask for. `node/pulls.rs` has the real kubelet and node service.

use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{PullRequest, VouchRequest, Voucher};
use cloudtaser_protocol::{Reason, node, voucher};
use cloudtaser_rig::kubernetes::{CONTAINER, Pod};
use prost::Message;
use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::client::Caller;
use crate::support::database::Database;
use crate::support::{Rig, cluster_key, kubernetes, unique};

const IMAGE: &str = "docker.io/example/app";

fn pod_on(node: &str, workload: &str) -> Pod {
    let pod = kubernetes()
        .pod_with(workload, json!({ "nodeName": node }))
        .unwrap();
    let served = json!({ "metadata": { "annotations": { node::PULL_STAND_INS: "pull,other" } } });
    kubernetes().api("PATCH", &pod.path(), served).unwrap();
    pod
}

fn service_on(rig: &Rig, node: &str) -> Pod {
    pod_on(
        node,
        &format!("{}/{}", rig.operator.namespace, node::SERVICE),
    )
}

fn add_stand_in(pod: &Pod, name: &str, mut spec: Value) {
    spec["type"] = "kubernetes.io/dockerconfigjson".into();
    let object = json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "CloudTaserSecret", "metadata": { "name": name }, "spec": spec });
    let path = format!(
        "/apis/api.cloudtaser.io/v1alpha1/namespaces/{}/cloudtasersecrets",
        pod.namespace
    );
    kubernetes().api("POST", &path, object).unwrap();
}

fn pull_for(pod: &Pod) -> PullRequest {
    let token = kubernetes().pod_token(pod, node::TOKEN_AUDIENCE).unwrap();
    PullRequest {
        pod_token: Some(token.into()),
        image: IMAGE.into(),
        stand_in: "pull".into(),
    }
}

fn vouched(rig: &Rig, service: &Pod, pull: PullRequest) -> Result<Caller, Reason> {
    let request = VouchRequest {
        pod_token: Some(
            kubernetes()
                .pod_token(service, "cloudtaser")
                .unwrap()
                .into(),
        ),
        container: CONTAINER.into(),
        pull: Some(pull),
        ..VouchRequest::default()
    };
    let asked = Caller::asking(
        rig.operator.broker,
        cluster_key(&rig.operator).public(),
        request,
    );
    let mut caller = asked.map_err(|refusal| refusal.reason())?;
    caller.request.purpose = Purpose::Pull.into();
    Ok(caller)
}

fn users(caller: Result<Caller, Reason>) -> Result<Vec<String>, Reason> {
    let delivery = caller?.fetch().map_err(|refusal| refusal.reason())?;
    Ok(delivery
        .variables
        .iter()
        .map(|user| String::from_utf8_lossy(user.expose()).into())
        .collect())
}

#[test]
fn a_node_gets_only_the_entry_for_an_image_of_its_own_pod() {
    let rig = Rig::new();
    let workload = format!("{}/web", unique("shop"));
    let [near, far] = ["a", "b"].map(|node| pod_on(node, &workload));
    let [service, far_service] = ["a", "b"].map(|node| service_on(&rig, node));
    let login = |user| json!({ "username": user, "password": "p" });
    let auths =
        json!({ "https://index.docker.io/v1/": login("hub"), "other.example": login("other") });
    rig.store
        .put("secret/data/pull", json!({ "auths": auths }))
        .unwrap();
    add_stand_in(&near, "pull", json!({ "path": "secret/data/pull" }));
    add_stand_in(&near, "unnamed", json!({ "path": "secret/data/pull" }));
    assert_eq!(
        users(vouched(&rig, &service, pull_for(&near))),
        Err(Reason::NoGrant)
    );
    rig.source(&format!("grant prod {workload} secret/data/pull"));
    assert_eq!(
        users(vouched(&rig, &service, pull_for(&near))).unwrap(),
        ["hub"]
    );
    let record = rig.eu.audit().unwrap().pop().unwrap();
    assert_eq!(
        json!(["event", "node", "pod", "image", "paths"].map(|field| &record[field])),
        json!([
            "pull",
            "a",
            near.name,
            "example/app:1",
            ["secret/data/pull"]
        ])
    );

    // The broker's checks.
    assert_eq!(
        users(vouched(&rig, &far_service, pull_for(&far))).unwrap(),
        ["hub"]
    );
    let wrappers_token = Some(kubernetes().pod_token(&near, "cloudtaser").unwrap().into());
    for (asker, pull, reason) in [
        (&service, pull_for(&far), Reason::OtherNode),
        (&near, pull_for(&near), Reason::OtherNode),
        (
            &service,
            PullRequest {
                pod_token: wrappers_token,
                ..pull_for(&near)
            },
            Reason::PodTokenInvalid,
        ),
        (
            &service,
            PullRequest {
                image: "other.example/app".into(),
                ..pull_for(&near)
            },
            Reason::UnknownContainer,
        ),
        (
            &service,
            PullRequest {
                stand_in: "unnamed".into(),
                ..pull_for(&near)
            },
            Reason::StandInUnusable,
        ),
    ] {
        assert_eq!(vouched(&rig, asker, pull).err(), Some(reason));
    }

    // The Port's own, against a broker that would vouch for anything.
    let misvouched = |pod: &Pod, asker: &Pod| {
        let mut caller = vouched(&rig, &service, pull_for(&near))?;
        let claims = Voucher::decode(&*caller.request.voucher.take().unwrap().payload).unwrap();
        let claims = Voucher {
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            ..claims
        };
        caller.request.voucher = Some(voucher::sign(&claims, &cluster_key(&rig.operator)));
        caller.request.for_pod_token = pull_for(pod).pod_token;
        caller.request.pod_token =
            Some(kubernetes().pod_token(asker, "cloudtaser").unwrap().into());
        Ok(caller)
    };
    assert_eq!(users(misvouched(&near, &service)).unwrap(), ["hub"]);
    for (pod, asker) in [(&far, &service), (&near, &far_service), (&near, &near)] {
        assert_eq!(users(misvouched(pod, asker)), Err(Reason::OtherNode));
    }
    let mut reading = vouched(&rig, &service, pull_for(&near)).unwrap();
    reading.request.purpose = Purpose::Start.into();
    reading.request.paths = vec!["secret/data/pull".into()];
    assert_eq!(users(Ok(reading)), Err(Reason::VoucherInvalid));
}

#[test]
fn dynamic_credentials_are_minted_only_for_their_registry_and_end_with_the_grant() {
    let rig = Rig::new();
    let database = Database::start(&rig);
    let app: App = database.app(&rig, 600, 600);
    let (pod, service) = (pod_on("a", &app.workload()), service_on(&rig, "a"));
    add_stand_in(
        &pod,
        "pull",
        json!({ "path": app.paths, "registry": "docker.io" }),
    );
    add_stand_in(
        &pod,
        "other",
        json!({ "path": app.paths, "registry": "other.example" }),
    );

    let other = PullRequest {
        stand_in: "other".into(),
        ..pull_for(&pod)
    };
    // The broker answers that one by itself.
    assert_eq!(users(vouched(&rig, &service, other)), Err(Reason::Other));
    let minted = users(vouched(&rig, &service, pull_for(&pod))).unwrap();
    // The Port has revoked all that it is going to by the time that it has stopped.
    rig.port.stop().unwrap();
    assert_eq!((minted.len(), database.users_of(&app)), (1, minted));
    rig.source(&format!("grants remove prod {}", app.workload()));
    assert_eq!(database.users_of(&app), [""; 0]);
}
