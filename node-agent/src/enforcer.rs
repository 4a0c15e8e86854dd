//! Tells the BPF programs which processes to protect, and reads what they keep in their maps.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libbpf_rs::{Iter, MapCore, MapFlags, MapHandle};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::layout::{
    ATTEMPTS_RING, Family, MARK_REQUESTS_MAP, MEMBERS_MAP, MarkRequest, Member, NODE_STATE_MAP,
    NodeIndex, NodeState, Pidfd, TaskAddress, WRAPPER_KEYS_MAP, WrapperKey,
};
use crate::programs::{MARKING_PROGRAM, Programs, SEARCH_PROGRAM};

pub struct Enforcer {
    pub programs: Programs,
    /// Each use of a descriptor is checked until these have ended. A later search could miss a descriptor that moves.
    exposed: BTreeSet<Family>,
}

/// What the marking program found when it marked a process.
pub struct Marked {
    /// A tracer or a profiler was attached before the mark.
    pub was_watched: bool,
}

impl Enforcer {
    pub fn take_over(bpffs: &Path) -> Result<Self> {
        let programs = Programs::take_over(bpffs)?;
        let mut enforcer = Self {
            programs,
            exposed: BTreeSet::new(),
        };
        // The last agent had a reason, or was of a release that let anyone have a descriptor.
        if enforcer.programs.last_agent_checked_descriptors {
            enforcer.exposed = enforcer.protected_containers()?.into_keys().collect();
        }
        Ok(enforcer)
    }

    /// Puts every thread of a process into a family.
    pub fn mark(&mut self, process: impl AsFd, member: Member) -> Result<Marked> {
        let requests = self.programs.map(MARK_REQUESTS_MAP)?;
        let pidfd = Pidfd(process.as_fd().as_raw_fd());
        let request = MarkRequest {
            wanted: member,
            marked_threads: 0,
            watched_threads: 0,
        };
        update(requests, &pidfd, &request)?;
        self.run_iterator(MARKING_PROGRAM)?;
        let answer: Option<MarkRequest> = lookup(requests, &pidfd)?;
        requests.delete(pidfd.as_bytes())?;
        match answer {
            Some(answer) if answer.marked_threads > 0 => Ok(Marked {
                was_watched: answer.watched_threads > 0,
            }),
            _ => bail!("the process has ended, or the node has too many protected threads"),
        }
    }

    /// A hook judges each descriptor as it is opened or received, so as a rule no read needs one. Call this once the
    /// family is marked. If a descriptor is older than the protection of what it leads to, each use is then checked.
    pub fn check_descriptors_if_needed(&mut self, family: Family) -> Result<()> {
        if self.finds_held_descriptors()? {
            tracing::debug!(?family, "descriptors are open that would now be denied");
            self.exposed.insert(family);
            self.programs.attach_descriptor_checks()?;
        }
        Ok(())
    }

    pub fn drop_unneeded_descriptor_checks(&mut self) -> Result<()> {
        if !self.programs.checks_descriptors() {
            return Ok(());
        }
        let running = self.protected_containers()?;
        self.exposed.retain(|family| running.contains_key(family));
        if self.exposed.is_empty() && !self.finds_held_descriptors()? {
            self.programs.detach_descriptor_checks()?;
        }
        Ok(())
    }

    fn finds_held_descriptors(&self) -> Result<bool> {
        Ok(!self.run_iterator(SEARCH_PROGRAM)?.is_empty())
    }

    /// The kernel runs the program while the agent reads its output.
    fn run_iterator(&self, name: &str) -> Result<Vec<u8>> {
        let mut iterator = Iter::new(self.programs.iterator(name)?)?;
        let mut output = Vec::new();
        while let Err(error) = iterator.read_to_end(&mut output) {
            // The kernel pauses a long walk with this error.
            ensure!(error.kind() == ErrorKind::WouldBlock, error);
        }
        Ok(output)
    }

    pub fn remembered_key(&self, family: Family) -> Result<Option<WrapperKey>> {
        lookup(self.programs.map(WRAPPER_KEYS_MAP)?, &family)
    }

    pub fn remember_key(&self, family: Family, key: WrapperKey) -> Result<()> {
        let wrapper_keys = self.programs.map(WRAPPER_KEYS_MAP)?;
        let Err(error) = update(wrapper_keys, &family, &key) else {
            return Ok(());
        };
        tracing::debug!(%error, "the map of keys seems full, so the keys of ended containers make room");
        let running = self.protected_containers()?;
        for known in keys::<Family>(wrapper_keys)? {
            if !running.contains_key(&known) {
                wrapper_keys.delete(known.as_bytes())?;
            }
        }
        update(wrapper_keys, &family, &key).context("the node has too many protected containers")
    }

    /// Each container that has a protected thread, with the mark of one of its threads.
    pub fn protected_containers(&self) -> Result<BTreeMap<Family, Member>> {
        let members = self.programs.map(MEMBERS_MAP)?;
        let mut containers = BTreeMap::new();
        for task in members.keys() {
            match lookup::<Member>(members, &decode::<TaskAddress>(&task)?) {
                Ok(Some(member)) if member.family.is_container() => {
                    containers.insert(member.family, member);
                }
                // The thread is the agent's or a canary's, or it has just ended.
                Ok(_) => {}
                Err(error) => tracing::debug!("cannot read a thread's mark: {error:#}"),
            }
        }
        Ok(containers)
    }

    pub fn denies_for_any_container(&self) -> Result<bool> {
        Ok(self
            .protected_containers()?
            .into_values()
            .any(Member::denies))
    }

    pub fn node_state(&self) -> Result<NodeState> {
        let state = lookup(self.programs.map(NODE_STATE_MAP)?, &NodeIndex::ONLY)?;
        state.context("the node's counters are missing")
    }

    pub fn attempt_ring(&self) -> Result<&MapHandle> {
        self.programs.map(ATTEMPTS_RING)
    }
}

fn lookup<V: FromBytes>(map: &MapHandle, key: &(impl IntoBytes + Immutable)) -> Result<Option<V>> {
    match map.lookup(key.as_bytes(), MapFlags::ANY)? {
        Some(bytes) => Ok(Some(decode(&bytes)?)),
        None => Ok(None),
    }
}

fn update(
    map: &MapHandle,
    key: &(impl IntoBytes + Immutable),
    value: &(impl IntoBytes + Immutable),
) -> libbpf_rs::Result<()> {
    map.update(key.as_bytes(), value.as_bytes(), MapFlags::ANY)
}

/// Reads all keys first, so that the caller can delete some without disturbing the walk.
fn keys<K: FromBytes>(map: &MapHandle) -> Result<Vec<K>> {
    map.keys().map(|bytes| decode(&bytes)).collect()
}

fn decode<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    T::read_from_bytes(bytes).map_err(|_| anyhow!("a BPF map has another layout than this agent's"))
}
