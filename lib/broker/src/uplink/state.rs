//! What the broker knows of its relays and Ports, and what follows from that: which route to use, or why there is none.
//!
//! This module does no I/O, and the caller passes the time in. `C` is a link's connection, which it only stores.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use cloudtaser_link::Carrier;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay, RelayAddress, Roster};

pub const CHECK_RELAY: &str = "Run `systemctl status cloudtaser-relay` on its host, and check that the cluster can reach it by UDP or TCP.";
/// How long the broker avoids a route that has refused a stream because it was at its limit.
const BUSY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub struct UplinkStatus {
    /// The roster in force once a Port has accepted the binding, or why none has.
    pub introduced: Result<Roster, Refusal>,
    /// The Port knows the cluster from another introduction than the binding's.
    pub binding_unused: bool,
    pub signing_keys_pending: bool,
    /// The relays that are connected, or why none is.
    pub connected_relays: Result<Vec<(RelayAddress, Carrier)>, Refusal>,
    /// The number of Ports that can deliver, or why none can.
    pub ready_ports: Result<usize, Refusal>,
}

/// A relay, and a Port behind it.
#[derive(Clone, Debug, PartialEq)]
pub struct PortRoute {
    pub relay: Relay,
    pub port: PublicKey,
}

pub enum PortState {
    Joining,
    Joined {
        store_fault: Option<Refusal>,
        draining: bool,
        features: Vec<String>,
    },
    Unusable(Refusal),
}

pub struct UplinkState<C> {
    /// Whether a Port has ever accepted the binding.
    was_accepted: bool,
    pub binding_unused: bool,
    pub signing_keys_pending: bool,
    roster: Roster,
    links: BTreeMap<Relay, LinkState<C>>,
    relay_faults: BTreeMap<Relay, Refusal>,
}

struct LinkState<C> {
    connection: C,
    carrier: Carrier,
    draining: bool,
    busy_until: BTreeMap<PublicKey, Instant>,
    ports: BTreeMap<PublicKey, PortState>,
}

/// A route to a Port that is on the roster and has accepted the cluster.
struct JoinedRoute<'a, C> {
    relay: &'a Relay,
    link: &'a LinkState<C>,
    port: PublicKey,
    store_fault: Option<&'a Refusal>,
    features: &'a [String],
    /// The Port or the relay is shutting down, or the relay has left the roster.
    is_leaving: bool,
}

/// What speaks against a route. The order compares the fields from first to last, so the first one weighs most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    has_store_fault: bool,
    is_busy: bool,
    is_leaving: bool,
}

impl<C: Clone> UplinkState<C> {
    pub fn new(bindings_roster: &Roster, accepted_roster: Option<Roster>) -> Self {
        Self {
            was_accepted: accepted_roster.is_some(),
            binding_unused: false,
            signing_keys_pending: false,
            roster: accepted_roster.unwrap_or_else(|| bindings_roster.clone()),
            links: BTreeMap::new(),
            relay_faults: BTreeMap::new(),
        }
    }

    /// Chooses at random among the routes with the least drawbacks. A Port without a working store is the last resort,
    /// and still better than none: it records the request, and tells the wrapper why it cannot deliver.
    ///
    /// With `usual_for`, it takes that workload's usual Port among them. Every broker ranks the Ports alike for a workload,
    /// and the loss of one Port moves no workload of another.
    pub fn choose_route(
        &self,
        features: &[String],
        usual_for: Option<&str>,
        now: Instant,
    ) -> Result<(PortRoute, C), Refusal> {
        let (able, outdated): (Vec<_>, Vec<_>) =
            self.joined_routes().into_iter().partition(|route| {
                features
                    .iter()
                    .all(|feature| route.features.contains(feature))
            });
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let rank =
            |port: PublicKey| usual_for.map(|workload| hasher.hash_one((workload, port.to_vec())));
        let best = able
            .into_iter()
            .min_by_key(|route| (route.drawbacks(now), rank(route.port), fastrand::u32(..)));
        let Some(best) = best else {
            return Err(why_outdated(&outdated, &self.roster, features)
                .unwrap_or_else(|| self.why_no_port()));
        };
        if best.drawbacks(now).is_busy {
            return Err(Refusal::busy(
                "the relay or the Port is at its limit of streams",
                BUSY_PAUSE,
            ));
        }
        let route = PortRoute {
            relay: best.relay.clone(),
            port: best.port,
        };
        Ok((route, best.link.connection.clone()))
    }

