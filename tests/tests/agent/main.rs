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
#[path = "../common/differential/mod.rs"]
mod suite;

mod disks;
mod scene;

mod channel;
mod differential;
mod gate;
mod lifecycle;
mod s3;
mod scheduling;
mod shield;
mod shield_admission;
mod shield_crashes;
mod shield_faults;
mod shield_life;
mod shield_moves;
mod stand_ins;
mod vectors;

use scene::Scene;

#[test]
fn a_node_from_joining_to_the_uninstall() {
    steps!(Scene::set_up(None);
        always scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector,
        always vectors::start_a_protected_pod_its_twin_and_a_neighbour
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        always vectors::each_is_denied_and_succeeds_against_the_twin
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always vectors::only_the_family_opens_a_secret_file
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always vectors::the_score_counts_the_agent_only_where_it_enforces
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always vectors::no_core_reaches_a_file_or_a_helper
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always vectors::attempts_are_logged_counted_and_shown_on_the_pod
            after [vectors::each_is_denied_and_succeeds_against_the_twin],
        always vectors::ordinary_work_goes_on
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always gate::a_second_process_with_the_pods_token_gets_nothing
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always gate::what_was_attached_first_gets_nothing
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always scheduling::nothing_gets_a_protected_pod_onto_another_node
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        always channel::only_the_operator_gives_orders
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        always lifecycle::protection_holds_while_the_agent_is_killed_and_replaced
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always gate::only_the_keeper_is_served_once_the_app_is_process_1
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        full stand_ins::a_file_mounted_by_itself_is_protected_in_each_run_of_its_container
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        full differential::the_suite_finds_the_same_with_the_agent
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        full differential::stand_ins_give_the_same_with_the_agent
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        full gate::the_entrypoint_comes_from_the_node
            after [lifecycle::protection_holds_while_the_agent_is_killed_and_replaced],
        full s3::the_sidecar_is_protected
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        full lifecycle::a_restarted_container_is_protected_again
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        full gate::a_hundred_short_pods_are_each_protected_before_their_secret
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        full lifecycle::protected_pods_come_back_after_a_reboot
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
        always shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        always shield_admission::no_claim_that_asks_to_be_shielded_stays_in_the_clear
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield::the_disk_stays_attached_until_its_volume_is_closed
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield::a_mounted_volume_goes_on_through_outages_and_an_upgrade
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_faults::a_disk_that_reads_as_zeros_or_fails_is_left_as_it_was
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_faults::a_foreign_signature_and_an_altered_header_are_refused_and_a_header_is_restored
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_life::xfs_is_shared_read_only_cloned_and_grown
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_life::a_claim_with_data_is_copied_and_verified
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_life::a_rewrapped_volume_opens_with_the_manuals_lines_until_its_key_is_trimmed
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_moves::a_provisioned_disk_is_formatted_once_and_follows_its_pod_between_nodes
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_crashes::the_plugin_is_killed_at_each_step
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full shield_crashes::postgresql_keeps_each_committed_row
            after [shield::a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data],
        full lifecycle::audit_mode_reports_allows_and_never_counts_as_enforced
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour]
            undone_by channel::a_host_service_runs_on_the_users_own_certificates,
        full channel::a_host_service_runs_on_the_users_own_certificates
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour]
            undone_by lifecycle::the_daemon_set_takes_the_node_back,
        full lifecycle::a_program_that_the_verifier_rejects_is_a_gap_with_its_reason
            after [channel::a_host_service_runs_on_the_users_own_certificates],
        full lifecycle::the_daemon_set_takes_the_node_back
            after [channel::a_host_service_runs_on_the_users_own_certificates],
        full channel::the_secrets_that_cert_manager_is_asked_for_serve_the_channel
            after [scheduling::a_new_node_is_held_until_its_agent_has_proved_every_vector],
        always lifecycle::the_uninstall_leaves_no_pin
            after [vectors::start_a_protected_pod_its_twin_and_a_neighbour],
    );
    // On a cluster of its own: one with shielded claims cannot leave its Port.
    steps!(Scene::set_up(None);
        full gate::direct_mode_has_the_same_gate_and_protection,
    );
    steps!(Scene::set_up(Some("lsm=landlock,lockdown,yama"));
        full scheduling::a_node_without_bpf_lsm_gets_no_pod_and_no_secret,
    );
}
