//! Where in the running wrapper and Port a value can be found. Only root can look.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use cloudtaser_rig::{eventually, until};
use cloudtaser_template::limits::MAX_DEPTH;
use data_encoding::BASE64;
use serde_json::json;

use crate::declared::declaring;
use crate::interposer::preloading;
use crate::modes::Served;
use crate::support::{Rig, contains, no_secret_pages, shared, unique, without};

/// The kernel's flags of each readable mapping of the process that holds `text`.
pub fn mappings_with(pid: &str, text: &str) -> Vec<String> {
    let (memory, mut found) = (File::open(format!("/proc/{pid}/mem")).unwrap(), Vec::new());
    let mut holds = None;
    for line in fs::read_to_string(format!("/proc/{pid}/smaps"))
        .unwrap()
        .lines()
    {
        let range = line
            .split(' ')
            .next()
            .and_then(|range| range.split_once('-'));
        if let Some((start, end)) = range {
            let [start, end] =
                [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            holds = (memory.read_at(&mut bytes, start).is_ok() && contains(&bytes, text))
                .then_some(line);
        } else if let (Some(heading), Some(flags)) = (holds, line.strip_prefix("VmFlags:")) {
            found.push(format!("{heading}{flags}"));
        }
    }
    found
}

#[test]
#[ignore = "needs root"]
fn no_value_stays_in_the_ports_memory_after_a_delivery() {
    let rig = Rig::new();
    let port = rig.port.pid().unwrap().to_string();
    for repeats in [1, 100, 5000] {
        let value = unique("value");
        let app = rig.app(json!({ "PW": value.repeat(repeats) }));
        assert_eq!(
            app.with("ROTATION", "none").environment()["PW"],
            value.repeat(repeats)
        );
        eventually("the Port to have wiped it", || {
            let found = mappings_with(&port, &value);
            anyhow::ensure!(found.is_empty(), "{repeats} times the marker: {found:#?}");
            Ok(())
        })
        .unwrap();
    }
    assert!(
        !mappings_with(&port, rig.tenant()).is_empty(),
        "the scan finds what the Port keeps"
    );
}

#[test]
#[ignore = "needs root"]
fn no_value_stays_in_ordinary_memory_after_a_start_a_probe_or_a_rotation() {
    let rig = shared();
    // Of several sizes, since small and large blocks, and short and long records, take different ways.
    let fields = |value: &str| json!({ "PW": value, "LONG": value.repeat(5000), "file": value.repeat(100), "binary": BASE64.encode(value.as_bytes()) });
    for (rotation, has_secret_pages) in [
        ("none", true),
        ("restart", true),
        ("signal", true),
        ("restart", false),
    ] {
        let (first, second) = (unique("first"), unique("second"));
        let (app, _folder) = rig
            .app(fields(&first))
            .with_files(&["file", "binary:base64"]);
        let app = declaring(&app, "READINESS", "echo $PW").with("ROTATION", rotation);
        let outer = if has_secret_pages {
            Vec::new()
        } else {
            without(&no_secret_pages())
        };
        let mut running = app.script_under(
            &outer,
            "trap 'echo $$' HUP; echo $$; while :; do sleep 0.2; done",
        );
        let (wrapper, child) = (running.0.id().to_string(), running.next_line());
        assert!(
            !mappings_with(&child, &first).is_empty(),
            "the scan finds it where it is"
        );
        let is_clean = |value: &str| {
            let clean = eventually("the wrapper to have wiped it", || {
                let mut found = mappings_with(&wrapper, value);
                // Without secret pages, the one place is locked and left out of core dumps.
                found.retain(|mapping| {
                    has_secret_pages || !(mapping.contains(" lo ") && mapping.contains(" dd "))
                });
                anyhow::ensure!(found.is_empty(), "{rotation}: {found:#?}");
                Ok(())
            });
            clean.unwrap();
        };
        is_clean(&first);
        assert_eq!(mappings_with(&wrapper, &first).is_empty(), has_secret_pages);
        assert_eq!(
            app.spawn(&["WRAPPER", "--declared", "READINESS"])
                .next_line(),
            first
        );
        is_clean(&first);
        if rotation != "none" {
            rig.store.put(&app.paths, fields(&second)).unwrap();
            running.next_line();
            is_clean(&second);
            until("the old value to be gone", || {
                mappings_with(&wrapper, &first).is_empty()
            })
            .unwrap();
        }
        running.stop();
    }
}

#[test]
#[ignore = "needs root"]
fn no_value_stays_in_ordinary_memory_after_a_deeply_nested_template() {
    let (first, second) = (unique("first"), unique("second"));
    let app = shared().app(json!({ "PW": first }));
    let depth = MAX_DEPTH - 4;
    let template = format!(
        r#"{}{{{{ (secret "{}").Data.data | toYAML | parseYAML | toJSON | base64Encode | base64Decode }}}}{}"#,
        "{{ if true }}".repeat(depth),
        app.paths,
        "{{ end }}".repeat(depth),
    );
    let spec = json!({ "keys": { "pw": { "template": template } }, "rotation": "signal" });
    let served = Served::new(&app.with("SECRET_PATHS", ""), spec);
    let mut running = served.stay();
    let keeper = running.0.id().to_string();
    assert_ne!(mappings_with(&keeper, &app.paths), [""; 0]);
    shared()
        .store
        .put(&app.paths, json!({ "PW": second }))
        .unwrap();
    running.prints("signalled");
    assert_has!(served.text("pw"), &second);
    for value in [first, second] {
        until("the keeper to have wiped it", || {
            mappings_with(&keeper, &value).is_empty()
        })
        .unwrap();
    }
    running.stop();
}

fn as_process_1() -> Vec<String> {
    // As a container's root, which may not trace.
    let outer = "unshare --pid --fork --kill-child --mount-proc setpriv --bounding-set -sys_ptrace";
    outer.split(' ').map(String::from).collect()
}

fn child(pid: &str) -> String {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.trim().to_owned()
}

#[test]
#[ignore = "needs root"]
fn no_value_stays_in_ordinary_memory_of_a_keeper_that_is_the_apps_child() {
    let value = unique("value");
    let app = shared()
        .app(json!({ "PW": value }))
        .with("ROTATION", "signal");
    let mut running = app.script_under(&as_process_1(), "echo $$; read line; true");
    assert_eq!(running.next_line(), "1");
    let process_1 = child(&running.0.id().to_string());
    assert_ne!(mappings_with(&process_1, &value), [""; 0]);
    let keeper = child(&process_1);
    until("the keeper to have wiped it", || {
        mappings_with(&keeper, &value).is_empty()
    })
    .unwrap();
    assert_eq!(running.finish().status, Some(0));
}

#[test]
#[ignore = "needs root"]
fn process_1_is_open_to_the_app_and_has_no_value_and_the_keeper_is_closed() {
    let value = unique("value");
    let app = shared()
        .app(json!({ "PW": value }))
        .with("ROTATION", "restart");
    let look = "for pid in 1 $PPID; do readlink /proc/$pid/fd/1 > /dev/null && printf 'open ' || printf 'closed '; done; echo; exec cat";
    let mut running = app.script_under(&as_process_1(), look);
    assert_eq!(running.next_line(), "open closed ");
    let front = child(&running.0.id().to_string());
    assert_has!(
        fs::read_to_string(format!("/proc/{front}/cmdline")).unwrap(),
        "--front"
    );
    assert_eq!(mappings_with(&front, &value), [""; 0]);
    until("the keeper to have wiped it", || {
        mappings_with(&child(&front), &value).is_empty()
    })
    .unwrap();
    assert_ne!(mappings_with(&child(&child(&front)), &value), [""; 0]);
    assert_eq!(running.finish().status, Some(0));
}

/// Linux 7.3 holds all of a user's processes together to the limit.
#[test]
fn a_start_does_without_secret_pages_that_other_processes_have_used_up() {
    let mut holder = shared()
        .app(json!({ "PW": "x".repeat(100_000) }))
        .with("ROTATION", "restart")
        .script("echo; exec cat");
    holder.next_line();
    let (app, _library) = preloading(&shared().plain_app());
    let mut running = app.with("SCORE_DETAILS", "true").script_under(
        &["prlimit".into(), "--memlock=65536".into()],
        "echo $PW; exec cat",
    );
    assert_eq!(running.next_line(), "plain");
    assert_has!(running.logs(" mlock:"), "OK");
    assert_eq!(
        (running.finish().status, holder.finish().status),
        (Some(0), Some(0))
    );
}

/// Such a kernel tells a process its page size only at its start, and in a file that is root's once it is not dumpable.
#[test]
#[ignore = "needs root"]
fn an_app_that_is_not_root_starts_and_rotates_on_a_kernel_before_6_4() {
    const PR_GET_AUXV: u32 = 0x4155_5856;
    let rig = shared();
    let mut app = rig.plain_app().with("ROTATION", "restart");
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    for (name, value) in &mut app.settings {
        if name.ends_with("_FILE") {
            let readable = folder.path().join(name);
            fs::copy(&value, &readable).unwrap();
            fs::set_permissions(&readable, Permissions::from_mode(0o644)).unwrap();
            *value = readable.display().to_string();
        }
    }
    let no_auxv = format!("{}={},0={PR_GET_AUXV}", libc::SYS_prctl, libc::EINVAL);
    let mut outer = without(&format!("{no_auxv} {}", no_secret_pages()));
    let as_a_user = "setpriv --reuid 1000 --regid 1000 --clear-groups --pdeathsig keep";
    outer.extend(as_a_user.split(' ').map(String::from));

    let mut running = app.script_under(&outer, "echo $(id -u) $PW; exec cat");
    assert_eq!(running.next_line(), "1000 plain");
    rig.store.put(&app.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(running.next_line(), "1000 two");
}
