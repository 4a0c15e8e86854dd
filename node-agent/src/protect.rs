//! Carries out the order that comes before any secret is released: protect the container's first process, and confirm
//! that the key is its wrapper's.
//!
//! A wrapper first asks as that process, before any code of the app has run. The app then takes its place, so from
//! then on the key that the wrapper showed is what counts.

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use cloudtaser_control::{Image, Order, Protected, Refused};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::task::block_in_place;

use crate::agent::Agent;
use crate::enforcer::{Enforcer, Marked};
use crate::layout::{Family, Member, WrapperKey};
use cloudtaser_cri::{Container, Runtime};

pub async fn protect(agent: &Agent, order: &Order) -> Result<Protected, Refused> {
    let readiness = agent.readiness();
    if let Some(fault) = readiness.blocking_fault() {
        return Err(Refused::NotReady(fault.into()));
    }
    let runtime = &agent.runtime;
    let container = runtime
        .wait_for_container(&order.pod_uid, &order.container)
        .await
        .map_err(not_ready)?;
    let process = FirstProcess::open(runtime, &container)
        .await
        .map_err(not_ready)?;
    let denies = agent.policy.enforce || order.insist;
    let turn = agent.turns.take().await?;
    block_in_place(|| {
        let Some(mut enforcer) = agent.lock_enforcer_unless_retired() else {
            return Err(Refused::NotReady("the agent is stopping".into()));
        };
        let family = Family::of_container(&container.id)
            .context("the runtime's container ids are not long hexadecimal ones")
            .map_err(not_ready)?;
        let mut on_node = ContainerOnNode {
            enforcer: &mut enforcer,
            process: &process,
            family,
        };
        check_key_and_mark(&mut on_node, order, denies)
    })?;
    drop(turn);
    let image = runtime.image_of(&container).await.map_err(not_ready)?;
    Ok(Protected {
        denies,
        enforced: readiness.enforced,
        remembers_key: order.keeps_key,
        image: Image {
            digests: image.digests,
            entrypoint: image.entrypoint,
            cmd: image.cmd,
            stop_signal: image.stop_signal,
        },
    })
}

fn not_ready(error: anyhow::Error) -> Refused {
    Refused::NotReady(format!("{error:#}"))
}

fn check_key_and_mark(
    container: &mut impl Markable,
    order: &Order,
    denies: bool,
) -> Result<(), Refused> {
    let key = WrapperKey(order.key.to_bytes());
    if let Some(remembered) = container.remembered_key().map_err(not_ready)? {
        if remembered != key {
            tracing::debug!("the container is known by another key");
            return Err(Refused::NotFirstProcess);
        }
        // The process is protected already, so whatever watches it is of its own family.
        container.mark(denies).map_err(not_ready)?;
        return Ok(());
    }
    if !container.has_thread_named(&order.key.thread_name()) {
        tracing::debug!("the container's first process has no thread that is named for the key");
        return Err(Refused::NotFirstProcess);
    }
    let marked = container.mark(denies).map_err(not_ready)?;
    if marked.was_watched && denies {
        return Err(Refused::Watched);
    }
    if order.keeps_key {
        container.remember_key(key).map_err(not_ready)?;
    }
    Ok(())
}

struct FirstProcess {
    pid: i32,
    pidfd: OwnedFd,
}

impl FirstProcess {
    async fn open(runtime: &Runtime, container: &Container) -> Result<Self> {
        let pid = runtime.first_pid(container).await?;
        let positive_pid = Pid::from_raw(pid.max(0)).context("the container has ended")?;
        // From here the descriptor names one process. The cgroup shows that its pid had not gone to another by then.
        let pidfd = pidfd_open(positive_pid, PidfdFlags::empty())?;
        let cgroup = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        ensure!(
            cgroup.contains(&container.id),
            "the agent does not see the node's processes. It needs hostPID"
        );
        Ok(Self { pid, pidfd })
    }
}

/// What [`check_key_and_mark`] needs from the kernel for one container. Its tests supply a fake.
trait Markable {
    fn remembered_key(&self) -> Result<Option<WrapperKey>>;
    fn remember_key(&mut self, key: WrapperKey) -> Result<()>;
    /// Looks at the container's first process. Only a process itself can name its threads.
    fn has_thread_named(&self, name: &str) -> bool;
    /// Protects the container's first process.
    fn mark(&mut self, denies: bool) -> Result<Marked>;
}

