//! The state that the agent's parts share, and the status that follows from it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use cloudtaser_control::{Status, VectorStatus};
use cloudtaser_host::stamp;
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::attempts::AttemptQueue;
use crate::enforcer::Enforcer;
use crate::layout::{Family, Member};
use crate::node::Node;
use crate::options::Options;
use crate::readiness::{Coverage, Policy, Readiness};
use crate::turns::Turns;
use crate::{programs, self_test};
use cloudtaser_cri::Runtime;

pub struct Agent {
    pub policy: Policy,
    pub coverage: Coverage,
    pub runtime: Runtime,
    pub attempts: AttemptQueue,
    pub turns: Turns,
    /// The error says why nothing can be protected.
    enforcer: Result<Mutex<Enforcer>, String>,
    node: Node,
    bpffs: PathBuf,
    /// The agent has removed its pins, and protects nothing new.
    is_retired: AtomicBool,
}

/// The loaded programs, and what the self-test found for each vector.
struct Started {
    enforcer: Enforcer,
    vectors: Vec<VectorStatus>,
}

impl Agent {
    /// An agent that cannot load its programs still starts, so that it can tell the operator why.
    pub fn start(options: &Options, bpffs: &Path) -> Result<Self> {
        let node = Node::read(&options.securityfs)?;
        let started = match node.missing_bpf_lsm_fault() {
            Some(fault) if options.require_lsm => bail!("{fault}"),
            Some(fault) => Err(fault),
            None => start_enforcer(options, bpffs).map_err(|error| format!("{error:#}")),
        };
        Ok(Self::new(options, bpffs, node, started))
    }

    fn new(options: &Options, bpffs: &Path, node: Node, started: Result<Started, String>) -> Self {
        let policy = Policy {
            enforce: options.enforce,
            fail_closed: options.fail_closed,
        };
        let (enforcer, vectors) = match started {
            Ok(started) => (Ok(Mutex::new(started.enforcer)), started.vectors),
            Err(fault) => (Err(fault), self_test::all_gaps()),
        };
        Self {
            policy,
            coverage: Coverage::new(vectors, policy, &options.accepted_gaps),
            runtime: Runtime::new(options.runtime_socket.clone()),
            attempts: AttemptQueue::default(),
            turns: Turns::default(),
            enforcer,
            node,
            bpffs: bpffs.to_owned(),
            is_retired: AtomicBool::new(false),
        }
    }

