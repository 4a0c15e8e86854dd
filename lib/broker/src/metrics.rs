//! The broker's metrics and health.

use cloudtaser_monitoring::{Labels, Monitored, Scrape, labels};

use crate::{Broker, Report};

impl Broker {
    fn report(&self) -> Option<Report> {
        self.uplink
            .borrow()
            .as_ref()
            .ok()
            .map(|uplink| uplink.report())
    }
}

impl Monitored for Broker {
    const PREFIX: &str = "cloudtaser_broker";

    fn is_ready(&self) -> bool {
        self.direct.is_some() || self.report().is_some_and(|report| report.ready.is_ok())
    }

    fn measure(&self, scrape: &mut Scrape) {
        let (ports, relays) = self
            .report()
            .map(|it| (it.ready.unwrap_or(0), it.relays.unwrap_or_default()))
            .unwrap_or_default();
        scrape.gauge(
            "ports",
            "Ports that can deliver",
            [(Labels::new(), ports as i64)],
        );
        let relays = relays.iter().map(|(address, carrier)| {
            (
                labels([("relay", address), ("carrier", &carrier.name())]),
                1,
            )
        });
        scrape.gauge("relay_connected", "The links that are up", relays);
        scrape.gauge(
            "lasting_places_free",
            "Room for more watches and renewals",
            [(Labels::new(), self.limits.lasting_free() as i64)],
        );
        scrape.add(
            "requests",
            "By their result: allowed, or a refusal's reason",
            self.requests.clone(),
        );
    }
}
