//! Deliveries and objects leave nothing behind. `--full` makes 100,000 of them with the release programs, and also looks at memory.

use std::thread;

use cloudtaser_host::note;
use cloudtaser_rig::load::{Load, Way};
use cloudtaser_rig::process::{Daemon, release_folder};
use cloudtaser_rig::{eventually, until};
use serde_json::Value;

use crate::support::Rig;

/// Enough that none is over a pod's rate for long.
const PODS: usize = 20;
const ROUNDS: usize = 10;
const MANY: usize = 100_000;
/// Connections to the store and the API server stay in their pools. A delivery and its revocation can each take one.
const SPARE_DESCRIPTORS: usize = 4 * PODS;
/// Between the first round and the last, this is under 25 bytes for each delivery.
const SPARE_KIB: u64 = 2048;

fn live_tokens(rig: &Rig) -> usize {
    rig.store
        .admin("LIST", "auth/token/accessors", Value::Null)
        .unwrap()["data"]["keys"]
        .as_array()
        .unwrap()
        .len()
}

#[test]
#[ignore = "needs root"]
fn many_deliveries_leave_memory_descriptors_and_live_tokens_flat() {
    // Only root sees a daemon's descriptors.
    let deliveries = if release_folder().is_some() {
        MANY
    } else {
        1000
    };
    let rig = Rig::new();
    let load = Load::set_up(
        rig.folder.path(),
        &rig.store,
        &rig.eu,
        "prod",
        &rig.operator,
        rig.operator.broker,
    )
    .unwrap();
    let pods = Vec::from_iter(
        Way::MIX
            .iter()
            .cycle()
            .take(PODS)
            .map(|way| load.new_pod(*way).unwrap()),
    );
    let bucket = load.start_proxy().unwrap();
    let move_object = |number: usize| {
        let content = number.to_string().repeat(50_000);
        bucket.put("object", &content).unwrap();
        bucket.check("object", &content).unwrap();
    };
    let daemons: [&Daemon; 4] = [
        &rig.port,
        &rig.relay.daemon,
        &rig.operator.daemon,
        &bucket.proxy.daemon,
    ];
    pods[0].run_once().unwrap();
    move_object(0);
    let (tokens, descriptors) = (
        live_tokens(&rig),
        daemons.map(|daemon| daemon.descriptors().unwrap()),
    );

    let mut memory = Vec::new();
    for round in 1..=ROUNDS {
        let each = deliveries / ROUNDS / PODS;
        thread::scope(|scope| {
            for pod in &pods {
                scope.spawn(|| (0..each).for_each(|_| pod.run_once().unwrap()));
            }
            (0..each).for_each(move_object);
        });
        // The Port renews its own login, and two of those can overlap. It also polls for the S3 proxy.
        until("the tokens to be revoked", || {
            live_tokens(&rig) <= tokens + 2
        })
        .unwrap();
        let open = eventually("the descriptors to be closed", || {
            let open = daemons.map(|daemon| daemon.descriptors().unwrap());
            anyhow::ensure!(
                open.iter()
                    .zip(descriptors)
                    .all(|(now, before)| *now <= before + SPARE_DESCRIPTORS),
                "{open:?}"
            );
            Ok(open)
        });
        let now = daemons.map(|daemon| daemon.kibibytes("RssAnon").unwrap());
        note!(
            "{} deliveries: Port, relay, operator and S3 proxy hold {now:?} KiB and {:?} descriptors; {} tokens",
            round * each * PODS,
            open.unwrap(),
            live_tokens(&rig)
        );
        memory.push(now);
    }
    if deliveries == MANY {
        let (settled, last) = (memory[0], memory[ROUNDS - 1]);
        assert!(
            last.iter()
                .zip(settled)
                .all(|(last, settled)| *last <= settled + SPARE_KIB),
            "{memory:?}"
        );
    }
}
