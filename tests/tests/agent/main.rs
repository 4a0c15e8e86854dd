//! The node agent on a real kernel: the lab, with a guest as its second node. It needs root.
//!
//! The steps share one guest, and each starts from what the last one left.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

#[macro_use]
#[path = "../common/checks.rs"]
mod checks;
#[macro_use]
#[path = "../common/steps.rs"]
mod steps;
mod scene;

mod channel;
mod gate;
mod lifecycle;
mod scheduling;
mod vectors;

use scene::Scene;

#[test]
fn a_node_from_joining_to_the_uninstall() {
    if !checks::is_root() {
        return;
    }
    let scene = Scene::set_up(None);
    steps!(&scene;
        always scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector,
        always vectors::start_a_protected_pod_its_twin_and_a_neighbour,
        always vectors::each_is_denied_and_succeeds_against_the_twin,
        always vectors::only_the_family_opens_a_secret_file,
        always vectors::the_score_counts_the_agent_only_where_it_enforces,
        always vectors::no_core_reaches_a_file_or_a_helper,
        always vectors::attempts_are_logged_counted_and_shown_on_the_pod,
        always vectors::ordinary_work_goes_on,
        always gate::a_second_process_with_the_pods_token_gets_nothing,
        always gate::what_was_attached_first_gets_nothing,
        always scheduling::nothing_gets_a_protected_pod_onto_another_node,
        always channel::only_the_operator_gives_orders,
        always lifecycle::protection_holds_while_the_agent_is_killed_and_replaced,
        full gate::the_entrypoint_comes_from_the_node,
        full lifecycle::a_restarted_container_is_protected_again,
        full gate::a_hundred_short_pods_are_each_protected_before_their_secret,
        full lifecycle::audit_mode_reports_allows_and_never_counts_as_enforced,
        full channel::a_host_service_runs_on_the_users_own_certificates,
        full lifecycle::a_program_that_the_verifier_rejects_is_a_gap_with_its_reason,
        full lifecycle::the_daemon_set_takes_the_node_back,
        full channel::the_secrets_that_cert_manager_is_asked_for_serve_the_channel,
        full gate::direct_mode_has_the_same_gate_and_protection,
        always lifecycle::the_uninstall_leaves_no_pin,
    );
    drop(scene);
    if checks::is_full_run() {
        let scene = Scene::set_up(Some("lsm=landlock,lockdown,yama"));
        steps!(&scene; full scheduling::a_node_without_bpf_lsm_gets_no_pod_and_no_secret);
    }
}
