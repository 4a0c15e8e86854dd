//! The differential suite, without the agent.

use std::time::Duration;

use crate::suite::{self, Site};

fn run(part: fn(&Site)) {
    let team = team!();
    let node = team.lab.node().unwrap();
    part(&Site {
        workstation: &team,
        on_the_node: &|line| node.run(line).unwrap(),
        node: "node1",
        namespace: &team.namespace,
        patience: Duration::from_secs(400),
    });
}

#[test]
fn the_process_and_its_files() {
    run(suite::the_process_and_its_files);
}

#[test]
fn every_signal_that_can_be_caught() {
    run(suite::every_signal_that_can_be_caught);
}

#[test]
fn how_the_app_and_its_children_end() {
    run(suite::how_the_app_and_its_children_end);
}

#[test]
fn the_events_of_a_rotation() {
    run(suite::the_events_of_a_rotation);
}

#[test]
fn probes_hooks_and_conditions() {
    run(suite::probes_hooks_and_conditions);
}

#[test]
fn resources_as_the_cluster_counts_them() {
    run(suite::resources_as_the_cluster_counts_them);
}

#[test]
fn each_kind_of_reference_to_a_stand_in() {
    run(suite::each_kind_of_reference_to_a_stand_in);
}
