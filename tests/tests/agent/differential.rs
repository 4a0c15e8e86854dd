//! The differential suite, with the agent.

use std::time::Duration;

use crate::scene::Scene;
use crate::suite::{self, Site};

fn on_the_guest(scene: &Scene, compare: impl FnOnce(&Site)) {
    compare(&Site {
        workstation: &scene.workstation,
        on_the_node: &|line| scene.node(line),
        node: "guest",
        namespace: "demo",
        // Under emulation, each container takes ten seconds or more to start.
        patience: Duration::from_secs(1500),
    });
}

pub fn stand_ins_give_the_same_with_the_agent(scene: &Scene) {
    on_the_guest(scene, suite::each_kind_of_reference_to_a_stand_in);
}

pub fn the_suite_finds_the_same_with_the_agent(scene: &Scene) {
    on_the_guest(scene, |site| {
        suite::resources_as_the_cluster_counts_them(site);
        suite::the_process_and_its_files(site);
        suite::every_signal_that_can_be_caught(site);
        suite::how_the_app_and_its_children_end(site);
        suite::the_events_of_a_rotation(site);
        suite::probes_hooks_and_conditions(site);
    });
}
