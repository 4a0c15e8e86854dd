//! The life of a host with real systemd, from empty to purged. The guest is both EU host and relay host, and the
//! cluster is a bare lab. It needs root.
//!
//! It is one test, since each step starts from the host that the last one left.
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
mod publisher;
mod scene;

mod installing;
mod leaving;
mod running;
mod upgrading;

use scene::Scene;

#[test]
#[ignore = "needs --full"]
fn a_host_from_empty_to_purged() {
    steps!(Scene::set_up();
        always installing::a_release_that_does_not_verify_changes_nothing,
        full installing::hostile_options_change_nothing,
        always installing::the_manual_leads_to_a_delivered_secret,
        always running::the_units_confine_the_services
            after [installing::the_manual_leads_to_a_delivered_secret],
        always running::the_journal_and_the_commands_show_what_happened
            after [installing::the_manual_leads_to_a_delivered_secret],
        full running::a_reload_applies_good_settings_and_refuses_bad_ones
            after [installing::the_manual_leads_to_a_delivered_secret],
        full running::the_port_serves_metrics_only_once_its_unit_allows_that
            after [installing::the_manual_leads_to_a_delivered_secret],
        always running::both_come_back_after_a_reboot_beside_a_sealed_store
            after [installing::the_manual_leads_to_a_delivered_secret],
        always running::the_watchdog_replaces_a_frozen_service
            after [installing::the_manual_leads_to_a_delivered_secret],
        always upgrading::an_upgrade_keeps_everything_and_moves_to_the_next_key
            after [installing::the_manual_leads_to_a_delivered_secret]
            undone_by upgrading::an_older_release_must_be_asked_for,
        always upgrading::a_broken_upgrade_is_rolled_back
            after [upgrading::an_upgrade_keeps_everything_and_moves_to_the_next_key],
        full upgrading::a_release_that_serves_nothing_or_refuses_the_settings_is_undone_too
            after [upgrading::an_upgrade_keeps_everything_and_moves_to_the_next_key],
        full upgrading::an_older_release_must_be_asked_for
            after [
                installing::a_release_that_does_not_verify_changes_nothing,
                upgrading::an_upgrade_keeps_everything_and_moves_to_the_next_key,
            ],
        full leaving::removal_keeps_the_key_and_a_folder_installs_offline
            after [installing::the_manual_leads_to_a_delivered_secret],
        full leaving::a_backup_restores_onto_a_purged_host
            after [installing::the_manual_leads_to_a_delivered_secret],
        full leaving::the_debs_install_upgrade_and_purge
            after [
                installing::a_release_that_does_not_verify_changes_nothing,
                upgrading::an_upgrade_keeps_everything_and_moves_to_the_next_key,
                leaving::a_backup_restores_onto_a_purged_host,
            ],
    );
}
