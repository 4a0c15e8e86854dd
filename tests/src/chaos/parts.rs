//! Two of each part and three store nodes, and what can happen to them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde_json::Value;

use crate::eu::{EuHost, RelayHost};
use crate::kubernetes::Kubernetes;
use crate::operator::Operator;
use crate::process::Daemon;
use crate::store::{Storage, Store};
use crate::wire::Wire;
use crate::{eventually, free_address, until};

pub const CLUSTER: &str = "chaos";
const LOSS: f64 = 0.05;

pub struct Parts {
    pub operator: Operator,
    second_broker: Daemon,
    /// In front of both brokers, like a Service that has not yet noticed a dead pod.
    pub service: Wire,
    pub ports: [(EuHost, Daemon); 2],
    relays: [(RelayHost, Wire); 2],
    pub stores: [Store; 3],
}

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Port(bool),
    Relay(bool),
    Broker(bool),
    Store(u8),
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(Part),
    Stop(Part),
    Freeze(Part),
    /// Of a relay from everything, a Port or a broker from the relays, or a store node from the others.
    Partition(Part),
    MoveLeader,
}

impl Part {
    pub fn all() -> impl Iterator<Item = Self> {
        let pairs = [Self::Port, Self::Relay, Self::Broker]
            .into_iter()
            .flat_map(|part| [false, true].map(part));
        (0..3).map(Self::Store).chain(pairs)
    }
}

impl Fault {
    pub fn all() -> Vec<Self> {
        let of_parts = Part::all().flat_map(|part| {
            [Self::Kill, Self::Stop, Self::Freeze, Self::Partition].map(|fault| fault(part))
        });
        // Only root sees which sockets are our daemons', since they are not dumpable.
        let is_possible = |fault: &Self| {
            rustix::process::geteuid().is_root()
                || !matches!(fault, Self::Partition(Part::Port(_) | Part::Broker(_)))
        };
        of_parts
            .filter(is_possible)
            .chain([Self::MoveLeader, Self::MoveLeader])
            .collect()
    }
}

impl Parts {
    pub fn start(folder: &Path, kubernetes: &Arc<Kubernetes>) -> Result<Self> {
        let first = Store::start(&folder.join("store-0"), Storage::Raft)?;
        let (second, third) = (
            first.add_node(&folder.join("store-1"))?,
            first.add_node(&folder.join("store-2"))?,
        );
        let (eu, other_eu) = (
            EuHost::bootstrap(&folder.join("eu-0"), &first, &[])?,
            folder.join("eu-1"),
        );
        let relay = |name: &str| -> Result<_> {
            let mut host = RelayHost::start(&folder.join(name))?;
            let wire = Wire::to(&[host.address])?;
            host.shell = host
                .shell
                .with("CLOUDTASER_RELAY_ADDRESS", wire.address.to_string());
            eu.add_relay(&host).map(|()| (host, wire))
        };
        let relays = [relay("relay-0")?, relay("relay-1")?];
        let other_eu = eu.add_port(&other_eu, &relays.each_ref().map(|relay| &relay.0))?;
        other_eu.shell.run(&format!(
            "sed -i 's|{}|{}|' port.toml",
            first.url(),
            second.url()
        ))?;
        let (token, port, other_port) = (
            eu.introduce(CLUSTER)?,
            eu.start_port()?,
            other_eu.start_port()?,
        );

        let operator = Operator::start(
            kubernetes,
            &folder.join("cluster"),
            &format!("chaos-{:08x}", fastrand::u32(..)),
            &[],
        )?;
        kubernetes
            .shell
            .feed(&operator.activate_command(), &token)?;
        let other_broker = free_address();
        let (second_broker, service) = (
            operator.replica(&operator.shell, other_broker)?,
            Wire::to(&[operator.broker, other_broker])?,
        );
        relays.iter().for_each(|(_, wire)| wire.state().loss = LOSS);
        let (ports, stores) = ([(eu, port), (other_eu, other_port)], [first, second, third]);
        let parts = Self {
            operator,
            second_broker,
            service,
            ports,
            relays,
            stores,
        };
        parts.wait_until_whole().map(|()| parts)
    }

