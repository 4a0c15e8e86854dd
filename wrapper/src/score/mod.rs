//! The protection score. Each check is read back from the kernel or reported by an authenticated peer, and none is
//! taken from what the wrapper asked for.

mod region;

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cloudtaser_protocol::launch::{DELIVERED, LOG_PREFIX};
use cloudtaser_protocol::machine::confidential_vm;
use cloudtaser_protocol::wire::Delivery;
use rustix::process::{DumpableBehavior, dumpable_behavior};

use self::region::Region;
use crate::secrets::Kept;
use crate::startup::Start;

/// A shorter value can equal another variable's by chance.
const TELLING_LENGTH: usize = 8;
const VULNERABILITIES: &str = "/sys/devices/system/cpu/vulnerabilities";

#[derive(Clone)]
enum Lack {
    /// It should hold here, and does not.
    Fail(String),
    /// It is not there to be measured.
    Missing(String),
}

type Finding = Result<(), Lack>;

pub struct Score(Vec<(&'static str, u32, Finding)>);

impl Score {
    pub fn measure(start: &Start, kept: &Kept<Delivery>) -> Self {
        let smaps = fs::read_to_string("/proc/self/smaps").map_err(unreadable("/proc/self/smaps"));
        let region =
            smaps.map(|smaps| Region::around(kept.pages().bytes().as_ptr().addr(), &smaps));
        let has = |test: fn(&Region) -> bool, why: &str| {
            holds(test(region.as_ref().map_err(Clone::clone)?), why)
        };
        let not_secret = kept
            .pages()
            .not_secret
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let not_secret =
            format!("the kernel, a seccomp profile or the memlock limit refuses it: {not_secret}");
        // Secret pages never leave memory, and not every kernel gives them the flag.
        let is_locked = |region: &Region| region.is_secret || region.has_flag("lo");
        let agent = start.vouched.protection.ok_or(Lack::Missing(
            "no node agent protects this container".into(),
        ));
        let of_agent = |test: fn(bool, bool) -> bool, why| {
            agent
                .clone()
                .and_then(|it| holds(test(it.denies, it.enforced), why))
        };
        Self(vec![
            (
                "vault_tls_verified",
                20,
                holds(start.delivery.store_verified, "the Port does not report it"),
            ),
            (
                "broker_tls_verified",
                20,
                holds(
                    start.broker_is_verified,
                    "the broker did not show the cluster key",
                ),
            ),
            (
                "memfd_secret",
                15,
                has(|region| region.is_secret, &not_secret),
            ),
            (
                "ebpf_enforce_mode",
                15,
                of_agent(|denies, _| denies, "the agent only audits"),
            ),
            (
                "ebpf_lsm_enforce",
                15,
                of_agent(
                    |_, enforced| enforced,
                    "the agent audits, or has a gap that is not accepted",
                ),
            ),
            (
                "mlock",
                10,
                has(
                    is_locked,
                    "the pages can be swapped out. Raise the memlock limit",
                ),
            ),
            (
                "token_protected",
                10,
                has(
                    is_locked,
                    "the pages that hold the tickets can be swapped out",
                ),
            ),
            ("ebpf_agent_connected", 10, agent.clone().map(drop)),
            (
                "ebpf_kprobes",
                10,
                Err(Lack::Missing(
                    "the agent enforces with LSM hooks, and uses no kprobes".into(),
                )),
            ),
            ("confidential_vm", 10, hides_memory_from_the_hypervisor()),
            (
                "core_dump_exclusion",
                5,
                has(
                    |region| region.has_flag("dd"),
                    "the pages would be in a core dump",
                ),
            ),
            (
                "dumpable_disabled",
                5,
                holds(
                    dumpable_behavior() == Ok(DumpableBehavior::NotDumpable),
                    "the wrapper is dumpable",
                ),
            ),
            (
                "guard_pages",
                5,
                has(
                    |region| region.is_guarded,
                    "the pages beside the secrets can be accessed",
                ),
            ),
            (
                "buffer_canary",
                5,
                holds(kept.is_intact(), "the canary was overwritten"),
            ),
            (
                "environ_scrubbed",
                5,
                own_environment_is_clean(&start.delivery),
            ),
            ("cpu_mitigations", 5, cpu_is_mitigated()),
        ])
    }

    /// Takes what was measured, or else why nothing was.
    pub fn with_interposer(mut self, measured: Result<Result<(), String>, String>) -> Self {
        self.0.push((
            "getenv_interposer",
            10,
            measured
                .map_err(Lack::Missing)
                .and_then(|it| it.map_err(Lack::Fail)),
        ));
        self.0
            .sort_by_key(|(_, points, _)| std::cmp::Reverse(*points));
        self
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |all: bool| {
            self.0
                .iter()
                .filter(|it| all || it.2.is_ok())
                .map(|it| it.1)
                .sum::<u32>()
        };
        write!(f, "{DELIVERED}{}/{}", sum(false), sum(true))?;
        self.0
            .iter()
            .try_for_each(|(name, points, finding)| match finding {
                Ok(()) => write!(f, "\n{LOG_PREFIX}   {name}: OK (+{points})"),
                Err(Lack::Fail(why)) => write!(f, "\n{LOG_PREFIX}   {name}: FAIL ({why})"),
                Err(Lack::Missing(why)) => write!(f, "\n{LOG_PREFIX}   {name}: MISSING ({why})"),
            })
    }
}

fn holds(holds: bool, otherwise: &str) -> Finding {
    if holds {
        Ok(())
    } else {
        Err(Lack::Fail(otherwise.into()))
    }
}

fn unreadable(file: &str) -> impl Fn(std::io::Error) -> Lack {
    move |error| Lack::Missing(format!("{file} cannot be read: {error}"))
}

/// A value that the container's own settings repeat has been in etcd, and is in the wrapper's `/proc/PID/environ`.
fn own_environment_is_clean(delivery: &Delivery) -> Finding {
    let values = std::collections::BTreeMap::from_iter(
        delivery.variables.iter().map(|it| (it.expose(), &it.name)),
    );
    let repeats = |(name, value): &(std::ffi::OsString, std::ffi::OsString)| {
        let is_ours = name
            .as_bytes()
            .starts_with(crate::settings::PREFIX.as_bytes());
        values.get(value.as_bytes()).is_some_and(|secret| {
            !is_ours && (value.len() >= TELLING_LENGTH || name == secret.as_str())
        })
    };
    match std::env::vars_os().find(repeats) {
        Some((name, _)) => Err(Lack::Fail(format!(
            "the container's own variable {name:?} holds one of the values"
        ))),
        None => Ok(()),
    }
}

fn hides_memory_from_the_hypervisor() -> Finding {
    let mut first_cpu = Vec::new();
    File::open("/proc/cpuinfo")
        .and_then(|it| it.take(8192).read_to_end(&mut first_cpu))
        .map_err(unreadable("/proc/cpuinfo"))?;
    match confidential_vm(&String::from_utf8_lossy(&first_cpu), |path| {
        Path::new(path).exists()
    }) {
        "SEV-SNP" | "TDX" => Ok(()),
        _ => Err(Lack::Missing("this node is no SEV-SNP or TDX guest".into())),
    }
}

fn cpu_is_mitigated() -> Finding {
    let all = fs::read_dir(VULNERABILITIES)
        .map_err(unreadable(VULNERABILITIES))?
        .flatten();
    let open = all
        .filter(|it| fs::read_to_string(it.path()).is_ok_and(|state| state.contains("Vulnerable")));
    let mut open = Vec::from_iter(open.map(|it| it.file_name().display().to_string()));
    open.sort();
    holds(
        open.is_empty(),
        &format!("the kernel reports as vulnerable: {}", open.join(", ")),
    )
}