    pub fn status(&self) -> UplinkStatus {
        let ready_ports = self.count_ready_ports();
        let introduced = match &ready_ports {
            Err(fault) if !self.was_accepted || fault.ends_introduction() => Err(fault.clone()),
            _ => Ok(self.roster.clone()),
        };
        UplinkStatus {
            introduced,
            binding_unused: self.binding_unused,
            signing_keys_pending: self.signing_keys_pending,
            connected_relays: self.connected_relays(),
            ready_ports,
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Records that a trusted Port has accepted the binding. Without a usable roster from it, the present one stays.
    pub fn record_acceptance(&mut self, roster: Option<Roster>) {
        self.was_accepted = true;
        if let Some(roster) = roster {
            self.relay_faults
                .retain(|relay, _| roster.relays.contains(relay));
            self.roster = roster;
        }
    }

    pub fn add_link(&mut self, relay: &Relay, connection: C, carrier: Carrier) {
        self.relay_faults.remove(relay);
        let link = LinkState {
            connection,
            carrier,
            draining: false,
            busy_until: BTreeMap::new(),
            ports: BTreeMap::new(),
        };
        self.links.insert(relay.clone(), link);
    }

    pub fn remove_link(&mut self, relay: &Relay) {
        self.links.remove(relay);
    }

    pub fn set_relay_fault(&mut self, relay: &Relay, fault: Refusal) {
        if self.roster.relays.contains(relay) {
            self.relay_faults.insert(relay.clone(), fault);
        }
    }

    /// Records which Ports a relay announces, and whether the relay is shutting down.
    pub fn set_announced(&mut self, relay: &Relay, ports: &BTreeSet<PublicKey>, draining: bool) {
        let Some(link) = self.links.get_mut(relay) else {
            return;
        };
        link.draining = draining;
        link.ports.retain(|port, _| ports.contains(port));
        for port in ports {
            link.ports.entry(*port).or_insert(PortState::Joining);
        }
    }

    /// Does nothing for a Port that the relay does not announce at present.
    pub fn set_port_state(&mut self, relay: &Relay, port: PublicKey, state: PortState) {
        if let Some(link) = self.links.get_mut(relay)
            && let Some(known) = link.ports.get_mut(&port)
        {
            *known = state;
        }
    }

    pub fn mark_busy(&mut self, route: &PortRoute, now: Instant) {
        if let Some(link) = self.links.get_mut(&route.relay) {
            link.busy_until.insert(route.port, now + BUSY_PAUSE);
        }
    }

    fn joined_routes(&self) -> Vec<JoinedRoute<'_, C>> {
        let mut routes = Vec::new();
        for (relay, link) in &self.links {
            let is_relay_leaving = link.draining || !self.roster.relays.contains(relay);
            for (port, state) in &link.ports {
                if let PortState::Joined {
                    store_fault,
                    draining,
                    features,
                } = state
                    && self.roster.ports.contains(port)
                {
                    routes.push(JoinedRoute {
                        relay,
                        link,
                        port: *port,
                        store_fault: store_fault.as_ref(),
                        features,
                        is_leaving: *draining || is_relay_leaving,
                    });
                }
            }
        }
        routes
    }

    /// A Port that several relays lead to counts once.
    fn count_ready_ports(&self) -> Result<usize, Refusal> {
        let routes = self.joined_routes();
        let ready_ports: BTreeSet<_> = routes
            .iter()
            .filter(|route| route.store_fault.is_none())
            .map(|route| route.port)
            .collect();
        if !ready_ports.is_empty() {
            return Ok(ready_ports.len());
        }
        match routes.iter().find_map(|route| route.store_fault) {
            Some(store_fault) => Err(store_fault.clone()),
            None => Err(self.why_no_port()),
        }
    }

    fn connected_relays(&self) -> Result<Vec<(RelayAddress, Carrier)>, Refusal> {
        if self.links.is_empty() {
            return Err(self.why_no_relay());
        }
        let links = self.links.iter();
        Ok(links
            .map(|(relay, link)| (relay.address.clone(), link.carrier))
            .collect())
    }

    fn why_no_port(&self) -> Refusal {
        let port_states = self.links.values().flat_map(|link| link.ports.values());
        let faults = port_states.filter_map(|state| match state {
            PortState::Unusable(fault) => Some(fault),
            PortState::Joining | PortState::Joined { .. } => None,
        });
        // One Port's refusal, which no retry mends, says more than an outage on the route to another Port.
        if let Some(fault) = faults.min_by_key(|fault| fault.retry) {
            return fault.clone();
        }
        let Some(relay) = self.links.keys().next() else {
            return self.why_no_relay();
        };
        Reason::PortUnreachable.refuse(
            format!("no Port is reachable through the relay {}", relay.address),
            "On the EU host, check that the Port runs, and read its log.",
        )
    }

    fn why_no_relay(&self) -> Refusal {
        if let Some(fault) = self.relay_faults.values().next() {
            return fault.clone();
        }
        let relays = self.roster.relays.iter();
        let addresses: Vec<_> = relays.map(|relay| relay.address.as_str()).collect();
        Reason::RelayUnreachable.refuse(
            format!("no link to the relay {} yet", addresses.join(" or ")),
            CHECK_RELAY,
        )
    }
}

/// Names the Ports that are there, and the first of the features that one of them lacks.
fn why_outdated<C>(
    routes: &[JoinedRoute<'_, C>],
    roster: &Roster,
    features: &[String],
) -> Option<Refusal> {
    let first = routes.first()?;
    let lacking = features
        .iter()
        .find(|feature| !first.features.contains(feature))?;
    let ports = BTreeSet::from_iter(routes.iter().map(|route| route.port.fingerprint()));
    let message = format!(
        "the release of the Port {} knows no {}",
        Vec::from_iter(ports).join(" and of the Port "),
        clipped(lacking, 80)
    );
    let next_step = "Upgrade the Port. On an EU host, `cloudtaser-cli source ports list` shows whether that is the one there.";
    // One that is away may have been upgraded, so the wrapper is to try again.
    let is_away = |port: &PublicKey| routes.iter().all(|route| route.port != *port);
    if roster.ports.iter().any(is_away) {
        let message = format!("{message}, and no other Port is reachable");
        return Some(Reason::PortUnreachable.refuse(message, next_step));
    }
    Some(Reason::PortOutdated.refuse(message, next_step))
}

impl<C> JoinedRoute<'_, C> {
    fn drawbacks(&self, now: Instant) -> Drawbacks {
        let busy_until = self.link.busy_until.get(&self.port);
        Drawbacks {
            has_store_fault: self.store_fault.is_some(),
            is_busy: busy_until.is_some_and(|until| now < *until),
            is_leaving: self.is_leaving,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use cloudtaser_protocol::SecretKey;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    type State = UplinkState<()>;

    static KEYS: LazyLock<[PublicKey; 2]> =
        LazyLock::new(|| std::array::from_fn(|_| SecretKey::generate().public()));

    fn relay(number: usize) -> Relay {
        Relay {
            address: format!("relay-{number}.example:443").parse().unwrap(),
            key: KEYS[number],
            tenant: "tenant".parse().unwrap(),
        }
    }

    fn route(relay_number: usize, port_number: usize) -> PortRoute {
        PortRoute {
            relay: relay(relay_number),
            port: KEYS[port_number],
        }
    }

    fn roster(relays: &[usize], ports: &[usize]) -> Roster {
        Roster {
            relays: relays.iter().map(|number| relay(*number)).collect(),
            ports: ports.iter().map(|number| KEYS[*number]).collect(),
        }
    }

    fn joined(store_fault: Option<Reason>, draining: bool) -> PortState {
        PortState::Joined {
            features: Vec::new(),
            store_fault: store_fault.map(|reason| reason.refuse("", "")),
            draining,
        }
    }

    fn unusable(reason: Reason) -> PortState {
        PortState::Unusable(reason.refuse("", ""))
    }

    /// The relay of each number announces the Port of that number.
    fn two_routes(port_states: [PortState; 2]) -> State {
        let mut state = State::new(&roster(&[0, 1], &[0, 1]), None);
        for (number, port_state) in port_states.into_iter().enumerate() {
            state.add_link(&relay(number), (), Carrier::Udp);
            state.set_announced(&relay(number), &[KEYS[number]].into(), false);
            state.set_port_state(&relay(number), KEYS[number], port_state);
        }
        state
    }

    fn two_working_routes() -> State {
        two_routes([joined(None, false), joined(None, false)])
    }

    #[test]
    fn a_workload_has_one_usual_port_until_that_has_a_drawback_and_workloads_use_both() {
        let usual = |state: &State, workload: &str| {
            state
                .choose_route(&[], Some(workload), Instant::now())
                .unwrap()
                .0
                .port
        };
        let state = two_working_routes();
        let one_leaving = two_routes([joined(None, true), joined(None, false)]);
        let mut used = BTreeSet::new();
        for number in 0..64 {
            let workload = format!("shop/{number}");
            assert_eq!(
                usual(&state, &workload),
                usual(&two_working_routes(), &workload)
            );
            assert_eq!(usual(&one_leaving, &workload), KEYS[1]);
            used.insert(usual(&state, &workload));
        }
        assert_eq!(used.len(), 2);
    }

    /// The numbers of the Ports that many choices lead to.
    fn chosen_ports(state: &State, now: Instant) -> Vec<usize> {
        fastrand::seed(1);
        let chosen: BTreeSet<_> = (0..64)
            .map(|_| state.choose_route(&[], None, now).unwrap().0.port)
            .collect();
        (0..2)
            .filter(|number| chosen.contains(&KEYS[*number]))
            .collect()
    }

    #[test]
    fn only_a_port_with_the_features_is_chosen_and_one_that_is_away_is_waited_for() {
        let features = ["certificates".to_owned()];
        let choose_beside_an_old_port = |other| {
            two_routes([joined(None, false), other]).choose_route(&features, None, Instant::now())
        };
        let upgraded = PortState::Joined {
            features: features.to_vec(),
            store_fault: None,
            draining: true,
        };
        assert_eq!(choose_beside_an_old_port(upgraded).unwrap().0.port, KEYS[1]);
        for (other, is_retried) in [
            (joined(None, false), false),
            (unusable(Reason::PortUnreachable), true),
        ] {
            let refusal = choose_beside_an_old_port(other).unwrap_err();
            assert_eq!(refusal.retry, is_retried);
            assert!(refusal.message.contains(&KEYS[0].fingerprint()));
        }
    }

    #[test]
    fn a_busy_route_is_avoided_for_a_moment() {
        let now = Instant::now();
        let mut state = two_working_routes();
        assert_eq!(chosen_ports(&state, now), [0, 1]);
        state.mark_busy(&route(0, 0), now);
        assert_eq!(chosen_ports(&state, now + BUSY_PAUSE / 2), [1]);
        assert_eq!(chosen_ports(&state, now + BUSY_PAUSE), [0, 1]);
    }

    #[test]
    fn a_wrapper_waits_for_a_busy_port_and_is_not_sent_to_one_without_a_store() {
        let now = Instant::now();
        let no_store = joined(Some(Reason::StoreUnavailable), false);
        let mut state = two_routes([joined(None, false), no_store]);
        state.mark_busy(&route(0, 0), now);
        let refusal = state.choose_route(&[], None, now).unwrap_err();
        assert_eq!(refusal.reason(), Reason::Busy);
        assert_eq!(refusal.retry_after(), BUSY_PAUSE);
    }

    #[test]
    fn a_port_without_a_store_is_the_last_resort_and_does_not_count_as_ready() {
        let now = Instant::now();
        let no_store = joined(Some(Reason::StoreUnavailable), false);
        let mut state = two_routes([joined(None, true), no_store]);
        assert_eq!(chosen_ports(&state, now), [0]);
        assert_eq!(state.status().ready_ports, Ok(1));
        state.remove_link(&relay(0));
        assert_eq!(chosen_ports(&state, now), [1]);
        let fault = state.status().ready_ports.unwrap_err();
        assert_eq!(fault.reason(), Reason::StoreUnavailable);
    }

    #[test]
    fn a_leaving_route_is_used_only_while_the_others_are_busy() {
        let now = Instant::now();
        let port_drains = two_routes([joined(None, true), joined(None, false)]);
        let mut relay_drains = two_working_routes();
        relay_drains.set_announced(&relay(0), &[KEYS[0]].into(), true);
        let mut relay_removed = two_working_routes();
        relay_removed.record_acceptance(Some(roster(&[1], &[0, 1])));
        for mut state in [port_drains, relay_drains, relay_removed] {
            assert_eq!(chosen_ports(&state, now), [1]);
            state.mark_busy(&route(1, 1), now);
            assert_eq!(chosen_ports(&state, now), [0]);
        }
    }

    #[test]
    fn a_refusal_is_reported_before_an_outage_and_only_a_final_one_ends_the_introduction() {
        let outage = || unusable(Reason::PortUnreachable);
        let mut state = two_routes([outage(), outage()]);
        assert!(state.status().introduced.is_err());
        state.record_acceptance(None);
        assert!(state.status().introduced.is_ok());
        state.set_port_state(&relay(1), KEYS[1], unusable(Reason::ClusterRevoked));
        let fault = state.status().introduced.unwrap_err();
        assert_eq!(fault.reason(), Reason::ClusterRevoked);
    }

    #[test]
    fn a_relays_fault_is_reported_only_while_it_is_on_the_roster() {
        let mut state = State::new(&roster(&[0, 1], &[0]), None);
        let reported = |state: &State| state.status().connected_relays.unwrap_err().reason();
        state.set_relay_fault(&relay(0), Reason::RelayKeyMismatch.refuse("", ""));
        assert_eq!(reported(&state), Reason::RelayKeyMismatch);
        state.record_acceptance(Some(roster(&[1], &[0])));
        state.set_relay_fault(&relay(0), Reason::RelayKeyMismatch.refuse("", ""));
        assert_eq!(reported(&state), Reason::RelayUnreachable);
    }

    #[derive(Clone, Debug)]
    enum Step {
        Connect,
        Disconnect,
        AnnounceBoth,
        AnnounceNone,
        Join,
        Fail,
        TrustOnlyThisPort,
    }

    fn steps() -> impl Strategy<Value = Vec<(Step, usize, usize)>> {
        let step = prop::sample::select(vec![
            Step::Connect,
            Step::Disconnect,
            Step::AnnounceBoth,
            Step::AnnounceNone,
            Step::Join,
            Step::Fail,
            Step::TrustOnlyThisPort,
        ]);
        prop::collection::vec((step, 0..2usize, 0..2usize), 1..80)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_route_is_chosen_exactly_when_a_trusted_port_has_joined_on_a_live_link(steps in steps()) {
            let now = Instant::now();
            let mut state = State::new(&roster(&[0, 1], &[0, 1]), None);
            let mut connected = [false; 2];
            let mut announcing = [false; 2];
            let mut has_joined = BTreeSet::new();
            let mut trusted = vec![0, 1];
            for (step, link, port) in steps {
                match step {
                    Step::Connect => state.add_link(&relay(link), (), Carrier::Tcp),
                    Step::Disconnect => state.remove_link(&relay(link)),
                    Step::AnnounceBoth => state.set_announced(&relay(link), &(*KEYS).into(), false),
                    Step::AnnounceNone => state.set_announced(&relay(link), &BTreeSet::new(), false),
                    Step::Join => state.set_port_state(&relay(link), KEYS[port], joined(None, false)),
                    Step::Fail => state.set_port_state(&relay(link), KEYS[port], unusable(Reason::PortUnreachable)),
                    Step::TrustOnlyThisPort => state.record_acceptance(Some(roster(&[0, 1], &[port]))),
                }
                match step {
                    Step::Connect | Step::Disconnect => {
                        connected[link] = matches!(step, Step::Connect);
                        announcing[link] = false;
                    }
                    Step::AnnounceBoth => announcing[link] = connected[link],
                    Step::AnnounceNone => announcing[link] = false,
                    Step::Join => _ = has_joined.insert((link, port)),
                    Step::Fail => _ = has_joined.remove(&(link, port)),
                    Step::TrustOnlyThisPort => trusted = vec![port],
                }
                has_joined.retain(|(link, _)| announcing[*link]);

                let usable: Vec<_> = has_joined
                    .iter()
                    .filter(|(_, port)| trusted.contains(port))
                    .map(|(link, port)| route(*link, *port))
                    .collect();
                match state.choose_route(&[], None, now) {
                    Ok((chosen, ())) => prop_assert!(usable.contains(&chosen)),
                    Err(_) => prop_assert!(usable.is_empty()),
                }
                let usable_ports: BTreeSet<_> = usable.iter().map(|route| route.port).collect();
                prop_assert_eq!(state.status().ready_ports.unwrap_or(0), usable_ports.len());
            }
        }
    }
}
