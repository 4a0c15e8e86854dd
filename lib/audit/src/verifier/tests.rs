use std::fs;
use std::sync::Arc;

use cloudtaser_protocol::SecretKey;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::{Appender, Container, Event, LogFiles, Record, Retention, Verdict, last_written};

struct Log {
    _folder: tempfile::TempDir,
    files: LogFiles,
    key: Arc<SecretKey>,
    appender: Appender,
}

impl Log {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key = Arc::new(SecretKey::generate());
        Self {
            files: LogFiles {
                path: folder.path().join("audit.jsonl"),
                head_file: folder.path().join("head.json"),
                max_bytes: u64::MAX,
                keep: 1,
                retention: Retention {
                    days: 90,
                    bytes_of_each_cluster: u64::MAX,
                },
            },
            _folder: folder,
            appender: Appender::new(key.clone()),
            key,
        }
    }

    /// Each number is the size of one write.
    fn of_writes(sizes: &[usize]) -> Self {
        let mut log = Self::new();
        for size in sizes {
            log.write(&vec!["shop"; *size]);
        }
        log
    }

    fn write(&mut self, namespaces: &[&str]) {
        let entries = Vec::from_iter(namespaces.iter().map(|namespace| {
            let mut record = Record::new(Event::Delivery);
            record.cluster = Some("prod".into());
            record.container = Some(Container {
                namespace: namespace.to_string(),
                ..Container::default()
            });
            record.finish(Verdict::Allowed)
        }));
        self.appender
            .append(&self.files, &Vec::from_iter(&entries))
            .unwrap();
    }

    fn restart(&mut self) {
        self.appender = Appender::new(self.key.clone());
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<String>)) {
        let text = fs::read_to_string(&self.files.path).unwrap();
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        change(&mut lines);
        fs::write(
            &self.files.path,
            String::from_iter(lines.iter().map(|line| format!("{line}\n"))),
        )
        .unwrap();
    }

    fn expectations(&self) -> Expectations {
        Expectations {
            keys: vec![self.key.public()],
            from: None,
            noted: Vec::from_iter(last_written(&self.files)),
        }
    }

    fn verify(&self) -> Verification {
        verify(&self.files.path, &self.expectations()).unwrap()
    }

    fn finding(&self) -> String {
        self.verify()
            .finding
            .map(|finding| finding.to_string())
            .unwrap_or_default()
    }
}

fn alter(line: &mut String) {
    *line = line.replace("shop", "shoe");
}