struct ContainerOnNode<'a> {
    enforcer: &'a mut Enforcer,
    process: &'a FirstProcess,
    family: Family,
}

impl Markable for ContainerOnNode<'_> {
    fn remembered_key(&self) -> Result<Option<WrapperKey>> {
        self.enforcer.remembered_key(self.family)
    }

    fn remember_key(&mut self, key: WrapperKey) -> Result<()> {
        self.enforcer.remember_key(self.family, key)
    }

    /// Reading the names takes no privilege.
    fn has_thread_named(&self, name: &str) -> bool {
        let pid = self.process.pid;
        let threads = match fs::read_dir(format!("/proc/{pid}/task")) {
            Ok(threads) => threads,
            Err(error) => {
                tracing::debug!(pid, %error, "cannot list a process's threads");
                return false;
            }
        };
        for thread in threads {
            match thread.and_then(|thread| fs::read_to_string(thread.path().join("comm"))) {
                Ok(thread_name) if thread_name.trim_end() == name => return true,
                Ok(_) => {}
                Err(error) => tracing::debug!(pid, %error, "cannot read a thread's name"),
            }
        }
        false
    }

    fn mark(&mut self, denies: bool) -> Result<Marked> {
        let member = Member::new(self.family, denies);
        let marked = self.enforcer.mark(&self.process.pidfd, member)?;
        self.enforcer.check_descriptors_if_needed(self.family)?;
        Ok(marked)
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::PublicKey;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[derive(Default)]
    struct FakeContainer {
        thread_name: String,
        is_watched: bool,
        remembered: Option<WrapperKey>,
        marks: usize,
    }

    impl Markable for FakeContainer {
        fn remembered_key(&self) -> Result<Option<WrapperKey>> {
            Ok(self.remembered)
        }

        fn remember_key(&mut self, key: WrapperKey) -> Result<()> {
            self.remembered = Some(key);
            Ok(())
        }

        fn has_thread_named(&self, name: &str) -> bool {
            self.thread_name == name
        }

        fn mark(&mut self, _denies: bool) -> Result<Marked> {
            self.marks += 1;
            Ok(Marked {
                was_watched: self.is_watched,
            })
        }
    }

    fn order(key_byte: u8) -> Order {
        Order {
            pod_uid: "uid".into(),
            container: "app".into(),
            key: PublicKey::from_bytes(&[key_byte; 32]).unwrap(),
            insist: false,
            keeps_key: true,
        }
    }

    fn container_of(order: &Order) -> FakeContainer {
        FakeContainer {
            thread_name: order.key.thread_name(),
            ..FakeContainer::default()
        }
    }

    #[test]
    fn a_key_that_the_first_process_does_not_show_marks_nothing() {
        let mut container = container_of(&order(1));
        let outcome = check_key_and_mark(&mut container, &order(2), true);
        assert!(matches!(outcome, Err(Refused::NotFirstProcess)));
        assert!(container.marks == 0 && container.remembered.is_none());
    }

    #[test]
    fn a_watched_process_is_refused_except_in_audit_mode() {
        let mut container = container_of(&order(1));
        container.is_watched = true;
        let outcome = check_key_and_mark(&mut container, &order(1), true);
        assert!(matches!(outcome, Err(Refused::Watched)));
        assert_eq!(container.remembered, None);
        assert!(check_key_and_mark(&mut container, &order(1), false).is_ok());
    }

    #[test]
    fn a_key_is_only_remembered_for_a_wrapper_that_keeps_it() {
        let order = Order {
            keeps_key: false,
            ..order(1)
        };
        let mut container = container_of(&order);
        assert!(check_key_and_mark(&mut container, &order, true).is_ok());
        assert!(container.marks == 1 && container.remembered.is_none());
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(32) })]

        #[test]
        fn after_the_first_order_only_its_key_is_served(
            steps in prop::collection::vec((1..4u8, 1..4u8, any::<bool>()), 1..20)
        ) {
            let mut container = container_of(&order(1));
            prop_assert!(check_key_and_mark(&mut container, &order(1), true).is_ok());
            for (asking_key, shown_key, is_watched) in steps {
                container.thread_name = order(shown_key).key.thread_name();
                container.is_watched = is_watched;
                let outcome = check_key_and_mark(&mut container, &order(asking_key), true);
                prop_assert_eq!(outcome.is_ok(), asking_key == 1);
            }
        }
    }
}