    pub fn cause(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Kill(part) => self.daemon(part).kill(),
            Fault::Stop(part) => self.daemon(part).stop()?,
            Fault::Freeze(part) => self.daemon(part).signal(Signal::STOP)?,
            Fault::Partition(part) => self.cut_off(part, true)?,
            Fault::MoveLeader => {
                _ = eventually("a step-down", || {
                    self.store(0).admin("PUT", "sys/step-down", Value::Null)
                })?
            }
        }
        Ok(())
    }

    pub fn mend(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Kill(part) | Fault::Stop(part) => self.bring_back(&[part])?,
            Fault::Freeze(part) => self.daemon(part).signal(Signal::CONT)?,
            Fault::Partition(part) => self.cut_off(part, false)?,
            Fault::MoveLeader => {}
        }
        self.wait_until_whole()
    }

    /// A store node is back once it is unsealed, which is its keeper's job and not ours.
    pub fn bring_back(&self, parts: &[Part]) -> Result<()> {
        parts
            .iter()
            .try_for_each(|part| self.daemon(*part).restart())?;
        let nodes = parts.iter().filter_map(|part| {
            if let Part::Store(node) = part {
                Some(self.store(*node))
            } else {
                None
            }
        });
        // One node alone has no quorum, and would wait for the others.
        std::thread::scope(|scope| {
            let unsealing =
                Vec::from_iter(nodes.map(|node| scope.spawn(|| node.unseal_as_any_node())));
            unsealing
                .into_iter()
                .try_for_each(|handle| handle.join().ok().context("a thread failed")?)
        })
    }

    fn wait_until_whole(&self) -> Result<()> {
        self.store(0).wait_for_three_voters()?;
        for (host, _) in &self.ports {
            eventually("a Port's status", || {
                host.shell.run("cloudtaser-cli source status")
            })?;
        }
        until("each relay to have both brokers", || {
            self.relays.iter().all(|(host, _)| {
                let status = host
                    .shell
                    .run("cloudtaser-relay status --json")
                    .ok()
                    .and_then(|text| serde_json::from_str::<Value>(&text).ok());
                status
                    .is_some_and(|status| status.pointer("/tenants/0/clusters/0/from/1").is_some())
            })
        })
    }

    fn cut_off(&self, part: Part, is_cut: bool) -> Result<()> {
        match part {
            Part::Relay(second) => {
                let mut wire = one_of(&self.relays, second).1.state();
                (wire.blocks_udp, wire.blocks_tcp) = (is_cut, is_cut);
            }
            Part::Port(_) | Part::Broker(_) => {
                let process = is_cut.then(|| self.daemon(part).pid()).transpose()?;
                self.relays
                    .iter()
                    .for_each(|(_, wire)| wire.state().blocks_process = process);
            }
            Part::Store(node) => self
                .store(node)
                .partition(&self.stores.each_ref(), is_cut)?,
        }
        Ok(())
    }

    fn store(&self, node: u8) -> &Store {
        let [first, ..] = &self.stores;
        self.stores.get(usize::from(node)).unwrap_or(first)
    }

    fn daemon(&self, part: Part) -> &Daemon {
        match part {
            Part::Port(second) => &one_of(&self.ports, second).1,
            Part::Relay(second) => &one_of(&self.relays, second).0.daemon,
            Part::Broker(false) => &self.operator.daemon,
            Part::Broker(true) => &self.second_broker,
            Part::Store(node) => &self.store(node).daemon,
        }
    }
}

fn one_of<T>([first, second]: &[T; 2], is_second: bool) -> &T {
    if is_second { second } else { first }
}