fn unlink(line: &mut String) {
    *line = line.replace(r#""prev":""#, r#""prev":"0"#);
}

#[test]
fn the_hint_to_go_on_leads_past_the_finding_or_is_absent() {
    let log = Log::of_writes(&[1; 6]);
    log.edit(|lines| lines.insert(4, lines[1].clone()));
    let from = |from| {
        verify(
            &log.files.path,
            &Expectations {
                from,
                ..log.expectations()
            },
        )
        .unwrap()
    };
    assert_eq!(from(log.verify().resume_from).finding, None);
    assert_eq!(from(Some(99)).resume_from, None);
}

#[test]
fn each_kind_of_tampering_is_named() {
    type Edit = fn(&mut Vec<String>);
    let cases: [(Edit, &str, &str); 13] = [
        (|lines| unlink(&mut lines[2]), "record 3 (", "was changed"),
        (|lines| unlink(&mut lines[3]), "record 4 (", "was changed"),
        (
            |lines| lines.insert(0, r#"{"time":"2999-01-01T00:00:00Z"}"#.into()),
            "an unchained record is dated after",
            "",
        ),
        (|lines| alter(&mut lines[0]), "record 1 (", "was changed"),
        (|lines| alter(&mut lines[2]), "record 3 (", "was changed"),
        (|lines| alter(&mut lines[3]), "record 4 (", "was changed"),
        (|lines| alter(&mut lines[5]), "record 6 (", "was changed"),
        (|lines| drop(lines.remove(0)), "record 1 is", "missing"),
        (|lines| drop(lines.drain(2..4)), "records 3 to 4", "missing"),
        (|lines| lines.truncate(4), "records 5 to 6", "missing"),
        (
            |lines| lines.swap(1, 4),
            "record 2 (",
            "belongs before record 5",
        ),
        (
            |lines| lines.insert(3, lines[1].clone()),
            "record 2 (",
            "repeats",
        ),
        (
            |lines| lines.insert(3, lines[1].replace("seq", "x")),
            "an unchained record follows record 3",
            "",
        ),
    ];
    for (edit, start, words) in cases {
        let log = Log::of_writes(&[1, 3, 1, 1]);
        assert_eq!(log.finding(), "");
        log.edit(edit);
        let finding = log.finding();
        assert!(
            finding.starts_with(start) && finding.contains(words),
            "{start}: {finding}"
        );
    }
}

#[test]
fn hashes_that_were_worked_out_again_fail_at_the_next_checkpoint() {
    let log = Log::of_writes(&[1, 3, 1]);
    log.edit(|lines| {
        alter(&mut lines[1]);
        for index in 2..lines.len() {
            let old = Chained::parse(lines[index].as_bytes()).unwrap().prev;
            let new = Position::of_line(0, lines[index - 1].as_bytes()).hash;
            lines[index] = lines[index].replace(&old, &new);
        }
    });
    assert_eq!(
        log.verify().finding,
        Some(Finding::Rewritten { first: 2, last: 4 })
    );
}

#[test]
fn only_a_noted_checkpoint_shows_what_the_keys_holder_has_rewritten() {
    let mut log = Log::of_writes(&[1, 1]);
    let noted = log.verify().last.unwrap().to_string();
    fs::remove_file(&log.files.path).unwrap();
    fs::remove_file(&log.files.head_file).unwrap();
    log.restart();
    log.write(&["a", "b", "c"]);
    assert_eq!(log.finding(), "");
    let expectations = Expectations {
        noted: vec![noted.parse().unwrap()],
        ..log.expectations()
    };
    assert_eq!(
        verify(&log.files.path, &expectations).unwrap().finding,
        Some(Finding::Replaced { seq: 2 })
    );
}

#[test]
fn a_restart_neither_hides_a_cut_nor_vouches_for_an_added_record() {
    let mut cut = Log::of_writes(&[1, 1, 1]);
    cut.edit(|lines| lines.truncate(1));
    cut.restart();
    cut.write(&["shop"]);
    let finding = cut.verify().finding.unwrap();
    assert_eq!(finding, Finding::Missing { first: 2, last: 3 });
    let rest = Expectations {
        from: finding.resume_from(),
        ..cut.expectations()
    };
    assert_eq!(verify(&cut.files.path, &rest).unwrap().finding, None);

    let mut added = Log::of_writes(&[1]);
    let hash = added.verify().last.unwrap().hash;
    added.edit(|lines| {
        lines.push(format!(
            r#"{{"format":1,"time":"2026-01-01T00:00:00Z","request":"x","seq":2,"prev":"{hash}"}}"#
        ))
    });
    assert_eq!(
        added.verify().finding,
        Some(Finding::Unsigned { first: 2, last: 2 })
    );
    added.restart();
    added.write(&["shop"]);
    assert!(added.verify().finding.is_some());
}

#[test]
fn a_new_key_goes_on_with_the_chain_and_both_must_be_given() {
    let mut log = Log::of_writes(&[1]);
    let old_key = std::mem::replace(&mut log.key, Arc::new(SecretKey::generate())).public();
    log.restart();
    log.write(&["shop"]);
    assert!(log.finding().ends_with(&format!("--key {old_key}")));
    let mut expectations = log.expectations();
    expectations.keys.push(old_key);
    assert_eq!(
        verify(&log.files.path, &expectations).unwrap().finding,
        None
    );
}

#[test]
fn older_records_and_a_copy_with_other_line_endings_pass() {
    let mut log = Log::new();
    fs::write(&log.files.path, "{\"format\":1}\n{\"form").unwrap();
    log.write(&["shop", "shop"]);
    log.edit(|lines| {
        lines
            .iter_mut()
            .for_each(|line| *line = format!("\u{feff}{line}\r\n"))
    });
    let found = log.verify();
    assert_eq!(
        (
            found.records,
            found.unchained_records,
            found.damaged_lines,
            found.finding
        ),
        (2, 1, 1, None)
    );
}

#[test]
fn a_piece_that_someone_else_deleted_is_missing() {
    let mut log = Log::new();
    log.files.max_bytes = 1;
    for _ in 0..3 {
        log.write(&["shop", "bank", "shop"]);
    }
    log.files
        .archive_and_prune(Timestamp::now(), &log.key)
        .unwrap();
    assert_eq!(log.finding(), "");
    let folder = batches(&log.files.path).unwrap().remove(0).folder;
    let piece = folder.join("prod.bank.allowed.jsonl.gz");
    // A note by another key excuses nothing.
    crate::deletions::mark(&piece).unwrap();
    crate::deletions::delete_marked_pieces(&folder, &SecretKey::generate()).unwrap();
    assert_eq!(log.finding(), "record 2 is missing");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(24) })]

    #[test]
    fn rotation_pruning_expiry_and_restarts_leave_the_chain_whole(
        steps in prop::collection::vec((prop::collection::vec("[abc]", 1..6), any::<bool>(), 0..100i64), 1..14),
    ) {
        let mut log = Log::new();
        log.files.max_bytes = 1;
        log.files.retention.bytes_of_each_cluster = 1500;
        let mut written = 0;
        for (namespaces, restarts, days) in steps {
            if restarts {
                log.restart();
            }
            log.write(&Vec::from_iter(namespaces.iter().map(String::as_str)));
            written += namespaces.len() as u64;
            let now = Timestamp::now() + SignedDuration::from_hours(24 * days);
            log.files.archive_and_prune(now, &log.key).unwrap();
            let found = log.verify();
            prop_assert_eq!(found.finding, None);
            prop_assert_eq!(found.records + found.deleted_records, written);
        }
    }

    #[test]
    fn any_changed_byte_is_found(place in any::<prop::sample::Index>(), flip in 1..128u8) {
        let log = Log::of_writes(&[2, 1, 2]);
        let mut bytes = fs::read(&log.files.path).unwrap();
        *place.get_mut(&mut bytes) ^= flip;
        fs::write(&log.files.path, bytes).unwrap();
        prop_assert!(log.verify().finding.is_some());
    }
}
