//! A short run of `scripts/chaos`.

use std::time::Duration;

use crate::support::kubernetes;

#[test]
fn no_start_fails_and_no_app_is_disturbed_while_parts_break() {
    let folder = tempfile::tempdir().unwrap();
    let outcome =
        cloudtaser_rig::chaos::run(folder.path(), kubernetes(), 1, Duration::from_secs(50))
            .unwrap();
    assert_eq!(outcome.breaches, [""; 0]);
    assert!(outcome.faults > 0 && outcome.starts > outcome.faults && outcome.objects > 0);
}