    /// Returns `None` if the BPF programs are not loaded.
    pub fn lock_enforcer(&self) -> Option<MutexGuard<'_, Enforcer>> {
        match &self.enforcer {
            Ok(enforcer) => Some(enforcer.lock()),
            Err(_) => None,
        }
    }

    /// Also returns `None` once the agent is retired. The agent cannot retire while the caller holds the lock.
    pub fn lock_enforcer_unless_retired(&self) -> Option<MutexGuard<'_, Enforcer>> {
        let enforcer = self.lock_enforcer()?;
        if self.is_retired.load(Ordering::Relaxed) {
            return None;
        }
        Some(enforcer)
    }

    /// A restart cannot give a kernel BPF LSM, but any other cause of a failed start may pass.
    pub fn restart_may_help(&self) -> bool {
        self.enforcer.is_err() && self.node.has_bpf_lsm()
    }

    pub fn readiness(&self) -> Readiness {
        if self.is_retired.load(Ordering::Relaxed) {
            return Readiness::retired();
        }
        let start_fault = self.enforcer.as_ref().err().cloned();
        Readiness::new(self.policy, &self.coverage, start_fault)
    }

    /// The agent is only ready while the container runtime answers too.
    pub async fn status(&self) -> Status {
        let mut readiness = self.readiness();
        let runtime = match self.runtime.version().await {
            Ok(version) => Some(version),
            Err(error) => {
                readiness.ready = false;
                readiness.fault = Some(format!("{error:#}. Check ebpf.runtimeSocket"));
                None
            }
        };
        let lsm_count = match self.lock_enforcer() {
            Some(enforcer) => enforcer.programs.hook_count(),
            None => 0,
        };
        Status {
            version: stamp::version().into(),
            kernel: self.node.kernel.clone(),
            kernel_tier: self.kernel_tier(),
            lsms: self.node.lsms.clone(),
            lsm_count,
            confidential_vm: self.node.confidential_vm.into(),
            runtime,
            mode: self.policy.mode_name().into(),
            ready: readiness.ready,
            protects: readiness.protects,
            enforced: readiness.enforced,
            fault: readiness.fault,
            vectors: self.coverage.vectors.clone(),
        }
    }

    fn kernel_tier(&self) -> u8 {
        if !self.node.has_bpf_lsm() {
            3
        } else if self.coverage.has_gap() {
            2
        } else {
            1
        }
    }

    pub fn restore_pins(&self) -> Result<()> {
        match self.lock_enforcer_unless_retired() {
            Some(mut enforcer) => enforcer.programs.restore_pins(),
            None => Ok(()),
        }
    }

    pub fn drop_unneeded_descriptor_checks(&self) -> Result<()> {
        match self.lock_enforcer_unless_retired() {
            Some(mut enforcer) => enforcer.drop_unneeded_descriptor_checks(),
            None => Ok(()),
        }
    }

    /// Removes the pins. The protection then ends with this process, so the agent lets no further secret be released.
    pub fn retire(&self) -> Result<()> {
        // The lock keeps other tasks from restoring a pin or marking a process meanwhile.
        let _enforcer = self.lock_enforcer();
        self.set_retired_and_unpin()
    }

    /// With nothing to protect there is no reason to stay in the kernel, and no later agent may come to clean up.
    pub fn retire_if_unused(&self) -> Result<()> {
        // The lock keeps an order that is under way from marking a process between the check and the removal.
        let Some(enforcer) = self.lock_enforcer() else {
            return Ok(());
        };
        match enforcer.protected_containers() {
            Ok(containers) if containers.is_empty() => return self.set_retired_and_unpin(),
            Ok(containers) => tracing::debug!(
                containers = containers.len(),
                "the pins stay for protected containers"
            ),
            Err(error) => tracing::debug!(
                "the pins stay, since the protected containers are unknown: {error:#}"
            ),
        }
        Ok(())
    }

    fn set_retired_and_unpin(&self) -> Result<()> {
        tracing::debug!("removing the pins");
        self.is_retired.store(true, Ordering::Relaxed);
        programs::unpin_all(&self.bpffs)
    }
}

fn start_enforcer(options: &Options, bpffs: &Path) -> Result<Started> {
    let mut enforcer = Enforcer::take_over(bpffs)?;
    // The agent holds the maps open, so it is protected too. Its own mode also holds for the vectors that reach all
    // memory at once, and those stay closed for as long as access to any container is denied.
    let denies = options.enforce || enforcer.denies_for_any_container()?;
    let own_pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
    enforcer.mark(own_pidfd, Member::new(Family::AGENT, denies))?;
    let vectors = self_test::run(&mut enforcer, &options.procfs)?;
    enforcer.drop_unneeded_descriptor_checks()?;
    Ok(Started { enforcer, vectors })
}

#[cfg(test)]
impl Agent {
    /// An agent on a node without BPF LSM. Its socket and its BPF file system are paths where nothing exists.
    pub fn without_programs() -> Self {
        let absent = Path::new(env!("OUT_DIR")).join("absent");
        let options = Options {
            port: 0,
            cert_dir: absent.clone(),
            server_name: None,
            runtime_socket: absent.clone(),
            enforce: true,
            require_lsm: false,
            fail_closed: true,
            accepted_gaps: Vec::new(),
            securityfs: absent.clone(),
            procfs: absent.clone(),
        };
        let node = Node {
            kernel: "6.1".into(),
            lsms: Vec::new(),
            confidential_vm: "none",
        };
        Self::new(&options, &absent, node, Err("no programs".into()))
    }
}
